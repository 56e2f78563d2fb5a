/* untile.h: converts a tile of layout.h to plain rows in MLX's layout, the inverse of
 * formats/repack.h. No value changes. */
#pragma once
#include "model/matrix.h"

/* Why MLX's layouts cannot hold these values at their size, or NULL if they can. */
const char *qw_untile_obstacle(qw_layout layout);

/* The narrowest of F32, F16 and BF16 that holds the floats, or the scales and the offsets. */
qw_coding qw_untile_float_type(qw_layout layout);

/* Of an integer layout: the columns that share a scale and an offset. */
size_t qw_untile_group_cols(qw_layout layout);

/* Each points to the tile's first row. Floats have only `values`. */
typedef struct {
    qw_coding type;         /* Of every float here: qw_untile_float_type, or F32. */
    void *values;           /* [row][cols] floats, or a stream of bits per row. */
    void *scales, *offsets; /* [row][group] */
} qw_plain_rows;

/* `tile` has up to 16 rows. */
void qw_untile(const qw_matrix *tile, qw_plain_rows out);
