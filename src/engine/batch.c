#include "engine/batch.h"

#include <stdlib.h>

#include "base/clock.h"

/* Scoring needs a row of logits for each token, which is a megabyte. */
enum { MAX_SCORED_TOKENS = 32 };

void qw_batcher_init(qw_batcher *b, const qw_engine_config *config, qw_slots *slots) {
    *b = (qw_batcher){config, slots};
    for (qw_token id = 0; (size_t)id < config->spelling.vocab; id++) {
        bool control = false;
        if (config->spelling.piece(config->spelling.context, id, &control).size == 0) continue;
        while (b->row.usable < (size_t)id) QW_PUSH(&b->row.holes, (qw_token)b->row.usable++);
        b->row.usable++;
    }
}

void qw_batcher_free(qw_batcher *b) {
    free(b->row.holes.items);
    free(b->logits);
    free(b->lists);
    free(b->spans.items);
}

static qw_backend *backend_of(const qw_batcher *b) {
    return b->slots->device.backend;
}

void qw_batcher_follow_backend(qw_batcher *b) {
    const qw_backend *backend = backend_of(b);
    free(b->logits);
    free(b->lists);
    b->logits = NULL;
    b->lists = NULL;
    if (!backend) return;
    b->limits = (qw_batch_limits){backend->min_prefill, backend->best_prefill, backend->max_draft,
                                  backend->max_decode_tokens, backend->streaming_seconds};
    size_t rows = b->slots->max_count + QW_TRANSIENT_SLOTS +
                  (backend->has_topk ? 0 : backend->max_decode_tokens);
    b->row.size = backend->shape->vocab;
    b->logits = qw_alloc(rows * b->row.size, sizeof *b->logits);
    b->lists = qw_alloc(backend->has_topk ? backend->max_decode_tokens : 0, sizeof *b->lists);
    qw_drafting drafting = b->config->drafting;
    drafting.mtp &= backend->has_mtp;
    b->drafter = qw_drafter_make(drafting);
}

static qw_sequence *sequence_of(const qw_job *job) {
    return &job->slot->sequence;
}

/* --- Snapshots --- */

static qw_status take_due_snapshot(qw_slots *slots, qw_job *job, size_t tokens, qw_error *err) {
    if (job->slot->discarded) return QW_OK;
    qw_save_place place = {tokens, qw_job_prompt_left(job) == 0,
                           qw_slots_may_queue(slots, job->slot)};
    return qw_take_due_snapshot(&slots->rules, sequence_of(job), &job->marks, place, err);
}

static size_t next_save_point(const qw_batcher *b, const qw_job *job, size_t after) {
    if (job->slot->discarded) return SIZE_MAX;
    return qw_next_save_point(&b->slots->rules, sequence_of(job), &job->marks, after);
}

qw_status qw_prepare_job(qw_slots *slots, qw_job *job, qw_error *err) {
    qw_sequence *s = sequence_of(job);
    QW_TRY(qw_device_reserve(s->device, s->handle, qw_sequence_length(s) + 1, err));
    return take_due_snapshot(slots, job, qw_sequence_length(s), err);
}

static bool chains_spans(const qw_batcher *b, const qw_job *job) {
    return backend_of(b)->chains_spans && !qw_job_is_scoring(job);
}

/* Makes the snapshots that lie within the next `count` tokens, for the back end to fill. Returns
 * how many tokens can be run: they end where a snapshot cannot be had yet. */
static size_t chain_snapshots(qw_batcher *b, qw_job *job, size_t count) {
    size_t length = qw_sequence_length(sequence_of(job));
    for (size_t at = length; (at = next_save_point(b, job, at)) < length + count;) {
        qw_error ignored;
        if (take_due_snapshot(b->slots, job, at, &ignored) != QW_OK) return at - length;
    }
    return count;
}

/* --- Choosing the tokens --- */

static qw_runnable describe(const qw_batcher *b, const qw_job *job) {
    size_t length = qw_sequence_length(sequence_of(job));
    size_t left = qw_job_prompt_left(job);
    size_t most = qw_job_is_scoring(job) ? qw_min(left, MAX_SCORED_TOKENS) : left;
    most = qw_min(most, qw_embedded_tokens(&job->images, &job->key, job->fed));
    if (left > 0 && !chains_spans(b, job)) {
        most = qw_min(most, next_save_point(b, job, length) - length);
        most = qw_min(most, qw_run_at(&job->images, &job->key, job->fed).count);
    }
    return (qw_runnable){
        left, most, length, job->served_at, job->request.ahead, job->outcome.generated_tokens == 1};
}

static void add_prompt(qw_batcher *b, qw_batch_entry *e, size_t count) {
    qw_job *job = e->job;
    e->phase = QW_PREFILL;
    e->count = chains_spans(b, job) ? chain_snapshots(b, job, count) : count;
    e->samples = job->fed + e->count == job->key.tokens.count && job->request.max_tokens > 0;
}

/* The tokens that a decode span may have, up to `most`. No room is made for a draft. */
static size_t decode_room(const qw_batcher *b, const qw_job *job, size_t most) {
    qw_sequence *s = sequence_of(job);
    size_t length = qw_sequence_length(s);
    most = qw_min(most, next_save_point(b, job, length) - length);
    most = qw_min(most, b->config->budget.context - 1 - length);
    qw_error ignored;
    if (most > 1 && qw_device_reserve(s->device, s->handle, length + most, &ignored) != QW_OK)
        return s->handle->capacity - length;
    return qw_max(most, 1);
}

static void add_reply(qw_batcher *b, qw_batch_entry *e, size_t most, size_t replies) {
    qw_job *job = e->job;
    const qw_tokens *text = &job->key.tokens;
    size_t unfed = text->count - job->fed;
    e->phase = QW_DECODE;
    e->samples = unfed == 1;
    /* A reply whose checkpoint was lost feeds its own tokens again, all but the last. */
    size_t wanted =
        e->samples ? job->request.max_tokens - job->outcome.generated_tokens : unfed - 1;
    most = decode_room(b, job, qw_min(most, wanted));
    if (!e->samples) {
        memcpy(e->tokens, text->items + job->fed, (e->count = most) * sizeof *e->tokens);
        return;
    }
    e->draft = qw_drafter_plan(&b->drafter, &job->lookup, text, replies, most - 1);
    e->count = 1 + e->draft.tokens;
    e->tokens[0] = text->items[job->fed];
    if (e->draft.source == QW_BY_LOOKUP)
        qw_match_guess(job->lookup.match, text->items, text->count, e->tokens + 1, e->draft.tokens);
}

/* The jobs that must run alone get every other batch, in turn. */
static size_t choose_jobs(qw_batcher *b, qw_job *const *ready, size_t count, qw_job **out) {
    qw_job *loner = NULL;
    size_t chosen = 0;
    for (size_t i = 0; i < count; i++) {
        if (!ready[i]->runs_alone)
            out[chosen++] = ready[i];
        else if (!loner || ready[i]->served_at < loner->served_at)
            loner = ready[i];
    }
    b->ran_alone = loner && (chosen == 0 || !b->ran_alone);
    if (b->ran_alone) out[0] = loner;
    return b->ran_alone ? 1 : chosen;
}

static qw_batch_timing choose_entries(qw_batcher *b, qw_job *const *ready, size_t ready_count,
                                      bool hurried) {
    qw_job *jobs[QW_MAX_RUNNING];
    qw_runnable runnable[QW_MAX_RUNNING];
    size_t tokens[QW_MAX_RUNNING];
    size_t count = choose_jobs(b, ready, ready_count, jobs);
    hurried |= count < ready_count;
    for (size_t i = 0; i < count; i++) runnable[i] = describe(b, jobs[i]);
    qw_plan_batch(runnable, count, b->limits, b->costs, hurried, qw_now(), tokens);
    qw_batch_timing timing = {0};
    for (size_t i = 0; i < count; i++) timing.replies += tokens[i] && !runnable[i].prompt_left;
    b->entry_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] == 0) continue;
        qw_batch_entry *e = &b->entries[b->entry_count++];
        *e = (qw_batch_entry){jobs[i]};
        if (runnable[i].prompt_left == 0) {
            add_reply(b, e, tokens[i], timing.replies);
            continue;
        }
        add_prompt(b, e, tokens[i]);
        timing.prompt_tokens += e->count;
        timing.depth = qw_max(timing.depth, runnable[i].depth);
    }
    return timing;
}

static qw_status guess_drafts(qw_batcher *b, qw_decode_timing *timing, qw_error *err) {
    qw_guess guesses[QW_MAX_RUNNING];
    size_t count = 0;
    for (qw_batch_entry *e = b->entries; e < b->entries + b->entry_count; e++) {
        timing->drafted += e->draft.tokens;
        if (e->draft.source != QW_BY_MTP) continue;
        const qw_sequence *s = sequence_of(e->job);
        size_t length = qw_sequence_length(s);
        size_t first = qw_max(s->quality.draft_start,
                              qw_window_start((qw_window){0, b->config->window.recent}, length));
        size_t position = length - qw_run_at(&e->job->images, &e->job->key, e->job->fed).lag;
        guesses[count++] =
            (qw_guess){s->handle,       e->tokens[0], position, qw_min(first, length),
                       e->draft.tokens, e->tokens + 1};
        timing->guessed += e->draft.tokens;
    }
    return count ? backend_of(b)->ops->guess(backend_of(b), guesses, count, err) : QW_OK;
}

/* --- Spans --- */

/* Gives each entry that samples its part of the buffers. */
static void share_buffers(qw_batcher *b) {
    float *logits = b->logits;
    qw_topk *lists = b->lists;
    for (qw_batch_entry *e = b->entries; e < b->entries + b->entry_count; e++) {
        if (!e->samples) continue;
        bool has_lists = e->phase == QW_DECODE && backend_of(b)->has_topk;
        e->logits = logits;
        logits += b->row.size * (e->phase == QW_DECODE && !has_lists ? e->count : 1);
        if (!has_lists) continue;
        e->lists = lists;
        lists += e->count;
    }
}

/* The first snapshot that lies beyond this many tokens, or NULL. */
static const qw_snapshot *snapshot_after(const qw_sequence *s, size_t tokens) {
    for (size_t i = 0; i < s->snapshots.count; i++)
        if (s->snapshots.items[i].tokens > tokens) return &s->snapshots.items[i];
    return NULL;
}

static qw_image_span image_span_of(const qw_batcher *b, qw_token_run run) {
    if (!run.image) return (qw_image_span){0};
    qw_image_span whole = {run.image->embeddings->values.data, 0, run.image->about.grid.cols};
    return qw_image_span_from(whole, run.first, backend_of(b)->shape->hidden);
}

/* Adds the job's span in pieces, which end at each snapshot to fill and at each edge of an image.
 * Only the last piece gives logits, and tells of upcoming tokens. */
static void add_pieces(qw_batcher *b, const qw_job *job, qw_span whole) {
    const qw_sequence *s = sequence_of(job);
    for (size_t done = 0; done < whole.count;) {
        size_t row = qw_sequence_length(s) + done;
        qw_token_run run = qw_run_at(&job->images, &job->key, job->fed + done);
        const qw_snapshot *snapshot = snapshot_after(s, row);
        size_t count = qw_min(whole.count - done, run.count);
        if (snapshot) count = qw_min(count, snapshot->tokens - row);
        qw_span piece = whole;
        if (done + count < whole.count)
            piece = (qw_span){whole.seq, whole.phase, .window = whole.window};
        piece.tokens = whole.tokens + done;
        piece.count = count;
        piece.position = row - run.lag;
        piece.image = image_span_of(b, run);
        if (snapshot && snapshot->tokens == row + count) piece.snapshot = snapshot->handle;
        QW_PUSH(&b->spans, piece);
        done += count;
    }
}

static void add_spans(qw_batcher *b, qw_batch_entry *e) {
    qw_job *job = e->job;
    qw_sequence *s = sequence_of(job);
    const qw_token *tokens = e->phase == QW_DECODE ? e->tokens : job->key.tokens.items + job->fed;
    qw_span span = {s->handle, e->phase, tokens, e->count,
                    .window = qw_sequence_window(s, &b->config->window, tokens, e->count)};
    if (e->phase == QW_PREFILL) span.upcoming = qw_job_prompt_left(job) - e->count;
    if (e->samples) {
        span.want = e->phase == QW_DECODE && e->count > 1 ? QW_LOGITS_ALL : QW_LOGITS_LAST;
        span.logits = e->lists ? NULL : e->logits;
        span.topk = e->lists;
        span.topk_ids = e->lists ? b->row.usable : 0;
    }
    if (e->phase == QW_PREFILL && qw_job_is_scoring(job)) {
        qw_error err;
        if (qw_pages_alloc(e->count * b->row.size * sizeof(float), &e->scores, &err) != QW_OK) {
            qw_job_fail(job, QW_NO_MEMORY, err.message);
            return;
        }
        span.want = QW_LOGITS_ALL;
        span.logits = e->scores.data;
    }
    add_pieces(b, job, span);
}

/* --- After the run --- */

static qw_next_logits logits_after(const qw_batcher *b, const qw_batch_entry *e, size_t index,
                                   size_t length) {
    qw_next_logits next = {b->row, e->lists ? &e->lists[index] : NULL, index,
                           length + 1 >= b->config->budget.context};
    next.row.values = e->logits + (e->lists ? 0 : index * b->row.size);
    return next;
}

static qw_status finish_prompt(qw_batcher *b, qw_batch_entry *e, qw_error *err) {
    qw_job *job = e->job;
    if (e->scores.data) {
        qw_logit_row rows = b->row;
        rows.values = e->scores.data;
        if (e->samples)
            memcpy(e->logits, rows.values + (e->count - 1) * rows.size, rows.size * sizeof(float));
        QW_TRY(qw_job_score(job, rows, e->count, err));
    }
    size_t before = qw_sequence_length(sequence_of(job));
    qw_job_advance(job, e->count, QW_PREFILL);
    for (size_t i = 0; i < job->marks.count; i++) /* Waiting jobs may want a snapshot there. */
        if (job->marks.items[i].token >= before && job->marks.items[i].token <= before + e->count)
            qw_slots_note_change(b->slots);
    if (!e->samples) {
        /* Now, so that a job that copies the sequence knows of the save. A failure comes again
         * when the job is prepared. */
        qw_error ignored;
        if (!job->ended) take_due_snapshot(b->slots, job, before + e->count, &ignored);
        return QW_OK;
    }
    qw_drafter_forget_times(&b->drafter);
    return qw_job_sample(job, logits_after(b, e, 0, before + e->count), err);
}

/* Adds the time that the back end takes to *seconds. */
static qw_status finish_reply(qw_batcher *b, qw_batch_entry *e, double *seconds, qw_error *err) {
    qw_job *job = e->job;
    qw_sequence *s = sequence_of(job);
    const qw_tokens *text = &job->key.tokens;
    size_t kept = e->samples ? 0 : e->count;
    while (kept < e->count && !job->ended && text->items[text->count - 1] == e->tokens[kept]) {
        QW_TRY(qw_job_sample(job, logits_after(b, e, kept, qw_sequence_length(s) + kept + 1), err));
        kept++;
    }
    if (e->count > 1) {
        double start = qw_now();
        QW_TRY(backend_of(b)->ops->commit(backend_of(b), s->handle, kept, err));
        *seconds += qw_now() - start;
    }
    qw_job_advance(job, kept, QW_DECODE);
    if (e->draft.tokens == 0) return QW_OK;
    qw_job_note_draft(job, e->draft, kept - 1);
    qw_drafter_note_accepted(&b->drafter, e->draft, kept - 1);
    return QW_OK;
}

/* After a failure nothing of the sequence may reach the disk or another request. */
static void finish_entry(qw_batcher *b, qw_batch_entry *e, qw_status run, double *seconds,
                         qw_error *err) {
    qw_job *job = e->job;
    if (job->ended) return;
    qw_status st = run;
    if (st == QW_OK)
        st = e->phase == QW_PREFILL ? finish_prompt(b, e, err) : finish_reply(b, e, seconds, err);
    if (qw_device_check(&b->slots->device, st, err) == QW_OK) return;
    qw_slots_discard(b->slots, job->slot);
    qw_job_note_failed_batch(job, run == QW_OK || b->entry_count == 1, st, err);
}

double qw_run_batch(qw_batcher *b, qw_job *const *jobs, size_t count, bool hurried) {
    double start = qw_now();
    qw_batch_timing timing = choose_entries(b, jobs, count, hurried);
    qw_decode_timing decode = {timing.replies};
    qw_error err;
    double chosen = qw_now();
    qw_status st = guess_drafts(b, &decode, &err);
    double guessed = qw_now();
    share_buffers(b);
    b->spans.count = 0;
    for (size_t i = 0; i < b->entry_count && st == QW_OK; i++) add_spans(b, &b->entries[i]);
    if (st == QW_OK && b->spans.count > 0)
        st = backend_of(b)->ops->run(backend_of(b), b->spans.items, b->spans.count, &err);
    decode.guess_seconds = guessed - chosen;
    decode.run_seconds = qw_now() - guessed;
    for (size_t i = 0; i < b->entry_count; i++)
        finish_entry(b, &b->entries[i], st, &decode.run_seconds, &err);
    double now = qw_now();
    timing.seconds = now - start;
    for (qw_batch_entry *e = b->entries; e < b->entries + b->entry_count; e++) {
        qw_job_note_batch(e->job, e->phase, timing.seconds, now);
        qw_pages_free(&e->scores);
    }
    if (st != QW_OK) return timing.seconds;
    b->costs = qw_update_batch_costs(b->costs, b->limits, timing);
    if (timing.prompt_tokens == 0) qw_drafter_note_timing(&b->drafter, decode);
    return timing.seconds;
}
