/* half.h: 16- and 8-bit floats in portable C. Branch-free, so that loops over them vectorise. */
#pragma once
#include <stdint.h>
#include <string.h>

typedef uint16_t qw_half; /* IEEE binary16. */

static inline uint32_t qw_float_bits(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float qw_float_from_bits(uint32_t bits) {
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float qw_half_to_float(qw_half half) {
    uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13;
    uint32_t tiny = -(uint32_t)((half & 0x7c00) == 0);
    uint32_t special = -(uint32_t)((half & 0x7c00) == 0x7c00);
    uint32_t normal = magnitude + (112U << 23);
    /* A subnormal is read with an implicit one, which is then subtracted. */
    uint32_t subnormal = qw_float_bits(qw_float_from_bits(normal + (1U << 23)) - 0x1p-14F);
    uint32_t bits = (subnormal & tiny) | (normal & ~tiny) | (special & 0x7f800000);
    return qw_float_from_bits(bits | (uint32_t)(half & 0x8000) << 16);
}

/* Rounds to nearest even. Saturates instead of overflowing; NaN stays NaN. */
static inline qw_half qw_half_from_float(float value) {
    uint32_t bits = qw_float_bits(value);
    int32_t magnitude = (int32_t)(bits & 0x7fffffff);
    uint32_t nan = -(uint32_t)(magnitude > 0x7f800000);
    uint32_t tiny = -(uint32_t)(magnitude < (113 << 23));
    uint32_t bounded = (uint32_t)(magnitude < 0x477fe000 ? magnitude : 0x477fe000);
    uint32_t normal = (bounded - (112U << 23) + 0xfff + ((bounded >> 13) & 1)) >> 13;
    /* Adding 0.5 leaves a subnormal's rounded digits in the low bits. */
    uint32_t subnormal = qw_float_bits(qw_float_from_bits(bounded) + 0.5F) - qw_float_bits(0.5F);
    return (qw_half)((subnormal & tiny) | (normal & ~tiny) | (nan & 0x7e00) |
                     ((bits >> 16) & 0x8000));
}

static inline float qw_bf16_to_float(uint16_t value) {
    return qw_float_from_bits((uint32_t)value << 16);
}

/* Exact for values that came from bf16; otherwise rounds toward zero. */
static inline uint16_t qw_bf16_from_float(float value) {
    return (uint16_t)(qw_float_bits(value) >> 16);
}

/* E4M3 is binary16 with a shorter exponent and fraction. Its two NaN read as 480 and -480. */
static inline float qw_fp8_to_float(uint8_t value) {
    return 256 * qw_half_to_float((qw_half)((value & 0x7f) << 7 | (value & 0x80) << 8));
}

/* E8M0 is a float's exponent alone, but 0 stands for 2^-127. Its NaN reads as infinity. */
static inline float qw_e8m0_to_float(uint8_t value) {
    return qw_float_from_bits(value ? (uint32_t)value << 23 : 1U << 22);
}

/* Rounds to the nearest integer, for magnitudes below 2^22. */
static inline float qw_round(float value) {
    return (value + 0x1.8p23F) - 0x1.8p23F;
}
