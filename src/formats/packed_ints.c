/* A tile is first rewritten as rows in MLX's affine layout, with offset = -scale * zero point. */
#include "formats/packed_ints.h"

#include <math.h>

#define HALF_MAX 65504.0F
enum { WORD_BYTES = 4, AWQ_WORD_ROWS = 8, HALF_INFINITY = 0x7c00 };

bool qw_int_scheme_equal(qw_int_scheme a, qw_int_scheme b) {
    return a.packing == b.packing && a.zero_bias == b.zero_bias && a.symmetric == b.symmetric &&
           a.bits == b.bits && a.group_cols == b.group_cols;
}

qw_layout qw_int_scheme_layout(qw_int_scheme scheme, qw_coding scale_type) {
    qw_coding coding = scheme.bits == 4 ? QW_INT4 : QW_INT8;
    uint32_t cols = scheme.group_cols % 128 == 0 ? 128 : scheme.group_cols % 64 == 0 ? 64 : 32;
    /* A 16-bit scale times a power of two fits 16 bits. Times another zero point it may not. */
    if (!scheme.symmetric || scale_type == QW_F32) return (qw_layout){coding, QW_AFFINE_F32, cols};
    if (scale_type == QW_BF16) return (qw_layout){coding, QW_AFFINE_BF16, cols};
    return (qw_layout){coding, cols == QW_GROUP_COLS ? QW_CENTRED : QW_AFFINE_F16, cols};
}

/* One of a matrix's three arrays, as the file holds it. */
typedef struct {
    qw_file_place place;
    size_t item_bytes, rows_per_item;
    size_t col_items;
} stored_array;

static qw_status read_array(const qw_catalog *catalog, const qw_int_rows *rows, size_t count,
                            stored_array stored, qw_int_array *out, qw_error *err) {
    size_t first_bytes = rows->first_row / stored.rows_per_item * stored.item_bytes;
    size_t run_bytes = qw_div_up(count, stored.rows_per_item) * stored.item_bytes;
    size_t line_bytes = qw_div_up(rows->matrix.rows, stored.rows_per_item) * stored.item_bytes;
    size_t lines = stored.col_items;
    bool transposed = rows->matrix.scheme.packing != QW_PACKING_COMPRESSED_TENSORS;
    *out = (qw_int_array){.rows_per_item = stored.rows_per_item,
                          .row_stride = stored.item_bytes * (transposed ? 1 : lines),
                          .col_stride = transposed ? run_bytes : stored.item_bytes};
    QW_TRY(qw_pages_alloc(lines * run_bytes, &out->memory, err));
    char *data = out->memory.data;
    if (!transposed || run_bytes == line_bytes)
        return qw_catalog_read(catalog, stored.place, first_bytes * lines, run_bytes * lines, data,
                               err);
    for (size_t i = 0; i < lines; i++)
        QW_TRY(qw_catalog_read(catalog, stored.place, i * line_bytes + first_bytes, run_bytes,
                               data + i * run_bytes, err));
    return QW_OK;
}

qw_status qw_int_rows_read(const qw_catalog *catalog, const qw_int_matrix *matrix, size_t first_row,
                           size_t count, qw_int_rows *out, qw_error *err) {
    qw_int_scheme scheme = matrix->scheme;
    qw_matrix_place place = matrix->place;
    size_t per_word = 32 / scheme.bits;
    size_t groups = matrix->cols / scheme.group_cols;
    bool awq = scheme.packing == QW_PACKING_AWQ;
    stored_array codes = {place.values, WORD_BYTES, awq ? per_word : 1,
                          matrix->cols / (awq ? 1 : per_word)};
    stored_array scales = {place.scales, qw_coding_bits(place.scale_type) / 8, 1, groups};
    stored_array zeros = {place.offsets, WORD_BYTES, per_word, groups};
    *out = (qw_int_rows){.matrix = *matrix, .first_row = first_row};
    qw_status st = read_array(catalog, out, count, codes, &out->codes, err);
    if (st == QW_OK) st = read_array(catalog, out, count, scales, &out->scales, err);
    if (st == QW_OK && !(scheme.symmetric && scheme.packing == QW_PACKING_COMPRESSED_TENSORS))
        st = read_array(catalog, out, count, zeros, &out->zeros, err);
    if (st != QW_OK) qw_int_rows_free(out);
    return st;
}

void qw_int_rows_free(qw_int_rows *rows) {
    qw_pages_free(&rows->codes.memory);
    qw_pages_free(&rows->zeros.memory);
    qw_pages_free(&rows->scales.memory);
}

/* `row` counts from the first that was read. */
static const uint8_t *item_at(const qw_int_array *array, size_t row, size_t col_item) {
    return (const uint8_t *)array->memory.data + row / array->rows_per_item * array->row_stride +
           col_item * array->col_stride;
}

static uint32_t load_word(const uint8_t *bytes) {
    uint32_t word = 0;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Which nibble of one of AWQ's words holds a row. */
static size_t awq_nibble(size_t row) {
    return row % AWQ_WORD_ROWS / 2 + row % 2 * 4;
}

/* Transposes 8 words as a square of nibbles, by swapping blocks of 4, 2 and 1. */
static void transpose_nibbles(uint32_t words[AWQ_WORD_ROWS]) {
    static const uint32_t LOW_BLOCKS[] = {[1] = 0x0f0f0f0f, [2] = 0x00ff00ff, [4] = 0x0000ffff};
#pragma GCC unroll 3
    for (size_t size = 4; size > 0; size /= 2)
#pragma GCC unroll 8
        for (size_t i = 0; i < AWQ_WORD_ROWS; i++) {
            if (i & size) continue;
            uint32_t differing = (words[i] >> 4 * size ^ words[i + size]) & LOW_BLOCKS[size];
            words[i] ^= differing << 4 * size;
            words[i + size] ^= differing;
        }
}

/* Fills out[row][words]. */
static void gather_awq_codes(const qw_int_array *codes, size_t first, size_t count, size_t words,
                             uint32_t *out) {
    for (size_t row = 0; row < count; row += AWQ_WORD_ROWS) {
        const uint8_t *from = item_at(codes, first + row, 0);
        for (size_t word = 0; word < words; word++) {
            uint32_t square[AWQ_WORD_ROWS];
            for (size_t c = 0; c < AWQ_WORD_ROWS; c++, from += codes->col_stride)
                square[c] = load_word(from);
            transpose_nibbles(square);
            for (size_t r = 0; r < qw_min(AWQ_WORD_ROWS, count - row); r++)
                out[(row + r) * words + word] = square[awq_nibble(r)];
        }
    }
}

static void gather_codes(const qw_int_array *codes, size_t first, size_t count, size_t words,
                         uint32_t *out) {
    const uint8_t *from = item_at(codes, first, 0);
    for (size_t word = 0; word < words; word++, from += codes->col_stride)
        for (size_t r = 0; r < count; r++)
            out[r * words + word] = load_word(from + r * codes->row_stride);
}

static unsigned zero_point(const qw_int_rows *rows, size_t row, size_t group) {
    qw_int_scheme scheme = rows->matrix.scheme;
    if (!rows->zeros.memory.data) return 1U << (scheme.bits - 1);
    size_t field =
        scheme.packing == QW_PACKING_AWQ ? awq_nibble(row) : row % rows->zeros.rows_per_item;
    uint32_t word = load_word(item_at(&rows->zeros, row, group));
    return (word >> field * scheme.bits & ((1U << scheme.bits) - 1)) + scheme.zero_bias;
}

static void store_float(qw_coding type, float value, uint8_t *values, size_t index) {
    if (type == QW_F32)
        ((float *)values)[index] = value;
    else if (type == QW_F16 && !(fabsf(value) <= HALF_MAX))
        ((uint16_t *)values)[index] = HALF_INFINITY; /* The reader refuses it. */
    else
        ((uint16_t *)values)[index] =
            type == QW_F16 ? qw_half_from_float(value) : qw_bf16_from_float(value);
}

bool qw_int_rows_repack(const qw_int_rows *rows, size_t first, size_t count, qw_layout layout,
                        uint8_t *scratch, uint8_t *tile) {
    qw_int_scheme scheme = rows->matrix.scheme;
    qw_coding stored_type = rows->matrix.place.scale_type;
    qw_coding type = layout.scaling == QW_AFFINE_F32 ? QW_F32 : stored_type;
    size_t words = rows->matrix.cols * scheme.bits / 32;
    size_t blocks = rows->matrix.cols / layout.block_cols;
    size_t scale_bytes = blocks * qw_coding_bits(type) / 8;
    uint8_t *scales = scratch + QW_TILE_ROWS * words * WORD_BYTES;
    uint8_t *offsets = scales + QW_TILE_ROWS * scale_bytes;
    if (count < QW_TILE_ROWS)
        memset(scratch, 0, QW_TILE_ROWS * (words * WORD_BYTES + 2 * scale_bytes));
    first -= rows->first_row;
    (scheme.packing == QW_PACKING_AWQ ? gather_awq_codes : gather_codes)(
        &rows->codes, first, count, words, (uint32_t *)scratch);
    bool centred = true;
    for (size_t block = 0; block < blocks; block++) {
        size_t group = block * layout.block_cols / scheme.group_cols;
        for (size_t r = 0; r < count; r++) {
            const uint8_t *stored = item_at(&rows->scales, first + r, group);
            float scale = stored_type == QW_F32   ? *(const float *)stored
                          : stored_type == QW_F16 ? qw_half_to_float(*(const qw_half *)stored)
                                                  : qw_bf16_to_float(*(const uint16_t *)stored);
            unsigned zero = zero_point(rows, first + r, group);
            centred &= zero == 1U << (scheme.bits - 1);
            store_float(type, scale, scales, r * blocks + block);
            store_float(type, -scale * (float)zero, offsets, r * blocks + block);
        }
    }
    qw_repack_mlx(layout, (qw_byte_rows){scratch, words * WORD_BYTES},
                  (qw_byte_rows){scales, scale_bytes}, (qw_byte_rows){offsets, scale_bytes},
                  rows->matrix.cols, tile);
    return centred || !scheme.symmetric;
}
