#include "model/untile.h"

const char *qw_untile_obstacle(qw_layout layout) {
    if (layout.coding == QW_FP8) return "is FP8";
    if (layout.coding == QW_TABLE4) return "has the uneven levels of IQ4";
    if (layout.coding == QW_FP4) return "is FP4";
    if (qw_coding_has_levels(layout.coding)) return "is IQ1, IQ2, IQ3, TQ1_0 or Q1_0";
    if (qw_scaling_splits_groups(layout.scaling))
        return "has a scale per 16 columns (Q2_K, Q3_K or Q6_K)";
    return NULL;
}

qw_coding qw_untile_float_type(qw_layout layout) {
    switch (layout.scaling) {
    case QW_UNSCALED: return layout.coding;
    case QW_AFFINE_F16: return QW_F16;
    case QW_AFFINE_BF16: return QW_BF16;
    default: return QW_F32; /* A binary16 times a centre or a factor may not fit binary16. */
    }
}

size_t qw_untile_group_cols(qw_layout layout) {
    return qw_scaling_is_nested(layout.scaling) ? QW_GROUP_COLS : qw_min(layout.block_cols, 128);
}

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

static void put_codes(const qw_matrix *tile, const uint8_t *group, size_t col, uint8_t *rows) {
    size_t bits = qw_coding_bits(tile->layout.coding);
    size_t stride = tile->cols * bits / 8;
    uint8_t *out = rows + col * bits / 8;
    switch (tile->layout.coding) {
    case QW_INT2: stream_group(QW_INT2, group, tile->rows, stride, out); break;
    case QW_INT3: stream_group(QW_INT3, group, tile->rows, stride, out); break;
    case QW_INT4: stream_group(QW_INT4, group, tile->rows, stride, out); break;
    case QW_INT5: stream_group(QW_INT5, group, tile->rows, stride, out); break;
    case QW_INT6: stream_group(QW_INT6, group, tile->rows, stride, out); break;
    default: stream_group(QW_INT8, group, tile->rows, stride, out);
    }
}

static void put_scales(const qw_matrix *tile, const uint8_t *header, size_t col,
                       qw_plain_rows out) {
    size_t group_cols = qw_untile_group_cols(tile->layout);
    size_t stride = tile->cols / group_cols;
    for (size_t r = 0, at = col / group_cols; r < tile->rows; r++, at += stride) {
        if (out.type == QW_F32) {
            qw_span_scale span =
                qw_block_span(tile->layout, header, r, col % tile->layout.block_cols);
            ((float *)out.scales)[at] = span.scale;
            ((float *)out.offsets)[at] = span.offset - span.scale * (float)span.centre;
        } else {
            ((uint16_t *)out.scales)[at] = ((const uint16_t *)header)[r];
            ((uint16_t *)out.offsets)[at] = ((const uint16_t *)header)[QW_TILE_ROWS + r];
        }
    }
}

static void untile_floats(const qw_matrix *tile, qw_plain_rows out) {
    for (size_t r = 0; r < tile->rows; r++) {
        if (out.type == QW_F32) {
            qw_matrix_row(tile, r, (float *)out.values + r * tile->cols);
            continue;
        }
        uint16_t *row = (uint16_t *)out.values + r * tile->cols;
        for (size_t c = 0; c < tile->cols; c++)
            row[c] = ((const uint16_t *)tile->data)[c * QW_TILE_ROWS + r];
    }
}

void qw_untile(const qw_matrix *tile, qw_plain_rows out) {
    qw_layout layout = tile->layout;
    assert(!qw_untile_obstacle(layout));
    assert(out.type == QW_F32 || out.type == qw_untile_float_type(layout));
    if (layout.scaling == QW_UNSCALED) {
        untile_floats(tile, out);
        return;
    }
    size_t group_cols = qw_untile_group_cols(layout);
    const uint8_t *header = tile->data;
    for (size_t first = 0; first < tile->cols; first += layout.block_cols) {
        const uint8_t *group = header + qw_header_bytes(layout.scaling);
        for (size_t at = 0; at < layout.block_cols; at += group_cols)
            put_scales(tile, header, first + at, out);
        for (size_t at = 0; at < layout.block_cols; at += QW_GROUP_COLS) {
            put_codes(tile, group, first + at, out.values);
            group += qw_group_bytes(layout.coding);
        }
        header = group;
    }
}
