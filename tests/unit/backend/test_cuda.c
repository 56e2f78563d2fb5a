/* What test_backend leaves open on a GPU: decode's own kernels, the released head counts, depths
 * past a segment, and the limits of memory. It ends with status 77 where there is no GPU. */
#include "backend/cuda/stats.h"
#include "support/small_models.h"

/* Decodes tokens one at a time. A draft of the first few goes before, and must have the same bits.
 */
static float *draft_and_decode(sequence gpu, const model *m, size_t first, size_t end) {
    size_t count = qw_min(end - first, gpu.backend->max_draft);
    if (count == 1) return decode(gpu, m, first, end);
    float *draft = run_draft(gpu, m, first, first + count);
    float *logits = decode(gpu, m, first, end);
    check_same(draft, logits, count);
    free(draft);
    return logits;
}

/* Takes over the model. From `depth` on: decode, prefill, and decode again, `count` tokens each. */
static void check_in_window(model m, qw_window window, size_t depth, size_t count) {
    sequence reference = open_sequence(&m, NULL, 0);
    sequence gpu = open_sequence(&m, CUDA, 1);
    reference.window = gpu.window = window;
    append_random_kv(reference, depth, 2);
    append_random_kv(gpu, depth, 2);
    float *want = feed(reference, &m, 0, 3 * count, count);
    float *got = qw_alloc(3 * count * VOCAB, sizeof *got);
    for (size_t at = 0; at < 3 * count; at += count) {
        float *part = at == count ? feed(gpu, &m, at, at + count, count)
                      : at == 0   ? decode(gpu, &m, at, at + count)
                                  : draft_and_decode(gpu, &m, at, at + count);
        memcpy(got + at * VOCAB, part, count * VOCAB * sizeof *got);
        free(part);
    }
    check_logits(&m, CUDA, got, want, 3 * count);
    free(got);
    free(want);
    close_sequence(gpu);
    close_sequence(reference);
    unload(&m);
}

static void check_both_phases(model m, size_t depth, size_t count) {
    check_in_window(m, (qw_window){0}, depth, count);
}

static void decode_agrees_with_the_reference(void **state) {
    for (model_kind kind = HYBRID; kind <= WIDE_EXPERTS; kind++)
        check_both_phases(load(kind, kind % 2 ? QW_QUANTIZE_NONE : QW_QUANTIZE_4), 0, 25);
}

static void decode_agrees_in_every_layout(void **state) {
    static const qw_scaling TYPES[] = {QW_AFFINE_F16, QW_AFFINE_BF16, QW_AFFINE_F32};
    qw_shape shape = shape_of(WIDE_EXPERTS);
    shape.layers = 1;
    shape.hidden = 1280; /* A warp's ring goes round, and the last warp has less to do. */
    shape.experts = shape.active_experts;
    for (size_t i = 0; i < qw_all_layouts_count; i++)
        check_both_phases(
            load_shape(shape, qw_random_packed_source(i, &qw_all_layouts[i], 1), QW_QUANTIZE_NONE),
            0, 2);
    shape.hidden = 384; /* Half a slab is left over. */
    for (qw_coding coding = QW_INT2; coding <= QW_INT8; coding++)
        for (size_t i = 0; i < QW_COUNT(TYPES); i++) {
            qw_layout layout = {coding, TYPES[i], 32U << (coding + i) % 3};
            check_both_phases(
                load_shape(shape, qw_random_packed_source(i, &layout, 1), QW_QUANTIZE_NONE), 0, 2);
        }
}

/* Each of these experts would take two warps, whose slabs are the largest that there are. */
static void decode_agrees_when_shared_memory_is_short(void **state) {
    qw_layout layout = {QW_INT8, QW_AFFINE_F32, 32};
    qw_shape shape = shape_of(WIDE_EXPERTS);
    shape.layers = 1;
    shape.experts = shape.active_experts = 8;
    shape.expert_ffn = 512;
    check_both_phases(load_shape(shape, qw_random_packed_source(1, &layout, 1), QW_QUANTIZE_NONE),
                      0, 2);
}

static void decode_agrees_with_mixed_layouts(void **state) {
    for (uint64_t seed = 0; seed < 6; seed++)
        check_both_phases(load_packed(seed, qw_all_layouts, qw_all_layouts_count), 0,
                          seed % 3 ? 2 : 8);
}

/* One layer of each kind. */
static qw_shape released_shape(const char *name) {
    qw_error err;
    qw_shape shape;
    qw_source *unused = NULL;
    CHECK_OK(qw_random_model(name, &shape, &unused, &err));
    unused->close(unused);
    shape.layers = 2;
    shape.vocab = VOCAB;
    qw_shape_set_period(&shape, 2);
    return shape;
}

/* With a released model's heads and experts, and little else. */
static model load_released(const char *name) {
    qw_shape shape = released_shape(name);
    shape.hidden = shape.ffn = 64;
    shape.ngram.width = 0;
    shape.expert_ffn = shape.experts ? 64 : 0;
    return load_shape(shape, qw_random_packed_source(3, &MLX_4_BITS, 1), QW_QUANTIZE_NONE);
}

static void released_head_counts_agree(void **state) {
    static const char *const NAMES[] = {"0.8B",      "9B",        "27B",       "35B-A3B",
                                        "122B-A10B", "397B-A17B", "2.4T-A95B", "Qwen4-35B-A3B",
                                        "Flash-Next"};
    for (size_t i = 0; i < QW_COUNT(NAMES); i++) check_both_phases(load_released(NAMES[i]), 0, 11);
}

static void attention_agrees_past_64k(void **state) {
    check_both_phases(load_released("122B-A10B"), 65534, 1);
    check_both_phases(load(HYBRID, QW_QUANTIZE_NONE), 65530, 4);
    check_both_phases(load(LLAMA, QW_QUANTIZE_NONE), 16380, 3);
    check_both_phases(load(HYBRID, QW_QUANTIZE_NONE), 262141, 1);
}

/* There are more groups of blocks than the selection holds in its registers. */
static void long_contexts_get_the_blocks_of_the_reference(void **state) {
    with_streams = true;
    check_choice(CUDA, EXPERTS, 530000, (qw_window){0});
    with_streams = false;
}

/* The draft is at depth + 16. On an H100, this model's segments grow at multiples of 8,448. */
static void decode_agrees_where_the_cut_of_the_keys_changes(void **state) {
    static const struct {
        qw_window window;
        size_t depth;
    } CASES[] = {
        {{0, 0}, 8448 - 20},          /* Segments grow within the draft. */
        {{0, 0}, 64 - 20},            /* Its last tokens have a segment more. */
        {{70, 100}, 1024 + 100 - 20}, /* The gap grows within it. */
        {{4, 3}, 1000},               /* Its tokens see nothing of each other's. */
        {{0, 64}, 1024 - 20},         /* They start in different segments. */
        {{0, 64}, 1024 - 12},         /* The prefill's last tokens see nothing of its first tile. */
        {{8100, 400}, 20000},         /* Long segments, of which one spans the gap. */
        {{100, 200}, 3 * 8192 - 12},  /* A prefill across a cut, with hidden segments. */
        {{SIZE_MAX, 8}, 300},
    };
    for (size_t i = 0; i < QW_COUNT(CASES); i++)
        check_in_window(load(HYBRID, QW_QUANTIZE_NONE), CASES[i].window, CASES[i].depth, 8);
}

/* Each draft settles what the one before left pending, and the rings go round several times. */
static void drafts_in_a_row_equal_single_tokens(void **state) {
    enum { COUNT = 48 };
    /* Run, and then committed. */
    static const size_t PASSES[][2] = {{8, 8}, {8, 3}, {2, 0}, {5, 5}, {1, 1}, {8, 8},
                                       {2, 0}, {3, 1}, {7, 6}, {4, 4}, {6, 2}, {8, 1}};
    model m = load(CYCLED_HEADS, QW_QUANTIZE_4);
    sequence gpu = open_sequence(&m, CUDA, 1);
    float *want = decode(gpu, &m, 0, COUNT);
    set_length(gpu, 0);
    for (size_t i = 0; i < QW_COUNT(PASSES); i++) {
        size_t at = gpu.seq->length;
        float *got = run_draft(gpu, &m, at, at + PASSES[i][0]);
        check_same(got, want + at * VOCAB, PASSES[i][0]);
        if (PASSES[i][0] > 1) commit(gpu, PASSES[i][1]);
        free(got);
    }
    free(want);
    close_sequence(gpu);
    unload(&m);
}

/* Takes over the model. Sequence i starts at `depth` times i and decodes counts[i] tokens, once
 * alone and once in a pass with all the others. The last has a window. */
static void check_crowd(model m, size_t depth, const size_t *counts, size_t count) {
    enum { MOST = 16 };
    qw_backend *gpu = open_backend(&m, CUDA, 1);
    sequence all[MOST];
    qw_span spans[MOST];
    float *want[MOST];
    for (size_t i = 0; i < count; i++) {
        all[i] = add_sequence(gpu);
        if (i + 1 == count) all[i].window = (qw_window){3, 50};
        append_random_kv(all[i], depth * i, 2);
        want[i] = decode(all[i], &m, 10 * i, 10 * i + counts[i]);
        set_length(all[i], 0);
        append_random_kv(all[i], depth * i, 2);
        spans[i] = next_span(all[i], QW_DECODE, m.tokens + 10 * i, counts[i],
                             qw_alloc(counts[i] * VOCAB, sizeof(float)));
    }
    run_batch(gpu, spans, count);
    for (size_t i = 0; i < count; i++) {
        check_same(spans[i].logits, want[i], counts[i]);
        free(spans[i].logits);
        free(want[i]);
        close_sequence(all[i]);
    }
    gpu->ops->close(gpu);
    unload(&m);
}

static void a_crowd_has_the_bits_of_single_tokens(void **state) {
    static const size_t ONES[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    static const size_t DRAFTS[] = {3, 1, 8, 2};
    qw_shape split = shape_of(WIDE_EXPERTS); /* Each of its down matrices has two splits. */
    split.expert_ffn = 512;
    split.ffn = 768;
    split.experts = 9;
    split.active_experts = 8;
    split.layers = 1;
    check_crowd(load_shape(split, qw_random_packed_source(1, &MLX_4_BITS, 1), QW_QUANTIZE_NONE), 31,
                ONES, 3);
    check_crowd(load_packed(2, qw_all_layouts, qw_all_layouts_count), 7, ONES, 9);
    check_crowd(load(HYBRID, QW_QUANTIZE_4), 90, DRAFTS, QW_COUNT(DRAFTS));
}

/* Their gates have several parts to a stream, and the crowd takes two groups of tokens. The last is
 * widened to uneven parts, more of them than are loaded at once, and the highest rank. */
static void released_gates_agree(void **state) {
    static const char *const NAMES[] = {"Qwen4-35B-A3B", "Flash-Next", "Flash-Next"};
    static const size_t DRAFTS[] = {3, 1, 7};
    for (size_t i = 0; i < 2 * QW_COUNT(NAMES); i++) {
        qw_shape shape = released_shape(NAMES[i / 2]);
        shape.ngram.width = shape.experts = shape.active_experts = shape.expert_ffn = 0;
        if (i / 2 == 2) {
            shape.hidden = (size_t)67 * 64;
            shape.stream_rank = QW_MAX_STREAM_RANK;
        }
        shape.ffn = 64;
        shape.heads = shape.kv_heads;
        shape.key_heads = shape.value_heads = 1;
        model m = load_shape(shape, qw_random_packed_source(i, &MLX_4_BITS, 1), QW_QUANTIZE_NONE);
        i % 2 ? check_crowd(m, 5, DRAFTS, QW_COUNT(DRAFTS)) : check_both_phases(m, 0, 2);
    }
}

/* With rows as long as the real ones, each product is split over several warps. */
static void long_rows_in_a_crowd_have_the_bits_of_single_tokens(void **state) {
    static const size_t ONES[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    static const size_t DRAFTS[] = {1, 8, 1, 5};
    static const char *const NAMES[] = {"35B-A3B", "122B-A10B", "4B"};
    for (size_t i = 0; i < 3 * QW_COUNT(NAMES); i++) {
        qw_shape shape = released_shape(NAMES[i / 3]);
        shape.experts = qw_min(shape.experts, 9);
        shape.hidden = qw_min(shape.hidden, 2048);
        shape.ffn = qw_min(shape.ffn, 4096);
        shape.value_heads = shape.key_heads;
        shape.heads = qw_min(shape.heads, 16);
        qw_layout layout = {QW_INT4, QW_NESTED_AFFINE_32, QW_NESTED_COLS};
        qw_source *source = qw_random_packed_source(i, i % 3 == 1 ? &layout : &MLX_4_BITS, 1);
        check_crowd(load_shape(shape, source, QW_QUANTIZE_NONE), i % 3 ? 2111 : 8445,
                    i % 3 ? ONES : DRAFTS, i % 3 ? 8 * (i % 3) : QW_COUNT(DRAFTS));
    }
}

static void check_guesses(const model *m, sequence gpu, sequence other, size_t first_row) {
    float *got = guess(gpu, first_row);
    float *want = guess(other, first_row);
    if (is_cuda(other.backend->name))
        check_same(got, want, GUESSES);
    else
        check_logits(m, CUDA, got, want, GUESSES);
    free(got);
    free(want);
}

/* After each way to add rows; a prefill of 16 ends in the slot of the ring that it began after. */
static void guesses_agree_with_the_cpu_and_survive_a_restore(void **state) {
    for (model_kind kind = HYBRID; kind <= EXPERTS; kind += EXPERTS) {
        model m = load_with_mtp(kind, QW_QUANTIZE_NONE);
        sequence both[] = {open_sequence(&m, CUDA, 1),
                           open_sequence(&m, qw_kernels_available(0)->name, 0)};
        for (size_t way = 0; way < 4; way++) {
            for (sequence *s = both; s < both + 2; s++) {
                if (way == 0) free(feed(*s, &m, 0, 70, 70));
                if (way == 1) free(decode(*s, &m, 70, 73));
                if (way == 2) free(feed(*s, &m, 73, 89, 16));
                if (way < 3) continue;
                free(run_draft(*s, &m, 89, 95));
                commit(*s, 4);
            }
            check_guesses(&m, both[0], both[1], way % 2 ? 1 : 66);
        }
        sequence restored = open_sequence(&m, CUDA, 0);
        reserve_more(restored, both[0].seq->length);
        set_length(restored, both[0].seq->length);
        for (size_t plane = 0; plane < restored.backend->plane_count; plane++)
            copy_plane(restored, both[0], plane, plane == QW_PLANE_MTP_KV ? 80 : 0);
        check_guesses(&m, restored, both[0], 80);
        copy_sequence(restored, both[1]);
        check_guesses(&m, restored, both[1], 1);
        close_sequence(restored);
        for (size_t i = 0; i < 2; i++) close_sequence(both[i]);
        unload(&m);
    }
}

static _Atomic uint64_t prefetched_sum;

static void add_prefetched(const qw_table *table, uint64_t row) {
    prefetched_sum += qw_mix64(row + 1);
}

/* A pass reads its own rows, and then those of as many upcoming tokens. The next one reads only
 * those that it lacks, also after another sequence's decode and when other tokens come than were
 * told. */
static void a_pass_reads_the_next_ones_ngrams(void **state) {
    enum { COUNT = 5 };
    enum { UNTOLD, TOLD, MISLED, WAYS };
    with_streams = true;
    model m = load(HYBRID, QW_QUANTIZE_4);
    uint64_t sums[WAYS][2];
    float logits[WAYS][COUNT * VOCAB];
    for (size_t way = 0; way < WAYS; way++) {
        sequence gpu = open_sequence(&m, CUDA, 1);
        sequence other = add_sequence(gpu.backend);
        m.mirrors.items[way]->table->prefetch = add_prefetched;
        qw_token told[4 * COUNT];
        memcpy(told, m.tokens, sizeof told);
        told[COUNT + 2] ^= way == MISLED;
        for (size_t pass = 0; pass < 2; pass++) {
            free(decode(other, &m, 30 + pass, 31 + pass));
            qw_span span =
                next_span(gpu, QW_PREFILL, pass ? m.tokens + COUNT : told, COUNT, logits[way]);
            span.upcoming = way != UNTOLD && pass == 0 ? 3 * COUNT : 0;
            prefetched_sum = 0;
            run_span(gpu, span);
            sums[way][pass] = prefetched_sum;
        }
        check_same(logits[way], logits[UNTOLD], COUNT);
        close_sequence(other);
        close_sequence(gpu);
    }
    CHECK(sums[UNTOLD][1] != 0 && sums[TOLD][0] == sums[UNTOLD][0] + sums[UNTOLD][1]);
    CHECK(sums[TOLD][1] == 0 && sums[MISLED][1] != 0 && sums[MISLED][1] != sums[UNTOLD][1]);
    unload(&m);
    with_streams = false;
}

/* The long call needs two passes, and several waves of attention in each. */
static void check_long_prefill(const char *name, size_t depth) {
    enum { COUNT = 9000 };
    model m = load_released(name);
    qw_token *tokens = qw_alloc(COUNT, sizeof *tokens);
    for (size_t i = 0; i < COUNT; i++) tokens[i] = m.tokens[i * i % MANY_TOKENS];
    float *logits[2];
    for (size_t i = 0; i < 2; i++) {
        sequence gpu = open_sequence(&m, CUDA, 1);
        size_t batch = i ? 450 : COUNT;
        logits[i] = qw_alloc((size_t)COUNT * VOCAB, sizeof(float));
        append_random_kv(gpu, depth, 2);
        for (size_t at = 0; at < COUNT; at += batch)
            run_span(gpu, next_span(gpu, QW_PREFILL, tokens + at, batch, logits[i] + at * VOCAB));
        close_sequence(gpu);
    }
    check_same(logits[0], logits[1], COUNT);
    free(logits[0]);
    free(logits[1]);
    free(tokens);
    unload(&m);
}

/* Flash-Next masks its keys up to row 16,384, and gathers them from there on. */
static void long_prefills_equal_short_ones(void **state) {
    check_long_prefill("35B-A3B", 28000);
    check_long_prefill("Flash-Next", 10000);
    check_long_prefill("Qwen4-35B-A3B", 40000);
}

/* Two prompts in five spans. The last is an image, and every other span has its end scored. */
static void run_prompts(const model *m, const sequence *pair, bool only_ends, float *logits) {
    static const size_t COUNTS[] = {5, 7, 68, 3, 6};
    static const size_t OWNERS[] = {0, 0, 0, 1, 1};
    float *all = qw_alloc((size_t)68 * VOCAB, sizeof *all);
    float embeddings[6 * 64];
    for (size_t i = 0; i < QW_COUNT(embeddings); i++) embeddings[i] = sinf((float)(i * i));
    qw_span spans[QW_COUNT(COUNTS)];
    size_t lengths[2] = {0, 0};
    for (size_t i = 0; i < QW_COUNT(COUNTS); lengths[OWNERS[i]] += COUNTS[i], i++) {
        sequence s = pair[OWNERS[i]];
        reserve_more(s, 100);
        spans[i] = next_span(s, QW_PREFILL, m->tokens + 20 * i, COUNTS[i], only_ends ? NULL : all);
        spans[i].position = lengths[OWNERS[i]];
        if (i == 4) spans[i].image = (qw_image_span){embeddings, 0, 3};
        if (!only_ends) run_span(s, spans[i]);
        if (i % 2) continue;
        float *row = logits + i / 2 * VOCAB;
        if (!only_ends) memcpy(row, all + (COUNTS[i] - 1) * VOCAB, VOCAB * sizeof *row);
        spans[i].want = QW_LOGITS_LAST;
        spans[i].logits = row;
    }
    if (only_ends) run_batch(pair->backend, spans, QW_COUNT(spans));
    free(all);
}

/* Attention then joins the spans, and the last layer takes only their ends. It is DeltaNet in
 * HYBRID, and attention in the others. */
static void scoring_only_the_ends_changes_no_bit(void **state) {
    enum { ENDS = 3 };
    for (size_t way = 0; way < 3; way++) {
        with_streams = way == 2;
        model m = load(way ? EXPERTS : HYBRID, QW_QUANTIZE_4);
        qw_backend *b = open_backend(&m, CUDA, 1);
        float *logits[2][3];
        float unread[4 * VOCAB];
        for (size_t only_ends = 0; only_ends < 2; only_ends++) {
            sequence pair[] = {add_sequence(b), add_sequence(b)};
            logits[only_ends][0] = qw_alloc((size_t)ENDS * VOCAB, sizeof(float));
            run_prompts(&m, pair, only_ends, logits[only_ends][0]);
            for (size_t i = 0; i < 2; i++) {
                run_span(pair[i],
                         next_span(pair[i], QW_PREFILL, m.tokens, 4, only_ends ? NULL : unread));
                logits[only_ends][1 + i] = feed(pair[i], &m, 4, 4 + ENDS, ENDS);
                close_sequence(pair[i]);
            }
        }
        for (size_t i = 0; i < 3; i++) {
            check_same(logits[1][i], logits[0][i], ENDS);
            free(logits[0][i]);
            free(logits[1][i]);
        }
        b->ops->close(b);
        unload(&m);
    }
    with_streams = false;
}

/* One sequence is never interrupted; the other is saved after each token, and moves to another GPU
 * back end whose history is in other slots. */
static void a_restore_between_tokens_changes_no_bit(void **state) {
    enum { PROMPT = 130, STEPS = 9 };
    model m = load_released("122B-A10B");
    sequence steady = open_sequence(&m, CUDA, 1);
    sequence pair[] = {open_sequence(&m, CUDA, 1), open_sequence(&m, CUDA, 0)};
    free(feed(steady, &m, 0, PROMPT, PROMPT));
    free(feed(pair[0], &m, 0, PROMPT, 47));
    free(decode(pair[1], &m, 0, 3));
    float *want = decode(steady, &m, PROMPT, PROMPT + STEPS);
    for (size_t i = 0; i < STEPS; i++) {
        copy_sequence(pair[(i + 1) % 2], pair[i % 2]);
        float *got = decode(pair[(i + 1) % 2], &m, PROMPT + i, PROMPT + i + 1);
        check_same(got, want + i * VOCAB, 1);
        free(got);
    }
    free(want);
    close_sequence(steady);
    for (size_t i = 0; i < 2; i++) close_sequence(pair[i]);
    unload(&m);
}

static void a_topk_covers_the_usual_settings(void **state) {
    qw_shape shape = shape_of(HYBRID);
    shape.vocab = 248320;
    model m = load_shape(shape, qw_random_packed_source(1, &MLX_4_BITS, 1), QW_QUANTIZE_NONE);
    sequence gpu = open_sequence(&m, CUDA, 1);
    free(decode(gpu, &m, 0, 5));
    qw_topk list;
    for (size_t ids = 0; ids <= 2048; ids += 2048) {
        qw_span span = next_span(gpu, QW_DECODE, m.tokens, 1, NULL);
        span.want = QW_LOGITS_LAST;
        span.topk = &list;
        span.topk_ids = ids;
        run_span(gpu, span);
        CHECK(list.count >= 40);
    }
    close_sequence(gpu);
    unload(&m);
}

/* Neither sequence could grow so far while the other kept its rows. */
static void released_rows_serve_another_sequence(void **state) {
    qw_error err;
    qw_shape shape = shape_of(HYBRID);
    shape.kv_heads = shape.heads = 16;
    shape.context = 1 << 23; /* 128 GiB of KV */
    model m = load_shape(shape, qw_random_source(7), QW_QUANTIZE_4);
    sequence first = open_sequence(&m, CUDA, 1);
    qw_backend *gpu = first.backend;
    sequence second = add_sequence(gpu);
    size_t spare_bytes = gpu->device_bytes - gpu->scratch_bytes;
    size_t rows = qw_min(spare_bytes / 3 * 2 / qw_shape_kv_row_bytes(&shape), shape.context);
    reserve_more(first, rows);
    CHECK(gpu->ops->reserve(gpu, second.seq, rows, &err) == QW_NO_MEMORY);
    CHECK(second.seq->capacity == 0 && strstr(err.message, "no room"));
    free(feed(first, &m, 0, 5, 5));
    gpu->ops->release(gpu, first.seq, 5);
    CHECK(first.seq->capacity == gpu->page_rows);
    reserve_more(second, rows);
    close_sequence(second);
    close_sequence(first);
    unload(&m);
}

/* What the back end sets aside for the driver. A small model's slot of the expert cache, a page and
 * a sequence's state then count as 2 MiB each. */
#define DRIVER_BYTES (768 * QW_MIB)

/* Every way in which experts are reached: a prefill that streams them, one that fetches them,
 * single tokens, a draft with more experts than the cache has slots, and the MTP layer. */
static float *run_each_kind_of_pass(model *m, float bus_share, size_t *cached, size_t *rows) {
    sequence gpu = open_sequence(m, CUDA, 1);
    if (m->host_layers) qw_cuda_set_bus_share(gpu.backend, bus_share);
    const qw_shape *shape = &m->weights->shape;
    size_t at = qw_div_up(8 * shape->experts, shape->active_experts);
    run_span(gpu, next_span(gpu, QW_PREFILL, m->tokens, at, NULL));
    const size_t counts[] = {at, 3, 5, 8, GUESSES};
    float *parts[] = {feed(gpu, m, 0, at, at), feed(gpu, m, at, at + 3, 3), decode(gpu, m, 0, 5),
                      run_draft(gpu, m, 5, 13), m->weights->has_mtp ? guess(gpu, 1) : NULL};
    float *logits = qw_alloc((at + 16 + GUESSES) * VOCAB, sizeof *logits);
    *rows = 0;
    for (size_t i = 0; i < QW_COUNT(parts) && parts[i]; *rows += counts[i++]) {
        memcpy(logits + *rows * VOCAB, parts[i], counts[i] * VOCAB * sizeof *logits);
        free(parts[i]);
    }
    *cached = qw_cuda_expert_stats(gpu.backend).cached;
    close_sequence(gpu);
    return logits;
}

/* Takes over the model. `limits` are in MiB besides the driver's, and give the cache ever more
 * slots: the last one for every expert. Where the CPU has no part, the bits are those of a model
 * that lies wholly on the GPU. */
static void check_host_experts(model m, bool with_cpu, const size_t *limits, size_t count) {
    static const float BUS_SHARES[] = {0.4F, 0};
    size_t cached = 0;
    size_t rows = 0;
    m.cpu_kernels = with_cpu ? NULL : "portable";
    m.host_layers = with_cpu;
    float *want = run_each_kind_of_pass(&m, 1, &cached, &rows);
    m.host_layers = 1;
    for (size_t i = 0; i < count; i++) {
        size_t before = cached;
        m.gpu_bytes = DRIVER_BYTES + limits[i] * QW_MIB;
        float *got = run_each_kind_of_pass(&m, BUS_SHARES[i % 2], &cached, &rows);
        print_message("%zu MiB: %zu slots\n", limits[i], cached);
        check_same(got, want, rows);
        CHECK(i == 0 || cached > before);
        free(got);
    }
    CHECK(cached == m.weights->shape.experts);
    free(want);
    unload(&m);
}

static void host_experts_change_no_bit(void **state) {
    check_host_experts(load_with_mtp(EXPERTS, QW_QUANTIZE_4), true, (size_t[]){6, 10, 26, 100}, 4);
    check_host_experts(load_with_mtp(EXPERTS, QW_QUANTIZE_4), false, (size_t[]){10, 100}, 2);
    with_streams = true;
    check_host_experts(load_with_mtp(EXPERTS, QW_QUANTIZE_8), true, (size_t[]){50, 120}, 2);
    with_streams = false;
    /* Each matrix of each layer has a layout of its own. */
    check_host_experts(load_packed(4, qw_all_layouts, qw_all_layouts_count), false,
                       (size_t[]){10, 60}, 2);
}

/* The CPU rounds a product's inputs to 8 bits, and so do its twins. */
static void check_near_reference(model *m, const float *got, size_t count) {
    sequence reference = open_sequence(m, NULL, 0);
    float *want = feed(reference, m, 0, count, count);
    check_logits(m, qw_kernels_available(0)->name, got, want, count);
    free(want);
    close_sequence(reference);
}

/* Decode adds only one slot to the cache with each pass, so most experts are misses. */
static float *decode_with_bus_share(model *m, const char *kernels, float share, size_t count) {
    m->cpu_kernels = kernels;
    sequence gpu = open_sequence(m, CUDA, 1);
    qw_cuda_set_bus_share(gpu.backend, share);
    float *logits = run_draft(gpu, m, 0, count);
    qw_expert_stats stats = qw_cuda_expert_stats(gpu.backend);
    CHECK(stats.missed > 0);
    CHECK(stats.fetched == (share > 0 || gpu.backend->cpu_rate == 0 ? stats.missed : 0));
    close_sequence(gpu);
    return logits;
}

static void check_twins(qw_layout layout, size_t hidden, uint64_t seed) {
    enum { COUNT = 2 };
    qw_shape shape = shape_of(WIDE_EXPERTS);
    shape.layers = 1;
    shape.hidden = hidden;
    shape.active_experts = shape.experts;
    model m = load_shape(shape, qw_random_packed_source(seed, &layout, 1), QW_QUANTIZE_NONE);
    m.host_layers = 1;
    float *want = decode_with_bus_share(&m, NULL, 1, COUNT);
    check_near_reference(&m, want, COUNT);
    for (size_t i = 0; qw_kernels_available(i); i++) {
        const char *name = qw_kernels_available(i)->name;
        if (strcmp(name, "avx2") != 0 && strcmp(name, "avx512bw") != 0) continue;
        float *got = decode_with_bus_share(&m, name, 0, COUNT);
        check_same(got, want, COUNT);
        free(got);
    }
    free(want);
    unload(&m);
}

static void the_cpu_and_its_twins_agree_in_every_layout(void **state) {
    static const qw_scaling TYPES[] = {QW_AFFINE_F16, QW_AFFINE_BF16, QW_AFFINE_F32};
    for (size_t i = 0; i < qw_all_layouts_count; i++)
        if (qw_coding_is_integer(qw_all_layouts[i].coding))
            check_twins(qw_all_layouts[i], i % 4 ? 256 : 1280, i);
    for (qw_coding coding = QW_INT2; coding <= QW_INT8; coding++)
        check_twins((qw_layout){coding, TYPES[coding % 3], 32U << coding / 2 % 3}, 384, coding);
}

static void host_ffns_round_only_decode_differently(void **state) {
    enum { COUNT = 8 };
    for (size_t layers = 1; layers <= 3; layers += 2) {
        model m = load_with_mtp(HYBRID, layers > 1 ? QW_QUANTIZE_NONE : QW_QUANTIZE_8);
        sequence whole = open_sequence(&m, CUDA, 1);
        m.host_layers = layers;
        sequence split = open_sequence(&m, CUDA, 1);
        CHECK(split.backend->cpu_rate > 0 && whole.backend->cpu_rate == 0);
        float *want = feed(whole, &m, 0, COUNT, COUNT);
        float *got = feed(split, &m, 0, COUNT, 5);
        check_same(got, want, COUNT);
        check_guesses(&m, split, whole, 1);
        free(got);
        free(want);
        set_length(split, 0);
        got = draft_and_decode(split, &m, 0, COUNT);
        m.weights->prequantized = true; /* For the tolerance. */
        check_near_reference(&m, got, COUNT);
        free(got);
        close_sequence(split);
        close_sequence(whole);
        unload(&m);
    }
}

static uint64_t count_fetches(sequence gpu, const model *m, size_t first, size_t end) {
    uint64_t before = qw_cuda_expert_stats(gpu.backend).fetched;
    set_length(gpu, 0);
    free(decode(gpu, m, first, end));
    return qw_cuda_expert_stats(gpu.backend).fetched - before;
}

/* The same token on an empty sequence has the same experts. */
static void host_experts_stay_cached_and_give_way_to_kv(void **state) {
    model m = load(EXPERTS, QW_QUANTIZE_4);
    m.gpu_bytes = DRIVER_BYTES + 20 * QW_MIB;
    m.host_layers = 1;
    sequence gpu = open_sequence(&m, CUDA, 1);
    qw_cuda_set_bus_share(gpu.backend, 1);
    float *want = feed(gpu, &m, 0, 4, 4);
    size_t slots = qw_cuda_expert_stats(gpu.backend).cached;
    CHECK(slots == 6); /* The experts of two tokens. */
    uint64_t fetched = 0;
    for (size_t i = 0; i < 12; i++) {
        fetched += count_fetches(gpu, &m, 1 + i, 2 + i);
        if (i > 0) CHECK(count_fetches(gpu, &m, 0, 1) == 0);
        if (i == 0) count_fetches(gpu, &m, 0, 1);
    }
    CHECK(fetched > 12);

    reserve_more(gpu, 24 * gpu.backend->page_rows);
    CHECK(qw_cuda_expert_stats(gpu.backend).cached == 0);
    CHECK(count_fetches(gpu, &m, 0, 1) == 2 * m.weights->shape.active_experts);
    set_length(gpu, 0);
    gpu.backend->ops->release(gpu.backend, gpu.seq, 0);
    float *got = feed(gpu, &m, 0, 4, 4);
    check_same(got, want, 4);
    CHECK(qw_cuda_expert_stats(gpu.backend).cached == slots);
    free(got);
    free(want);
    close_sequence(gpu);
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
        CHECK(qw_cuda_open(weights, NULL, NULL, CASES[i].limit, &gpu, &err) == QW_NO_MEMORY &&
              !gpu);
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
        cmocka_unit_test(decode_agrees_with_the_reference),
        cmocka_unit_test(decode_agrees_in_every_layout),
        cmocka_unit_test(decode_agrees_with_mixed_layouts),
        cmocka_unit_test(decode_agrees_when_shared_memory_is_short),
        cmocka_unit_test(released_head_counts_agree),
        cmocka_unit_test(released_gates_agree),
        cmocka_unit_test(attention_agrees_past_64k),
        cmocka_unit_test(decode_agrees_where_the_cut_of_the_keys_changes),
        cmocka_unit_test(drafts_in_a_row_equal_single_tokens),
        cmocka_unit_test(a_crowd_has_the_bits_of_single_tokens),
        cmocka_unit_test(long_rows_in_a_crowd_have_the_bits_of_single_tokens),
        cmocka_unit_test(guesses_agree_with_the_cpu_and_survive_a_restore),
        cmocka_unit_test(long_contexts_get_the_blocks_of_the_reference),
        cmocka_unit_test(a_pass_reads_the_next_ones_ngrams),
        cmocka_unit_test(long_prefills_equal_short_ones),
        cmocka_unit_test(scoring_only_the_ends_changes_no_bit),
        cmocka_unit_test(a_restore_between_tokens_changes_no_bit),
        cmocka_unit_test(a_topk_covers_the_usual_settings),
        cmocka_unit_test(released_rows_serve_another_sequence),
        cmocka_unit_test(host_experts_change_no_bit),
        cmocka_unit_test(the_cpu_and_its_twins_agree_in_every_layout),
        cmocka_unit_test(host_ffns_round_only_decode_differently),
        cmocka_unit_test(host_experts_stay_cached_and_give_way_to_kv),
        cmocka_unit_test(too_little_memory_is_refused_with_figures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
