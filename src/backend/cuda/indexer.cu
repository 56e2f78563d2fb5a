/* Qwen4's indexer: it keeps a key for each block of tokens, scores the blocks on tensor cores, and
 * picks the best for each token. */
#include <algorithm>

#include "backend/cuda/device.cuh"
#include "backend/cuda/stream_kernels.h"

namespace qw {
namespace {

constexpr int SCORE_WARPS = 4;
constexpr int WARP_TILES = 2;    /* Of 16 blocks, whose keys a warp holds in its registers. */
constexpr int SCORE_TOKENS = 64; /* In prefill, per read of the keys. */
constexpr int SELECT_WARPS = 16;
constexpr int DIGITS = 256;

DEVICE qw_half *key_row(const Indexing &x, const Cursor &cursor, int row) {
    return cursor.pages[row / PAGE_TOKENS] + size_t(row % PAGE_TOKENS) * x.row_halves +
           x.layer_offset;
}

DEVICE float4 rounded(float4 quad) {
    float2 low = unpack(pack(quad.x, quad.y));
    float2 high = unpack(pack(quad.z, quad.w));
    return {low.x, low.y, high.x, high.y};
}

/* A warp's lanes have a quad each. */
DEVICE void norm_and_rotate(const Indexing &x, float4 quad, const float *norm,
                            const qw_logged_token *at, qw_half *out) {
    alignas(16) __shared__ float heads[1 + QW_INDEX_HEADS][QW_INDEX_DIM];
    float *head = heads[threadIdx.x / 32];
    int j = lane_id();
    float scale = rsqrtf(lane_sum(dot(quad, quad)) / QW_INDEX_DIM + x.eps);
    store4(head + 4 * j, quad * scale * load4(norm + 4 * j));
    __syncwarp();
    if (j < x.pairs) {
        float sine, cosine;
        uint64_t phase = x.rope_freq[j] * qw_logged_position(at, j);
        sincospif(float(int(phase >> 32)) * 0x1p-31F, &sine, &cosine);
        float first = head[j];
        head[j] = first * cosine - head[j + x.pairs] * sine;
        head[j + x.pairs] = head[j + x.pairs] * cosine + first * sine;
    }
    __syncwarp();
    store4(out + 4 * j, load4(head + 4 * j));
}

/* A block per token: a warp for its key, and one for each query. Raw keys of this pass are rounded
 * like those that come from their rows. */
template <Phase PHASE> __global__ void place_kernel(const Indexing x) {
    follow_previous_kernel();
    int token = blockIdx.x;
    int warp = warp_id();
    int col = 4 * lane_id();
    const float *projected = x.projected + size_t(token) * x.stride + warp * QW_INDEX_DIM + col;
    if (warp > 0)
        return norm_and_rotate(x, load4(projected), x.query_norm, &x.placements[token].own,
                               x.queries +
                                   (size_t(token) * QW_INDEX_HEADS + warp - 1) * QW_INDEX_DIM);
    const Cursor &cursor = cursor_at<PHASE>(x.by_token, token);
    int offset = token - cursor.first_token;
    int row = cursor.index + offset;
    if ((row + 1) % QW_INDEX_BLOCK) return store4(key_row(x, cursor, row) + col, load4(projected));
    float4 sum = {};
    for (int age = QW_INDEX_BLOCK - 1; age >= 0; age--)
        sum = sum + (age <= offset ? rounded(load4(projected - age * x.stride))
                                   : load4(key_row(x, cursor, row - age) + col));
    norm_and_rotate(x, sum * (1.0F / QW_INDEX_BLOCK), x.key_norm, &x.placements[token].block_start,
                    key_row(x, cursor, row));
}

/* As many tokens as have room for their ranks. */
struct Wave {
    int first_token, tokens, rank_stride;
};

DEVICE int row_of(const Cursor &cursor, int token) {
    return cursor.index + token - cursor.first_token;
}

/* A dot product may take its terms in any order, so a lane loads 16 bytes at a time, from the same
 * places of the keys and of the queries. */
DEVICE void load_vector(uint4 (&out)[QW_INDEX_DIM / 32], const qw_half *vector) {
#pragma unroll
    for (int i = 0; i < QW_INDEX_DIM / 32; i++)
        out[i] = reinterpret_cast<const uint4 *>(vector)[4 * i + lane_id() % 4];
}

/* Blocks are the product's rows, and the heads of two tokens its columns. No score is negative, so
 * their bits are in order; a rank is those plus 1. The grid is runs of blocks by groups of tokens.
 */
template <Phase PHASE> __global__ void score_kernel(const Indexing x, const Wave w) {
    constexpr int GROUP = PHASE == Phase::DECODE ? 1 : SCORE_TOKENS;
    follow_previous_kernel();
    int first = w.first_token + blockIdx.y * GROUP;
    int end = min(first + GROUP, w.first_token + w.tokens);
    const Cursor &cursor = cursor_at<PHASE>(x.by_token, first);
    int blocks = (row_of(cursor, end - 1) + 1) / QW_INDEX_BLOCK;
    if (blocks <= x.budget) return;
    int g = lane_id() / 4;
    for (int base = (blockIdx.x * SCORE_WARPS + warp_id()) * 16 * WARP_TILES; base < blocks;
         base += gridDim.x * SCORE_WARPS * 16 * WARP_TILES) {
        uint4 keys[2 * WARP_TILES][QW_INDEX_DIM / 32];
#pragma unroll
        for (int r = 0; r < 2 * WARP_TILES; r++)
            load_vector(keys[r],
                        key_row(x, cursor, min(base + 8 * r + g + 1, blocks) * QW_INDEX_BLOCK - 1));
        for (int pair = first; pair < end; pair += 2) {
            uint4 query[QW_INDEX_DIM / 32];
            size_t head = size_t(min(pair + g / 4, end - 1)) * QW_INDEX_HEADS + g % 4;
            load_vector(query, x.queries + head * QW_INDEX_DIM);
            int token = pair + lane_id() % 4 / 2;
#pragma unroll
            for (int r = 0; r < 2 * WARP_TILES; r += 2) {
                float sums[4] = {};
#pragma unroll
                for (int i = 0; i < QW_INDEX_DIM / 32; i++)
                    multiply_quads(sums, keys[r][i], keys[r + 1][i], query[i]);
                float upper = lane_sum(fmaxf(sums[0], 0) + fmaxf(sums[1], 0), 1, 2);
                float lower = lane_sum(fmaxf(sums[2], 0) + fmaxf(sums[3], 0), 1, 2);
                int block = base + 8 * (r + lane_id() % 2) + g;
                if (token < end && block < blocks)
                    x.ranks[size_t(token - w.first_token) * w.rank_stride + block] =
                        __float_as_uint(fabsf(lane_id() % 2 ? lower : upper)) + 1;
            }
        }
    }
}

/* One token's ranks, with 0 for the blocks that its window hides. */
struct Ranks {
    const unsigned *values;
    int count, first_hidden, end_hidden;

    DEVICE unsigned operator[](int block) const {
        return block >= first_hidden && block < end_hidden ? 0 : values[block];
    }
};

/* The lowest rank among the chosen, and how many blocks of just that rank they include. */
struct Threshold {
    unsigned rank;
    int ties;
};

/* The first warp finds the digit at which the count from the top reaches t.ties. */
DEVICE void extend(Threshold &t, const int (&counts)[DIGITS], int shift) {
    constexpr int EACH = DIGITS / 32;
    int own = 0;
    for (int i = 0; i < EACH; i++) own += counts[lane_id() * EACH + i];
    int from_here = own;
    for (int step = 1; step < 32; step *= 2) {
        int more = __shfl_sync(ALL_LANES, from_here, (lane_id() + step) % 32);
        if (lane_id() + step < 32) from_here += more;
    }
    int wanted = t.ties - (from_here - own);
    __syncwarp();
    if (wanted <= 0 || wanted > own) return;
    int digit = lane_id() * EACH + EACH - 1;
    for (; counts[digit] < wanted; digit--) wanted -= counts[digit];
    t = {t.rank | unsigned(digit) << shift, wanted};
}

/* A radix selection, from the top digit down. */
DEVICE Threshold find_threshold(const Ranks &ranks, int wanted) {
    __shared__ int counts[DIGITS];
    __shared__ Threshold found;
    if (threadIdx.x == 0) found = {0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
        __syncthreads();
        unsigned prefix = found.rank;
#pragma unroll 4
        for (int block = threadIdx.x; block < ranks.count; block += 32 * SELECT_WARPS) {
            unsigned digit = (ranks[block] ^ prefix) >> shift;
            if (digit < DIGITS) atomicAdd(&counts[digit], 1);
        }
        __syncthreads();
        if (warp_id() == 0) extend(found, counts, shift);
        __syncthreads();
    }
    return found;
}

/* Each warp takes a run of blocks: first it counts those above and at the threshold, and then it
 * lists them. The lower block wins a tie. */
DEVICE void list_blocks(const Ranks &ranks, Threshold least, int *out) {
    __shared__ int aboves[SELECT_WARPS], equals[SELECT_WARPS];
    int warp = warp_id();
    int run = div_up(div_up(ranks.count, SELECT_WARPS), 32) * 32;
    int above = 0;
    int equal = 0;
    for (int lists = 0; lists < 2; lists++) {
        for (int first = warp * run; first < min((warp + 1) * run, ranks.count); first += 32) {
            int block = first + lane_id();
            bool is_above = block < ranks.count && ranks[block] > least.rank;
            bool is_equal = block < ranks.count && ranks[block] == least.rank;
            unsigned above_lanes = __ballot_sync(ALL_LANES, is_above);
            unsigned equal_lanes = __ballot_sync(ALL_LANES, is_equal);
            unsigned lower_lanes = (1U << lane_id()) - 1;
            int ties = equal + __popc(equal_lanes & lower_lanes);
            if (lists && (is_above || (is_equal && ties < least.ties)))
                out[above + __popc(above_lanes & lower_lanes) + min(ties, least.ties)] = block;
            above += __popc(above_lanes);
            equal += __popc(equal_lanes);
        }
        if (lists) return;
        if (lane_id() == 0) aboves[warp] = above;
        if (lane_id() == 0) equals[warp] = equal;
        __syncthreads();
        above = equal = 0;
        for (int i = 0; i < warp; i++) {
            above += aboves[i];
            equal += equals[i];
        }
    }
}

template <Phase PHASE>
__global__ __launch_bounds__(32 * SELECT_WARPS) void select_kernel(const Indexing x, const Wave w) {
    follow_previous_kernel();
    int token = w.first_token + blockIdx.x;
    const Cursor &cursor = cursor_at<PHASE>(x.by_token, token);
    int row = row_of(cursor, token);
    Ranks ranks = {x.ranks + size_t(blockIdx.x) * w.rank_stride, (row + 1) / QW_INDEX_BLOCK,
                   div_up(cursor.opening, QW_INDEX_BLOCK),
                   cursor.window_start(row) / QW_INDEX_BLOCK};
    int *out = x.chosen + size_t(token) * x.budget;
    if (ranks.count > x.budget) return list_blocks(ranks, find_threshold(ranks, x.budget), out);
    for (int block = threadIdx.x; block < ranks.count; block += blockDim.x) out[block] = block;
}

} // namespace

void launch_indexer(const Launch &launch, const Indexing &x) {
    start(launch, FOR_PHASE(place_kernel, launch), x.tokens,
          32 * (x.queries ? 1 + QW_INDEX_HEADS : 1), 0, x);
    if (!x.queries) return;
    int stride = std::max(x.most_blocks, 1);
    int room = int(qw_min(x.rank_count / size_t(stride), size_t(x.tokens)));
    int runs =
        std::min(div_up(stride, SCORE_WARPS * 16 * WARP_TILES), 2 * launch.device->multiprocessors);
    for (int first = 0; first < x.tokens; first += room) {
        Wave w = {first, std::min(room, x.tokens - first), stride};
        int groups = launch.phase == Phase::DECODE ? w.tokens : div_up(w.tokens, SCORE_TOKENS);
        start(launch, FOR_PHASE(score_kernel, launch), dim3(runs, groups), 32 * SCORE_WARPS, 0, x,
              w);
        start(launch, FOR_PHASE(select_kernel, launch), w.tokens, 32 * SELECT_WARPS, 0, x, w);
    }
}

} // namespace qw
