/* Decode of a gate of Qwen4's streams, in two kernels. The matrices are small, so a pass waits for
 * the kernels' latency and not for their bytes. Each warp unpacks its weights into registers while
 * earlier kernels run.
 *
 * The first kernel multiplies the streams by the down matrix, in parts that each lie within one
 * stream. The second adds up the parts under their streams' norms, multiplies by the up matrix and
 * mixes the streams. Both fold the last block's output in, and only the second stores the result.
 */
#include "backend/cuda/block_output.cuh"
#include "backend/cuda/unpack.cuh"

namespace qw {
namespace {

constexpr int TOKENS = 8; /* Per block: the tensor core's columns. */
constexpr int DOWN_WARPS = 8;
constexpr int WARP_UNITS = 2;
constexpr int PART_UNITS = DOWN_WARPS * WARP_UNITS;
constexpr int PADDING = 8; /* Keeps the tokens' inputs in different banks. */

/* A part's row has the results of the down and inject matrices, and then these. */
enum Trailer { SQUARES, SHARE, TRAILER_FLOATS = 4 };

struct Plan {
    Gate gate;
    int rank, parts; /* Per stream. */

    __host__ DEVICE int trailer() const {
        return rank + QW_TILE_ROWS;
    }

    DEVICE float *row(int token, int stream, int part) const {
        return gate.parts +
               ((token * QW_STREAMS + stream) * parts + part) * (trailer() + TRAILER_FLOATS);
    }
};

using TileSums = float[TOKENS][QW_TILE_ROWS];

/* `inputs` is the unit's, for the lane's token. */
DEVICE void multiply_unit(float (&sums)[4], const Fragment (&a)[4], const qw_half *inputs,
                          int tokens) {
    const auto *pairs = reinterpret_cast<const uint2 *>(inputs) + lane_id() % 4 * 4;
#pragma unroll
    for (int step = 0; step < 4; step++) {
        uint2 quad = lane_id() / 4 < tokens ? pairs[step] : uint2{};
        mma(sums, a[step], quad.x, quad.y);
    }
}

DEVICE void store_sums(TileSums &out, const float (&sums)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) out[lane_id() % 4 * 2 + i % 2][lane_id() / 4 * 2 + i / 2] = sums[i];
}

/* The grid is tiles, by parts, by groups of tokens. A thread has one quad of the part. */
__global__ __maxnreg__(72) void down_kernel(const __grid_constant__ Plan p) {
    alignas(16) __shared__ qw_half inputs[TOKENS][PART_UNITS * UNIT_COLS + PADDING];
    __shared__ TileSums warp_sums[DOWN_WARPS];
    __shared__ float warp_squares[DOWN_WARPS][TOKENS];
    allow_next_kernel();
    const Gate &g = p.gate;
    const Streams &s = g.streams;
    int warp = warp_id();
    int stream = blockIdx.y / p.parts;
    int part = blockIdx.y % p.parts;
    int first_token = blockIdx.z * TOKENS;
    int tokens = min(TOKENS, s.tokens - first_token);
    int stream_units = s.width / UNIT_COLS;
    int first_unit = part * stream_units / p.parts;
    int units = (part + 1) * stream_units / p.parts - first_unit;
    bool has_quad = 4 * threadIdx.x < units * UNIT_COLS;
    int col = first_unit * UNIT_COLS + (has_quad ? 4 * threadIdx.x : 0);
    float4 norm = load4(g.norm + stream * s.width + col) * HEADROOM;
    bool injects = blockIdx.x == g.down.tiles;
    const Tiles &m = injects ? g.inject : g.down;
    const uint8_t *tile = m.data + size_t(injects ? 0 : blockIdx.x) * m.tile_bytes;
    /* The second kernel may find no room until the kernel before this one has ended. */
    unsigned line =
        (threadIdx.x * gridDim.x * gridDim.y + blockIdx.y * gridDim.x + blockIdx.x) * 128;
    if (line < g.up.tiles * g.up.tile_bytes) prefetch_line(g.up.data + line);
    Fragment a[WARP_UNITS][4];
    unpack_units(m, tile, lane_id() / 4, a, [&](int i) {
        return stream * stream_units + first_unit + min(i * DOWN_WARPS + warp, units - 1);
    });

    await_previous_kernel();
#pragma unroll 2
    for (int t = 0; t < tokens; t++) {
        size_t index = size_t(first_token + t) * QW_STREAMS + stream;
        float4 x = folded(g.fold, load4(s.values + index * s.width + col),
                          load4(s.residual + (first_token + t) * s.width + col), s.shares[index]);
        store_inputs<Phase::DECODE>(inputs[t], 4 * threadIdx.x, x * norm);
        if (blockIdx.x > 0) continue;
        float squares = lane_sum(has_quad ? dot(x, x) : 0);
        if (lane_id() == 0) warp_squares[warp][t] = squares;
    }
    __syncthreads();
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < WARP_UNITS; i++)
        if (int unit = i * DOWN_WARPS + warp; unit < units)
            multiply_unit(sums, a[i], inputs[lane_id() / 4] + unit * UNIT_COLS, tokens);
    store_sums(warp_sums[warp], sums);
    __syncthreads();
    int t = threadIdx.x / QW_TILE_ROWS;
    int row = threadIdx.x % QW_TILE_ROWS;
    if (t >= tokens) return;
    auto total = [&](auto of_warp) {
        float sum = 0;
#pragma unroll
        for (int w = 0; w < DOWN_WARPS; w++) sum += of_warp(w);
        return sum;
    };
    float *out = p.row(first_token + t, stream, part);
    out[blockIdx.x * QW_TILE_ROWS + row] = total([&](int w) { return warp_sums[w][t][row]; });
    if (blockIdx.x > 0 || row > 0) return;
    out[p.trailer() + SQUARES] = total([&](int w) { return warp_squares[w][t]; });
    out[p.trailer() + SHARE] = s.shares[(first_token + t) * QW_STREAMS + stream];
}

/* Four of the first kernel's results for a stream, and the inverse of that stream's norm. */
DEVICE float4 sum_parts(const Plan &p, int token, int stream, int col, float &scale) {
    constexpr int AT_ONCE = 3;
    float4 sum = {};
    float squares = 0;
#pragma unroll 1
    for (int first = 0; first < p.parts; first += AT_ONCE)
#pragma unroll
        for (int i = first; i < first + AT_ONCE; i++) {
            const float *row = p.row(token, stream, min(i, p.parts - 1));
            float weight = i < p.parts;
            sum = sum + load4(row + col) * weight;
            squares += row[p.trailer() + SQUARES] * weight;
        }
    scale = rsqrtf(__fdividef(squares, float(p.gate.streams.width)) + p.gate.streams.eps);
    return sum * (scale / HEADROOM);
}

struct UpShared {
    alignas(16) qw_half inputs[TOKENS][QW_MAX_STREAM_RANK + PADDING];
    float scales[TOKENS][QW_STREAMS];
    float weighted[TOKENS][QW_STREAMS][QW_TILE_ROWS]; /* The streams times the norm's weights. */
};

/* Four lanes have the streams of a quad. The quad after the rank has the new shares. */
DEVICE void activate(const Plan &p, int first_token, int tokens, UpShared &shared) {
    int width = p.rank + QW_STREAMS;
    for (int first = warp_id() * 32; first < tokens * width; first += blockDim.x) {
        int item = min(first + lane_id(), tokens * width - 1);
        int t = quotient(item, width);
        int stream = lane_id() % QW_STREAMS;
        int col = (item - t * width) & -QW_STREAMS;
        float scale;
        float4 own = sum_parts(p, first_token + t, stream, col, scale) * (1.0F / QW_STREAMS);
        float4 sum = {lane_sum(own.x, 1, QW_STREAMS), lane_sum(own.y, 1, QW_STREAMS),
                      lane_sum(own.z, 1, QW_STREAMS), lane_sum(own.w, 1, QW_STREAMS)};
        if (item != first + lane_id()) continue;
        if (col == 0) shared.scales[t][stream] = scale;
        if (stream > 0) continue;
        if (col < p.rank)
            store_inputs<Phase::DECODE>(shared.inputs[t], col, sum * sigmoid(sum));
        else if (blockIdx.x == 0 && p.gate.inject.tiles)
            store4(p.gate.streams.shares + (first_token + t) * QW_STREAMS, sigmoid(sum) * 2);
    }
}

/* The grid is tiles of a stream by groups of tokens. A warp has one unit for one stream. */
__global__ __maxnreg__(40) void up_kernel(const __grid_constant__ Plan p) {
    __shared__ UpShared shared;
    __shared__ TileSums warp_sums[QW_STREAMS * QW_MAX_STREAM_RANK / UNIT_COLS];
    allow_next_kernel();
    const Gate &g = p.gate;
    const Streams &s = g.streams;
    int warp = warp_id();
    int first_token = blockIdx.y * TOKENS;
    int tokens = min(TOKENS, s.tokens - first_token);
    /* The last threads fold, since with one token the first ones have the activations. */
    int item = blockDim.x - 1 - threadIdx.x;
    int row = item % QW_TILE_ROWS;
    int col = blockIdx.x * QW_TILE_ROWS + row;
    int stream = item / QW_TILE_ROWS % QW_STREAMS;
    float norm = g.norm[stream * s.width + col];
    int tile = warp % QW_STREAMS * gridDim.x + blockIdx.x;
    Fragment a[1][4];
    unpack_units(g.up, g.up.data + size_t(tile) * g.up.tile_bytes, lane_id() / 4, a,
                 [&](int) { return warp / QW_STREAMS; });

    await_previous_kernel();
    constexpr int TOKEN_ITEMS = QW_STREAMS * QW_TILE_ROWS;
    for (int t = item / TOKEN_ITEMS; t < tokens; t += blockDim.x / TOKEN_ITEMS) {
        int token = first_token + t;
        float &value = s.values[(token * QW_STREAMS + stream) * s.width + col];
        float x = folded(g.fold, value, s.residual[token * s.width + col],
                         p.row(token, stream, 0)[p.trailer() + SHARE]);
        value = x;
        shared.weighted[t][stream][row] = x * norm;
    }
    activate(p, first_token, tokens, shared);
    __syncthreads();
    float sums[4] = {};
    multiply_unit(sums, a[0], shared.inputs[lane_id() / 4] + warp / QW_STREAMS * UNIT_COLS, tokens);
    store_sums(warp_sums[warp], sums);
    __syncthreads();
    int t = item / QW_TILE_ROWS;
    if (t >= tokens) return;
    float mixed = 0;
#pragma unroll
    for (int i = 0; i < QW_STREAMS; i++) {
        float gate = 0;
#pragma unroll
        for (int unit = 0; unit < QW_MAX_STREAM_RANK / UNIT_COLS; unit++)
            if (unit < g.up.units) gate += warp_sums[unit * QW_STREAMS + i][t][row];
        mixed += shared.weighted[t][i][row] * shared.scales[t][i] * sigmoid(gate);
    }
    int at = (first_token + t) * s.width + col;
    store_decode_input(g.out, at, mixed * (HEADROOM / QW_STREAMS));
    s.residual[at] = 0;
}

int parts_of(int width) {
    return div_up(width / UNIT_COLS, PART_UNITS);
}

} // namespace

size_t gate_part_floats(const qw_shape &shape) {
    return size_t(DECODE_TOKENS * QW_STREAMS * parts_of(int(shape.hidden))) *
           (shape.stream_rank + QW_TILE_ROWS + TRAILER_FLOATS);
}

void launch_gate(const Launch &launch, const Gate &g) {
    Plan p = {g, g.up.units * UNIT_COLS, parts_of(g.streams.width)};
    int groups = div_up(g.streams.tokens, TOKENS);
    start(launch, down_kernel, dim3(g.down.tiles + g.inject.tiles, QW_STREAMS * p.parts, groups),
          32 * DOWN_WARPS, 0, p);
    start(launch, up_kernel, dim3(g.streams.width / QW_TILE_ROWS, groups),
          32 * QW_STREAMS * g.up.units, 0, p);
}

} // namespace qw
