/* quantize.h: packs floats into the plain layouts. */
#pragma once
#include "model/matrix.h"

/* Packs rows[16][cols] as one tile of qw_plain_layout(coding), for F32, F16, BF16, INT4, INT6 or
 * INT8. The result is the same on every machine: checkpoints are shared between machines on that
 * assumption. */
void qw_tile_pack(qw_coding coding, const float *rows, size_t cols, uint8_t *tile);
