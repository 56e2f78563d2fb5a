/* Kernels for AVX2 with FMA and F16C.
 *
 * vpmaddubsw multiplies unsigned by signed bytes and adds neighbours into 16 bits, and widening
 * those costs as much again. So products are summed in chains, in 16 bits, as long as they fit:
 *   up to 4 bits  a whole group does (16 * 15 * 127 < 2^15);
 *   5 and 6 bits  a group and half a group do once the codes are centred. The codes stay unsigned
 *                 and the sum wraps around on the way: taking off centre * inputs brings it back;
 *   8 bits        no chain. The codes are made signed and lend their sign to the input. */
#include "backend/cpu/vec_avx2.h"

#include "backend/cpu/float_kernels.h"
#include "backend/cpu/integer_kernels.h"

enum {
    BLOCK_TOKENS = 4,
    PANEL_TOKENS = 12, /* Fewer do not repay unpacking. */
    PANEL_GROUPS = 32, /* Unpacked, they take 20 to 24 KiB of the first-level cache. */
};

/* How a coding is multiplied. Constant wherever it is used. */
typedef struct {
    int bias; /* Subtracted from the codes. */
    size_t spans;
    bool offsets; /* False where the bias leaves none. */
} method;

VEC_INLINE method method_of(qw_coding coding, size_t spans) {
    if (coding == QW_INT6) return (method){32, 2, spans == 1};
    return (method){coding >= QW_INT5 ? qw_coding_centre(coding) : 0, spans, true};
}

VEC_INLINE bool is_wide(method m) {
    return m.bias == 128;
}

/* Stops the compiler from reassociating a chain of additions, which spills every register. */
#define KEEP_ORDER(value) __asm__("" : "+x"(value))

/* A quad's bits of one plane, moved to bit `to`. Halves are rows 0 to 7 and 8 to 15. */
VEC_INLINE __m256i load_bits(const uint8_t *plane, size_t bits, size_t quad, size_t half,
                             size_t to) {
    assert(bits <= 8);
    __m256i line = _mm256_loadu_si256((const __m256i *)plane + quad * bits / 8 * 2 + half);
    size_t from = quad * bits % 8;
    if (from > to) line = _mm256_srli_epi16(line, (int)(from - to));
    if (from < to) line = _mm256_slli_epi16(line, (int)(to - from));
    return bits == 8 ? line
                     : _mm256_and_si256(line, _mm256_set1_epi8((char)(((1 << bits) - 1) << to)));
}

/* Unsigned codes, or signed ones for 8 bits. */
VEC_INLINE __m256i load_quad(qw_coding coding, const uint8_t *group, size_t quad, size_t half) {
    static const uint8_t TABLE[] = {QW_CODE_TABLE, QW_CODE_TABLE};
    size_t low = qw_coding_low_bits(coding);
    size_t high = qw_coding_bits(coding) - low;
    __m256i sign = _mm256_set1_epi8(-128);
    __m256i codes = load_bits(group, low, quad, half, 0);
    if (coding == QW_INT8) return _mm256_xor_si256(codes, sign);
    if (coding == QW_TABLE4)
        return _mm256_shuffle_epi8(
            _mm256_xor_si256(_mm256_loadu_si256((const __m256i *)TABLE), sign), codes);
    if (!high) return codes;
    return _mm256_or_si256(codes, load_bits(group + low * QW_QUAD_BYTES, high, quad, half, low));
}

VEC_INLINE __m256i splat_word(const void *bytes) {
    int32_t word = 0;
    memcpy(&word, bytes, sizeof word);
    return _mm256_set1_epi32(word);
}

VEC_INLINE __m256i widen(__m256i pairs) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

/* `sum` has 32-bit lanes if the method is wide, and 16-bit ones otherwise. */
VEC_INLINE __m256i add_quad(method m, bool first, __m256i sum, __m256i weights, __m256i x) {
    __m256i product =
        is_wide(m)
            ? widen(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights)))
            : _mm256_maddubs_epi16(weights, x);
    if (first) return product;
    sum = is_wide(m) ? _mm256_add_epi32(sum, product) : _mm256_add_epi16(sum, product);
    KEEP_ORDER(sum);
    return sum;
}

VEC_INLINE vec end_chain(method m, vec total, const __m256i sums[2], span_scales scales,
                         const qw_input_group *x, size_t span) {
    __m256i low = sums[0];
    __m256i high = sums[1];
    if (m.bias && !is_wide(m)) {
        __m256i inputs = splat_word(x->pair_sums[span]);
        if (m.spans == 1) inputs = _mm256_add_epi16(inputs, splat_word(x->pair_sums[1]));
        inputs = _mm256_slli_epi16(inputs, m.spans == 1 ? 4 : 5);
        low = _mm256_sub_epi16(low, inputs);
        high = _mm256_sub_epi16(high, inputs);
    }
    vec dots = {_mm256_cvtepi32_ps(is_wide(m) ? low : widen(low)),
                _mm256_cvtepi32_ps(is_wide(m) ? high : widen(high))};
    return add_span(total, dots, scales, x, m.spans, span, m.offsets);
}

/* A few tokens, straight from the packed tile, so that memory is read while they are computed. */
VEC_INLINE void stream_tokens(const qw_product *p, size_t first, size_t tokens, qw_coding coding,
                              size_t spans) {
    method m = method_of(coding, spans);
    size_t chain = QW_GROUP_QUADS / m.spans;
    size_t stride = p->input_stride;
    const qw_input_group *x = (const qw_input_group *)p->input + first * stride;
    const qw_input_group *end = x + p->cols / QW_GROUP_COLS;
    float *out = p->out + first * p->out_stride;
    vec totals[BLOCK_TOKENS];
    UNROLLED
    for (size_t t = 0; t < tokens; t++)
        totals[t] = p->accumulate ? vec_load(out + t * p->out_stride) : vec_splat(0);
    for (group_cursor c = first_group(p); x < end; x++, next_group(&c, coding)) {
        prefetch_group(&c, coding);
        UNROLLED
        for (size_t span = 0; span < m.spans; span++) {
            __m256i sums[BLOCK_TOKENS][2] = {0};
            UNROLLED
            for (size_t i = 0; i < chain; i++) {
                size_t q = span * chain + i;
                __m256i weights[2] = {load_quad(coding, c.codes, q, 0),
                                      load_quad(coding, c.codes, q, 1)};
                UNROLLED
                for (size_t t = 0; t < tokens; t++) {
                    __m256i codes = splat_word(x[t * stride].codes + q * 4);
                    sums[t][0] = add_quad(m, i == 0, sums[t][0], weights[0], codes);
                    sums[t][1] = add_quad(m, i == 0, sums[t][1], weights[1], codes);
                }
            }
            span_scales scales = load_scales(&c, coding, spans, span, m.bias);
            UNROLLED
            for (size_t t = 0; t < tokens; t++)
                totals[t] = end_chain(m, totals[t], sums[t], scales, x + t * stride, span);
        }
    }
    UNROLLED
    for (size_t t = 0; t < tokens; t++) vec_store(out + t * p->out_stride, totals[t]);
}

/* A span of a group with a byte per code. With one span it is followed by 8 quads, else by 4. */
typedef struct {
    span_scales scales;
    __m256i quads[][2];
} panel_span;

VEC_INLINE size_t span_bytes(method m) {
    return sizeof(panel_span) + QW_GROUP_QUADS / m.spans * QW_QUAD_BYTES;
}

VEC_INLINE void unpack(group_cursor *c, size_t groups, char *panel, qw_coding coding,
                       size_t spans) {
    method m = method_of(coding, spans);
    size_t chain = QW_GROUP_QUADS / m.spans;
    for (size_t g = 0; g < groups; g++, next_group(c, coding)) {
        prefetch_group(c, coding);
        UNROLLED
        for (size_t span = 0; span < m.spans; span++, panel += span_bytes(m)) {
            panel_span *out = (panel_span *)panel;
            UNROLLED
            for (size_t i = 0; i < 2 * chain; i++)
                out->quads[i / 2][i % 2] = load_quad(coding, c->codes, span * chain + i / 2, i % 2);
            out->scales = load_scales(c, coding, spans, span, m.bias);
        }
    }
}

/* Adds a span's product with four tokens to totals[4][16]. */
VEC_INLINE void span_block(method m, const panel_span *in, size_t span, const qw_input_group *x,
                           size_t stride, float *totals) {
    size_t chain = QW_GROUP_QUADS / m.spans;
    __m256i sums[BLOCK_TOKENS][2] = {0};
    UNROLLED
    for (size_t i = 0; i < chain; i++) {
        __m256i weights[2] = {in->quads[i][0], in->quads[i][1]};
        KEEP_ORDER(weights[0]);
        KEEP_ORDER(weights[1]);
        UNROLLED
        for (size_t t = 0; t < BLOCK_TOKENS; t++) {
            __m256i codes = splat_word(x[t * stride].codes + (span * chain + i) * 4);
            sums[t][0] = add_quad(m, i == 0, sums[t][0], weights[0], codes);
            sums[t][1] = add_quad(m, i == 0, sums[t][1], weights[1], codes);
        }
    }
    span_scales scales = in->scales;
    UNROLLED
    for (size_t t = 0; t < BLOCK_TOKENS; t++) {
        float *total = totals + t * QW_TILE_ROWS;
        vec_store(total, end_chain(m, vec_load(total), sums[t], scales, x + t * stride, span));
    }
}

/* Multiplies the panel, which starts at group `first`, by every whole block of tokens. `ahead` is
 * what will be unpacked next: it is fetched meanwhile, so few tokens do not wait for memory. */
VEC_INLINE void panel_product(const qw_product *p, const char *panel, size_t first, size_t groups,
                              const uint8_t *ahead, method m) {
    const uint8_t *ahead_end = ahead + qw_tile_bytes(p->layout, groups * QW_GROUP_COLS);
    for (size_t t = 0; t + BLOCK_TOKENS <= p->tokens; t += BLOCK_TOKENS) {
        _Alignas(CACHE_LINE_BYTES) float totals[BLOCK_TOKENS * QW_TILE_ROWS];
        float *out = p->out + t * p->out_stride;
        for (size_t i = 0; i < BLOCK_TOKENS; i++) {
            __builtin_prefetch(out + (i + BLOCK_TOKENS) * p->out_stride);
            vec_store(totals + i * QW_TILE_ROWS, p->accumulate || first > 0
                                                     ? vec_load(out + i * p->out_stride)
                                                     : vec_splat(0));
        }
        const qw_input_group *x = (const qw_input_group *)p->input + t * p->input_stride + first;
        const char *in = panel;
        for (const qw_input_group *end = x + groups; x < end; x++) {
            if (ahead < ahead_end) {
                __builtin_prefetch(ahead, 0, 2);
                __builtin_prefetch(ahead + CACHE_LINE_BYTES, 0, 2);
                ahead += (size_t)2 * CACHE_LINE_BYTES;
            }
            UNROLLED
            for (size_t span = 0; span < m.spans; span++, in += span_bytes(m))
                span_block(m, (const panel_span *)in, span, x, p->input_stride, totals);
        }
        for (size_t i = 0; i < BLOCK_TOKENS; i++)
            vec_store(out + i * p->out_stride, vec_load(totals + i * QW_TILE_ROWS));
    }
}

VEC_INLINE void product_in(const qw_product *p, qw_coding coding, size_t spans) {
    _Alignas(CACHE_LINE_BYTES) char
        panel[PANEL_GROUPS * (2 * sizeof(panel_span) + (size_t)QW_GROUP_QUADS * QW_QUAD_BYTES)];
    size_t blocked = p->tokens < PANEL_TOKENS ? 0 : p->tokens - p->tokens % BLOCK_TOKENS;
    size_t groups = p->cols / QW_GROUP_COLS;
    group_cursor c = first_group(p);
    for (size_t first = 0; first < groups && blocked > 0; first += PANEL_GROUPS) {
        size_t count = qw_min(PANEL_GROUPS, groups - first);
        unpack(&c, count, panel, coding, spans);
        panel_product(p, panel, first, count, c.header, method_of(coding, spans));
    }
    size_t t = blocked;
    for (; t + BLOCK_TOKENS <= p->tokens; t += BLOCK_TOKENS)
        stream_tokens(p, t, BLOCK_TOKENS, coding, spans);
    if (p->tokens - t == 3) stream_tokens(p, t, 3, coding, spans);
    if (p->tokens - t == 2) stream_tokens(p, t, 2, coding, spans);
    if (p->tokens - t == 1) stream_tokens(p, t, 1, coding, spans);
}

DEFINE_INTEGER_PRODUCT(product_in)

const qw_kernels qw_kernels_avx2 = {"avx2", integer_product, FLOAT_KERNELS};
