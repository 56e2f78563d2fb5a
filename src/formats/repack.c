#include "formats/repack.h"

/* Always inlined, and unrolled, so that every shift is a constant. */
__attribute__((always_inline)) static inline void
mlx_group(unsigned bits, qw_coding coding, qw_byte_rows codes, size_t group, uint8_t *out) {
    qw_quad words[8];
    qw_quad quads[QW_GROUP_QUADS];
    uint32_t two_codes = (1U << 2 * bits) - 1;
    uint32_t even_codes = ((1U << bits) - 1) * 0x00010001;
    qw_byte_rows_gather(codes, group * bits * 4, bits, words);
#pragma GCC unroll 8
    for (unsigned q = 0; q < QW_GROUP_QUADS; q++) {
        unsigned word = q * 4 * bits / 32;
        unsigned shift = q * 4 * bits % 32;
        bool straddles = shift + 4 * bits > 32;
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            uint32_t four = words[word][r] >> shift;
            if (straddles) four |= words[word + 1][r] << (32 - shift);
            uint32_t pairs = (four & two_codes) | (four >> 2 * bits & two_codes) << 16;
            quads[q][r] = (pairs & even_codes) | (pairs >> bits & even_codes) << 8;
        }
    }
    qw_group_put_quads(coding, quads, out);
}

/* A faster mlx_group for 4 bits. Two swaps put a word's 8 codes in the order 0 4 1 5 2 6 3 7, which
 * is how one line of the group holds them. */
static void mlx_nibbles(qw_byte_rows codes, size_t group, uint8_t *out) {
    qw_quad lines[4];
    qw_byte_rows_gather(codes, group * 16, 4, lines);
    for (size_t line = 0; line < 4; line++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            uint32_t word = lines[line][r];
            uint32_t bytes = (word ^ word >> 8) & 0x0000ff00;
            word ^= bytes | bytes << 8;
            uint32_t nibbles = (word ^ word >> 4) & 0x00f000f0;
            lines[line][r] = word ^ (nibbles | nibbles << 4);
        }
    memcpy(out, lines, sizeof lines);
}

static void mlx_header(qw_scaling scaling, qw_byte_rows scales, qw_byte_rows offsets, size_t block,
                       uint8_t *header) {
    uint8_t *second = header + qw_header_bytes(scaling) / 2;
    if (scaling == QW_CENTRED) {
        qw_byte_rows_field(scales, block * 2, 2, header);
    } else if (scaling == QW_SCALED_E8M0) {
        qw_byte_rows_field(scales, block, 1, header);
    } else if (scaling == QW_SCALED_E4M3_16) {
        for (size_t span = 0; span < 4; span++)
            qw_byte_rows_field(scales, block * 4 + span, 1, header + span * QW_TILE_ROWS);
    } else if (scaling == QW_AFFINE_F32) {
        qw_byte_rows_field(scales, block * 4, 4, header);
        qw_byte_rows_field(offsets, block * 4, 4, second);
    } else {
        qw_byte_rows_field(scales, block * 2, 2, header);
        qw_byte_rows_field(offsets, block * 2, 2, second);
    }
}

void qw_repack_mlx(qw_layout layout, qw_byte_rows codes, qw_byte_rows scales, qw_byte_rows offsets,
                   size_t cols, uint8_t *tile) {
    size_t groups = layout.block_cols / QW_GROUP_COLS;
    for (size_t block = 0; block < cols / layout.block_cols; block++) {
        mlx_header(layout.scaling, scales, offsets, block, tile);
        tile += qw_header_bytes(layout.scaling);
        for (size_t g = block * groups; g < (block + 1) * groups; g++) {
            switch (layout.coding) {
            case QW_INT2: mlx_group(2, QW_INT2, codes, g, tile); break;
            case QW_INT3: mlx_group(3, QW_INT3, codes, g, tile); break;
            case QW_FP4:
            case QW_INT4: mlx_nibbles(codes, g, tile); break;
            case QW_INT5: mlx_group(5, QW_INT5, codes, g, tile); break;
            case QW_INT6: mlx_group(6, QW_INT6, codes, g, tile); break;
            default: mlx_group(8, QW_INT8, codes, g, tile);
            }
            tile += qw_group_bytes(layout.coding);
        }
    }
}

static void fp8_group(qw_byte_rows rows, size_t col, uint8_t *restrict out) {
    qw_quad quads[QW_GROUP_QUADS];
    qw_byte_rows_gather(rows, col, QW_GROUP_QUADS, quads);
    for (size_t c = 0; c < QW_GROUP_COLS; c++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            out[c * QW_TILE_ROWS + r] = (uint8_t)(quads[c / 4][r] >> c % 4 * 8);
}

bool qw_repack_fp8(qw_layout layout, const uint8_t *rows, qw_byte_rows scales, size_t scale_cols,
                   size_t cols, uint8_t *tile) {
    for (size_t col = 0; col < cols; col += QW_GROUP_COLS) {
        if (col % layout.block_cols == 0) {
            qw_byte_rows_field(scales, col / scale_cols * sizeof(float), sizeof(float), tile);
            tile += qw_header_bytes(QW_SCALED_F32);
        }
        fp8_group((qw_byte_rows){rows, cols}, col, tile);
        tile += qw_group_bytes(QW_FP8);
    }
    uint8_t greatest = 0;
    for (size_t i = 0; i < QW_TILE_ROWS * cols; i++) {
        uint8_t magnitude = rows[i] & 0x7f;
        greatest = magnitude > greatest ? magnitude : greatest;
    }
    return greatest != 0x7f;
}

void qw_tile_put_matrix_scale(qw_layout layout, size_t cols, float scale, uint8_t *tile) {
    const float padded[4] = {scale};
    for (size_t col = 0; col < cols; col += layout.block_cols, tile += qw_block_bytes(layout))
        memcpy(tile + QW_MATRIX_SCALE_OFFSET, padded, sizeof padded);
}

static bool byte_scales_are_finite(qw_layout layout, size_t cols, const uint8_t *tile) {
    enum { E4M3_NAN = 0x7f, E8M0_OVERFLOW = 253 }; /* FP4's greatest value is 6. */
    bool exponents = layout.scaling == QW_SCALED_E8M0;
    size_t count = exponents ? QW_TILE_ROWS : QW_MATRIX_SCALE_OFFSET;
    uint8_t mask = exponents ? 0xff : 0x7f;
    uint8_t greatest = 0;
    for (size_t col = 0; col < cols; col += layout.block_cols, tile += qw_block_bytes(layout))
        for (size_t i = 0; i < count; i++) {
            uint8_t magnitude = tile[i] & mask;
            greatest = magnitude > greatest ? magnitude : greatest;
        }
    return greatest < (exponents ? E8M0_OVERFLOW : E4M3_NAN);
}

bool qw_tile_is_finite(qw_layout layout, size_t cols, const uint8_t *tile) {
    if (layout.coding == QW_FP4) return byte_scales_are_finite(layout, cols, tile);
    qw_scaling scaling = layout.scaling;
    bool centred = qw_scaling_is_centred(scaling);
    size_t float_bytes = centred ? 32 : scaling == QW_AFFINE_F32 ? 128 : 64;
    /* NaN and infinity have an exponent of all ones, so adding one to it carries into the sign bit.
     */
    uint32_t signs = 0x80008000;
    uint32_t ones = scaling == QW_AFFINE_BF16 ? 0x00800080 : 0x04000400;
    if (scaling == QW_SCALED_F32 || scaling == QW_AFFINE_F32) {
        signs = 0x80000000;
        ones = 0x00800000;
    }
    size_t block_bytes = qw_block_bytes(layout);
    uint32_t carries = 0;
    for (size_t col = 0; col < cols; col += layout.block_cols, tile += block_bytes)
        for (size_t at = 0; at < float_bytes; at += sizeof carries) {
            uint32_t word = 0;
            memcpy(&word, tile + at, sizeof word);
            carries |= (word & ~signs) + ones;
        }
    return (carries & signs) == 0;
}
