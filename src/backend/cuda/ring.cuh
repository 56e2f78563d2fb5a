/* ring.cuh: slots of shared memory that four producer warps fill with asynchronous copies, while
 * consumer warps empty them at their own pace. */
#pragma once
#include "backend/cuda/device.cuh"

namespace qw {

constexpr int PRODUCERS = 128;
constexpr int MAX_SLOTS = 8;
/* Besides the slots: the barriers, and what aligning the slots to 1,024 bytes may cost. */
constexpr int RING_BYTES = 16 * MAX_SLOTS + 1024;

struct Ring {
    unsigned barriers, memory;
    int slots, slot, round;

    /* Every thread of the block calls this. */
    DEVICE Ring(int count, int consumer_warps) : slots(count), slot(0), round(0) {
        barriers = held_uniform(dynamic_shared());
        memory = (barriers + 16 * MAX_SLOTS + 1023) & ~1023U;
        if (threadIdx.x < 2 * MAX_SLOTS)
            init_barrier(barriers + 8 * threadIdx.x,
                         threadIdx.x % 2 ? 32 * consumer_warps : PRODUCERS);
        __syncthreads();
    }

    DEVICE void advance() {
        if (++slot < slots) return;
        slot = 0;
        round ^= 1;
    }

    DEVICE void await_empty() const {
        await_barrier(barriers + 16 * slot + 8, round ^ 1);
    }

    /* The slot counts as full once every producer's copies so far have landed. */
    DEVICE void publish() {
        arrive_after_copies(barriers + 16 * slot);
        advance();
    }

    /* Likewise, for a slot that the producers have filled with ordinary stores. */
    DEVICE void publish_stores() {
        admit_async();
        arrive(barriers + 16 * slot);
        advance();
    }

    DEVICE void await_full() const {
        await_barrier(barriers + 16 * slot, round);
    }

    DEVICE void release(int done) const {
        arrive(barriers + 16 * done + 8);
    }
};

} // namespace qw
