/* Every instruction set's kernels against plain loops in double precision. */
#include <float.h>

#include "backend/cpu/kernels.h"
#include "model/quantize.h"
#include "model/random.h"
#include "support/check.h"

#ifdef QW_EMULATED_AVX512
#include "support/emulated/tiles.h"

extern const qw_kernels qw_kernels_emulated_avx512, qw_kernels_emulated_amx;
#endif

enum { MAX_TOKENS = 27, OUT_STRIDE = QW_TILE_ROWS + 1 };

static void quantize_is_within_half_a_code(void **state) {
    const qw_kernels *k = *state;
    enum { GROUPS = 4, N = GROUPS * QW_GROUP_COLS };
    float *x = random_floats(N, 1);
    memset(x, 0, QW_GROUP_COLS * sizeof *x);
    x[40] = -1000;
    qw_input_group groups[GROUPS];
    k->quantize(groups, x, GROUPS);
    float sums[GROUPS] = {0};
    for (size_t i = 0; i < N; i++) {
        const qw_input_group *g = &groups[i / QW_GROUP_COLS];
        CHECK(g->codes[i % QW_GROUP_COLS] >= -127);
        CHECK_NEAR(g->scale * (float)g->codes[i % QW_GROUP_COLS], x[i], g->scale * 0.5001F);
        sums[i / QW_GROUP_COLS] += (float)g->codes[i % QW_GROUP_COLS];
    }
    for (size_t g = 0; g < GROUPS; g++)
        CHECK_NEAR(groups[g].sum, sums[g] * groups[g].scale, 1e-3F * groups[g].scale);
    CHECK(groups[0].scale == 0 && groups[1].codes[8] == -127);
    free(x);
}

static void check_outputs(const qw_matrix *matrix, const float *x, size_t tokens, const float *out,
                          float start) {
    float *row = qw_alloc(matrix->cols, sizeof *row);
    for (size_t r = 0; r < QW_TILE_ROWS; r++) {
        qw_matrix_row(matrix, r, row);
        for (size_t t = 0; t < tokens; t++) {
            double want = (double)start;
            double magnitude = 1 + (double)start;
            for (size_t c = 0; c < matrix->cols; c++) {
                want += (double)row[c] * (double)x[t * matrix->cols + c];
                magnitude += fabs((double)row[c] * (double)x[t * matrix->cols + c]);
            }
            CHECK_NEAR(out[t * OUT_STRIDE + r], want,
                       magnitude * sqrt((double)matrix->cols) * (double)FLT_EPSILON);
        }
    }
    free(row);
}

/* Frees the matrix and `x`. Every number of tokens must give each token the same bits. */
static void check_product(const qw_kernels *k, qw_matrix matrix, float *x) {
    size_t cols = matrix.cols;
    bool integer = qw_coding_is_integer(matrix.layout.coding);
    qw_input_group *groups = qw_alloc(MAX_TOKENS * cols / QW_GROUP_COLS, sizeof *groups);
    k->quantize(groups, x, MAX_TOKENS * cols / QW_GROUP_COLS);
    for (size_t i = 0; i < MAX_TOKENS * cols; i++) {
        const qw_input_group *group = &groups[i / QW_GROUP_COLS];
        x[i] = group->scale * (float)group->codes[i % QW_GROUP_COLS];
    }
    for (int accumulate = 0; accumulate < 2; accumulate++) {
        float all[MAX_TOKENS * OUT_STRIDE];
        float out[MAX_TOKENS * OUT_STRIDE];
        for (size_t tokens = MAX_TOKENS; tokens > 0; tokens -= tokens > 14 ? 13 : 1) {
            for (size_t i = 0; i < QW_COUNT(out); i++) out[i] = 7;
            qw_product p = {matrix.layout,
                            matrix.data,
                            cols,
                            integer ? (void *)groups : x,
                            integer ? cols / QW_GROUP_COLS : cols,
                            tokens,
                            out,
                            OUT_STRIDE,
                            accumulate};
            (integer ? k->integer_product : k->float_product)(&p);
            if (tokens == MAX_TOKENS) check_outputs(&matrix, x, tokens, out, accumulate ? 7 : 0);
            if (tokens == MAX_TOKENS) memcpy(all, out, sizeof all);
            for (size_t i = 0; i < QW_COUNT(out); i++)
                CHECK(out[i] ==
                      (i / OUT_STRIDE < tokens && i % OUT_STRIDE < QW_TILE_ROWS ? all[i] : 7));
        }
    }
    free(groups);
    free((void *)matrix.data);
    free(x);
}

static qw_matrix random_tile(qw_layout layout, size_t cols) {
    qw_error err;
    qw_source *source = qw_random_packed_source(2, &layout, 1);
    qw_tensor tensor = {.rows = QW_TILE_ROWS, .cols = cols};
    uint8_t *tile = qw_alloc(qw_tile_bytes(layout, cols), 1);
    float *values = random_floats(QW_TILE_ROWS * cols, 2);
    CHECK_OK(source->find(source, &tensor, &err));
    if (layout.scaling == QW_UNSCALED)
        qw_tile_pack(layout.coding, values, cols, tile);
    else
        CHECK_OK(source->read_tile(source, &tensor, 0, tile, values, &err));
    free(values);
    source->close(source);
    return (qw_matrix){layout, QW_TILE_ROWS, cols, tile};
}

static void products_match_and_ignore_batching(void **state) {
    for (const qw_layout *l = qw_all_layouts; l < qw_all_layouts + qw_all_layouts_count; l++) {
        size_t widths[] = {l->block_cols, 1024 + l->block_cols};
        for (size_t i = 0; i < QW_COUNT(widths); i++)
            check_product(*state, random_tile(*l, widths[i]),
                          random_floats(MAX_TOKENS * widths[i], 3));
    }
}

/* The largest and smallest codes on both sides, where 16-bit sums would overflow first. */
static void products_survive_extreme_codes(void **state) {
    for (const qw_layout *l = qw_all_layouts; l < qw_all_layouts + qw_all_layouts_count; l++) {
        if (!qw_coding_is_integer(l->coding)) continue;
        size_t cols = l->block_cols;
        qw_matrix matrix = random_tile(*l, cols);
        uint8_t *block = (uint8_t *)matrix.data;
        for (size_t i = qw_header_bytes(l->scaling); i < qw_block_bytes(*l); i++)
            block[i] = i / 4 % 2 ? 0xff : 0;
        float *x = qw_alloc(MAX_TOKENS * cols, sizeof *x);
        for (size_t i = 0; i < MAX_TOKENS * cols; i++) x[i] = i / cols % 2 ? 1 : -1;
        check_product(*state, matrix, x);
    }
}

typedef struct {
    const qw_kernels *amx, *avx512;
} kernel_pair;

/* Buffers have no slack, so the address sanitizer sees a block that reaches past its tokens. */
static void check_equal_products(const kernel_pair *k, const qw_matrix *matrix, size_t tokens,
                                 bool accumulate) {
    size_t stride = matrix->cols / QW_GROUP_COLS + 1;
    float *x = random_floats(tokens * stride * QW_GROUP_COLS, tokens);
    qw_input_group *groups = qw_alloc(tokens * stride, sizeof *groups);
    k->avx512->quantize(groups, x, tokens * stride);
    float *want = random_floats(tokens * OUT_STRIDE, 4);
    float *got = random_floats(tokens * OUT_STRIDE, 4);
    qw_product p = {matrix->layout, matrix->data, matrix->cols, groups,    stride,
                    tokens,         want,         OUT_STRIDE,   accumulate};
    k->avx512->integer_product(&p);
    p.out = got;
    k->amx->integer_product(&p);
    for (size_t i = 0; i < tokens * OUT_STRIDE; i++) CHECK(got[i] == want[i]);
    free(got);
    free(want);
    free(groups);
    free(x);
}

/* Too few tokens for tiles, whole blocks, short and long tails; odd and even numbers of groups, and
 * more than one panel of them. */
static void amx_gives_the_bits_of_avx512(void **state) {
    static const size_t TOKENS[] = {15, 16, 23, 24, 47};
    for (const qw_layout *l = qw_all_layouts; l < qw_all_layouts + qw_all_layouts_count; l++) {
        if (!qw_coding_is_integer(l->coding)) continue;
        size_t block = l->block_cols;
        size_t widths[] = {block, 2 * block, 1024 + 3 * block};
        for (size_t w = 0; w < QW_COUNT(widths); w++) {
            qw_matrix matrix = random_tile(*l, widths[w]);
            for (size_t i = w == 2 ? 3 : 0; i < QW_COUNT(TOKENS); i++)
                check_equal_products(*state, &matrix, TOKENS[i], (i + w) % 2);
            free((void *)matrix.data);
        }
    }
}

#ifdef QW_EMULATED_AVX512
static void amx_uses_tiles_only_for_large_products(void **state) {
    static const struct {
        qw_layout layout;
        size_t tokens, blocks;
    } CASES[] = {{{QW_INT4, QW_CENTRED, 32}, 15, 0},
                 {{QW_INT4, QW_CENTRED, 32}, 23, 1},
                 {{QW_INT4, QW_NESTED_AFFINE_32, 256}, 24, 2},
                 {{QW_INT6, QW_NESTED_CENTRED_16, 256}, 32, 0}};
    for (size_t i = 0; i < QW_COUNT(CASES); i++) {
        qw_matrix matrix = random_tile(CASES[i].layout, QW_NESTED_COLS);
        size_t before = emulated_tile_products();
        check_equal_products(*state, &matrix, CASES[i].tokens, false);
        CHECK(emulated_tile_products() - before == CASES[i].blocks * matrix.cols / QW_GROUP_COLS);
        CHECK(!emulated_tiles_configured());
        free((void *)matrix.data);
    }
}

static int run_on_emulated_amx(void) {
    kernel_pair pair = {&qw_kernels_emulated_amx, &qw_kernels_emulated_avx512};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(amx_gives_the_bits_of_avx512, &pair),
        cmocka_unit_test_prestate(amx_uses_tiles_only_for_large_products, &pair),
    };
    print_message("kernels: amx, emulated\n");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
#endif

static void elementwise_kernels_match(void **state) {
    const qw_kernels *k = *state;
    enum { N = 208 };
    float *x = random_floats(N, 4);
    float *gate = random_floats(N, 5);
    for (size_t i = 0; i < N; i++) gate[i] *= i < 16 ? 200 : 12;
    float out[4][N + 1];
    for (size_t i = 0; i < 4; i++) out[i][N] = NAN;
    memcpy(out[3], gate, N * sizeof *gate);
    k->silu_gate(out[0], x, gate, N);
    k->sigmoid_gate(out[1], x, gate, N);
    k->normalize(out[2], x, gate, N, N, 1e-6F, 2);
    k->blend(out[3], 0.25F, x, 3, N);
    double squares = 0;
    for (size_t i = 0; i < N; i++) squares += (double)(x[i] * x[i]);
    for (size_t i = 0; i < N; i++) {
        double value = (double)x[i];
        double g = (double)gate[i];
        double want[] = {value * g / (1 + exp(-g)), value / (1 + exp(-g)),
                         2 * value * g / sqrt(squares / (double)N + 1e-6), g / 4 + 3 * value};
        for (size_t j = 0; j < 4; j++)
            CHECK_NEAR(out[j][i], want[j], 1e-6 * (fabs(want[j]) + (j == 3)) + 1e-30);
    }
    for (size_t i = 0; i < 4; i++) CHECK(isnan(out[i][N]));
    free(x);
    free(gate);
}

static void softmax_zeroes_scores_past_the_valid_ones(void **state) {
    const qw_kernels *k = *state;
    enum { N = 48 };
    for (size_t valid = 1; valid <= N; valid++) {
        float *raw = random_floats(N, valid);
        float scores[N];
        for (size_t i = 0; i < N; i++) scores[i] = raw[i] = i < valid ? raw[i] * 60 : NAN;
        qw_softmax_part part = k->softmax(scores, valid, N);
        double total = 0;
        for (size_t i = 0; i < N; i++) {
            double want = i < valid ? exp((double)(raw[i] - part.top)) : 0;
            CHECK(want <= 1);
            CHECK_NEAR(scores[i], want, i < valid ? want * 1e-6 + 0x1p-62 : 0);
            total += want;
        }
        CHECK(total >= 1);
        CHECK_NEAR(part.total, total, total * 2e-6);
        free(raw);
    }
}

static void convolution_matches(void **state) {
    const qw_kernels *k = *state;
    const size_t dim = QW_DELTA_DIM;
    float *x = random_floats(4 * dim, 6);
    float *taps = random_floats(8 * dim, 7);
    float out[QW_DELTA_DIM];
    k->convolve(out, (const float *const[]){x, x + dim, x + 2 * dim, x + 3 * dim}, taps, 2 * dim);
    for (size_t c = 0; c < dim; c++) {
        double sum = 0;
        for (size_t j = 0; j < 4; j++) sum += (double)(taps[j * 2 * dim + c] * x[j * dim + c]);
        CHECK_NEAR(out[c], sum / (1 + exp(-sum)), 1e-6);
    }
    free(x);
    free(taps);
}

static void delta_rule_matches(void **state) {
    const qw_kernels *k = *state;
    const size_t dim = QW_DELTA_DIM;
    const size_t tokens = 5;
    float *strips = random_floats(dim * dim, 8);
    float *query = random_floats(tokens * dim, 9);
    float *key = random_floats(tokens * dim, 10);
    float *value = random_floats(tokens * dim, 11);
    float *out = qw_clone(value, tokens * dim, sizeof *out);
    float *before = qw_clone(strips, dim * dim, sizeof *before);
    for (size_t i = 0; i < tokens * dim; i++) key[i] /= 7;
    const float decay[] = {0.9F, 1, 0.5F, 0.99F, 0.7F};
    const float beta[] = {0.3F, 0.9F, 0, 1, 0.5F};
    k->delta_rule(&(qw_delta_run){strips, query, key, out, decay, beta, tokens});
    for (size_t j = 0; j < dim; j++) {
        size_t first = j / QW_STRIP_COLS * QW_STRIP_COLS * dim + j % QW_STRIP_COLS;
        double column[QW_DELTA_DIM];
        for (size_t i = 0; i < dim; i++) column[i] = (double)before[first + i * QW_STRIP_COLS];
        for (size_t t = 0; t < tokens; t++) {
            double error = (double)value[t * dim + j];
            double want = 0;
            for (size_t i = 0; i < dim; i++)
                error -= (column[i] *= (double)decay[t]) * (double)key[t * dim + i];
            for (size_t i = 0; i < dim; i++)
                want += (column[i] += (double)(key[t * dim + i] * beta[t]) * error) *
                        (double)query[t * dim + i];
            CHECK_NEAR(out[t * dim + j], want, 2e-5);
        }
        for (size_t i = 0; i < dim; i++)
            CHECK_NEAR(strips[first + i * QW_STRIP_COLS], column[i], 2e-6);
    }
    float *all[] = {strips, query, key, value, out, before};
    for (size_t i = 0; i < QW_COUNT(all); i++) free(all[i]);
}

static int run_on(const qw_kernels *kernels) {
    void *k = (void *)kernels;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(quantize_is_within_half_a_code, k),
        cmocka_unit_test_prestate(products_match_and_ignore_batching, k),
        cmocka_unit_test_prestate(products_survive_extreme_codes, k),
        cmocka_unit_test_prestate(elementwise_kernels_match, k),
        cmocka_unit_test_prestate(softmax_zeroes_scores_past_the_valid_ones, k),
        cmocka_unit_test_prestate(convolution_matches, k),
        cmocka_unit_test_prestate(delta_rule_matches, k),
    };
    print_message("kernels: %s\n", kernels->name);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

static int run_on_real_amx(void) {
    kernel_pair pair = {qw_kernels_available(1), qw_kernels_available(0)};
    if (!pair.amx || strcmp(pair.amx->name, "amx") != 0) return 0;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(amx_gives_the_bits_of_avx512, &pair)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* With an argument, that set must be this processor's default, and only it is tested. */
int main(int argc, char **argv) {
    if (argc > 1) {
        const qw_kernels *chosen = qw_kernels_available(0);
        if (strcmp(chosen->name, argv[1]) == 0) return run_on(chosen);
        print_error("the default is %s, not %s\n", chosen->name, argv[1]);
        return 1;
    }
    int failed = run_on_real_amx();
    for (size_t i = 0; qw_kernels_available(i); i++) failed += run_on(qw_kernels_available(i));
#ifdef QW_EMULATED_AVX512
    failed += run_on(&qw_kernels_emulated_avx512) + run_on_emulated_amx();
#endif
    return failed;
}
