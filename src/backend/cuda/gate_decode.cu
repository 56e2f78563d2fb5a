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
    float inverse_width;

    __host__ DEVICE int trailer() const {
        return rank + QW_TILE_ROWS;
    }

    __host__ DEVICE int row_floats() const {
        return trailer() + TRAILER_FLOATS;
    }

    DEVICE float *row(int token, int stream, int part) const {
        return gate.parts + unsigned(((token * QW_STREAMS + stream) * parts + part) * row_floats());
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

    const float *share = s.shares + (first_token * QW_STREAMS + stream);
    const float *values = s.values + ((first_token * QW_STREAMS + stream) * s.width + col);
    const float *output = s.residual + (first_token * s.width + col);
    float *out = p.row(first_token + threadIdx.x / QW_TILE_ROWS, stream, part);
    have_ready(share, values, output, out);

    await_previous_kernel();
#pragma unroll 2
    for (int t = 0; t < tokens; t++, values += QW_STREAMS * s.width, output += s.width) {
        float4 x = folded(g.fold, load4(values), load4(output), share[t * QW_STREAMS]);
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
    out[blockIdx.x * QW_TILE_ROWS + row] = total([&](int w) { return warp_sums[w][t][row]; });
    if (blockIdx.x > 0 || row > 0) return;
    out[p.trailer() + SQUARES] = total([&](int w) { return warp_squares[w][t]; });
    out[p.trailer() + SHARE] = share[t * QW_STREAMS];
}

/* A thread's quad of the first kernel's results for a token. Four lanes have its streams. */
struct Quad {
    int token, col; /* The token counts from the block's first. */
    const float *row;

    DEVICE Quad(const Plan &p, int first_token, int tokens, int item) {
        int width = p.rank + QW_STREAMS;
        token = quotient(item, width);
        col = (item - token * width) & -QW_STREAMS;
        row = p.row(first_token + min(token, tokens - 1), item % QW_STREAMS, 0);
    }

    /* Over the stream's parts. It also gives the inverse of that stream's norm. */
    DEVICE float4 sum(const Plan &p, float &scale) const {
        constexpr int AT_ONCE = 3;
        float4 sum = {};
        float squares = 0;
        const float *part = row;
#pragma unroll 1
        for (int left = p.parts; left > 0; left -= AT_ONCE) {
            float4 quads[AT_ONCE] = {};
            float own[AT_ONCE] = {};
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++, part += p.row_floats()) {
                if (i < left) quads[i] = load4(part + col);
                if (i < left) own[i] = part[p.trailer() + SQUARES];
            }
            __syncwarp(); /* Keeps the compiler from putting some of those loads off. */
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                sum = sum + quads[i];
                squares += own[i];
            }
        }
        scale = rsqrtf(fmaf(squares, p.inverse_width, p.gate.streams.eps));
        return sum * (scale / HEADROOM);
    }
};

struct UpShared {
    alignas(16) qw_half inputs[TOKENS][QW_MAX_STREAM_RANK + PADDING];
    float scales[TOKENS][QW_STREAMS];
    float weighted[TOKENS][QW_STREAMS][QW_TILE_ROWS]; /* The streams times the norm's weights. */
};

/* The quad after the rank has the new shares. */
DEVICE void activate(const Plan &p, int first_token, int tokens, Quad quad, UpShared &shared) {
    int stream = lane_id() % QW_STREAMS;
    float scale;
    float4 own = quad.sum(p, scale) * (1.0F / QW_STREAMS);
    float4 sum = {lane_sum(own.x, 1, QW_STREAMS), lane_sum(own.y, 1, QW_STREAMS),
                  lane_sum(own.z, 1, QW_STREAMS), lane_sum(own.w, 1, QW_STREAMS)};
    float4 opening = sigmoid(sum);
    if (quad.token >= tokens) return;
    if (quad.col == 0) shared.scales[quad.token][stream] = scale;
    if (stream > 0) return;
    if (quad.col < p.rank)
        store_inputs<Phase::DECODE>(shared.inputs[quad.token], quad.col, sum * opening);
    else if (blockIdx.x == 0 && p.gate.inject.tiles)
        store4(p.gate.streams.shares + (first_token + quad.token) * QW_STREAMS, opening * 2);
}

/* The grid is tiles of a stream by groups of tokens. A warp has one unit for one stream. */
__global__ __maxnreg__(48) void up_kernel(const __grid_constant__ Plan p) {
    __shared__ UpShared shared;
    __shared__ TileSums warp_sums[QW_STREAMS * QW_MAX_STREAM_RANK / UNIT_COLS];
    allow_next_kernel();
    const Gate &g = p.gate;
    const Streams &s = g.streams;
    int warp = warp_id();
    int first_token = blockIdx.y * TOKENS;
    int tokens = min(TOKENS, s.tokens - first_token);
    /* The last threads fold, since with one token the first ones have the activations. */
    unsigned item = blockDim.x - 1 - threadIdx.x;
    int row = item % QW_TILE_ROWS;
    int col = blockIdx.x * QW_TILE_ROWS + row;
    int stream = item / QW_TILE_ROWS % QW_STREAMS;
    float norm = g.norm[stream * s.width + col];
    int tile = warp % QW_STREAMS * gridDim.x + blockIdx.x;
    Fragment a[1][4];
    unpack_units(g.up, g.up.data + size_t(tile) * g.up.tile_bytes, lane_id() / 4, a,
                 [&](int) { return warp / QW_STREAMS; });
    Quad quad(p, first_token, tokens, threadIdx.x);
    have_ready(quad.row, quad.col);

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
    int items = tokens * (p.rank + QW_STREAMS);
    for (int first = warp * 32; first < items;) {
        activate(p, first_token, tokens, quad, shared);
        if ((first += blockDim.x) < items) quad = Quad(p, first_token, tokens, first + lane_id());
    }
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
    Plan p = {g, g.up.units * UNIT_COLS, parts_of(g.streams.width), 1 / float(g.streams.width)};
    int groups = div_up(g.streams.tokens, TOKENS);
    start(launch, down_kernel, dim3(g.down.tiles + g.inject.tiles, QW_STREAMS * p.parts, groups),
          32 * DOWN_WARPS, 0, p);
    start(launch, up_kernel, dim3(g.streams.width / QW_TILE_ROWS, groups),
          32 * QW_STREAMS * g.up.units, 0, p);
}

} // namespace qw
