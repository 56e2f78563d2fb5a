#include "model/matrix.h"

#include "model/codebook.h"

static void get_planes(qw_coding coding, const uint8_t *group, size_t row, uint8_t *codes) {
    static const uint8_t TABLE[] = {QW_CODE_TABLE};
    size_t low = qw_coding_low_bits(coding);
    size_t high = qw_coding_bits(coding) - low;
    assert(high <= 2);
    for (size_t col = 0; col < QW_GROUP_COLS; col++) {
        const uint8_t *at = group + row * 4 + col % 4;
        size_t q = col / 4;
        unsigned code =
            (unsigned)at[q * low / 8 * QW_QUAD_BYTES] >> q * low % 8 & ((1U << low) - 1);
        if (high)
            code |= ((unsigned)at[(low + q * high / 8) * QW_QUAD_BYTES] >> q * high % 8 &
                     ((1U << high) - 1))
                    << low;
        codes[col] = coding == QW_TABLE4 ? TABLE[code] : (uint8_t)code;
    }
}

void qw_group_get_codes(qw_coding coding, const uint8_t *group, size_t row, uint8_t *codes) {
    (coding > QW_FP4 ? qw_codebook_get_nibbles : get_planes)(coding, group, row, codes);
    if (!qw_coding_has_levels(coding)) return;
    uint8_t table[16];
    for (unsigned i = 0; i < sizeof table; i++)
        table[i] = (uint8_t)(qw_coding_centre(coding) + qw_codebook_level(coding, i));
    for (size_t col = 0; col < QW_GROUP_COLS; col++) codes[col] = table[codes[col]];
}

static float float_at(qw_coding coding, const uint8_t *values, size_t index) {
    if (coding == QW_F32) return ((const float *)values)[index];
    if (coding == QW_FP8) return qw_fp8_to_float(values[index]);
    uint16_t narrow = ((const uint16_t *)values)[index];
    return coding == QW_F16 ? qw_half_to_float(narrow) : qw_bf16_to_float(narrow);
}

static qw_span_scale affine_span(qw_coding type, const uint8_t *header, size_t row) {
    return (qw_span_scale){float_at(type, header, row), float_at(type, header, QW_TILE_ROWS + row),
                           0};
}

static float level_scale(qw_scaling scaling, const uint8_t *header, size_t row, size_t col) {
    if (scaling == QW_SCALED_E8M0) return qw_e8m0_to_float(header[row]);
    if (scaling == QW_SCALED_E4M3_16)
        return qw_fp8_to_float(header[col / 16 * QW_TILE_ROWS + row]) *
               float_at(QW_F32, header + QW_MATRIX_SCALE_OFFSET, 0);
    float scale = float_at(QW_F16, header, row);
    if (scaling == QW_CENTRED) return scale;
    int nibble =
        header[qw_factors_offset(scaling, col) + row] >> qw_factor_shift(scaling, col) & 15;
    return scale * (float)(2 * nibble + 1);
}

qw_span_scale qw_block_span(qw_layout layout, const uint8_t *header, size_t row, size_t col) {
    if (qw_coding_has_levels(layout.coding))
        return (qw_span_scale){level_scale(layout.scaling, header, row, col) *
                                   qw_codebook_of(layout.coding).unit,
                               0, qw_coding_centre(layout.coding)};
    switch (layout.scaling) {
    case QW_UNSCALED: return (qw_span_scale){1, 0, 0};
    case QW_SCALED_F32: return (qw_span_scale){float_at(QW_F32, header, row), 0, 0};
    case QW_CENTRED:
        return (qw_span_scale){float_at(QW_F16, header, row), 0, qw_coding_centre(layout.coding)};
    case QW_AFFINE_F16: return affine_span(QW_F16, header, row);
    case QW_AFFINE_BF16: return affine_span(QW_BF16, header, row);
    case QW_AFFINE_F32: return affine_span(QW_F32, header, row);
    default: break;
    }
    const uint8_t *factor = header + qw_factors_offset(layout.scaling, col) + row;
    qw_span_scale s = affine_span(QW_F16, header, row);
    if (layout.scaling == QW_NESTED_AFFINE_16)
        return (qw_span_scale){s.scale * (float)(*factor & 15), s.offset * (float)(*factor >> 4),
                               0};
    s.scale *= (float)(int8_t)*factor;
    if (layout.scaling == QW_NESTED_AFFINE_32)
        return (qw_span_scale){s.scale, s.offset * (float)(int8_t)factor[QW_TILE_ROWS], 0};
    return (qw_span_scale){s.scale, 0, qw_coding_centre(layout.coding)};
}

static void block_row(qw_layout layout, const uint8_t *block, size_t row, float *out) {
    enum { SPAN_COLS = QW_GROUP_COLS / 2 };
    const uint8_t *group = block + qw_header_bytes(layout.scaling);
    bool integer = qw_coding_is_integer(layout.coding);
    for (size_t col = 0; col < layout.block_cols; col += QW_GROUP_COLS) {
        uint8_t codes[QW_GROUP_COLS];
        if (integer) qw_group_get_codes(layout.coding, group, row, codes);
        for (size_t first = 0; first < QW_GROUP_COLS; first += SPAN_COLS) {
            qw_span_scale s = qw_block_span(layout, block, row, col + first);
            for (size_t c = first; c < first + SPAN_COLS; c++)
                out[col + c] =
                    integer ? s.scale * (float)(codes[c] - s.centre) + s.offset
                            : s.scale * float_at(layout.coding, group, c * QW_TILE_ROWS + row);
        }
        group += qw_group_bytes(layout.coding);
    }
}

void qw_matrix_row(const qw_matrix *matrix, size_t row, float *out) {
    const uint8_t *block = matrix->data + row / QW_TILE_ROWS * qw_matrix_tile_bytes(matrix);
    for (size_t col = 0; col < matrix->cols; col += matrix->layout.block_cols) {
        block_row(matrix->layout, block, row % QW_TILE_ROWS, out + col);
        block += qw_block_bytes(matrix->layout);
    }
}
