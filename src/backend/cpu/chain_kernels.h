/* chain_kernels.h: the integer product for x86 without VNNI, at either width of register.
 *
 * vpmaddubsw multiplies unsigned by signed bytes and adds neighbours into 16 bits, and widening
 * those costs as much again. So products are summed in chains, in 16 bits, as long as they fit:
 *   up to 4 bits  a whole group does (16 * 15 * 127 < 2^15);
 *   5 and 6 bits  a group and half a group do once the codes are centred. The codes stay unsigned
 *                 and the sum may wrap; subtracting centre * inputs at the end corrects it;
 *   8 bits        no chain. The codes are made signed, and their signs are moved to the inputs.
 *
 * The including file defines BLOCK_TOKENS, which share a panel's weights, and signed_products. */
#pragma once
#include "backend/cpu/chain_method.h"
#include "backend/cpu/expand.h"
#include "backend/cpu/quads.h"

enum {
    STREAM_TOKENS = 4,
    PANEL_TOKENS = 12, /* With fewer, unpacking costs more than it saves. */
    PANEL_GROUPS = 32, /* Unpacked, they take 20 to 24 KiB of the first-level cache. */
};

VEC_INLINE bool is_wide(qw_chain_method m) {
    return m.bias == 128;
}

/* Stops the compiler from reassociating a chain of additions, which spills every register. */
#define KEEP_ORDER(value) __asm__("" : "+v"(value))

VEC_INLINE void load_weights(qw_chain_method m, ints out[PARTS], qw_coding coding,
                             const uint8_t *group, size_t quad) {
    UNROLLED
    for (size_t part = 0; part < PARTS; part++)
        out[part] = load_quad(coding, group, quad, part, is_wide(m));
}

VEC_INLINE ints widen(ints pairs) {
    return INTS(madd_epi16)(pairs, INTS(set1_epi16)(1));
}

/* `sums` have 32-bit lanes if the method is wide, and 16-bit ones otherwise. */
VEC_INLINE void add_quad(qw_chain_method m, bool first, ints sums[PARTS], const ints weights[PARTS],
                         const int8_t *inputs) {
    ints x = splat_word(inputs);
    UNROLLED
    for (size_t part = 0; part < PARTS; part++) {
        ints sum = is_wide(m) ? widen(signed_products(weights[part], x))
                              : INTS(maddubs_epi16)(weights[part], x);
        if (!first) {
            sum = is_wide(m) ? INTS(add_epi32)(sums[part], sum) : INTS(add_epi16)(sums[part], sum);
            KEEP_ORDER(sum);
        }
        sums[part] = sum;
    }
}

VEC_INLINE vec end_chain(qw_chain_method m, vec total, const ints sums[PARTS], span_scales scales,
                         const qw_input_group *x, size_t span) {
    ints inputs = {0};
    if (m.bias && !is_wide(m)) {
        inputs = splat_word(x->pair_sums[span]);
        if (m.spans == 1) inputs = INTS(add_epi16)(inputs, splat_word(x->pair_sums[1]));
        inputs = INTS(slli_epi16)(inputs, m.spans == 1 ? 4 : 5);
    }
    ints dots[PARTS];
    UNROLLED
    for (size_t part = 0; part < PARTS; part++)
        dots[part] = is_wide(m) ? sums[part] : widen(INTS(sub_epi16)(sums[part], inputs));
    return add_span(total, vec_from_ints(dots), scales, x, m.spans, span, m.offsets);
}

/* A few tokens, straight from the packed tile, so that memory is read while they are computed. */
VEC_INLINE void stream_tokens(const qw_product *p, size_t first, size_t tokens, qw_coding coding,
                              size_t spans) {
    qw_chain_method m = qw_chain_method_of(coding, spans);
    size_t chain = QW_GROUP_QUADS / m.spans;
    size_t stride = p->input_stride;
    const qw_input_group *x = (const qw_input_group *)p->input + first * stride;
    const qw_input_group *end = x + p->cols / QW_GROUP_COLS;
    float *out = p->out + first * p->out_stride;
    vec totals[STREAM_TOKENS];
    UNROLLED
    for (size_t t = 0; t < tokens; t++)
        totals[t] = p->accumulate ? vec_load(out + t * p->out_stride) : vec_splat(0);
    for (group_cursor c = first_group(p); x < end; x++, next_group(&c, coding)) {
        prefetch_group(&c, coding);
        UNROLLED
        for (size_t span = 0; span < m.spans; span++) {
            ints sums[STREAM_TOKENS][PARTS] = {0};
            UNROLLED
            for (size_t i = 0; i < chain; i++) {
                size_t q = span * chain + i;
                ints weights[PARTS];
                load_weights(m, weights, coding, c.codes, q);
                UNROLLED
                for (size_t t = 0; t < tokens; t++)
                    add_quad(m, i == 0, sums[t], weights, x[t * stride].codes + q * 4);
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
    ints quads[][PARTS];
} panel_span;

VEC_INLINE size_t span_bytes(qw_chain_method m) {
    return sizeof(panel_span) + QW_GROUP_QUADS / m.spans * QW_QUAD_BYTES;
}

VEC_INLINE void unpack(group_cursor *c, size_t groups, char *panel, qw_coding coding,
                       size_t spans) {
    qw_chain_method m = qw_chain_method_of(coding, spans);
    size_t chain = QW_GROUP_QUADS / m.spans;
    for (size_t g = 0; g < groups; g++, next_group(c, coding)) {
        prefetch_group(c, coding);
        UNROLLED
        for (size_t span = 0; span < m.spans; span++, panel += span_bytes(m)) {
            panel_span *out = (panel_span *)panel;
            UNROLLED
            for (size_t i = 0; i < chain; i++)
                load_weights(m, out->quads[i], coding, c->codes, span * chain + i);
            out->scales = load_scales(c, coding, spans, span, m.bias);
        }
    }
}

/* Adds a span's product with a block of tokens to totals[token][16]. */
VEC_INLINE void span_block(qw_chain_method m, const panel_span *in, size_t span,
                           const qw_input_group *x, size_t stride, float *totals) {
    size_t chain = QW_GROUP_QUADS / m.spans;
    ints sums[BLOCK_TOKENS][PARTS] = {0};
    UNROLLED
    for (size_t i = 0; i < chain; i++) {
        ints weights[PARTS];
        UNROLLED
        for (size_t part = 0; part < PARTS; part++) {
            weights[part] = in->quads[i][part];
            KEEP_ORDER(weights[part]);
        }
        UNROLLED
        for (size_t t = 0; t < BLOCK_TOKENS; t++)
            add_quad(m, i == 0, sums[t], weights, x[t * stride].codes + (span * chain + i) * 4);
    }
    span_scales scales = in->scales;
    UNROLLED
    for (size_t t = 0; t < BLOCK_TOKENS; t++) {
        float *total = totals + t * QW_TILE_ROWS;
        vec_store(total, end_chain(m, vec_load(total), sums[t], scales, x + t * stride, span));
    }
}

/* Multiplies the panel, which starts at group `first`, by every whole block of tokens. `next` is
 * what will be unpacked afterwards. It is prefetched meanwhile, which matters with few tokens. */
VEC_INLINE void panel_product(const qw_product *p, const char *panel, size_t first, size_t groups,
                              const uint8_t *next, qw_chain_method m) {
    const uint8_t *next_end = next + qw_tile_bytes(p->layout, groups * QW_GROUP_COLS);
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
            if (next < next_end) {
                __builtin_prefetch(next, 0, 2);
                __builtin_prefetch(next + CACHE_LINE_BYTES, 0, 2);
                next += (size_t)2 * CACHE_LINE_BYTES;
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
        panel_product(p, panel, first, count, c.header, qw_chain_method_of(coding, spans));
    }
    size_t t = blocked;
    for (; t + STREAM_TOKENS <= p->tokens; t += STREAM_TOKENS)
        stream_tokens(p, t, STREAM_TOKENS, coding, spans);
    if (p->tokens - t == 3) stream_tokens(p, t, 3, coding, spans);
    if (p->tokens - t == 2) stream_tokens(p, t, 2, coding, spans);
    if (p->tokens - t == 1) stream_tokens(p, t, 1, coding, spans);
}

DEFINE_INTEGER_PRODUCT(product_in)
