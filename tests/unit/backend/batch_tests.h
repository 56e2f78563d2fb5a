/* batch_tests.h: the part of test_backend.c that compares batches of spans with solo runs. */
#pragma once
#include "support/small_models.h"

/* Each sequence exists twice: on a back end that runs batches, and on one that runs it alone. */
typedef struct {
    model m;
    const char *kernels;
    uint64_t seed;
    size_t count;
    sequence *batched, *solo;
    logit_rows got, want;
} twins;

/* What one sequence does in one batch. */
typedef struct {
    qw_phase phase;
    size_t count; /* 0 leaves it out. */
    qw_logits want;
    size_t kept; /* Of a draft. */
} move;

/* The sequences differ in depth, in window, and in how far their positions lie from their rows. */
static twins open_twins(model_kind kind, const char *kernels, size_t most) {
    static const qw_window WINDOWS[] = {{0, 0}, {4, 9}, {0, 0}, {0, 40}};
    static const size_t DEPTHS[] = {0, 250, 5, 60, 17};
    twins t = {load_with_mtp(kind, QW_QUANTIZE_4), kernels, .seed = kind + most};
    qw_backend *batched = open_backend(&t.m, kernels, 1);
    qw_backend *solo = open_backend(&t.m, kernels, 0);
    t.count = qw_min(most, batched->max_decode_tokens);
    t.batched = qw_alloc(t.count, sizeof *t.batched);
    t.solo = qw_alloc(t.count, sizeof *t.solo);
    for (size_t i = 0; i < 2 * t.count; i++) {
        size_t n = i / 2;
        sequence s = add_sequence(i % 2 ? solo : batched);
        s.owns_backend = n == 0;
        s.window = WINDOWS[n % QW_COUNT(WINDOWS)];
        s.position_offset = n % 3 * 1001;
        append_random_kv(s, DEPTHS[n % QW_COUNT(DEPTHS)], 1);
        (i % 2 ? t.solo : t.batched)[n] = s;
    }
    return t;
}

static void check_same_plane(sequence a, sequence b, size_t plane) {
    size_t sizes[2];
    char *bytes[] = {save_plane(a, plane, &sizes[0]), save_plane(b, plane, &sizes[1])};
    CHECK(sizes[0] == sizes[1] && memcmp(bytes[0], bytes[1], sizes[0]) == 0);
    free(bytes[0]);
    free(bytes[1]);
}

static void compare_and_close(twins *t) {
    CHECK(t->got.count == t->want.count && t->got.count > 0);
    check_split(&t->m, t->kernels, t->got.items, t->want.items, t->got.count / VOCAB);
    for (size_t i = t->count; i-- > 0;) {
        CHECK(t->batched[i].seq->length == t->solo[i].seq->length);
        for (size_t plane = 0; plane < t->solo[i].backend->plane_count; plane++)
            if (!is_mlx(t->kernels)) check_same_plane(t->batched[i], t->solo[i], plane);
        close_sequence(t->batched[i]);
        close_sequence(t->solo[i]);
    }
    free(t->got.items);
    free(t->want.items);
    free(t->batched);
    free(t->solo);
    unload(&t->m);
}

static bool is_draft(move mv) {
    return mv.phase == QW_DECODE && mv.count > 1;
}

static size_t wanted_floats(const qw_span *span) {
    return VOCAB * (span->want == QW_LOGITS_ALL ? span->count : span->want == QW_LOGITS_LAST);
}

/* `moves` has one for each sequence. The batch lists them from a random one on, and its drafts are
 * committed in the opposite order. */
static void play_batch(twins *t, const move *moves) {
    qw_span *spans = qw_alloc(t->count, sizeof *spans);
    size_t count = 0;
    size_t start = random_below(&t->seed, t->count);
    for (size_t n = 0; n < t->count; n++) {
        size_t i = (start + n) % t->count;
        move mv = moves[i];
        if (mv.count == 0) continue;
        const qw_token *tokens = t->m.tokens + random_below(&t->seed, MANY_TOKENS - mv.count);
        float *logits = qw_alloc(mv.count * VOCAB, sizeof *logits);
        qw_span alone = next_span(t->solo[i], mv.phase, tokens, mv.count, logits);
        alone.want = mv.want;
        run_batch(t->solo[i].backend, &alone, 1);
        if (is_draft(mv)) commit(t->solo[i], mv.kept);
        QW_APPEND(&t->want, logits, wanted_floats(&alone));
        for (size_t j = 0; j < mv.count * VOCAB; j++) logits[j] = NAN;
        spans[count] = next_span(t->batched[i], mv.phase, tokens, mv.count, logits);
        spans[count].topk_ids = i % 2 ? VOCAB / 3 : 0;
        spans[count++].want = mv.want;
    }
    if (count > 0) run_batch(t->batched[0].backend, spans, count);
    for (size_t n = t->count; n-- > 0;) {
        size_t i = (start + n) % t->count;
        /* With nothing to keep, the next batch has to drop the draft. */
        if (is_draft(moves[i]) && moves[i].kept > 0) commit(t->batched[i], moves[i].kept);
    }
    for (size_t i = 0; i < count; i++) {
        QW_APPEND(&t->got, spans[i].logits, wanted_floats(&spans[i]));
        free(spans[i].logits);
    }
    free(spans);
}

/* Every sequence guesses, each a different number of tokens. */
static void play_guesses(twins *t) {
    qw_error err;
    qw_backend *batched = t->batched[0].backend;
    qw_backend *solo = t->solo[0].backend;
    qw_guess *guesses = qw_alloc(t->count, sizeof *guesses);
    struct {
        qw_token out[GUESSES];
        float logits[GUESSES * VOCAB];
    } *results = qw_alloc(t->count + 1, sizeof *results), *alone = results + t->count;
    for (size_t i = 0; i < t->count; i++) {
        size_t first_row = random_below(&t->seed, t->batched[i].seq->length + 1);
        guesses[i] = next_guess(t->batched[i], first_row, 1 + (i + first_row) % GUESSES,
                                results[i].out, results[i].logits);
        guesses[i].token = t->m.tokens[i];
    }
    CHECK_OK(batched->ops->guess(batched, guesses, t->count, &err));
    for (size_t i = 0; i < t->count; i++) {
        const qw_guess *g = &guesses[i];
        qw_guess twin = next_guess(t->solo[i], g->first_row, g->count, alone->out, alone->logits);
        twin.token = g->token;
        CHECK_OK(solo->ops->guess(solo, &twin, 1, &err));
        check_greedy(g);
        /* Where rounding picks another token, the later rows cannot be compared. */
        size_t rows = 1;
        while (rows < g->count && g->out[rows - 1] == twin.out[rows - 1]) rows++;
        QW_APPEND(&t->got, g->logits, rows * VOCAB);
        QW_APPEND(&t->want, twin.logits, rows * VOCAB);
    }
    free(results);
    free(guesses);
}

static void play_random_batch(twins *t) {
    const qw_backend *b = t->batched[0].backend;
    move *moves = qw_alloc(t->count, sizeof *moves);
    size_t spare = b->max_decode_tokens - t->count; /* Beyond one token for each sequence. */
    for (move *mv = moves; mv < moves + t->count; mv++) {
        size_t choice = random_below(&t->seed, 8);
        *mv = (move){QW_DECODE, choice > 0, QW_LOGITS_ALL};
        if (choice >= 6) {
            *mv = (move){QW_PREFILL, 1 + random_below(&t->seed, 20)};
            mv->want = (qw_logits)random_below(&t->seed, 3);
        } else if (choice >= 3) {
            mv->count += random_below(&t->seed, qw_min(qw_min(b->max_draft, 6), spare + 1));
            mv->kept = random_below(&t->seed, mv->count + 1);
            spare -= mv->count - 1;
        }
    }
    play_batch(t, moves);
    free(moves);
}

static void mixed_batches_equal_solo_runs(void **state) {
    /* More prefill tokens than one pass of the CPU takes, and then drafts cut in three places. */
    static const move OPENINGS[][4] = {
        {{QW_PREFILL, 130, QW_LOGITS_LAST},
         {QW_DECODE, 1, QW_LOGITS_LAST},
         {QW_PREFILL, 135, QW_LOGITS_ALL},
         {QW_DECODE, 3, QW_LOGITS_ALL, 2}},
        {{QW_DECODE, 2, QW_LOGITS_ALL, 2},
         {QW_DECODE, 3, QW_LOGITS_ALL, 1},
         {QW_DECODE, 2, QW_LOGITS_LAST, 0},
         {QW_DECODE, 1, QW_LOGITS_NONE}},
    };
    for (model_kind kind = HYBRID; kind <= EXPERTS; kind += EXPERTS) {
        twins t = open_twins(kind, *state, QW_COUNT(OPENINGS[0]));
        for (size_t i = kind == HYBRID ? 0 : 1; i < QW_COUNT(OPENINGS); i++)
            play_batch(&t, OPENINGS[i]);
        for (size_t round = 0; round < 6; round++) {
            play_random_batch(&t);
            if (round % 3 == 2) play_guesses(&t);
        }
        compare_and_close(&t);
    }
}

/* Every batch size up to 9 has kernels of its own, and the last batch is as large as it may be. */
static void decode_batches_of_any_size_equal_solo_runs(void **state) {
    twins t = open_twins(EXPERTS, *state, SIZE_MAX);
    move *moves = qw_alloc(t.count, sizeof *moves);
    for (size_t size = 1; size <= t.count; size++) {
        moves[size - 1] = (move){QW_DECODE, 1, QW_LOGITS_LAST};
        if ((size > 1 && size <= 9) || size == t.count) play_batch(&t, moves);
    }
    play_guesses(&t);
    free(moves);
    compare_and_close(&t);
}
