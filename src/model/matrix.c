#include "model/matrix.h"

#include <math.h>

/* Loops run over a tile's rows innermost, which the compiler turns into vector code. */
typedef float lanes[QW_TILE_ROWS];
typedef struct {
    lanes col[QW_GROUP_COLS];
} group_values;

/* Loading is bound by this file. AVX2 without FMA rounds exactly as SSE2 does. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) &&                            \
    !defined(__SANITIZE_THREAD__)
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default"), flatten))
#else
#define WIDEST_VECTORS
#endif

static inline float nearest_level(float scaled, float zero_point) {
    float level = qw_round(scaled);
    level = level < -zero_point ? -zero_point : level;
    return level > zero_point - 1 ? zero_point - 1 : level;
}

/* Each row's value of the greatest magnitude, with its sign. */
static void find_extremes(const group_values *x, lanes extreme) {
    lanes low = {0};
    lanes high = {0};
    for (size_t c = 0; c < QW_GROUP_COLS; c++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            low[r] = x->col[c][r] < low[r] ? x->col[c][r] : low[r];
            high[r] = x->col[c][r] > high[r] ? x->col[c][r] : high[r];
        }
    for (size_t r = 0; r < QW_TILE_ROWS; r++) extreme[r] = -low[r] > high[r] ? low[r] : high[r];
}

static inline float safe_ratio(float numerator, float denominator) {
    return fabsf(denominator) > 1e-30F ? numerator / denominator : 0;
}

/* The usual rule puts the extreme on the lowest level. Trying it a little inside and outside, each
 * time with the least-squares scale, lowers the squared error of 4 bits by a tenth. */
static void choose_scales(const group_values *x, qw_format_id format, lanes scale) {
    static const float REACH[] = {0, -0.45F, 0.45F, -0.9F, 0.9F};
    size_t tries = format == QW_Q4 ? QW_COUNT(REACH) : 1;
    float zero_point = (float)qw_format_zero_point(format);
    lanes extreme;
    lanes best_fit = {0};
    find_extremes(x, extreme);
    memset(scale, 0, sizeof(lanes));
    for (size_t i = 0; i < tries; i++) {
        lanes inverse;
        lanes cross = {0};
        lanes square = {0};
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            inverse[r] = safe_ratio(-(zero_point + REACH[i]), extreme[r]);
        for (size_t c = 0; c < QW_GROUP_COLS; c++)
            for (size_t r = 0; r < QW_TILE_ROWS; r++) {
                float level = nearest_level(x->col[c][r] * inverse[r], zero_point);
                cross[r] += level * x->col[c][r];
                square[r] += level * level;
            }
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            float candidate = safe_ratio(cross[r], square[r]);
            float fit = candidate * cross[r];
            scale[r] = fit > best_fit[r] ? candidate : scale[r];
            best_fit[r] = fit > best_fit[r] ? fit : best_fit[r];
        }
    }
}

/* A quad as 16 words, each with a row's four codes. */
typedef uint32_t quad_words[QW_TILE_ROWS];

static void store_quads(qw_format_id format, quad_words *quads, uint8_t *out) {
    if (format == QW_Q8) {
        memcpy(out, quads, QW_GROUP_QUADS * sizeof(quad_words));
        return;
    }
    quad_words blocks[6] = {{0}};
    for (size_t q = 0; q < QW_GROUP_QUADS; q++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            blocks[q / 2][r] |= (quads[q][r] & 0x0f0f0f0f) << (q % 2 * 4);
            blocks[4 + q / 4][r] |= (quads[q][r] >> 4 & 0x03030303) << (q % 4 * 2);
        }
    memcpy(out, blocks, qw_format_group_bytes(format) - QW_GROUP_SCALE_BYTES);
}

static void pack_integers(qw_format_id format, const group_values *x, uint8_t *out) {
    float zero_point = (float)qw_format_zero_point(format);
    lanes scale;
    lanes inverse;
    qw_half halves[QW_TILE_ROWS];
    choose_scales(x, format, scale);
    for (size_t r = 0; r < QW_TILE_ROWS; r++) {
        halves[r] = qw_half_from_float(scale[r]);
        inverse[r] = safe_ratio(1, qw_half_to_float(halves[r]));
    }
    quad_words quads[QW_GROUP_QUADS] = {{0}};
    for (size_t c = 0; c < QW_GROUP_COLS; c++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            float code = nearest_level(x->col[c][r] * inverse[r], zero_point) + zero_point;
            quads[c / 4][r] |= (uint32_t)(int32_t)code << (c % 4 * 8);
        }
    memcpy(out, halves, sizeof halves);
    store_quads(format, quads, out + sizeof halves);
}

static void pack_floats(qw_format_id format, const group_values *x, uint8_t *out) {
    if (format == QW_F32) {
        memcpy(out, x, sizeof *x);
        return;
    }
    uint16_t narrow[QW_GROUP_COLS][QW_TILE_ROWS];
    for (size_t c = 0; c < QW_GROUP_COLS; c++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            narrow[c][r] = format == QW_F16 ? qw_half_from_float(x->col[c][r])
                                            : qw_bf16_from_float(x->col[c][r]);
    memcpy(out, narrow, sizeof narrow);
}

WIDEST_VECTORS static void pack_group(qw_format_id format, const float *rows, size_t cols,
                                      uint8_t *out) {
    group_values x;
    for (size_t r = 0; r < QW_TILE_ROWS; r++)
        for (size_t c = 0; c < QW_GROUP_COLS; c++) x.col[c][r] = rows[r * cols + c];
    if (qw_format_is_integer(format))
        pack_integers(format, &x, out);
    else
        pack_floats(format, &x, out);
}

void qw_tile_pack(qw_format_id format, const float *rows, size_t cols, uint8_t *tile) {
    for (size_t col = 0; col < cols; col += QW_GROUP_COLS, tile += qw_format_group_bytes(format))
        pack_group(format, rows + col, cols, tile);
}

static float group_value(qw_format_id format, const uint8_t *group, size_t row, size_t col) {
    size_t at = col * QW_TILE_ROWS + row;
    if (format == QW_F32) return ((const float *)group)[at];
    const uint16_t *narrow = (const uint16_t *)group;
    if (format == QW_F16) return qw_half_to_float(narrow[at]);
    if (format == QW_BF16) return qw_bf16_to_float(narrow[at]);
    return qw_half_to_float(narrow[row]) *
           (float)(qw_group_code(format, group, row, col) - qw_format_zero_point(format));
}

void qw_matrix_row(const qw_matrix *matrix, size_t row, float *out) {
    const uint8_t *group = matrix->data + row / QW_TILE_ROWS * qw_matrix_tile_bytes(matrix);
    for (size_t col = 0; col < matrix->cols; col += QW_GROUP_COLS) {
        for (size_t c = 0; c < QW_GROUP_COLS; c++)
            out[col + c] = group_value(matrix->format, group, row % QW_TILE_ROWS, c);
        group += qw_format_group_bytes(matrix->format);
    }
}
