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

/* Only the original's KV has to grow on the way. */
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

static qw_token likeliest(const float *logits) {
    size_t best = 0;
    for (size_t i = 1; i < VOCAB; i++) best = logits[i] > logits[best] ? i : best;
    return (qw_token)best;
}

/* Two of three tokens are the likeliest. The twin's state is copied before each token, which drops
 * its lookahead. */
static void a_lookahead_changes_no_bit(void **state) {
    enum { COUNT = 9 };
    qw_error err;
    qw_shape shape = shape_of(EXPERTS);
    shape.layers = 4;
    qw_shape_set_period(&shape, 4);
    model m = load_parts(shape, qw_random_packed_source(3, &MLX_4_BITS, 1), QW_QUANTIZE_NONE, true);
    sequence ahead = open_sequence(&m, *state, 0);
    sequence twin = open_sequence(&m, *state, 0);
    sequence snapshot = add_sequence(twin.backend);
    for (size_t at = 0; at < COUNT; at++) {
        CHECK_OK(twin.backend->ops->copy_state(twin.backend, snapshot.seq, twin.seq, &err));
        CHECK_OK(twin.backend->ops->copy_state(twin.backend, twin.seq, snapshot.seq, &err));
        float *got = decode(ahead, &m, at, at + 1);
        float *want = decode(twin, &m, at, at + 1);
        check_same(got, want, 1);
        m.tokens[at + 1] = (likeliest(got) + (at % 3 == 2)) % VOCAB;
        free(got);
        free(want);
    }
    CHECK(qw_mlx_get_stats(ahead.backend).lookaheads == COUNT - COUNT / 3);
    CHECK(qw_mlx_get_stats(twin.backend).lookaheads == 0);
    float *guesses[] = {guess(ahead, 0), guess(twin, 0)};
    check_same(guesses[0], guesses[1], GUESSES);
    for (size_t i = 0; i < 2; i++) free(guesses[i]);
    close_sequence(snapshot);
    close_sequence(twin);
    close_sequence(ahead);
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

enum { THREAD_TOKENS = 40 };

typedef struct {
    sequence s;
    const qw_token *tokens;
    float logits[VOCAB];
    qw_status status;
} reply_job;

static void *decode_reply(void *context) {
    reply_job *job = context;
    qw_error err;
    for (size_t i = 0; i < THREAD_TOKENS && job->status == QW_OK; i++)
        job->status =
            qw_backend_decode(job->s.backend, job->s.seq, job->tokens[i], job->logits, &err);
    return NULL;
}

/* A server with several models has an engine thread for each. */
static void two_back_ends_run_on_two_threads(void **state) {
    model m = load_4_bits(HYBRID);
    reply_job jobs[2];
    pthread_t threads[2];
    for (size_t i = 0; i < 2; i++) jobs[i] = (reply_job){open_sequence(&m, *state, i), m.tokens};
    float *want = decode(jobs[0].s, &m, 0, THREAD_TOKENS);
    set_length(jobs[0].s, 0);
    for (size_t i = 0; i < 2; i++)
        CHECK(pthread_create(&threads[i], NULL, decode_reply, &jobs[i]) == 0);
    for (size_t i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    for (size_t i = 0; i < 2; i++) {
        CHECK(jobs[i].status == QW_OK);
        check_same(jobs[i].logits, want + (size_t)(THREAD_TOKENS - 1) * VOCAB, 1);
        close_sequence(jobs[i].s);
    }
    free(want);
    unload(&m);
}

static void a_topk_holds_the_best_of_a_large_vocabulary(void **state) {
    qw_shape shape = shape_of(HYBRID);
    shape.vocab = 40001; /* More blocks than the device picks, and a partial one. */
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
    for (size_t i = 0; i < 4; i++) {
        size_t at[] = {plain.seq->length, drafting.seq->length};
        spans[0] = next_span(plain, QW_DECODE, m.tokens + at[0], 1, got);
        spans[1] = next_span(drafting, QW_DECODE, m.tokens + at[1], 1, got + VOCAB);
        run_batch(plain.backend, spans, 2);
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

static void layouts_that_would_double_are_refused_by_name(void **state) {
    size_t refused = 0;
    for (const qw_layout *l = qw_all_layouts; l < qw_all_layouts + qw_all_layouts_count; l++) {
        if (holds_layout(MLX, *l)) continue;
        qw_error err;
        model m = load_packed(1, l, 1);
        qw_backend *b = NULL;
        CHECK(open_device(&m, MLX, 0, &b, &err) == QW_UNSUPPORTED && !b);
        CHECK(strstr(err.message, "MLX has no format for") && strstr(err.message, "_proj"));
        refused++;
        unload(&m);
    }
    CHECK(refused > 0);
}

/* macOS gives the GPU three quarters of such a Mac. A sequence has two snapshots beside it. */
static void the_122b_model_leaves_a_96_gb_mac_a_long_context(void **state) {
    qw_shape shape;
    qw_source *source = NULL;
    qw_weights *weights = NULL;
    qw_backend *b = NULL;
    qw_error err;
    CHECK_OK(qw_random_model("122B-A10B", &shape, &source, &err));
    CHECK_OK(qw_weights_plan(&shape, source, QW_QUANTIZE_AUTO, &weights, &err));
    CHECK_OK(qw_mlx_open(weights, NULL, QW_MLX_REHEARSAL, 72 * QW_GIB, &b, &err));
    size_t tokens = (72 * QW_GIB - weights->bytes - b->scratch_bytes - 3 * b->seq_bytes) /
                    qw_shape_kv_row_bytes(&shape);
    print_message("%zu tokens\n", tokens);
    CHECK(b->best_prefill == 2048 && tokens > 150000 && tokens < shape.context);
    b->ops->close(b);
    qw_weights_free(weights);
    source->close(source);
}

/* Two bf16 numbers for each 32 weights are one bit a weight. */
static void quantised_floats_take_one_bit_more_than_their_codes(void **state) {
    qw_shape shape = shape_of(LLAMA);
    shape.ffn = 8192;
    for (int bits = 4; bits <= 8; bits += 4) {
        model m = load_shape(shape, qw_random_source(7), bits == 4 ? QW_QUANTIZE_4 : QW_QUANTIZE_8);
        qw_backend *b = open_backend(&m, MLX_REHEARSAL, 0);
        CHECK_NEAR(8 * (double)qw_mlx_get_stats(b).held_bytes / (double)m.weights->parameters,
                   bits + 1, 0.15);
        b->ops->close(b);
        unload(&m);
    }
}

/* On the CPU device the tolerance is that of floats, which no rounding to 8 bits would meet. */
static void fp4_and_mxfp8_agree_with_the_reference(void **state) {
    static const qw_layout MODES[] = {
        {QW_FP4, QW_SCALED_E8M0, 32}, {QW_FP4, QW_SCALED_E4M3_16, 64}, {QW_FP8, QW_SCALED_F32, 32}};
    enum { PROMPT = 5, ALL = 7 };
    qw_shape shape = shape_of(EXPERTS);
    shape.experts = shape.active_experts;
    for (const qw_layout *l = MODES; l < MODES + QW_COUNT(MODES); l++) {
        model m = load_shape(shape, qw_random_packed_source(2, l, 1), QW_QUANTIZE_NONE);
        sequence reference = open_sequence(&m, NULL, 0);
        sequence b = open_sequence(&m, *state, 1);
        CHECK(!mlx_rounds_any(m.weights));
        check_rows(&m, *state, feed(b, &m, 0, PROMPT, PROMPT), feed(reference, &m, 0, PROMPT, 1),
                   PROMPT);
        check_rows(&m, *state, decode(b, &m, PROMPT, ALL), decode(reference, &m, PROMPT, ALL),
                   ALL - PROMPT);
        close_sequence(b);
        close_sequence(reference);
        unload(&m);
    }
}

/* The layouts of a Q4_K_M file, and those of --quantize, with scales in bf16 as on a GPU. */
static void rounded_scales_agree_with_the_reference(void **state) {
    static const qw_layout Q4_K_M[] = {{QW_INT4, QW_NESTED_AFFINE_32, 256},
                                       {QW_INT6, QW_NESTED_CENTRED_16, 256}};
    enum { COUNT = 6 };
    qw_shape shape = shape_of(WIDE_EXPERTS);
    shape.experts = shape.active_experts;
    model models[] = {load_shape(shape, qw_random_packed_source(1, Q4_K_M, 2), QW_QUANTIZE_NONE),
                      load(HYBRID, QW_QUANTIZE_4), load(HYBRID, QW_QUANTIZE_8)};
    CHECK(mlx_rounds_any(models[0].weights));
    for (model *m = models; m < models + QW_COUNT(models); m++) {
        sequence reference = open_sequence(m, NULL, 0);
        sequence b = open_sequence(m, *state, 1);
        check_rows(m, *state, feed(b, m, 0, COUNT, COUNT), feed(reference, m, 0, COUNT, COUNT),
                   COUNT);
        close_sequence(b);
        close_sequence(reference);
        unload(m);
    }
}

static int run_on(const char *device) {
    void *name = (void *)device;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(every_kind_agrees_in_prefill_and_decode, name),
        cmocka_unit_test_prestate(a_restore_while_decoding_changes_no_bit, name),
        cmocka_unit_test_prestate(rounded_scales_agree_with_the_reference, name),
        cmocka_unit_test_prestate(fp4_and_mxfp8_agree_with_the_reference, name),
        cmocka_unit_test_prestate(a_lookahead_changes_no_bit, name),
        cmocka_unit_test_prestate(two_back_ends_run_on_two_threads, name),
        cmocka_unit_test_prestate(a_back_end_passes_between_threads, name),
        cmocka_unit_test_prestate(a_topk_holds_the_best_of_a_large_vocabulary, name),
        cmocka_unit_test_prestate(a_batch_with_a_draft_agrees_with_the_reference, name),
        cmocka_unit_test_prestate(decoding_updates_kv_in_place_and_release_returns_it, name),
    };
    print_message("device: %s\n", device);
    return lacks_device(device) ? 0 : cmocka_run_group_tests(tests, NULL, NULL);
}

/* With a device and a pattern, it runs only the tests on that device whose names match. */
int main(int argc, char **argv) {
    if (argc > 2) {
        cmocka_set_test_filter(argv[2]);
        return run_on(argv[1]);
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_deep_prefill_attends_in_blocks),
        cmocka_unit_test(mlx_files_are_held_once_and_at_their_own_size),
        cmocka_unit_test(layouts_that_would_double_are_refused_by_name),
        cmocka_unit_test(quantised_floats_take_one_bit_more_than_their_codes),
        cmocka_unit_test(the_122b_model_leaves_a_96_gb_mac_a_long_context),
        /* Last, as MLX goes on counting the memory that it was refused. */
        cmocka_unit_test(a_refused_growth_keeps_the_sequence),
    };
    CHECK(!lacks_device(MLX));
    int failed = run_on(MLX) + run_on(MLX_REHEARSAL) + run_on(MLX_GPU);
    return failed + cmocka_run_group_tests(tests, NULL, NULL);
}
