/* A batch of Gated DeltaNet, between its two products. The recurrence runs token by token with the
 * state in registers. The chunked form would be faster, but its bits would depend on where a batch
 * starts. */
#include "backend/cuda/delta_net.cuh"

namespace qw {
namespace {

constexpr int WARPS = 4;
constexpr int RUN_TOKENS = 16;

DEVICE const qw_half *projected_row(const DeltaNet &d, int token) {
    return static_cast<const qw_half *>(d.projected) + size_t(token) * d.stride;
}

DEVICE float sum_of_squares(float4 a) {
    return lane_sum(fmaf(a.x, a.x, fmaf(a.y, a.y, fmaf(a.z, a.z, __fmul_rn(a.w, a.w)))));
}

/* A warp per head of channels and run of tokens. */
__global__ void convolve_kernel(const DeltaNet d) {
    int head = blockIdx.x * WARPS + warp_id();
    if (head >= channel_heads(d)) return;
    int channel = head * DIM + 4 * lane_id();
    int first = blockIdx.y * RUN_TOKENS;
    int value_head = head - 2 * d.key_heads;
    float4 taps[QW_CONV_WIDTH];
    float4 inputs[QW_CONV_HISTORY + RUN_TOKENS];
#pragma unroll
    for (int j = 0; j < QW_CONV_WIDTH; j++)
        taps[j] = load4(d.conv + j * channel_heads(d) * DIM + channel);
#pragma unroll
    for (int i = 0; i < QW_CONV_HISTORY + RUN_TOKENS; i++) {
        int token = min(first + i - QW_CONV_HISTORY, d.tokens - 1);
        inputs[i] = i < QW_CONV_HISTORY && token < 0 ? load4(history_of(d, token) + channel)
                                                     : load4(projected_row(d, token) + channel);
    }
#pragma unroll
    for (int t = 0; t < RUN_TOKENS; t++) {
        size_t token = first + t;
        float4 y = {};
#pragma unroll
        for (int j = 0; j < QW_CONV_WIDTH; j++) y = fused(taps[j], inputs[t + j], y);
        y = y * sigmoid(y);
        if (token >= d.tokens) break;
        if (value_head >= 0)
            store4(d.values + (token * d.value_heads + value_head) * DIM + 4 * lane_id(), y);
        else
            store4(
                d.keys + token * 2 * d.key_heads * DIM + channel,
                y * (rsqrtf(sum_of_squares(y) + KEY_EPS) * (head < d.key_heads ? QUERY_SCALE : 1)));
    }
    int token = first + lane_id();
    if (value_head < 0 || lane_id() >= RUN_TOKENS || token >= d.tokens) return;
    const qw_half *row = projected_row(d, token) + value_head;
    reinterpret_cast<float2 *>(d.gates)[size_t(token) * d.value_heads + value_head] = gates_of(
        load1(row + d.a_col) + d.dt_bias[value_head], load1(row + d.b_col), d.decay[value_head]);
}

constexpr int SCAN_COLS = 16 * WARPS;
constexpr int SCAN_TOKENS = 32;
constexpr int NEXT_KEY = DIM + 32; /* In other banks than the query. */

struct ScanRun {
    alignas(
        16) qw_half probes[SCAN_TOKENS][NEXT_KEY + DIM]; /* A query, and the next token's key. */
    alignas(16) qw_half values[SCAN_TOKENS][SCAN_COLS];
    float2 gates[SCAN_TOKENS];
};

DEVICE qw_half *scan_values(const DeltaNet &d, int token) {
    return d.values + (size_t(token) * d.value_heads + blockIdx.y) * DIM + blockIdx.x * SCAN_COLS;
}

/* `query` is the first token's. */
DEVICE void fetch_run(const DeltaNet &d, const qw_half *query, int first, ScanRun &run) {
    int is_key = lane_id() / 16;
    const qw_half *from = query + is_key * d.key_heads * DIM + lane_id() % 16 * 8;
#pragma unroll
    for (int i = 0; i < SCAN_TOKENS; i += WARPS) {
        int t = i + threadIdx.x / 32;
        copy_async(shared_address(run.probes[t] + is_key * NEXT_KEY + lane_id() % 16 * 8),
                   from + unsigned(min(first + t + is_key, d.tokens - 1) * 2 * d.key_heads * DIM));
    }
#pragma unroll
    for (int i = 0; i < SCAN_TOKENS; i += 4 * WARPS) {
        int t = i + threadIdx.x / 8;
        int col = threadIdx.x % 8 * 8;
        int token = min(first + t, d.tokens - 1);
        copy_async(shared_address(run.values[t] + col), scan_values(d, token) + col);
        if (col == 0)
            copy_cached<8>(shared_address(run.gates + t),
                           d.gates + (size_t(token) * d.value_heads + blockIdx.y) * 2);
    }
}

/* A warp's 16 columns of a head's state, as the sums of 16 tensor-core products, which stay in f32.
 * In tile [j][i], lane 4 g + t has column 2 g of keys 32 j + 8 t + i and that plus 4, and then the
 * same of column 2 g + 1. */
struct Strip {
    float tiles[4][4][4];
    float4 key;   /* The lane's share of the next token's. */
    float4 known; /* By that key and by the last query: of the first column, then of the second. */

    template <class Visit> DEVICE void for_cells(float *state, Visit visit) {
#pragma unroll
        for (int i = 0; i < 32; i++) {
            float(&tile)[4] = tiles[i / 8][i % 4];
            int row = i / 8 * 32 + lane_id() % 4 * 8 + i % 8;
            visit(*reinterpret_cast<float2 *>(state + row * DIM), tile[i / 4 % 2],
                  tile[2 + i / 4 % 2]);
        }
    }

    /* Lanes with an even g bring the next key to the tensor core, and the others the query. */
    DEVICE void recall(const qw_half *query, const qw_half *next_key) {
        const qw_half *probe = (lane_id() / 4 % 2 ? query : next_key) + lane_id() % 4 * 8;
        float sums[4][4] = {};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            uint4 pairs = *reinterpret_cast<const uint4 *>(probe + 32 * j);
            auto &t = tiles[j];
#pragma unroll
            for (int e = 0; e < 2; e++)
                mma(sums[j % 2 * 2 + e],
                    {pack(t[0][e], t[1][e]), pack(t[0][2 + e], t[1][2 + e]), pack(t[2][e], t[3][e]),
                     pack(t[2][2 + e], t[3][2 + e])},
                    e ? pairs.z : pairs.x, e ? pairs.w : pairs.y);
        }
        auto total = [&](int i) { return (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]); };
        known = {total(0), total(1), total(2), total(3)};
        key = load4(next_key + lane_id() % 4 * 32 + lane_id() / 4 * 4);
    }

    /* Lanes with t == j hold the key for tiles [j], and the rest meet a change of zero. */
    DEVICE void write(float2 value, float2 gates) {
        float2 change = {nearest_tf32(gates.y * fmaf(-gates.x, known.x, value.x)),
                         nearest_tf32(gates.y * fmaf(-gates.x, known.z, value.y))};
#pragma unroll
        for (int j = 0; j < 4; j++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
#pragma unroll
                for (float &cell : tiles[j][i]) cell *= gates.x;
                mma_tf32(tiles[j][i], lane_id() % 4 == j ? change : float2{}, (&key.x)[i]);
            }
    }

    /* `out` is the lane's pair of outputs for the run's first token. */
    DEVICE void advance(const ScanRun &run, int count, qw_half *out, int out_stride) {
        int pair = threadIdx.x / 4;
        float2 next_gates = run.gates[0];
        unsigned next_value = reinterpret_cast<const unsigned *>(run.values[0])[pair];
#pragma unroll 4
        for (int t = 0; t < count; t++, out += out_stride) {
            float2 gates = next_gates;
            float2 value = unpack(next_value);
            next_gates = run.gates[(t + 1) % SCAN_TOKENS];
            next_value =
                reinterpret_cast<const unsigned *>(run.values[(t + 1) % SCAN_TOKENS])[pair];
            write(value, gates);
            recall(run.probes[t], run.probes[t] + NEXT_KEY);
            /* Four lanes write the same, which spares a branch. */
            __stcg(reinterpret_cast<unsigned *>(out), pack(known.y, known.w));
        }
    }
};

/* A block per half of a head. Its outputs replace the values. */
__global__ __launch_bounds__(32 * WARPS, 1) void scan_kernel(const DeltaNet d) {
    __shared__ ScanRun runs[2];
    int col = threadIdx.x / 4 * 2;
    float *state = d.state + blockIdx.y * DIM * DIM + blockIdx.x * SCAN_COLS + col;
    const qw_half *query = d.keys + key_head_of(d, blockIdx.y) * DIM;
    Strip strip;
    fetch_run(d, query, 0, runs[0]);
    strip.for_cells(state, [](float2 cells, float &left, float &right) {
        left = cells.x;
        right = cells.y;
    });
    strip.recall(query, query + d.key_heads * DIM);
    for (int first = 0, turn = 0; first < d.tokens; first += SCAN_TOKENS, turn ^= 1) {
        await_copies();
        __syncthreads();
        if (first + SCAN_TOKENS < d.tokens)
            fetch_run(d, query, first + SCAN_TOKENS, runs[turn ^ 1]);
        strip.advance(runs[turn], min(SCAN_TOKENS, d.tokens - first), scan_values(d, first) + col,
                      d.value_heads * DIM);
    }
    strip.for_cells(state, [](float2 &cells, float left, float right) { cells = {left, right}; });
}

/* A block per token: the gated norm, and the last tokens' raw inputs into the history. */
__global__ void finish_kernel(const DeltaNet d) {
    size_t token = blockIdx.x;
    const qw_half *row = projected_row(d, token);
    int width = d.value_heads * DIM;
    float4 norm = load4(d.norm + 4 * lane_id());
    for (int col = 4 * threadIdx.x; col < width; col += 4 * blockDim.x) {
        float4 out = load4(d.values + token * width + col);
        float4 z = load4(row + d.z_col + col);
        float scale = rsqrtf(sum_of_squares(out) / DIM + d.eps);
        store_inputs<Path::BATCH>(d.out + token * width, col, out * scale * norm * z * sigmoid(z));
    }
    if (token + QW_CONV_HISTORY < d.tokens) return;
    for (int col = 4 * threadIdx.x; col < channel_heads(d) * DIM; col += 4 * blockDim.x)
        store4(history_of(d, token) + col, load4(row + col));
}

} // namespace

void launch_delta_batch(const Launch &launch, const DeltaNet &d) {
    start(launch, convolve_kernel,
          dim3(div_up(channel_heads(d), WARPS), div_up(d.tokens, RUN_TOKENS)), 32 * WARPS, 0, d);
    start(launch, scan_kernel, dim3(DIM / SCAN_COLS, d.value_heads), 32 * WARPS, 0, d);
    start(launch, finish_kernel, d.tokens, 512, 0, d);
}

} // namespace qw
