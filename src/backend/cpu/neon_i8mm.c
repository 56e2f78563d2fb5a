/* Kernels for Arm's int8 matrix extension, whose instructions take unsigned codes as they are.
 *
 * Blocks of tokens use usmmla: per token and group, 16 of them and 6 shuffles replace 32 usdot. */
#include "backend/cpu/vec_neon.h"

#define NEON_WIDE_BIAS 0
#define NEON_MATRICES

VEC_INLINE int32x4_t add_quad(int32x4_t sums, uint8x16_t codes, int8x16_t x, size_t lane) {
    switch (lane) { /* The intrinsic takes only a literal. */
    case 0: return vusdotq_laneq_s32(sums, codes, x, 0);
    case 1: return vusdotq_laneq_s32(sums, codes, x, 1);
    case 2: return vusdotq_laneq_s32(sums, codes, x, 2);
    default: return vusdotq_laneq_s32(sums, codes, x, 3);
    }
}

/* sums[2 rows][2 tokens] += codes[row][8] . x[token][8] */
VEC_INLINE int32x4_t add_octet(int32x4_t sums, uint8x16_t codes, int8x16_t x) {
    return vusmmlaq_s32(sums, codes, x);
}

#include "backend/cpu/neon_kernels.h"

const qw_kernels qw_kernels_i8mm = {"i8mm", integer_product, FLOAT_KERNELS};
