/* vec_avx512.h: 16 floats in one AVX-512 register. vec_portable.h defines each operation. */
#pragma once
#include <immintrin.h>

#include "backend/cpu/inline.h"

typedef __m512 vec;

/* A register of integers, and the intrinsics of its width. */
typedef __m512i ints;
typedef uint32_t uints __attribute__((vector_size(64)));
#define INTS(name) _mm512_##name

#define VEC_PRODUCT_TOKENS 12

#define vec_splat _mm512_set1_ps
#define vec_load _mm512_loadu_ps
#define vec_store _mm512_storeu_ps
#define vec_add _mm512_add_ps
#define vec_sub _mm512_sub_ps
#define vec_mul _mm512_mul_ps
#define vec_div _mm512_div_ps
#define vec_max _mm512_max_ps
#define vec_min _mm512_min_ps
#define vec_fma _mm512_fmadd_ps
#define vec_sum _mm512_reduce_add_ps
#define vec_top _mm512_reduce_max_ps

VEC_INLINE vec vec_from_ints(const ints parts[1]) {
    return _mm512_cvtepi32_ps(parts[0]);
}

/* Each byte of `nibbles` picks one of the 16 bytes that `table` repeats. */
VEC_INLINE uints look_up_bytes(uints table, uints nibbles) {
    return (uints)_mm512_shuffle_epi8((ints)table, (ints)nibbles);
}

#define VEC_LOOKS_UP_ENTRIES

/* Looks up a run of codebook.h: 32 indices of `bits` bits, as their low bytes and a word for each
 * further bit. A permutation covers 64 entries, which beats gathers even for 2,048. */
VEC_INLINE void look_up_entries(const uint16_t *table, unsigned bits, const uint8_t *low,
                                const uint32_t *high, void *out) {
    ints indices = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)low));
    uint32_t bit_6 = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
    uint32_t bit_7 = _mm512_movepi16_mask(indices);
    ints found = indices;
    unsigned pages = 1U << (bits - 8);
    UNROLLED
    for (unsigned page = 0; page < pages; page++) {
        ints quarters[4];
        UNROLLED
        for (size_t i = 0; i < 4; i++, table += 64)
            quarters[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(table), indices,
                                                    _mm512_loadu_si512(table + 32));
        ints entries =
            _mm512_mask_blend_epi16(bit_7, _mm512_mask_blend_epi16(bit_6, quarters[0], quarters[1]),
                                    _mm512_mask_blend_epi16(bit_6, quarters[2], quarters[3]));
        /* An index's own page is the last of those whose bits it has. */
        uint32_t chosen = UINT32_MAX;
        UNROLLED
        for (unsigned bit = 0; bit < bits - 8; bit++)
            if (page >> bit & 1) chosen &= high[bit];
        found = page ? _mm512_mask_blend_epi16(chosen, found, entries) : entries;
    }
    _mm512_storeu_si512(out, found);
}

VEC_INLINE vec vec_load_f16(const uint16_t *x) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)x));
}

VEC_INLINE vec vec_load_bf16(const uint16_t *x) {
    __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)x));
    return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}

VEC_INLINE vec vec_load_fp8(const uint8_t *x) {
    __m256i halves =
        _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)x)), 7);
    return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), halves));
}

VEC_INLINE __m512i widen_int8(const uint8_t *x) {
    return _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)x));
}

VEC_INLINE vec vec_load_int8(const uint8_t *x) {
    return _mm512_cvtepi32_ps(widen_int8(x));
}

VEC_INLINE vec vec_load_nibbles(const uint8_t *x, int shift) {
    __m512i bytes = shift ? _mm512_srli_epi32(widen_int8(x), 4) : widen_int8(x);
    return _mm512_cvtepi32_ps(_mm512_and_si512(bytes, _mm512_set1_epi32(15)));
}

VEC_INLINE void vec_store_int8(int8_t *out, vec a) {
    _mm_storeu_si128((__m128i *)out, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(a)));
}

VEC_INLINE vec vec_low_bits_as_exponent(vec a) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
}
