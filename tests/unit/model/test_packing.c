/* The sizes of planned weights, and what quantising them loses. */
#include "model/quantize.h"
#include "model/random.h"
#include "model/weights.h"
#include "support/check.h"

static void quantised_weights_stay_close(void **state) {
    const size_t cols = 256;
    /* Of uniform values: a little under one step / sqrt(12), with 2^bits steps over 2. */
    static const double RMS[] = {[QW_F32] = 0,       [QW_F16] = 2e-4,    [QW_BF16] = 2e-3,
                                 [QW_INT8] = 0.0025, [QW_INT6] = 0.0095, [QW_INT4] = 0.037};
    float *values = random_floats(QW_TILE_ROWS * cols, 3);
    float *row = qw_alloc(cols, sizeof *row);
    static const qw_coding CODINGS[] = {QW_F32, QW_F16, QW_BF16, QW_INT8, QW_INT6, QW_INT4};
    for (size_t i = 0; i < QW_COUNT(CODINGS); i++) {
        qw_coding format = CODINGS[i];
        uint8_t *tile = qw_alloc(QW_TILE_ROWS * cols, sizeof(float));
        qw_tile_pack(format, values, cols, tile);
        double squares = 0;
        for (size_t r = 0; r < QW_TILE_ROWS; r++) {
            qw_matrix_row(&(qw_matrix){qw_plain_layout(format), QW_TILE_ROWS, cols, tile}, r, row);
            for (size_t c = 0; c < cols; c++)
                squares += pow((double)(row[c] - values[r * cols + c]), 2);
        }
        CHECK_NEAR(sqrt(squares / (double)(QW_TILE_ROWS * cols)), 0, RMS[format]);
        free(tile);
    }
    free(row);
    free(values);
}

/* The counts that Qwen publishes, in millions. */
static void random_shapes_have_the_released_sizes(void **state) {
    static const struct {
        const char *name;
        double millions, kv_kib, state_mib;
    } RELEASED[] = {{"0.8b", 752, 12, 19.3},          {"2B", 1882, 12, 19.3},
                    {"4B", 4206, 32, 50.2},           {"9B", 8954, 32, 50.2},
                    {"27B", 26896, 64, 149.6},        {"35B-A3B", 34661, 20, 62.8},
                    {"122B-A10B", 122112, 24, 149.1}, {"397B-A17B", 396346, 30, 186.3}};
    qw_error err;
    for (size_t i = 0; i < QW_COUNT(RELEASED); i++) {
        qw_shape shape;
        qw_weights *weights = NULL;
        qw_source *source = NULL;
        CHECK_OK(qw_random_model(RELEASED[i].name, &shape, &source, &err));
        CHECK_OK(qw_weights_plan(&shape, source, QW_QUANTIZE_AUTO, &weights, &err));
        CHECK_NEAR((double)weights->parameters / 1e6, RELEASED[i].millions, 1);
        CHECK_NEAR((double)qw_shape_kv_row_bytes(&shape) / QW_KIB, RELEASED[i].kv_kib, 0);
        CHECK_NEAR((double)qw_shape_state_bytes(&shape) / QW_MIB, RELEASED[i].state_mib, 0.06);
        CHECK(weights->quantize == (i < 5 ? QW_QUANTIZE_8 : QW_QUANTIZE_NONE));
        qw_weights_free(weights);
        source->close(source);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantised_weights_stay_close),
        cmocka_unit_test(random_shapes_have_the_released_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
