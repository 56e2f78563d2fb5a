/* Brings the experts that a pass has chosen over the bus. The host takes no part, so that a decode
 * pass stays one graph. */
#include "backend/cuda/expert_cache.h"
#include "backend/cuda/top_experts.cuh"

namespace qw {
namespace {

constexpr int COPY_THREADS = 256;
/* Loads in flight per thread: enough to cover the bus's latency on a GPU of 20 multiprocessors. */
constexpr int COPY_DEPTH = 4;
constexpr int NO_SLOT = -1;

/* Thread i looks after expert i and slot i. Atomics decide which miss gets which slot, which
 * changes no result. */
template <Phase PHASE>
__global__
__launch_bounds__(QW_MAX_EXPERTS) void lookup_kernel(const __grid_constant__ ExpertFetch f) {
    __shared__ uint8_t *memory[QW_MAX_EXPERTS];
    __shared__ int slot_of[QW_MAX_EXPERTS], is_chosen[QW_MAX_EXPERTS], misses[QW_MAX_EXPERTS];
    __shared__ unsigned ages[QW_MAX_EXPERTS]; /* 0 for a slot that this pass uses. */
    __shared__ int chosen_count, miss_count;
    int i = threadIdx.x;
    /* No other kernel of the pass writes these, so they cross the bus while the router runs. */
    int slots = f.slots->count;
    unsigned clock = f.slots->clock;
    CachedExpert held = f.directory->slots[i];
    uint64_t used = f.directory->used;
    uint64_t fetched = f.directory->fetched;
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
        if (lane_id() < r.active && atomicAdd(is_chosen + choice.expert, 1) == 0)
            atomicAdd(&chosen_count, 1);
    }
    __syncthreads();
    if (is_chosen[i] && slot_of[i] == NO_SLOT) {
        int index = atomicAdd(&miss_count, 1);
        f.misses[index] = misses[index] = i;
    }
    ages[i] = i < slots && !is_chosen[held.expert] ? max(clock - held.last_use, 1U) : 0;
    __syncthreads();

    if (PHASE == Phase::DECODE && i < slots) {
        int older = 0;
        for (int other = 0; other < slots && miss_count > 0; other++)
            older += ages[other] > ages[i] || (ages[other] == ages[i] && other < i);
        bool is_replaced = ages[i] > 0 && older < miss_count;
        if (is_replaced) slot_of[held.expert = misses[older]] = i;
        if (is_replaced || ages[i] == 0) f.directory->slots[i] = {held.expert, clock};
    }
    if (PHASE == Phase::DECODE && i == 0) {
        f.directory->used = used + chosen_count;
        f.directory->fetched = fetched + miss_count;
    }
    if (i == 0) f.misses[r.experts] = miss_count;
    __syncthreads();
    for (int m = 0; m < EXPERT_MATRICES && i < r.experts; m++) {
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
        start(launch, copy_kernel, dim3(launch.device->multiprocessors, EXPERT_MATRICES),
              COPY_THREADS, 0, f);
}

} // namespace qw
