/* async.cuh: asynchronous copies into shared memory, and the barriers that announce them.
 * Addresses are those of the shared window. */
#pragma once
#include "backend/cuda/device.cuh"

#if __CUDA_ARCH__ >= 900
#define HAS_BULK_COPIES 1
#define POLL "try_wait"
#else
#define HAS_BULK_COPIES 0
#define POLL "test_wait"
#endif

namespace qw {

DEVICE unsigned shared_address(const void *pointer) {
    return unsigned(__cvta_generic_to_shared(pointer));
}

DEVICE void init_barrier(unsigned barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void await_barrier(unsigned barrier, int parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier." POLL ".parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* Before a bulk copy or a wgmma touches what ordinary instructions wrote to shared memory. */
DEVICE void admit_async() {
#if HAS_BULK_COPIES
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* 16 bytes; or zeros, without reading, unless `valid`. */
DEVICE void copy_async(unsigned to, const void *from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0));
}

/* Brings a sector into the first-level cache. `sink` is 4 bytes that nothing reads. */
DEVICE void touch(const void *at, unsigned sink) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(sink), "l"(at));
}

DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

DEVICE void arrive_after_copies(unsigned barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/* A warp copies bytes that nothing will read again. The barrier gets one arrival with bulk copies,
 * and 32 without. */
DEVICE void copy_run(unsigned to, const uint8_t *from, int bytes, unsigned barrier) {
#if HAS_BULK_COPIES
    asm volatile(
        "{ .reg .b64 policy; .reg .pred one;\n"
        "createpolicy.fractional.L2::evict_first.b64 policy;\n"
        "elect.sync _|one, 0xffffffff;\n"
        "@one mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;\n"
        "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], policy; }" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
#else
    for (int at = 16 * lane_id(); at < bytes; at += 512) copy_async(to + at, from + at);
    arrive_after_copies(barrier);
#endif
}

} // namespace qw
