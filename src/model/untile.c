#include "model/untile.h"

/* A plane's share of a row's four codes, a byte each. */
static inline uint32_t plane_quad(const uint8_t *plane, size_t bits, size_t quad, size_t row) {
    uint32_t word = 0;
    memcpy(&word, plane + quad * bits / 8 * QW_QUAD_BYTES + row * 4, sizeof word);
    return word >> quad * bits % 8 & ((1U << bits) - 1) * 0x01010101;
}

/* Always inlined, and unrolled, so that every shift is a constant. */
__attribute__((always_inline)) static inline void
stream_group(qw_coding coding, const uint8_t *group, size_t rows, size_t stride, uint8_t *out) {
    size_t bits = qw_coding_bits(coding);
    size_t low = qw_coding_low_bits(coding);
    qw_quad words[8];
    memset(words, 0, bits * sizeof *words);
#pragma GCC unroll 8
    for (size_t q = 0; q < QW_GROUP_QUADS; q++) {
        size_t word = q * 4 * bits / 32;
        size_t shift = q * 4 * bits % 32;
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            uint32_t bytes = plane_quad(group, low, q, r);
            if (bits > low)
                bytes |= plane_quad(group + low * QW_QUAD_BYTES, bits - low, q, r) << low;
            uint32_t pairs = (bytes & 0x00ff00ff) | (bytes >> 8 & 0x00ff00ff) << bits;
            uint32_t four = (pairs & 0xffff) | pairs >> 16 << 2 * bits;
            words[word][r] |= four << shift;
            if (shift + 4 * bits > 32) words[word + 1][r] |= four >> (32 - shift);
        }
    }
    for (size_t r = 0; r < rows; r++)
        for (size_t i = 0; i < bits; i++) memcpy(out + r * stride + i * 4, &words[i][r], 4);
}

static void put_codes(const qw_matrix *tile, const uint8_t *group, size_t stride, uint8_t *out) {
    switch (tile->layout.coding) {
    case QW_INT2: stream_group(QW_INT2, group, tile->rows, stride, out); break;
    case QW_INT3: stream_group(QW_INT3, group, tile->rows, stride, out); break;
    case QW_FP4:
    case QW_INT4: stream_group(QW_INT4, group, tile->rows, stride, out); break;
    case QW_INT5: stream_group(QW_INT5, group, tile->rows, stride, out); break;
    case QW_INT6: stream_group(QW_INT6, group, tile->rows, stride, out); break;
    case QW_INT8: stream_group(QW_INT8, group, tile->rows, stride, out); break;
    default:
        assert(tile->layout.coding == QW_FP8);
        for (size_t r = 0; r < tile->rows; r++)
            for (size_t c = 0; c < QW_GROUP_COLS; c++)
                out[r * stride + c] = group[c * QW_TILE_ROWS + r];
    }
}

void qw_untile_codes(const qw_matrix *tile, uint8_t *rows) {
    qw_layout layout = tile->layout;
    size_t bits = qw_coding_bits(layout.coding);
    const uint8_t *group = tile->data;
    for (size_t col = 0; col < tile->cols; col += QW_GROUP_COLS) {
        if (col % layout.block_cols == 0) group += qw_header_bytes(layout.scaling);
        put_codes(tile, group, tile->cols * bits / 8, rows + col * bits / 8);
        group += qw_group_bytes(layout.coding);
    }
}
