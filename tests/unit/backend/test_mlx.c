/* What the MLX back end promises beyond the conformance suite. */
#include <pthread.h>
#include <sys/resource.h>

#include "backend/mlx/stats.h"
#include "support/small_models.h"

static model load_4_bits(model_kind kind) {
    return load_shape(shape_of(kind), qw_random_packed_source(3, &MLX_4_BITS, 1), QW_QUANTIZE_NONE);
}

static void every_kind_agrees_in_a_batch_and_by_steps(void **state) {
    enum { PROMPT = 20, ALL = 30 };
    for (model_kind kind = HYBRID; kind <= EXPERTS; kind++) {
        model m = load_4_bits(kind);
        qw_backend *reference = open_backend(&m, NULL, 0);
        qw_backend *b = open_backend(&m, *state, 1);
        float *want = feed(reference, &m, 0, ALL, ALL);
        float *batch = feed(b, &m, 0, PROMPT, PROMPT);
        float *steps = take_steps(b, &m, PROMPT, ALL);
        check_logits(&m, *state, batch, want, PROMPT);
        check_logits(&m, *state, steps, want + (size_t)PROMPT * VOCAB, ALL - PROMPT);
        qw_error err;
        b->ops->cut(b, 0);
        b->ops->reset_state(b);
        CHECK_OK(b->ops->forward(b, m.tokens, PROMPT, QW_LOGITS_LAST, batch, &err));
        if (kind != EXPERTS || mlx_device(*state) == QW_MLX_CPU) /* One token may flip experts. */
            check_logits(&m, *state, batch, want + (size_t)(PROMPT - 1) * VOCAB, 1);
        double error = qw_mlx_get_stats(b).check_error;
        CHECK(mlx_device(*state) == QW_MLX_CPU ? error == 0 : error > 0 && error < 0.05);
        free(steps);
        free(batch);
        free(want);
        b->ops->close(b);
        reference->ops->close(reference);
        unload(&m);
    }
}

/* The graph that a step prepared for the next must not outlive a restore. Only the original's KV
 * has to grow on the way. */
static void a_restore_between_steps_changes_no_bit(void **state) {
    model m = load_4_bits(CYCLED_HEADS);
    qw_backend *original = open_backend(&m, *state, 1);
    qw_backend *restored = open_backend(&m, *state, 0);
    append_random_kv(original, 5 * 1024 - 14, 1);
    free(feed(original, &m, 0, 7, 7));
    free(take_steps(original, &m, 7, 10));
    qw_error err;
    CHECK_OK(restored->ops->reserve(restored, original->capacity + 1, &err));
    free(take_steps(restored, &m, 53, 55));
    copy_sequence(restored, original);
    float *want = take_steps(original, &m, 10, 20);
    float *got = take_steps(restored, &m, 10, 20);
    check_same(got, want, 10);
    free(got);
    free(want);
    restored->ops->close(restored);
    original->ops->close(original);
    unload(&m);
}

typedef struct {
    qw_backend *backend;
    qw_token token;
    qw_status status;
} errand;

static void *step_once(void *context) {
    errand *e = context;
    qw_topk list;
    qw_error err;
    e->status = e->backend->ops->step(e->backend, e->token, &list, &err);
    return NULL;
}

/* A server opens and closes on one thread and computes on another, and MLX's streams and compiled
 * kernels belong to threads. */
static void a_back_end_passes_between_threads(void **state) {
    model m = load_4_bits(EXPERTS);
    qw_backend *staying = open_backend(&m, *state, 0);
    qw_backend *moving = open_backend(&m, *state, 1);
    float *want = take_steps(staying, &m, 0, 4);
    free(take_steps(moving, &m, 0, 1));
    for (size_t at = 1; at < 3; at++) {
        errand e = {moving, m.tokens[at], QW_IO};
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, step_once, &e) == 0);
        pthread_join(thread, NULL);
        CHECK(e.status == QW_OK);
    }
    float *got = take_steps(moving, &m, 3, 4);
    check_same(got, want + (size_t)3 * VOCAB, 1);
    free(got);
    free(want);
    moving->ops->close(moving);
    staying->ops->close(staying);
    unload(&m);
}

static void a_topk_holds_the_best_of_a_large_vocabulary(void **state) {
    qw_shape shape = shape_of(HYBRID);
    shape.vocab = 5000;
    model m = load_shape(shape, qw_random_packed_source(3, &MLX_4_BITS, 1), QW_QUANTIZE_NONE);
    qw_backend *b = open_backend(&m, *state, 1);
    free(take_steps(b, &m, 0, 5));
    b->ops->close(b);
    unload(&m);
}

/* Takes over the logits. */
static void check_rows(const model *m, const char *device, float *got, float *want, size_t rows) {
    check_logits(m, device, got, want, rows);
    free(got);
    free(want);
}

static void a_draft_counts_only_as_far_as_it_is_committed(void **state) {
    enum { PROMPT = 10, DRAFT = 5, OTHER = 100, MORE = 4 };
    qw_error err;
    model m = load_4_bits(HYBRID);
    qw_backend *plain = open_backend(&m, *state, 0);
    qw_backend *b = open_backend(&m, *state, 1);
    size_t state_bytes = qw_shape_layer_state_bytes(b->shape);
    char *exported = qw_alloc(2, state_bytes);
    for (size_t kept = 0; kept <= DRAFT; kept++) {
        free(take_steps(b, &m, 0, PROMPT));
        b->ops->export_state(b, 1, exported);
        float *draft = qw_alloc((size_t)DRAFT * VOCAB, sizeof *draft);
        size_t length = b->length;
        CHECK_OK(b->ops->verify(b, m.tokens + PROMPT, DRAFT, draft, &err));
        b->ops->export_state(b, 1, exported + state_bytes);
        CHECK(b->length == length && memcmp(exported, exported + state_bytes, state_bytes) == 0);
        copy_sequence(plain, b);
        check_rows(&m, *state, draft, take_steps(plain, &m, PROMPT, PROMPT + DRAFT), DRAFT);

        copy_sequence(plain, b);
        free(take_steps(plain, &m, PROMPT, PROMPT + kept));
        CHECK_OK(b->ops->commit(b, kept, &err));
        CHECK(b->length == length + kept);
        check_rows(&m, *state, take_steps(b, &m, OTHER, OTHER + MORE),
                   take_steps(plain, &m, OTHER, OTHER + MORE), MORE);
    }
    free(exported);
    b->ops->close(b);
    plain->ops->close(plain);
    unload(&m);
}

/* 6 heads of 128 queries on 12,000 rows have 37 MB of scores. */
static void a_deep_prefill_attends_in_blocks(void **state) {
    enum { DEPTH = 12000, COUNT = 128 };
    qw_shape shape = shape_of(LLAMA);
    shape.layers = 1;
    model m = load_shape(shape, qw_random_source(7), QW_QUANTIZE_NONE);
    qw_backend *b = open_backend(&m, MLX, 1);
    append_random_kv(b, DEPTH, 1);
    CHECK(b->best_batch >= COUNT);
    float *blocks = feed(b, &m, 0, COUNT, COUNT);
    b->ops->cut(b, DEPTH);
    size_t whole_peak = qw_mlx_get_stats(b).peak_bytes;
    CHECK(whole_peak < b->fixed_bytes + b->capacity * qw_shape_kv_row_bytes(b->shape));
    check_rows(&m, MLX, blocks, feed(b, &m, 0, COUNT, 16), COUNT);
    b->ops->close(b);
    unload(&m);
}

/* With one layer, a copy of its keys or values would add half of KV. */
static void steps_update_kv_in_place_and_release_returns_it(void **state) {
    enum { ROWS = 65536 };
    qw_error err;
    model m = load_4_bits(HYBRID);
    qw_backend *b = open_backend(&m, *state, 1);
    size_t kv_bytes = ROWS * qw_shape_kv_row_bytes(b->shape);
    CHECK_OK(b->ops->reserve(b, ROWS, &err));
    size_t before = qw_mlx_get_stats(b).held_bytes;
    CHECK(before >= kv_bytes);
    free(feed(b, &m, 0, 8, 4));
    free(take_steps(b, &m, 8, 20));
    qw_mlx_stats after = qw_mlx_get_stats(b);
    /* The CPU device widens what it attends to, but no more than that. */
    CHECK(after.peak_bytes < before + kv_bytes / 4);
    CHECK(after.stall_seconds < after.graph_seconds);
    b->ops->release(b, b->length);
    CHECK(qw_mlx_get_stats(b).held_bytes < kv_bytes / 8);
    b->ops->close(b);
    unload(&m);
}

/* The embedding takes two pieces. It loads as the server does it. */
static void mlx_files_are_held_once_and_at_their_own_size(void **state) {
    static const qw_layout BITS_8 = {QW_INT8, QW_AFFINE_BF16, 64};
    qw_error err;
    qw_shape shape = shape_of(LLAMA);
    shape.vocab = 1100000;
    model m = load_shape(shape, qw_random_packed_source(3, &BITS_8, 1), QW_QUANTIZE_NONE);
    CHECK(qw_matrix_bytes(&m.weights->embedding) > QW_PIECE_BYTES);
    qw_source *source = qw_random_packed_source(3, &BITS_8, 1);
    qw_weights *w = NULL;
    qw_backend *both[] = {open_backend(&m, NULL, 0), NULL};
    CHECK_OK(qw_weights_plan(&shape, source, QW_QUANTIZE_NONE, &w, &err));
    CHECK_OK(qw_mlx_open(w, m.pools[1], QW_MLX_REHEARSAL, 0, &both[1], &err));
    qw_mlx_get_stats(both[1]);
    CHECK_OK(qw_weights_load(w, source, both[1]->arena, m.pools[1], (qw_progress){0}, &err));
    CHECK_NEAR(qw_mlx_get_stats(both[1]).peak_bytes, w->bytes, 0.02 * (double)w->bytes);
    /* In the first layer, a token's values depend on nothing but its row of the embedding. */
    qw_half rows[2][3][2][2 * 64];
    CHECK(sizeof rows[0] == qw_shape_kv_row_bytes(&shape));
    for (size_t i = 0; i < 2; i++) {
        qw_token last = (qw_token)shape.vocab - 1;
        CHECK_OK(both[i]->ops->reserve(both[i], 1, &err));
        CHECK_OK(both[i]->ops->forward(both[i], &last, 1, QW_LOGITS_NONE, NULL, &err));
        both[i]->ops->export_kv(both[i], 0, 1, rows[i]);
        both[i]->ops->close(both[i]);
    }
    for (size_t i = 0; i < QW_COUNT(rows[0][0][1]); i++)
        CHECK_NEAR(qw_half_to_float(rows[1][0][1][i]), qw_half_to_float(rows[0][0][1][i]), 0.2);
    source->close(source);
    qw_weights_free(w);
    unload(&m);
}

/* Only Linux enforces a limit on the address space. */
static void a_refused_growth_keeps_the_sequence(void **state) {
#ifndef __linux__
    skip();
#endif
    qw_error err;
    model m = load_4_bits(HYBRID);
    qw_backend *b = open_backend(&m, MLX, 1);
    float *want = take_steps(b, &m, 0, 6);
    b->ops->cut(b, 0);
    b->ops->reset_state(b);
    free(take_steps(b, &m, 0, 3));
    struct rlimit usual;
    CHECK(getrlimit(RLIMIT_AS, &usual) == 0);
    CHECK(setrlimit(RLIMIT_AS,
                    &(struct rlimit){qw_min(64 * QW_GIB, usual.rlim_max), usual.rlim_max}) == 0);
    qw_status st = b->ops->reserve(b, (size_t)1 << 30, &err);
    CHECK(setrlimit(RLIMIT_AS, &usual) == 0);
    CHECK(st == QW_NO_MEMORY && b->length == 3);
    float *got = take_steps(b, &m, 3, 6);
    check_same(got, want + (size_t)3 * VOCAB, 3);
    free(got);
    free(want);
    b->ops->close(b);
    unload(&m);
}

static void inexact_layouts_are_refused_by_name(void **state) {
    size_t refused = 0;
    for (const qw_layout *l = qw_all_layouts; l < qw_all_layouts + qw_all_layouts_count; l++) {
        if (holds_layout(MLX, *l)) continue;
        qw_error err;
        model m = load_packed(1, l, 1);
        qw_backend *b = NULL;
        CHECK(open_device(&m, MLX, 0, &b, &err) == QW_UNSUPPORTED && !b);
        CHECK(strstr(err.message, "in_proj_qkv") && strstr(err.message, qw_untile_obstacle(*l)));
        refused++;
        unload(&m);
    }
    CHECK(refused == 7);
}

static int run_on(const char *device) {
    void *name = (void *)device;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(every_kind_agrees_in_a_batch_and_by_steps, name),
        cmocka_unit_test_prestate(a_restore_between_steps_changes_no_bit, name),
        cmocka_unit_test_prestate(a_back_end_passes_between_threads, name),
        cmocka_unit_test_prestate(a_topk_holds_the_best_of_a_large_vocabulary, name),
        cmocka_unit_test_prestate(a_draft_counts_only_as_far_as_it_is_committed, name),
        cmocka_unit_test_prestate(steps_update_kv_in_place_and_release_returns_it, name),
    };
    print_message("device: %s\n", device);
    return lacks_device(device) ? 0 : cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_deep_prefill_attends_in_blocks),
        cmocka_unit_test(mlx_files_are_held_once_and_at_their_own_size),
        cmocka_unit_test(inexact_layouts_are_refused_by_name),
        /* Last, as MLX goes on counting the memory that it was refused. */
        cmocka_unit_test(a_refused_growth_keeps_the_sequence),
    };
    CHECK(!lacks_device(MLX));
    int failed = run_on(MLX) + run_on(MLX_REHEARSAL) + run_on(MLX_GPU);
    return failed + cmocka_run_group_tests(tests, NULL, NULL);
}
