/* ptx.cuh: every instruction that is spelled out, as a function. tests/cuda/emulated has another
 * version of this file, so no other may contain assembly.
 *
 * An unsigned address is one of the shared window. */
#pragma once
#include <cuda_fp16.h>
#include <stdint.h>

namespace qw {

/* --- Between kernels --- */

/* In decode, a kernel may start once every block of the one before has allowed it, and must not
 * touch what that one writes, or write what it reads, until it has waited. */
DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Between two looks at something that the host will change. */
DEVICE void idle() {
    __nanosleep(100);
}

/* From the second-level cache, each time anew: a kernel that is still running may write there. */
DEVICE float4 peek4(const float *at) {
    float4 out;
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(out.x), "=f"(out.y), "=f"(out.z), "=f"(out.w)
                 : "l"(at)
                 : "memory");
    return out;
}

DEVICE float peek1(const float *at) {
    float out;
    asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(out) : "l"(at) : "memory");
    return out;
}

/* Keeps the compiler from putting their computation off until after a wait. */
template <class... Values> DEVICE void have_ready(Values... values) {
    auto hold = [](auto value) {
        uint64_t bits = 0;
        memcpy(&bits, &value, sizeof value);
        asm volatile("" ::"l"(bits));
    };
    (hold(values), ...);
}

/* --- Arithmetic --- */

DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* 1 / (1 + 2^x) */
DEVICE float logistic2(float x) {
    float out;
    asm("{ ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0; }"
        : "=f"(out)
        : "f"(x));
    return out;
}

/* Two binary16. Saturates instead of overflowing; NaN stays NaN. */
DEVICE unsigned pack(float low, float high) {
    unsigned out;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
    return out;
}

/* In one instruction, where the compiler would take two. */
DEVICE unsigned and_or(unsigned bits, unsigned mask, unsigned more) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(more));
    return bits;
}

/* --- Loads and stores --- */

DEVICE unsigned shared_address(const void *pointer) {
    return unsigned(__cvta_generic_to_shared(pointer));
}

/* Of the memory that the launch asked for. */
DEVICE unsigned dynamic_shared() {
    extern __shared__ __align__(128) uint4 memory[];
    return shared_address(memory);
}

template <class T> DEVICE T load_shared(unsigned at) {
    T out;
    if constexpr (sizeof(T) == 16)
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)
                     : "r"(at));
    else if constexpr (sizeof(T) == 8)
        asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(out.x), "=r"(out.y) : "r"(at));
    else if constexpr (sizeof(T) == 4)
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(out) : "r"(at));
    else
        asm volatile("ld.shared.u16 %0, [%1];" : "=h"(out) : "r"(at));
    return out;
}

DEVICE void store_shared(unsigned at, uint16_t bits) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(at), "h"(bits) : "memory");
}

DEVICE void store_shared(unsigned at, float value) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(at), "f"(value) : "memory");
}

DEVICE void store_shared(unsigned at, float2 pair) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(at), "f"(pair.x), "f"(pair.y) : "memory");
}

DEVICE void store_shared(unsigned at, uint4 words) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w)
                 : "memory");
}

/* As predicates: the compiler would branch around each store. */
DEVICE void store_if(bool valid, char *at, unsigned word) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }" ::"r"(unsigned(valid)),
        "l"(at), "r"(word));
}

DEVICE void store_if(bool valid, uint16_t *at, uint16_t bits) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2; }" ::"r"(unsigned(valid)),
        "l"(at), "h"(bits));
}

DEVICE void store_if(bool valid, char *at, float2 pair) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
            unsigned(valid)),
        "l"(at), "f"(pair.x), "f"(pair.y));
}

/* Into the second-level cache. */
DEVICE void prefetch_line(const void *at) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

DEVICE void prefetch_run(const void *at, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(bytes));
#endif
}

/* --- Barriers, and asynchronous copies into shared memory --- */

DEVICE void init_barrier(unsigned barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void arrive(unsigned barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif

DEVICE void await_barrier(unsigned barrier, int parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier." POLL ".parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* Before a bulk copy or a wgmma touches what ordinary instructions wrote to shared memory. */
DEVICE void admit_async() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* 16 bytes; or zeros, without reading, unless `valid`. */
DEVICE void copy_async(unsigned to, const void *from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0));
}

/* 4 or 8 bytes, whose sector stays in the first-level cache. */
template <int BYTES> DEVICE void copy_cached(unsigned to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES));
}

DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

DEVICE void arrive_after_copies(unsigned barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#if __CUDA_ARCH__ >= 900
/* A warp copies bytes that nothing will read again, and the barrier gets one arrival. */
DEVICE void copy_in_bulk(unsigned to, const uint8_t *from, int bytes, unsigned barrier) {
    asm volatile(
        "{ .reg .b64 policy; .reg .pred one;\n"
        "createpolicy.fractional.L2::evict_first.b64 policy;\n"
        "elect.sync _|one, 0xffffffff;\n"
        "@one mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;\n"
        "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], policy; }" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}
#endif

/* --- Tensor cores --- */

/* Lane 4 g + t has, for each j, columns 8 j + 2 t and the next: of row g at 4 j, and of row g + 8
 * at 4 j + 2. */
using Sums = float[32];
using Fragment = unsigned[4];

/* 16 by 8 and 16 deep, in one warp. */
DEVICE void mma(float *sums, const Fragment &a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Likewise and 8 deep. */
DEVICE void mma(float *sums, unsigned a0, unsigned a1, unsigned b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(b));
}

template <bool TRANSPOSED> DEVICE void load_matrices(Fragment &out, unsigned address) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address));
}

#if HAS_WARPGROUPS

#define SUMS_8(i)                                                                                  \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]),    \
        "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32                                                                                   \
    NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                                   \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "  \
             "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(cols, names) "wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32.f16.f16 {" names "}, "
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSED))

/* 64 by 2 * SUMS and 16 deep, in four warps. Descriptors give the operands in shared memory. */
template <bool TRANSPOSED, int SUMS>
DEVICE void wgmma(float (&d)[SUMS], const Fragment &a, uint64_t b) {
    if constexpr (SUMS == 16)
        asm volatile(WGMMA(32, NAMES_16) "{%16, %17, %18, %19}, %20, 1, 1, 1, %21;"
                     : SUMS_8(0), SUMS_8(8)
                     : OPERANDS);
    else if constexpr (SUMS == 32)
        asm volatile(WGMMA(64, NAMES_32) "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                     : SUMS_32(0)
                     : OPERANDS);
    else
        asm volatile(WGMMA(128, NAMES_64) "{%64, %65, %66, %67}, %68, 1, 1, 1, %69;"
                     : SUMS_32(0), SUMS_32(32)
                     : OPERANDS);
}

DEVICE void wgmma(Sums &d, uint64_t a, uint64_t b) {
    asm volatile(WGMMA(64, NAMES_32) "%32, %33, 1, 1, 1, 0, 0;" : SUMS_32(0) : "l"(a), "l"(b));
}

/* Keeps the compiler from moving uses of the sums across a fence. */
template <int SUMS> DEVICE void pin(float (&d)[SUMS]) {
#pragma unroll
    for (int i = 0; i < SUMS; i += 8) asm volatile("" : SUMS_8(i)::"memory");
}

DEVICE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* The warps that only copy hand most of their registers to those that multiply. */
DEVICE void become_producer() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
}

DEVICE void become_consumer() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
}

#else

template <int SUMS> DEVICE void pin(float (&)[SUMS]) {}
DEVICE void begin_products() {}
DEVICE void commit_products() {}
template <int PENDING> DEVICE void await_products() {}
DEVICE void become_producer() {}
DEVICE void become_consumer() {}

#endif

} // namespace qw
