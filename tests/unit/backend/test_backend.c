/* The conformance suite of backend.h. It compares each back end with the f32 reference, and with
 * itself under other batching. */
#include "batch_tests.h"
#include "image_tests.h"
#include "sequence_tests.h"

/* Unloads the model. `only` is a set of kernels, or NULL for each of the CPU's here. */
static void check_against_reference(model m, const char *only, size_t tokens) {
    sequence reference = open_sequence(&m, NULL, 0);
    float *want = feed(reference, &m, 0, tokens, tokens);
    for (size_t i = 0; only ? i == 0 : qw_kernels_available(i) != NULL; i++) {
        const char *kernels = only ? only : qw_kernels_available(i)->name;
        sequence b = open_sequence(&m, kernels, 1);
        float *got = feed(b, &m, 0, tokens, tokens);
        check_logits(&m, kernels, got, want, tokens);
        free(got);
        close_sequence(b);
    }
    free(want);
    close_sequence(reference);
    unload(&m);
}

static void dense_models_agree_with_the_reference(void **state) {
    for (model_kind kind = HYBRID; kind <= LLAMA; kind++) {
        check_against_reference(load(kind, QW_QUANTIZE_NONE), *state, TOKENS);
        check_against_reference(load(kind, QW_QUANTIZE_8), *state, 40);
        check_against_reference(load(kind, QW_QUANTIZE_4), *state, 40);
    }
}

static void experts_agree_with_the_reference(void **state) {
    check_against_reference(load(EXPERTS, QW_QUANTIZE_NONE), *state, MANY_TOKENS);
    check_against_reference(load(EXPERTS, QW_QUANTIZE_4), *state, 100);
}

static void every_layout_agrees_with_the_reference(void **state) {
    for (const qw_layout *l = qw_all_layouts; l < qw_all_layouts + qw_all_layouts_count; l++) {
        if (!holds_layout(*state, *l)) continue;
        model m = load_packed(1, l, 1);
        for (size_t i = 0; i < m.weights->slots.count; i++) {
            const qw_matrix *matrix = m.weights->slots.items[i].matrix;
            CHECK(!matrix || qw_layout_equal(matrix->layout, *l));
        }
        check_against_reference(m, *state, 7);
    }
}

static void cycled_key_heads_agree_with_the_reference(void **state) {
    enum { COUNT = 12 };
    model m = load(CYCLED_HEADS, QW_QUANTIZE_NONE);
    float *logits[2];
    for (size_t cycles = 0; cycles < 2; cycles++) {
        m.weights->shape.cycles_key_heads = cycles;
        CHECK(qw_shape_key_head(&m.weights->shape, 1) == cycles);
        CHECK(qw_shape_key_head(&m.weights->shape, 2) == 1 - cycles);
        sequence b = open_sequence(&m, qw_kernels_available(0)->name, 0);
        logits[cycles] = feed(b, &m, 0, COUNT, COUNT);
        close_sequence(b);
    }
    CHECK(mean_distance(logits[0], logits[1], COUNT) > 100 * FLOAT_TOLERANCE);
    free(logits[0]);
    free(logits[1]);
    check_against_reference(m, *state, COUNT);
}

/* Unloads the model. One call on one thread, against smaller calls on three. */
static void check_invariance(model m, const char *kernels, size_t tokens) {
    static const size_t BATCHES[] = {1, 7, 53};
    sequence b = open_sequence(&m, kernels, 0);
    float *want = feed(b, &m, 0, tokens, tokens);
    close_sequence(b);
    b = open_sequence(&m, kernels, 1);
    for (size_t i = 0; i < QW_COUNT(BATCHES); i++) {
        set_length(b, 0);
        float *got = feed(b, &m, 0, tokens, BATCHES[i]);
        check_split(&m, kernels, got, want, tokens);
        free(got);
    }
    free(want);
    close_sequence(b);
    unload(&m);
}

static void batching_and_threads_change_no_bit(void **state) {
    check_invariance(load(HYBRID, QW_QUANTIZE_4), *state, TOKENS);
    check_invariance(load(LLAMA, QW_QUANTIZE_8), *state, TOKENS);
}

static void batching_changes_no_bit_with_unevenly_used_experts(void **state) {
    model m = load(EXPERTS, QW_QUANTIZE_4);
    sequence b = open_sequence(&m, qw_kernels_available(0)->name, 0);
    run_span(b, next_span(b, QW_PREFILL, m.tokens, TOKENS, NULL));
    const qw_routing *routing = &((qw_cpu *)b.backend)->routing;
    size_t most = 0;
    for (size_t i = 0; i < routing->busy; i++)
        most = qw_max(most, routing->starts[i + 1] - routing->starts[i]);
    /* One expert's tokens take several calls of a kernel, while another has none. */
    CHECK(most > 64 && routing->busy < m.weights->shape.experts);
    close_sequence(b);
    check_invariance(m, *state, MANY_TOKENS);
    check_invariance(load(EXPERTS, QW_QUANTIZE_NONE), *state, TOKENS);
}

static bool same_inputs(const qw_matrix *a, const qw_matrix *b) {
    return qw_coding_is_integer(a->layout.coding) == qw_coding_is_integer(b->layout.coding);
}

/* Finds a seed that mixes float and integer layouts, within an expert and between layers. */
static model load_mixed(const char *kernels) {
    qw_error err;
    qw_layout layouts[32];
    size_t count = 0;
    CHECK(qw_all_layouts_count <= QW_COUNT(layouts));
    for (size_t i = 0; i < qw_all_layouts_count; i++)
        if (holds_layout(kernels, qw_all_layouts[i])) layouts[count++] = qw_all_layouts[i];
    qw_shape shape = shape_of(WIDE_EXPERTS);
    for (uint64_t seed = 0; seed < 1000; seed++) {
        qw_source *source = qw_random_packed_source(seed, layouts, count);
        qw_weights *w = NULL;
        CHECK_OK(qw_weights_plan(&shape, source, QW_QUANTIZE_NONE, &w, &err));
        const qw_expert_weights *first = &w->layers[0].experts;
        bool mixed = !same_inputs(&first->gate, &first->up) &&
                     !same_inputs(&first->down, &w->layers[1].experts.down);
        qw_weights_free(w);
        if (mixed) return load_from(WIDE_EXPERTS, source, QW_QUANTIZE_NONE);
        source->close(source);
    }
    FAIL("no seed mixes floats and integers");
}

static void mixed_layouts_agree_and_ignore_batching(void **state) {
    check_against_reference(load_mixed(*state), *state, 10);
    check_invariance(load_mixed(*state), *state, 18);
}

/* Unloads the model. The sequence goes through the reference, so both must have one layout. */
static void check_restore(model m, const char *kernels, size_t saved) {
    enum { MORE = 9 };
    sequence original = open_sequence(&m, kernels, 1);
    sequence restored = open_sequence(&m, kernels, 0);
    sequence reference = open_sequence(&m, NULL, 0);
    run_span(original, next_span(original, QW_PREFILL, m.tokens, saved, NULL));
    free(feed(restored, &m, 10, saved + 2 * (size_t)MORE, 100)); /* Leaves other rows and state. */
    copy_sequence(reference, original);
    copy_sequence(restored, reference);
    float *want = feed(original, &m, saved, saved + MORE, 1);
    float *got = feed(restored, &m, saved, saved + MORE, 1);
    float *across = feed(reference, &m, saved, saved + MORE, 1);
    check_same(got, want, MORE);
    check_logits(&m, kernels, across, want, MORE);
    free(want);
    free(got);
    free(across);
    close_sequence(original);
    close_sequence(restored);
    close_sequence(reference);
    unload(&m);
}

static void a_restore_changes_no_bit(void **state) {
    check_restore(load(HYBRID, QW_QUANTIZE_NONE), *state, 267);
    check_restore(load(CYCLED_HEADS, QW_QUANTIZE_NONE), *state, 20);
    check_restore(load(EXPERTS, QW_QUANTIZE_NONE), *state, 75);
}

static void a_restore_of_mixed_layouts_changes_no_bit(void **state) {
    check_restore(load_mixed(*state), *state, 5);
}

static void check_at_depth(const char *tested, size_t depth, qw_window window) {
    enum { MORE = 26 };
    model m = load(HYBRID, QW_QUANTIZE_NONE);
    const char *kernels[] = {NULL, tested, tested};
    float *logits[3];
    for (size_t i = 0; i < 3; i++) {
        sequence b = open_sequence(&m, kernels[i], 1);
        b.window = window;
        append_random_kv(b, depth, 2);
        logits[i] = feed(b, &m, 0, i == 0 && !window.recent ? 2 : MORE, i == 1 ? 2 : MORE);
        close_sequence(b);
    }
    check_logits(&m, tested, logits[1], logits[0], window.recent ? MORE : 2);
    check_split(&m, tested, logits[1], logits[2], MORE);
    for (size_t i = 0; i < 3; i++) free(logits[i]);
    unload(&m);
}

/* Deep enough that decoding spreads pages over more than one wave. */
static void attends_across_many_pages(void **state) {
    check_at_depth(*state, 9000, (qw_window){0});
}

/* The window's edges lie in one page, in several, on a page's end, and cross one during a call. */
static void a_window_agrees_with_the_reference(void **state) {
    static const qw_window WINDOWS[] = {{4, 1},    {0, 20},   {256, 250},    {300, 500},
                                        {995, 10}, {1010, 5}, {SIZE_MAX, 8}, {4, 1005}};
    for (size_t i = 0; i < QW_COUNT(WINDOWS); i++) check_at_depth(*state, 1000, WINDOWS[i]);
}

static void check_decoding(model *m, const char *kernels, sequence plain, size_t first,
                           size_t count, float *got) {
    float *want = decode(plain, m, first, first + count);
    check_split(m, kernels, got, want, count);
    free(want);
    free(got);
}

static void check_drafts(model m, const char *kernels) {
    enum { DRAFT = 5, OTHER = 100, MORE = 3 };
    sequence plain = open_sequence(&m, kernels, 0);
    sequence b = open_sequence(&m, kernels, 1);
    for (size_t kept = 0; kept <= DRAFT; kept++) {
        size_t count = kept == 1 ? b.backend->max_draft : DRAFT;
        size_t length = b.seq->length;
        float *draft = run_draft(b, &m, kept, kept + count);
        CHECK(b.seq->length == length);
        copy_sequence(plain, b); /* What is saved now must be what was there before the draft. */
        check_decoding(&m, kernels, plain, kept, count, draft);

        copy_sequence(plain, b);
        free(decode(plain, &m, kept, 2 * kept));
        commit(b, kept);
        CHECK(b.seq->length == length + kept);
        check_decoding(&m, kernels, plain, OTHER, MORE, decode(b, &m, OTHER, OTHER + MORE));
    }
    close_sequence(b);
    close_sequence(plain);
    unload(&m);
}

static void a_draft_equals_decoding_as_far_as_it_is_committed(void **state) {
    for (model_kind kind = HYBRID; kind <= EXPERTS; kind++)
        check_drafts(load(kind, QW_QUANTIZE_8), *state);
}

static int run_on(const char *kernels) {
    void *name = (void *)kernels;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(batching_and_threads_change_no_bit, name),
        cmocka_unit_test_prestate(batching_changes_no_bit_with_unevenly_used_experts, name),
        cmocka_unit_test_prestate(a_restore_changes_no_bit, name),
        cmocka_unit_test_prestate(attends_across_many_pages, name),
        cmocka_unit_test_prestate(a_window_agrees_with_the_reference, name),
        cmocka_unit_test_prestate(a_draft_equals_decoding_as_far_as_it_is_committed, name),
        cmocka_unit_test_prestate(mixed_batches_equal_solo_runs, name),
        cmocka_unit_test_prestate(decode_batches_of_any_size_equal_solo_runs, name),
        cmocka_unit_test_prestate(positions_apart_from_rows_agree_with_the_reference, name),
        cmocka_unit_test_prestate(guesses_agree_with_the_reference, name),
        cmocka_unit_test_prestate(towers_agree_with_the_reference, name),
        cmocka_unit_test_prestate(planes_move_between_handles, name),
        cmocka_unit_test_prestate(a_snapshot_of_the_state_undoes_later_tokens, name),
        cmocka_unit_test_prestate(copied_rows_fork_a_sequence, name),
        cmocka_unit_test_prestate(chained_spans_equal_separate_runs, name),
        cmocka_unit_test_prestate(shared_pages_outlive_the_sequence_that_wrote_them, name),
        cmocka_unit_test_prestate(phases_round_alike_where_the_back_end_says_so, name),
        cmocka_unit_test_prestate(new_and_emptied_sequences_start_afresh, name),
        cmocka_unit_test_prestate(release_returns_memory_and_keeps_rows_in_use, name),
        cmocka_unit_test_prestate(copies_run_beside_the_owning_thread, name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

static void streams_agree_with_the_reference(void **state) {
    check_against_reference(load(HYBRID, QW_QUANTIZE_NONE), *state, 45);
    check_against_reference(load(EXPERTS, QW_QUANTIZE_8), *state, 12);
}

static void streams_ignore_batching_and_survive_a_restore(void **state) {
    check_invariance(load(HYBRID, QW_QUANTIZE_4), *state, 60);
    for (size_t saved = 28; saved < 28 + QW_INDEX_BLOCK; saved++)
        check_restore(load(HYBRID, QW_QUANTIZE_NONE), *state, saved);
}

static void the_indexer_picks_the_blocks_of_the_reference(void **state) {
    check_choice(*state, EXPERTS, 2301, (qw_window){0});
    check_choice(*state, HYBRID, 1018, (qw_window){6, 401});
    check_choice(*state, HYBRID, 200, (qw_window){0, 3});
    /* CUDA's prefill changes from masking all keys to gathering the chosen ones at row 2,240. */
    check_choice(*state, EXPERTS, 2237, (qw_window){0});
    check_choice(*state, HYBRID, 157, (qw_window){6, 70});
    /* CUDA first picks groups of blocks. */
    check_choice(*state, EXPERTS, 9001, (qw_window){0});
}

static void chosen_rows_agree_with_the_reference(void **state) {
    with_streams = true;
    check_choice(*state, EXPERTS, 301, (qw_window){0});
    with_streams = false;
}

/* Qwen4's parts have state and drafts of their own, so the tests of those run again. */
static int run_with_streams_on(const char *kernels) {
    void *name = (void *)kernels;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(streams_agree_with_the_reference, name),
        cmocka_unit_test_prestate(streams_ignore_batching_and_survive_a_restore, name),
        cmocka_unit_test_prestate(the_indexer_picks_the_blocks_of_the_reference, name),
        cmocka_unit_test_prestate(a_draft_equals_decoding_as_far_as_it_is_committed, name),
        cmocka_unit_test_prestate(mixed_batches_equal_solo_runs, name),
        cmocka_unit_test_prestate(positions_apart_from_rows_agree_with_the_reference, name),
        cmocka_unit_test_prestate(images_agree_with_the_reference_however_they_are_cut, name),
        cmocka_unit_test_prestate(guesses_agree_with_the_reference, name),
        cmocka_unit_test_prestate(planes_move_between_handles, name),
        cmocka_unit_test_prestate(a_snapshot_of_the_state_undoes_later_tokens, name),
        cmocka_unit_test_prestate(copied_rows_fork_a_sequence, name),
        cmocka_unit_test_prestate(chained_spans_equal_separate_runs, name),
        cmocka_unit_test_prestate(new_and_emptied_sequences_start_afresh, name),
        cmocka_unit_test_prestate(copies_run_beside_the_owning_thread, name),
    };
    print_message("with streams\n");
    with_streams = true;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    with_streams = false;
    return failed;
}

/* Every size of head, and the rows that an indexer picks. */
static void quantized_kv_agrees_with_the_reference(void **state) {
    with_quantized_kv = true;
    if (is_mlx(*state)) {
        qw_error err;
        qw_backend *none = NULL;
        model m = load(HYBRID, QW_QUANTIZE_NONE);
        with_quantized_kv = false;
        CHECK(open_device(&m, *state, 0, &none, &err) == QW_UNSUPPORTED);
        unload(&m);
        return;
    }
    check_against_reference(load(HYBRID, QW_QUANTIZE_NONE), *state, 20);
    check_against_reference(load(LLAMA, QW_QUANTIZE_NONE), *state, 20);
    with_streams = true;
    check_choice(*state, EXPERTS, 301, (qw_window){0});
    check_choice(*state, EXPERTS, 2237, (qw_window){0});
    with_streams = with_quantized_kv = false;
}

static int run_with_quantized_kv_on(const char *kernels) {
    void *name = (void *)kernels;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(batching_and_threads_change_no_bit, name),
        cmocka_unit_test_prestate(a_restore_changes_no_bit, name),
        cmocka_unit_test_prestate(attends_across_many_pages, name),
        cmocka_unit_test_prestate(a_window_agrees_with_the_reference, name),
        cmocka_unit_test_prestate(mixed_batches_equal_solo_runs, name),
        cmocka_unit_test_prestate(guesses_agree_with_the_reference, name),
        cmocka_unit_test_prestate(copied_rows_fork_a_sequence, name),
    };
    if (is_mlx(kernels)) return 0;
    print_message("with quantized KV\n");
    with_quantized_kv = true;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    with_quantized_kv = false;
    return failed;
}

/* These reach every kernel, with few enough tokens for an emulator. */
static int run_briefly_on(const char *kernels) {
    void *name = (void *)kernels;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(cycled_key_heads_agree_with_the_reference, name),
        cmocka_unit_test_prestate(a_narrow_tower_agrees_with_the_reference, name),
        cmocka_unit_test_prestate(images_agree_with_the_reference_however_they_are_cut, name),
        cmocka_unit_test_prestate(mixed_layouts_agree_and_ignore_batching, name),
        cmocka_unit_test_prestate(chosen_rows_agree_with_the_reference, name),
        cmocka_unit_test_prestate(quantized_kv_agrees_with_the_reference, name),
        cmocka_unit_test_prestate(a_restore_of_mixed_layouts_changes_no_bit, name),
    };
    print_message("kernels: %s\n", kernels);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* The reference is slow, so with NULL it runs once for all of the CPU's sets. */
static int compare_on(const char *kernels) {
    void *name = (void *)kernels;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_depends_on_relative_positions),
        cmocka_unit_test_prestate(dense_models_agree_with_the_reference, name),
        cmocka_unit_test_prestate(experts_agree_with_the_reference, name),
        cmocka_unit_test_prestate(every_layout_agrees_with_the_reference, name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* With "cuda", "mlx" or "mlx-gpu" every test runs on that device; on MLX, those of batching allow
 * for rounding. With a set of kernels, or "default", the brief ones run on that. A second
 * argument is a pattern for the tests' names, and a third, "streams" or "kv", keeps only those with
 * Qwen4's parts or with quantized KV. */
int main(int argc, char **argv) {
    if (argc > 2) cmocka_set_test_filter(argv[2]);
    if (argc > 1 && (is_cuda(argv[1]) || is_mlx(argv[1]))) {
        if (lacks_device(argv[1])) return SKIPPED;
        if (argc > 3)
            return (strcmp(argv[3], "kv") ? run_with_streams_on
                                          : run_with_quantized_kv_on)(argv[1]);
        return compare_on(argv[1]) + run_briefly_on(argv[1]) + run_on(argv[1]) +
               run_with_streams_on(argv[1]) + run_with_quantized_kv_on(argv[1]);
    }
    const char *usual = qw_kernels_available(0)->name;
    if (argc > 1) return run_briefly_on(strcmp(argv[1], "default") == 0 ? usual : argv[1]);
    /* What run_on adds to the brief tests is code that all sets share. */
    int failed = compare_on(NULL) + run_on(usual) + run_with_streams_on(usual) +
                 run_with_quantized_kv_on(usual);
    for (size_t i = 0; qw_kernels_available(i); i++)
        failed += run_briefly_on(qw_kernels_available(i)->name);
    return failed;
}
