/* gather_kernels.h: attention's two products over rows that lie anywhere. float_kernels.h includes
 * it. Each sum has one order, however many heads are taken at once. */
#pragma once
#include "backend/cpu/kernels.h"

enum {
    /* With four rows or four vectors each, the sums of this many heads fit the registers. */
    GATHER_HEADS = VEC_PRODUCT_TOKENS >= 12 ? 4 : 1,
    GATHER_RUN = 32, /* Rows whose values stay in the first-level cache for all heads. */
};

/* `heads` is a constant wherever these are inlined. */
VEC_INLINE void score_four_rows(const qw_gathered *g, size_t row, size_t head, size_t heads) {
    vec sums[GATHER_HEADS][4];
    UNROLLED
    for (size_t i = 0; i < 4 * heads; i++) sums[i / 4][i % 4] = vec_splat(0);
    for (size_t d = 0; d < QW_MAX_HEAD_DIM; d += VEC_LANES) {
        UNROLLED
        for (size_t r = 0; r < 4; r++) {
            vec key = vec_load_f16(g->rows[row + r] + d);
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

static void score_rows(const qw_gathered *g) {
    for (size_t row = 0; row < g->count; row += 4) {
        for (size_t next = row + 4; next < qw_min(row + 8, g->count); next++)
            for (size_t at = 0; at < QW_MAX_HEAD_DIM; at += 32)
                __builtin_prefetch(g->rows[next] + at);
        size_t head = 0;
        for (; head + GATHER_HEADS <= g->heads; head += GATHER_HEADS)
            score_four_rows(g, row, head, GATHER_HEADS);
        for (; head < g->heads; head++) score_four_rows(g, row, head, 1);
    }
}

VEC_INLINE void mix_run(const qw_gathered *g, size_t first, size_t dim, size_t head, size_t heads) {
    float *out = g->out + head * g->stride + dim;
    vec sums[GATHER_HEADS][4];
    UNROLLED
    for (size_t i = 0; i < 4 * heads; i++)
        sums[i / 4][i % 4] =
            first ? vec_load(out + i / 4 * g->stride + i % 4 * VEC_LANES) : vec_splat(0);
    for (size_t row = first; row < qw_min(first + GATHER_RUN, g->count); row++) {
        UNROLLED
        for (size_t v = 0; v < 4; v++) {
            vec value = vec_load_f16(g->rows[row] + QW_MAX_HEAD_DIM + dim + v * VEC_LANES);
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

static void mix_rows(const qw_gathered *g) {
    for (size_t first = 0; first < g->count; first += GATHER_RUN)
        for (size_t dim = 0; dim < QW_MAX_HEAD_DIM; dim += (size_t)4 * VEC_LANES) {
            size_t head = 0;
            for (; head + GATHER_HEADS <= g->heads; head += GATHER_HEADS)
                mix_run(g, first, dim, head, GATHER_HEADS);
            for (; head < g->heads; head++) mix_run(g, first, dim, head, 1);
        }
}
