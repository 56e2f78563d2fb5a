/* Qwen4's indexer: it keeps a key for each block of tokens, scores the blocks on tensor cores, and
 * picks the best for each token. */
#include <algorithm>

#include "backend/cuda/device.cuh"
#include "backend/cuda/stream_kernels.h"

namespace qw {
namespace {

constexpr int SCORE_WARPS = 4;
constexpr int LANE_BLOCKS = 8; /* A warp holds the keys of 8 times as many in its registers. */
constexpr int WARP_BLOCKS = 8 * LANE_BLOCKS;
constexpr int SCORE_TOKENS = 128; /* In prefill, per read of the keys. */
constexpr int SELECT_WARPS = 16;
constexpr int HELD_QUADS = 4; /* Of ranks, in a thread's registers. */

DEVICE qw_half *key_row(const Indexing &x, const Cursor &cursor, int row) {
    return cursor.pages[row / PAGE_TOKENS] + size_t(row % PAGE_TOKENS) * x.row_halves +
           x.layer_offset;
}

DEVICE float4 rounded(float4 quad) {
    return unpack(uint2{pack(quad.x, quad.y), pack(quad.z, quad.w)});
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
    int token = blockIdx.x;
    int warp = warp_id();
    /* It crosses the bus while the kernel before runs. */
    qw_logged_token at = warp > 0 ? x.placements[token].own : x.placements[token].block_start;
    follow_previous_kernel();
    int col = 4 * lane_id();
    const float *projected = x.projected + size_t(token) * x.stride + warp * QW_INDEX_DIM + col;
    if (warp > 0)
        return norm_and_rotate(x, load4(projected), x.query_norm, &at,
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
    norm_and_rotate(x, sum * (1.0F / QW_INDEX_BLOCK), x.key_norm, &at, key_row(x, cursor, row));
}

/* As many tokens as have room for their ranks. */
struct Wave {
    int first_token, tokens;
    int padded_blocks, rank_stride;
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

/* Stores a lane's ranks for one token. No score is negative, so their bits are in order. A rank is
 * those plus 1, or 0 for a block that the token does not see. */
DEVICE void store_ranks(const Indexing &x, const Wave &w, const Cursor &cursor, int token,
                        bool is_real, int first_block, const float (&scores)[LANE_BLOCKS]) {
    int row = row_of(cursor, token);
    int blocks = (row + 1) / QW_INDEX_BLOCK;
    int first_hidden = div_up(cursor.opening, QW_INDEX_BLOCK);
    int end_hidden = cursor.window_start(row) / QW_INDEX_BLOCK;
    unsigned ranks[LANE_BLOCKS];
    unsigned best = 0;
#pragma unroll
    for (int i = 0; i < LANE_BLOCKS; i++) {
        int block = first_block + i;
        bool is_seen = block < blocks && (block < first_hidden || block >= end_hidden);
        ranks[i] = is_seen ? __float_as_uint(scores[i]) + 1 : 0;
        best = max(best, ranks[i]);
    }
    static_assert(RANK_GROUP == 2 * LANE_BLOCKS);
    best = max(best, __shfl_xor_sync(ALL_LANES, best, 4));
    if (!is_real) return;
    unsigned *out = x.ranks + size_t(token - w.first_token) * w.rank_stride;
#pragma unroll
    for (int i = 0; i < LANE_BLOCKS; i += 4)
        *reinterpret_cast<uint4 *>(out + first_block + i) = {ranks[i], ranks[i + 1], ranks[i + 2],
                                                             ranks[i + 3]};
    if (first_block % RANK_GROUP == 0) out[w.padded_blocks + first_block / RANK_GROUP] = best;
}

/* Blocks are the product's rows, and eight tokens its columns, one head after another. The grid is
 * runs of blocks by groups of tokens. */
template <Phase PHASE> __global__ void score_kernel(const Indexing x, const Wave w) {
    constexpr int GROUP = PHASE == Phase::DECODE ? 1 : SCORE_TOKENS;
    __shared__ unsigned sink[32 * SCORE_WARPS];
    int first = w.first_token + blockIdx.y * GROUP;
    int end = min(first + GROUP, w.first_token + w.tokens);
    const Cursor cursor = cursor_at<PHASE>(x.by_token, first);
    follow_previous_kernel();
    int blocks = (row_of(cursor, end - 1) + 1) / QW_INDEX_BLOCK;
    if (blocks <= x.budget) return;
    int g = lane_id() / 4;
    for (int base = (blockIdx.x * SCORE_WARPS + warp_id()) * WARP_BLOCKS; base < blocks;
         base += gridDim.x * SCORE_WARPS * WARP_BLOCKS) {
        int own = base + g * LANE_BLOCKS;
        uint4 keys[LANE_BLOCKS][QW_INDEX_DIM / 32];
#pragma unroll
        for (int r = 0; r < LANE_BLOCKS; r++)
            load_vector(keys[r], key_row(x, cursor, min(own + r + 1, blocks) * QW_INDEX_BLOCK - 1));
#pragma unroll 1
        for (int octet = first; octet < end; octet += 8) {
            size_t heads = size_t(min(octet + g, end - 1)) * QW_INDEX_HEADS;
            /* The keys leave no registers for later queries, so those go to the first-level cache.
             */
            constexpr int TOKEN_SECTORS = QW_INDEX_HEADS * QW_INDEX_DIM / 16;
            for (int i = (octet + 8) * TOKEN_SECTORS + threadIdx.x;
                 i < min(octet + 16, end) * TOKEN_SECTORS; i += blockDim.x)
                copy_cached<4>(shared_address(sink + threadIdx.x), x.queries + 16 * size_t(i));
            float scores[2][LANE_BLOCKS] = {};
#pragma unroll
            for (int head = 0; head < QW_INDEX_HEADS; head++) {
                uint4 query[QW_INDEX_DIM / 32];
                load_vector(query, x.queries + (heads + head) * QW_INDEX_DIM);
#pragma unroll
                for (int r = 0; r < LANE_BLOCKS; r += 2) {
                    float sums[4] = {};
#pragma unroll
                    for (int i = 0; i < QW_INDEX_DIM / 32; i++)
                        multiply_quads(sums, keys[r][i], keys[r + 1][i], query[i]);
#pragma unroll
                    for (int i = 0; i < 4; i++) scores[i % 2][r + i / 2] += fmaxf(sums[i], 0);
                }
            }
#pragma unroll
            for (int i = 0; i < (GROUP > 1 ? 2 : 1); i++) {
                int token = octet + lane_id() % 4 * 2 + i;
                store_ranks(x, w, cursor, token, token < end, own, scores[i]);
            }
        }
    }
    await_copies();
}

/* Of the threads' values: the sum of all, and of those in the warps before this one. Consecutive
 * calls must differ in `turn`, 0 or 1. */
struct Tally {
    int all, earlier_warps;

    DEVICE Tally(int value, int turn) {
        __shared__ int warp_sums[2][SELECT_WARPS];
        int warp = threadIdx.x / 32;
        value = __reduce_add_sync(ALL_LANES, value);
        if (lane_id() == 0) warp_sums[turn][warp] = value;
        __syncthreads();
        value = lane_id() < SELECT_WARPS ? warp_sums[turn][lane_id()] : 0;
        all = __reduce_add_sync(ALL_LANES, value);
        earlier_warps = __reduce_add_sync(ALL_LANES, lane_id() < warp ? value : 0);
    }
};

DEVICE int sum_of_earlier_lanes(int value) {
    int sum = value;
    for (int step = 1; step < 32; step *= 2) {
        int more = __shfl_sync(ALL_LANES, sum, (lane_id() - step) & 31);
        if (lane_id() >= step) sum += more;
    }
    return sum - value;
}

/* Lists the `wanted` highest of some ranks, in ascending order of their indices. The lower index
 * wins a tie. index_of(q) is that of the first rank of quad q, and grows with q. */
template <class IndexOf>
DEVICE void list_highest(const unsigned *ranks, int quads, IndexOf index_of, int wanted, int *out) {
    int each = div_up(quads, 32 * SELECT_WARPS);
    int first = threadIdx.x * each;
    int count = min(each, quads - first);
    auto load = [&](int i) {
        return __ldcg(reinterpret_cast<const uint4 *>(ranks + index_of(first + i)));
    };
    uint4 held[HELD_QUADS];
#pragma unroll
    for (int i = 0; i < HELD_QUADS; i++) held[i] = i < count ? load(i) : uint4{};
    auto for_ranks = [&](auto visit) {
        auto visit_quad = [&](uint4 quad, int i) {
#pragma unroll
            for (int j = 0; j < 4; j++) visit((&quad.x)[j], i, j);
        };
#pragma unroll
        for (int i = 0; i < HELD_QUADS; i++)
            if (i < count) visit_quad(held[i], i);
#pragma unroll 1
        for (int i = HELD_QUADS; i < count; i++) visit_quad(load(i), i);
    };
    auto count_from = [&](unsigned least) {
        int n = 0;
        for_ranks([&](unsigned rank, int, int) { n += rank >= least; });
        return n;
    };

    /* A search from the top bit down, for the lowest rank that is listed. */
    unsigned least = 0;
    int turn = 0;
#pragma unroll 1
    for (unsigned bit = 1U << 30; bit; bit /= 2) {
        int n = Tally(count_from(least | bit), turn ^= 1).all;
        if (n >= wanted) least |= bit;
        if (n == wanted) break;
    }
    int above = count_from(least + 1);
    int equal = count_from(least) - above;
    Tally aboves(above, turn ^ 1);
    int ties = wanted - aboves.all;
    equal = Tally(equal, turn).earlier_warps + sum_of_earlier_lanes(equal);
    out += aboves.earlier_warps + sum_of_earlier_lanes(above) + min(equal, ties);
    for_ranks([&](unsigned rank, int i, int j) {
        if (rank > least || (rank == least && equal++ < ties)) *out++ = index_of(first + i) + j;
    });
}

/* The best blocks lie in as many of the best groups, so only those groups' ranks are read. */
template <Phase PHASE>
__global__ __launch_bounds__(32 * SELECT_WARPS) void select_kernel(const Indexing x, const Wave w) {
    __shared__ int best_groups[QW_MAX_INDEX_BUDGET];
    int token = w.first_token + blockIdx.x;
    int blocks = (row_of(cursor_at<PHASE>(x.by_token, token), token) + 1) / QW_INDEX_BLOCK;
    follow_previous_kernel();
    int *out = x.chosen + size_t(token) * x.budget;
    if (blocks <= x.budget) {
        for (int block = threadIdx.x; block < blocks; block += blockDim.x) out[block] = block;
        return;
    }
    const unsigned *ranks = x.ranks + size_t(blockIdx.x) * w.rank_stride;
    int groups = div_up(blocks, RANK_GROUP);
    bool narrows = groups > x.budget;
    if (narrows)
        list_highest(
            ranks + w.padded_blocks, div_up(groups, 4), [](int quad) { return 4 * quad; }, x.budget,
            best_groups);
    __syncthreads();
    constexpr int QUADS = RANK_GROUP / 4;
    auto index_of = [&](int quad) {
        return narrows ? best_groups[quad / QUADS] * RANK_GROUP + quad % QUADS * 4 : 4 * quad;
    };
    list_highest(ranks, min(groups, x.budget) * QUADS, index_of, x.budget, out);
}

} // namespace

void launch_indexer(const Launch &launch, const Indexing &x) {
    start(launch, FOR_PHASE(place_kernel, launch), x.tokens,
          32 * (x.queries ? 1 + QW_INDEX_HEADS : 1), 0, x);
    if (!x.queries) return;
    int padded = padded_blocks(x.most_blocks);
    int stride = rank_stride(x.most_blocks);
    int room = int(qw_min(x.rank_count / size_t(stride), size_t(x.tokens)));
    if (room < x.tokens && room > SCORE_TOKENS) room -= room % SCORE_TOKENS;
    int runs =
        std::min(div_up(padded, SCORE_WARPS * WARP_BLOCKS), 2 * launch.device->multiprocessors);
    for (int first = 0; first < x.tokens; first += room) {
        Wave w = {first, std::min(room, x.tokens - first), padded, stride};
        int groups = launch.phase == Phase::DECODE ? w.tokens : div_up(w.tokens, SCORE_TOKENS);
        start(launch, FOR_PHASE(score_kernel, launch), dim3(runs, groups), 32 * SCORE_WARPS, 0, x,
              w);
        start(launch, FOR_PHASE(select_kernel, launch), w.tokens, 32 * SELECT_WARPS, 0, x, w);
    }
}

} // namespace qw
