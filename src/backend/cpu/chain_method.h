/* chain_method.h: how the kernels of chain_kernels.h round a product with integer weights. The CUDA
 * back end does the same for experts that the CPU may compute too. */
#pragma once
#include "model/layout.h"

/* For each span in order, with exact integer dot products:
 *   total = fma(dot(codes - bias, inputs), scale * input scale, total)
 *   total = fma(offset + scale * bias, sum of the inputs, total) */
typedef struct {
    int bias;
    size_t spans; /* Per group. */
    bool offsets; /* False where the bias leaves none. */
} qw_chain_method;

/* `spans` is 2 if the scaling splits groups. */
QW_INLINE qw_chain_method qw_chain_method_of(qw_coding coding, size_t spans) {
    qw_chain_method method = {coding >= QW_INT5 ? qw_coding_centre(coding) : 0, spans, true};
    if (coding != QW_BYTE6 && coding != QW_INT6) return method;
    method.spans = 2;
    method.offsets = coding == QW_INT6 && spans == 1;
    return method;
}
