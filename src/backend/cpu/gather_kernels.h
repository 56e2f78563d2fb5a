/* gather_kernels.h: attention's two products over rows that lie anywhere. float_kernels.h includes
 * it. Each sum has one order, however many heads are taken at once. */
#pragma once
#include "backend/cpu/kernels.h"
#include "backend/kv_cell.h"

enum {
    /* With four rows or four vectors each, the sums of this many heads fit the registers. */
    GATHER_HEADS = VEC_PRODUCT_TOKENS >= 12 ? 4 : 1,
    GATHER_AHEAD = 8, /* Rows. */
    GATHER_RUN = 32,  /* Rows whose values stay in the first-level cache for all heads. */
};

VEC_INLINE size_t cell_halves(bool quantized) {
    return quantized ? QW_MAX_HEAD_DIM / 2 + QW_KV_SCALES : QW_MAX_HEAD_DIM;
}

/* A row's key or value, with its scales as floats if it has any. */
typedef struct {
    const qw_half *data;
    float scales[VEC_LANES];
} gathered_cell;

/* `quantized` and `heads` are constants wherever these are inlined. */
VEC_INLINE void open_cell(gathered_cell *cell, const qw_half *row, bool is_value, bool quantized) {
    cell->data = row + is_value * cell_halves(quantized);
    if (quantized) vec_store(cell->scales, vec_load_f16(cell->data + QW_MAX_HEAD_DIM / 2));
}

VEC_INLINE vec load_cell(const gathered_cell *cell, size_t dim, bool quantized) {
    if (!quantized) return vec_load_f16(cell->data + dim);
    return vec_mul(vec_load_int8((const uint8_t *)cell->data + dim),
                   vec_splat(cell->scales[dim / QW_KV_SCALE_CODES]));
}

VEC_INLINE void score_four_rows(const qw_gathered *g, const gathered_cell keys[4], size_t row,
                                size_t head, size_t heads, bool quantized) {
    vec sums[GATHER_HEADS][4];
    UNROLLED
    for (size_t i = 0; i < 4 * heads; i++) sums[i / 4][i % 4] = vec_splat(0);
    for (size_t d = 0; d < QW_MAX_HEAD_DIM; d += VEC_LANES) {
        UNROLLED
        for (size_t r = 0; r < 4; r++) {
            vec key = load_cell(keys + r, d, quantized);
            UNROLLED
            for (size_t h = 0; h < heads; h++)
                sums[h][r] =
                    vec_fma(key, vec_load(g->queries + (head + h) * g->stride + d), sums[h][r]);
        }
    }
    UNROLLED
    for (size_t i = 0; i < 4 * heads; i++)
        g->scores[(head + i / 4) * g->score_stride + row + i % 4] = vec_sum(sums[i / 4][i % 4]);
}

VEC_INLINE void score_cells(const qw_gathered *g, bool quantized) {
    for (size_t row = 0; row < g->count; row += 4) {
        /* The values follow their keys, and wait in the second-level cache for mix_rows. */
        for (size_t next = row + GATHER_AHEAD; next < qw_min(row + GATHER_AHEAD + 4, g->count);
             next++)
            for (size_t at = 0; at < 2 * cell_halves(quantized);
                 at += CACHE_LINE_BYTES / sizeof(qw_half))
                __builtin_prefetch(g->rows[next] + at, 0, 2);
        gathered_cell keys[4];
        for (size_t r = 0; r < 4; r++) open_cell(keys + r, g->rows[row + r], false, quantized);
        size_t head = 0;
        for (; head + GATHER_HEADS <= g->heads; head += GATHER_HEADS)
            score_four_rows(g, keys, row, head, GATHER_HEADS, quantized);
        for (; head < g->heads; head++) score_four_rows(g, keys, row, head, 1, quantized);
    }
}

static void score_rows(const qw_gathered *g) {
    if (g->quantized)
        score_cells(g, true);
    else
        score_cells(g, false);
}

VEC_INLINE void mix_run(const qw_gathered *g, const gathered_cell *values, size_t first, size_t dim,
                        size_t head, size_t heads, bool quantized) {
    float *out = g->out + head * g->stride + dim;
    vec sums[GATHER_HEADS][4];
    UNROLLED
    for (size_t i = 0; i < 4 * heads; i++)
        sums[i / 4][i % 4] =
            first ? vec_load(out + i / 4 * g->stride + i % 4 * VEC_LANES) : vec_splat(0);
    for (size_t row = first; row < qw_min(first + GATHER_RUN, g->count); row++) {
        UNROLLED
        for (size_t v = 0; v < 4; v++) {
            vec value = load_cell(values + (row - first), dim + v * VEC_LANES, quantized);
            UNROLLED
            for (size_t h = 0; h < heads; h++)
                sums[h][v] = vec_fma(
                    value, vec_splat(g->scores[(head + h) * g->score_stride + row]), sums[h][v]);
        }
    }
    UNROLLED
    for (size_t i = 0; i < 4 * heads; i++)
        vec_store(out + i / 4 * g->stride + i % 4 * VEC_LANES, sums[i / 4][i % 4]);
}

VEC_INLINE void mix_cells(const qw_gathered *g, bool quantized) {
    for (size_t first = 0; first < g->count; first += GATHER_RUN) {
        gathered_cell values[GATHER_RUN];
        for (size_t row = first; row < qw_min(first + GATHER_RUN, g->count); row++)
            open_cell(values + (row - first), g->rows[row], true, quantized);
        for (size_t dim = 0; dim < QW_MAX_HEAD_DIM; dim += (size_t)4 * VEC_LANES) {
            size_t head = 0;
            for (; head + GATHER_HEADS <= g->heads; head += GATHER_HEADS)
                mix_run(g, values, first, dim, head, GATHER_HEADS, quantized);
            for (; head < g->heads; head++) mix_run(g, values, first, dim, head, 1, quantized);
        }
    }
}

static void mix_rows(const qw_gathered *g) {
    if (g->quantized)
        mix_cells(g, true);
    else
        mix_cells(g, false);
}
