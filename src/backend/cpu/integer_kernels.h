/* integer_kernels.h: what every instruction set's integer product shares: the walk over a tile's
 * groups, and their scales as 16-float vectors. Include it after a vec_*.h.
 *
 * Here a span is the columns of a group that share one scale, not a span of backend.h.
 * A kernel is specialised for the coding and for the spans in a group, 1 or 2. The scaling stays a
 * branch, which is taken once for 512 weights and always predicted. */
#pragma once
#include "backend/cpu/kernels.h"

typedef struct {
    qw_layout layout;
    const uint8_t *header, *codes;
    size_t col; /* In the block. */
    size_t header_bytes;
} group_cursor;

VEC_INLINE group_cursor first_group(const qw_product *p) {
    size_t header_bytes = qw_header_bytes(p->layout.scaling);
    return (group_cursor){p->layout, p->tile, (const uint8_t *)p->tile + header_bytes, 0,
                          header_bytes};
}

VEC_INLINE void next_group(group_cursor *c, qw_coding coding) {
    c->codes += qw_group_bytes(coding);
    c->col += QW_GROUP_COLS;
    if (c->col < c->layout.block_cols) return;
    c->col = 0;
    c->header = c->codes;
    c->codes += c->header_bytes;
}

/* Also prefetches the group's share of the block's header. */
VEC_INLINE void prefetch_group(const group_cursor *c, qw_coding coding) {
    const uint8_t *share = c->codes - (c->layout.block_cols - c->col) * 2;
    prefetch_ahead(c->layout.block_cols == QW_NESTED_COLS ? share : c->codes,
                   qw_group_bytes(coding) + CACHE_LINE_BYTES);
}

/* weight = scale * code + offset */
typedef struct {
    vec scale, offset;
} span_scales;

/* For the group's span 0 or 1, and for codes from which the kernel has subtracted `bias`. */
VEC_INLINE span_scales load_scales(const group_cursor *c, qw_coding coding, size_t spans,
                                   size_t span, int bias) {
    const uint16_t *narrow = (const uint16_t *)c->header;
    const float *wide = (const float *)c->header;
    qw_scaling scaling = c->layout.scaling;
    if (spans == 2) scaling = coding == QW_INT2 ? QW_NESTED_AFFINE_16 : QW_NESTED_CENTRED_16;
    size_t col = c->col + span * QW_GROUP_COLS / 2;
    span_scales s;
    if (coding == QW_BYTE6 || (coding == QW_INT8 && (spans == 2 || scaling == QW_CENTRED_F32))) {
        s.scale = vec_load(wide + (spans == 2 ? span : 0) * QW_TILE_ROWS);
        s.offset = vec_mul(s.scale, vec_splat((float)(bias - qw_coding_centre(coding))));
        return s;
    }
    if (scaling == QW_AFFINE_BF16) {
        s = (span_scales){vec_load_bf16(narrow), vec_load_bf16(narrow + QW_TILE_ROWS)};
    } else if (scaling == QW_NESTED_AFFINE_32) {
        const uint8_t *factors = c->header + qw_factors_offset(QW_NESTED_AFFINE_32, col);
        s.scale = vec_mul(vec_load_f16(narrow), vec_load_int8(factors));
        s.offset =
            vec_mul(vec_load_f16(narrow + QW_TILE_ROWS), vec_load_int8(factors + QW_TILE_ROWS));
    } else if (spans == 2 && scaling == QW_NESTED_AFFINE_16) {
        const uint8_t *factors = c->header + qw_factors_offset(QW_NESTED_AFFINE_16, col);
        s.scale = vec_mul(vec_load_f16(narrow), vec_load_nibbles(factors, 0));
        s.offset = vec_mul(vec_load_f16(narrow + QW_TILE_ROWS), vec_load_nibbles(factors, 4));
    } else if (scaling == QW_AFFINE_F16) {
        s = (span_scales){vec_load_f16(narrow), vec_load_f16(narrow + QW_TILE_ROWS)};
    } else if (scaling == QW_AFFINE_F32) {
        s = (span_scales){vec_load(wide), vec_load(wide + QW_TILE_ROWS)};
    } else {
        s.scale = vec_load_f16(narrow);
        if (scaling != QW_CENTRED) {
            scaling = spans == 2 ? QW_NESTED_CENTRED_16 : QW_NESTED_CENTRED_32;
            s.scale = vec_mul(s.scale, vec_load_int8(c->header + qw_factors_offset(scaling, col)));
        }
        s.offset = vec_mul(s.scale, vec_splat((float)(bias - qw_coding_centre(coding))));
        return s;
    }
    if (bias) s.offset = vec_fma(s.scale, vec_splat((float)bias), s.offset);
    return s;
}

/* Adds a span's dot products of codes to a token's total. Every path of a kernel must end here, so
 * that a token's bits do not depend on its neighbours. */
VEC_INLINE vec add_span(vec total, vec dots, span_scales s, const qw_input_group *x, size_t spans,
                        size_t span, bool offsets) {
    total = vec_fma(dots, vec_mul(s.scale, vec_splat(x->scale)), total);
    if (!offsets) return total;
    return vec_fma(s.offset, vec_splat(spans == 2 ? x->half_sums[span] : x->sum), total);
}
