/* kv_cell.h: one head's key or value for one token, as the planes of KV hold it.
 *
 * At 16 bits a cell is binary16 [head_dim]. At 8 it is int8 [head_dim], then binary16 [8]: a scale
 * for each 32 codes, and zeros after the last. A value is its code times its scale. */
#pragma once
#include "base/half.h"
#include "model/shape.h"

enum { QW_KV_SCALE_CODES = 32 };

void qw_kv_cell_pack(const qw_shape *shape, const float *values, qw_half *cell);
void qw_kv_cell_unpack(const qw_shape *shape, const qw_half *cell, float *values);
