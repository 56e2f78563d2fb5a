/* polling.cuh: takes the results of the kernel before as soon as they are stored, which is sooner
 * than that kernel is known to have ended.
 *
 * Each float is its own flag: it holds PENDING until its result is stored. A result that happens to
 * equal PENDING only costs time, since polling gives way to the ordinary wait. */
#pragma once
#include <limits.h>

#include "backend/cuda/device.cuh"

namespace qw {

/* Adding to it changes no number, and no sum that starts at 0 comes out as it. */
constexpr float PENDING = -0.0F;

/* As integers, the bits of PENDING are the least of all. */
DEVICE int least_bits(float value) {
    return __float_as_int(value);
}

DEVICE int least_bits(float4 quad) {
    return min(min(least_bits(quad.x), least_bits(quad.y)),
               min(least_bits(quad.z), least_bits(quad.w)));
}

template <class... Results> DEVICE bool is_pending(Results... results) {
    int least = 0;
    ((least = min(least, least_bits(results))), ...);
    return least == INT_MIN;
}

/* Every lane of a warp calls this. peek() loads the results, and returns whether any is pending.
 * After a wait, it is called once. */
template <class Peek> DEVICE void poll(bool has_waited, Peek peek) {
    int tries = has_waited ? -1 : 64; /* About 20 microseconds. */
#pragma unroll 1
    for (; __any_sync(ALL_LANES, peek()) && tries >= 0; tries--)
        if (tries == 0) await_previous_kernel();
}

} // namespace qw
