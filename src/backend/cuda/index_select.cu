/* Picks each token's best blocks from the ranks of Qwen4's indexer. */
#include <limits.h>

#include <algorithm>

#include "backend/cuda/indexer.cuh"

namespace qw {
namespace {

constexpr int WARPS = 16;
constexpr int THREADS = 32 * WARPS;
constexpr int DIGIT_BITS = 11;
constexpr int DIGITS = 1 << DIGIT_BITS;

/* Of the values of the block's earlier threads. A barrier must lie between two calls. */
DEVICE int sum_of_earlier_threads(int value) {
    __shared__ int warp_sums[WARPS];
    int warp = threadIdx.x / 32;
    int sum = value;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        int more = __shfl_sync(ALL_LANES, sum, (lane_id() - step) & 31);
        if (lane_id() >= step) sum += more;
    }
    if (lane_id() == 31) warp_sums[warp] = sum;
    __syncthreads();
    return sum - value + __reduce_add_sync(ALL_LANES, lane_id() < warp ? warp_sums[lane_id()] : 0);
}

/* A thread's share of some ranks: consecutive runs of RANK_GROUP. It holds one run in its
 * registers, which is all that it has up to half a million tokens. Ranks past the end count as 0.
 */
struct Runs {
    const unsigned *ranks;
    const int *list; /* Of the runs to take, in ascending order; NULL takes all. */
    int quads, first, end;
    int index; /* Of the first held rank. */
    unsigned held[RANK_GROUP];

    DEVICE Runs(const unsigned *all, int count, const int *taken)
        : ranks(all), list(taken), quads(div_up(count, 4)) {
        int runs = div_up(count, RANK_GROUP);
        int each = div_up(runs, THREADS);
        first = threadIdx.x * each;
        end = min(first + each, runs);
        if (end == first + 1) load(first);
    }

    DEVICE void load(int run) {
        index = (list ? list[run] : run) * RANK_GROUP;
#pragma unroll
        for (int i = 0; i < RANK_GROUP / 4; i++) {
            uint4 quad = {};
            if (run * (RANK_GROUP / 4) + i < quads)
                quad = __ldcg(reinterpret_cast<const uint4 *>(ranks + index) + i);
            memcpy(held + 4 * i, &quad, sizeof quad);
        }
    }

    template <class Visit> DEVICE void for_each(Visit visit) {
#pragma unroll 1
        for (int run = first; run < end; run++) {
            if (end > first + 1) load(run);
            visit();
        }
    }

    /* A bit for each held rank. */
    DEVICE unsigned above(int bound) const {
        unsigned bits = 0;
#pragma unroll
        for (int i = 0; i < RANK_GROUP; i++) bits |= int(held[i]) > bound ? 1U << i : 0;
        return bits;
    }
};

/* The ranks to list: those above `least` + `span`, and the first `ties` of those from `least` on.
 */
struct Threshold {
    int least, span;
    int ties;
    bool takes_all_ties;
};

/* A radix select from the top digit down, which ends once no digit's ranks need to be parted. */
DEVICE Threshold find_threshold(Runs &runs, int wanted) {
    /* From the highest digit to the lowest, and then the ranks that are settled. */
    alignas(16) __shared__ int counts[DIGITS + 1];
    __shared__ Threshold found;
    auto *own = reinterpret_cast<uint4 *>(counts) + threadIdx.x;
    static_assert(DIGITS == 4 * THREADS);
    Threshold t = {0, INT_MAX, wanted};
    *own = {};
    __syncthreads();
#pragma unroll 1
    for (int shift = 31 - DIGIT_BITS; t.span > 0 && !t.takes_all_ties;
         shift = max(shift - DIGIT_BITS, 0)) {
        runs.for_each([&] {
#pragma unroll
            for (unsigned rank : runs.held) {
                unsigned above = rank - t.least;
                atomicAdd(counts + (above <= t.span ? DIGITS - 1 - (above >> shift) : DIGITS), 1);
            }
        });
        __syncthreads();
        uint4 quad = *own;
        *own = {};
        int total = quad.x + quad.y + quad.z + quad.w;
        int left = t.ties - sum_of_earlier_threads(total);
        if (left > 0 && left <= total) {
            int digit = DIGITS - 1 - 4 * threadIdx.x;
            for (; left > quad.x; digit--, quad = {quad.y, quad.z, quad.w}) left -= quad.x;
            found = {t.least + (digit << shift), (1 << shift) - 1, left, left == quad.x};
        }
        __syncthreads();
        t = found;
    }
    return t;
}

/* Lists the `wanted` highest ranks, in ascending order of their indices. The lower index wins a
 * tie.
 */
DEVICE void list_highest(Runs runs, int wanted, int *out) {
    Threshold t = find_threshold(runs, wanted);
    unsigned above = 0;
    unsigned tied = 0;
    auto classify = [&] {
        above = runs.above(t.least + t.span);
        tied = runs.above(t.least - 1) ^ above;
    };
    int above_count = 0;
    int tie_count = 0;
    runs.for_each([&] {
        classify();
        above_count += __popc(above);
        tie_count += __popc(tied);
    });
    /* One sum serves both: fewer than `wanted` are above, and more ties than that do not count. */
    constexpr int ABOVE_BITS = 11;
    static_assert(QW_MAX_INDEX_BUDGET < 1 << ABOVE_BITS &&
                  THREADS * QW_MAX_INDEX_BUDGET < 1 << (31 - ABOVE_BITS));
    int earlier = sum_of_earlier_threads(above_count | min(tie_count, wanted) << ABOVE_BITS);
    int ties_left = max(t.ties - (earlier >> ABOVE_BITS), 0);
    out += earlier % (1 << ABOVE_BITS) + t.ties - ties_left;
    runs.for_each([&] {
        if (runs.end > runs.first + 1) classify();
        for (; tied && ties_left > 0; ties_left--, tied &= tied - 1) above |= tied & -tied;
#pragma unroll 1
        for (; above; above &= above - 1) *out++ = runs.index + __ffs(above) - 1;
    });
}

/* `list` is in shared memory. The open block, whose index is `blocks`, is always attended to. */
DEVICE void store_mask(const int *list, int count, int blocks, int *out) {
    __shared__ int words[MASKED_BUDGETS * QW_MAX_INDEX_BUDGET / 32 + 1];
    int used = blocks / 32 + 1;
    for (int i = threadIdx.x; i < used; i += THREADS)
        words[i] = i + 1 < used ? 0 : 1U << blocks % 32;
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += THREADS)
        atomicOr(words + list[i] / 32, 1U << list[i] % 32);
    __syncthreads();
    for (int i = threadIdx.x; i < used; i += THREADS) out[i] = words[i];
}

/* The best blocks lie in as many of the best groups, so only those groups' ranks are read. */
template <Phase PHASE>
__global__ __launch_bounds__(THREADS, 2) void select_kernel(const Indexing x, const IndexWave w) {
    __shared__ int lists[2][QW_MAX_INDEX_BUDGET];
    allow_next_kernel();
    int token = w.first_token + blockIdx.x;
    int blocks = SeenBlocks(cursor_at<PHASE>(x.by_token, token), token).count;
    await_previous_kernel();
    int *chosen = x.chosen + size_t(token) * x.budget;
    bool masks = PHASE == Phase::PREFILL && token < x.masked_tokens;
    int *out = masks ? lists[1] : chosen;
    int *best_groups = lists[0];
    const unsigned *ranks = ranks_of(x, w, token);
    int groups = div_up(blocks, RANK_GROUP);
    bool narrows = groups > x.budget;
    if (blocks <= x.budget) {
#pragma unroll 1
        for (int block = threadIdx.x; block < blocks; block += THREADS) out[block] = block;
    }
    /* A loop, so that the second round finds its instructions in the cache. */
#pragma unroll 1
    for (int of_groups = narrows; of_groups >= 0 && blocks > x.budget; of_groups--) {
        list_highest({ranks + (of_groups ? w.padded_blocks : 0),
                      of_groups ? groups : min(groups, x.budget) * RANK_GROUP,
                      narrows && !of_groups ? best_groups : nullptr},
                     x.budget, of_groups ? best_groups : out);
        __syncthreads();
    }
    if (masks) store_mask(out, min(blocks, x.budget), blocks, chosen);
}

} // namespace

void launch_indexer(const Launch &launch, const Indexing &x) {
    int padded = padded_blocks(x.most_blocks);
    int stride = rank_stride(x.most_blocks);
    int room = int(qw_min(x.rank_count / size_t(stride), size_t(x.tokens)));
    if (room < x.tokens && room > SCORE_TOKENS) room -= room % SCORE_TOKENS;
    for (int first = 0; first < x.tokens; first += room) {
        IndexWave w = {first, std::min(room, x.tokens - first), padded, stride};
        launch_scoring(launch, x, w);
        start(launch, FOR_PHASE(select_kernel, launch), w.tokens, THREADS, 0, x, w);
    }
}

} // namespace qw
