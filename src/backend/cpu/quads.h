/* quads.h: unpacks a group's quad to a byte per code, in x86 registers of either width. Include it
 * after vec_avx2.h or vec_avx512.h. */
#pragma once
#include "model/layout.h"

/* The registers that a quad takes. Each holds some of its 16 rows. */
enum { PARTS = QW_QUAD_BYTES / sizeof(ints) };

VEC_INLINE ints load_ints(const uint8_t *bytes) {
    ints all;
    memcpy(&all, bytes, sizeof all);
    return all;
}

VEC_INLINE ints splat_word(const void *bytes) {
    int32_t word = 0;
    memcpy(&word, bytes, sizeof word);
    return INTS(set1_epi32)(word);
}

/* A quad's bits of one plane, moved to bit `to`. */
VEC_INLINE ints load_bits(const uint8_t *plane, size_t bits, size_t quad, size_t part, size_t to) {
    assert(bits <= 8);
    ints line = load_ints(plane + quad * bits / 8 * QW_QUAD_BYTES + part * sizeof line);
    size_t from = quad * bits % 8;
    if (from > to) line = INTS(srli_epi32)(line, (uint8_t)(from - to));
    if (from < to) line = INTS(slli_epi32)(line, (uint8_t)(to - from));
    if (bits == 8) return line;
    return line & INTS(set1_epi8)((char)(((1 << bits) - 1) << to));
}

/* `centred` subtracts 128 and makes the codes signed. It is for INT8 and TABLE4, which fill a byte.
 */
VEC_INLINE ints load_quad(qw_coding coding, const uint8_t *group, size_t quad, size_t part,
                          bool centred) {
    static const uint8_t TABLE[] = {QW_CODE_TABLE, QW_CODE_TABLE, QW_CODE_TABLE, QW_CODE_TABLE};
    size_t low = qw_coding_low_bits(coding);
    size_t high = qw_coding_bits(coding) - low;
    ints sign = INTS(set1_epi8)(centred ? -128 : 0);
    ints codes = load_bits(group, low, quad, part, 0);
    if (coding == QW_TABLE4) return INTS(shuffle_epi8)(load_ints(TABLE) ^ sign, codes);
    if (!high) return codes ^ sign;
    return codes | load_bits(group + low * QW_QUAD_BYTES, high, quad, part, low);
}
