/* The comment on each repack function lists the fields of the file's block, with their bytes. */
#include "formats/gguf_types.h"

#include "formats/gguf_codebooks.h"

enum { HALF_FIELD = 2 * QW_TILE_ROWS, NESTED_GROUPS = QW_NESTED_COLS / QW_GROUP_COLS };

#define EACH_BYTE 0x01010101U

/* Sets each code to `bits` bits of its byte in `from`. */
static inline void set_bits(qw_quad *restrict quads, qw_quad *restrict from, size_t count,
                            size_t shift, unsigned bits) {
    for (size_t q = 0; q < count; q++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            quads[q][r] = from[q][r] >> shift & ((1U << bits) - 1) * EACH_BYTE;
}

/* Puts more bits above the `low` that a group's codes have. */
static inline void add_bits(qw_quad *restrict quads, qw_quad *restrict from, size_t shift,
                            unsigned bits, unsigned low) {
    for (size_t q = 0; q < QW_GROUP_QUADS; q++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            quads[q][r] |= (from[q][r] >> shift & ((1U << bits) - 1) * EACH_BYTE) << low;
}

/* 16 bytes, with the first 16 codes in their low nibbles and the rest in their high ones. */
static inline void get_nibbles(qw_byte_rows blocks, size_t at, qw_quad *quads) {
    qw_quad words[4];
    qw_byte_rows_gather(blocks, at, 4, words);
    set_bits(quads, words, 4, 0, 4);
    set_bits(quads + 4, words, 4, 4, 4);
}

static void put_nibbles(qw_byte_rows blocks, size_t at, uint8_t *group) {
    qw_quad quads[QW_GROUP_QUADS];
    get_nibbles(blocks, at, quads);
    qw_group_put_quads(QW_INT4, quads, group);
}

/* A word with each code's fifth bit, then the nibbles. */
static void put_five_bits(qw_byte_rows blocks, size_t at, uint8_t *group) {
    qw_quad quads[QW_GROUP_QUADS];
    qw_quad fifth;
    qw_byte_rows_gather(blocks, at, 1, &fifth);
    get_nibbles(blocks, at + 4, quads);
    for (size_t q = 0; q < QW_GROUP_QUADS; q++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) /* The product moves bit i to byte i. */
            quads[q][r] |= ((fifth[r] >> 4 * q & 15) * 0x00204081U & EACH_BYTE) << 4;
    qw_group_put_quads(QW_INT5, quads, group);
}

/* scale 2, nibbles 16. IQ4_NL is the same, with its codes standing for a table's. */
static void repack_q4_0(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    put_nibbles(blocks, 2, out + HALF_FIELD);
}

/* scale 2, offset 2, nibbles 16 */
static void repack_q4_1(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    qw_byte_rows_field(blocks, 2, 2, out + HALF_FIELD);
    put_nibbles(blocks, 4, out + qw_header_bytes(QW_AFFINE_F16));
}

/* scale 2, fifth bits 4, nibbles 16 */
static void repack_q5_0(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    put_five_bits(blocks, 2, out + HALF_FIELD);
}

/* scale 2, offset 2, fifth bits 4, nibbles 16 */
static void repack_q5_1(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 2, out);
    qw_byte_rows_field(blocks, 2, 2, out + HALF_FIELD);
    put_five_bits(blocks, 4, out + qw_header_bytes(QW_AFFINE_F16));
}

/* scale 2, signed codes 32 */
static void repack_q8_0(qw_byte_rows blocks, uint8_t *out) {
    qw_quad quads[QW_GROUP_QUADS];
    qw_byte_rows_field(blocks, 0, 2, out);
    qw_byte_rows_gather(blocks, 2, QW_GROUP_QUADS, quads);
    for (size_t q = 0; q < QW_GROUP_QUADS; q++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) quads[q][r] ^= 0x80 * EACH_BYTE;
    qw_group_put_quads(QW_INT8, quads, out + HALF_FIELD);
}

/* A scale and a minimum. The file subtracts the minimum, and the layout adds its offset. */
static void put_scale_and_minimum(qw_byte_rows blocks, size_t at, uint8_t *header) {
    qw_byte_rows_field(blocks, at, 2, header);
    qw_byte_rows_field(blocks, at + 2, 2, header + HALF_FIELD);
    for (size_t r = 0; r < QW_TILE_ROWS; r++) header[HALF_FIELD + 2 * r + 1] ^= 0x80;
}

static inline uint8_t byte_of(qw_quad *words, size_t index, size_t row) {
    return (uint8_t)(words[index / 4][row] >> index % 4 * 8);
}

/* 16 bytes that already are the layout's factors, one per 16 columns. */
static void put_byte_factors(qw_byte_rows blocks, size_t at, uint8_t *restrict factors) {
    qw_quad words[4];
    qw_byte_rows_gather(blocks, at, 4, words);
    for (size_t span = 0; span < 16; span++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            factors[span * QW_TILE_ROWS + r] = byte_of(words, span, r);
}

/* factors 16, codes 64, scale 2, minimum 2. A run of 32 bytes holds four groups. */
static void repack_q2_k(qw_byte_rows blocks, uint8_t *out) {
    qw_quad low[16];
    qw_quad quads[QW_GROUP_QUADS];
    put_scale_and_minimum(blocks, 80, out);
    put_byte_factors(blocks, 0, out + qw_factors_offset(QW_NESTED_AFFINE_16, 0));
    qw_byte_rows_gather(blocks, 16, 16, low);
    out += qw_header_bytes(QW_NESTED_AFFINE_16);
    for (size_t g = 0; g < NESTED_GROUPS; g++) {
        set_bits(quads, low + g / 4 * 8, 8, g % 4 * 2, 2);
        qw_group_put_quads(QW_INT2, quads, out + g * qw_group_bytes(QW_INT2));
    }
}

/* third bits 32, low bits 64, the factors' low nibbles 8 and high bits 4, scale 2 */
static void repack_q3_k(qw_byte_rows blocks, uint8_t *out) {
    qw_quad words[27];
    qw_quad quads[QW_GROUP_QUADS];
    qw_byte_rows_field(blocks, 108, 2, out);
    qw_byte_rows_gather(blocks, 0, QW_COUNT(words), words);
    for (size_t span = 0; span < 16; span++) {
        uint8_t *factors = out + qw_factors_offset(QW_NESTED_CENTRED_16, span * 16);
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            int low = byte_of(words, 96 + span % 8, r) >> span / 8 * 4 & 15;
            int high = byte_of(words, 104 + span % 4, r) >> span / 4 * 2 & 3;
            factors[r] = (uint8_t)((low | high << 4) - 32);
        }
    }
    out += qw_header_bytes(QW_NESTED_CENTRED_16);
    for (size_t g = 0; g < NESTED_GROUPS; g++) {
        set_bits(quads, words + 8 + g / 4 * 8, 8, g % 4 * 2, 2);
        add_bits(quads, words, g, 1, 2);
        qw_group_put_quads(QW_INT3, quads, out + g * qw_group_bytes(QW_INT3));
    }
}

/* scale 2, minimum 2, factors 12. The first four groups have their 6-bit factors in bytes 0-3 and
 * those of their minimums in 4-7. The others have nibbles in 8-11, below the first bytes' top bits.
 */
static void put_six_bit_header(qw_byte_rows blocks, uint8_t *header) {
    qw_quad words[4];
    qw_quad factors[4]; /* Early scales, early minimums, late scales, late minimums. */
    put_scale_and_minimum(blocks, 0, header);
    qw_byte_rows_gather(blocks, 0, QW_COUNT(words), words);
    for (size_t field = 0; field < 2; field++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            uint32_t first = words[1 + field][r];
            factors[field][r] = first & 63 * EACH_BYTE;
            factors[2 + field][r] =
                (words[3][r] >> field * 4 & 15 * EACH_BYTE) | (first >> 2 & 48 * EACH_BYTE);
        }
    uint8_t bytes[NESTED_GROUPS][2][QW_TILE_ROWS];
    for (size_t i = 0; i < QW_COUNT(factors); i++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            for (size_t g = 0; g < 4; g++)
                bytes[i / 2 * 4 + g][i % 2][r] = ((const uint8_t *)factors[i])[r * 4 + g];
    memcpy(header + qw_factors_offset(QW_NESTED_AFFINE_32, 0), bytes, sizeof bytes);
}

/* header 16, nibbles 128. A run of 32 bytes holds two groups. */
static void repack_q4_k(qw_byte_rows blocks, uint8_t *out) {
    qw_quad low[32];
    qw_quad quads[QW_GROUP_QUADS];
    put_six_bit_header(blocks, out);
    qw_byte_rows_gather(blocks, 16, QW_COUNT(low), low);
    out += qw_header_bytes(QW_NESTED_AFFINE_32);
    for (size_t g = 0; g < NESTED_GROUPS; g++) {
        set_bits(quads, low + g / 2 * 8, 8, g % 2 * 4, 4);
        qw_group_put_quads(QW_INT4, quads, out + g * qw_group_bytes(QW_INT4));
    }
}

/* header 16, fifth bits 32, nibbles 128 */
static void repack_q5_k(qw_byte_rows blocks, uint8_t *out) {
    qw_quad words[40];
    qw_quad quads[QW_GROUP_QUADS];
    put_six_bit_header(blocks, out);
    qw_byte_rows_gather(blocks, 16, QW_COUNT(words), words);
    out += qw_header_bytes(QW_NESTED_AFFINE_32);
    for (size_t g = 0; g < NESTED_GROUPS; g++) {
        set_bits(quads, words + 8 + g / 2 * 8, 8, g % 2 * 4, 4);
        add_bits(quads, words, g, 1, 4);
        qw_group_put_quads(QW_INT5, quads, out + g * qw_group_bytes(QW_INT5));
    }
}

/* nibbles 128, high bits 64, factors 16, scale 2. A run of 64 nibble bytes holds four groups. */
static void repack_q6_k(qw_byte_rows blocks, uint8_t *out) {
    qw_quad words[48];
    qw_quad quads[QW_GROUP_QUADS];
    qw_byte_rows_field(blocks, 208, 2, out);
    put_byte_factors(blocks, 192, out + qw_factors_offset(QW_NESTED_CENTRED_16, 0));
    qw_byte_rows_gather(blocks, 0, QW_COUNT(words), words);
    out += qw_header_bytes(QW_NESTED_CENTRED_16);
    for (size_t g = 0; g < NESTED_GROUPS; g++) {
        set_bits(quads, words + g / 4 * 16 + g % 2 * 8, 8, g % 4 / 2 * 4, 4);
        add_bits(quads, words + 32 + g / 4 * 8, g % 4 * 2, 2, 4);
        qw_group_put_quads(QW_INT6, quads, out + g * qw_group_bytes(QW_INT6));
    }
}

/* scale 2, the factors' high bits 2 and low nibbles 4, then 16 bytes of nibbles per group */
static void repack_iq4_xs(qw_byte_rows blocks, uint8_t *out) {
    qw_quad words[2];
    qw_byte_rows_field(blocks, 0, 2, out);
    qw_byte_rows_gather(blocks, 0, 2, words);
    uint8_t *groups = out + qw_header_bytes(QW_NESTED_CENTRED_32);
    for (size_t g = 0; g < NESTED_GROUPS; g++) {
        uint8_t *factors = out + qw_factors_offset(QW_NESTED_CENTRED_32, g * 32);
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            uint32_t high = words[0][r] >> (16 + 2 * g) & 3;
            factors[r] = (uint8_t)((int)((words[1][r] >> 4 * g & 15) | high << 4) - 32);
        }
        put_nibbles(blocks, 8 + g * 16, groups + g * qw_group_bytes(QW_TABLE4));
    }
}

/* exponent 1, nibbles 16 */
static void repack_mxfp4(qw_byte_rows blocks, uint8_t *out) {
    qw_byte_rows_field(blocks, 0, 1, out);
    put_nibbles(blocks, 1, out + qw_header_bytes(QW_SCALED_E8M0));
}

/* scales 4, nibbles 32. A run of 8 bytes holds a span. A scale has no sign, and 0x7f stands for 0.
 */
static void repack_nvfp4(qw_byte_rows blocks, uint8_t *out) {
    qw_quad words[9];
    qw_quad quads[2 * QW_GROUP_QUADS];
    qw_byte_rows_gather(blocks, 0, QW_COUNT(words), words);
    for (size_t span = 0; span < 4; span++) {
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            uint8_t scale = byte_of(words, span, r);
            out[span * QW_TILE_ROWS + r] = scale == 0x7f ? 0 : scale & 0x7f;
        }
        set_bits(quads + 4 * span, words + 1 + 2 * span, 2, 0, 4);
        set_bits(quads + 4 * span + 2, words + 1 + 2 * span, 2, 4, 4);
    }
    out += qw_header_bytes(QW_SCALED_E4M3_16);
    qw_group_put_quads(QW_FP4, quads, out);
    qw_group_put_quads(QW_FP4, quads + QW_GROUP_QUADS, out + qw_group_bytes(QW_FP4));
}

/* TQ2_0 and Q2_0 hold scale * (code - 1). The layout's centre is 2, so it holds the equal
 * -scale * ((3 - code) - 2). */
static void put_negated_scales(qw_byte_rows blocks, size_t at, uint8_t *header) {
    qw_byte_rows_field(blocks, at, 2, header);
    for (size_t r = 0; r < QW_TILE_ROWS; r++) header[2 * r + 1] ^= 0x80;
}

static void put_reversed_codes(qw_quad *quads, size_t group, uint8_t *block) {
    for (size_t q = 0; q < QW_GROUP_QUADS; q++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) quads[q][r] ^= 3 * EACH_BYTE;
    qw_group_put_quads(QW_INT2, quads, block + HALF_FIELD + group * qw_group_bytes(QW_INT2));
}

/* codes 64, scale 2. A run of 32 bytes holds four groups. */
static void repack_tq2_0(qw_byte_rows blocks, uint8_t *out) {
    qw_quad words[16];
    qw_quad quads[QW_GROUP_QUADS];
    put_negated_scales(blocks, 64, out);
    qw_byte_rows_gather(blocks, 0, QW_COUNT(words), words);
    for (size_t g = 0; g < NESTED_GROUPS; g++) {
        set_bits(quads, words + g / 4 * 8, 8, g % 4 * 2, 2);
        put_reversed_codes(quads, g, out);
    }
}

/* scale 2, codes 16. A byte holds a quad. */
static void repack_q2_0(qw_byte_rows blocks, uint8_t *out) {
    qw_quad words[4];
    qw_quad quads[QW_GROUP_QUADS];
    put_negated_scales(blocks, 0, out);
    qw_byte_rows_gather(blocks, 2, QW_COUNT(words), words);
    for (size_t g = 0; g < 2; g++) {
        for (size_t q = 0; q < QW_GROUP_QUADS; q++)
            for (size_t r = 0; r < QW_TILE_ROWS; r++) {
                uint32_t four = byte_of(words, g * QW_GROUP_QUADS + q, r);
                quads[q][r] = (four | four << 6 | four << 12 | four << 18) & 3 * EACH_BYTE;
            }
        put_reversed_codes(quads, g, out);
    }
}

static const qw_gguf_type TYPES[] = {
    [0] = {"F32", 1, 4, {QW_F32, QW_UNSCALED, 32}},
    [1] = {"F16", 1, 2, {QW_F16, QW_UNSCALED, 32}},
    [2] = {"Q4_0", 32, 18, {QW_INT4, QW_CENTRED, 32}, repack_q4_0},
    [3] = {"Q4_1", 32, 20, {QW_INT4, QW_AFFINE_F16, 32}, repack_q4_1},
    [6] = {"Q5_0", 32, 22, {QW_INT5, QW_CENTRED, 32}, repack_q5_0},
    [7] = {"Q5_1", 32, 24, {QW_INT5, QW_AFFINE_F16, 32}, repack_q5_1},
    [8] = {"Q8_0", 32, 34, {QW_INT8, QW_CENTRED, 32}, repack_q8_0},
    [9] = {"Q8_1"},
    [10] = {"Q2_K", 256, 84, {QW_INT2, QW_NESTED_AFFINE_16, 256}, repack_q2_k},
    [11] = {"Q3_K", 256, 110, {QW_INT3, QW_NESTED_CENTRED_16, 256}, repack_q3_k},
    [12] = {"Q4_K", 256, 144, {QW_INT4, QW_NESTED_AFFINE_32, 256}, repack_q4_k},
    [13] = {"Q5_K", 256, 176, {QW_INT5, QW_NESTED_AFFINE_32, 256}, repack_q5_k},
    [14] = {"Q6_K", 256, 210, {QW_INT6, QW_NESTED_CENTRED_16, 256}, repack_q6_k},
    [15] = {"Q8_K"},
    [16] = {"IQ2_XXS", 256, 66, {QW_IQ2_XXS, QW_NESTED_ODD_32, 256}, qw_repack_iq2_xxs},
    [17] = {"IQ2_XS", 256, 74, {QW_IQ2_XS, QW_NESTED_ODD_16, 256}, qw_repack_iq2_xs},
    [18] = {"IQ3_XXS", 256, 98, {QW_IQ3_XXS, QW_NESTED_ODD_32, 256}, qw_repack_iq3_xxs},
    [19] = {"IQ1_S", 256, 50, {QW_IQ1, QW_NESTED_ODD_32, 256}, qw_repack_iq1_s},
    [20] = {"IQ4_NL", 32, 18, {QW_TABLE4, QW_CENTRED, 32}, repack_q4_0},
    [21] = {"IQ3_S", 256, 110, {QW_IQ3_S, QW_NESTED_ODD_32, 256}, qw_repack_iq3_s},
    [22] = {"IQ2_S", 256, 82, {QW_IQ2_S, QW_NESTED_ODD_16, 256}, qw_repack_iq2_s},
    [23] = {"IQ4_XS", 256, 136, {QW_TABLE4, QW_NESTED_CENTRED_32, 256}, repack_iq4_xs},
    [24] = {"I8"},
    [25] = {"I16"},
    [26] = {"I32"},
    [27] = {"I64"},
    [28] = {"F64"},
    [29] = {"IQ1_M", 256, 56, {QW_IQ1, QW_NESTED_ODD_16, 256}, qw_repack_iq1_m},
    [30] = {"BF16", 1, 2, {QW_BF16, QW_UNSCALED, 32}},
    [34] = {"TQ1_0", 256, 54, {QW_TRITS, QW_CENTRED, 256}, qw_repack_tq1_0},
    [35] = {"TQ2_0", 256, 66, {QW_INT2, QW_CENTRED, 256}, repack_tq2_0},
    [39] = {"MXFP4", 32, 17, {QW_FP4, QW_SCALED_E8M0, 32}, repack_mxfp4},
    [40] = {"NVFP4", 64, 36, {QW_FP4, QW_SCALED_E4M3_16, 64}, repack_nvfp4},
    [41] = {"Q1_0", 128, 18, {QW_SIGNS, QW_CENTRED, 128}, qw_repack_q1_0},
    [42] = {"Q2_0", 64, 18, {QW_INT2, QW_CENTRED, 64}, repack_q2_0},
    [43] = {"F8_E4M3", 1, 1, {QW_FP8, QW_SCALED_F32, 64}},
};

const qw_gguf_type *qw_gguf_type_of(uint32_t number) {
    return number < QW_COUNT(TYPES) && TYPES[number].name ? &TYPES[number] : NULL;
}

const qw_gguf_type *qw_gguf_type_named(const char *name) {
    for (size_t i = 0; i < QW_COUNT(TYPES); i++)
        if (TYPES[i].bytes && strcmp(name, TYPES[i].name) == 0) return &TYPES[i];
    return NULL;
}
