/* Kernels for any 64-bit Arm core. */
#include "backend/cpu/vec_neon.h"

#define NEON_WIDE_BIAS 128

/* Two products fit in 16 bits, as inputs are never -128. */
VEC_INLINE int32x4_t add_quad(int32x4_t sums, uint8x16_t codes, int8x16_t x, size_t lane) {
    int8x16_t weights = vreinterpretq_s8_u8(codes);
    int8x16_t inputs = vreinterpretq_s8_s32(vdupq_n_s32(vreinterpretq_s32_s8(x)[lane]));
    int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
    return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, inputs)));
}

#include "backend/cpu/neon_kernels.h"

const qw_kernels qw_kernels_neon = {"neon", integer_product, FLOAT_KERNELS};
