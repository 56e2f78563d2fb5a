/* Scores the blocks of Qwen4's indexer on tensor cores. Besides its ranks, a token gets the highest
 * of each RANK_GROUP of them. */
#include <algorithm>

#include "backend/cuda/indexer.cuh"
#include "backend/cuda/ring.cuh"
#include "backend/cuda/tensor_core.cuh"

namespace qw {
namespace {

/* --- Decode: blocks are the product's rows, and a token's heads its columns --- */

constexpr int DECODE_WARPS = 4;
constexpr int WARP_GROUPS = 4; /* Whose keys a warp holds in its registers. */
static_assert(RANK_GROUP == 16 && WARP_GROUPS * RANK_GROUP == RANK_TILE && QW_INDEX_HEADS == 4);

/* A dot product may take its terms in any order, so a lane loads 16 bytes at a time, from the same
 * places of the keys and of the queries. */
using Vector = uint4[QW_INDEX_DIM / 32];

DEVICE void load_vector(Vector &out, const qw_half *vector) {
#pragma unroll
    for (int i = 0; i < QW_INDEX_DIM / 32; i++)
        out[i] = __ldcg(reinterpret_cast<const uint4 *>(vector) + 4 * i + lane_id() % 4);
}

/* Of a group's blocks 2 g and 2 g + 1, in all of lanes 4 g to 4 g + 3. */
DEVICE float2 score_group(const Vector (&keys)[2], const Vector &query) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < QW_INDEX_DIM / 32; i++)
        multiply_quads(sums, keys[0][i], keys[1][i], query[i]);
    return {lane_sum(fmaxf(sums[0], 0) + fmaxf(sums[1], 0), 1, 2),
            lane_sum(fmaxf(sums[2], 0) + fmaxf(sums[3], 0), 1, 2)};
}

/* The grid is runs of blocks by tokens. Keys of earlier passes are loaded before the wait. */
__global__ __launch_bounds__(32 * DECODE_WARPS, 2) void decode_kernel(const Indexing x,
                                                                      const IndexWave w) {
    allow_next_kernel();
    int token = w.first_token + blockIdx.y;
    const Cursor cursor = x.by_token[token];
    SeenBlocks seen(cursor, token);
    int g = lane_id() / 4;
    int t = lane_id() % 4;
    unsigned *out = ranks_of(x, w, token);
    for (int first = (blockIdx.x * DECODE_WARPS + warp_id()) * RANK_TILE;
         seen.count > x.budget && first < seen.count;
         first += gridDim.x * DECODE_WARPS * RANK_TILE) {
        const qw_half *tile = block_key(x, cursor, first);
        if (first + RANK_TILE > cursor.index / QW_INDEX_BLOCK) await_previous_kernel();
        Vector keys[WARP_GROUPS][2];
#pragma unroll
        for (int i = 0; i < 2 * WARP_GROUPS; i++) {
            int block = min(i / 2 * RANK_GROUP + 2 * g + i % 2, seen.count - 1 - first);
            load_vector(keys[i / 2][i % 2], tile + block * QW_INDEX_BLOCK * x.row_halves);
        }
        await_previous_kernel();
        Vector query;
        load_vector(query, x.queries + (token * QW_INDEX_HEADS + g % 4) * QW_INDEX_DIM);
        float2 own = {};
#pragma unroll
        for (int i = 0; i < WARP_GROUPS; i++)
            if (float2 scores = score_group(keys[i], query); i == t) own = scores;
        int block = first + t * RANK_GROUP + 2 * g;
        uint2 ranks = {seen.rank(block, own.x), seen.rank(block + 1, own.y)};
        *reinterpret_cast<uint2 *>(out + block) = ranks;
        unsigned best = max(ranks.x, ranks.y);
#pragma unroll
        for (int bit = 4; bit < 32; bit *= 2)
            best = max(best, __shfl_xor_sync(ALL_LANES, best, bit));
        if (g == 0) out[w.padded_blocks + block / RANK_GROUP] = best;
    }
    await_previous_kernel();
}

/* --- Prefill: a warp's rows are the heads of eight tokens, and a ring brings tiles of keys --- */

constexpr int CONSUMER_WARPS = SCORE_TOKENS / 8;
constexpr int STEPS = QW_INDEX_DIM / 16;
constexpr int TILE_BYTES = QW_INDEX_DIM / 64 * PANEL_BYTES;
constexpr int SLOTS = 4;

/* Lane 4 g + t gets columns 8 j + 2 t and the next. In this order they are quad t of each group. */
DEVICE int block_of_column(int col) {
    return col / 16 * 16 + col % 8 / 2 * 4 + col / 8 % 2 * 2 + col % 2;
}

DEVICE void produce(const Indexing &x, const Cursor &cursor, int blocks, Ring &ring) {
    constexpr int CHUNKS = QW_INDEX_DIM / 8;
    int thread = threadIdx.x % PRODUCERS;
    int chunk = thread % CHUNKS;
#pragma unroll 1
    for (int first = blockIdx.x * RANK_TILE; first < blocks; first += gridDim.x * RANK_TILE) {
        const qw_half *tile = block_key(x, cursor, first) + 8 * chunk;
        unsigned to = ring.memory + ring.slot * TILE_BYTES + chunk / 8 * PANEL_BYTES;
        ring.await_empty();
#pragma unroll
        for (int i = 0; i < RANK_TILE; i += PRODUCERS / CHUNKS) {
            int col = i + thread / CHUNKS;
            int block = min(block_of_column(col), blocks - 1 - first);
            copy_async(to + panel_offset(col, chunk % 8),
                       tile + block * QW_INDEX_BLOCK * x.row_halves);
        }
        ring.publish();
    }
    await_copies();
}

/* Each of four lanes has a value for each of them, and gets the greatest of those for itself. */
DEVICE unsigned greatest_for_lane(const unsigned (&values)[4]) {
    auto trade = [](unsigned low, unsigned high, int bit) {
        bool is_high = lane_id() & bit;
        return max(is_high ? high : low, __shfl_xor_sync(ALL_LANES, is_high ? low : high, bit));
    };
    unsigned even = trade(values[0], values[2], 2);
    return trade(even, trade(values[1], values[3], 2), 1);
}

/* sums[i] has heads 2 i and 2 i + 1 as its two rows. `out` is NULL for a token past the end. */
DEVICE void store_ranks(const Sums (&sums)[2], const SeenBlocks &seen, int first, int padded_blocks,
                        unsigned *out) {
    int own = first + lane_id() % 4 * 4;
    unsigned ranks[RANK_TILE / 4];
#pragma unroll
    for (int i = 0; i < RANK_TILE / 4; i++) {
        int at = i / 2 * 4 + i % 2;
        ranks[i] = __float_as_uint((fmaxf(sums[0][at], 0) + fmaxf(sums[0][at + 2], 0)) +
                                   (fmaxf(sums[1][at], 0) + fmaxf(sums[1][at + 2], 0))) +
                   1;
    }
    if (__any_sync(ALL_LANES, !seen.has_all(first, first + RANK_TILE)))
#pragma unroll
        for (int i = 0; i < RANK_TILE / 4; i++)
            if (int block = own + i / 4 * RANK_GROUP + i % 4; !seen.has_all(block, block + 1))
                ranks[i] = 0;
    unsigned bests[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint4 quad = {ranks[4 * i], ranks[4 * i + 1], ranks[4 * i + 2], ranks[4 * i + 3]};
        if (out) *reinterpret_cast<uint4 *>(out + own + i * RANK_GROUP) = quad;
        bests[i] = max(max(quad.x, quad.y), max(quad.z, quad.w));
    }
    unsigned best = greatest_for_lane(bests);
    if (out) out[padded_blocks + first / RANK_GROUP + lane_id() % 4] = best;
}

DEVICE void consume(const Indexing &x, const IndexWave &w, const Cursor &cursor, int token,
                    int blocks, Ring &ring) {
    int last = w.first_token + w.tokens - 1;
    unsigned *out = token <= last ? ranks_of(x, w, token) : nullptr;
    token = min(token, last);
    SeenBlocks seen(cursor, token);
    const auto *pairs = reinterpret_cast<const unsigned *>(x.queries) +
                        (size_t(token) * QW_INDEX_HEADS * QW_INDEX_DIM / 2 + lane_id() % 4);
    Fragment queries[2][STEPS];
#pragma unroll
    for (int head = 0; head < QW_INDEX_HEADS; head++)
#pragma unroll
        for (int i = 0; i < 2 * STEPS; i++)
            queries[head / 2][i / 2][i % 2 * 2 + head % 2] = pairs[head * QW_INDEX_DIM / 2 + 4 * i];
#pragma unroll 1
    for (int first = blockIdx.x * RANK_TILE; first < blocks; first += gridDim.x * RANK_TILE) {
        unsigned keys = ring.memory + ring.slot * TILE_BYTES;
        Sums sums[2];
        clear(sums[0]);
        clear(sums[1]);
        ring.await_full();
        admit_async();
        begin_products();
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int i = 0; i < 2; i++)
                multiply<false>(sums[i], queries[i][step], keys + step / 4 * PANEL_BYTES, step % 4);
        commit_products();
        await_products<0>();
        pin(sums[0]);
        pin(sums[1]);
        ring.release(ring.slot);
        ring.advance();
        store_ranks(sums, seen, first, w.padded_blocks, out);
    }
}

/* The grid is shares of the tiles by groups of tokens. */
__global__ __launch_bounds__(32 * CONSUMER_WARPS + PRODUCERS,
                             1) void prefill_kernel(const Indexing x, const IndexWave w) {
    const Cursor cursor = *x.by_token;
    int first = w.first_token + blockIdx.y * SCORE_TOKENS;
    int end = min(first + SCORE_TOKENS, w.first_token + w.tokens);
    int blocks = held_uniform(SeenBlocks(cursor, end - 1).count);
    if (blocks <= x.budget) return;
    Ring ring(SLOTS, CONSUMER_WARPS);
    int warp = warp_id();
    if (warp >= CONSUMER_WARPS) {
        become_producer();
        produce(x, cursor, blocks, ring);
    } else {
        become_consumer();
        consume(x, w, cursor, first + 8 * warp + lane_id() / 4, blocks, ring);
    }
}

} // namespace

void launch_scoring(const Launch &launch, const Indexing &x, const IndexWave &w) {
    static_assert(PAGE_TOKENS % (RANK_TILE * QW_INDEX_BLOCK) == 0, "A tile lies in one page.");
    int tiles = w.padded_blocks / RANK_TILE;
    int multiprocessors = launch.device->multiprocessors;
    if (launch.phase == Phase::DECODE)
        return start(launch, decode_kernel,
                     dim3(std::min(div_up(tiles, DECODE_WARPS), 2 * multiprocessors), w.tokens),
                     32 * DECODE_WARPS, 0, x, w);
    int groups = div_up(w.tokens, SCORE_TOKENS);
    /* Several rounds of blocks share the work out evenly, if each has enough to be worth its start.
     */
    int shares =
        std::max(multiprocessors / groups, std::min(4 * multiprocessors / groups, tiles / 32));
    start(launch, prefill_kernel, dim3(std::clamp(shares, 1, tiles), groups),
          32 * CONSUMER_WARPS + PRODUCERS, SLOTS * TILE_BYTES + RING_BYTES, x, w);
}

} // namespace qw
