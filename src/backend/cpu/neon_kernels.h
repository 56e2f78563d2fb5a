/* neon_kernels.h: the integer product of the three NEON sets, which differ in one instruction.
 *
 * A quad fills four registers of four rows each. One token is multiplied straight from the packed
 * tile. For more, a panel of the tile is unpacked once, and blocks of tokens pass over it. Integer
 * sums are exact, so both ways give the same bits.
 *
 * Before including this, a set's file defines:
 *   NEON_WIDE_BIAS  what to take off 8-bit codes: 128 if its instruction is signed, else 0;
 *   add_quad        sums[row] += codes[row][4] . x[4 * lane, 4 * lane + 4);
 *   NEON_MATRICES   and add_octet, if it has an instruction for 2 rows by 8 columns by 2 tokens. */
#pragma once
#include "backend/cpu/expand.h"
#include "backend/cpu/float_kernels.h"

enum {
    PARTS = 4,      /* Registers per quad. */
    PART_QUADS = 4, /* Quads whose inputs fill a register. */
    BLOCK_TOKENS = 4,
    PANEL_GROUPS = 32, /* Unpacked, they take 24 KiB of the first-level cache. */
};

VEC_INLINE int bias_of(qw_coding coding) {
    return coding == QW_INT8 || coding == QW_TABLE4 ? NEON_WIDE_BIAS : 0;
}

/* A quad's bits of one plane, moved to bit `to`. Other bits may lie above and below them. */
VEC_INLINE uint8x16_t load_bits(const uint8_t *plane, size_t bits, size_t quad, size_t part,
                                size_t to) {
    uint8x16_t line = vld1q_u8(plane + quad * bits / 8 * QW_QUAD_BYTES + part * sizeof line);
    size_t from = quad * bits % 8;
    return from > to ? line >> (uint8_t)(from - to) : line << (uint8_t)(to - from);
}

VEC_INLINE uint8x16_t load_quad(qw_coding coding, const uint8_t *group, size_t quad, size_t part) {
    static const uint8_t TABLE[] = {QW_CODE_TABLE};
    size_t low = qw_coding_low_bits(coding);
    size_t high = qw_coding_bits(coding) - low;
    uint8x16_t bias = vdupq_n_u8(NEON_WIDE_BIAS);
    uint8x16_t codes = load_bits(group, low, quad, part, 0);
    if (coding == QW_INT8) return codes ^ bias;
    /* The top bits of a byte need no mask. */
    if ((quad + 1) * low % 8) codes &= vdupq_n_u8((uint8_t)((1U << low) - 1));
    if (coding == QW_TABLE4) return vqtbl1q_u8(vld1q_u8(TABLE) ^ bias, codes);
    if (!high) return codes;
    return vbslq_u8(vdupq_n_u8((uint8_t)(((1U << high) - 1) << low)),
                    load_bits(group + low * QW_QUAD_BYTES, high, quad, part, low), codes);
}

VEC_INLINE int8x16_t load_inputs(const qw_input_group *x, size_t quad) {
    return vld1q_s8(x->codes + quad * 4);
}

VEC_INLINE vec to_floats(const int32x4_t sums[PARTS]) {
    return vec_from_ints(sums[0], sums[1], sums[2], sums[3]);
}

VEC_INLINE void stream_token(const qw_product *p, size_t token, qw_coding coding, size_t spans) {
    size_t chain = QW_GROUP_QUADS / spans;
    const qw_input_group *x = (const qw_input_group *)p->input + token * p->input_stride;
    const qw_input_group *end = x + p->cols / QW_GROUP_COLS;
    float *out = p->out + token * p->out_stride;
    vec total = p->accumulate ? vec_load(out) : vec_splat(0);
    for (group_cursor c = first_group(p); x < end; x++, next_group(&c, coding)) {
        prefetch_group(&c, coding);
        int32x4_t sums[2][PARTS] = {0};
        UNROLLED
        for (size_t part = 0; part < PARTS; part++) {
            UNROLLED
            for (size_t q = 0; q < QW_GROUP_QUADS; q++)
                sums[q / chain][part] =
                    add_quad(sums[q / chain][part], load_quad(coding, c.codes, q, part),
                             load_inputs(x, q - q % PART_QUADS), q % PART_QUADS);
        }
        UNROLLED
        for (size_t span = 0; span < spans; span++)
            total = add_span(total, to_floats(sums[span]),
                             load_scales(&c, coding, spans, span, bias_of(coding)), x, spans, span,
                             true);
    }
    vec_store(out, total);
}

typedef struct {
    /* With NEON_MATRICES, each two quads are instead 8 registers of [2 rows][8 columns]. */
    uint8x16_t codes[QW_GROUP_QUADS][PARTS];
    span_scales scales[2];
} panel_group;

#ifdef NEON_MATRICES
VEC_INLINE void put_quads(panel_group *out, size_t quad, size_t part, uint8x16_t first,
                          uint8x16_t second) {
    uint32x4_t left = vreinterpretq_u32_u8(first);
    uint32x4_t right = vreinterpretq_u32_u8(second);
    out->codes[quad][part] = vreinterpretq_u8_u32(vzip1q_u32(left, right));
    out->codes[quad + 1][part] = vreinterpretq_u8_u32(vzip2q_u32(left, right));
}

/* Adds four quads' products. A pair of tokens shares its registers of sums: the first has rows 0
 * and 1 of the part, and the second rows 2 and 3. */
VEC_INLINE void add_quads(int32x4_t sums[BLOCK_TOKENS][PARTS], const panel_group *in, size_t quad,
                          const int8x16_t x[BLOCK_TOKENS]) {
    UNROLLED
    for (size_t octet = 0; octet < 2; octet++) {
        int8x16_t pairs[BLOCK_TOKENS / 2];
        UNROLLED
        for (size_t t = 0; t < BLOCK_TOKENS; t += 2) {
            int64x2_t one = vreinterpretq_s64_s8(x[t]);
            int64x2_t other = vreinterpretq_s64_s8(x[t + 1]);
            pairs[t / 2] =
                vreinterpretq_s8_s64(octet ? vzip2q_s64(one, other) : vzip1q_s64(one, other));
        }
        UNROLLED
        for (size_t part = 0; part < PARTS; part++) {
            UNROLLED
            for (size_t t = 0; t < BLOCK_TOKENS; t++)
                sums[t][part] = add_octet(sums[t][part], in->codes[quad + 2 * octet + t % 2][part],
                                          pairs[t / 2]);
        }
    }
}

VEC_INLINE vec dots_of(int32x4_t sums[BLOCK_TOKENS][PARTS], size_t token) {
    int32x4_t own[PARTS];
    UNROLLED
    for (size_t part = 0; part < PARTS; part++)
        own[part] = token % 2 ? vuzp2q_s32(sums[token - 1][part], sums[token][part])
                              : vuzp1q_s32(sums[token][part], sums[token + 1][part]);
    return to_floats(own);
}
#else
VEC_INLINE void put_quads(panel_group *out, size_t quad, size_t part, uint8x16_t first,
                          uint8x16_t second) {
    out->codes[quad][part] = first;
    out->codes[quad + 1][part] = second;
}

/* Adds four quads' products. */
VEC_INLINE void add_quads(int32x4_t sums[BLOCK_TOKENS][PARTS], const panel_group *in, size_t quad,
                          const int8x16_t x[BLOCK_TOKENS]) {
    UNROLLED
    for (size_t lane = 0; lane < PART_QUADS; lane++) {
        UNROLLED
        for (size_t part = 0; part < PARTS; part++) {
            UNROLLED
            for (size_t t = 0; t < BLOCK_TOKENS; t++)
                sums[t][part] = add_quad(sums[t][part], in->codes[quad + lane][part], x[t], lane);
        }
    }
}

VEC_INLINE vec dots_of(int32x4_t sums[BLOCK_TOKENS][PARTS], size_t token) {
    return to_floats(sums[token]);
}
#endif

VEC_INLINE void unpack(group_cursor *c, size_t groups, panel_group *panel, qw_coding coding,
                       size_t spans) {
    for (panel_group *out = panel; out < panel + groups; out++, next_group(c, coding)) {
        prefetch_group(c, coding);
        UNROLLED
        for (size_t part = 0; part < PARTS; part++) {
            uint8x16_t quads[QW_GROUP_QUADS];
            UNROLLED
            for (size_t q = 0; q < QW_GROUP_QUADS; q++)
                quads[q] = load_quad(coding, c->codes, q, part);
            UNROLLED
            for (size_t q = 0; q < QW_GROUP_QUADS; q += 2)
                put_quads(out, q, part, quads[q], quads[q + 1]);
        }
        UNROLLED
        for (size_t span = 0; span < spans; span++)
            out->scales[span] = load_scales(c, coding, spans, span, bias_of(coding));
    }
}

/* Adds a span's product with a block of tokens to totals[token][16]. The sums take half of the
 * registers, so the totals stay in memory. */
VEC_INLINE void span_block(const panel_group *in, size_t spans, size_t span,
                           const qw_input_group *x, size_t stride, float *totals) {
    size_t chain = QW_GROUP_QUADS / spans;
    int32x4_t sums[BLOCK_TOKENS][PARTS] = {0};
    UNROLLED
    for (size_t i = 0; i < chain; i += PART_QUADS) {
        int8x16_t inputs[BLOCK_TOKENS];
        UNROLLED
        for (size_t t = 0; t < BLOCK_TOKENS; t++)
            inputs[t] = load_inputs(x + t * stride, span * chain + i);
        add_quads(sums, in, span * chain + i, inputs);
    }
    /* Without this the compiler loads the totals early, and has to spill them. */
    UNROLLED
    for (size_t t = 0; t < BLOCK_TOKENS; t++)
        __asm__ volatile("" : : "w"(sums[t][0]), "w"(sums[t][1]), "w"(sums[t][2]), "w"(sums[t][3]));
    KEEP_IN_MEMORY(totals);
    span_scales scales = in->scales[span];
    UNROLLED
    for (size_t t = 0; t < BLOCK_TOKENS; t++) {
        float *total = totals + t * QW_TILE_ROWS;
        vec_store(total, add_span(vec_load(total), dots_of(sums, t), scales, x + t * stride, spans,
                                  span, true));
    }
}

/* Multiplies the panel, which starts at group `first`, by every whole block of tokens. */
VEC_INLINE void panel_product(const qw_product *p, const panel_group *panel, size_t first,
                              size_t groups, size_t spans) {
    size_t stride = p->input_stride;
    for (size_t t = 0; t + BLOCK_TOKENS <= p->tokens; t += BLOCK_TOKENS) {
        _Alignas(CACHE_LINE_BYTES) float totals[BLOCK_TOKENS * QW_TILE_ROWS];
        float *out = p->out + t * p->out_stride;
        for (size_t i = 0; i < BLOCK_TOKENS; i++)
            vec_store(totals + i * QW_TILE_ROWS, p->accumulate || first > 0
                                                     ? vec_load(out + i * p->out_stride)
                                                     : vec_splat(0));
        const qw_input_group *x = (const qw_input_group *)p->input + t * stride + first;
        for (size_t g = 0; g < groups; g++) {
            UNROLLED
            for (size_t span = 0; span < spans; span++)
                span_block(panel + g, spans, span, x + g, stride, totals);
        }
        for (size_t i = 0; i < BLOCK_TOKENS; i++)
            vec_store(out + i * p->out_stride, vec_load(totals + i * QW_TILE_ROWS));
    }
}

/* A panel looks the same for every coding, so one copy of this serves them all. */
static __attribute__((noinline)) void multiply_panel(const qw_product *p, const panel_group *panel,
                                                     size_t first, size_t groups) {
    if (qw_scaling_splits_groups(p->layout.scaling))
        panel_product(p, panel, first, groups, 2);
    else
        panel_product(p, panel, first, groups, 1);
}

VEC_INLINE void product_in(const qw_product *p, qw_coding coding, size_t spans) {
    _Alignas(CACHE_LINE_BYTES) panel_group panel[PANEL_GROUPS];
    size_t blocked = p->tokens - p->tokens % BLOCK_TOKENS;
    size_t groups = p->cols / QW_GROUP_COLS;
    group_cursor c = first_group(p);
    for (size_t first = 0; first < groups && blocked > 0; first += PANEL_GROUPS) {
        size_t count = qw_min(PANEL_GROUPS, groups - first);
        unpack(&c, count, panel, coding, spans);
        multiply_panel(p, panel, first, count);
    }
    for (size_t t = blocked; t < p->tokens; t++) stream_token(p, t, coding, spans);
}

DEFINE_INTEGER_PRODUCT(product_in)
