#include "model/quantize.h"

#include <math.h>

/* Loops run over a tile's rows innermost, which the compiler turns into vector code. */
typedef float lanes[QW_TILE_ROWS];
typedef struct {
    lanes col[QW_GROUP_COLS];
} group_values;

/* This file limits the speed of loading. AVX2 without FMA gives the same bits as SSE2. */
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

/* Q4_0's rule maps the value of greatest magnitude to the lowest code. Also trying slightly other
 * scales, each refitted by least squares, lowers the squared error at 4 bits by a tenth. */
static void choose_scales(const group_values *x, qw_coding coding, lanes scale) {
    static const float REACH[] = {0, -0.45F, 0.45F, -0.9F, 0.9F};
    size_t tries = coding == QW_INT4 ? QW_COUNT(REACH) : 1;
    float zero_point = (float)qw_coding_centre(coding);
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

static void pack_integers(qw_coding coding, const group_values *x, uint8_t *out) {
    float zero_point = (float)qw_coding_centre(coding);
    lanes scale;
    lanes inverse;
    qw_half halves[QW_TILE_ROWS];
    choose_scales(x, coding, scale);
    for (size_t r = 0; r < QW_TILE_ROWS; r++) {
        halves[r] = qw_half_from_float(scale[r]);
        inverse[r] = safe_ratio(1, qw_half_to_float(halves[r]));
    }
    uint32_t quads[QW_GROUP_QUADS][QW_TILE_ROWS] = {{0}};
    for (size_t c = 0; c < QW_GROUP_COLS; c++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            float code = nearest_level(x->col[c][r] * inverse[r], zero_point) + zero_point;
            quads[c / 4][r] |= (uint32_t)(int32_t)code << (c % 4 * 8);
        }
    memcpy(out, halves, sizeof halves);
    qw_group_put_quads(coding, quads, out + sizeof halves);
}

static void pack_floats(qw_coding coding, const group_values *x, uint8_t *out) {
    if (coding == QW_F32) {
        memcpy(out, x, sizeof *x);
        return;
    }
    uint16_t narrow[QW_GROUP_COLS][QW_TILE_ROWS];
    for (size_t c = 0; c < QW_GROUP_COLS; c++)
        for (size_t r = 0; r < QW_TILE_ROWS; r++)
            narrow[c][r] = coding == QW_F16 ? qw_half_from_float(x->col[c][r])
                                            : qw_bf16_from_float(x->col[c][r]);
    memcpy(out, narrow, sizeof narrow);
}

WIDEST_VECTORS static void pack_group(qw_coding coding, const float *rows, size_t cols,
                                      uint8_t *out) {
    group_values x;
    for (size_t r = 0; r < QW_TILE_ROWS; r++)
        for (size_t c = 0; c < QW_GROUP_COLS; c++) x.col[c][r] = rows[r * cols + c];
    if (qw_coding_is_integer(coding))
        pack_integers(coding, &x, out);
    else
        pack_floats(coding, &x, out);
}

void qw_tile_pack(qw_coding coding, const float *rows, size_t cols, uint8_t *tile) {
    size_t block_bytes = qw_block_bytes(qw_plain_layout(coding));
    for (size_t col = 0; col < cols; col += QW_GROUP_COLS, tile += block_bytes)
        pack_group(coding, rows + col, cols, tile);
}
