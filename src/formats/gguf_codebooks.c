/* The comment on each type's function lists the fields of the file's block, with their bytes. */
#include "formats/gguf_codebooks.h"

#include "model/codebook.h"

/* What a block says of one row of one group. */
typedef struct {
    uint32_t signs;      /* A bit per column, set if it is negative. */
    uint16_t indices[8]; /* 4 or 8 of them. */
    uint8_t factors;     /* A nibble per span. */
} row_group;

typedef row_group group_reader(const uint8_t *block, size_t group);

static inline uint32_t load(const uint8_t *bytes, size_t size) {
    uint32_t value = 0;
    memcpy(&value, bytes, size);
    return value;
}

static inline void put_signs(const row_group *rows, uint8_t *out) {
    qw_quad plane = {0};
    for (size_t q = 0; q < QW_GROUP_QUADS; q++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) /* The product moves bit i to byte i. */
            plane[r] |= ((rows[r].signs >> 4 * q & 15) * 0x00204081U & 0x01010101) << q;
    memcpy(out, plane, sizeof plane);
}

static inline void put_run(qw_coding coding, const row_group *rows, unsigned run, uint8_t *group) {
    uint16_t indices[QW_RUN_INDICES];
    for (size_t r = 0; r < QW_TILE_ROWS; r++)
        memcpy(indices + 2 * r, rows[r].indices + (size_t)2 * run, 2 * sizeof *indices);
    uint8_t *low = group + qw_run_bytes_offset(coding, run);
    for (size_t i = 0; i < QW_RUN_INDICES; i++) low[i] = (uint8_t)indices[i];
    for (size_t bit = 0; bit < qw_group_parts_of(coding).words; bit++) {
        uint32_t word = 0;
        for (size_t i = 0; i < QW_RUN_INDICES; i += 4) {
            uint64_t four = 0;
            memcpy(&four, indices + i, sizeof four);
            /* The product gathers the four bits from bit 48 on. */
            word |= (uint32_t)((four >> (8 + bit) & 0x0001000100010001) * 0x0001000200040008 >> 48)
                    << i;
        }
        memcpy(group + qw_run_words_offset(coding, run) + bit * sizeof word, &word, sizeof word);
    }
}

/* Writes all of a block but its scales. Always inlined, so that `read` is. */
__attribute__((always_inline)) static inline void put_groups(qw_layout layout, qw_byte_rows blocks,
                                                             group_reader *read, uint8_t *out) {
    qw_group_parts parts = qw_group_parts_of(layout.coding);
    uint8_t *group = out + qw_header_bytes(layout.scaling);
    for (size_t col = 0; col < layout.block_cols; col += QW_GROUP_COLS) {
        row_group rows[QW_TILE_ROWS];
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            rows[r] = read(blocks.data + r * blocks.stride, col / QW_GROUP_COLS);
        if (parts.sign_bytes) put_signs(rows, group);
        for (unsigned run = 0; run < parts.runs; run++) put_run(layout.coding, rows, run, group);
        group += qw_group_bytes(layout.coding);
        if (!qw_scaling_is_odd(layout.scaling)) continue;
        uint8_t *factors = out + qw_factors_offset(layout.scaling, col);
        bool second = qw_factor_shift(layout.scaling, col) != 0;
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            factors[r] = (uint8_t)(second ? factors[r] | rows[r].factors << 4 : rows[r].factors);
    }
}

/* The signs of 8 columns from the first 7: an even number of them is negative. */
static inline uint32_t even_signs(uint32_t seven) {
    seven &= 0x7f;
    uint32_t folded = (seven ^ seven >> 4) & 15;
    return seven | (0x6996U >> folded & 1) << 7;
}

/* A word with four such sevens, and then the group's factor. */
static inline row_group signs_and_factor(uint32_t word) {
    row_group out = {.factors = (uint8_t)(word >> 28)};
    for (size_t i = 0; i < 4; i++) out.signs |= even_signs(word >> 7 * i) << 8 * i;
    return out;
}

/* scale 2, a bit per column 16, which is set if it is positive */
static inline row_group read_q1_0(const uint8_t *block, size_t group) {
    return (row_group){.signs = ~load(block + 2 + 4 * group, 4)};
}

void qw_repack_q1_0(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    put_groups((qw_layout){QW_SIGNS, QW_CENTRED, 128}, blocks, read_q1_0, out);
}

/* Runs of 32, 16 and 4 bytes, scale 2. A byte is a binary fraction, whose digits in base 3 are the
 * codes of columns a run's length apart. */
static inline unsigned tq1_0_code(const uint8_t *block, size_t col) {
    static const uint8_t POWERS[] = {1, 3, 9, 27, 81};
    size_t byte = col < 160 ? col % 32 : col < 240 ? 32 + col % 16 : 48 + col % 4;
    size_t digit = col < 160 ? col / 32 : col < 240 ? (col - 160) / 16 : (col - 240) / 4;
    return (block[byte] * POWERS[digit] & 0xffU) * 3 >> 8;
}

static inline row_group read_tq1_0(const uint8_t *block, size_t group) {
    enum { VALUES = 6561 }; /* 3^8 */
    row_group out = {0};
    for (size_t i = 0; i < 4; i++) {
        size_t value = 0;
        for (size_t c = 0; c < 8; c++)
            value = value * 3 + tq1_0_code(block, 32 * group + 8 * i + c);
        out.indices[i] = (uint16_t)qw_div_up(value << QW_TRITS_BITS, VALUES);
    }
    return out;
}

void qw_repack_tq1_0(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 52, 2, out);
    put_groups((qw_layout){QW_TRITS, QW_CENTRED, 256}, blocks, read_tq1_0, out);
}

/* `lowered` is the file's bit that subtracts 1/8 from the entry's values, and not adds it. */
static inline uint16_t iq1_index(uint8_t low, uint32_t high, uint32_t lowered) {
    return (uint16_t)(low | (high & 7) << 8 | (~lowered & 1) << 11);
}

/* scale 2, low bytes 32; per group, 16 bits: four times 3 high bits, a factor of 3, `lowered` */
static inline row_group read_iq1_s(const uint8_t *block, size_t group) {
    uint32_t high = load(block + 34 + 2 * group, 2);
    row_group out = {.factors = high >> 12 & 7};
    for (size_t i = 0; i < 4; i++)
        out.indices[i] = iq1_index(block[2 + 4 * group + i], high >> 3 * i, high >> 15);
    return out;
}

void qw_repack_iq1_s(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    put_groups((qw_layout){QW_IQ1, QW_NESTED_ODD_32, 256}, blocks, read_iq1_s, out);
}

/* low bytes 32, a nibble per index 16: 3 high bits and `lowered`. Then four times 16 bits: four
 * factors of 3 bits, and a nibble of the scale. */
static inline row_group read_iq1_m(const uint8_t *block, size_t group) {
    uint32_t high = load(block + 32 + 2 * group, 2);
    uint32_t factors = load(block + 48 + group / 2 * 2, 2) >> group % 2 * 6;
    row_group out = {.factors = (uint8_t)((factors & 7) | (factors >> 3 & 7) << 4)};
    for (size_t i = 0; i < 4; i++)
        out.indices[i] = iq1_index(block[4 * group + i], high >> 4 * i, high >> (4 * i + 3));
    return out;
}

void qw_repack_iq1_m(qw_byte_rows blocks, uint8_t *out) {
    for (size_t r = 0; r < QW_TILE_ROWS; r++) {
        const uint8_t *last = blocks.data + r * blocks.stride + 48;
        out[2 * r] = (uint8_t)(last[1] >> 4 | (last[3] & 0xf0));
        out[2 * r + 1] = (uint8_t)(last[5] >> 4 | (last[7] & 0xf0));
    }
    put_groups((qw_layout){QW_IQ1, QW_NESTED_ODD_16, 256}, blocks, read_iq1_m, out);
}

/* scale 2; per group, indices 4, signs and factor 4 */
static inline row_group read_iq2_xxs(const uint8_t *block, size_t group) {
    row_group out = signs_and_factor(load(block + 6 + 8 * group, 4));
    for (size_t i = 0; i < 4; i++) out.indices[i] = block[2 + 8 * group + i];
    return out;
}

void qw_repack_iq2_xxs(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    put_groups((qw_layout){QW_IQ2_XXS, QW_NESTED_ODD_32, 256}, blocks, read_iq2_xxs, out);
}

/* scale 2, indices of 9 bits below 7 signs 64, factors 8 */
static inline row_group read_iq2_xs(const uint8_t *block, size_t group) {
    row_group out = {.factors = block[66 + group]};
    for (size_t i = 0; i < 4; i++) {
        uint32_t both = load(block + 2 + 8 * group + 2 * i, 2);
        out.indices[i] = both & 0x1ff;
        out.signs |= even_signs(both >> 9) << 8 * i;
    }
    return out;
}

void qw_repack_iq2_xs(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    put_groups((qw_layout){QW_IQ2_XS, QW_NESTED_ODD_16, 256}, blocks, read_iq2_xs, out);
}

/* scale 2, low bytes 32, signs 32, high bits 8, factors 8 */
static inline row_group read_iq2_s(const uint8_t *block, size_t group) {
    row_group out = {.signs = load(block + 34 + 4 * group, 4), .factors = block[74 + group]};
    for (size_t i = 0; i < 4; i++)
        out.indices[i] =
            (uint16_t)(block[2 + 4 * group + i] | (block[66 + group] >> 2 * i & 3) << 8);
    return out;
}

void qw_repack_iq2_s(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    put_groups((qw_layout){QW_IQ2_S, QW_NESTED_ODD_16, 256}, blocks, read_iq2_s, out);
}

/* scale 2, indices 64, signs and factors 32 */
static inline row_group read_iq3_xxs(const uint8_t *block, size_t group) {
    row_group out = signs_and_factor(load(block + 66 + 4 * group, 4));
    for (size_t i = 0; i < 8; i++) out.indices[i] = block[2 + 8 * group + i];
    return out;
}

void qw_repack_iq3_xxs(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    put_groups((qw_layout){QW_IQ3_XXS, QW_NESTED_ODD_32, 256}, blocks, read_iq3_xxs, out);
}

/* scale 2, low bytes 64, high bits 8, signs 32, factors 4 */
static inline row_group read_iq3_s(const uint8_t *block, size_t group) {
    row_group out = {.signs = load(block + 74 + 4 * group, 4),
                     .factors = block[106 + group / 2] >> group % 2 * 4 & 15};
    for (size_t i = 0; i < 8; i++)
        out.indices[i] = (uint16_t)(block[2 + 8 * group + i] | (block[66 + group] >> i & 1) << 8);
    return out;
}

void qw_repack_iq3_s(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    put_groups((qw_layout){QW_IQ3_S, QW_NESTED_ODD_32, 256}, blocks, read_iq3_s, out);
}
