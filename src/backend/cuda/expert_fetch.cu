/* Brings the experts that a pass has chosen over the bus, or hands them to the CPU. The GPU decides
 * which, so that a decode pass stays one graph. */
#include "backend/cuda/expert_cache.h"
#include "backend/cuda/handoff.cuh"
#include "backend/cuda/top_experts.cuh"

namespace qw {
namespace {

constexpr int COPY_THREADS = 256;
/* With this many loads per thread and blocks per matrix, 768 KiB are in flight. That covers the
 * bus's latency, and leaves room for the next kernel to start. */
constexpr int COPY_DEPTH = 4;
constexpr int COPY_BLOCKS = 16;
constexpr int NO_SLOT = -1;

/* A decode pass's routes. Those to experts that are `on_cpu` go into the request, sorted by expert.
 */
DEVICE void hand_over(const Handoff &h, const Choice *choices, const bool *on_cpu) {
    int routes = h.tokens * h.active;
    int count = 0;
    for (int own = threadIdx.x; own < routes; own += blockDim.x) {
        int expert = choices[own].expert;
        int row = count = 0;
        for (int other = 0; other < routes; other++) {
            int rival = choices[other].expert;
            count += on_cpu[rival];
            row += on_cpu[rival] && (rival < expert || (rival == expert && other < own));
        }
        h.routes[own] = {expert, on_cpu[expert] ? row : ON_GPU, choices[own].share};
        if (on_cpu[expert])
            h.mailbox.request->routes[row] = {uint16_t(expert), uint16_t(own / h.active)};
    }
    post_request(h, count);
}

/* How many of the values come before number `own`, when the greatest and then the first lead. */
DEVICE int place_among(const unsigned *values, int count, int own) {
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < count; other++)
        place += values[other] > values[own] || (values[other] == values[own] && other < own);
    return place;
}

/* Thread i looks after expert i and slot i. The misses that were also missed most lately are
 * fetched, as the likeliest to be needed again. Atomics break ties, which changes no result. */
template <Phase PHASE>
__global__
__launch_bounds__(QW_MAX_EXPERTS) void lookup_kernel(const __grid_constant__ ExpertFetch f) {
    __shared__ uint8_t *memory[QW_MAX_EXPERTS];
    __shared__ int slot_of[QW_MAX_EXPERTS], is_chosen[QW_MAX_EXPERTS], fetches[QW_MAX_EXPERTS];
    __shared__ unsigned ages[QW_MAX_EXPERTS]; /* 0 for a slot that this pass uses. */
    __shared__ unsigned last_misses[QW_MAX_EXPERTS];
    __shared__ bool on_cpu[QW_MAX_EXPERTS];
    __shared__ Choice choices[QW_FFN_ROUTES];
    __shared__ int chosen_count, miss_count;
    int i = threadIdx.x;
    /* No other kernel of the pass writes these, so they cross the bus while earlier ones run. */
    LayerDirectory &directory = *f.directory;
    int slots = f.slots->count;
    unsigned clock = f.slots->clock;
    float bus_share = f.handoff.routes ? f.slots->bus_share : 1;
    CachedExpert held = directory.slots[i];
    unsigned last_miss = directory.last_miss[i];
    Totals totals = directory.totals;
    memory[i] = f.slots->memory[i];
    slot_of[i] = NO_SLOT;
    is_chosen[i] = 0;
    if (i == 0) chosen_count = miss_count = 0;
    __syncthreads();
    if (i < slots) slot_of[held.expert] = i;

    follow_previous_kernel();
    const Router &r = f.router;
    for (int token = warp_id(); token < f.tokens; token += blockDim.x / 32) {
        Choice choice = choose_experts(r.scores + token * r.stride, r.experts, r.active);
        choice.share = share_of(choice, r.active);
        if (lane_id() >= r.active) continue;
        if (atomicAdd(is_chosen + choice.expert, 1) == 0) atomicAdd(&chosen_count, 1);
        if (PHASE == Phase::DECODE) choices[token * r.active + lane_id()] = choice;
    }
    __syncthreads();
    bool is_miss = is_chosen[i] && slot_of[i] == NO_SLOT;
    int miss = is_miss ? atomicAdd(&miss_count, 1) : 0;
    if (is_miss) last_misses[miss] = last_miss;
    ages[i] = i < slots && !is_chosen[held.expert] ? max(clock - held.last_use, 1U) : 0;
    __syncthreads();
    float owed = totals.owed + bus_share * float(miss_count);
    int fetch_count = min(int(owed), miss_count);
    if (is_miss && fetch_count < miss_count) miss = place_among(last_misses, miss_count, miss);
    on_cpu[i] = is_miss && miss >= fetch_count;
    if (is_miss && !on_cpu[i]) f.misses[miss] = fetches[miss] = i;
    if (i == 0) f.misses[r.experts] = fetch_count;
    __syncthreads();

    if constexpr (PHASE == Phase::DECODE) {
        if (f.handoff.routes) hand_over(f.handoff, choices, on_cpu);
        if (is_miss) directory.last_miss[i] = clock;
        if (i < slots) {
            int older = fetch_count > 0 ? place_among(ages, slots, i) : 0;
            bool is_replaced = ages[i] > 0 && older < fetch_count;
            if (is_replaced) slot_of[held.expert = fetches[older]] = i;
            if (is_replaced || ages[i] == 0) directory.slots[i] = {held.expert, clock};
        }
        if (i == 0)
            directory.totals = {totals.used + chosen_count, totals.missed + miss_count,
                                totals.fetched + fetch_count, owed - float(fetch_count)};
    }
    __syncthreads();
    for (int m = 0; m < QW_FFN_MATRICES && i < r.experts; m++) {
        const ExpertStack &stack = f.stacks[m];
        f.addresses[m * r.experts + i] = reinterpret_cast<ExpertAddress>(
            slot_of[i] == NO_SLOT ? stack.staging + i * stack.bytes
                                  : memory[slot_of[i]] + stack.slot_offset);
    }
}

/* The grid's rows are the matrices. */
__global__ void copy_kernel(const __grid_constant__ ExpertFetch f) {
    follow_previous_kernel();
    const ExpertStack &stack = f.stacks[blockIdx.y];
    int experts = f.router.experts;
    int quads = int(stack.bytes / sizeof(uint4));
    int chunks = div_up(quads, COPY_THREADS * COPY_DEPTH);
    int items = __ldcg(f.misses + experts) * chunks;
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
        int expert = __ldcg(f.misses + item / chunks);
        auto *from = reinterpret_cast<const uint4 *>(stack.host + expert * stack.bytes);
        auto *to = reinterpret_cast<uint4 *>(__ldcg(f.addresses + blockIdx.y * experts + expert));
        int first = item % chunks * COPY_THREADS * COPY_DEPTH + threadIdx.x;
        uint4 values[COPY_DEPTH];
#pragma unroll
        for (int j = 0; j < COPY_DEPTH; j++)
            values[j] = from[min(first + j * COPY_THREADS, quads - 1)];
#pragma unroll
        for (int j = 0; j < COPY_DEPTH; j++)
            if (first + j * COPY_THREADS < quads) to[first + j * COPY_THREADS] = values[j];
    }
}

} // namespace

void launch_expert_fetch(const Launch &launch, const ExpertFetch &f) {
    start(launch, FOR_PHASE(lookup_kernel, launch), 1, div_up(f.router.experts, 32) * 32, 0, f);
    if (f.tokens > 0)
        start(launch, copy_kernel, dim3(COPY_BLOCKS, QW_FFN_MATRICES), COPY_THREADS, 0, f);
}

} // namespace qw
