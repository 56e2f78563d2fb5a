#include "model/codebook.h"

/* Aligned for loads of whole cache lines. */
_Alignas(64) const uint16_t qw_codebook_entries[QW_CODEBOOK_ENTRIES] = {
#include "model/codebooks.inc"
};

/* With QW_IQ1's extra bit above it. */
static unsigned index_at(qw_coding coding, const uint8_t *group, unsigned run, size_t place) {
    unsigned index = group[qw_run_bytes_offset(coding, run) + place];
    for (unsigned word = 0; word < qw_group_parts_of(coding).words; word++)
        index |= (qw_run_word(coding, group, run, word) >> place & 1) << (8 + word);
    return index;
}

void qw_codebook_get_nibbles(qw_coding coding, const uint8_t *group, size_t row, uint8_t *nibbles) {
    qw_group_parts parts = qw_group_parts_of(coding);
    qw_codebook book = qw_codebook_of(coding);
    for (size_t col = 0; col < QW_GROUP_COLS; col++)
        nibbles[col] = parts.sign_bytes && group[row * 4 + col % 4] >> col / 4 & 1 ? 8 : 0;
    for (unsigned i = 0; i < 2 * parts.runs; i++) {
        unsigned cols = QW_GROUP_COLS / (2 * parts.runs);
        unsigned stored = index_at(coding, group, i / 2, 2 * row + i % 2);
        uint16_t index = (uint16_t)(stored & ((1U << book.index_bits) - 1));
        unsigned entry = coding == QW_TRITS ? qw_trits_entries(index)
                                            : qw_codebook_entries[book.first_entry + index];
        for (unsigned col = 0; col < cols; col++, nibbles++)
            *nibbles |= (uint8_t)((entry >> qw_entry_shift(col) & (cols == 4 ? 7 : 3)) |
                                  stored >> book.index_bits << 3);
    }
}
