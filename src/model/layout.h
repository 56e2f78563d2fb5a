/* layout.h: the packed layouts that kernels read, on every back end. Each type of tensor in a file
 * is repacked into one of them without changing a value: weight = scale * code + offset.
 *
 * A matrix is a run of tiles of 16 rows; the last is padded with zero rows. Rows lie side by side
 * in a tile, so a kernel gets 16 outputs in one vector and never sums across lanes. A tile is a run
 * of blocks. A block is a header, which the scaling describes, and then groups of 32 columns, which
 * the coding describes. Kernels treat the two apart, so they need not know every combination. */
#pragma once
#include "base/common.h"

enum {
    QW_TILE_ROWS = 16,
    QW_GROUP_COLS = 32,
    QW_GROUP_QUADS = QW_GROUP_COLS / 4,
    QW_QUAD_BYTES = QW_TILE_ROWS * 4,
    QW_NESTED_COLS = 256, /* The columns of a block with a nested scaling. */
};

/* A group of floats is [column][16 rows].
 *
 * A group of integers is 8 quads of [16 rows][4 columns], which is what dot-product instructions
 * take. The unsigned codes are split into planes of 8, 4, 2 or 1 bits, low bits first: 3 bits are
 * 2 + 1, 5 are 4 + 1, and 6 are 4 + 2. A plane of w bits is w lines of 64 bytes, shaped like a
 * quad; quad q is in line q * w / 8, at bit q * w % 8 of each byte. */
typedef enum {
    QW_F32,
    QW_F16,
    QW_BF16,
    QW_FP8, /* E4M3, never NaN. */
    QW_INT2,
    QW_INT3,
    QW_INT4,
    QW_INT5,
    QW_INT6,
    QW_INT8,
    QW_TABLE4, /* 4 bits, which index QW_CODE_TABLE for a code of 8. */
    QW_BYTE6,  /* 6 bits in a plane of 8. No matrix is held in it; the CPU expands others to it. */
    /* codebook.h describes the rest. Digests depend on these numbers, so new ones go last. */
    QW_FP4,   /* E2M1 */
    QW_SIGNS, /* 1 or -1 */
    QW_TRITS, /* 1, 0 or -1 */
    QW_IQ1,
    QW_IQ2_XXS,
    QW_IQ2_XS,
    QW_IQ2_S,
    QW_IQ3_XXS,
    QW_IQ3_S,
} qw_coding;

/* The levels of GGUF's IQ4 types, plus 128. */
#define QW_CODE_TABLE 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241

/* Every field of a header has 16 values, one per row. "Centred" has no offsets of its own: the code
 * in the middle of the range stands for 0. "Nested" has a binary16 scale (and offset) per block,
 * and small integers that multiply them for each span of 32 or 16 columns. */
typedef enum {
    QW_UNSCALED,          /* No header. */
    QW_SCALED_F32,        /* Scales; for FP8. In blocks of 32 columns, powers of two. */
    QW_CENTRED,           /* Binary16 scales. */
    QW_AFFINE_F16,        /* Scales, then offsets. */
    QW_AFFINE_BF16,       /* Likewise. */
    QW_AFFINE_F32,        /* Likewise. */
    QW_NESTED_CENTRED_32, /* Scales; per span, int8 factors. */
    QW_NESTED_AFFINE_32,  /* Scales, offsets; per span, int8 factors for the one, then the other. */
    QW_NESTED_CENTRED_16, /* Scales; per span, int8 factors. With 3 or 6 bits. */
    QW_NESTED_AFFINE_16,  /* Scales, offsets; per span, both factors as low and high nibbles. With 2
                           * bits. */
    /* The rest are centred. */
    QW_NESTED_ODD_32,  /* Scales; per two spans, nibbles n for factors of 2 n + 1, the low first. */
    QW_NESTED_ODD_16,  /* Likewise. */
    QW_SCALED_E8M0,    /* Powers of two, as exponents with a bias of 127. Blocks of 32 columns. */
    QW_SCALED_E4M3_16, /* Per span, FP8 scales; then one float that multiplies all rows, padded to
                        * 16 bytes. Blocks of 64 columns. */
    QW_CENTRED_F32,    /* Float scales. Only for what the CPU expands, like the next. */
    QW_CENTRED_F32_16, /* Per span, float scales. */
} qw_scaling;

enum { QW_MATRIX_SCALE_OFFSET = 64 }; /* Of that float in a header of QW_SCALED_E4M3_16. */

typedef struct {
    qw_coding coding;
    qw_scaling scaling;
    uint32_t block_cols; /* 32, 64, 128 or 256; it divides the matrix's columns. */
} qw_layout;

QW_INLINE bool qw_coding_is_integer(qw_coding coding) {
    return coding >= QW_INT2;
}

QW_CONSTEXPR bool qw_coding_has_levels(qw_coding coding) {
    return coding >= QW_FP4;
}

/* Of a code in memory; for a coding with levels, of the nibble that it unpacks to. */
QW_CONSTEXPR unsigned qw_coding_bits(qw_coding coding) {
    if (qw_coding_has_levels(coding)) return 4;
    switch (coding) {
    case QW_F32: return 32;
    case QW_F16:
    case QW_BF16: return 16;
    case QW_FP8:
    case QW_BYTE6:
    case QW_INT8: return 8;
    case QW_TABLE4: return 4;
    default: return 2 + (unsigned)(coding - QW_INT2);
    }
}

/* Of an integer coding: the bits of its first plane. The rest, if any, are in a second one. */
QW_INLINE unsigned qw_coding_low_bits(qw_coding coding) {
    unsigned bits = qw_coding_bits(coding);
    return bits == 8 ? 8 : bits >= 4 ? 4 : 2;
}

/* The code that stands for 0 under a centred scaling. */
QW_CONSTEXPR int qw_coding_centre(qw_coding coding) {
    if (coding == QW_TABLE4 || (coding >= QW_IQ2_XXS && coding <= QW_IQ2_S)) return 128;
    return coding >= QW_BYTE6 ? 32 : 1 << (qw_coding_bits(coding) - 1);
}

/* The CPU expands a coding with levels to this before it multiplies. */
QW_INLINE qw_coding qw_expanded_coding(qw_coding coding) {
    return qw_coding_centre(coding) == qw_coding_centre(QW_BYTE6) ? QW_BYTE6 : QW_INT8;
}

/* Of a coding after QW_FP4: its plane of signs, its runs of indices, and the words of each run. */
typedef struct {
    unsigned sign_bytes, runs, words;
} qw_group_parts;

QW_CONSTEXPR qw_group_parts qw_group_parts_of(qw_coding coding) {
    qw_group_parts parts = {QW_QUAD_BYTES, 2, 0};
    if (coding == QW_TRITS || coding == QW_IQ1) parts.sign_bytes = 0;
    if (coding <= QW_SIGNS) parts.runs = 0;
    if (coding >= QW_IQ3_XXS) parts.runs = 4;
    if (coding == QW_IQ2_XS || coding == QW_IQ3_S) parts.words = 1;
    if (coding == QW_IQ2_S) parts.words = 2;
    if (coding == QW_IQ1) parts.words = 4;
    if (coding == QW_TRITS) parts.words = 5;
    return parts;
}

QW_CONSTEXPR size_t qw_group_bytes(qw_coding coding) {
    if (coding <= QW_FP4) return (size_t)QW_TILE_ROWS * QW_GROUP_COLS / 8 * qw_coding_bits(coding);
    qw_group_parts parts = qw_group_parts_of(coding);
    return parts.sign_bytes + parts.runs * (2 * QW_TILE_ROWS + 4 * parts.words);
}

QW_CONSTEXPR bool qw_scaling_is_centred(qw_scaling scaling) {
    return scaling == QW_CENTRED || scaling == QW_NESTED_CENTRED_32 ||
           scaling == QW_NESTED_CENTRED_16 || scaling >= QW_NESTED_ODD_32;
}

QW_CONSTEXPR bool qw_scaling_is_nested(qw_scaling scaling) {
    return scaling >= QW_NESTED_CENTRED_32 && scaling <= QW_NESTED_ODD_16;
}

QW_CONSTEXPR bool qw_scaling_is_odd(qw_scaling scaling) {
    return scaling == QW_NESTED_ODD_32 || scaling == QW_NESTED_ODD_16;
}

QW_CONSTEXPR bool qw_scaling_is_affine(qw_scaling scaling) {
    return scaling >= QW_AFFINE_F16 && !qw_scaling_is_centred(scaling);
}

/* Whether each half of a group has a scale of its own. */
QW_CONSTEXPR bool qw_scaling_splits_groups(qw_scaling scaling) {
    return scaling == QW_NESTED_CENTRED_16 || scaling == QW_NESTED_AFFINE_16 ||
           scaling == QW_NESTED_ODD_16 || scaling == QW_SCALED_E4M3_16 ||
           scaling == QW_CENTRED_F32_16;
}

QW_INLINE size_t qw_header_bytes(qw_scaling scaling) {
    switch (scaling) {
    case QW_UNSCALED: return 0;
    case QW_SCALED_E8M0: return 16;
    case QW_CENTRED: return 32;
    case QW_CENTRED_F32:
    case QW_SCALED_F32:
    case QW_AFFINE_F16:
    case QW_AFFINE_BF16: return 64;
    case QW_SCALED_E4M3_16: return QW_MATRIX_SCALE_OFFSET + 16;
    case QW_CENTRED_F32_16:
    case QW_AFFINE_F32: return 128;
    case QW_NESTED_ODD_32: return 32 + 64;
    case QW_NESTED_ODD_16:
    case QW_NESTED_CENTRED_32: return 32 + 128;
    case QW_NESTED_CENTRED_16: return 32 + 256;
    default: return 64 + 256;
    }
}

/* Under a nested scaling: where in the header the factors of a column's span start. */
QW_INLINE size_t qw_factors_offset(qw_scaling scaling, size_t col) {
    switch (scaling) {
    case QW_NESTED_ODD_32: return 32 + col / 64 * 16;
    case QW_NESTED_ODD_16:
    case QW_NESTED_CENTRED_32: return 32 + col / 32 * 16;
    case QW_NESTED_AFFINE_32: return 64 + col / 32 * 32;
    case QW_NESTED_CENTRED_16: return 32 + col / 16 * 16;
    default: return 64 + col / 16 * 16;
    }
}

/* Under an odd scaling: where in those bytes the span's nibbles start. */
QW_INLINE unsigned qw_factor_shift(qw_scaling scaling, size_t col) {
    return col & (scaling == QW_NESTED_ODD_32 ? 32 : 16) ? 4 : 0;
}

QW_INLINE size_t qw_block_bytes(qw_layout layout) {
    return qw_header_bytes(layout.scaling) +
           layout.block_cols / QW_GROUP_COLS * qw_group_bytes(layout.coding);
}

QW_INLINE size_t qw_tile_bytes(qw_layout layout, size_t cols) {
    return cols / layout.block_cols * qw_block_bytes(layout);
}

/* F32, F16 or BF16 as they are, or integers with a centred scale per group. */
QW_INLINE qw_layout qw_plain_layout(qw_coding coding) {
    qw_layout layout = {coding, qw_coding_is_integer(coding) ? QW_CENTRED : QW_UNSCALED,
                        QW_GROUP_COLS};
    return layout;
}

QW_INLINE bool qw_layout_equal(qw_layout a, qw_layout b) {
    return a.coding == b.coding && a.scaling == b.scaling && a.block_cols == b.block_cols;
}
