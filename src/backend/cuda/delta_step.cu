/* One token of Gated DeltaNet, between its two products, with a block per value head. */
#include "backend/cuda/delta_net.cuh"

namespace qw {
namespace {

constexpr int STEP_WARPS = 16;
constexpr int STEP_KEYS = DIM / STEP_WARPS; /* Per warp; a lane has four columns of each. */

struct StepShared {
    alignas(16) float inputs[3][DIM];               /* Query, key, value. */
    alignas(16) float recalled[2][STEP_WARPS][DIM]; /* By the query and by the key. */
    alignas(16) float squares[4];
};

/* Loads this thread's cells of a head, and writes them back if there was an update to apply. */
DEVICE void load_cells(float *state, const float *pending, bool unsettled,
                       float4 (&cells)[STEP_KEYS]) {
    int first_key = threadIdx.x / 32 * STEP_KEYS;
    auto *at = reinterpret_cast<float4 *>(state + (size_t(blockIdx.x) * DIM + first_key) * DIM) +
               lane_id();
    pending += blockIdx.x * PENDING_FLOATS;
#pragma unroll
    for (int i = 0; i < STEP_KEYS; i++) cells[i] = __ldcs(at + i * DIM / 4);
    if (!unsettled) return;
    float4 change = load4(pending + DIM + 4 * lane_id());
    float decay = pending[2 * DIM];
#pragma unroll
    for (int i = 0; i < STEP_KEYS; i++) {
        float key = pending[first_key + i];
        cells[i] = fused({key, key, key, key}, change, cells[i] * decay);
        __stcs(at + i * DIM / 4, cells[i]);
    }
}

__global__ void settle_kernel(float *state, const float *pending) {
    float4 cells[STEP_KEYS];
    load_cells(state, pending, true, cells);
}

/* Its loads come before the wait, and its products after. */
struct Convolution {
    int channel;
    float earlier, tap;
    float *slot;

    DEVICE Convolution(const DeltaNet &d, int head) : earlier(0) {
        int kind = min(threadIdx.x / DIM, 2);
        int channels = channel_heads(d) * DIM;
        channel = (kind * d.key_heads + (kind == 2 ? head : key_head_of(d, head))) * DIM +
                  threadIdx.x % DIM;
#pragma unroll
        for (int j = 0; j < QW_CONV_HISTORY; j++)
            earlier += d.conv[j * channels + channel] * history_of(d, j - QW_CONV_HISTORY)[channel];
        tap = d.conv[QW_CONV_HISTORY * channels + channel];
        int lead = d.cycles_key_heads ? head / d.key_heads : head % (d.value_heads / d.key_heads);
        slot = kind == 2 || lead == 0 ? history_of(d, 0) + channel : nullptr;
    }
};

__global__ __launch_bounds__(32 * STEP_WARPS, 2) void step_kernel(const DeltaNet d) {
    __shared__ StepShared s;
    allow_next_kernel();
    int head = blockIdx.x;
    int warp = threadIdx.x / 32;
    int col = threadIdx.x % DIM;
    float *pending = d.pending + head * PENDING_FLOATS;
    float4 cells[STEP_KEYS];
    load_cells(d.state, d.pending, d.cursor->unsettled, cells);
    Convolution conv(d, head);
    float norm = d.norm[col];
    float dt_bias = d.dt_bias[head];
    float decay = d.decay[head];

    await_previous_kernel();
    auto *row = static_cast<const float *>(d.projected);
    float raw = row[conv.channel];
    float z = row[d.z_col + head * DIM + col];
    float2 gates = gates_of(row[d.a_col + head] + dt_bias, row[d.b_col + head], decay);
    if (threadIdx.x < 3 * DIM)
        s.inputs[threadIdx.x / DIM][col] = silu(conv.earlier + conv.tap * raw);
    if (threadIdx.x < 3 * DIM && conv.slot) *conv.slot = raw;
    __syncthreads();
#pragma unroll
    for (int kind = 0; kind < 2; kind++) {
        float4 sum = {};
#pragma unroll
        for (int i = 0; i < STEP_KEYS; i++)
            sum = sum + cells[i] * s.inputs[kind][warp * STEP_KEYS + i];
        store4(s.recalled[kind][warp] + 4 * lane_id(), sum);
    }
    __syncthreads();
    if (threadIdx.x >= DIM) return;
    float4 query = load4(s.inputs[0] + 4 * lane_id());
    float4 key = load4(s.inputs[1] + 4 * lane_id());
    float query_scale = rsqrtf(lane_sum(dot(query, query)) + KEY_EPS) * QUERY_SCALE;
    float key_scale = rsqrtf(lane_sum(dot(key, key)) + KEY_EPS);
    float by[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < 2 * STEP_WARPS; i++) by[i % 2] += s.recalled[i % 2][i / 2][col];
    float change = gates.y * (s.inputs[2][col] - gates.x * by[1] * key_scale) * key_scale;
    pending[col] = s.inputs[1][col];
    pending[DIM + col] = change;
    if (col == 0) pending[2 * DIM] = gates.x;
    float out = (gates.x * by[0] + lane_sum(dot(query, key)) * change) * query_scale;
    float squares = lane_sum(out * out);
    if (lane_id() == 0) s.squares[warp] = squares;
    sync_some<DIM>();
    float scale = rsqrtf(dot(load4(s.squares), {1, 1, 1, 1}) / DIM + d.eps);
    store_step_input(d.out, head * DIM + col, out * scale * norm * silu(z));
}

} // namespace

void launch_delta_step(const Launch &launch, const DeltaNet &d) {
    start(launch, step_kernel, d.value_heads, 32 * STEP_WARPS, 0, d);
}

void launch_settling(const Launch &launch, float *state, const float *pending, int heads) {
    if (heads > 0) start(launch, settle_kernel, heads, 32 * STEP_WARPS, 0, state, pending);
}

} // namespace qw
