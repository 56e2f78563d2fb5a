/* What the MLX back end promises beyond the conformance suite. */
#include <pthread.h>
#include <sys/resource.h>

#include "backend/mlx/stats.h"
#include "backend/one_seq.h"
#include "support/small_models.h"

static model load_4_bits(model_kind kind) {
    return load_shape(shape_of(kind), qw_random_packed_source(3, &MLX_4_BITS, 1), QW_QUANTIZE_NONE);
}

static void every_kind_agrees_in_prefill_and_decode(void **state) {
    enum { PROMPT = 20, ALL = 30 };
    for (model_kind kind = HYBRID; kind <= EXPERTS; kind++) {
        model m = load_4_bits(kind);
        sequence reference = open_sequence(&m, NULL, 0);
        sequence b = open_sequence(&m, *state, 1);
        float *want = feed(reference, &m, 0, ALL, ALL);
        float *batch = feed(b, &m, 0, PROMPT, PROMPT);
        float *decoded = decode(b, &m, PROMPT, ALL);
        check_logits(&m, *state, batch, want, PROMPT);
        check_logits(&m, *state, decoded, want + (size_t)PROMPT * VOCAB, ALL - PROMPT);
        qw_error err;
        set_length(b, 0);
        CHECK_OK(
            qw_backend_prefill(b.backend, b.seq, m.tokens, PROMPT, QW_LOGITS_LAST, batch, &err));
        if (kind != EXPERTS || mlx_device(*state) == QW_MLX_CPU) /* One token may flip experts. */
            check_logits(&m, *state, batch, want + (size_t)(PROMPT - 1) * VOCAB, 1);
        double error = qw_mlx_get_stats(b.backend).check_error;
        CHECK(mlx_device(*state) == QW_MLX_CPU ? error == 0 : error > 0 && error < 0.05);
        free(decoded);
        free(batch);
        free(want);
        close_sequence(b);
        close_sequence(reference);
        unload(&m);
    }
}

/* The graph that was built for the next token must not outlive a restore. Only the original's KV
 * has to grow on the way. */
static void a_restore_while_decoding_changes_no_bit(void **state) {
    model m = load_4_bits(CYCLED_HEADS);
    sequence original = open_sequence(&m, *state, 1);
    sequence restored = open_sequence(&m, *state, 0);
    append_random_kv(original, 5 * 1024 - 14, 1);
    free(feed(original, &m, 0, 7, 7));
    free(decode(original, &m, 7, 10));
    reserve_more(restored, original.seq->capacity + 1);
    free(decode(restored, &m, 53, 55));
    copy_sequence(restored, original);
    float *want = decode(original, &m, 10, 20);
    float *got = decode(restored, &m, 10, 20);
    check_same(got, want, 10);
    free(got);
    free(want);
    close_sequence(restored);
    close_sequence(original);
    unload(&m);
}

typedef struct {
    sequence s;
    qw_token token;
    qw_status status;
} decode_job;

static void *decode_once(void *context) {
    decode_job *e = context;
    float logits[VOCAB];
    qw_error err;
    e->status = qw_backend_decode(e->s.backend, e->s.seq, e->token, logits, &err);
    return NULL;
}

/* A server opens and closes on one thread and computes on another, and MLX's streams and compiled
 * kernels belong to threads. */
static void a_back_end_passes_between_threads(void **state) {
    model m = load_4_bits(EXPERTS);
    sequence staying = open_sequence(&m, *state, 0);
    sequence moving = open_sequence(&m, *state, 1);
    float *want = decode(staying, &m, 0, 4);
    free(decode(moving, &m, 0, 1));
    for (size_t at = 1; at < 3; at++) {
        decode_job e = {moving, m.tokens[at], QW_IO};
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, decode_once, &e) == 0);
        pthread_join(thread, NULL);
        CHECK(e.status == QW_OK);
    }
    float *got = decode(moving, &m, 3, 4);
    check_same(got, want + (size_t)3 * VOCAB, 1);
    free(got);
    free(want);
    close_sequence(moving);
    close_sequence(staying);
    unload(&m);
}

static void a_topk_holds_the_best_of_a_large_vocabulary(void **state) {
    qw_shape shape = shape_of(HYBRID);
    shape.vocab = 5000;
    model m = load_shape(shape, qw_random_packed_source(3, &MLX_4_BITS, 1), QW_QUANTIZE_NONE);
    sequence b = open_sequence(&m, *state, 1);
    free(decode(b, &m, 0, 5));
    close_sequence(b);
    unload(&m);
}

/* Frees the logits. */
static void check_rows(const model *m, const char *device, float *got, float *want, size_t rows) {
    check_logits(m, device, got, want, rows);
    free(got);
    free(want);
}

/* One sequence keeps part of its draft while the other, in the same batch, decodes a token. */
static void a_batch_with_a_draft_agrees_with_the_reference(void **state) {
    enum { PROMPT = 10, DRAFT = 5, KEPT = 3, ALL = 20 };
    model m = load_4_bits(CYCLED_HEADS);
    sequence reference = open_sequence(&m, NULL, 0);
    sequence drafting = open_sequence(&m, *state, 1);
    sequence plain = add_sequence(drafting.backend);
    float *want = feed(reference, &m, 0, ALL, ALL);
    free(feed(drafting, &m, 0, PROMPT, PROMPT));
    free(feed(plain, &m, 0, PROMPT + DRAFT, PROMPT));
    float got[(DRAFT + 1) * VOCAB];
    qw_span spans[] = {
        next_span(plain, QW_DECODE, m.tokens + PROMPT + DRAFT, 1, got + (size_t)DRAFT * VOCAB),
        next_span(drafting, QW_DECODE, m.tokens + PROMPT, DRAFT, got)};
    run_batch(plain.backend, spans, 2);
    check_logits(&m, *state, got, want + (size_t)PROMPT * VOCAB, DRAFT + 1);
    CHECK(drafting.seq->length == PROMPT);
    commit(drafting, KEPT);
    for (size_t i = 0; i < 4; i++) { /* All but the first use a graph that was built beforehand. */
        size_t at[] = {plain.seq->length, drafting.seq->length};
        spans[0] = next_span(plain, QW_DECODE, m.tokens + at[0], 1, got);
        spans[1] = next_span(drafting, QW_DECODE, m.tokens + at[1], 1, got + VOCAB);
        double stalled = qw_mlx_get_stats(plain.backend).stall_seconds;
        run_batch(plain.backend, spans, 2);
        CHECK(i == 0 || qw_mlx_get_stats(plain.backend).stall_seconds == stalled);
        for (size_t j = 0; j < 2; j++)
            check_logits(&m, *state, got + j * VOCAB, want + at[j] * VOCAB, 1);
    }
    free(want);
    close_sequence(plain);
    close_sequence(drafting);
    close_sequence(reference);
    unload(&m);
}

/* 6 heads of 128 queries on 12,000 rows have 37 MB of scores. */
static void a_deep_prefill_attends_in_blocks(void **state) {
    enum { DEPTH = 12000, COUNT = 128 };
    qw_shape shape = shape_of(LLAMA);
    shape.layers = 1;
    model m = load_shape(shape, qw_random_source(7), QW_QUANTIZE_NONE);
    sequence b = open_sequence(&m, MLX, 1);
    append_random_kv(b, DEPTH, 1);
    CHECK(b.backend->best_prefill >= COUNT);
    float *blocks = feed(b, &m, 0, COUNT, COUNT);
    set_length(b, DEPTH);
    size_t whole_peak = qw_mlx_get_stats(b.backend).peak_bytes;
    CHECK(whole_peak <
          b.backend->scratch_bytes + b.seq->capacity * qw_shape_kv_row_bytes(b.backend->shape));
    check_rows(&m, MLX, blocks, feed(b, &m, 0, COUNT, 16), COUNT);
    close_sequence(b);
    unload(&m);
}

/* With one layer, a copy of its keys or values would add half of KV. */
static void decoding_updates_kv_in_place_and_release_returns_it(void **state) {
    enum { ROWS = 65536 };
    qw_error err;
    model m = load_4_bits(HYBRID);
    sequence b = open_sequence(&m, *state, 1);
    size_t kv_bytes = ROWS * qw_shape_kv_row_bytes(b.backend->shape);
    CHECK_OK(b.backend->ops->reserve(b.backend, b.seq, ROWS, &err));
    size_t before = qw_mlx_get_stats(b.backend).held_bytes;
    CHECK(before >= kv_bytes);
    free(feed(b, &m, 0, 8, 4));
    free(decode(b, &m, 8, 20));
    sequence other = add_sequence(b.backend);
    for (size_t i = 0; i < 4; i++) { /* In batches too, with a draft and without. */
        qw_span spans[] = {next_span(other, QW_DECODE, m.tokens, 1 + i % 2, NULL),
                           next_span(b, QW_DECODE, m.tokens, 1, NULL)};
        run_batch(b.backend, spans, 2);
    }
    close_sequence(other);
    qw_mlx_stats after = qw_mlx_get_stats(b.backend);
    /* The CPU device widens what it attends to, but no more than that. */
    CHECK(after.peak_bytes < before + kv_bytes / 4);
    CHECK(after.stall_seconds < after.graph_seconds);
    b.backend->ops->release(b.backend, b.seq, b.seq->length);
    CHECK(qw_mlx_get_stats(b.backend).held_bytes < kv_bytes / 8);
    close_sequence(b);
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
        sequence s = add_sequence(both[i]);
        run_span(s, next_span(s, QW_PREFILL, &last, 1, NULL));
        CHECK_OK(both[i]->ops->save(both[i], s.seq, QW_PLANE_KV, 0, 1, rows[i], &err));
        close_sequence(s);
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
    sequence b = open_sequence(&m, MLX, 1);
    float *want = decode(b, &m, 0, 6);
    set_length(b, 0);
    free(decode(b, &m, 0, 3));
    struct rlimit usual;
    CHECK(getrlimit(RLIMIT_AS, &usual) == 0);
    CHECK(setrlimit(RLIMIT_AS,
                    &(struct rlimit){qw_min(64 * QW_GIB, usual.rlim_max), usual.rlim_max}) == 0);
    qw_status st = b.backend->ops->reserve(b.backend, b.seq, (size_t)1 << 30, &err);
    CHECK(setrlimit(RLIMIT_AS, &usual) == 0);
    CHECK(st == QW_NO_MEMORY && b.seq->length == 3);
    float *got = decode(b, &m, 3, 6);
    check_same(got, want + (size_t)3 * VOCAB, 3);
    free(got);
    free(want);
    close_sequence(b);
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
        cmocka_unit_test_prestate(every_kind_agrees_in_prefill_and_decode, name),
        cmocka_unit_test_prestate(a_restore_while_decoding_changes_no_bit, name),
        cmocka_unit_test_prestate(a_back_end_passes_between_threads, name),
        cmocka_unit_test_prestate(a_topk_holds_the_best_of_a_large_vocabulary, name),
        cmocka_unit_test_prestate(a_batch_with_a_draft_agrees_with_the_reference, name),
        cmocka_unit_test_prestate(decoding_updates_kv_in_place_and_release_returns_it, name),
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
