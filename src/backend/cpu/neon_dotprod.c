/* Kernels for Arm's dot-product extension. sdot takes signed bytes; codes below 8 bits fit them. */
#include "backend/cpu/vec_neon.h"

#define NEON_WIDE_BIAS 128

VEC_INLINE int32x4_t add_quad(int32x4_t sums, uint8x16_t codes, int8x16_t x, size_t lane) {
    int8x16_t weights = vreinterpretq_s8_u8(codes);
    switch (lane) { /* The intrinsic takes only a literal. */
    case 0: return vdotq_laneq_s32(sums, weights, x, 0);
    case 1: return vdotq_laneq_s32(sums, weights, x, 1);
    case 2: return vdotq_laneq_s32(sums, weights, x, 2);
    default: return vdotq_laneq_s32(sums, weights, x, 3);
    }
}

#include "backend/cpu/neon_kernels.h"

const qw_kernels qw_kernels_dotprod = {"dotprod", integer_product, FLOAT_KERNELS};
