/* tower_matrix.h: the matrices of the CPU's vision tower, and their products: its weights, and an
 * image's keys and values. Each output is summed in one fixed order.
 *
 * A matrix is cut into slabs of 256 columns, so that a slab of a tile stays in the first-level
 * cache while the inputs pass by. A tile is binary16 as in layout.h, or else bfloat16 with the
 * columns in pairs, [pair][16 rows][2]. */
#pragma once
#include "backend/cpu/cpu.h"

enum {
    QW_SLAB_COLS = 256,
    QW_TOWER_INPUTS = 12, /* A product takes a multiple of this many inputs. */
};

/* Products of bfloat16 numbers, which are summed as floats. */
typedef struct {
    void (*narrow)(float *row, size_t count); /* In place. */
    /* Like float_product, for `tiles` tiles that follow each other. The stride counts floats. */
    void (*product)(const qw_product *product, size_t tiles);
} qw_bf16_kernels;

extern const qw_bf16_kernels qw_bf16_kernels_avx512;

typedef struct {
    const qw_kernels *kernels;
    const qw_bf16_kernels *bf16; /* NULL: inputs stay floats, and matrices are binary16. */
} qw_tower_math;

/* `may_round` allows bfloat16 inputs, where they are faster. */
qw_tower_math qw_tower_math_of(const qw_kernels *kernels, bool may_round);

typedef struct {
    size_t tiles, cols; /* The latter is even. */
    uint16_t *data;     /* [slab][tile], zeroed at first. */
} qw_tower_matrix;

static inline qw_tower_matrix qw_tower_matrix_of(size_t rows, size_t cols) {
    return (qw_tower_matrix){qw_div_up(rows, QW_TILE_ROWS), qw_round_up(cols, 2), NULL};
}

static inline size_t qw_tower_matrix_values(const qw_tower_matrix *m) {
    return m->tiles * QW_TILE_ROWS * m->cols;
}

/* Some rows and columns of a matrix. The rows start at a tile. */
typedef struct {
    size_t first_row, rows, first_col, cols;
} qw_matrix_part;

/* Fills a part from values[row * row_stride + col * col_stride], counted from the part's corner. */
void qw_tower_pack(qw_tower_math math, const qw_tower_matrix *m, qw_matrix_part part,
                   const float *values, size_t row_stride, size_t col_stride);

/* Turns floats into the inputs of a product, in place. */
void qw_tower_make_inputs(qw_tower_math math, qw_rows rows, size_t count, size_t cols);

/* out (+)= part * inputs. The part's columns start at a slab, and its rows are rounded up to
 * tiles. */
void qw_tower_multiply(qw_tower_math math, const qw_tower_matrix *m, qw_matrix_part part,
                       qw_rows inputs, size_t count, qw_rows out, bool accumulate);
