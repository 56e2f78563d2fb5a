/* kv_kernels.h: turns tiles of 8-bit KV, as kv.h lays them out, into f32 tiles. float_kernels.h
 * includes it. */
#pragma once
#include "backend/cpu/kernels.h"
#include "backend/kv_cell.h"

static void expand_keys(float *out, const qw_half *tile, size_t dim) {
    const uint8_t *codes = (const uint8_t *)tile;
    const qw_half *scales = tile + dim * QW_TILE_ROWS / 2;
    for (size_t first = 0; first < dim; first += QW_KV_SCALE_CODES, scales += QW_TILE_ROWS) {
        vec scale = vec_load_f16(scales);
        prefetch_ahead(codes + first * QW_TILE_ROWS, (size_t)QW_KV_SCALE_CODES * QW_TILE_ROWS);
        _Pragma("GCC unroll 8") for (size_t d = first; d < first + QW_KV_SCALE_CODES; d++)
            vec_store(out + d * QW_TILE_ROWS,
                      vec_mul(vec_load_int8(codes + d * QW_TILE_ROWS), scale));
    }
}

static void widen_halves(float *out, const qw_half *x, size_t n) {
    for (size_t i = 0; i < n; i += VEC_LANES) vec_store(out + i, vec_load_f16(x + i));
}

static void expand_values(float *out, const qw_half *tile, const float *scales, size_t rows) {
    const uint8_t *codes = (const uint8_t *)tile;
    for (size_t first = 0; first < rows; first += 4) {
        prefetch_ahead(codes + first * QW_TILE_ROWS, 1);
        UNROLLED
        for (size_t t = first; t < first + 4; t++)
            vec_store(out + t * QW_TILE_ROWS, vec_mul(vec_load_int8(codes + t * QW_TILE_ROWS),
                                                      vec_splat(scales[t * QW_KV_SCALES])));
    }
}
