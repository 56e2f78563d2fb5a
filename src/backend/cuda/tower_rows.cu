/* The vision tower's work on single rows: pixels, biases, norms, activations and rotations. */
#include "backend/cuda/device.cuh"
#include "backend/cuda/tower_kernels.h"

namespace qw {
namespace {

constexpr int THREADS = 256;

/* A block per patch, and a thread per four values. */
__global__ void patch_kernel(const __grid_constant__ qw_tower_shape shape, const qw_pixels pixels,
                             qw_half *inputs) {
    int col = 4 * threadIdx.x;
    int channel = col / (QW_PATCH_PIXELS * QW_PATCH_PIXELS);
    qw_patch_place place = qw_patch_place_of(pixels.grid, blockIdx.x);
    size_t y = place.y * QW_PATCH_PIXELS + col / QW_PATCH_PIXELS % QW_PATCH_PIXELS;
    size_t x = place.x * QW_PATCH_PIXELS + col % QW_PATCH_PIXELS;
    const uint8_t *in = pixels.rgb + (y * pixels.grid.cols * QW_TOKEN_PIXELS + x) * 3 + channel;
    float centre = 255 * shape.mean[channel];
    float4 quad = {in[0] - centre, in[3] - centre, in[6] - centre, in[9] - centre};
    store_inputs<Phase::PREFILL>(inputs + size_t(blockIdx.x) * QW_PATCH_VALUES, col,
                                 quad * (1 / (255 * shape.deviation[channel])));
}

DEVICE float4 splat(float value) {
    return {value, value, value, value};
}

/* A warp per row. */
__global__ void update_kernel(const TowerUpdate u) {
    int row = blockIdx.x * (THREADS / 32) + warp_id();
    if (row >= u.rows) return;
    float *residual = u.residual + size_t(row) * u.width;
    qw_position_taps taps = {};
    if (u.table) taps = qw_tower_position_taps(u.table_side, u.grid, row);
    float sum = 0;
#pragma unroll 3
    for (int col = 4 * lane_id(); col < u.width; col += 128) {
        float4 value = load4(u.update + size_t(row) * u.update_stride + col) * (1 / HEADROOM) +
                       load4(u.bias + col);
        if (u.accumulates) value = value + load4(residual + col);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (u.table)
                value = value + load4(u.table + taps.rows[i] * u.width + col) * taps.weights[i];
        store4(residual + col, value);
        sum += dot(value, splat(1));
    }
    if (!u.norm) return;
    float4 shift = splat(-lane_sum(sum) / float(u.width));
    float squares = 0;
    for (int col = 4 * lane_id(); col < u.width; col += 128)
        squares += dot(load4(residual + col) + shift, load4(residual + col) + shift);
    float scale = rsqrtf(lane_sum(squares) / float(u.width) + QW_TOWER_EPS);
    for (int col = 4 * lane_id(); col < u.width; col += 128)
        store_inputs<Phase::PREFILL>(u.inputs + size_t(row / u.joined) * u.input_stride,
                                     row % u.joined * u.width + col,
                                     (load4(residual + col) + shift) * scale * load4(u.norm + col) +
                                         load4(u.norm_bias + col));
}

/* u / 2 * (1 + tanh(z)) is u * sigmoid(2 z). */
DEVICE float gelu(float u, bool exact) {
    if (exact) return u / 2 * (1 + erff(u * 0.707106781F));
    return u * sigmoid(u * (1.59576912F + 0.0713548163F * u * u));
}

/* A block per row. A unit is shuffled within itself, and lies within one warp. */
__global__ void gelu_kernel(const Gelu g) {
    qw_half *row = g.values + size_t(blockIdx.x) * g.stride;
    for (int first = 0; first < g.stride; first += 4 * THREADS) {
        int col = first + 4 * threadIdx.x;
        float4 u = col < g.cols ? load4(row + col) + load4(g.bias + col) : float4{};
        __syncwarp();
        if (col < g.stride)
            store_inputs<Phase::PREFILL>(
                row, col,
                {gelu(u.x, g.exact), gelu(u.y, g.exact), gelu(u.z, g.exact), gelu(u.w, g.exact)});
    }
}

DEVICE float2 biased_pair(const TowerAttention &a, const qw_half *row, int col) {
    float2 pair = unpack(*reinterpret_cast<const unsigned *>(row + col));
    return {pair.x + a.bias[col], pair.y + a.bias[col + 1]};
}

/* A block per patch. A thread takes two dimensions of a head, and reads their partners too. */
template <int DIM> __global__ void place_kernel(const __grid_constant__ TowerAttention a) {
    __shared__ float2 rotations[DIM / 2];
    int half = a.head_dim / 2;
    if (threadIdx.x < half) {
        qw_patch_place place = qw_patch_place_of(a.grid, blockIdx.x);
        float angle =
            float(threadIdx.x < half / 2 ? place.y : place.x) * a.frequencies[threadIdx.x];
        sincosf(angle, &rotations[threadIdx.x].y, &rotations[threadIdx.x].x);
    }
    __syncthreads();
    const qw_half *row = a.projected + size_t(blockIdx.x) * a.stride;
    for (int i = threadIdx.x; i < 3 * a.heads * (DIM / 2); i += THREADS) {
        int head = i / (DIM / 2); /* Of the queries, the keys and then the values. */
        int dim = i % (DIM / 2) * 2;
        int col = head * a.head_dim + dim;
        float2 out = dim < a.head_dim ? biased_pair(a, row, col) : float2{};
        if (dim < a.head_dim && head < 2 * a.heads) {
            bool is_first = dim < half;
            float2 other = biased_pair(a, row, is_first ? col + half : col - half);
            const float2 *r = rotations + (is_first ? dim : dim - half);
            float sign = is_first ? -1 : 1;
            float scale = head < a.heads ? LOG2_E * rsqrtf(float(a.head_dim)) : 1;
            out = {(out.x * r[0].x + sign * other.x * r[0].y) * scale,
                   (out.y * r[1].x + sign * other.y * r[1].y) * scale};
        }
        *reinterpret_cast<unsigned *>(a.head_of(0, head) + blockIdx.x * DIM + dim) =
            pack(out.x, out.y);
    }
}

} // namespace

void launch_patches(const Launch &launch, const qw_tower_shape &shape, qw_pixels pixels,
                    qw_half *inputs) {
    start(launch, patch_kernel, unsigned(qw_grid_tokens(pixels.grid) * QW_TOKEN_PATCHES),
          QW_PATCH_VALUES / 4, 0, shape, pixels, inputs);
}

void launch_tower_update(const Launch &launch, const TowerUpdate &update) {
    start(launch, update_kernel, div_up(update.rows, THREADS / 32), THREADS, 0, update);
}

void launch_gelu(const Launch &launch, const Gelu &gelu) {
    start(launch, gelu_kernel, gelu.rows, THREADS, 0, gelu);
}

void launch_tower_placing(const Launch &launch, const TowerAttention &a) {
    start(launch, a.padded_dim() == 64 ? place_kernel<64> : place_kernel<QW_MAX_TOWER_HEAD_DIM>,
          a.patches, THREADS, 0, a);
}

} // namespace qw
