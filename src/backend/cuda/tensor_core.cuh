/* tensor_core.cuh: products of binary16 tiles, summed in f32.
 *
 * Four warps multiply 64 rows by 32, 64 or 128 columns, 16 deep. On Hopper that is one asynchronous
 * wgmma; elsewhere each warp does its 16 rows with mma, and the fences of ptx.cuh do nothing.
 *
 * An operand in shared memory is a panel: rows of 128 bytes from a 1,024-byte boundary, with the
 * 16-byte chunks of each row swizzled by panel_offset. */
#pragma once
#include "backend/cuda/device.cuh"

namespace qw {

constexpr int PANEL_BYTES = 64 * 128;

DEVICE unsigned panel_offset(int row, int chunk) {
    return row * 128 + (chunk ^ row % 8) * 16;
}

#if HAS_WARPGROUPS

/* The 128-byte swizzle, with 1,024 bytes from one eight rows to the next. */
DEVICE uint64_t describe(unsigned panel, int offset) {
    return uint64_t{1} << 62 | uint64_t{64} << 32 |
           (((panel & 0x3ffff) >> 4 | 64 << 16) + (offset >> 4));
}

/* The panel's rows are B's columns; or its 16-row steps, if TRANSPOSED. */
template <bool TRANSPOSED, int SUMS>
DEVICE void multiply(float (&d)[SUMS], const Fragment &a, unsigned b, int step) {
    wgmma<TRANSPOSED>(d, a, describe(b, step * (TRANSPOSED ? 2048 : 32)));
}

DEVICE void multiply_panels(Sums &d, unsigned a, unsigned b, int step) {
    wgmma(d, describe(a, step * 32), describe(b, step * 32));
}

#else

template <bool TRANSPOSED, int SUMS>
DEVICE void multiply(float (&d)[SUMS], const Fragment &a, unsigned b, int step) {
    int lane = lane_id();
#pragma unroll
    for (int j = 0; j < SUMS / 8; j++) {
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

#endif

template <int SUMS> DEVICE void clear(float (&d)[SUMS]) {
#pragma unroll
    for (float &sum : d) sum = 0;
    pin(d);
}

} // namespace qw
