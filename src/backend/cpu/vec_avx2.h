/* vec_avx2.h: 16 floats in two AVX2 registers. vec_portable.h defines each operation. */
#pragma once
#include <immintrin.h>

#include "backend/cpu/inline.h"

typedef struct {
    __m256 low, high;
} vec;

/* A register of integers, and the intrinsics of its width. */
typedef __m256i ints;
typedef uint32_t uints __attribute__((vector_size(32)));
#define INTS(name) _mm256_##name

#define VEC_PRODUCT_TOKENS 6

VEC_INLINE vec vec_from_ints(const ints parts[2]) {
    return (vec){_mm256_cvtepi32_ps(parts[0]), _mm256_cvtepi32_ps(parts[1])};
}

/* Each byte of `nibbles` picks one of the 16 bytes that `table` repeats. */
VEC_INLINE uints look_up_bytes(uints table, uints nibbles) {
    return (uints)_mm256_shuffle_epi8((ints)table, (ints)nibbles);
}

VEC_INLINE vec vec_splat(float x) {
    __m256 all = _mm256_set1_ps(x);
    return (vec){all, all};
}

VEC_INLINE vec vec_load(const float *x) {
    return (vec){_mm256_loadu_ps(x), _mm256_loadu_ps(x + 8)};
}

VEC_INLINE vec vec_load_f16(const uint16_t *x) {
    const __m128i *halves = (const __m128i *)x;
    return (vec){_mm256_cvtph_ps(_mm_loadu_si128(halves)),
                 _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
}

VEC_INLINE __m256 widen_bf16(const uint16_t *x) {
    __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)x));
    return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

VEC_INLINE vec vec_load_bf16(const uint16_t *x) {
    return (vec){widen_bf16(x), widen_bf16(x + 8)};
}

VEC_INLINE vec vec_load_fp8(const uint8_t *x) {
    __m256i halves =
        _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)x)), 7);
    halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), halves);
    return (vec){_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                 _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

VEC_INLINE __m256i widen_int8(const uint8_t *x) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)x));
}

VEC_INLINE vec vec_load_int8(const uint8_t *x) {
    return (vec){_mm256_cvtepi32_ps(widen_int8(x)), _mm256_cvtepi32_ps(widen_int8(x + 8))};
}

VEC_INLINE __m256 widen_nibbles(const uint8_t *x, int shift) {
    return _mm256_cvtepi32_ps(
        _mm256_and_si256(_mm256_srli_epi32(widen_int8(x), shift), _mm256_set1_epi32(15)));
}

VEC_INLINE vec vec_load_nibbles(const uint8_t *x, int shift) {
    return (vec){widen_nibbles(x, shift), widen_nibbles(x + 8, shift)};
}

VEC_INLINE void vec_store(float *out, vec a) {
    _mm256_storeu_ps(out, a.low);
    _mm256_storeu_ps(out + 8, a.high);
}

VEC_INLINE void vec_store_int8(int8_t *out, vec a) {
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(a.low), _mm256_cvtps_epi32(a.high));
    words = _mm256_permute4x64_epi64(words, 0xd8);
    _mm_storeu_si128((__m128i *)out, _mm_packs_epi16(_mm256_castsi256_si128(words),
                                                     _mm256_extracti128_si256(words, 1)));
}

#define VEC_BINARY(name, instruction)                                                              \
    VEC_INLINE vec name(vec a, vec b) {                                                            \
        return (vec){instruction(a.low, b.low), instruction(a.high, b.high)};                      \
    }
VEC_BINARY(vec_add, _mm256_add_ps)
VEC_BINARY(vec_sub, _mm256_sub_ps)
VEC_BINARY(vec_mul, _mm256_mul_ps)
VEC_BINARY(vec_div, _mm256_div_ps)
VEC_BINARY(vec_max, _mm256_max_ps)
VEC_BINARY(vec_min, _mm256_min_ps)

VEC_INLINE vec vec_fma(vec a, vec b, vec c) {
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

VEC_INLINE __m256 shift_to_exponent(__m256 a) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
}

VEC_INLINE vec vec_low_bits_as_exponent(vec a) {
    return (vec){shift_to_exponent(a.low), shift_to_exponent(a.high)};
}

VEC_INLINE float vec_sum(vec a) {
    __m256 eight = _mm256_add_ps(a.low, a.high);
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

VEC_INLINE float vec_top(vec a) {
    __m256 eight = _mm256_max_ps(a.low, a.high);
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}
