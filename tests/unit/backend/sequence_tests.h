/* sequence_tests.h: the part of test_backend.c on positions, guesses, snapshots and memory. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "batch_tests.h"

static double mean_distance(const float *a, const float *b, size_t rows) {
    double sum = 0;
    for (size_t i = 0; i < rows * VOCAB; i++) sum += fabs((double)(a[i] - b[i]));
    return sum / (double)(rows * VOCAB);
}

enum { BEFORE_GAP = 12, AFTER_GAP = 12 };

/* Positions start at `start`, and jump by `gap` after BEFORE_GAP tokens. The tokens after the gap
 * go through prefill, decode and a draft. The caller frees their logits. */
static float *run_with_gap(model *m, const char *kernels, size_t start, size_t gap) {
    sequence s = open_sequence(m, kernels, 1);
    logit_rows all = {0};
    s.position_offset = start;
    free(feed(s, m, 0, BEFORE_GAP, BEFORE_GAP));
    s.position_offset += gap;
    collect(&all, feed(s, m, 20, 26, 6), 6);
    collect(&all, decode(s, m, 26, 29), 3);
    collect(&all, kernels ? run_draft(s, m, 29, 32) : decode(s, m, 29, 32), 3);
    close_sequence(s);
    return all.items;
}

/* RoPE makes attention depend only on the distance between two positions. */
static void the_reference_depends_on_relative_positions(void **state) {
    model m = load(LLAMA, QW_QUANTIZE_NONE);
    float *plain = run_with_gap(&m, NULL, 0, 0);
    float *shifted = run_with_gap(&m, NULL, 70001, 0);
    float *gapped = run_with_gap(&m, NULL, 0, 500);
    /* The keys are rounded to binary16 after they are rotated. */
    check_near(shifted, plain, AFTER_GAP, 3 * FLOAT_TOLERANCE);
    CHECK(mean_distance(gapped, plain, AFTER_GAP) > BF16_TOLERANCE);
    free(plain);
    free(shifted);
    free(gapped);
    unload(&m);
}

/* Positions may run ahead of rows, or fall behind them as they do after an image. */
static void positions_apart_from_rows_agree_with_the_reference(void **state) {
    static const struct {
        model_kind kind;
        size_t start, gap;
    } CASES[] = {{LLAMA, 0, 500}, {LLAMA, 0, (size_t)-9}, {HYBRID, 70001, 33}};
    for (size_t i = 0; i < QW_COUNT(CASES); i++) {
        model m = load(CASES[i].kind, QW_QUANTIZE_NONE);
        float *want = run_with_gap(&m, NULL, CASES[i].start, CASES[i].gap);
        float *got = run_with_gap(&m, *state, CASES[i].start, CASES[i].gap);
        check_logits(&m, *state, got, want, AFTER_GAP);
        free(got);
        free(want);
        unload(&m);
    }
}

static void phases_round_alike_where_the_back_end_says_so(void **state) {
    enum { COUNT = 10 };
    model m = load(EXPERTS, QW_QUANTIZE_4);
    sequence s = open_sequence(&m, *state, 1);
    float *want = feed(s, &m, 0, COUNT, COUNT);
    set_length(s, 0);
    float *got = decode(s, &m, 0, COUNT);
    if (s.backend->phases_round_alike) check_same(got, want, COUNT);
    check_logits(&m, *state, got, want, COUNT);
    free(got);
    free(want);
    close_sequence(s);
    unload(&m);
}

static size_t best_of(const float *logits) {
    size_t best = 0;
    for (size_t i = 0; i < VOCAB; i++) best = logits[i] > logits[best] ? i : best;
    return best;
}

/* Collects both sequences' guesses, up to the first one where rounding picks another token. */
static void collect_guesses(const sequence pair[2], size_t first_row, logit_rows all[2]) {
    float *logits[] = {guess(pair[0], first_row), guess(pair[1], first_row)};
    size_t rows = 1;
    while (rows < GUESSES &&
           best_of(logits[0] + (rows - 1) * VOCAB) == best_of(logits[1] + (rows - 1) * VOCAB))
        rows++;
    for (size_t i = 0; i < 2; i++) collect(&all[i], logits[i], rows);
}

/* After each way to add rows, and after the planes have come from the reference. */
static void guesses_agree_with_the_reference(void **state) {
    for (model_kind kind = HYBRID; kind <= EXPERTS; kind += EXPERTS) {
        model m = load_with_mtp(kind, QW_QUANTIZE_NONE);
        sequence pair[] = {open_sequence(&m, *state, 1), open_sequence(&m, NULL, 0)};
        logit_rows all[2] = {{0}};
        for (size_t i = 0; i < 2; i++) free(feed(pair[i], &m, 0, 18, 11));
        pair[0].position_offset = pair[1].position_offset = 300;
        collect_guesses(pair, 1, all);
        for (size_t i = 0; i < 2; i++) free(decode(pair[i], &m, 18, 20));
        collect_guesses(pair, 15, all);
        free(run_draft(pair[0], &m, 20, 24));
        commit(pair[0], 3);
        free(decode(pair[1], &m, 20, 23));
        collect_guesses(pair, 0, all);
        free(feed(pair[1], &m, 23, 30, 7));
        copy_sequence(pair[0], pair[1]);
        collect_guesses(pair, 1, all);
        check_logits(&m, *state, all[0].items, all[1].items, all[0].count / VOCAB);
        for (size_t i = 0; i < 2; i++) {
            free(all[i].items);
            close_sequence(pair[i]);
        }
        unload(&m);
    }
}

enum { CONTINUED = 3 + GUESSES };

/* Guesses and then decodes. The caller frees the CONTINUED rows of logits. */
static float *continue_sequence(sequence s, const model *m) {
    logit_rows all = {0};
    collect(&all, guess(s, 1), GUESSES);
    collect(&all, decode(s, m, 100, 103), 3);
    return all.items;
}

static void check_continuation(sequence s, const model *m, const float *want) {
    float *got = continue_sequence(s, m);
    check_same(got, want, CONTINUED);
    free(got);
}

static void planes_move_between_handles(void **state) {
    model m = load_with_mtp(HYBRID, QW_QUANTIZE_NONE);
    sequence original = open_sequence(&m, *state, 1);
    sequence whole = add_sequence(original.backend);
    sequence partial = add_sequence(original.backend);
    free(feed(original, &m, 0, 19, 19));
    free(decode(original, &m, 19, 21));
    copy_sequence(whole, original);
    reserve_more(partial, original.seq->length);
    set_length(partial, original.seq->length);
    for (size_t plane = 0; plane < original.backend->plane_count; plane++)
        if (!original.backend->planes[plane].drafts_only) copy_plane(partial, original, plane, 0);
    float *want = continue_sequence(original, &m);
    check_continuation(whole, &m, want);
    float *got = decode(partial, &m, 100, 103);
    check_same(got, want + (size_t)GUESSES * VOCAB, 3);
    free(got);
    free(want);
    close_sequence(partial);
    close_sequence(whole);
    close_sequence(original);
    unload(&m);
}

static void copy_state(sequence to, sequence from) {
    qw_error err;
    CHECK_OK(to.backend->ops->copy_state(to.backend, to.seq, from.seq, &err));
}

/* The snapshot is taken while a draft is open, which must stay out of it. */
static void a_snapshot_of_the_state_undoes_later_tokens(void **state) {
    model m = load_with_mtp(HYBRID, QW_QUANTIZE_NONE);
    sequence s = open_sequence(&m, *state, 1);
    sequence snapshot = add_sequence(s.backend);
    free(feed(s, &m, 0, 9, 9));
    free(run_draft(s, &m, 9, 13));
    commit(s, 3);
    free(run_draft(s, &m, 50, 52));
    size_t length = s.seq->length;
    copy_state(snapshot, s);
    CHECK(snapshot.seq->length == 0 && snapshot.seq->capacity == 0);
    for (size_t plane = 0; plane < s.backend->plane_count; plane++)
        if (s.backend->planes[plane].kind == QW_PLANE_STATE) check_same_plane(snapshot, s, plane);
    float *want = continue_sequence(s, &m);
    for (size_t undo = 0; undo < 2; undo++) {
        free(undo ? decode(s, &m, 60, 62) : feed(s, &m, 60, 65, 5));
        set_length(s, length);
        copy_state(s, snapshot);
        check_continuation(s, &m, want);
    }
    free(want);
    close_sequence(snapshot);
    close_sequence(s);
    unload(&m);
}

/* The target has more rows than are copied, and must keep them. */
static void copied_rows_fork_a_sequence(void **state) {
    enum { SHARED = 300, LONGER = 310 };
    qw_error err;
    model m = load_with_mtp(HYBRID, QW_QUANTIZE_NONE);
    sequence original = open_sequence(&m, *state, 1);
    sequence fork = add_sequence(original.backend);
    qw_backend *b = original.backend;
    append_random_kv(original, SHARED - 5, 1);
    free(feed(original, &m, 0, 5, 5));
    append_random_kv(fork, LONGER, 2);
    size_t size;
    char *before = save_plane(fork, QW_PLANE_KV, &size);
    CHECK_OK(b->ops->copy_rows(b, fork.seq, original.seq, SHARED, &err));
    CHECK(fork.seq->length == LONGER);
    char *after = save_plane(fork, QW_PLANE_KV, &size);
    size_t copied = SHARED * b->planes[QW_PLANE_KV].unit_bytes;
    CHECK(memcmp(before + copied, after + copied, size - copied) == 0);
    set_length(fork, SHARED);
    copy_state(fork, original);
    float *want = continue_sequence(original, &m);
    set_length(original, 0);
    free(feed(original, &m, 30, 33, 3)); /* The fork must not see this. */
    check_continuation(fork, &m, want);
    free(want);
    free(after);
    free(before);
    close_sequence(fork);
    close_sequence(original);
    unload(&m);
}

static void shared_pages_outlive_the_sequence_that_wrote_them(void **state) {
    qw_error err;
    model m = load_with_mtp(HYBRID, QW_QUANTIZE_NONE);
    qw_backend *b = open_backend(&m, *state, 1);
    size_t shared = b->ops->share_rows ? b->page_rows : 0;
    sequence all[] = {add_sequence(b), add_sequence(b), add_sequence(b)};
    append_random_kv(all[0], shared + 2, 1);
    free(feed(all[0], &m, 0, 5, 5));
    for (size_t i = 1; i < 3; i++) {
        size_t length = all[0].seq->length;
        if (shared) CHECK_OK(b->ops->share_rows(b, all[i].seq, all[i - 1].seq, length, &err));
        CHECK(all[i].seq->capacity == shared);
        reserve_more(all[i], length);
        CHECK_OK(b->ops->copy_rows(b, all[i].seq, all[i - 1].seq, length, &err));
        set_length(all[i], length);
        copy_state(all[i], all[0]);
    }
    float *want = continue_sequence(all[0], &m);
    CHECK(!shared || b->ops->shared_rows(b, all[2].seq, all[0].seq) == shared);
    close_sequence(all[0]);
    free(feed(all[1], &m, 30, 33, 3)); /* The last one must not see this. */
    CHECK(!shared || b->ops->shared_rows(b, all[2].seq, NULL) == shared);
    close_sequence(all[1]);
    CHECK(!shared || b->ops->shared_rows(b, all[2].seq, NULL) == 0);
    sequence other = add_sequence(b); /* It would get any page that was given back. */
    append_random_kv(other, shared + 1, 3);
    check_continuation(all[2], &m, want);
    free(want);
    close_sequence(other);
    close_sequence(all[2]);
    b->ops->close(b);
    unload(&m);
}

enum { LINKS = 4, OTHER_TOKENS = 6 };

/* A prompt in LINKS spans, with another sequence's span among them. Handles 0 and 1 are those
 * sequences, and the others get the snapshots. The caller frees the logits. */
static float *run_chain(const model *m, const sequence *handles, const size_t *ends, bool chained) {
    size_t total = ends[LINKS - 1];
    float *logits = qw_alloc((total + OTHER_TOKENS) * VOCAB, sizeof *logits);
    qw_span spans[LINKS + 1];
    reserve_more(handles[0], total);
    spans[1] =
        next_span(handles[1], QW_PREFILL, m->tokens + 400, OTHER_TOKENS, logits + total * VOCAB);
    if (!chained) run_span(handles[1], spans[1]);
    for (size_t i = 0, at = 0; i < LINKS; at = ends[i++]) {
        qw_span *span = &spans[i + (i > 0)];
        *span =
            next_span(handles[0], QW_PREFILL, m->tokens + at, ends[i] - at, logits + at * VOCAB);
        span->position = at + 10 * i;
        if (chained) {
            span->snapshot = handles[2 + i].seq;
        } else {
            run_span(handles[0], *span);
            copy_state(handles[2 + i], handles[0]);
        }
    }
    if (chained) run_batch(handles[0].backend, spans, QW_COUNT(spans));
    return logits;
}

/* One span is shorter than the convolution's history, and the last crosses a pass of the CPU. */
static void chained_spans_equal_separate_runs(void **state) {
    static const size_t ENDS[LINKS] = {9, 11, 78, 262};
    model m = load_with_mtp(HYBRID, QW_QUANTIZE_4);
    qw_backend *b = open_backend(&m, *state, 1);
    if (b->chains_spans) {
        sequence handles[2][2 + LINKS];
        float *logits[2];
        for (size_t chained = 0; chained < 2; chained++) {
            for (size_t i = 0; i < 2 + LINKS; i++) handles[chained][i] = add_sequence(b);
            logits[chained] = run_chain(&m, handles[chained], ENDS, chained);
        }
        check_same(logits[1], logits[0], ENDS[LINKS - 1] + OTHER_TOKENS);
        for (size_t i = 0; i < 2 + LINKS; i++) {
            for (size_t plane = 0; plane < b->plane_count; plane++)
                check_same_plane(handles[0][i], handles[1][i], plane);
            close_sequence(handles[0][i]);
            close_sequence(handles[1][i]);
        }
        free(logits[0]);
        free(logits[1]);
    } else {
        print_message("%s does not chain spans\n", b->name);
    }
    b->ops->close(b);
    unload(&m);
}

/* A new sequence may get the memory of a closed one. */
static void new_and_emptied_sequences_start_afresh(void **state) {
    model m = load_with_mtp(HYBRID, QW_QUANTIZE_NONE);
    qw_backend *b = open_backend(&m, *state, 1);
    sequence s = add_sequence(b);
    free(decode(s, &m, 0, 2));
    float *want = continue_sequence(s, &m);
    for (size_t reopen = 0; reopen < 2; reopen++) {
        free(run_draft(s, &m, 40, 43));
        if (reopen) {
            close_sequence(s);
            s = add_sequence(b);
        } else {
            set_length(s, 0);
        }
        free(decode(s, &m, 0, 2));
        check_continuation(s, &m, want);
    }
    free(want);
    close_sequence(s);
    b->ops->close(b);
    unload(&m);
}

/* 0 where the system has no /proc. */
static size_t resident_bytes(void) {
    char line[128] = "0 0";
    FILE *file = fopen("/proc/self/statm", "r");
    if (file) CHECK(fgets(line, sizeof line, file) && fclose(file) == 0);
    return strtoul(line + strcspn(line, " "), NULL, 10) * (size_t)sysconf(_SC_PAGESIZE);
}

/* Only the host's memory is measured here, and a device's in its own tests. */
static void release_returns_memory_and_keeps_rows_in_use(void **state) {
    enum { KEPT = 20 };
    model m = load_with_mtp(HYBRID, QW_QUANTIZE_NONE);
    sequence s = open_sequence(&m, *state, 1);
    sequence snapshot = add_sequence(s.backend);
    qw_backend *b = s.backend;
    free(feed(s, &m, 0, KEPT, KEPT));
    CHECK(s.seq->capacity == qw_round_up(KEPT, b->page_rows));
    copy_state(snapshot, s);
    float *want = continue_sequence(s, &m);
    size_t filled_bytes = b->arena ? QW_MIB : 32 * QW_MIB;
    size_t rows = qw_max(filled_bytes / b->planes[QW_PLANE_KV].unit_bytes, 2 * b->page_rows);
    for (size_t done = 0; done < rows; done += 512) append_random_kv(s, 512, 1);
    size_t resident = b->arena ? 0 : resident_bytes();
    set_length(s, KEPT);
    copy_state(s, snapshot);
    b->ops->release(b, s.seq, KEPT);
    CHECK(s.seq->capacity == qw_round_up(KEPT, b->page_rows));
    CHECK(resident == 0 || resident_bytes() + filled_bytes / 2 < resident);
    check_continuation(s, &m, want);
    set_length(s, 0);
    b->ops->release(b, s.seq, 0);
    CHECK(s.seq->capacity == 0);
    free(want);
    close_sequence(snapshot);
    close_sequence(s);
    unload(&m);
}

/* Another thread's job: to copy `length` rows of `running`, and the snapshot's state, to `copy`. */
typedef struct {
    qw_backend *backend;
    qw_seq *running, *snapshot, *copy;
    size_t length;
    atomic_bool stop;
    qw_status status;
} copier;

static qw_status copy_planes(const copier *c) {
    qw_backend *b = c->backend;
    qw_error err;
    qw_status st = QW_OK;
    for (size_t plane = 0; plane < b->plane_count && st == QW_OK; plane++) {
        bool rows = b->planes[plane].kind == QW_PLANE_ROWS;
        size_t units = rows ? c->length : b->planes[plane].units;
        void *bytes = qw_alloc(units, b->planes[plane].unit_bytes);
        st = b->ops->save(b, rows ? c->running : c->snapshot, plane, 0, units, bytes, &err);
        if (st == QW_OK) st = b->ops->load(b, c->copy, plane, 0, units, bytes, &err);
        free(bytes);
    }
    return st;
}

static void *copy_until_stopped(void *context) {
    copier *c = context;
    do c->status = copy_planes(c);
    while (c->status == QW_OK && !atomic_load(&c->stop));
    return NULL;
}

/* The rows end inside a tile of keys, which the owner goes on filling. */
static void copies_run_beside_the_owning_thread(void **state) {
    enum { LENGTH = 27 };
    model m = load_with_mtp(HYBRID, QW_QUANTIZE_NONE);
    sequence s = open_sequence(&m, *state, 1);
    sequence snapshot = add_sequence(s.backend);
    sequence copy = add_sequence(s.backend);
    free(feed(s, &m, 0, LENGTH, LENGTH));
    copy_state(snapshot, s);
    reserve_more(copy, LENGTH);
    set_length(copy, LENGTH);
    copier c = {s.backend, s.seq, snapshot.seq, copy.seq, LENGTH};
    bool concurrent = s.backend->concurrent_copies;
    pthread_t thread = {0};
    if (concurrent) CHECK(pthread_create(&thread, NULL, copy_until_stopped, &c) == 0);
    float *want = continue_sequence(s, &m);
    for (size_t round = 1; round <= 3; round++) {
        reserve_more(s, round * round * s.backend->page_rows);
        free(run_draft(s, &m, 40, 43));
        commit(s, 2);
        free(feed(s, &m, 50, 53, 3));
    }
    atomic_store(&c.stop, true);
    if (concurrent)
        pthread_join(thread, NULL);
    else
        c.status = copy_planes(&c);
    CHECK(c.status == QW_OK);
    check_continuation(copy, &m, want);
    free(want);
    close_sequence(copy);
    close_sequence(snapshot);
    close_sequence(s);
    unload(&m);
}
