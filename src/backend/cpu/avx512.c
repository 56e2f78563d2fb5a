/* Kernels for AVX-512 with VNNI. One vpdpbusd takes a whole quad: 16 rows by 4 columns. */
#include "backend/cpu/vec_avx512.h"

#include "backend/cpu/float_kernels.h"

/* With the group's 8 quads, their sums and totals fill the 32 registers. */
enum { BLOCK_TOKENS = 8 };

VEC_INLINE __m512i load_block(const uint8_t *group, size_t block) {
    return _mm512_loadu_si512(group + QW_GROUP_SCALE_BYTES + block * QW_QUAD_BYTES);
}

VEC_INLINE __m512i load_quad(qw_format_id format, const uint8_t *group, size_t quad) {
    if (format == QW_Q8) return load_block(group, quad);
    __m512i low = load_block(group, quad / 2);
    low = _mm512_and_si512(quad % 2 ? _mm512_srli_epi32(low, 4) : low, _mm512_set1_epi8(15));
    if (format == QW_Q4) return low;
    /* Rotating left by 4, 2, 0 or 30 brings the quad's two bits to bits 4 and 5 of each byte. */
    __m512i top = _mm512_rolv_epi32(load_block(group, 4 + quad / 4),
                                    _mm512_set1_epi32((int)((36 - quad % 4 * 2) % 32)));
    return _mm512_or_si512(low, _mm512_and_si512(top, _mm512_set1_epi8(0x30)));
}

VEC_INLINE __m512i splat_quad(const qw_input_group *x, size_t quad) {
    int32_t codes = 0;
    memcpy(&codes, x->codes + quad * 4, sizeof codes);
    return _mm512_set1_epi32(codes);
}

/* `format` and `tokens` are constants wherever this is inlined. */
VEC_INLINE void integer_block(const qw_product *p, size_t first, qw_format_id format,
                              size_t tokens) {
    size_t stride = p->input_stride;
    const qw_input_group *x = (const qw_input_group *)p->input + first * stride;
    const qw_input_group *end = x + p->cols / QW_GROUP_COLS;
    float *out = p->out + first * p->out_stride;
    vec totals[BLOCK_TOKENS];
    UNROLLED
    for (size_t t = 0; t < tokens; t++)
        totals[t] = p->accumulate ? vec_load(out + t * p->out_stride) : vec_splat(0);
    for (const uint8_t *group = p->tile; x < end; x++, group += qw_format_group_bytes(format)) {
        if (first == 0) prefetch_ahead(group, qw_format_group_bytes(format));
        __m512i sums[BLOCK_TOKENS];
        UNROLLED
        for (size_t q = 0; q < QW_GROUP_QUADS; q++) {
            __m512i weights = load_quad(format, group, q);
            UNROLLED
            for (size_t t = 0; t < tokens; t++)
                sums[t] = _mm512_dpbusd_epi32(q ? sums[t] : _mm512_setzero_si512(), weights,
                                              splat_quad(x + t * stride, q));
        }
        vec scales = vec_load_f16((const uint16_t *)group);
        vec zero_point = vec_splat((float)-qw_format_zero_point(format));
        UNROLLED
        for (size_t t = 0; t < tokens; t++) {
            /* Exact: both terms are integers below 2^24. */
            vec dots =
                vec_fma(vec_splat(x[t * stride].sum), zero_point, _mm512_cvtepi32_ps(sums[t]));
            totals[t] = vec_fma(dots, vec_mul(scales, vec_splat(x[t * stride].scale)), totals[t]);
        }
    }
    UNROLLED
    for (size_t t = 0; t < tokens; t++) vec_store(out + t * p->out_stride, totals[t]);
}

VEC_INLINE void product_in(const qw_product *p, qw_format_id format) {
    size_t t = 0;
    for (; t + BLOCK_TOKENS <= p->tokens; t += BLOCK_TOKENS)
        integer_block(p, t, format, BLOCK_TOKENS);
    for (; t + 3 <= p->tokens; t += 3) integer_block(p, t, format, 3);
    for (; t < p->tokens; t++) integer_block(p, t, format, 1);
}

static void integer_product(const qw_product *p) {
    if (p->format == QW_Q4)
        product_in(p, QW_Q4);
    else if (p->format == QW_Q6)
        product_in(p, QW_Q6);
    else
        product_in(p, QW_Q8);
}

const qw_kernels qw_kernels_avx512 = {"avx512", integer_product, FLOAT_KERNELS};
