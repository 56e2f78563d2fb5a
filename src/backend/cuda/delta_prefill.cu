/* Prefill of Gated DeltaNet, between its two products. The recurrence runs token by token with the
 * state in registers. The chunked form would be faster, but its bits would depend on where a span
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
__global__ __launch_bounds__(32 * WARPS, 6) void convolve_kernel(const DeltaNet d) {
    int head = blockIdx.x * WARPS + warp_id();
    if (head >= channel_heads(d)) return;
    int channel = head * DIM + 4 * lane_id();
    int first = blockIdx.y * RUN_TOKENS;
    int value_head = head - 2 * d.key_heads;
    float4 taps[QW_CONV_WIDTH];
    float4 window[QW_CONV_WIDTH];
    uint2 raws[RUN_TOKENS]; /* As floats they would take most of the registers. */
#pragma unroll
    for (int j = 0; j < QW_CONV_WIDTH; j++)
        taps[j] = load4(d.conv + j * channel_heads(d) * DIM + channel);
#pragma unroll
    for (int t = 0; t < RUN_TOKENS; t++)
        raws[t] = *reinterpret_cast<const uint2 *>(projected_row(d, min(first + t, d.tokens - 1)) +
                                                   channel);
#pragma unroll
    for (int j = 1; j < QW_CONV_WIDTH; j++)
        window[j] = first ? load4(projected_row(d, first + j - QW_CONV_WIDTH) + channel)
                          : load4(history_of(d, *d.by_span, j - QW_CONV_WIDTH) + channel);
#pragma unroll
    for (int t = 0; t < RUN_TOKENS; t++) {
        size_t token = first + t;
        float4 y = {};
#pragma unroll
        for (int j = 0; j < QW_CONV_WIDTH; j++) {
            window[j] = j < QW_CONV_HISTORY ? window[j + 1] : unpack(raws[t]);
            y = fused(taps[j], window[j], y);
        }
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

constexpr int SCAN_COLS = 8 * WARPS;
constexpr int SCAN_TOKENS = 32;
/* In shared memory a key's second half starts here, in other banks than its first. */
constexpr int PADDED_HALF = DIM / 2 + 32;

/* The inputs of the recurrence for a run of tokens. */
struct ScanRun {
    /* A token's query, and the next token's key. */
    alignas(16) qw_half probes[SCAN_TOKENS][2][PADDED_HALF + DIM / 2];
    alignas(16) qw_half values[SCAN_TOKENS][SCAN_COLS];
    float2 gates[SCAN_TOKENS];
};

DEVICE qw_half *scan_values(const DeltaNet &d, int token) {
    return d.values + (size_t(token) * d.value_heads + blockIdx.y) * DIM + blockIdx.x * SCAN_COLS;
}

/* `query` is the span's first token's. */
DEVICE void fetch_run(const DeltaNet &d, const qw_half *query, int first, ScanRun &run) {
    int is_key = lane_id() / 16;
    const qw_half *from = query + is_key * d.key_heads * DIM + lane_id() % 16 * 8;
    int to = lane_id() / 8 % 2 * PADDED_HALF + lane_id() % 8 * 8;
#pragma unroll
    for (int i = 0; i < SCAN_TOKENS; i += WARPS) {
        int t = i + threadIdx.x / 32;
        copy_async(shared_address(run.probes[t][is_key] + to),
                   from + unsigned(min(first + t + is_key, d.tokens - 1) * 2 * d.key_heads * DIM));
    }
    static_assert(SCAN_TOKENS * SCAN_COLS == 8 * 32 * WARPS);
    int t = threadIdx.x / 4;
    int col = threadIdx.x % 4 * 8;
    int token = min(first + t, d.tokens - 1);
    copy_async(shared_address(run.values[t] + col), scan_values(d, token) + col);
    if (col == 0)
        copy_cached<8>(shared_address(run.gates + t),
                       d.gates + (size_t(token) * d.value_heads + blockIdx.y) * 2);
}

/* A lane's share of a query and of the next token's key. */
struct Probes {
    /* The tensor core's columns 0 to 3 get the key and the others the query: the even ones the
     * elements for rows 0 to 7, and the odd ones those for the rest. */
    uint4 pairs[2];
    uint4 key; /* In lane 4 g + t, from element 64 (g % 2) + 16 (g / 2) + 8 t on. */

    /* The key lies `key_offset` after the query, and the elements 64 to 127 of each start at
     * `second_half`. */
    DEVICE Probes(const qw_half *query, int key_offset, int second_half) {
        int g = lane_id() / 4;
        int t = lane_id() % 4;
        const qw_half *probe = query + ((g < 4 ? key_offset : 0) + 16 * t + g % 2 * 8);
        pairs[0] = *reinterpret_cast<const uint4 *>(probe);
        pairs[1] = *reinterpret_cast<const uint4 *>(probe + second_half);
        key = *reinterpret_cast<const uint4 *>(query + key_offset + g % 2 * second_half +
                                               g / 2 * 16 + t % 2 * 8);
    }
};

/* All that a lane needs for a token. It is loaded one token early. */
struct Token {
    Probes probes;
    float2 gates;
    qw_half value;

    DEVICE Token(const ScanRun &run, int t)
        : probes(run.probes[t][0], PADDED_HALF + DIM / 2, PADDED_HALF), gates(run.gates[t]),
          value(run.values[t][threadIdx.x / 4]) {}
};

/* A warp's 8 columns of a head's state, held in f32 as the sums of 8 tensor-core products. Each
 * token waits for the one before, so narrow strips in many warps are faster than wide ones.
 *
 * Rows g and g + 8 of a tile both belong to column g. In tile i, lane 4 g + t has key 16 t + i, and
 * that plus 64, plus 8 and plus 72. */
struct Strip {
    float tiles[8][4];
    uint4 key;   /* For the next update. */
    float known; /* The column times the next key where t < 2, and else times the last query. */

    template <class Visit> DEVICE void for_cells(float *column, Visit visit) {
#pragma unroll
        for (int i = 0; i < 32; i++)
            visit(column[(16 * (lane_id() % 4) + i / 4 + i % 2 * 64 + i / 2 % 2 * 8) * DIM],
                  tiles[i / 4][i % 4]);
    }

    DEVICE void read(const Probes &probes) {
        const auto &pairs = probes.pairs;
        float sums[2][4] = {};
#pragma unroll
        for (int i = 0; i < 8; i += 4)
#pragma unroll
            for (int p = 0; p < 2; p++)
                mma(sums[p],
                    {pack(tiles[i][p], tiles[i + 1][p]), pack(tiles[i][2 + p], tiles[i + 1][2 + p]),
                     pack(tiles[i + 2][p], tiles[i + 3][p]),
                     pack(tiles[i + 2][2 + p], tiles[i + 3][2 + p])},
                    i ? pairs[p].z : pairs[p].x, i ? pairs[p].w : pairs[p].y);
        known = (sums[0][0] + sums[0][3]) + (sums[1][0] + sums[1][3]);
        key = probes.key;
    }

    /* Decays the state, and adds the key times the change. The product is 8 deep, and masks leave
     * each row of a tile one term: the key's element in lane t = 0 for rows 0 to 7, else in t = 1.
     */
    DEVICE void write(float value, float2 gates) {
        float change = fmaf(-__fmul_rn(gates.x, gates.y), known, __fmul_rn(gates.y, value));
        unsigned twice = pack(change, change);
        unsigned upper = lane_id() % 4 == 0 ? 0xffff : 0;
        unsigned lower = lane_id() % 4 == 1 ? 0xffff : 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
#pragma unroll
            for (float &cell : tiles[i]) cell = __fmul_rn(cell, gates.x);
            mma(tiles[i], twice & upper << i % 2 * 16, twice & lower << i % 2 * 16,
                (&key.x)[i / 2]);
        }
    }

    /* `out` is the lane's column of the token's output. */
    DEVICE void advance(const Token &token, qw_half *out) {
        write(load1(&token.value), token.gates);
        read(token.probes);
        store_if(lane_id() % 4 == 2, out, qw_half(pack(known, 0)));
    }
};

/* A block per quarter of a head. Its outputs replace the values. */
__global__ __launch_bounds__(32 * WARPS, 2) void scan_kernel(const DeltaNet d) {
    __shared__ ScanRun runs[2];
    int col = threadIdx.x / 4;
    unsigned out_stride = d.value_heads * DIM;
    float *column =
        d.by_span->memory + d.state + blockIdx.y * DIM * DIM + blockIdx.x * SCAN_COLS + col;
    const qw_half *query = d.keys + key_head_of(d, blockIdx.y) * DIM;
    Strip strip;
    fetch_run(d, query, 0, runs[0]);
    strip.for_cells(column, [](float stored, float &cell) { cell = stored; });
    strip.read(Probes(query, d.key_heads * DIM, DIM / 2));
    for (int first = 0, buffer = 0; first < d.tokens; first += SCAN_TOKENS, buffer ^= 1) {
        await_copies();
        __syncthreads();
        qw_half *out = scan_values(d, first) + col;
        if (first + SCAN_TOKENS < d.tokens) {
            fetch_run(d, query, first + SCAN_TOKENS, runs[buffer ^ 1]);
            Token next(runs[buffer], 0);
            /* Unrolled in full, the loop outgrows the instruction cache. */
#pragma unroll 16
            for (int t = 0; t < SCAN_TOKENS; t++, out += out_stride) {
                Token token = next;
                next = Token(runs[buffer], (t + 1) % SCAN_TOKENS);
                strip.advance(token, out);
            }
        } else {
#pragma unroll 1
            for (int t = 0; first + t < d.tokens; t++)
                strip.advance(Token(runs[buffer], t), out + t * out_stride);
        }
    }
    strip.for_cells(column, [](float &stored, float cell) { stored = cell; });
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
        out = out * scale * norm;
        store_inputs<Phase::PREFILL>(d.out + token * width, col,
                                     (d.sigmoid_gate ? out : out * z) * sigmoid(z));
    }
    if (token + QW_CONV_HISTORY < d.tokens) return;
    for (int col = 4 * threadIdx.x; col < channel_heads(d) * DIM; col += 4 * blockDim.x)
        store4(history_of(d, *d.by_span, token) + col, load4(row + col));
}

} // namespace

void launch_delta_prefill(const Launch &launch, const DeltaNet &d) {
    start(launch, convolve_kernel,
          dim3(div_up(channel_heads(d), WARPS), div_up(d.tokens, RUN_TOKENS)), 32 * WARPS, 0, d);
    start(launch, scan_kernel, dim3(DIM / SCAN_COLS, d.value_heads), 32 * WARPS, 0, d);
    start(launch, finish_kernel, d.tokens, 512, 0, d);
}

} // namespace qw
