#include "backend/cuda/handoff.cuh"
#include "backend/cuda/unpack.cuh"

extern "C" {
#include "backend/cpu/chain_method.h"
}

namespace qw {
namespace {

constexpr int WARPS = 8;
constexpr int WARP_UNITS = 2;
constexpr int CHUNK_UNITS = WARPS * WARP_UNITS;
constexpr int UNIT_SPANS = 4;
constexpr float ROUNDING_SHIFT = 0x1.8p23F;

/* --- The twins of cpu/float_kernels.h --- */

DEVICE float twin_exp(float x) {
    x = fminf(88, fmaxf(-88, x));
    float biased = fmaf(x, 1.44269504F, ROUNDING_SHIFT + 127);
    float power = biased - (ROUNDING_SHIFT + 127);
    float r = fmaf(power, 2.12194440e-4F, fmaf(power, -0.693359375F, x));
    constexpr float TAYLOR[] = {1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1, 1};
    float sum = TAYLOR[0];
#pragma unroll
    for (int i = 1; i < 7; i++) sum = fmaf(sum, r, TAYLOR[i]);
    return sum * __uint_as_float(__float_as_uint(biased) << 23);
}

/* A warp has a group, of which this lane has element `at` of all rows. */
DEVICE void quantize(float x, QuantizedRows out, int at) {
    float top = lane_max(fabsf(x));
    float code = fmaf(x, top > 1e-30F ? 127 / top : 0, ROUNDING_SHIFT) - ROUNDING_SHIFT;
    float scale = top * (1.0F / 127);
    float own = lane_sum(code, 1, 16) * scale;
    float other = __shfl_xor_sync(ALL_LANES, own, 16);
    store_decode_input(out.codes, at, code);
    if (at % 16 == 0) out.spans[at / 16] = {scale, own, own + other};
}

/* These two have a grid of rows by units, and a thread for each column. */
__global__ void input_kernel(const Handoff h, const Stream s, QuantizedRows out) {
    follow_previous_kernel();
    int at = (blockIdx.x * gridDim.y + blockIdx.y) * UNIT_COLS + threadIdx.x;
    float x = load1(s.input + decode_input_index(at));
    float squares = 0;
#pragma unroll 4
    for (int i = lane_id(); i < s.width / 16; i += 32)
        squares += s.squares[blockIdx.x * (s.width / 16) + i];
    x *= rsqrtf(lane_sum(squares) / float(s.width) + s.eps) / HEADROOM;
    h.mailbox.inputs[at] = x;
    quantize(x, out, at);
}

__global__ void activate_kernel(const Route *routes, const float *expanded, QuantizedRows out) {
    follow_previous_kernel();
    int width = gridDim.y * UNIT_COLS;
    int col = blockIdx.y * UNIT_COLS + threadIdx.x;
    float gate = expanded[2 * blockIdx.x * width + col];
    float up = expanded[(2 * blockIdx.x + 1) * width + col];
    if (routes[blockIdx.x].row == ON_GPU)
        quantize(up * gate / (1 + twin_exp(-gate)), out, blockIdx.x * width + col);
}

/* --- The twin of cpu/chain_kernels.h --- */

struct Factor {
    Tiles matrix;
    int bias, spans; /* As in qw_chain_method. */
};

struct Product {
    Factor factors[2]; /* Their results lie side by side. */
    const Route *routes;
    QuantizedRows inputs;
    int routes_per_input;
    float *out;
};

/* A row's step for one span: total = fma(offset, sum, fma(dot, scale, total)). */
struct alignas(16) Step {
    float dot, scale, offset, sum;
};

/* The tensor core's sums of small integers are exact. Column 2 t has only span t's inputs, so each
 * lane gets the dot products of its own rows and span. `unit` counts through all rows of inputs. */
template <class C>
DEVICE void find_steps(const Factor &f, const LaneUnit<C> &weights, QuantizedRows inputs, int unit,
                       Step (&steps)[QW_TILE_ROWS]) {
    int pair = lane_id() / 4;
    int span = unit * UNIT_SPANS + lane_id() % 4;
    int bias = qw_coding_has_levels(C::ID) ? weights.centre : f.bias;
    const auto *codes = reinterpret_cast<const uint2 *>(inputs.codes) + 4 * span;
    float4 x = inputs.spans[span];
    Fragment a[4];
    weights.codes.fragments(lane_id() % 2, {{1, 1}, {0, 0}}, bias, a);
    float dots[4] = {};
#pragma unroll
    for (int step = 0; step < 4; step++) {
        uint2 quad = pair == lane_id() % 4 * 2 ? codes[step] : uint2{};
        mma(dots, a[step], quad.x, quad.y);
    }
#pragma unroll
    for (int row = 0; row < 2; row++) {
        float whole = lane_sum(dots[2 * row], 1, 2);
        float scale = row ? weights.span.scale.y : weights.span.scale.x;
        float offset = row ? weights.span.offset.y : weights.span.offset.x;
        steps[2 * pair + row] = {f.spans == 2 ? dots[2 * row] : whole, scale * x.x,
                                 fmaf(scale, float(bias - weights.centre), offset),
                                 f.spans == 2 ? x.y : x.z};
    }
}

/* The grid is routes by tiles. The warps find the steps of a chunk of columns side by side, and
 * then a thread for each row takes them in order. The routes and the experts' addresses are there
 * before the wait, since the kernel before waited for them before it let this one start. */
__global__ __launch_bounds__(32 * WARPS, 4) void product_kernel(const __grid_constant__ Product p) {
    __shared__ Step steps[CHUNK_UNITS * UNIT_SPANS][QW_TILE_ROWS];
    Route route = {__ldcg(&p.routes[blockIdx.x].expert), __ldcg(&p.routes[blockIdx.x].row)};
    const Factor &f = p.factors[blockIdx.y / p.factors[0].matrix.tiles];
    const Tiles &m = f.matrix;
    const uint8_t *tile = tile_of(m, route.expert, blockIdx.y % m.tiles);
    for (unsigned at = 128 * threadIdx.x; at < m.tile_bytes && route.row == ON_GPU;
         at += 128 * 32 * WARPS)
        prefetch_line(tile + at);
    follow_previous_kernel();
    if (route.row != ON_GPU) return;
    int warp = warp_id();
    float total = 0;
    for (int first = 0; first < m.units; first += CHUNK_UNITS) {
        int units = min(CHUNK_UNITS, m.units - first);
        with_coding(m.coding, [&](auto coding) {
            using C = decltype(coding);
            if constexpr (C::INTEGER)
#pragma unroll 1
                for (int i = warp; i < units; i += WARPS)
                    find_steps(f, load_global_unit<C>(m, tile, first + i, lane_id() / 4), p.inputs,
                               blockIdx.x / p.routes_per_input * m.units + first + i,
                               steps[i * UNIT_SPANS + lane_id() % 4]);
        });
        __syncthreads();
#pragma unroll 8
        for (int i = 0; i < units * UNIT_SPANS && threadIdx.x < QW_TILE_ROWS; i += 3 - f.spans) {
            Step step = steps[i][threadIdx.x];
            total = fmaf(step.offset, step.sum, fmaf(step.dot, step.scale, total));
        }
        __syncthreads();
    }
    if (threadIdx.x < QW_TILE_ROWS)
        p.out[(blockIdx.x * gridDim.y + blockIdx.y) * QW_TILE_ROWS + threadIdx.x] = total;
}

Factor factor_of(const Tiles &m) {
    qw_coding coding = qw_coding_has_levels(m.coding) ? qw_expanded_coding(m.coding) : m.coding;
    qw_chain_method method =
        qw_chain_method_of(coding, qw_scaling_splits_groups(m.scaling) ? 2 : 1);
    return {m, method.bias, int(method.spans)};
}

/* --- To the CPU and back --- */

__global__ void dense_request_kernel(const Handoff h) {
    follow_previous_kernel();
    if (int token = threadIdx.x; token < h.tokens) {
        h.routes[token] = {0, token, 1};
        h.mailbox.request->routes[token] = {0, uint16_t(token)};
    }
    post_request(h, h.tokens);
}

constexpr int COMBINE_THREADS = 128;

/* The grid is tokens by runs of columns, and a thread has a quad. The next kernel fetches its
 * weights while the CPU works. */
__global__ void combine_kernel(const __grid_constant__ Combination c) {
    const Handoff &h = c.handoff;
    const Stream &s = c.stream;
    follow_previous_kernel();
    int token = blockIdx.x;
    int own = 4 * (blockIdx.y * COMBINE_THREADS + threadIdx.x);
    int col = min(own, s.width - 4);
    int at = token * s.width + col;
    const float *from[QW_MAX_ACTIVE_EXPERTS];
    float shares[QW_MAX_ACTIVE_EXPERTS];
    bool waits = false;
#pragma unroll
    for (int i = 0; i < QW_MAX_ACTIVE_EXPERTS; i++) {
        int index = token * h.active + min(i, h.active - 1);
        Route route = h.routes[index];
        waits |= route.row != ON_GPU;
        from[i] = col + (route.row == ON_GPU ? c.outputs + index * s.width
                                             : h.mailbox.outputs + route.row * s.width);
        shares[i] = route.share;
    }
    float4 value = load4(s.residual + at);
    float4 norm = load4(s.norm + col);
    float4 sum = {};
    if (c.shared_output)
        sum = load4(c.shared_output + at) *
              (sigmoid(c.router.scores[token * c.router.stride + c.router.gate_col]) * HEADROOM);
    if (waits) await_answer(h);
    float4 outputs[QW_MAX_ACTIVE_EXPERTS];
#pragma unroll
    for (int i = 0; i < QW_MAX_ACTIVE_EXPERTS; i++)
        outputs[i] = i < h.active ? __ldcv(reinterpret_cast<const float4 *>(from[i])) : float4{};
#pragma unroll
    for (int i = 0; i < QW_MAX_ACTIVE_EXPERTS; i++) sum = sum + outputs[i] * shares[i];
    value = value + sum;
    float squares = lane_sum(dot(value, value), 1, 4);
    if (own != col) return;
    store4(s.residual + at, value);
    store_inputs<Phase::DECODE>(s.input, at, value * norm * HEADROOM);
    if (at % 16 == 0) s.squares[at / 16] = squares;
}

} // namespace

void launch_handoff_input(const Launch &launch, const Handoff &h, const Stream &stream, int width,
                          QuantizedRows out) {
    start(launch, input_kernel, dim3(h.tokens, width / UNIT_COLS), UNIT_COLS, 0, h, stream, out);
}

void launch_dense_request(const Launch &launch, const Handoff &h) {
    start(launch, dense_request_kernel, 1, 32, 0, h);
}

void launch_twin_experts(const Launch &launch, const Handoff &h, const TwinExperts &e) {
    const auto &[gate, up, down] = e.tiles;
    int routes = h.tokens * h.active;
    start(launch, product_kernel, dim3(routes, 2 * gate.tiles), 32 * WARPS, 0,
          Product{{factor_of(gate), factor_of(up)}, h.routes, e.inputs, h.active, e.expanded});
    start(launch, activate_kernel, dim3(routes, down.units), UNIT_COLS, 0, h.routes, e.expanded,
          e.activations);
    start(launch, product_kernel, dim3(routes, down.tiles), 32 * WARPS, 0,
          Product{{factor_of(down)}, h.routes, e.activations, 1, e.outputs});
}

void launch_combination(const Launch &launch, const Combination &c) {
    start(launch, combine_kernel,
          dim3(c.handoff.tokens, div_up(c.stream.width, 4 * COMBINE_THREADS)), COMBINE_THREADS, 0,
          c);
}

} // namespace qw
