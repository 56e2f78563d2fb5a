/* A step of Gated DeltaNet, between its two products, with a block per value head. A draft's tokens
 * take their turns on a copy of the state in registers. */
#include "backend/cuda/delta_net.cuh"

namespace qw {
namespace {

constexpr int STEP_WARPS = 16;
constexpr int STEP_KEYS = DIM / STEP_WARPS; /* Per warp; a lane has four columns of each. */

template <int TOKENS> struct StepShared {
    alignas(16) float inputs[TOKENS][3][DIM];       /* Query, key, value. */
    alignas(16) float recalled[2][STEP_WARPS][DIM]; /* By the query and by the key. */
    alignas(16) float squares[4];
    alignas(16) float update[TOKENS > 1 ? PENDING_FLOATS : 1];
};

/* A thread's share of a head's state. */
struct Cells {
    float4 rows[STEP_KEYS];

    static DEVICE int first_key() {
        return threadIdx.x / 32 * STEP_KEYS;
    }

    /* Writes them back if there were updates to apply. */
    DEVICE Cells(float *state, const float *pending, int unsettled) {
        auto *at =
            reinterpret_cast<float4 *>(state + (size_t(blockIdx.x) * DIM + first_key()) * DIM) +
            lane_id();
#pragma unroll
        for (int i = 0; i < STEP_KEYS; i++) rows[i] = __ldcs(at + i * DIM / 4);
        if (!unsettled) return;
#pragma unroll 1
        for (int t = 0; t < unsettled; t++) apply(pending + t * PENDING_FLOATS);
#pragma unroll
        for (int i = 0; i < STEP_KEYS; i++) __stcs(at + i * DIM / 4, rows[i]);
    }

    DEVICE void apply(const float *update) {
        float4 change = load4(update + DIM + 4 * lane_id());
        float decay = update[2 * DIM];
#pragma unroll
        for (int i = 0; i < STEP_KEYS; i++) {
            float key = update[first_key() + i];
            rows[i] = fused({key, key, key, key}, change, rows[i] * decay);
        }
    }

    DEVICE float4 recall(const float *probe) const {
        float4 sum = {};
#pragma unroll
        for (int i = 0; i < STEP_KEYS; i++) {
            float weight = probe[first_key() + i];
            sum = fused(rows[i], {weight, weight, weight, weight}, sum);
        }
        return sum;
    }
};

template <class T> DEVICE T *updates_of_head(T *pending) {
    return pending + blockIdx.x * STEP_TOKENS * PENDING_FLOATS;
}

__global__ void settle_kernel(float *state, const float *pending, int tokens) {
    Cells(state, updates_of_head(pending), tokens);
}

/* A thread's channel. All but the last product can come before the wait. */
struct Convolution {
    int channel;
    float taps[QW_CONV_WIDTH], history[QW_CONV_HISTORY], earlier;
    float *ring; /* NULL if another thread keeps the channel's raw inputs. */

    DEVICE Convolution(const DeltaNet &d, int head) {
        int kind = min(threadIdx.x / DIM, 2);
        channel = (kind * d.key_heads + (kind == 2 ? head : key_head_of(d, head))) * DIM +
                  threadIdx.x % DIM;
#pragma unroll
        for (int j = 0; j < QW_CONV_WIDTH; j++)
            taps[j] = d.conv[j * channel_heads(d) * DIM + channel];
#pragma unroll
        for (int j = 0; j < QW_CONV_HISTORY; j++)
            history[j] = history_of(d, j - QW_CONV_HISTORY)[channel];
        sum_history();
        int lead = d.cycles_key_heads ? head / d.key_heads : head % (d.value_heads / d.key_heads);
        ring = kind == 2 || lead == 0 ? d.history + channel : nullptr;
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

/* What a thread needs of a token besides its convolved inputs. */
struct Gating {
    float z;
    float2 gates;

    DEVICE Gating(const DeltaNet &d, int token, float dt_bias, float decay) {
        const float *row = projected_row(d, token);
        z = row[d.z_col + blockIdx.x * DIM + threadIdx.x % DIM];
        gates = gates_of(row[d.a_col + blockIdx.x] + dt_bias, row[d.b_col + blockIdx.x], decay);
    }
};

/* A thread per column, once the state has been read. */
template <int TOKENS>
DEVICE void finish(const DeltaNet &d, StepShared<TOKENS> &s, int token, Gating g, float norm) {
    int col = threadIdx.x;
    const auto &inputs = s.inputs[token];
    float4 query = load4(inputs[0] + 4 * lane_id());
    float4 key = load4(inputs[1] + 4 * lane_id());
    float query_scale = rsqrtf(lane_sum(dot(query, query)) + KEY_EPS) * QUERY_SCALE;
    float key_scale = rsqrtf(lane_sum(dot(key, key)) + KEY_EPS);
    float by[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < 2 * STEP_WARPS; i++) by[i % 2] += s.recalled[i % 2][i / 2][col];
    float change = g.gates.y * fmaf(-g.gates.x * by[1], key_scale, inputs[2][col]) * key_scale;
    auto note = [&](float *update) {
        update[col] = inputs[1][col];
        update[DIM + col] = change;
        if (col == 0) update[2 * DIM] = g.gates.x;
    };
    note(updates_of_head(d.pending) + token * PENDING_FLOATS);
    if (TOKENS > 1) note(s.update);
    float out = fmaf(lane_sum(dot(query, key)), change, g.gates.x * by[0]) * query_scale;
    float squares = lane_sum(out * out);
    if (lane_id() == 0) s.squares[col / 32] = squares;
    sync_some<DIM>();
    float scale = rsqrtf(dot(load4(s.squares), {1, 1, 1, 1}) / DIM + d.eps);
    store_step_input(d.out + token * d.value_heads * DIM, blockIdx.x * DIM + col,
                     out * scale * norm * silu(g.z));
}

template <int TOKENS>
__global__ __launch_bounds__(32 * STEP_WARPS, 2) void step_kernel(const DeltaNet d) {
    __shared__ StepShared<TOKENS> s;
    allow_next_kernel();
    int tokens = TOKENS > 1 ? d.tokens : 1;
    Cursor cursor = *d.cursor;
    Cells cells(d.state, updates_of_head(d.pending), cursor.unsettled);
    Convolution conv(d, blockIdx.x);
    float norm = d.norm[threadIdx.x % DIM];
    float dt_bias = d.dt_bias[blockIdx.x];
    float decay = d.decay[blockIdx.x];

    await_previous_kernel();
    float raws[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) raws[t] = projected_row(d, min(t, tokens - 1))[conv.channel];
    Gating gating(d, 0, dt_bias, decay);
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        if (t >= tokens || threadIdx.x >= 3 * DIM) break;
        s.inputs[t][threadIdx.x / DIM][threadIdx.x % DIM] = conv.take(raws[t]);
        if (conv.ring) conv.ring[cursor.slot_of(t) * channel_heads(d) * DIM] = raws[t];
    }
#pragma unroll 1
    for (int t = 0; t < tokens; t++) {
        if (t > 0) gating = Gating(d, t, dt_bias, decay);
        __syncthreads();
        if (t > 0) cells.apply(s.update);
#pragma unroll
        for (int kind = 0; kind < 2; kind++)
            store4(s.recalled[kind][threadIdx.x / 32] + 4 * lane_id(),
                   cells.recall(s.inputs[t][kind]));
        __syncthreads();
        if (threadIdx.x < DIM) finish(d, s, t, gating, norm);
    }
}

} // namespace

void launch_delta_step(const Launch &launch, const DeltaNet &d) {
    start(launch, d.tokens > 1 ? step_kernel<STEP_TOKENS> : step_kernel<1>, d.value_heads,
          32 * STEP_WARPS, 0, d);
}

void launch_settling(const Launch &launch, float *state, const float *pending, int heads,
                     int tokens) {
    if (heads > 0) start(launch, settle_kernel, heads, 32 * STEP_WARPS, 0, state, pending, tokens);
}

} // namespace qw
