/* expand.h: the integer product for the codings of codebook.h. Include it after a vec_*.h that has
 * `uints`.
 *
 * A few blocks at a time are expanded to a byte per code and a float per scale, in the first-level
 * cache, and the instruction set's own kernel multiplies those. Every token passes over the same
 * expansion, so a codebook is read once however many there are. */
#pragma once
#include "backend/cpu/integer_kernels.h"
#include "backend/cpu/spread_entries.h"

enum {
    SLAB_GROUPS = QW_NESTED_COLS / QW_GROUP_COLS, /* Whole blocks of any layout. */
    /* With this many tokens or fewer, memory bounds the product. Expanding one slab at a time then
     * keeps prefetches going. More tokens share longer runs of the kernel. */
    FEW_TOKENS = 8,
    MOST_SLABS = 4, /* Expanded, they take 20 KiB. */
    MAX_RUNS = 4,
    ROW_PARTS = QW_QUAD_BYTES / sizeof(uints), /* The registers that a word for each row takes. */
    EACH_BYTE = 0x01010101,
};

/* For each row, the two entries of its run; see `spread_pairs`. */
typedef uint32_t group_entries[MAX_RUNS][QW_TILE_ROWS];

VEC_INLINE uints load_uints(const void *line, size_t part) {
    uints out;
    memcpy(&out, (const char *)line + part * sizeof out, sizeof out);
    return out;
}

/* Whether a run's entries come as the halves of words, and not as spread pairs. */
VEC_INLINE bool gives_halves(qw_coding coding) {
#ifdef VEC_LOOKS_UP_ENTRIES
    return true;
#else
    return coding == QW_TRITS;
#endif
}

VEC_INLINE uints spread_pairs(qw_coding coding, uints entries) {
    if (!gives_halves(coding)) return entries;
    uints exchanged = (entries >> 12 ^ entries) & 0xf0f0;
    return entries ^ exchanged ^ exchanged << 12;
}

/* Gives each row's two indices as the halves of a word. */
VEC_INLINE void join_indices(unsigned bits, const uint8_t *low, const uint32_t *high,
                             uint32_t out[QW_TILE_ROWS]) {
    typedef uint16_t shorts __attribute__((vector_size(32)));
    const shorts own_bits = {1,   2,   4,    8,    16,   32,   64,    128,
                             256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    UNROLLED
    for (size_t half = 0; half < 2; half++) {
        shorts indices;
        UNROLLED
        for (size_t i = 0; i < 16; i++) indices[i] = low[16 * half + i];
        UNROLLED
        for (unsigned bit = 8; bit < bits; bit++) {
            uint16_t word = (uint16_t)(high[bit - 8] >> 16 * half);
            indices |= (shorts)((own_bits & word) == own_bits) & (uint16_t)(1U << bit);
        }
        memcpy(out + 8 * half, &indices, sizeof indices);
    }
}

VEC_INLINE void look_up_run(qw_coding coding, const uint8_t *group, unsigned run,
                            uint32_t *restrict entries) {
    qw_codebook book = qw_codebook_of(coding);
    const uint8_t *low = group + qw_run_bytes_offset(coding, run);
    uint32_t high[QW_TRITS_BITS - 8] = {0};
    UNROLLED
    for (unsigned bit = 8; bit < book.index_bits; bit++)
        high[bit - 8] = qw_run_word(coding, group, run, bit - 8);
#ifdef VEC_LOOKS_UP_ENTRIES
    if (coding != QW_TRITS) {
        look_up_entries(qw_codebook_entries + book.first_entry, book.index_bits, low, high,
                        entries);
        return;
    }
#endif
    uint32_t indices[QW_TILE_ROWS];
    if (book.index_bits > 8) join_indices(book.index_bits, low, high, indices);
    if (coding == QW_TRITS) {
        VECTORIZED
        for (size_t r = 0; r < QW_TILE_ROWS; r++) entries[r] = qw_trits_entries(indices[r]);
        return;
    }
    if (book.index_bits > 8) KEEP_IN_MEMORY(indices);
    uint32_t(*table)[2] = qw_spread_entries + book.first_entry;
    /* Volatile, or the compiler inserts each entry into a vector, which takes longer. */
    volatile uint32_t *out = entries;
    const uint8_t *in = book.index_bits > 8 ? (const uint8_t *)indices : low;
    size_t width = book.index_bits > 8 ? 16 : 8;
    uint64_t mask = (1U << width) - 1;
    UNROLLED
    for (size_t r = 0; r < QW_TILE_ROWS; r += 2, in += width / 2) {
        uint64_t four = 0; /* Loads bound this loop, so one brings four indices. */
        memcpy(&four, in, width / 2);
        out[r] = table[four & mask][0] | table[four >> width & mask][1];
        out[r + 1] = table[four >> 2 * width & mask][0] | table[four >> 3 * width][1];
    }
}

/* Bit 3 of a quad's nibbles. */
VEC_INLINE uints top_bits(qw_coding coding, const uint8_t *group, unsigned quad, size_t part) {
    static const uint32_t ROW_BITS[QW_TILE_ROWS] = {
        1U << 0,  1U << 2,  1U << 4,  1U << 6,  1U << 8,  1U << 10, 1U << 12, 1U << 14,
        1U << 16, 1U << 18, 1U << 20, 1U << 22, 1U << 24, 1U << 26, 1U << 28, 1U << 30};
    if (coding == QW_TRITS) return (uints){0};
    if (coding == QW_IQ1) {
        uint32_t raised = qw_run_word(coding, group, quad / 4, 3) >> quad / 2 % 2;
        return (uints)((load_uints(ROW_BITS, part) & raised) != 0) & 8 * EACH_BYTE;
    }
    uints signs = load_uints(group, part);
    return (quad > 3 ? signs >> (quad - 3) : signs << (3 - quad)) & 8 * EACH_BYTE;
}

/* A quad with a nibble in each byte. */
VEC_INLINE uints quad_nibbles(qw_coding coding, const uint8_t *group, group_entries entries,
                              unsigned quad, size_t part) {
    if (coding == QW_FP4)
        return load_uints(group + (size_t)quad / 2 * QW_QUAD_BYTES, part) >> quad % 2 * 4 &
               15 * EACH_BYTE;
    uints top = top_bits(coding, group, quad, part);
    if (coding == QW_SIGNS) return top;
    bool octets = qw_group_parts_of(coding).runs == 2;
    unsigned index = octets ? quad / 2 : quad;
    uints fields = spread_pairs(coding, load_uints(entries[index / 2], part)) >> index % 2 * 4;
    return top | (octets ? fields >> quad % 2 * 2 & 3 * EACH_BYTE : fields & 7 * EACH_BYTE);
}

VEC_INLINE vec span_scale(const group_cursor *c, qw_coding coding, size_t span) {
    qw_scaling scaling = c->layout.scaling;
    float unit = qw_codebook_of(coding).unit;
    size_t col = c->col + span * QW_GROUP_COLS / 2;
    if (coding == QW_FP4 && scaling == QW_SCALED_E8M0) {
        float scales[QW_TILE_ROWS];
        VECTORIZED
        for (size_t r = 0; r < QW_TILE_ROWS; r++) scales[r] = qw_e8m0_to_float(c->header[r]);
        return vec_mul(vec_load(scales), vec_splat(unit));
    }
    if (coding == QW_FP4) {
        float whole = *(const float *)(c->header + QW_MATRIX_SCALE_OFFSET);
        return vec_mul(vec_load_fp8(c->header + col), vec_splat(256 * unit * whole));
    }
    vec scale = vec_load_f16((const uint16_t *)c->header);
    if (coding < QW_IQ1) return scale;
    const uint8_t *factors = c->header + qw_factors_offset(scaling, col);
    vec nibbles =
        qw_factor_shift(scaling, col) ? vec_load_nibbles(factors, 4) : vec_load_nibbles(factors, 0);
    return vec_mul(scale, vec_fma(nibbles, vec_splat(2 * unit), vec_splat(unit)));
}

/* All entries are looked up first: a vector that is loaded right after narrow stores to its bytes
 * has to wait for them. */
VEC_INLINE void expand_slab_as(group_cursor *cursor, size_t groups, uint8_t *out,
                               qw_coding coding) {
    _Alignas(CACHE_LINE_BYTES) group_entries entries[SLAB_GROUPS];
    group_cursor c = *cursor;
    for (size_t g = 0; g < groups; g++, next_group(&c, coding)) {
        prefetch_group(&c, coding);
        for (unsigned run = 0; run < qw_group_parts_of(coding).runs; run++)
            look_up_run(coding, c.codes, run, entries[g][run]);
    }
    uints codes;
    UNROLLED
    for (unsigned i = 0; i < sizeof codes / 4; i++) codes[i] = qw_codebook_codes(coding, i % 4 * 4);
    bool split = qw_scaling_splits_groups(c.layout.scaling);
    c = *cursor;
    for (size_t g = 0; g < groups; g++, next_group(&c, coding)) {
        vec_store((float *)out, span_scale(&c, coding, 0));
        if (split) vec_store((float *)out + QW_TILE_ROWS, span_scale(&c, coding, 1));
        out += qw_header_bytes(split ? QW_CENTRED_F32_16 : QW_CENTRED_F32);
        for (size_t part = 0; part < ROW_PARTS; part++) {
            uints quads[QW_GROUP_QUADS];
            UNROLLED
            for (unsigned q = 0; q < QW_GROUP_QUADS; q++)
                quads[q] = look_up_bytes(codes, quad_nibbles(coding, c.codes, entries[g], q, part));
            UNROLLED
            for (size_t q = 0; q < QW_GROUP_QUADS; q++)
                memcpy(out + q * QW_QUAD_BYTES + part * sizeof *quads, &quads[q], sizeof *quads);
        }
        out += qw_group_bytes(QW_INT8);
    }
    *cursor = c;
}

static void expand_slab(group_cursor *c, size_t groups, uint8_t *out) {
    switch (c->layout.coding) {
    case QW_FP4: expand_slab_as(c, groups, out, QW_FP4); break;
    case QW_SIGNS: expand_slab_as(c, groups, out, QW_SIGNS); break;
    case QW_TRITS: expand_slab_as(c, groups, out, QW_TRITS); break;
    case QW_IQ1: expand_slab_as(c, groups, out, QW_IQ1); break;
    case QW_IQ2_XXS: expand_slab_as(c, groups, out, QW_IQ2_XXS); break;
    case QW_IQ2_XS: expand_slab_as(c, groups, out, QW_IQ2_XS); break;
    case QW_IQ2_S: expand_slab_as(c, groups, out, QW_IQ2_S); break;
    case QW_IQ3_XXS: expand_slab_as(c, groups, out, QW_IQ3_XXS); break;
    default: expand_slab_as(c, groups, out, QW_IQ3_S);
    }
}

/* `multiply` takes the expanded layouts. A kernel resumes its sums from the output, so the bits do
 * not depend on where the columns are cut. */
static __attribute__((noinline)) void expanded_product(const qw_product *p,
                                                       void (*multiply)(const qw_product *)) {
    _Alignas(CACHE_LINE_BYTES)
        uint8_t tile[MOST_SLABS * SLAB_GROUPS * (2 + QW_GROUP_QUADS) * QW_QUAD_BYTES];
    qw_product part = *p;
    part.tile = tile;
    part.layout = (qw_layout){qw_expanded_coding(p->layout.coding),
                              qw_scaling_splits_groups(p->layout.scaling) ? QW_CENTRED_F32_16
                                                                          : QW_CENTRED_F32,
                              QW_GROUP_COLS};
    size_t group_bytes = qw_block_bytes(part.layout);
    size_t groups = p->cols / QW_GROUP_COLS;
    size_t step = p->tokens <= FEW_TOKENS ? SLAB_GROUPS : MOST_SLABS * SLAB_GROUPS;
    group_cursor c = first_group(p);
    for (size_t first = 0; first < groups; first += step) {
        size_t count = qw_min(step, groups - first);
        for (size_t g = 0; g < count; g += SLAB_GROUPS)
            expand_slab(&c, qw_min(SLAB_GROUPS, count - g), tile + g * group_bytes);
        part.cols = count * QW_GROUP_COLS;
        part.input = (const qw_input_group *)p->input + first;
        multiply(&part);
        part.accumulate = true;
    }
}

/* Defines integer_product from `kernel(product, coding, spans)`, inlined with constants. */
#define DEFINE_INTEGER_PRODUCT(kernel)                                                             \
    static __attribute__((noinline)) void byte_product(const qw_product *p) {                      \
        bool split = qw_scaling_splits_groups(p->layout.scaling);                                  \
        if (p->layout.coding == QW_BYTE6)                                                          \
            split ? kernel(p, QW_BYTE6, 2) : kernel(p, QW_BYTE6, 1);                               \
        else                                                                                       \
            split ? kernel(p, QW_INT8, 2) : kernel(p, QW_INT8, 1);                                 \
    }                                                                                              \
    static void integer_product(const qw_product *p) {                                             \
        bool split = qw_scaling_splits_groups(p->layout.scaling);                                  \
        switch (p->layout.coding) {                                                                \
        case QW_INT2: split ? kernel(p, QW_INT2, 2) : kernel(p, QW_INT2, 1); break;                \
        case QW_INT3: split ? kernel(p, QW_INT3, 2) : kernel(p, QW_INT3, 1); break;                \
        case QW_INT4: kernel(p, QW_INT4, 1); break;                                                \
        case QW_INT5: kernel(p, QW_INT5, 1); break;                                                \
        case QW_INT6: split ? kernel(p, QW_INT6, 2) : kernel(p, QW_INT6, 1); break;                \
        case QW_TABLE4: kernel(p, QW_TABLE4, 1); break;                                            \
        case QW_INT8:                                                                              \
        case QW_BYTE6: byte_product(p); break;                                                     \
        default: expanded_product(p, byte_product);                                                \
        }                                                                                          \
    }
