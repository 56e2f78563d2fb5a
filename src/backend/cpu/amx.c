/* Kernels for AMX: the AVX-512 set, bit for bit, with tile registers for blocks of 16 tokens.
 *
 * An unpacked group is 8 lines of 64 bytes, which is the right operand of tdpbsud as it stands, and
 * the left one is read in place from the tokens' input groups. Each group has its own scales, so
 * its sums must come back through memory to the vector units. To hide that trip, two sets of tile
 * registers alternate: while one group is scaled, the next is stored and a third multiplied. */
#include "backend/cpu/vec_avx512.h"

#include "backend/cpu/expand.h"
#include "backend/cpu/float_kernels.h"
#include "backend/cpu/quads.h"

enum {
    BLOCK_TOKENS = 16,
    /* A shorter tail goes to VNNI. That takes 12 vector instructions per token and group, and
     * scaling a whole block of tile sums takes 64. */
    MIN_TAIL_TOKENS = 8,
    PANEL_GROUPS = 32, /* Unpacked, they take 20 KiB of the first-level cache. */
};

/* The operand of ldtilecfg. Tiles 0 and 1 hold sums, 2 and 3 inputs, and 4 and 5 weights. */
static const struct {
    _Alignas(CACHE_LINE_BYTES) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TILE_SHAPES = {
    .palette = 1,
    .row_bytes = {sizeof(vec), sizeof(vec), QW_GROUP_COLS, QW_GROUP_COLS, QW_QUAD_BYTES,
                  QW_QUAD_BYTES},
    .rows = {BLOCK_TOKENS, BLOCK_TOKENS, BLOCK_TOKENS, BLOCK_TOKENS, QW_GROUP_QUADS,
             QW_GROUP_QUADS},
};

typedef struct {
    __m512i quads[QW_GROUP_QUADS];
    span_scales scales;
} panel_group;

/* A panel, and the inputs of a block's first token for the same columns. */
typedef struct {
    const panel_group *panel;
    size_t groups;
    const qw_input_group *x;
    size_t stride;
} operands;

/* The intrinsics take only literal register numbers. */
#define MULTIPLY_IN(sums, inputs, weights, o, group)                                               \
    do {                                                                                           \
        _tile_zero(sums);                                                                          \
        _tile_loadd(inputs, (o).x[group].codes, (o).stride * sizeof(qw_input_group));              \
        _tile_loadd(weights, (o).panel[group].quads, QW_QUAD_BYTES);                               \
        _tile_dpbsud(sums, inputs, weights);                                                       \
    } while (0)

/* This and the next function do nothing past the panel's end. `odd` is a constant: the group's
 * parity. */
VEC_INLINE void multiply_group(operands o, size_t group, bool odd) {
    if (group >= o.groups) return;
    if (odd) MULTIPLY_IN(1, 3, 5, o, group);
    if (!odd) MULTIPLY_IN(0, 2, 4, o, group);
}

VEC_INLINE void store_group(operands o, size_t group, bool odd, __m512i sums[2][BLOCK_TOKENS]) {
    if (group >= o.groups) return;
    if (odd) _tile_stored(1, sums[1], sizeof(vec));
    if (!odd) _tile_stored(0, sums[0], sizeof(vec));
}

VEC_INLINE void step(operands o, size_t group, bool odd, __m512i sums[2][BLOCK_TOKENS],
                     vec totals[BLOCK_TOKENS]) {
    multiply_group(o, group + 2, odd);
    store_group(o, group + 1, !odd, sums);
    span_scales scales = o.panel[group].scales;
    const qw_input_group *x = o.x + group;
    UNROLLED
    for (size_t t = 0; t < BLOCK_TOKENS; t++) {
        totals[t] = add_span(totals[t], _mm512_cvtepi32_ps(sums[odd][t]), scales, x, 1, 0, true);
        x += t + 1 < BLOCK_TOKENS ? o.stride : 0;
        /* Keeps this a single moving pointer: sixteen would not fit in registers. */
        __asm__("" : "+r"(x));
    }
}

/* The block's first `done` tokens already have this panel's share: their outputs are left alone. */
static void block_product(operands o, float *out, size_t out_stride, bool accumulate, size_t done) {
    __m512i sums[2][BLOCK_TOKENS];
    vec totals[BLOCK_TOKENS];
    multiply_group(o, 0, false);
    multiply_group(o, 1, true);
    UNROLLED
    for (size_t t = 0; t < BLOCK_TOKENS; t++)
        totals[t] = accumulate ? vec_load(out + t * out_stride) : vec_splat(0);
    store_group(o, 0, false, sums);
    for (size_t group = 0; group < o.groups; group += 2) {
        step(o, group, false, sums, totals);
        if (group + 1 < o.groups) step(o, group + 1, true, sums, totals);
    }
    UNROLLED
    for (size_t t = 0; t < BLOCK_TOKENS; t++)
        if (t >= done) vec_store(out + t * out_stride, totals[t]);
}

VEC_INLINE void unpack_as(group_cursor *cursor, size_t groups, panel_group *panel,
                          qw_coding coding) {
    group_cursor c = *cursor;
    for (panel_group *out = panel; out < panel + groups; out++, next_group(&c, coding)) {
        prefetch_group(&c, coding);
        UNROLLED
        for (size_t q = 0; q < QW_GROUP_QUADS; q++)
            out->quads[q] = load_quad(coding, c.codes, q, 0, false);
        out->scales = load_scales(&c, coding, 1, 0, 0);
    }
    *cursor = c;
}

static void unpack(group_cursor *c, size_t groups, panel_group *panel) {
    switch (c->layout.coding) {
    case QW_INT2: unpack_as(c, groups, panel, QW_INT2); break;
    case QW_INT3: unpack_as(c, groups, panel, QW_INT3); break;
    case QW_INT4: unpack_as(c, groups, panel, QW_INT4); break;
    case QW_INT5: unpack_as(c, groups, panel, QW_INT5); break;
    case QW_INT6: unpack_as(c, groups, panel, QW_INT6); break;
    case QW_INT8: unpack_as(c, groups, panel, QW_INT8); break;
    case QW_BYTE6: unpack_as(c, groups, panel, QW_BYTE6); break;
    default: unpack_as(c, groups, panel, QW_TABLE4);
    }
    KEEP_IN_MEMORY(panel); /* GCC's tile loads do not say that they read memory. */
}

/* Multiplies the first `tokens`, at least one block. The last block may overlap the one before.
 * The tile configuration belongs to the thread, so each call sets it and releases it. */
static void tile_product(const qw_product *p, size_t tokens) {
    panel_group panel[PANEL_GROUPS];
    size_t groups = p->cols / QW_GROUP_COLS;
    group_cursor c = first_group(p);
    _tile_loadconfig(&TILE_SHAPES);
    for (size_t first = 0; first < groups; first += PANEL_GROUPS) {
        operands o = {panel, qw_min(PANEL_GROUPS, groups - first), NULL, p->input_stride};
        unpack(&c, o.groups, panel);
        for (size_t done = 0; done < tokens; done += BLOCK_TOKENS) {
            size_t t = qw_min(done, tokens - BLOCK_TOKENS);
            o.x = (const qw_input_group *)p->input + t * p->input_stride + first;
            block_product(o, p->out + t * p->out_stride, p->out_stride, p->accumulate || first > 0,
                          done - t);
        }
    }
    _tile_release();
}

static void integer_product(const qw_product *p) {
    /* With a scale per 16 columns, a tile product saves too little to pay for storing its sums. */
    bool pays = p->tokens >= BLOCK_TOKENS && !qw_scaling_splits_groups(p->layout.scaling);
    if (pays && qw_coding_has_levels(p->layout.coding)) {
        expanded_product(p, integer_product);
        return;
    }
    size_t tail = p->tokens % BLOCK_TOKENS;
    size_t tiled = !pays ? 0 : tail < MIN_TAIL_TOKENS ? p->tokens - tail : p->tokens;
    if (tiled > 0) tile_product(p, tiled);
    if (tiled == p->tokens) return;
    qw_product rest = *p;
    rest.input = (const qw_input_group *)p->input + tiled * p->input_stride;
    rest.out += tiled * p->out_stride;
    rest.tokens -= tiled;
    qw_kernels_avx512.integer_product(&rest);
}

const qw_kernels qw_kernels_amx = {"amx", integer_product, FLOAT_KERNELS};
