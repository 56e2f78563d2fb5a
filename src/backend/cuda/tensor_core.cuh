/* tensor_core.cuh: products of binary16 tiles, summed in f32.
 *
 * Four warps multiply 64 rows by 64 columns, 16 deep. On Hopper that is one asynchronous wgmma;
 * elsewhere each warp does its 16 rows with mma, and the fences below do nothing.
 *
 * An operand in shared memory is a panel: rows of 128 bytes from a 1,024-byte boundary, with the
 * 16-byte chunks of each row swizzled by panel_offset. */
#pragma once
#include "backend/cuda/device.cuh"

namespace qw {

constexpr int PANEL_BYTES = 64 * 128;

/* Lane 4 g + t has, for each j, columns 8 j + 2 t and the next: of row g at 4 j, and of row g + 8
 * at 4 j + 2. */
using Sums = float[32];
using Fragment = unsigned[4];

DEVICE unsigned panel_offset(int row, int chunk) {
    return row * 128 + (chunk ^ row % 8) * 16;
}

/* 16 by 8, in one warp. */
DEVICE void mma(float *sums, const Fragment &a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#if HAS_WARPGROUPS

#define EIGHT_SUMS(i)                                                                              \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]),    \
        "+f"(d[i + 6]), "+f"(d[i + 7])
#define ALL_SUMS EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24)
#define WGMMA                                                                                      \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, " \
    "%10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, "   \
    "%28, %29, %30, %31}, "

/* The 128-byte swizzle, with 1,024 bytes from one eight rows to the next. */
DEVICE uint64_t describe(unsigned panel, int offset) {
    return uint64_t{1} << 62 | uint64_t{64} << 32 |
           (((panel & 0x3ffff) >> 4 | 64 << 16) + (offset >> 4));
}

/* The panel's rows are B's columns; or its 16-row steps, if TRANSPOSED. */
template <bool TRANSPOSED> DEVICE void multiply(Sums &d, const Fragment &a, unsigned b, int step) {
    asm volatile(WGMMA "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                 : ALL_SUMS
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                   "l"(describe(b, step * (TRANSPOSED ? 2048 : 32))), "n"(int(TRANSPOSED)));
}

DEVICE void multiply_panels(Sums &d, unsigned a, unsigned b, int step) {
    asm volatile(WGMMA "%32, %33, 1, 1, 1, 0, 0;"
                 : ALL_SUMS
                 : "l"(describe(a, step * 32)), "l"(describe(b, step * 32)));
}

/* Keeps the compiler from moving uses of the sums across a fence. */
DEVICE void pin(Sums &d) {
    asm volatile("" : ALL_SUMS::"memory");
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

template <bool TRANSPOSED> DEVICE void multiply(Sums &d, const Fragment &a, unsigned b, int step) {
    int lane = lane_id();
#pragma unroll
    for (int j = 0; j < 4; j++) {
        Fragment f;
        load_matrices<TRANSPOSED>(
            f, b + (TRANSPOSED ? panel_offset(16 * step + lane % 16, 2 * j + lane / 16)
                               : panel_offset(16 * j + lane / 16 * 8 + lane % 8,
                                              2 * step + lane / 8 % 2)));
        mma(d + 8 * j, a, f[0], f[1]);
        mma(d + 8 * j + 4, a, f[2], f[3]);
    }
}

DEVICE void multiply_panels(Sums &d, unsigned a, unsigned b, int step) {
    Fragment f;
    load_matrices<false>(
        f, a + panel_offset(threadIdx.x / 32 % 4 * 16 + lane_id() % 16, 2 * step + lane_id() / 16));
    multiply<false>(d, f, b, step);
}

DEVICE void pin(Sums &) {}
DEVICE void begin_products() {}
DEVICE void commit_products() {}
template <int PENDING> DEVICE void await_products() {}
DEVICE void become_producer() {}
DEVICE void become_consumer() {}

#endif

DEVICE void clear(Sums &d) {
#pragma unroll
    for (float &sum : d) sum = 0;
    pin(d);
}

} // namespace qw
