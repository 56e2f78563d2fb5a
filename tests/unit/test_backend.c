/* The conformance suite of backend.h: each back end against the f32 reference, and against itself.
 */
#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "model/quantize.h"
#include "model/random.h"
#include "support/check.h"

enum { VOCAB = 100, TOKENS = 300 }; /* The vocabulary is no whole number of tiles. */

typedef struct {
    qw_weights *weights;
    qw_pool *pools[2]; /* Of one thread and of three. */
    qw_token tokens[TOKENS];
} model;

static model load(qw_family family, qw_quantize quantize) {
    qw_error err;
    qw_shape shape = {.family = family,
                      .layers = 3,
                      .hidden = 64,
                      .ffn = 128,
                      .vocab = VOCAB,
                      .heads = 6,
                      .kv_heads = 2,
                      .head_dim = 64,
                      .rotary_dim = 64,
                      .norm_eps = 1e-6F,
                      .rope_theta = 1e5F,
                      .tied = true};
    qw_shape_set_period(&shape, 1);
    if (family == QW_FAMILY_QWEN) {
        shape = (qw_shape){.family = family,
                           .layers = 3,
                           .hidden = 64,
                           .ffn = 64,
                           .vocab = VOCAB,
                           .heads = 2,
                           .kv_heads = 1,
                           .head_dim = 256,
                           .rotary_dim = 64,
                           .key_heads = 1,
                           .value_heads = 2,
                           .norm_eps = 1e-6F,
                           .rope_theta = 1e7F};
        qw_shape_set_period(&shape, 2);
    }
    model m = {0};
    qw_source *source = qw_random_source(7);
    CHECK_OK(qw_pool_create(1, &m.pools[0], &err));
    CHECK_OK(qw_pool_create(3, &m.pools[1], &err));
    CHECK_OK(qw_weights_plan(&shape, source, quantize, &m.weights, &err));
    CHECK_OK(qw_weights_load(m.weights, source, NULL, m.pools[1], (qw_progress){0}, &err));
    source->close(source);
    uint64_t seed = 1;
    for (size_t i = 0; i < TOKENS; i++) m.tokens[i] = (qw_token)random_below(&seed, VOCAB);
    return m;
}

static void unload(model *m) {
    qw_weights_free(m->weights);
    qw_pool_destroy(m->pools[0]);
    qw_pool_destroy(m->pools[1]);
}

/* `kernels` NULL is the reference. */
static qw_backend *open_backend(const model *m, const char *kernels, size_t pool) {
    qw_error err;
    qw_backend *b = NULL;
    CHECK_OK(kernels ? qw_cpu_open(m->weights, m->pools[pool], kernels, &b, &err)
                     : qw_reference_open(m->weights, &b, &err));
    return b;
}

/* The logits of tokens [first, end), fed `batch` at a time. The caller frees them. */
static float *feed(qw_backend *b, const model *m, size_t first, size_t end, size_t batch) {
    qw_error err;
    float *logits = qw_alloc((end - first) * VOCAB, sizeof *logits);
    for (size_t at = first; at < end; at += batch) {
        size_t count = qw_min(batch, end - at);
        CHECK_OK(b->ops->reserve(b, b->length + count, &err));
        CHECK_OK(b->ops->forward(b, m->tokens + at, count, QW_LOGITS_ALL,
                                 logits + (at - first) * VOCAB, &err));
    }
    return logits;
}

static void check_near(const float *got, const float *want, size_t rows, double rms_tolerance) {
    double squares = 0;
    for (size_t i = 0; i < rows * VOCAB; i++) {
        CHECK_NEAR(got[i], want[i], 12 * rms_tolerance);
        squares += pow((double)(got[i] - want[i]), 2);
    }
    CHECK_NEAR(sqrt(squares / (double)(rows * VOCAB)), 0, rms_tolerance);
}

static void check_same(const float *got, const float *want, size_t rows) {
    for (size_t i = 0; i < rows * VOCAB; i++) CHECK(got[i] == want[i]);
}

static void copy_sequence(qw_backend *to, qw_backend *from) {
    qw_error err;
    const qw_shape *s = from->shape;
    char *bytes =
        qw_alloc(qw_max(from->length * qw_shape_kv_row_bytes(s), qw_shape_layer_state_bytes(s)), 1);
    to->ops->cut(to, 0);
    CHECK_OK(to->ops->reserve(to, from->length, &err));
    for (size_t at = 0; at < from->length; at += 37) { /* Uneven runs cross tiles and pages. */
        size_t count = qw_min(37, from->length - at);
        from->ops->export_kv(from, at, count, bytes);
        to->ops->import_kv(to, count, bytes);
    }
    for (size_t layer = 0; layer < qw_shape_delta_layers(s); layer++) {
        from->ops->export_state(from, layer, bytes);
        to->ops->import_state(to, layer, bytes);
    }
    free(bytes);
}

static void agrees_with_the_reference(void **state) {
    /* Logits have a deviation of 2. Unquantised, only KV's rounding can differ; otherwise the
     * reference keeps activations in f32 where the kernels round them to 8 bits. */
    static const double TOLERANCE[] = {
        [QW_QUANTIZE_NONE] = 1e-3, [QW_QUANTIZE_8] = 0.1, [QW_QUANTIZE_4] = 0.1};
    for (qw_family family = QW_FAMILY_QWEN; family <= QW_FAMILY_LLAMA; family++)
        for (qw_quantize quantize = QW_QUANTIZE_NONE; quantize <= QW_QUANTIZE_4; quantize++) {
            model m = load(family, quantize);
            size_t tokens = quantize == QW_QUANTIZE_NONE ? TOKENS : 40;
            qw_backend *reference = open_backend(&m, NULL, 0);
            float *want = feed(reference, &m, 0, tokens, tokens);
            for (size_t i = 0; qw_kernels_available(i); i++) {
                qw_backend *b = open_backend(&m, qw_kernels_available(i)->name, 1);
                float *got = feed(b, &m, 0, tokens, tokens);
                check_near(got, want, tokens, TOLERANCE[quantize]);
                free(got);
                b->ops->close(b);
            }
            free(want);
            reference->ops->close(reference);
            unload(&m);
        }
}

static void batching_and_threads_change_no_bit(void **state) {
    static const size_t BATCHES[] = {1, 7, 53};
    for (qw_family family = QW_FAMILY_QWEN; family <= QW_FAMILY_LLAMA; family++) {
        model m = load(family, family == QW_FAMILY_QWEN ? QW_QUANTIZE_4 : QW_QUANTIZE_8);
        qw_backend *b = open_backend(&m, *state, 0);
        float *want = feed(b, &m, 0, TOKENS, TOKENS);
        b->ops->close(b);
        b = open_backend(&m, *state, 1);
        for (size_t i = 0; i < QW_COUNT(BATCHES); i++) {
            b->ops->cut(b, 0);
            b->ops->reset_state(b);
            float *got = feed(b, &m, 0, TOKENS, BATCHES[i]);
            check_same(got, want, TOKENS);
            free(got);
        }
        free(want);
        b->ops->close(b);
        unload(&m);
    }
}

static void a_restore_changes_no_bit(void **state) {
    enum { SAVED = 267 };
    qw_error err;
    model m = load(QW_FAMILY_QWEN, QW_QUANTIZE_NONE);
    qw_backend *original = open_backend(&m, *state, 1);
    qw_backend *restored = open_backend(&m, *state, 0);
    qw_backend *reference = open_backend(&m, NULL, 0);
    CHECK_OK(original->ops->reserve(original, SAVED, &err));
    CHECK_OK(original->ops->forward(original, m.tokens, SAVED, QW_LOGITS_NONE, NULL, &err));
    free(feed(restored, &m, 10, TOKENS, 100)); /* Leaves other rows and state behind. */
    copy_sequence(reference, original);
    copy_sequence(restored, reference);
    float *want = feed(original, &m, SAVED, TOKENS, 1);
    float *got = feed(restored, &m, SAVED, TOKENS, 1);
    float *across = feed(reference, &m, SAVED, TOKENS, 1);
    check_same(got, want, TOKENS - SAVED);
    check_near(across, want, TOKENS - SAVED, 1e-3); /* So the exported layout is the reference's. */
    free(want);
    free(got);
    free(across);
    original->ops->close(original);
    restored->ops->close(restored);
    reference->ops->close(reference);
    unload(&m);
}

/* Deep enough that decoding spreads pages over more than one wave. */
static void attends_across_many_pages(void **state) {
    enum { DEPTH = 9000, MORE = 26 };
    qw_error err;
    model m = load(QW_FAMILY_QWEN, QW_QUANTIZE_NONE);
    size_t count = DEPTH * qw_shape_kv_row_bytes(&m.weights->shape) / sizeof(qw_half);
    qw_half *rows = qw_alloc(count, sizeof *rows);
    uint64_t seed = 5;
    for (size_t i = 0; i < count; i++) rows[i] = qw_half_from_float(2 * random_unit(&seed));
    const char *kernels[] = {NULL, *state, *state};
    float *logits[3];
    for (size_t i = 0; i < 3; i++) {
        qw_backend *b = open_backend(&m, kernels[i], 1);
        CHECK_OK(b->ops->reserve(b, DEPTH, &err));
        b->ops->import_kv(b, DEPTH, rows);
        logits[i] = feed(b, &m, 0, i == 0 ? 2 : MORE, i == 1 ? 2 : MORE);
        b->ops->cut(b, 0);
        b->ops->release(b, 0);
        CHECK(b->capacity == 0);
        b->ops->close(b);
    }
    check_near(logits[1], logits[0], 2, 1e-3);
    check_same(logits[1], logits[2], MORE);
    for (size_t i = 0; i < 3; i++) free(logits[i]);
    free(rows);
    unload(&m);
}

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
        CHECK(weights->quantize == (i < 2   ? QW_QUANTIZE_8
                                    : i < 5 ? QW_QUANTIZE_4
                                            : QW_QUANTIZE_NONE));
        qw_weights_free(weights);
        source->close(source);
    }
}

int main(void) {
    const struct CMUnitTest once[] = {
        cmocka_unit_test(agrees_with_the_reference),
        cmocka_unit_test(quantised_weights_stay_close),
        cmocka_unit_test(random_shapes_have_the_released_sizes),
    };
    int failed = cmocka_run_group_tests(once, NULL, NULL);
    for (size_t i = 0; qw_kernels_available(i); i++) {
        void *name = (void *)qw_kernels_available(i)->name;
        const struct CMUnitTest each[] = {
            cmocka_unit_test_prestate(batching_and_threads_change_no_bit, name),
            cmocka_unit_test_prestate(a_restore_changes_no_bit, name),
            cmocka_unit_test_prestate(attends_across_many_pages, name),
        };
        print_message("kernels: %s\n", (const char *)name);
        failed += cmocka_run_group_tests(each, NULL, NULL);
    }
    return failed;
}
