/* untile.h: converts the codes of a tile of layout.h to rows as MLX has them, the inverse of
 * formats/repack.h. */
#pragma once
#include "model/matrix.h"

/* Writes a stream of bits for each of the tile's rows, of which it has up to 16. The coding is an
 * integer one without a table, FP4 or FP8. */
void qw_untile_codes(const qw_matrix *tile, uint8_t *rows);
