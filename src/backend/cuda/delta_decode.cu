/* Decode of Gated DeltaNet, between its two products, with a block per value head and span. A
 * draft's tokens go one after another through a copy of the state in registers. */
#include "backend/cuda/delta_net.cuh"

namespace qw {
namespace {

constexpr int WARPS = 16;
constexpr int WARP_KEYS = DIM / WARPS; /* Per warp; a lane has four columns of each. */

/* What all columns of a token have in common. */
struct Factors {
    float query, key; /* They normalise those. */
    float overlap;    /* Of the query and the key. */
    float decay, strength;
};

template <int TOKENS> struct Shared {
    alignas(
        16) float inputs[TOKENS][3][DIM]; /* Query, key, and the value that the output replaces. */
    union {
        alignas(16) float pending[DRAFT_TOKENS * PENDING_FLOATS];
        float recalled[2][WARPS][DIM]; /* By the query and by the key. */
    };
    alignas(16) float update[TOKENS > 1 ? PENDING_FLOATS : 1];
    Factors factors[TOKENS];
};

/* A thread's share of a head's state. */
struct Cells {
    float4 *memory;
    float4 rows[WARP_KEYS];

    static DEVICE int first_key() {
        return threadIdx.x / 32 * WARP_KEYS;
    }

    DEVICE explicit Cells(float *state)
        : memory(
              reinterpret_cast<float4 *>(state + (size_t(blockIdx.x) * DIM + first_key()) * DIM) +
              lane_id()) {
#pragma unroll
        for (int i = 0; i < WARP_KEYS; i++) rows[i] = __ldcs(memory + i * DIM / 4);
    }

    DEVICE void settle(const float *updates, int count) {
        if (!count) return;
#pragma unroll 1
        for (int t = 0; t < count; t++) apply(updates + t * PENDING_FLOATS);
#pragma unroll
        for (int i = 0; i < WARP_KEYS; i++) __stcs(memory + i * DIM / 4, rows[i]);
    }

    DEVICE void apply(const float *update) {
        float4 change = load4(update + DIM + 4 * lane_id());
        float decay = update[2 * DIM];
#pragma unroll
        for (int i = 0; i < WARP_KEYS; i++) {
            float key = update[first_key() + i];
            rows[i] = fused({key, key, key, key}, change, rows[i] * decay);
        }
    }

    DEVICE float4 recall(const float *probe) const {
        float4 sum = {};
#pragma unroll
        for (int i = 0; i < WARP_KEYS; i++) {
            float weight = probe[first_key() + i];
            sum = fused(rows[i], {weight, weight, weight, weight}, sum);
        }
        return sum;
    }
};

template <class T> DEVICE T *updates_of_head(T *pending) {
    return pending + blockIdx.x * DRAFT_TOKENS * PENDING_FLOATS;
}

__global__ void settle_kernel(float *state, const float *pending, int tokens) {
    Cells(state).settle(updates_of_head(pending), tokens);
}

/* A thread's channel. All but the last product can come before the wait. */
struct Convolution {
    int channel;
    float taps[QW_CONV_WIDTH], history[QW_CONV_HISTORY], earlier;
    float *ring; /* NULL if another thread keeps the channel's raw inputs. */

    DEVICE Convolution(const DeltaNet &d, const Cursor &cursor, int head) {
        int kind = min(threadIdx.x / DIM, 2);
        channel = (kind * d.key_heads + (kind == 2 ? head : key_head_of(d, head))) * DIM +
                  threadIdx.x % DIM;
#pragma unroll
        for (int j = 0; j < QW_CONV_WIDTH; j++)
            taps[j] = d.conv[j * channel_heads(d) * DIM + channel];
#pragma unroll
        for (int j = 0; j < QW_CONV_HISTORY; j++)
            history[j] = history_of(d, cursor, j - QW_CONV_HISTORY)[channel];
        sum_history();
        int lead = d.cycles_key_heads ? head / d.key_heads : head % (d.value_heads / d.key_heads);
        ring = kind == 2 || lead == 0 ? cursor.memory + d.history + channel : nullptr;
    }

    DEVICE void sum_history() {
        earlier = 0;
#pragma unroll
        for (int j = 0; j < QW_CONV_HISTORY; j++) earlier = fmaf(taps[j], history[j], earlier);
    }

    DEVICE float take(float raw) {
        float out = silu(fmaf(taps[QW_CONV_HISTORY], raw, earlier));
#pragma unroll
        for (int j = 0; j < QW_CONV_HISTORY; j++)
            history[j] = j + 1 < QW_CONV_HISTORY ? history[j + 1] : raw;
        sum_history();
        return out;
    }
};

DEVICE const float *projected_row(const DeltaNet &d, int token) {
    return static_cast<const float *>(d.projected) + token * d.stride;
}

/* One warp per token computes the gates and norms, which need no state. The block's last warps take
 * the first tokens, since they have no channels to convolve. */
struct TokenWarp {
    int token;
    float dt_bias, decay;
    float4 weights; /* Of the output's norm, and then with its gate. */
    float2 gates;

    DEVICE explicit TokenWarp(const DeltaNet &d)
        : token(WARPS - 1 - warp_id()), dt_bias(d.dt_bias[blockIdx.x]), decay(d.decay[blockIdx.x]),
          weights(load4(d.norm + 4 * lane_id())) {}

    DEVICE void read_gates(const DeltaNet &d, int first_token) {
        const float *row = projected_row(d, first_token + token);
        float4 z = load4(row + d.z_col + blockIdx.x * DIM + 4 * lane_id());
        gates = gates_of(row[d.a_col + blockIdx.x] + dt_bias, row[d.b_col + blockIdx.x], decay);
        weights = (d.sigmoid_gate ? weights : weights * z) * sigmoid(z);
    }

    DEVICE Factors factors_of(const float (&inputs)[3][DIM]) const {
        float4 query = load4(inputs[0] + 4 * lane_id());
        float4 key = load4(inputs[1] + 4 * lane_id());
        return {rsqrtf(lane_sum(dot(query, query)) + KEY_EPS) * QUERY_SCALE,
                rsqrtf(lane_sum(dot(key, key)) + KEY_EPS), lane_sum(dot(query, key)), gates.x,
                gates.y};
    }

    DEVICE void finish(const DeltaNet &d, int first_token, const float *outputs) const {
        float4 out = load4(outputs + 4 * lane_id());
        float scale = rsqrtf(lane_sum(dot(out, out)) / DIM + d.eps);
        store_inputs<Phase::DECODE>(d.out + (first_token + token) * d.value_heads * DIM,
                                    blockIdx.x * DIM + 4 * lane_id(), out * weights * scale);
    }
};

/* A thread per column, once the state has been read. */
template <int TOKENS> DEVICE void find_update(float *pending, Shared<TOKENS> &s, int token) {
    int col = threadIdx.x;
    auto &inputs = s.inputs[token];
    Factors f = s.factors[token];
    float by[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < 2 * WARPS; i++) by[i % 2] += s.recalled[i % 2][i / 2][col];
    float change = f.strength * fmaf(-f.decay * by[1], f.key, inputs[2][col]) * f.key;
    inputs[2][col] = fmaf(f.overlap, change, f.decay * by[0]) * f.query;
    auto record = [&](float *update) {
        update[col] = inputs[1][col];
        update[DIM + col] = change;
        if (2 * DIM + col < PENDING_FLOATS) update[2 * DIM + col] = f.decay; /* And the padding. */
    };
    record(pending + token * PENDING_FLOATS);
    if (TOKENS > 1) record(s.update);
}

template <int TOKENS>
__global__ __launch_bounds__(32 * WARPS, 2) void decode_kernel(const DeltaNet d) {
    __shared__ Shared<TOKENS> s;
    allow_next_kernel();
    Cursor cursor = d.by_span[blockIdx.y];
    int tokens = TOKENS > 1 ? cursor.tokens : 1;
    float *pending = updates_of_head(cursor.memory + d.pending);
    Cells cells(cursor.memory + d.state);
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < cursor.unsettled * PENDING_FLOATS; i += 4 * 32 * WARPS)
        copy_async(shared_address(s.pending + i), pending + i);
    Convolution conv(d, cursor, blockIdx.x);
    await_copies();
    __syncthreads();
    cells.settle(s.pending, cursor.unsettled);
    TokenWarp token_warp(d);
    bool has_token = token_warp.token < tokens;

    await_previous_kernel();
    if (threadIdx.x < 3 * DIM) {
        float raws[TOKENS];
#pragma unroll
        for (int t = 0; t < TOKENS; t++)
            raws[t] = projected_row(d, cursor.first_token + min(t, tokens - 1))[conv.channel];
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            if (t >= tokens) break;
            s.inputs[t][threadIdx.x / DIM][threadIdx.x % DIM] = conv.take(raws[t]);
            if (conv.ring) conv.ring[cursor.slot_of(t) * channel_heads(d) * DIM] = raws[t];
        }
    }
    if (has_token) token_warp.read_gates(d, cursor.first_token);
    __syncthreads();
    if (has_token) {
        Factors factors = token_warp.factors_of(s.inputs[token_warp.token]);
        if (lane_id() == 0) s.factors[token_warp.token] = factors;
    }
#pragma unroll 1
    for (int t = 0; t < tokens; t++) {
        if (t > 0) cells.apply(s.update);
#pragma unroll
        for (int kind = 0; kind < 2; kind++)
            store4(s.recalled[kind][threadIdx.x / 32] + 4 * lane_id(),
                   cells.recall(s.inputs[t][kind]));
        __syncthreads();
        if (threadIdx.x < DIM) find_update(pending, s, t);
        __syncthreads();
    }
    if (has_token) token_warp.finish(d, cursor.first_token, s.inputs[token_warp.token][2]);
}

} // namespace

void launch_delta_decode(const Launch &launch, const DeltaNet &d) {
    start(launch, d.tokens > d.spans ? decode_kernel<DRAFT_TOKENS> : decode_kernel<1>,
          dim3(d.value_heads, d.spans), 32 * WARPS, 0, d);
}

void launch_settling(const Launch &launch, float *state, const float *pending, int heads,
                     int tokens) {
    if (heads > 0) start(launch, settle_kernel, heads, 32 * WARPS, 0, state, pending, tokens);
}

} // namespace qw
