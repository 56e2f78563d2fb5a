#include "backend/cpu/tower_matrix.h"

/* The outputs of this many tiles stay in the second-level cache from slab to slab. */
enum { GROUP_TILES = 16 };

/* Intel's cores run the bfloat16 instruction no faster than two float ones. */
qw_tower_math qw_tower_math_of(const qw_kernels *kernels, bool may_round) {
    qw_tower_math math = {kernels, NULL};
#ifdef __x86_64__
    if (may_round && kernels == &qw_kernels_avx512 && __builtin_cpu_is("amd") &&
        __builtin_cpu_supports("avx512bf16"))
        math.bf16 = &qw_bf16_kernels_avx512;
#endif
    return math;
}

static size_t slab_cols(const qw_tower_matrix *m, size_t slab_start) {
    return qw_min(QW_SLAB_COLS, m->cols - slab_start);
}

static uint16_t *tile_at(const qw_tower_matrix *m, size_t slab_start, size_t tile) {
    return m->data + (slab_start * m->tiles + tile * slab_cols(m, slab_start)) * QW_TILE_ROWS;
}

static uint16_t nearest_bf16(float value) {
    uint32_t bits = qw_float_bits(value);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

void qw_tower_pack(qw_tower_math math, const qw_tower_matrix *m, qw_matrix_part part,
                   const float *values, size_t row_stride, size_t col_stride) {
    for (size_t first = 0; first < part.rows; first += QW_TILE_ROWS) {
        size_t rows = qw_min(QW_TILE_ROWS, part.rows - first);
        float column[QW_TILE_ROWS] = {0};
        for (size_t c = 0; c < part.cols; c++) {
            size_t col = (part.first_col + c) % QW_SLAB_COLS;
            uint16_t *tile =
                tile_at(m, part.first_col + c - col, (part.first_row + first) / QW_TILE_ROWS);
            const float *from = values + first * row_stride + c * col_stride;
            for (size_t r = 0; r < rows; r++) column[r] = from[r * row_stride];
            for (size_t r = 0; math.bf16 && r < QW_TILE_ROWS; r++)
                tile[(col / 2 * QW_TILE_ROWS + r) * 2 + col % 2] = nearest_bf16(column[r]);
            for (size_t r = 0; !math.bf16 && r < QW_TILE_ROWS; r++)
                tile[col * QW_TILE_ROWS + r] = qw_half_from_float(column[r]);
        }
    }
}

void qw_tower_make_inputs(qw_tower_math math, qw_rows rows, size_t count, size_t cols) {
    for (size_t i = 0; math.bf16 && i < count; i++) math.bf16->narrow(qw_row(rows, i), cols);
}

static void multiply_slab(qw_tower_math math, qw_product p, size_t tiles) {
    if (math.bf16) math.bf16->product(&p, tiles);
    for (size_t i = 0; !math.bf16 && i < tiles; i++) {
        math.kernels->float_product(&p);
        p.tile = (const qw_half *)p.tile + p.cols * QW_TILE_ROWS;
        p.out += QW_TILE_ROWS;
    }
}

void qw_tower_multiply(qw_tower_math math, const qw_tower_matrix *m, qw_matrix_part part,
                       qw_rows inputs, size_t count, qw_rows out, bool accumulate) {
    assert(count % QW_TOWER_INPUTS == 0 && part.first_col % QW_SLAB_COLS == 0);
    size_t tiles = qw_div_up(part.rows, QW_TILE_ROWS);
    for (size_t tile = 0; tile < tiles; tile += GROUP_TILES)
        for (size_t col = 0; col < part.cols; col += QW_SLAB_COLS) {
            qw_product p = {
                .layout = qw_plain_layout(QW_F16),
                .tile = tile_at(m, part.first_col + col, part.first_row / QW_TILE_ROWS + tile),
                .cols = slab_cols(m, part.first_col + col),
                .input = inputs.data + (math.bf16 ? col / 2 : col),
                .input_stride = inputs.stride,
                .tokens = count,
                .out = out.data + tile * QW_TILE_ROWS,
                .out_stride = out.stride,
                .accumulate = accumulate || col > 0,
            };
            multiply_slab(math, p, qw_min(GROUP_TILES, tiles - tile));
        }
}
