/* Kernels for AVX2 with FMA and F16C.
 *
 * vpmaddubsw multiplies unsigned by signed bytes and adds neighbours into 16 bits. With 4-bit codes
 * a whole group's sums fit there (16 * 15 * 127 < 2^15), so it widens once per group. Wider codes
 * are made signed, lend their sign to the input, and widen after every product. */
#include "backend/cpu/vec_avx2.h"

#include "backend/cpu/float_kernels.h"

enum {
    BLOCK_TOKENS = 4,
    PANEL_GROUPS = 32, /* Unpacked, they take 18 KiB of the first-level cache. */
};

/* A group with a byte per code. Halves are rows 0 to 7 and 8 to 15. */
typedef struct {
    __m256i quads[QW_GROUP_QUADS][2];
    vec scales;
} unpacked_group;

/* Stops the compiler from reassociating a chain of additions, which spills every register. */
#define KEEP_ORDER(value) __asm__("" : "+x"(value))

VEC_INLINE __m256i load_block(const uint8_t *group, size_t block, size_t half) {
    return _mm256_loadu_si256((const __m256i *)(group + QW_GROUP_SCALE_BYTES) + block * 2 + half);
}

/* Unsigned codes for Q4; for the others, code - zero point. */
VEC_INLINE __m256i load_quad(qw_format_id format, const uint8_t *group, size_t quad, size_t half) {
    if (format == QW_Q8)
        return _mm256_xor_si256(load_block(group, quad, half), _mm256_set1_epi8(-128));
    __m256i low = _mm256_srli_epi16(load_block(group, quad / 2, half), (int)(quad % 2 * 4));
    low = _mm256_and_si256(low, _mm256_set1_epi8(15));
    if (format == QW_Q4) return low;
    __m256i top = load_block(group, 4 + quad / 4, half);
    top =
        quad % 4 == 3 ? _mm256_srli_epi16(top, 2) : _mm256_slli_epi16(top, (int)(4 - quad % 4 * 2));
    top = _mm256_and_si256(top, _mm256_set1_epi8(0x30));
    return _mm256_sub_epi8(_mm256_or_si256(low, top), _mm256_set1_epi8(32));
}

VEC_INLINE __m256i splat_quad(const qw_input_group *x, size_t quad) {
    int32_t codes = 0;
    memcpy(&codes, x->codes + quad * 4, sizeof codes);
    return _mm256_set1_epi32(codes);
}

VEC_INLINE __m256i widen(__m256i pairs) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

/* `sum` has 16-bit lanes if `narrow`, and 32-bit ones otherwise. */
VEC_INLINE __m256i add_quad(bool narrow, bool first, __m256i sum, __m256i weights, __m256i x) {
    __m256i product =
        narrow
            ? _mm256_maddubs_epi16(weights, x)
            : widen(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights)));
    if (first) return product;
    sum = narrow ? _mm256_add_epi16(sum, product) : _mm256_add_epi32(sum, product);
    KEEP_ORDER(sum);
    return sum;
}

VEC_INLINE vec add_group(bool narrow, vec total, const __m256i sums[2], vec scales,
                         const qw_input_group *x) {
    vec dots = {_mm256_cvtepi32_ps(narrow ? widen(sums[0]) : sums[0]),
                _mm256_cvtepi32_ps(narrow ? widen(sums[1]) : sums[1])};
    /* Exact: both terms are integers below 2^24. */
    if (narrow) dots = vec_fma(vec_splat(x->sum), vec_splat(-8), dots);
    return vec_fma(dots, vec_mul(scales, vec_splat(x->scale)), total);
}

/* One token, straight from the packed tile. */
VEC_INLINE void stream_token(const qw_product *p, size_t token, qw_format_id format) {
    const qw_input_group *x = (const qw_input_group *)p->input + token * p->input_stride;
    const qw_input_group *end = x + p->cols / QW_GROUP_COLS;
    float *out = p->out + token * p->out_stride;
    vec total = p->accumulate ? vec_load(out) : vec_splat(0);
    for (const uint8_t *group = p->tile; x < end; x++, group += qw_format_group_bytes(format)) {
        prefetch_ahead(group, qw_format_group_bytes(format));
        __m256i sums[2] = {0};
        UNROLLED
        for (size_t q = 0; q < QW_GROUP_QUADS; q++) {
            __m256i codes = splat_quad(x, q);
            UNROLLED
            for (size_t half = 0; half < 2; half++)
                sums[half] = add_quad(format == QW_Q4, q == 0, sums[half],
                                      load_quad(format, group, q, half), codes);
        }
        total = add_group(format == QW_Q4, total, sums, vec_load_f16((const uint16_t *)group), x);
    }
    vec_store(out, total);
}

VEC_INLINE void unpack(qw_format_id format, const uint8_t *group, size_t groups,
                       unpacked_group *panel) {
    for (size_t g = 0; g < groups; g++, group += qw_format_group_bytes(format)) {
        prefetch_ahead(group, qw_format_group_bytes(format));
        UNROLLED
        for (size_t i = 0; i < 2 * (size_t)QW_GROUP_QUADS; i++)
            panel[g].quads[i / 2][i % 2] = load_quad(format, group, i / 2, i % 2);
        panel[g].scales = vec_load_f16((const uint16_t *)group);
    }
}

/* Adds the panel's product with four tokens to totals[4][16]. */
VEC_INLINE void panel_block(bool narrow, const unpacked_group *panel, size_t groups,
                            const qw_input_group *x, size_t stride, float *totals) {
    for (size_t g = 0; g < groups; g++, x++) {
        __m256i sums[BLOCK_TOKENS][2] = {0};
        UNROLLED
        for (size_t q = 0; q < QW_GROUP_QUADS; q++) {
            __m256i weights[2] = {panel[g].quads[q][0], panel[g].quads[q][1]};
            KEEP_ORDER(weights[0]);
            KEEP_ORDER(weights[1]);
            UNROLLED
            for (size_t t = 0; t < BLOCK_TOKENS; t++) {
                __m256i codes = splat_quad(x + t * stride, q);
                sums[t][0] = add_quad(narrow, q == 0, sums[t][0], weights[0], codes);
                sums[t][1] = add_quad(narrow, q == 0, sums[t][1], weights[1], codes);
            }
        }
        vec scales = panel[g].scales;
        UNROLLED
        for (size_t t = 0; t < BLOCK_TOKENS; t++) {
            float *total = totals + t * QW_TILE_ROWS;
            vec_store(total, add_group(narrow, vec_load(total), sums[t], scales, x + t * stride));
        }
    }
}

VEC_INLINE void product_in(const qw_product *p, qw_format_id format) {
    size_t blocked = p->tokens - p->tokens % BLOCK_TOKENS;
    size_t groups = p->cols / QW_GROUP_COLS;
    unpacked_group panel[PANEL_GROUPS];
    for (size_t first = 0; first < groups && blocked > 0; first += PANEL_GROUPS) {
        size_t count = qw_min(PANEL_GROUPS, groups - first);
        unpack(format, (const uint8_t *)p->tile + first * qw_format_group_bytes(format), count,
               panel);
        for (size_t t = 0; t < blocked; t += BLOCK_TOKENS) {
            _Alignas(CACHE_LINE_BYTES) float totals[BLOCK_TOKENS * QW_TILE_ROWS];
            float *out = p->out + t * p->out_stride;
            for (size_t i = 0; i < BLOCK_TOKENS; i++) {
                __builtin_prefetch(out + (i + BLOCK_TOKENS) * p->out_stride);
                vec_store(totals + i * QW_TILE_ROWS, p->accumulate || first > 0
                                                         ? vec_load(out + i * p->out_stride)
                                                         : vec_splat(0));
            }
            panel_block(format == QW_Q4, panel, count,
                        (const qw_input_group *)p->input + t * p->input_stride + first,
                        p->input_stride, totals);
            for (size_t i = 0; i < BLOCK_TOKENS; i++)
                vec_store(out + i * p->out_stride, vec_load(totals + i * QW_TILE_ROWS));
        }
    }
    for (size_t t = blocked; t < p->tokens; t++) stream_token(p, t, format);
}

static void integer_product(const qw_product *p) {
    if (p->format == QW_Q4)
        product_in(p, QW_Q4);
    else if (p->format == QW_Q6)
        product_in(p, QW_Q6);
    else
        product_in(p, QW_Q8);
}

const qw_kernels qw_kernels_avx2 = {"avx2", integer_product, FLOAT_KERNELS};
