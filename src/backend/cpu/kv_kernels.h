/* kv_kernels.h: attention's two products over tiles of 8-bit KV, as kv.h lays them out.
 * float_kernels.h includes it. */
#pragma once
#include "backend/cpu/kernels.h"
#include "backend/kv_cell.h"

static void widen_halves(float *out, const qw_half *x, size_t n) {
    for (size_t i = 0; i < n; i += VEC_LANES) vec_store(out + i, vec_load_f16(x + i));
}

/* `of_keys` and `tokens` are constants wherever these are inlined. */
VEC_INLINE void kv_block(const qw_product *p, const float *value_scales, size_t first, bool of_keys,
                         size_t tokens) {
    const float *x = (const float *)p->input + first * p->input_stride;
    const uint8_t *codes = p->tile;
    const qw_half *key_scales = (const qw_half *)(codes + p->cols * QW_TILE_ROWS);
    size_t stride = p->input_stride;
    size_t run = of_keys ? QW_KV_SCALE_CODES : p->cols;
    vec sum[VEC_PRODUCT_TOKENS];
    UNROLLED
    for (size_t t = 0; t < tokens; t++) sum[t] = vec_splat(0);
    for (size_t start = 0; start < p->cols; start += run, key_scales += QW_TILE_ROWS) {
        vec scales = of_keys ? vec_load_f16(key_scales) : vec_splat(0);
        _Pragma("GCC unroll 2") for (size_t col = start; col < start + run; col++) {
            prefetch_ahead(codes + col * QW_TILE_ROWS, 1);
            if (!of_keys) scales = vec_splat(value_scales[col * QW_KV_SCALES]);
            vec weights = vec_mul(vec_load_int8(codes + col * QW_TILE_ROWS), scales);
            UNROLLED
            for (size_t t = 0; t < tokens; t++)
                sum[t] = vec_fma(weights, vec_splat(x[t * stride + col]), sum[t]);
        }
    }
    UNROLLED
    for (size_t t = 0; t < tokens; t++) vec_store(p->out + (first + t) * p->out_stride, sum[t]);
}

VEC_INLINE void kv_blocks(const qw_product *p, const float *value_scales, bool of_keys) {
    enum { MOST = VEC_PRODUCT_TOKENS, FEWER = MOST > 8 ? 8 : 4 };
    size_t t = 0;
    for (; t + MOST <= p->tokens && p->tokens - t != 8; t += MOST)
        kv_block(p, value_scales, t, of_keys, MOST);
    for (; t + FEWER <= p->tokens; t += FEWER) kv_block(p, value_scales, t, of_keys, FEWER);
    for (; t + 4 <= p->tokens; t += 4) kv_block(p, value_scales, t, of_keys, 4);
    for (; t + 2 <= p->tokens; t += 2) kv_block(p, value_scales, t, of_keys, 2);
    if (t < p->tokens) kv_block(p, value_scales, t, of_keys, 1);
}

static void key_product(const qw_product *p) {
    kv_blocks(p, NULL, true);
}

static void value_product(const qw_product *p, const float *scales) {
    kv_blocks(p, scales, false);
}
