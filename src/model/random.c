#include "model/random.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

const qw_layout qw_all_layouts[] = {
    {QW_F32, QW_UNSCALED, 32},
    {QW_F16, QW_UNSCALED, 32},
    {QW_BF16, QW_UNSCALED, 32},
    {QW_FP8, QW_SCALED_F32, 128},
    {QW_FP8, QW_SCALED_F32, 64},
    {QW_INT4, QW_CENTRED, 32},
    {QW_INT5, QW_CENTRED, 32},
    {QW_INT6, QW_CENTRED, 32},
    {QW_INT8, QW_CENTRED, 32},
    {QW_TABLE4, QW_CENTRED, 32},
    {QW_INT2, QW_AFFINE_BF16, 128},
    {QW_INT3, QW_AFFINE_BF16, 64},
    {QW_INT4, QW_AFFINE_BF16, 64},
    {QW_INT4, QW_AFFINE_F16, 32},
    {QW_INT4, QW_AFFINE_F32, 128},
    {QW_INT5, QW_AFFINE_F16, 32},
    {QW_INT6, QW_AFFINE_F32, 64},
    {QW_INT8, QW_AFFINE_BF16, 32},
    {QW_INT2, QW_NESTED_AFFINE_16, 256},
    {QW_INT3, QW_NESTED_CENTRED_16, 256},
    {QW_INT4, QW_NESTED_AFFINE_32, 256},
    {QW_INT5, QW_NESTED_AFFINE_32, 256},
    {QW_INT6, QW_NESTED_CENTRED_16, 256},
    {QW_TABLE4, QW_NESTED_CENTRED_32, 256},
};
const size_t qw_all_layouts_count = QW_COUNT(qw_all_layouts);

typedef struct {
    qw_source base;
    uint64_t seed;
    qw_layout *layouts;
    size_t layout_count;
} random_source;

static uint64_t key_of(const qw_source *source, const qw_tensor *tensor) {
    uint64_t key = ((const random_source *)source)->seed;
    for (const char *c = tensor->name; *c; c++) key = qw_mix64(key + (uint8_t)*c);
    return key;
}

typedef struct {
    float mean, deviation;
} spread;

static spread spread_of(const qw_tensor *tensor) {
    float unit_output = 1 / sqrtf((float)tensor->cols);
    switch (tensor->kind) {
    case QW_TENSOR_EMBEDDING:
    case QW_TENSOR_HEAD: return (spread){0, 2 * unit_output};
    case QW_TENSOR_NORM: return (spread){1, 0.1F};
    case QW_TENSOR_OFFSET_NORM: return (spread){strstr(tensor->name, "q_norm") ? 2.0F : 0.0F, 0.1F};
    case QW_TENSOR_LOG_DECAY: return (spread){-5, 2};
    case QW_TENSOR_BIAS: return (spread){0, 0.5F};
    default: return (spread){0, unit_output};
    }
}

static qw_status random_find(qw_source *source, qw_tensor *tensor, qw_error *err) {
    const random_source *r = (random_source *)source;
    tensor->stored = qw_plain_layout(QW_BF16);
    if (r->layout_count == 0 || tensor->kind >= QW_TENSOR_NORM) return QW_OK;
    qw_layout layout = r->layouts[key_of(source, tensor) % r->layout_count];
    if (tensor->cols % layout.block_cols == 0) tensor->stored = layout;
    return QW_OK;
}

/* Bell-shaped with deviation 1: the sum of the four bytes of a hash. */
static inline float bell(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15)) * 0x846ca68bU;
    x ^= x >> 16;
    x = (x & 0x00ff00ff) + (x >> 8 & 0x00ff00ff);
    return (float)((int32_t)((x & 0xffff) + (x >> 16)) - 510) * (1 / 147.8F);
}

static qw_status random_read(qw_source *source, const qw_tensor *tensor, size_t first_row,
                             size_t rows, float *out, qw_error *err) {
    uint64_t key = key_of(source, tensor);
    spread s = spread_of(tensor);
    uint32_t cols = (uint32_t)tensor->cols;
    for (size_t row = first_row; row < first_row + rows; row++, out += cols) {
        uint64_t bits = qw_mix64(key + row);
        uint32_t start = (uint32_t)bits;
        uint32_t step = (uint32_t)(bits >> 32) | 1;
        for (size_t c = 0; c < cols; c++)
            out[c] = qw_bf16_to_float(
                qw_bf16_from_float(s.mean + s.deviation * bell(start + (uint32_t)c * step)));
    }
    return QW_OK;
}

static void put_float(qw_coding type, uint8_t *field, size_t index, float value) {
    if (type == QW_F32)
        ((float *)field)[index] = value;
    else
        ((uint16_t *)field)[index] =
            type == QW_F16 ? qw_half_from_float(value) : qw_bf16_from_float(value);
}

/* About `step`, of either sign. */
static float spread_scale(float step, uint64_t bits, size_t row) {
    uint32_t nibble = bits >> row * 4 & 15;
    return step * (0.8F + 0.03F * (float)nibble) * (nibble % 2 ? -1.0F : 1.0F);
}

/* Scales that give random indices and signs about this deviation. */
static void draw_level_header(qw_layout layout, float deviation, uint64_t bits, uint8_t *header) {
    /* The root mean square of a weight under a scale of 1. */
    static const float SIZES[] = {[QW_FP4] = 2.9F,   [QW_SIGNS] = 1,      [QW_TRITS] = 0.8F,
                                  [QW_IQ1] = 0.8F,   [QW_IQ2_XXS] = 2.7F, [QW_IQ2_XS] = 2.7F,
                                  [QW_IQ2_S] = 2.7F, [QW_IQ3_XXS] = 7.6F, [QW_IQ3_S] = 7.5F};
    float step = deviation / SIZES[layout.coding];
    size_t bytes = qw_header_bytes(layout.scaling);
    for (size_t at = 0; at < bytes; at += sizeof bits) {
        uint64_t draw = qw_random_next(&bits);
        memcpy(header + at, &draw, sizeof draw);
    }
    if (layout.scaling == QW_SCALED_E8M0) {
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            header[r] = (uint8_t)((qw_float_bits(step) >> 23) + header[r] % 2);
    } else if (layout.scaling == QW_SCALED_E4M3_16) {
        /* From 1/2 to 2, of either sign. */
        for (size_t i = 0; i < QW_MATRIX_SCALE_OFFSET; i++) header[i] = (header[i] & 0x8f) | 0x30;
        put_float(QW_F32, header + QW_MATRIX_SCALE_OFFSET, 0, step);
    } else {
        if (qw_scaling_is_odd(layout.scaling)) step /= 18;
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            put_float(QW_F16, header, r, spread_scale(step, bits, r));
    }
}

/* Scales that give uniform codes about this deviation and no mean. Half of them are negative. */
static void draw_header(qw_layout layout, float deviation, uint64_t bits, uint8_t *header) {
    qw_scaling scaling = layout.scaling;
    bool nested = qw_scaling_is_nested(scaling);
    bool affine = qw_scaling_is_affine(scaling);
    qw_coding type = scaling == QW_AFFINE_BF16                              ? QW_BF16
                     : scaling == QW_SCALED_F32 || scaling == QW_AFFINE_F32 ? QW_F32
                                                                            : QW_F16;
    float levels = layout.coding == QW_FP8 ? 280 : 2 * (float)qw_coding_centre(layout.coding);
    float step = deviation * 3.46F / levels / (nested ? 10.0F : 1.0F);
    for (size_t r = 0; r < QW_TILE_ROWS; r++) {
        float scale = spread_scale(step, bits, r);
        if (layout.coding == QW_FP8 && layout.block_cols == QW_GROUP_COLS) /* As in mxfp8. */
            scale = qw_float_from_bits(qw_float_bits(1.4F * scale) & 0x7f800000);
        put_float(type, header, r, scale);
        if (affine) put_float(type, header, QW_TILE_ROWS + r, scale * (1 - levels) / 2);
    }
    size_t span = qw_scaling_splits_groups(scaling) ? 16 : 32;
    for (size_t col = 0; nested && col < QW_NESTED_COLS; col += span)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            uint8_t *factor = header + qw_factors_offset(scaling, col) + r;
            uint64_t draw = qw_random_next(&bits);
            int first = 6 + (int)(draw & 7);
            int second = first + (int)(draw >> 3 & 1) * 2 - 1;
            if (scaling == QW_NESTED_AFFINE_32) factor[QW_TILE_ROWS] = (uint8_t)second;
            *factor = (uint8_t)(scaling == QW_NESTED_AFFINE_16 ? first | second << 4
                                : !affine && draw & 16         ? -first
                                                               : first);
        }
}

static qw_status random_read_tile(qw_source *source, const qw_tensor *tensor, size_t tile,
                                  uint8_t *out, void *scratch, qw_error *err) {
    qw_layout layout = tensor->stored;
    uint64_t state = qw_mix64(key_of(source, tensor) + tile);
    size_t header_bytes = qw_header_bytes(layout.scaling);
    size_t block_bytes = qw_block_bytes(layout);
    /* Without its lowest bit, no FP8 code is NaN. */
    uint64_t mask = layout.coding == QW_FP8 ? 0xfefefefefefefefe : UINT64_MAX;
    float deviation = spread_of(tensor).deviation;
    for (size_t col = 0; col < tensor->cols; col += layout.block_cols, out += block_bytes) {
        (qw_coding_has_levels(layout.coding) ? draw_level_header : draw_header)(
            layout, deviation, qw_random_next(&state), out);
        for (size_t at = header_bytes; at < block_bytes; at += sizeof mask) {
            uint64_t codes = qw_random_next(&state) & mask;
            memcpy(out + at, &codes, sizeof codes);
        }
    }
    return QW_OK;
}

static qw_status read_table_row(const qw_table *table, uint64_t row, float *out, qw_error *err) {
    uint64_t bits = qw_mix64(table->digest.words[0] + row);
    for (size_t c = 0; c < table->width; c++)
        out[c] = bell((uint32_t)bits + (uint32_t)c * ((uint32_t)(bits >> 32) | 1));
    return QW_OK;
}

static void close_table(qw_table *table) {
    free(table);
}

static qw_status random_open_table(qw_source *source, const qw_ngram_shape *shape, qw_table **out,
                                   qw_error *err) {
    *out = qw_alloc(1, sizeof **out);
    **out = (qw_table){.read = read_table_row,
                       .close = close_table,
                       .width = shape->width,
                       .hash = shape->hash,
                       .digest = {{qw_mix64(((random_source *)source)->seed + 1)}}};
    return QW_OK;
}

static qw_digest random_digest(qw_source *source) {
    const random_source *r = (random_source *)source;
    uint64_t generator = 1;
    for (size_t i = 0; i < r->layout_count; i++) {
        qw_layout l = r->layouts[i];
        generator = qw_mix64(generator + l.coding + (l.scaling << 8) + (l.block_cols << 16));
    }
    return (qw_digest){{generator, r->seed}};
}

static void random_close(qw_source *source) {
    free(((random_source *)source)->layouts);
    free(source);
}

qw_source *qw_random_packed_source(uint64_t seed, const qw_layout *layouts, size_t count) {
    random_source *source = qw_alloc(1, sizeof *source);
    *source = (random_source){{.find = random_find,
                               .read = random_read,
                               .read_tile = random_read_tile,
                               .open_table = random_open_table,
                               .digest = random_digest,
                               .close = random_close},
                              seed,
                              count ? qw_clone(layouts, count, sizeof *layouts) : NULL,
                              count};
    return &source->base;
}

qw_source *qw_random_source(uint64_t seed) {
    return qw_random_packed_source(seed, NULL, 0);
}
