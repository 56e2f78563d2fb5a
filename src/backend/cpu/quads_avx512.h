/* quads_avx512.h: unpacks a group's quad to a byte per code, in one AVX-512 register. */
#pragma once
#include "backend/cpu/vec_avx512.h"
#include "model/layout.h"

/* A quad's bits of one plane, moved to bit `to`. */
VEC_INLINE __m512i load_bits(const uint8_t *plane, size_t bits, size_t quad, size_t to) {
    __m512i line = _mm512_loadu_si512(plane + quad * bits / 8 * QW_QUAD_BYTES);
    size_t from = quad * bits % 8;
    if (from > to) line = _mm512_srli_epi32(line, (uint8_t)(from - to));
    if (from < to) line = _mm512_slli_epi32(line, (uint8_t)(to - from));
    return bits == 8 ? line
                     : _mm512_and_si512(line, _mm512_set1_epi8((char)(((1 << bits) - 1) << to)));
}

VEC_INLINE __m512i load_quad(qw_coding coding, const uint8_t *group, size_t quad) {
    static const uint8_t TABLE[] = {QW_CODE_TABLE, QW_CODE_TABLE, QW_CODE_TABLE, QW_CODE_TABLE};
    size_t low = qw_coding_low_bits(coding);
    size_t bits = qw_coding_bits(coding);
    __m512i codes = load_bits(group, low, quad, 0);
    if (coding == QW_TABLE4) return _mm512_shuffle_epi8(_mm512_loadu_si512(TABLE), codes);
    if (bits <= low) return codes;
    return _mm512_or_si512(codes, load_bits(group + low * QW_QUAD_BYTES, bits - low, quad, low));
}
