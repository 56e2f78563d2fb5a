/* codebook.h: the codings from QW_FP4 on, whose codes stand for a few levels. Most of them store a
 * row's codes 4 or 8 at a time, as an index into a codebook.
 *
 * Unpacked, a weight is a nibble: a field of 2 or 3 bits that picks a magnitude, and a sign in bit
 * 3. A group of QW_FP4 holds these nibbles as QW_INT4 does. Any other group holds, in this order:
 *
 *   - if the coding has signs, a plane of 1 bit, as layout.h describes it;
 *   - for each run, the low bytes of its indices. A run is 32 indices, [16 rows][2];
 *   - for each run, a 32-bit word per further bit of its indices, with index i at bit i.
 *
 * An entry of a codebook has 16 bits, whose nibbles hold the fields of a quad's columns 0, 2, 1 and
 * 3. In an entry of 8 columns, the second quad's fields are the upper 2 bits of each nibble. */
#pragma once
#include <string.h>

#include "model/layout.h"

enum {
    QW_RUN_INDICES = 2 * QW_TILE_ROWS,
    QW_CODEBOOK_ENTRIES = 4608, /* Of all codebooks together. */
    QW_TRITS_BITS = 13,
};

/* weight = scale * unit * level. The levels are small integers. */
typedef struct {
    uint64_t magnitudes; /* A byte each. */
    float unit;
    int bias; /* Subtracted from a magnitude, if the coding has no signs. */
    unsigned index_bits, first_entry;
} qw_codebook;

extern const uint16_t qw_codebook_entries[QW_CODEBOOK_ENTRIES];

QW_CONSTEXPR qw_codebook qw_codebook_of(qw_coding coding) {
    const qw_codebook all[] = {
        {0x0c08060403020100, 0.5F},             /* QW_FP4 */
        {0x01, 1},                              /* QW_SIGNS */
        {0x020100, 1, 1, QW_TRITS_BITS},        /* QW_TRITS */
        {0x100800, 0.125F, 9, 11, 0},           /* QW_IQ1 */
        {0x2b1908, 0.125F, 0, 8, 2048},         /* QW_IQ2_XXS */
        {0x2b1908, 0.125F, 0, 9, 2304},         /* QW_IQ2_XS */
        {0x2b1908, 0.125F, 0, 10, 2816},        /* QW_IQ2_S */
        {0x1f1a16120e0a0602, 0.5F, 0, 8, 3840}, /* QW_IQ3_XXS */
        {0x0f0d0b0907050301, 1, 0, 9, 4096},    /* QW_IQ3_S */
    };
    return all[coding - QW_FP4];
}

/* QW_IQ1 has no signs. Its last word of a run gives bit 3 to all 8 nibbles of an index, and that
 * adds 2 to their levels. */
QW_CONSTEXPR int qw_codebook_level(qw_coding coding, unsigned nibble) {
    qw_codebook book = qw_codebook_of(coding);
    int magnitude = (int)(book.magnitudes >> nibble % 8 * 8 & 0xff);
    if (book.bias) return magnitude - book.bias + (nibble & 8 ? 2 : 0);
    return nibble & 8 ? -magnitude : magnitude;
}

/* The codes of four nibbles from `first` on, a byte each: their levels plus the coding's centre. */
QW_CONSTEXPR uint32_t qw_codebook_codes(qw_coding coding, unsigned first) {
    uint32_t centres = (uint32_t)qw_coding_centre(coding) * 0x01010101;
    return centres + (uint32_t)(qw_codebook_level(coding, first) +
                                qw_codebook_level(coding, first + 1) * 0x100 +
                                qw_codebook_level(coding, first + 2) * 0x10000 +
                                qw_codebook_level(coding, first + 3) * 0x1000000);
}

/* Where in a group a run's low bytes, and its words, start. */
QW_CONSTEXPR unsigned qw_run_bytes_offset(qw_coding coding, unsigned run) {
    return qw_group_parts_of(coding).sign_bytes + run * QW_RUN_INDICES;
}

QW_CONSTEXPR unsigned qw_run_words_offset(qw_coding coding, unsigned run) {
    qw_group_parts parts = qw_group_parts_of(coding);
    return qw_run_bytes_offset(coding, parts.runs) + run * parts.words * 4;
}

QW_INLINE uint32_t qw_run_word(qw_coding coding, const uint8_t *group, unsigned run,
                               unsigned index) {
    uint32_t word = 0;
    memcpy(&word, group + qw_run_words_offset(coding, run) + index * sizeof word, sizeof word);
    return word;
}

/* Where in an entry a column's field starts. */
QW_CONSTEXPR unsigned qw_entry_shift(unsigned col) {
    return col % 2 * 8 + (col & 2) * 2 + col / 4 * 2;
}

/* QW_TRITS needs no table: its index is a binary fraction whose first 8 digits in base 3 are the
 * fields. This takes an index in each half of a word, and returns the entries likewise. */
QW_INLINE uint32_t qw_trits_entries(uint32_t indices) {
    uint32_t entries = 0;
    for (unsigned col = 0; col < 8; col++) {
        indices *= 3;
        entries |= (indices >> QW_TRITS_BITS & 0x00030003) << qw_entry_shift(col);
        indices &= ((1U << QW_TRITS_BITS) - 1) * 0x00010001;
    }
    return entries;
}

/* The 32 nibbles of one row of a group, in any coding after QW_FP4. */
void qw_codebook_get_nibbles(qw_coding coding, const uint8_t *group, size_t row, uint8_t *nibbles);
