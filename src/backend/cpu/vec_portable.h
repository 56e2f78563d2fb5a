/* vec_portable.h: 16 floats in plain C, and the definition of what each vec_*.h provides. */
#pragma once
#include "backend/cpu/inline.h"
#include "base/half.h"

typedef struct {
    float lane[VEC_LANES];
} vec;

/* How many tokens' accumulators fit in registers. */
#define VEC_PRODUCT_TOKENS 4

#define VEC_FROM(expression)                                                                       \
    vec out;                                                                                       \
    for (int i = 0; i < VEC_LANES; i++) out.lane[i] = (expression);                                \
    return out

static inline vec vec_splat(float x) {
    VEC_FROM(x);
}

static inline vec vec_load(const float *x) {
    VEC_FROM(x[i]);
}

static inline vec vec_load_f16(const uint16_t *x) {
    VEC_FROM(qw_half_to_float(x[i]));
}

static inline vec vec_load_bf16(const uint16_t *x) {
    VEC_FROM(qw_bf16_to_float(x[i]));
}

/* The E4M3 values divided by 256, which is what moving their bits into binary16 gives. */
static inline vec vec_load_fp8(const uint8_t *x) {
    VEC_FROM(qw_fp8_to_float(x[i]) / 256);
}

static inline vec vec_load_int8(const uint8_t *x) {
    VEC_FROM((float)(int8_t)x[i]);
}

/* The nibble of each byte that starts at bit 0 or 4. */
static inline vec vec_load_nibbles(const uint8_t *x, int shift) {
    VEC_FROM((float)(x[i] >> shift & 15));
}

static inline void vec_store(float *out, vec a) {
    memcpy(out, a.lane, sizeof a.lane);
}

/* The lanes hold whole numbers from -127 to 127, or NaN. */
static inline void vec_store_int8(int8_t *out, vec a) {
    for (int i = 0; i < VEC_LANES; i++) out[i] = (int8_t)(a.lane[i] >= -127 ? a.lane[i] : -127);
}

static inline vec vec_add(vec a, vec b) {
    VEC_FROM(a.lane[i] + b.lane[i]);
}

static inline vec vec_sub(vec a, vec b) {
    VEC_FROM(a.lane[i] - b.lane[i]);
}

static inline vec vec_mul(vec a, vec b) {
    VEC_FROM(a.lane[i] * b.lane[i]);
}

static inline vec vec_div(vec a, vec b) {
    VEC_FROM(a.lane[i] / b.lane[i]);
}

/* These two give NaN where b is NaN. Where only a is, instruction sets differ. */
static inline vec vec_max(vec a, vec b) {
    VEC_FROM(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]);
}

static inline vec vec_min(vec a, vec b) {
    VEC_FROM(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]);
}

/* a * b + c, fused where the hardware does that. */
static inline vec vec_fma(vec a, vec b, vec c) {
    VEC_FROM(a.lane[i] * b.lane[i] + c.lane[i]);
}

/* Each lane's bits shifted left by 23. */
static inline vec vec_low_bits_as_exponent(vec a) {
    VEC_FROM(qw_float_from_bits(qw_float_bits(a.lane[i]) << 23));
}

static inline float vec_sum(vec a) {
    float sum = 0;
    for (int i = 0; i < VEC_LANES; i++) sum += a.lane[i];
    return sum;
}

static inline float vec_top(vec a) {
    float top = a.lane[0];
    for (int i = 1; i < VEC_LANES; i++) top = a.lane[i] > top ? a.lane[i] : top;
    return top;
}
