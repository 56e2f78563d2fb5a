/* Reduces a row of logits to its best few and its normaliser, so that 8 KB cross the bus and not
 * the row. Ids are dealt out in turn, because the likely tokens of a real vocabulary are
 * neighbours. */
#include "backend/cuda/device.cuh"

namespace qw {
namespace {

struct Best {
    float value;
    int id;
};

DEVICE bool is_better(Best a, Best b) {
    return a.value > b.value || (a.value == b.value && a.id < b.id);
}

DEVICE Best best_of_lanes(Best best, int lanes) {
    for (int bit = 1; bit < lanes; bit *= 2) {
        Best other = {__shfl_xor_sync(ALL_LANES, best.value, bit),
                      __shfl_xor_sync(ALL_LANES, best.id, bit)};
        if (is_better(other, best)) best = other;
    }
    return best;
}

/* What one thread has seen. */
struct Tally {
    Best best[TOPK_DEPTH]; /* In order. */
    float top = -INFINITY; /* Of all logits, listed or not. */
    float total = 0;       /* Of exp(value - top) */

    DEVICE explicit Tally(int no_id) {
#pragma unroll
        for (Best &place : best) place = {-INFINITY, no_id};
    }

    DEVICE void add(Best next, bool listed) {
        float ratio = __expf(-fabsf(next.value - top));
        if (next.value != -INFINITY)
            total = next.value > top ? fmaf(total, ratio, 1) : total + ratio;
        top = fmaxf(top, next.value);
        if (!listed) return;
#pragma unroll
        for (Best &place : best) {
            Best before = place;
            if (!is_better(next, before)) continue;
            place = next;
            next = before;
        }
    }

    DEVICE Best best_after(Best last, int no_id) const {
        Best found = {-INFINITY, no_id};
#pragma unroll
        for (int i = TOPK_DEPTH - 1; i >= 0; i--)
            if (is_better(last, best[i])) found = best[i];
        return found;
    }
};

template <int THREADS>
__global__ void topk_kernel(const Cursor *by_token, const float *logits, int vocab, int stride,
                            TopkPart (*parts)[TOPK_PARTS]) {
    constexpr int GAP = THREADS * TOPK_PARTS;
    constexpr int AT_ONCE = 8;
    __shared__ Best warp_best[TOPK_DEPTH][THREADS / 32];
    __shared__ float warp_tops[THREADS / 32];
    __shared__ float warp_totals[THREADS / 32];
    logits += size_t(blockIdx.y) * stride;
    int listed_ids = by_token[blockIdx.y].topk_ids;
    await_previous_kernel();
    Tally tally(vocab);
    for (int id = threadIdx.x * TOPK_PARTS + blockIdx.x; id < vocab; id += AT_ONCE * GAP) {
        float values[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            values[i] = id + i * GAP < vocab ? logits[id + i * GAP] : -INFINITY;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            tally.add({values[i], id + i * GAP}, id + i * GAP < listed_ids);
    }
    float top = lane_max(tally.top, 32);
    if (lane_id() == 0) warp_tops[threadIdx.x / 32] = top;
    TopkPart part;
    Best last = {INFINITY, -1};
#pragma unroll
    for (int rank = 0; rank < TOPK_DEPTH; rank++) {
        Best best = best_of_lanes(tally.best_after(last, vocab), 32);
        if (lane_id() == 0) warp_best[rank][threadIdx.x / 32] = best;
        __syncthreads();
        last = best_of_lanes(warp_best[rank][lane_id() % (THREADS / 32)], THREADS / 32);
        part.values[rank] = last.value;
        if (rank < TOPK_DEPTH - 1) part.ids[rank] = last.id;
    }
    part.top = lane_max(warp_tops[lane_id() % (THREADS / 32)], THREADS / 32);
    float total = tally.total == 0 ? 0 : tally.total * __expf(tally.top - part.top);
    total = lane_sum(total);
    if (lane_id() == 0) warp_totals[threadIdx.x / 32] = total;
    __syncthreads();
    part.total = lane_sum(warp_totals[lane_id() % (THREADS / 32)], 1, THREADS / 32);
    if (threadIdx.x == 0) parts[blockIdx.y][blockIdx.x] = part;
}

} // namespace

void launch_topk(const Launch &launch, const Cursor *by_token, const float *logits, int vocab,
                 int rows, int stride, TopkPart (*parts)[TOPK_PARTS]) {
    bool small = vocab <= 32 * TOPK_PARTS;
    start(launch, small ? topk_kernel<32> : topk_kernel<128>, dim3(TOPK_PARTS, rows),
          small ? 32 : 128, 0, by_token, logits, vocab, stride, parts);
}

} // namespace qw
