/* Kernels for any processor. */
#include "backend/cpu/vec_portable.h"

#include "backend/cpu/float_kernels.h"

static void integer_product(const qw_product *p) {
    for (size_t t = 0; t < p->tokens && !p->accumulate; t++)
        vec_store(p->out + t * p->out_stride, vec_splat(0));
    const uint8_t *group = p->tile;
    for (size_t g = 0; g < p->cols / QW_GROUP_COLS; g++) {
        int16_t levels[QW_TILE_ROWS][QW_GROUP_COLS];
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            for (size_t c = 0; c < QW_GROUP_COLS; c++)
                levels[r][c] = (int16_t)(qw_group_code(p->format, group, r, c) -
                                         qw_format_zero_point(p->format));
        vec scales = vec_load_f16((const uint16_t *)group);
        for (size_t t = 0; t < p->tokens; t++) {
            const qw_input_group *x = (const qw_input_group *)p->input + t * p->input_stride + g;
            vec dots;
            for (size_t r = 0; r < QW_TILE_ROWS; r++) {
                int32_t dot = 0;
                for (size_t c = 0; c < QW_GROUP_COLS; c++) dot += levels[r][c] * x->codes[c];
                dots.lane[r] = (float)dot;
            }
            float *out = p->out + t * p->out_stride;
            vec_store(out, vec_fma(dots, vec_mul(scales, vec_splat(x->scale)), vec_load(out)));
        }
        group += qw_format_group_bytes(p->format);
    }
}

const qw_kernels qw_kernels_portable = {"portable", integer_product, FLOAT_KERNELS};
