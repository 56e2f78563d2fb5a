#include "backend/kv_cell.h"

/* Compares bits, so that NaN is the largest and ends up in the scale. */
static float largest_magnitude(const float *values) {
    uint32_t largest = 0;
    for (size_t i = 0; i < QW_KV_SCALE_CODES; i++) {
        uint32_t bits = qw_float_bits(values[i]) & 0x7fffffff;
        largest = bits > largest ? bits : largest;
    }
    return qw_float_from_bits(largest);
}

void qw_kv_cell_pack(const qw_shape *shape, const float *values, qw_half *cell) {
    size_t dim = shape->head_dim;
    if (!shape->quantized_kv) {
        for (size_t i = 0; i < dim; i++) cell[i] = qw_half_from_float(values[i]);
        return;
    }
    int8_t *codes = (int8_t *)cell;
    qw_half *scales = memset(cell + dim / 2, 0, QW_KV_SCALES * sizeof *scales);
    for (size_t first = 0; first < dim; first += QW_KV_SCALE_CODES, scales++) {
        *scales = qw_half_from_float(largest_magnitude(values + first) / 127);
        float scale = qw_half_to_float(*scales);
        float inverse = scale > 0 ? 1 / scale : 0;
        for (size_t i = first; i < first + QW_KV_SCALE_CODES; i++) {
            float code = values[i] * inverse;
            code = code < 127 ? code : 127;
            /* The sum's low bits are the nearest integer. */
            codes[i] = (int8_t)qw_float_bits((code > -127 ? code : -127) + 0x1.8p23F);
        }
    }
}

void qw_kv_cell_unpack(const qw_shape *shape, const qw_half *cell, float *values) {
    size_t dim = shape->head_dim;
    for (size_t i = 0; i < dim; i++)
        values[i] = !shape->quantized_kv
                        ? qw_half_to_float(cell[i])
                        : (float)((const int8_t *)cell)[i] *
                              qw_half_to_float(cell[dim / 2 + i / QW_KV_SCALE_CODES]);
}
