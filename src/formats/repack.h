/* repack.h: turns 16 rows, as a file holds them, into one tile of layout.h. No value changes. */
#pragma once
#include "model/matrix.h"

/* Rows `stride` bytes apart, at any alignment. */
typedef struct {
    const uint8_t *data;
    size_t stride;
} qw_byte_rows;

/* MLX's layout: each row is one stream of bits, and has a scale per block or span. An affine layout
 * takes as many offsets. */
void qw_repack_mlx(qw_layout layout, qw_byte_rows codes, qw_byte_rows scales, qw_byte_rows offsets,
                   size_t cols, uint8_t *tile);

enum { QW_FP8_BLOCK = 128 }; /* The rows and the columns that share a scale. */

/* `rows` is [16][cols]. A row has a float in `scales` per `scale_cols` columns. False if a code is
 * NaN. */
QW_MUST_USE bool qw_repack_fp8(qw_layout layout, const uint8_t *rows, qw_byte_rows scales,
                               size_t scale_cols, size_t cols, uint8_t *tile);

/* Completes a tile of QW_SCALED_E4M3_16, whose repacking leaves this out. */
void qw_tile_put_matrix_scale(qw_layout layout, size_t cols, float scale, uint8_t *tile);

/* Whether all scales and offsets of a tile give finite weights. */
bool qw_tile_is_finite(qw_layout layout, size_t cols, const uint8_t *tile);

/* Transposes 4 words of 4 rows into out[0 to 3][row to row + 3], in vector registers. */
static inline void qw_transpose_words(const uint8_t *from, size_t stride, qw_quad *restrict out,
                                      size_t row) {
    typedef uint32_t words __attribute__((vector_size(16)));
    words in[4];
    for (size_t r = 0; r < 4; r++) memcpy(&in[r], from + r * stride, sizeof *in);
    for (size_t round = 0; round < 2; round++) {
        words zipped[4];
        for (size_t i = 0; i < 2; i++) {
            words a = in[i];
            words b = in[i + 2];
            zipped[2 * i] = (words){a[0], b[0], a[1], b[1]};
            zipped[2 * i + 1] = (words){a[2], b[2], a[3], b[3]};
        }
        memcpy(in, zipped, sizeof in);
    }
    for (size_t i = 0; i < 4; i++) memcpy(&out[i][row], &in[i], sizeof *in);
}

/* Transposes `count` 32-bit words of each row, from byte `at` on, into out[word][row]. Loops over
 * the rows of a word then compile to vector code. */
static inline void qw_byte_rows_gather(qw_byte_rows rows, size_t at, size_t count,
                                       qw_quad *restrict out) {
    size_t whole = count / 4 * 4;
    for (size_t r = 0; r < QW_TILE_ROWS; r += 4)
        for (size_t i = 0; i < whole; i += 4)
            qw_transpose_words(rows.data + r * rows.stride + at + i * 4, rows.stride, out + i, r);
    for (size_t i = whole; i < count; i++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            memcpy(&out[i][r], rows.data + r * rows.stride + at + i * 4, 4);
}

/* Copies `size` bytes of each row to a field of a header. */
static inline void qw_byte_rows_field(qw_byte_rows rows, size_t at, size_t size,
                                      uint8_t *restrict field) {
    for (size_t r = 0; r < QW_TILE_ROWS; r++)
        memcpy(field + r * size, rows.data + r * rows.stride + at, size);
}
