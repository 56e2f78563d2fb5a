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

/* The tensor core would cut the digits off instead. */
DEVICE float4 round_to_tf32(float4 a) {
    return {nearest_tf32(a.x), nearest_tf32(a.y), nearest_tf32(a.z), nearest_tf32(a.w)};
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
            store4(d.keys + token * 2 * d.key_heads * DIM + channel,
                   round_to_tf32(y * (rsqrtf(sum_of_squares(y) + KEY_EPS) *
                                      (head < d.key_heads ? QUERY_SCALE : 1))));
    }
    int token = first + lane_id();
    if (value_head < 0 || lane_id() >= RUN_TOKENS || token >= d.tokens) return;
    const qw_half *row = projected_row(d, token) + value_head;
    reinterpret_cast<float2 *>(d.gates)[size_t(token) * d.value_heads + value_head] = gates_of(
        load1(row + d.a_col) + d.dt_bias[value_head], load1(row + d.b_col), d.decay[value_head]);
}

constexpr int SCAN_COLS = 16 * WARPS;
constexpr int LANE_KEYS = DIM / 4;

/* Two more tokens than a run has, because the last one looks ahead. The padding puts a query and
 * the next key in different banks. */
struct ScanRun {
    alignas(16) float keys[RUN_TOKENS + 2][2][DIM + 16]; /* The query, then the key. */
    alignas(16) qw_half values[RUN_TOKENS][SCAN_COLS];
    float2 gates[RUN_TOKENS];
};

DEVICE qw_half *scan_values(const DeltaNet &d, int token) {
    return d.values + (size_t(token) * d.value_heads + blockIdx.y) * DIM + blockIdx.x * SCAN_COLS;
}

DEVICE void fetch_run(const DeltaNet &d, const float *keys, int first, ScanRun &run) {
#pragma unroll
    for (int i = 0; i < RUN_TOKENS; i += WARPS / 2) {
        int t = i + threadIdx.x / 64;
        copy_async(shared_address(run.keys[t][threadIdx.x / 32 % 2] + 4 * lane_id()),
                   keys + unsigned(min(first + t, d.tokens - 1) * 2 * d.key_heads * DIM));
    }
    int t = threadIdx.x / 8;
    int col = threadIdx.x % 8 * 8;
    int token = min(first + t, d.tokens - 1);
    copy_async(shared_address(run.values[t] + col), scan_values(d, token) + col);
    if (col == 0)
        copy_cached<8>(shared_address(run.gates + t),
                       d.gates + (size_t(token) * d.value_heads + blockIdx.y) * 2);
}

/* A warp's 16 columns of a head's state. Lane 4 g + t has columns 2 g and 2 g + 1 of the keys in
 * quad t of every 16. The state is updated in f32, and is as it stands an A operand in TF32: the
 * tensor core reads it with a query and a key at once, and sums across the lanes. */
struct Strip {
    float2 cells[LANE_KEYS];

    static DEVICE void load_keys(const float *row, float (&out)[LANE_KEYS]) {
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i += 4)
            store4(out + i, load4(row + 4 * i + lane_id() % 4 * 4));
    }

    /* Lanes with an even g bring the key, and the others the query. The result has what those two
     * recall for the first column, and then for the second. */
    DEVICE float4 recall(const float (&probe)[LANE_KEYS]) const {
        float4 sums[4] = {};
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i += 2)
            mma_tf32(sums[i / 2 % 4], {cells[i].x, cells[i].y, cells[i + 1].x, cells[i + 1].y},
                     {probe[i], probe[i + 1]});
        return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }

    /* `out` is the lane's pair of outputs for the run's first token. */
    DEVICE void advance(const ScanRun &run, int count, qw_half *out, int out_stride) {
        bool brings_key = lane_id() / 4 % 2 == 0;
        int pair = threadIdx.x / 4;
        alignas(16) float key[LANE_KEYS];
        alignas(16) float probe[LANE_KEYS];
        load_keys(run.keys[0][1], key);
        float4 known = recall(key);
        load_keys(run.keys[brings_key][brings_key], probe);
        float2 next_gates = run.gates[0];
        unsigned next_value = reinterpret_cast<const unsigned *>(run.values[0])[pair];
#pragma unroll 4
        for (int t = 0; t < count; t++, out += out_stride) {
            float2 gates = next_gates;
            float2 value = unpack(next_value);
            next_gates = run.gates[(t + 1) % RUN_TOKENS];
            next_value = reinterpret_cast<const unsigned *>(run.values[(t + 1) % RUN_TOKENS])[pair];
            float2 change = {__fmul_rn(gates.y, fmaf(-gates.x, known.x, value.x)),
                             __fmul_rn(gates.y, fmaf(-gates.x, known.z, value.y))};
#pragma unroll
            for (int i = 0; i < LANE_KEYS; i++)
                cells[i] = {fmaf(key[i], change.x, __fmul_rn(gates.x, cells[i].x)),
                            fmaf(key[i], change.y, __fmul_rn(gates.x, cells[i].y))};
            load_keys(run.keys[t + 1][1], key);
            known = recall(probe);
            load_keys(run.keys[t + 1 + brings_key][brings_key], probe);
            /* Four lanes write the same, which spares a branch. */
            __stcg(reinterpret_cast<unsigned *>(out), pack(known.y, known.w));
        }
    }
};

/* A block per half of a head. Its outputs replace the values. */
__global__ __launch_bounds__(32 * WARPS, 1) void scan_kernel(const DeltaNet d) {
    __shared__ ScanRun runs[2];
    int col = threadIdx.x / 4 * 2;
    float *state =
        d.state + (blockIdx.y * DIM + lane_id() % 4 * 4) * DIM + blockIdx.x * SCAN_COLS + col;
    auto cell = [&](int i) {
        return reinterpret_cast<float2 *>(state + (i / 4 * 16 + i % 4) * DIM);
    };
    const float *keys = d.keys +
                        (threadIdx.x / 32 % 2 * d.key_heads + key_head_of(d, blockIdx.y)) * DIM +
                        4 * lane_id();
    Strip strip;
    fetch_run(d, keys, 0, runs[0]);
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) strip.cells[i] = *cell(i);
    for (int first = 0, turn = 0; first < d.tokens; first += RUN_TOKENS, turn ^= 1) {
        await_copies();
        __syncthreads();
        if (first + RUN_TOKENS < d.tokens) fetch_run(d, keys, first + RUN_TOKENS, runs[turn ^ 1]);
        strip.advance(runs[turn], min(RUN_TOKENS, d.tokens - first), scan_values(d, first) + col,
                      d.value_heads * DIM);
    }
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) *cell(i) = strip.cells[i];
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
