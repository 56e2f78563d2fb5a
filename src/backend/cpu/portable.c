/* Kernels for any processor. */
#include "backend/cpu/vec_portable.h"

#include "backend/cpu/float_kernels.h"
#include "backend/cpu/integer_kernels.h"

static span_scales level_scales(const group_cursor *c, size_t span) {
    span_scales out;
    for (size_t r = 0; r < QW_TILE_ROWS; r++) {
        qw_span_scale s = qw_block_span(c->layout, c->header, r, c->col + span * QW_GROUP_COLS / 2);
        out.scale.lane[r] = s.scale;
        out.offset.lane[r] = s.scale * (float)-s.centre;
    }
    return out;
}

static void add_group(const qw_product *p, const group_cursor *c, size_t group) {
    qw_coding coding = p->layout.coding;
    size_t spans = qw_scaling_splits_groups(p->layout.scaling) ? 2 : 1;
    size_t cols = QW_GROUP_COLS / spans;
    uint8_t codes[QW_TILE_ROWS][QW_GROUP_COLS];
    for (size_t r = 0; r < QW_TILE_ROWS; r++) qw_group_get_codes(coding, c->codes, r, codes[r]);
    for (size_t span = 0; span < spans; span++) {
        span_scales scales = qw_coding_has_levels(coding) ? level_scales(c, span)
                                                          : load_scales(c, coding, spans, span, 0);
        for (size_t t = 0; t < p->tokens; t++) {
            const qw_input_group *x =
                (const qw_input_group *)p->input + t * p->input_stride + group;
            vec dots;
            for (size_t r = 0; r < QW_TILE_ROWS; r++) {
                int32_t dot = 0;
                for (size_t i = span * cols; i < (span + 1) * cols; i++)
                    dot += codes[r][i] * x->codes[i];
                dots.lane[r] = (float)dot;
            }
            float *out = p->out + t * p->out_stride;
            vec_store(out, add_span(vec_load(out), dots, scales, x, spans, span, true));
        }
    }
}

static void integer_product(const qw_product *p) {
    for (size_t t = 0; t < p->tokens && !p->accumulate; t++)
        vec_store(p->out + t * p->out_stride, vec_splat(0));
    group_cursor c = first_group(p);
    for (size_t g = 0; g < p->cols / QW_GROUP_COLS; g++, next_group(&c, p->layout.coding))
        add_group(p, &c, g);
}

const qw_kernels qw_kernels_portable = {"portable", integer_product, FLOAT_KERNELS};
