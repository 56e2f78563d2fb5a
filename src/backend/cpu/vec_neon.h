/* vec_neon.h: 16 floats in four NEON registers. vec_portable.h defines each operation. */
#pragma once
#include <arm_neon.h>

#include "backend/cpu/inline.h"

typedef struct {
    float32x4_t a, b, c, d;
} vec;

typedef uint32_t uints __attribute__((vector_size(16)));

#define VEC_PRODUCT_TOKENS 5

/* Each byte of `nibbles` picks one of the 16 bytes that `table` repeats. */
VEC_INLINE uints look_up_bytes(uints table, uints nibbles) {
    return (uints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)nibbles);
}

VEC_INLINE vec vec_splat(float x) {
    float32x4_t all = vdupq_n_f32(x);
    return (vec){all, all, all, all};
}

VEC_INLINE vec vec_load(const float *x) {
    return (vec){vld1q_f32(x), vld1q_f32(x + 4), vld1q_f32(x + 8), vld1q_f32(x + 12)};
}

VEC_INLINE vec widen_f16(uint16x8_t low_bits, uint16x8_t high_bits) {
    float16x8_t low = vreinterpretq_f16_u16(low_bits);
    float16x8_t high = vreinterpretq_f16_u16(high_bits);
    return (vec){vcvt_f32_f16(vget_low_f16(low)), vcvt_high_f32_f16(low),
                 vcvt_f32_f16(vget_low_f16(high)), vcvt_high_f32_f16(high)};
}

VEC_INLINE vec vec_load_f16(const uint16_t *x) {
    return widen_f16(vld1q_u16(x), vld1q_u16(x + 8));
}

VEC_INLINE vec vec_load_bf16(const uint16_t *x) {
    uint16x8_t low = vld1q_u16(x);
    uint16x8_t high = vld1q_u16(x + 8);
    return (vec){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(low), 16)),
                 vreinterpretq_f32_u32(vshll_high_n_u16(low, 16)),
                 vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(high), 16)),
                 vreinterpretq_f32_u32(vshll_high_n_u16(high, 16))};
}

VEC_INLINE vec vec_load_fp8(const uint8_t *x) {
    int8x16_t bytes = vreinterpretq_s8_u8(vld1q_u8(x));
    uint16x8_t second_sign = vdupq_n_u16(0x4000);
    uint16x8_t low = vreinterpretq_u16_s16(vshll_n_s8(vget_low_s8(bytes), 7));
    uint16x8_t high = vreinterpretq_u16_s16(vshll_high_n_s8(bytes, 7));
    return widen_f16(vbicq_u16(low, second_sign), vbicq_u16(high, second_sign));
}

VEC_INLINE vec vec_from_ints(int32x4_t a, int32x4_t b, int32x4_t c, int32x4_t d) {
    return (vec){vcvtq_f32_s32(a), vcvtq_f32_s32(b), vcvtq_f32_s32(c), vcvtq_f32_s32(d)};
}

VEC_INLINE vec widen_int8(uint8x16_t bytes) {
    int16x8_t low = vmovl_s8(vget_low_s8(vreinterpretq_s8_u8(bytes)));
    int16x8_t high = vmovl_high_s8(vreinterpretq_s8_u8(bytes));
    return vec_from_ints(vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low),
                         vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high));
}

VEC_INLINE vec vec_load_int8(const uint8_t *x) {
    return widen_int8(vld1q_u8(x));
}

VEC_INLINE vec vec_load_nibbles(const uint8_t *x, int shift) {
    return widen_int8(shift ? vshrq_n_u8(vld1q_u8(x), 4) : vandq_u8(vld1q_u8(x), vdupq_n_u8(15)));
}

VEC_INLINE void vec_store(float *out, vec x) {
    vst1q_f32(out, x.a);
    vst1q_f32(out + 4, x.b);
    vst1q_f32(out + 8, x.c);
    vst1q_f32(out + 12, x.d);
}

VEC_INLINE void vec_store_int8(int8_t *out, vec x) {
    int16x8_t low = vmovn_high_s32(vmovn_s32(vcvtq_s32_f32(x.a)), vcvtq_s32_f32(x.b));
    int16x8_t high = vmovn_high_s32(vmovn_s32(vcvtq_s32_f32(x.c)), vcvtq_s32_f32(x.d));
    vst1q_s8(out, vmovn_high_s16(vmovn_s16(low), high));
}

#define VEC_BINARY(name, instruction)                                                              \
    VEC_INLINE vec name(vec x, vec y) {                                                            \
        return (vec){instruction(x.a, y.a), instruction(x.b, y.b), instruction(x.c, y.c),          \
                     instruction(x.d, y.d)};                                                       \
    }
VEC_BINARY(vec_add, vaddq_f32)
VEC_BINARY(vec_sub, vsubq_f32)
VEC_BINARY(vec_mul, vmulq_f32)
VEC_BINARY(vec_div, vdivq_f32)
VEC_BINARY(vec_max, vmaxq_f32)
VEC_BINARY(vec_min, vminq_f32)

VEC_INLINE vec vec_fma(vec x, vec y, vec z) {
    return (vec){vfmaq_f32(z.a, x.a, y.a), vfmaq_f32(z.b, x.b, y.b), vfmaq_f32(z.c, x.c, y.c),
                 vfmaq_f32(z.d, x.d, y.d)};
}

VEC_INLINE float32x4_t shift_to_exponent(float32x4_t x) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23));
}

VEC_INLINE vec vec_low_bits_as_exponent(vec x) {
    return (vec){shift_to_exponent(x.a), shift_to_exponent(x.b), shift_to_exponent(x.c),
                 shift_to_exponent(x.d)};
}

VEC_INLINE float vec_sum(vec x) {
    return vaddvq_f32(vaddq_f32(vaddq_f32(x.a, x.b), vaddq_f32(x.c, x.d)));
}

VEC_INLINE float vec_top(vec x) {
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.a, x.b), vmaxq_f32(x.c, x.d)));
}
