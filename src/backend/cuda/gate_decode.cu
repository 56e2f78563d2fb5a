/* Decode of a gate of Qwen4's streams, in two kernels. The matrices are small, so a pass waits for
 * the kernels' latency and not for their bytes. Each warp unpacks its weights into registers while
 * earlier kernels run, and then polls for its inputs.
 *
 * The first kernel multiplies the streams by the down matrix, in parts that each lie within one
 * stream. The second adds up the parts under their streams' norms, multiplies by the up matrix and
 * mixes the streams. Both fold the last block's output in, and only the second stores the result.
 *
 * The second-level cache serves one line's requests in turn, so a block asks for each line once.
 * Neither kernel may spill registers: reloading one can take a microsecond. */
#include <algorithm>

#include "backend/cuda/polling.cuh"
#include "backend/cuda/stream_kernels.h"
#include "backend/cuda/unpack.cuh"

namespace qw {
namespace {

constexpr int TOKENS = 8; /* Per block: the tensor core's columns. */
constexpr int DOWN_WARPS = 8;
constexpr int WARP_UNITS = 2;
constexpr int PART_UNITS = DOWN_WARPS * WARP_UNITS;
constexpr int PADDING_BYTES = 16; /* Keeps the tokens' inputs in different banks. */
constexpr int TILE_FLOATS = QW_STREAMS * QW_TILE_ROWS;

/* The first kernel leaves a record for each token and tile: [part][stream][row], and then the
 * inputs' sums of squares as [part][stream]. The inject matrix's tile comes last. */
__host__ DEVICE int record_floats(int parts) {
    return parts * TILE_FLOATS + div_up(parts * QW_STREAMS, 32) * 32;
}

struct Plan {
    Gate gate;
    int parts, part_units; /* Per stream. */
    int tiles, record_floats;
    float inverse_width;
    bool waits; /* For the kernel before, in place of polling. */

    DEVICE unsigned record(int token, int tile) const {
        return (token * tiles + tile) * record_floats;
    }
};

/* [token][row], for the tensor core's 16 rows. */
constexpr int SUMS_BYTES = TOKENS * QW_TILE_ROWS * sizeof(float);

/* A lane's addresses for a warp's products. The inputs are [token][row_bytes]. */
struct Product {
    unsigned inputs, sums;

    DEVICE Product(unsigned unit, int row_bytes, unsigned warp_sums, int tokens)
        : inputs(held(unit + min(lane_id() / 4, tokens - 1) * row_bytes + lane_id() % 4 * 32)),
          sums(held(warp_sums + (lane_id() % 4 * 2 * QW_TILE_ROWS + lane_id() / 4 * 2) * 4)) {}

    DEVICE void multiply(float (&out)[4], const Fragment (&a)[4], int offset = 0) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            auto eight = load_shared<uint4>(inputs + offset + 16 * half);
            mma(out, a[2 * half], eight.x, eight.y);
            mma(out, a[2 * half + 1], eight.z, eight.w);
        }
    }

    DEVICE void store(const float (&out)[4]) const {
        store_shared(sums, float2{out[0], out[2]});
        store_shared(sums + 4 * QW_TILE_ROWS, float2{out[1], out[3]});
    }
};

/* What a fold takes of a block's output. */
DEVICE float share_of(const Gate &g, int token, int stream) {
    return g.fold == Fold::SHARED ? peek1(g.streams.shares + token * QW_STREAMS + stream) : 1;
}

/* --- The first kernel --- */

constexpr int PART_ROW_BYTES = 2 * PART_UNITS * UNIT_COLS + PADDING_BYTES;

struct DownShared {
    alignas(16) char inputs[TOKENS][PART_ROW_BYTES];
    /* [warp]: its sums, then each token's sum of squares. */
    alignas(16) char sums[DOWN_WARPS][SUMS_BYTES + 4 * TOKENS];
    float shares[TOKENS];
};

/* A thread's quad of the part, for each token in turn. */
struct Folding {
    const float *values, *output;
    int width;
    bool reads_values, reads_output;
    float4 norm;
    unsigned input, squares; /* Where they go. */

    /* For up to COUNT tokens, which is 1 or 2. */
    template <int COUNT> DEVICE void take(const float *shares, int count, bool has_waited) {
        float4 before[COUNT] = {};
        float4 added[COUNT] = {};
        float share[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            share[i] = shares[i];
            if (i < count && reads_values) before[i] = peek4(values + i * QW_STREAMS * width);
        }
        poll(has_waited, [&] {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                if (i < count && reads_output) added[i] = peek4(output + i * width);
            return is_pending(added[0], added[COUNT - 1]);
        });
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float4 x = fused(added[i], {share[i], share[i], share[i], share[i]}, before[i]);
            float4 y = x * norm;
            store_shared(input + i * PART_ROW_BYTES,
                         bits_as<float2>(uint2{pack(y.x, y.z), pack(y.y, y.w)}));
            float sum = lane_sum(dot(x, x));
            if (squares) store_shared(squares + 4 * i, sum);
        }
        values += COUNT * QW_STREAMS * width;
        output += COUNT * width;
        input += COUNT * PART_ROW_BYTES;
        if (squares) squares += 4 * COUNT;
    }
};

/* The grid is tiles, by parts and streams, by groups of tokens. */
__global__ __maxnreg__(80) void down_kernel(const __grid_constant__ Plan p) {
    __shared__ DownShared shared;
    allow_next_kernel();
    const Gate &g = p.gate;
    const Streams &s = g.streams;
    int warp = warp_id();
    int stream = blockIdx.y % QW_STREAMS;
    int first_token = blockIdx.z * TOKENS;
    int tokens = min(TOKENS, s.tokens - first_token);
    int stream_units = s.width / UNIT_COLS;
    int first_unit = blockIdx.y / QW_STREAMS * p.part_units;
    int units = min(p.part_units, stream_units - first_unit);
    bool has_quad = 4 * threadIdx.x < units * UNIT_COLS;
    int col = first_unit * UNIT_COLS + (has_quad ? 4 * threadIdx.x : 0);
    /* The norm waits in shared memory, since unpacking needs the registers. */
    copy_async(shared_address(shared.inputs) + 16 * threadIdx.x, g.norm + stream * s.width + col);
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
    if (threadIdx.x < TOKENS)
        shared.shares[threadIdx.x] =
            share_of(g, first_token + min(threadIdx.x, tokens - 1), stream);
    await_copies();
    auto norm =
        bits_as<float4>(load_shared<uint4>(shared_address(shared.inputs) + 16 * threadIdx.x));
    __syncthreads();

    unsigned inputs = shared_address(shared.inputs);
    unsigned sums = shared_address(shared.sums);
    Folding folding = {
        s.values + ((first_token * QW_STREAMS + stream) * s.width + col),
        s.residual + (first_token * s.width + col),
        s.width,
        has_quad && g.fold != Fold::START,
        has_quad && g.fold != Fold::NONE,
        norm * HEADROOM,
        unsigned(held(inputs + 8 * threadIdx.x)),
        unsigned(held(lane_id() ? 0 : sums + warp * sizeof *shared.sums + SUMS_BYTES))};
    Product product(inputs + warp * 2 * UNIT_COLS, PART_ROW_BYTES,
                    sums + warp * sizeof *shared.sums, tokens);
    /* Warp t finishes token t, and the lane after its rows has the squares. */
    bool has_row = lane_id() < QW_TILE_ROWS;
    unsigned results =
        held(sums + (has_row ? 4 * (warp * QW_TILE_ROWS + lane_id()) : SUMS_BYTES + 4 * warp));
    int out =
        p.record(first_token + warp, blockIdx.x) +
        (has_row ? blockIdx.y * QW_TILE_ROWS + lane_id() : p.parts * TILE_FLOATS + blockIdx.y);
    out = held(warp < tokens && lane_id() <= QW_TILE_ROWS ? out : -1);
    if (p.waits) await_previous_kernel();
    if (tokens == 1)
        folding.take<1>(shared.shares, 1, p.waits);
    else
#pragma unroll 1
        for (int t = 0; t < tokens; t += 2) folding.take<2>(shared.shares + t, tokens - t, p.waits);
    __syncthreads();
    /* Units past the part's end meet inputs of zero. */
    float first[4] = {};
    float second[4] = {};
    product.multiply(first, a[0]);
    product.multiply(second, a[1], DOWN_WARPS * 2 * UNIT_COLS);
    product.store(
        {first[0] + second[0], first[1] + second[1], first[2] + second[2], first[3] + second[3]});
    __syncthreads();
    if (out < 0) return;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < DOWN_WARPS; w++) sum += load_float(results + w * sizeof *shared.sums);
    g.parts[out] = sum;
}

/* --- The second kernel --- */

constexpr int RANK_ROW_BYTES = 2 * QW_MAX_STREAM_RANK + PADDING_BYTES;
/* With one token of a released model, it neither activates nor folds. */
constexpr int IDLE_WARP = 12;
constexpr int MAX_UNITS = QW_MAX_STREAM_RANK / UNIT_COLS;

struct UpShared {
    alignas(16) char inputs[TOKENS][RANK_ROW_BYTES];
    alignas(16) char sums[MAX_UNITS][QW_STREAMS][SUMS_BYTES + 32]; /* In different banks. */
    float scales[TOKENS][QW_STREAMS];
    float2 folded[TOKENS * TILE_FLOATS]; /* A value, and the weight of its norm. */
};

/* A thread's part in a record of the first kernel, which sixteen lanes have as [stream][quad]. It
 * ends up with one row of the tile. */
struct Activation {
    const float *quad, *squares;
    unsigned input, scale; /* Where they go in shared memory, or 0. */
    int share;             /* Its index in the next shares, or -1. */

    /* `index` counts the block's records. */
    DEVICE Activation(const Plan &p, int first_token, int tokens, int index, UpShared &shared) {
        bool is_real = index < tokens * p.tiles;
        index = min(index, tokens * p.tiles - 1);
        int token = quotient(index, p.tiles);
        int tile = index - token * p.tiles;
        int stream = lane_id() / 4 % 4;
        int row = lane_id() % 4 * 4 + stream;
        unsigned record = p.record(first_token, index);
        quad = p.gate.parts + (record + lane_id() % 16 * 4);
        squares = p.gate.parts + (record + p.parts * TILE_FLOATS + row);
        bool injects = tile == p.gate.down.tiles;
        unsigned inputs = shared_address(shared.inputs[token]);
        input = held(
            is_real && !injects ? inputs + 2 * decode_input_index(tile * QW_TILE_ROWS + row) : 0);
        scale = held(is_real && tile == 0 && row < QW_STREAMS
                         ? shared_address(shared.scales[token] + row)
                         : 0);
        share = held(is_real && injects && blockIdx.x == 0 && row < QW_STREAMS
                         ? (first_token + token) * QW_STREAMS + row
                         : -1);
    }

    /* Over the stream's parts. Its four lanes have the squares between them. */
    DEVICE float4 sum_parts(const Plan &p, unsigned lane, float &own_squares) const {
        constexpr int AT_ONCE = 3;
        float4 quads[AT_ONCE] = {};
        bool has_squares = lane % 4 < min(p.parts, AT_ONCE);
        poll(p.waits, [&] {
            if (has_squares) own_squares = peek1(squares);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (i == 0 || i < p.parts) quads[i] = peek4(quad + i * TILE_FLOATS);
            return is_pending(quads[2], quads[1], quads[0], own_squares);
        });
        float4 sum = quads[0] + quads[1] + quads[2];
#pragma unroll 1
        for (int i = AT_ONCE; i < p.parts; i++) {
            float more = 0;
            poll(p.waits, [&] {
                if (lane % 4 == 0) more = peek1(squares + i * QW_STREAMS);
                return is_pending(quads[0] = peek4(quad + i * TILE_FLOATS), more);
            });
            sum = sum + quads[0];
            own_squares += more;
        }
        return sum;
    }

    DEVICE void run(const Plan &p, unsigned lane) {
        float own_squares = 0;
        float4 own = sum_parts(p, lane, own_squares);
        float inverse_norm =
            rsqrtf(fmaf(lane_sum(own_squares, 1, 4), p.inverse_width, p.gate.streams.eps));
        own = own * (inverse_norm * (1 / HEADROOM / QW_STREAMS));
        /* The streams' lanes trade halves, until each has the sum of one of the quad's columns. */
        auto trade = [&](float low, float high, int bit) {
            return (lane & bit ? high : low) +
                   __shfl_xor_sync(ALL_LANES, lane & bit ? low : high, bit);
        };
        float even = trade(own.x, own.z, 8);
        float sum = trade(even, trade(own.y, own.w, 8), 4);
        float opening = sigmoid(sum);
        if (scale) store_shared(scale, inverse_norm);
        if (input) store_shared(input, qw_half(pack(sum * opening, 0)));
        if (share >= 0) p.gate.next_shares[share] = 2 * opening;
    }
};

/* The next gate has an inject matrix's records, even if this one has not. */
DEVICE void reset_next_parts(const Plan &p) {
    int floats = p.gate.streams.tokens * (p.gate.down.tiles + 1) * p.record_floats;
    int block = blockIdx.y * gridDim.x + blockIdx.x;
#pragma unroll 1
    for (int at = 4 * (32 * block + lane_id()); at < floats; at += 128 * gridDim.x * gridDim.y)
        store4(p.gate.next_parts + at, {PENDING, PENDING, PENDING, PENDING});
}

/* A value of the streams that a thread folds and mixes. The last threads have the first token's,
 * since the first ones have its activations. */
struct Value {
    int item, token, stream, row;
    int col, at, output_at;

    DEVICE Value(const Streams &s, int thread)
        : item(blockDim.x - 1 - thread), token(item / TILE_FLOATS), stream(item % QW_STREAMS),
          row(item / QW_STREAMS % QW_TILE_ROWS), col(blockIdx.x * QW_TILE_ROWS + row),
          at(((blockIdx.y * TOKENS + token) * QW_STREAMS + stream) * s.width + col),
          output_at((blockIdx.y * TOKENS + token) * s.width + col) {}
};

DEVICE void fold(const Plan &p, const Value &v, UpShared &shared) {
    const Gate &g = p.gate;
    const Streams &s = g.streams;
    float norm = g.norm[v.stream * s.width + v.col];
    float before = g.fold == Fold::START ? 0 : peek1(s.values + v.at);
    float share = share_of(g, blockIdx.y * TOKENS + v.token, v.stream);
    float output = 0;
    if (g.fold != Fold::NONE)
        poll(p.waits, [&] { return is_pending(output = peek1(s.residual + v.output_at)); });
    shared.folded[v.item] = {fmaf(output, share, before), norm};
}

/* The grid is tiles of a stream by groups of tokens. A warp has one unit for one stream. */
__global__ __maxnreg__(48) void up_kernel(const __grid_constant__ Plan p) {
    __shared__ UpShared shared;
    const Gate &g = p.gate;
    const Streams &s = g.streams;
    int warp = warp_id();
    int first_token = blockIdx.y * TOKENS;
    int tokens = min(TOKENS, s.tokens - first_token);
    int unit = warp / QW_STREAMS;
    int tile = warp % QW_STREAMS * gridDim.x + blockIdx.x;
    Fragment a[1][4];
    unpack_units(g.up, g.up.data + size_t(tile) * g.up.tile_bytes, lane_id() / 4, a,
                 [&](int) { return min(unit, g.up.units - 1); });
    /* No sooner, since the loads above would queue behind the next kernel's. */
    allow_next_kernel();
    if (warp == IDLE_WARP) reset_next_parts(p);
    Activation activation(p, first_token, tokens, threadIdx.x / 16, shared);
    unsigned lane = held(lane_id());
    if (p.waits) await_previous_kernel();
    if (Value v(s, threadIdx.x); held_uniform(v.token) < tokens) fold(p, v, shared);
#pragma unroll 1
    for (int first = 2 * warp; first < tokens * p.tiles;) {
        activation.run(p, lane);
        if ((first += blockDim.x / 16) < tokens * p.tiles)
            activation = Activation(p, first_token, tokens, first + lane / 16, shared);
    }
    /* The shuffle keeps the compiler from holding these since the start. */
    unsigned thread = held(threadIdx.x);
    Product product(shared_address(shared.inputs) +
                        min(thread / 32 / QW_STREAMS, g.up.units - 1) * 2 * UNIT_COLS,
                    RANK_ROW_BYTES,
                    shared_address(shared.sums) + thread / 32 * sizeof **shared.sums, tokens);
    Value v(s, thread);
    __syncthreads();
    float sums[4] = {};
    product.multiply(sums, a[0]);
    product.store(sums);
    bool mixes = held_uniform(v.token) < tokens;
    float2 folded = mixes ? shared.folded[v.item] : float2{};
    float weighted =
        mixes ? folded.x * folded.y * shared.scales[v.token][v.stream] * (HEADROOM / QW_STREAMS)
              : 0;
    unsigned gates =
        shared_address(shared.sums[0][v.stream]) + 4 * (v.token * QW_TILE_ROWS + v.row);
    qw_half *out = g.out + decode_input_index(v.output_at);
    __syncthreads();
    if (mixes) {
        float gate = 0;
#pragma unroll
        for (int i = 0; i < MAX_UNITS; i++)
            if (i < g.up.units) gate += load_float(gates + i * sizeof *shared.sums);
        store_if(v.stream == 0, out,
                 qw_half(pack(lane_sum(weighted * sigmoid(gate), 1, QW_STREAMS), 0)));
        s.values[v.at] = folded.x;
        if (v.stream == 0) s.residual[v.output_at] = PENDING;
    }
}

int parts_of(int width) {
    return div_up(width / UNIT_COLS, PART_UNITS);
}

} // namespace

size_t gate_part_floats(const qw_shape &shape) {
    return DECODE_TOKENS * (shape.stream_rank / QW_TILE_ROWS + 1) *
           size_t(record_floats(parts_of(int(shape.hidden))));
}

void launch_gate(const Launch &launch, const Gate &g) {
    int parts = parts_of(g.streams.width);
    Plan p = {g,
              parts,
              div_up(g.streams.width / UNIT_COLS, parts),
              g.down.tiles + g.inject.tiles,
              record_floats(parts),
              1 / float(g.streams.width),
              g.fold != Fold::SHARED};
    int groups = div_up(g.streams.tokens, TOKENS);
    start(launch, down_kernel, dim3(p.tiles, QW_STREAMS * parts, groups), 32 * DOWN_WARPS, 0, p);
    start(launch, up_kernel, dim3(g.streams.width / QW_TILE_ROWS, groups),
          std::max(32 * QW_STREAMS * g.up.units, TOKENS * TILE_FLOATS), 0, p);
}

} // namespace qw
