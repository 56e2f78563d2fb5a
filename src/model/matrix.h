/* matrix.h: the packed layouts that kernels read.
 *
 * A matrix is a run of tiles of 16 rows; the last is padded with zero rows. Rows lie side by side
 * in a tile, so a kernel gets 16 outputs in one vector and never sums across lanes.
 *
 * A float tile is [column][16 rows].
 *
 * An integer tile is a run of groups of 32 columns. A group has one binary16 scale per row, then
 * unsigned codes; weight = scale * (code - zero point). Codes come in 8 quads of 64 bytes,
 * [16 rows][4 columns], which is what the int8 dot-product instructions take:
 *   Q8  the 8 quads;
 *   Q4  4 blocks of 64 bytes: quad 2i in the low nibbles of block i, quad 2i+1 in the high ones;
 *   Q6  the low 4 bits as Q4, then 2 blocks with the top 2 bits: quad q in block q/4, at bit
 *       2*(q%4). */
#pragma once
#include "base/common.h"
#include "base/half.h"

typedef enum { QW_F32, QW_F16, QW_BF16, QW_Q8, QW_Q6, QW_Q4 } qw_format_id;

enum {
    QW_TILE_ROWS = 16,
    QW_GROUP_COLS = 32,
    QW_GROUP_QUADS = QW_GROUP_COLS / 4,
    QW_QUAD_BYTES = QW_TILE_ROWS * 4,
    QW_GROUP_SCALE_BYTES = QW_TILE_ROWS * sizeof(qw_half),
};

/* A view. cols is a multiple of 32. */
typedef struct {
    qw_format_id format;
    size_t rows, cols;
    const uint8_t *data;
} qw_matrix;

static inline bool qw_format_is_integer(qw_format_id format) {
    return format >= QW_Q8;
}

static inline unsigned qw_format_bits(qw_format_id format) {
    static const unsigned BITS[] = {
        [QW_F32] = 32, [QW_F16] = 16, [QW_BF16] = 16, [QW_Q8] = 8, [QW_Q6] = 6, [QW_Q4] = 4};
    return BITS[format];
}

static inline int qw_format_zero_point(qw_format_id format) {
    return format == QW_Q8 ? 128 : format == QW_Q6 ? 32 : 8;
}

/* The bytes of 16 rows by 32 columns. */
static inline size_t qw_format_group_bytes(qw_format_id format) {
    return (size_t)QW_TILE_ROWS * QW_GROUP_COLS / 8 * qw_format_bits(format) +
           (qw_format_is_integer(format) ? QW_GROUP_SCALE_BYTES : 0);
}

static inline size_t qw_matrix_tiles(const qw_matrix *matrix) {
    return qw_div_up(matrix->rows, QW_TILE_ROWS);
}

static inline size_t qw_matrix_tile_bytes(const qw_matrix *matrix) {
    return matrix->cols / QW_GROUP_COLS * qw_format_group_bytes(matrix->format);
}

static inline size_t qw_matrix_bytes(const qw_matrix *matrix) {
    return qw_matrix_tiles(matrix) * qw_matrix_tile_bytes(matrix);
}

/* The code of an integer group at a row below 16 and a column below 32. */
static inline int qw_group_code(qw_format_id format, const uint8_t *group, size_t row, size_t col) {
    const uint8_t *codes = group + QW_GROUP_SCALE_BYTES + row * 4 + col % 4;
    size_t quad = col / 4;
    if (format == QW_Q8) return codes[quad * QW_QUAD_BYTES];
    int low = codes[quad / 2 * QW_QUAD_BYTES] >> (quad % 2 * 4) & 15;
    if (format == QW_Q4) return low;
    return low | (codes[(4 + quad / 4) * QW_QUAD_BYTES] >> (quad % 4 * 2) & 3) << 4;
}

/* Packs rows[16][cols] as one tile. The result is the same on every machine: it is part of what a
 * checkpoint's namespace stands for. */
void qw_tile_pack(qw_format_id format, const float *rows, size_t cols, uint8_t *tile);

/* Unpacks one row to out[cols]. */
void qw_matrix_row(const qw_matrix *matrix, size_t row, float *out);
