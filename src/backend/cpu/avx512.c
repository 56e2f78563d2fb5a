/* Kernels for AVX-512 with VNNI. One vpdpbusd takes a whole quad: 16 rows by 4 columns. */
#include "backend/cpu/vec_avx512.h"

#include "backend/cpu/expand.h"
#include "backend/cpu/float_kernels.h"
#include "backend/cpu/quads.h"

/* With the group's 8 quads, their sums and totals fill the 32 registers. */
enum { BLOCK_TOKENS = 8 };

/* A block of 6 or 8 may lack its last token, and then computes the one before it twice. That is
 * faster than a second walk over the tile, during which no weights would be read from memory. */
VEC_INLINE void integer_block(const qw_product *p, size_t first, qw_coding coding, size_t spans,
                              size_t tokens) {
    size_t stride = p->input_stride;
    size_t chain = QW_GROUP_QUADS / spans;
    const qw_input_group *x = (const qw_input_group *)p->input + first * stride;
    const qw_input_group *end = x + p->cols / QW_GROUP_COLS;
    float *out = p->out + first * p->out_stride;
    size_t rows[BLOCK_TOKENS];
    UNROLLED
    for (size_t t = 0; t < tokens; t++) rows[t] = t;
    if (tokens > 4 && first + tokens > p->tokens) rows[tokens - 1]--;
    vec totals[BLOCK_TOKENS];
    UNROLLED
    for (size_t t = 0; t < tokens; t++)
        totals[t] = p->accumulate ? vec_load(out + rows[t] * p->out_stride) : vec_splat(0);
    for (group_cursor c = first_group(p); x < end; x++, next_group(&c, coding)) {
        if (first == 0) prefetch_group(&c, coding);
        UNROLLED
        for (size_t span = 0; span < spans; span++) {
            __m512i sums[BLOCK_TOKENS];
            UNROLLED
            for (size_t i = 0; i < chain; i++) {
                __m512i weights = load_quad(coding, c.codes, span * chain + i, 0, false);
                UNROLLED
                for (size_t t = 0; t < tokens; t++)
                    sums[t] = _mm512_dpbusd_epi32(
                        i ? sums[t] : _mm512_setzero_si512(), weights,
                        splat_word(x[rows[t] * stride].codes + (span * chain + i) * 4));
            }
            span_scales scales = load_scales(&c, coding, spans, span, 0);
            UNROLLED
            for (size_t t = 0; t < tokens; t++)
                totals[t] = add_span(totals[t], _mm512_cvtepi32_ps(sums[t]), scales,
                                     x + rows[t] * stride, spans, span, true);
        }
    }
    UNROLLED
    for (size_t t = 0; t < tokens; t++) vec_store(out + rows[t] * p->out_stride, totals[t]);
}

VEC_INLINE void product_in(const qw_product *p, qw_coding coding, size_t spans) {
    size_t t = 0;
    for (; t + BLOCK_TOKENS - 1 <= p->tokens; t += BLOCK_TOKENS)
        integer_block(p, t, coding, spans, BLOCK_TOKENS);
    size_t rest = p->tokens - qw_min(t, p->tokens);
    if (rest >= 5) integer_block(p, t, coding, spans, 6);
    if (rest == 4) integer_block(p, t, coding, spans, 4);
    if (rest == 3) integer_block(p, t, coding, spans, 3);
    if (rest == 2) integer_block(p, t, coding, spans, 2);
    if (rest == 1) integer_block(p, t, coding, spans, 1);
}

DEFINE_INTEGER_PRODUCT(product_in)

const qw_kernels qw_kernels_avx512 = {"avx512", integer_product, FLOAT_KERNELS};
