/* convert.h: which of MLX's formats holds each layout of layout.h, and the conversion to it. */
#pragma once
#include "backend/mlx/matrix.h"

namespace qw::mlx {

/* Whether MLX has a format for the codes of this layout. */
bool has_format(qw_layout layout);

/* The type of the activations that suits a layout on a GPU. */
qw_coding preferred_type(qw_layout layout);

/* `type` is that of the activations. A layout that MLX has no format for is rounded to 8 bits with
 * a scale for each 32 columns. With bf16 activations, affine scales and offsets are rounded to
 * bf16.
 */
Format format_for(qw_layout layout, qw_coding type);

size_t bytes_in(Format format, size_t weights);

/* Not initialised. `shape` is that of the weights. */
Matrix allocate_matrix(Format format, const mx::Shape &shape);

/* Writes a tile's rows from row `first` on, counting through all experts. Any thread may call it.
 */
void convert_tile(const qw_matrix &tile, Matrix &to, size_t first);
/* After the last tile. */
void finish_matrix(Matrix &matrix);

} // namespace qw::mlx
