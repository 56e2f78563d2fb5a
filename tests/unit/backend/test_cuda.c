/* What test_backend leaves open on a GPU: steps, drafts, guesses, the released head counts, depths
 * past a segment, and the limits of memory. It ends with status 77 where there is no GPU. */
#include "support/small_models.h"

/* The logits of a draft of tokens [first, end), as the engine gets them. The caller frees them. */
static float *verify(qw_backend *gpu, const model *m, size_t first, size_t end) {
    qw_error err;
    float *logits = qw_alloc((end - first) * VOCAB, sizeof *logits);
    CHECK_OK(gpu->ops->reserve(gpu, gpu->length + end - first, &err));
    CHECK_OK(gpu->ops->verify(gpu, m->tokens + first, end - first, NULL, &err));
    for (size_t i = 0; i < end - first; i++) {
        qw_topk list;
        gpu->ops->topk(gpu, i, &list);
        gpu->ops->step_logits(gpu, logits + i * VOCAB);
        check_topk(gpu, &list, logits + i * VOCAB);
    }
    return logits;
}

/* As take_steps. A draft of the first few goes before, and must have the same bits. */
static float *draft_and_step(qw_backend *gpu, const model *m, size_t first, size_t end) {
    size_t count = qw_min(end - first, gpu->most_verified);
    float *draft = verify(gpu, m, first, first + count);
    float *logits = take_steps(gpu, m, first, end);
    check_same(draft, logits, count);
    free(draft);
    return logits;
}

/* Takes over the model. From `depth` on: steps, a batch, and steps again, `count` tokens each. */
static void check_in_window(model m, qw_window window, size_t depth, size_t count) {
    qw_backend *reference = open_backend(&m, NULL, 0);
    qw_backend *gpu = open_backend(&m, CUDA, 1);
    reference->ops->set_window(reference, window);
    gpu->ops->set_window(gpu, window);
    append_random_kv(reference, depth, 2);
    append_random_kv(gpu, depth, 2);
    float *want = feed(reference, &m, 0, 3 * count, count);
    float *got = qw_alloc(3 * count * VOCAB, sizeof *got);
    for (size_t at = 0; at < 3 * count; at += count) {
        float *part = at == count ? feed(gpu, &m, at, at + count, count)
                      : at == 0   ? take_steps(gpu, &m, at, at + count)
                                  : draft_and_step(gpu, &m, at, at + count);
        memcpy(got + at * VOCAB, part, count * VOCAB * sizeof *got);
        free(part);
    }
    check_logits(&m, CUDA, got, want, 3 * count);
    free(got);
    free(want);
    gpu->ops->close(gpu);
    reference->ops->close(reference);
    unload(&m);
}

static void check_both_paths(model m, size_t depth, size_t count) {
    check_in_window(m, (qw_window){0}, depth, count);
}

static void steps_agree_with_the_reference(void **state) {
    for (model_kind kind = HYBRID; kind <= WIDE_EXPERTS; kind++)
        check_both_paths(load(kind, kind % 2 ? QW_QUANTIZE_NONE : QW_QUANTIZE_4), 0, 25);
}

static void steps_agree_in_every_layout(void **state) {
    static const qw_scaling TYPES[] = {QW_AFFINE_F16, QW_AFFINE_BF16, QW_AFFINE_F32};
    qw_shape shape = shape_of(WIDE_EXPERTS);
    shape.layers = 1;
    shape.hidden = 1280; /* A warp's ring goes round, and the last warp has less to do. */
    shape.experts = shape.active_experts;
    for (size_t i = 0; i < qw_all_layouts_count; i++)
        check_both_paths(
            load_shape(shape, qw_random_packed_source(i, &qw_all_layouts[i], 1), QW_QUANTIZE_NONE),
            0, 2);
    shape.hidden = 384; /* Half a slab is left over. */
    for (qw_coding coding = QW_INT2; coding <= QW_INT8; coding++)
        for (size_t i = 0; i < QW_COUNT(TYPES); i++) {
            qw_layout layout = {coding, TYPES[i], 32U << (coding + i) % 3};
            check_both_paths(
                load_shape(shape, qw_random_packed_source(i, &layout, 1), QW_QUANTIZE_NONE), 0, 2);
        }
}

/* Each of these experts would take two warps, whose slabs are the largest that there are. */
static void steps_agree_when_shared_memory_is_short(void **state) {
    qw_layout layout = {QW_INT8, QW_AFFINE_F32, 32};
    qw_shape shape = shape_of(WIDE_EXPERTS);
    shape.layers = 1;
    shape.experts = shape.active_experts = 8;
    shape.expert_ffn = 512;
    check_both_paths(load_shape(shape, qw_random_packed_source(1, &layout, 1), QW_QUANTIZE_NONE), 0,
                     2);
}

static void steps_agree_with_mixed_layouts(void **state) {
    for (uint64_t seed = 0; seed < 6; seed++)
        check_both_paths(load_packed(seed, qw_all_layouts, qw_all_layouts_count), 0,
                         seed % 3 ? 2 : 8);
}

/* One layer of each kind, with a released model's heads and experts and little else. */
static model load_released(const char *name) {
    qw_error err;
    qw_shape shape;
    qw_source *unused = NULL;
    CHECK_OK(qw_random_model(name, &shape, &unused, &err));
    unused->close(unused);
    shape.layers = 2;
    shape.hidden = shape.ffn = 64;
    shape.expert_ffn = shape.experts ? 64 : 0;
    shape.vocab = VOCAB;
    qw_shape_set_period(&shape, 2);
    return load_shape(shape, qw_random_packed_source(3, &MLX_4_BITS, 1), QW_QUANTIZE_NONE);
}

static void released_head_counts_agree(void **state) {
    static const char *const NAMES[] = {"0.8B",      "9B",        "27B",      "35B-A3B",
                                        "122B-A10B", "397B-A17B", "2.4T-A95B"};
    for (size_t i = 0; i < QW_COUNT(NAMES); i++) check_both_paths(load_released(NAMES[i]), 0, 11);
}

static void attention_agrees_past_64k(void **state) {
    check_both_paths(load_released("122B-A10B"), 65534, 1);
    check_both_paths(load(HYBRID, QW_QUANTIZE_NONE), 65530, 4);
    check_both_paths(load(LLAMA, QW_QUANTIZE_NONE), 16380, 3);
    check_both_paths(load(HYBRID, QW_QUANTIZE_NONE), 262141, 1);
}

/* The draft is at depth + 16. On an H100, this model's segments grow at multiples of 8,448. */
static void steps_agree_where_the_cut_of_the_keys_changes(void **state) {
    static const struct {
        qw_window window;
        size_t depth;
    } CASES[] = {
        {{0, 0}, 8448 - 20},          /* Segments grow within the draft. */
        {{0, 0}, 64 - 20},            /* Its last tokens have a segment more. */
        {{70, 100}, 1024 + 100 - 20}, /* The gap grows within it. */
        {{4, 3}, 1000},               /* Its tokens see nothing of each other's. */
        {{0, 64}, 1024 - 20},         /* They start in different segments. */
        {{0, 64}, 1024 - 12},         /* The batch's last tokens see nothing of its first tile. */
        {{8100, 400}, 20000},         /* Long segments, of which one spans the gap. */
        {{100, 200}, 3 * 8192 - 12},  /* A batch across a cut, with hidden segments. */
        {{SIZE_MAX, 8}, 300},
    };
    for (size_t i = 0; i < QW_COUNT(CASES); i++)
        check_in_window(load(HYBRID, QW_QUANTIZE_NONE), CASES[i].window, CASES[i].depth, 8);
}

/* Each draft settles what the one before left pending, and the rings go round several times. */
static void drafts_in_a_row_equal_steps(void **state) {
    enum { COUNT = 48 };
    /* Verified, and then committed. */
    static const size_t PASSES[][2] = {{8, 8}, {8, 3}, {2, 0}, {5, 5}, {1, 1}, {8, 8},
                                       {1, 0}, {3, 1}, {7, 6}, {4, 4}, {6, 2}, {8, 1}};
    qw_error err;
    model m = load(CYCLED_HEADS, QW_QUANTIZE_4);
    qw_backend *gpu = open_backend(&m, CUDA, 1);
    float *want = take_steps(gpu, &m, 0, COUNT);
    gpu->ops->cut(gpu, 0);
    gpu->ops->reset_state(gpu);
    for (size_t i = 0; i < QW_COUNT(PASSES); i++) {
        size_t at = gpu->length;
        float *got = verify(gpu, &m, at, at + PASSES[i][0]);
        check_same(got, want + at * VOCAB, PASSES[i][0]);
        CHECK_OK(gpu->ops->commit(gpu, PASSES[i][1], &err));
        free(got);
    }
    free(want);
    gpu->ops->close(gpu);
    unload(&m);
}

enum { GUESSES = 3 };

/* The caller frees their logits. */
static float *guess(qw_backend *b, size_t first_row) {
    qw_error err;
    qw_token tokens[GUESSES];
    float *logits = qw_alloc((size_t)GUESSES * VOCAB, sizeof *logits);
    CHECK_OK(b->ops->reserve(b, b->length + GUESSES, &err));
    CHECK_OK(b->mtp->guess(b, 7, first_row, GUESSES, tokens, logits, &err));
    for (size_t i = 0; i < (size_t)GUESSES * VOCAB; i++)
        CHECK(logits[i] <= logits[i / VOCAB * VOCAB + (size_t)tokens[i / VOCAB]]);
    return logits;
}

static void check_guesses(const model *m, qw_backend *gpu, qw_backend *other, size_t first_row) {
    float *got = guess(gpu, first_row);
    float *want = guess(other, first_row);
    if (is_cuda(other->name))
        check_same(got, want, GUESSES);
    else
        check_logits(m, CUDA, got, want, GUESSES);
    free(got);
    free(want);
}

/* The MTP layer's rows from `first_row` on, and the output. */
static void copy_mtp(qw_backend *to, qw_backend *from, size_t first_row) {
    size_t count = from->length - first_row;
    void *bytes = qw_alloc(count, qw_shape_mtp_row_bytes(from->shape));
    from->mtp->export_rows(from, first_row, count, bytes);
    to->mtp->import_rows(to, first_row, count, bytes);
    from->mtp->export_output(from, bytes);
    to->mtp->import_output(to, bytes);
    free(bytes);
}

/* After each way to add rows; a batch of 16 ends in the slot of the ring that it began after. */
static void guesses_agree_with_the_cpu_and_survive_a_restore(void **state) {
    qw_error err;
    for (model_kind kind = HYBRID; kind <= EXPERTS; kind += EXPERTS) {
        model m = load_parts(shape_of(kind), qw_random_source(7), QW_QUANTIZE_NONE, true);
        qw_backend *both[] = {open_backend(&m, CUDA, 1),
                              open_backend(&m, qw_kernels_available(0)->name, 0)};
        for (size_t way = 0; way < 4; way++) {
            for (qw_backend **b = both; b < both + 2; b++) {
                if (way == 0) free(feed(*b, &m, 0, 70, 70));
                if (way == 1) free(take_steps(*b, &m, 70, 73));
                if (way == 2) free(feed(*b, &m, 73, 89, 16));
                if (way < 3) continue;
                float draft[6 * VOCAB];
                CHECK_OK((*b)->ops->verify(*b, m.tokens + 89, 6, draft, &err));
                CHECK_OK((*b)->ops->commit(*b, 4, &err));
            }
            check_guesses(&m, both[0], both[1], way % 2 ? 1 : 66);
        }
        qw_backend *restored = open_backend(&m, CUDA, 0);
        copy_sequence(restored, both[0]);
        copy_mtp(restored, both[0], 80);
        check_guesses(&m, restored, both[0], 80);
        copy_mtp(restored, both[1], 0);
        check_guesses(&m, restored, both[1], 1);
        restored->ops->close(restored);
        for (size_t i = 0; i < 2; i++) both[i]->ops->close(both[i]);
        unload(&m);
    }
}

/* The long call needs two passes, and several waves of attention in each. */
static void long_batches_equal_short_ones(void **state) {
    enum { DEPTH = 28000, COUNT = 9000 };
    qw_error err;
    model m = load_released("35B-A3B");
    qw_token *tokens = qw_alloc(COUNT, sizeof *tokens);
    for (size_t i = 0; i < COUNT; i++) tokens[i] = m.tokens[i * i % MANY_TOKENS];
    float *logits[2];
    for (size_t i = 0; i < 2; i++) {
        qw_backend *gpu = open_backend(&m, CUDA, 1);
        size_t batch = i ? 450 : COUNT;
        logits[i] = qw_alloc((size_t)COUNT * VOCAB, sizeof(float));
        append_random_kv(gpu, DEPTH, 2);
        CHECK_OK(gpu->ops->reserve(gpu, DEPTH + COUNT, &err));
        for (size_t at = 0; at < COUNT; at += batch)
            CHECK_OK(gpu->ops->forward(gpu, tokens + at, batch, QW_LOGITS_ALL,
                                       logits[i] + at * VOCAB, &err));
        gpu->ops->close(gpu);
    }
    check_same(logits[0], logits[1], COUNT);
    free(logits[0]);
    free(logits[1]);
    free(tokens);
    unload(&m);
}

/* One sequence is never interrupted; the other is saved after each step, and moves to another GPU
 * back end whose history is in other slots. */
static void a_restore_between_steps_changes_no_bit(void **state) {
    enum { PROMPT = 130, STEPS = 9 };
    model m = load_released("122B-A10B");
    qw_backend *steady = open_backend(&m, CUDA, 1);
    qw_backend *pair[] = {open_backend(&m, CUDA, 1), open_backend(&m, CUDA, 0)};
    free(feed(steady, &m, 0, PROMPT, PROMPT));
    free(feed(pair[0], &m, 0, PROMPT, 47));
    free(take_steps(pair[1], &m, 0, 3));
    float *want = take_steps(steady, &m, PROMPT, PROMPT + STEPS);
    for (size_t i = 0; i < STEPS; i++) {
        copy_sequence(pair[(i + 1) % 2], pair[i % 2]);
        float *got = take_steps(pair[(i + 1) % 2], &m, PROMPT + i, PROMPT + i + 1);
        check_same(got, want + i * VOCAB, 1);
        free(got);
    }
    free(want);
    steady->ops->close(steady);
    for (size_t i = 0; i < 2; i++) pair[i]->ops->close(pair[i]);
    unload(&m);
}

static void a_topk_covers_the_usual_settings(void **state) {
    qw_error err;
    qw_shape shape = shape_of(HYBRID);
    shape.vocab = 248320;
    model m = load_shape(shape, qw_random_packed_source(1, &MLX_4_BITS, 1), QW_QUANTIZE_NONE);
    qw_backend *gpu = open_backend(&m, CUDA, 1);
    free(take_steps(gpu, &m, 0, 5));
    qw_topk list;
    CHECK_OK(gpu->ops->step(gpu, 0, &list, &err));
    CHECK(list.count >= 40);
    gpu->ops->close(gpu);
    unload(&m);
}

static void too_little_memory_is_refused_with_figures(void **state) {
    static const struct {
        const char *name, *figures;
        size_t limit;
    } CASES[] = {{"122B-A10B", "GiB of GPU memory, and the limit is 256.0 MiB", 256 * QW_MIB},
                 {"2.4T-A95B", "iB free of", 0}};
    for (size_t i = 0; i < QW_COUNT(CASES); i++) {
        qw_error err;
        qw_shape shape;
        qw_source *source = NULL;
        qw_weights *weights = NULL;
        qw_backend *gpu = NULL;
        CHECK_OK(qw_random_model(CASES[i].name, &shape, &source, &err));
        CHECK_OK(qw_weights_plan(&shape, source, QW_QUANTIZE_AUTO, &weights, &err));
        CHECK(qw_cuda_open(weights, NULL, CASES[i].limit, &gpu, &err) == QW_NO_MEMORY && !gpu);
        if (!strstr(err.message, CASES[i].figures)) FAIL("%s", err.message);
        qw_weights_free(weights);
        source->close(source);
    }
}

/* One pattern chooses tests, and a second leaves some out. */
int main(int argc, char **argv) {
    if (lacks_gpu()) return SKIPPED;
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    if (argc > 2) cmocka_set_skip_filter(argv[2]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_agree_with_the_reference),
        cmocka_unit_test(steps_agree_in_every_layout),
        cmocka_unit_test(steps_agree_with_mixed_layouts),
        cmocka_unit_test(steps_agree_when_shared_memory_is_short),
        cmocka_unit_test(released_head_counts_agree),
        cmocka_unit_test(attention_agrees_past_64k),
        cmocka_unit_test(steps_agree_where_the_cut_of_the_keys_changes),
        cmocka_unit_test(drafts_in_a_row_equal_steps),
        cmocka_unit_test(guesses_agree_with_the_cpu_and_survive_a_restore),
        cmocka_unit_test(long_batches_equal_short_ones),
        cmocka_unit_test(a_restore_between_steps_changes_no_bit),
        cmocka_unit_test(a_topk_covers_the_usual_settings),
        cmocka_unit_test(too_little_memory_is_refused_with_figures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
