/* packed_ints.h: the matrices of GPTQ, AWQ and compressed-tensors files. All three hold
 * weight = scale * (code - zero point), with a scale and a zero point per row and group of columns.
 * They pack codes and zero points into 32-bit words, from the low bits up:
 *
 *                        codes                  zero points              scales
 *     GPTQ               [col / n][row]         [group][row / n]         [group][row]
 *     AWQ                [col][row / n]         [group][row / n]         [group][row]
 *     compressed-tensors [row][col / n]         [row / n][group]         [row][group]
 *
 * where n is 32 / bits. AWQ's words hold their rows in the order 0 2 4 6 1 3 5 7. */
#pragma once
#include "formats/catalog.h"
#include "formats/repack.h"

typedef enum {
    QW_PACKING_NONE,
    QW_PACKING_GPTQ,
    QW_PACKING_AWQ,
    QW_PACKING_COMPRESSED_TENSORS,
} qw_packing;

typedef struct {
    qw_packing packing;
    unsigned zero_bias; /* Added to stored zero points: 1 in the first version of GPTQ's format. */
    bool symmetric;     /* Every zero point is the middle code. compressed-tensors omits them. */
    size_t bits;        /* 4 or 8. */
    size_t group_cols;  /* A multiple of 32. */
} qw_int_scheme;

bool qw_int_scheme_equal(qw_int_scheme a, qw_int_scheme b);

/* The smallest layout that holds the scheme's weights exactly. */
qw_layout qw_int_scheme_layout(qw_int_scheme scheme, qw_coding scale_type);

typedef struct {
    qw_int_scheme scheme;
    qw_matrix_place place;
    size_t rows, cols;
} qw_int_matrix;

/* Part of one of the three arrays, in memory. An item is a word or a scale. */
typedef struct {
    qw_pages memory;
    size_t rows_per_item;
    size_t row_stride, col_stride; /* The bytes to the next item in each direction. */
} qw_int_array;

typedef struct {
    qw_int_matrix matrix;
    size_t first_row;
    qw_int_array codes, zeros, scales;
} qw_int_rows;

/* first_row is a multiple of 16. */
QW_MUST_USE qw_status qw_int_rows_read(const qw_catalog *catalog, const qw_int_matrix *matrix,
                                       size_t first_row, size_t count, qw_int_rows *out,
                                       qw_error *err);
void qw_int_rows_free(qw_int_rows *rows);

/* Writes the tile of up to 16 rows from the matrix's row `first` on. `scratch` has 64 bytes per
 * column. False if a symmetric scheme has another zero point. Thread-safe. */
QW_MUST_USE bool qw_int_rows_repack(const qw_int_rows *rows, size_t first, size_t count,
                                    qw_layout layout, uint8_t *scratch, uint8_t *tile);
