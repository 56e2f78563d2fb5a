/* matrix.h: a view of a matrix in one of layout.h's layouts, and plain access to its values. */
#pragma once
#include "base/half.h"
#include "model/layout.h"

typedef struct {
    qw_layout layout;
    size_t rows, cols;
    const uint8_t *data;
} qw_matrix;

QW_INLINE size_t qw_matrix_tiles(const qw_matrix *matrix) {
    return qw_div_up(matrix->rows, QW_TILE_ROWS);
}

QW_INLINE size_t qw_matrix_tile_bytes(const qw_matrix *matrix) {
    return qw_tile_bytes(matrix->layout, matrix->cols);
}

QW_INLINE size_t qw_matrix_bytes(const qw_matrix *matrix) {
    return qw_matrix_tiles(matrix) * qw_matrix_tile_bytes(matrix);
}

/* `first` is a multiple of 16. */
QW_INLINE qw_matrix qw_matrix_rows(const qw_matrix *matrix, size_t first, size_t count) {
    qw_matrix part = *matrix;
    part.rows = count;
    part.data += first / QW_TILE_ROWS * qw_matrix_tile_bytes(matrix);
    return part;
}

/* Unpacks one row to out[cols]. */
void qw_matrix_row(const qw_matrix *matrix, size_t row, float *out);

/* weight = scale * (code - centre) + offset */
typedef struct {
    float scale, offset;
    int centre;
} qw_span_scale;

/* What a block's header says of one row, at one of the block's columns. */
qw_span_scale qw_block_span(qw_layout layout, const uint8_t *header, size_t row, size_t col);

/* The 32 codes of one row of an integer group, after any table or codebook. */
void qw_group_get_codes(qw_coding coding, const uint8_t *group, size_t row, uint8_t *codes);

/* A quad as 16 words, each with a row's four codes. */
typedef uint32_t qw_quad[QW_TILE_ROWS];

/* Writes `bits` bits of each code, from bit `first` on. */
QW_INLINE void qw_group_put_bits(qw_quad *quads, size_t first, size_t bits, uint8_t *plane) {
    uint32_t mask = ((1U << bits) - 1) * 0x01010101;
    for (size_t line = 0; line < bits; line++) {
        qw_quad words = {0};
        for (size_t i = 0; i < 8 / bits; i++)
            for (size_t r = 0; r < QW_TILE_ROWS; r++)
                words[r] |= (quads[line * 8 / bits + i][r] >> first & mask) << i * bits;
        memcpy(plane + line * QW_QUAD_BYTES, words, sizeof words);
    }
}

/* Writes an integer group from its 8 quads, in a coding up to QW_FP4. */
QW_INLINE void qw_group_put_quads(qw_coding coding, qw_quad *quads, uint8_t *group) {
    size_t low = qw_coding_low_bits(coding);
    size_t high = qw_coding_bits(coding) - low;
    if (low == 8) memcpy(group, quads, QW_GROUP_QUADS * sizeof *quads);
    if (low == 4) qw_group_put_bits(quads, 0, 4, group);
    if (low == 2) qw_group_put_bits(quads, 0, 2, group);
    if (high == 2) qw_group_put_bits(quads, low, 2, group + low * QW_QUAD_BYTES);
    if (high == 1) qw_group_put_bits(quads, low, 1, group + low * QW_QUAD_BYTES);
}
