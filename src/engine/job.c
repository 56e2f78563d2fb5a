#include "engine/job.h"

#include <stdlib.h>

#include "base/clock.h"

/* A reply is expected to last this long, or as long again as it already has. */
enum { TYPICAL_REPLY_TOKENS = 32 };
/* Restores that may fail before each further try must be shallower than the last. A refresh of the
 * store can offer a bad file again, so they might otherwise never end. */
enum { SIBLING_TRIES = 4 };

qw_job *qw_job_create(const qw_request *request, const qw_engine_config *config) {
    qw_job *job = qw_alloc(1, sizeof *job);
    job->request = *request;
    if (!request->epoch) job->request.epoch = qw_store_epoch(config->store);
    job->submitted_at = job->waiting_since = qw_now();
    job->key = qw_key_make(config->spelling, config->key_seed);
    qw_key_append(&job->key, request->prompt, request->prompt_count);
    for (const qw_mark *mark = request->marks; mark < request->marks + request->mark_count; mark++)
        QW_PUSH(&job->byte_marks, (qw_byte_mark){qw_offset_of(&job->key, mark->token), mark->kind});
    job->images = qw_job_images_make(request, &job->key);
    job->sampler = (qw_sampler){.settings = request->sampling,
                                .logprobs = request->logprobs,
                                .top_logprobs = request->top_logprobs};
    job->lookup = qw_lookup_state_make();
    /* Here, so that the other replies do not wait for it. */
    if (config->drafting.lookup && request->max_tokens > 2)
        qw_ngram_index_update(&job->lookup.index, request->prompt, request->prompt_count);
    job->outcome.prompt_tokens = request->prompt_count;
    job->deepest = SIZE_MAX;
    return job;
}

void qw_job_free(qw_job *job) {
    qw_sampler_free(&job->sampler);
    qw_lookup_state_free(&job->lookup);
    qw_key_free(&job->key);
    qw_job_images_free(&job->images);
    free(job->byte_marks.items);
    free(job->marks.items);
    free(job);
}

void qw_job_cancel(qw_job *job) {
    atomic_store(&job->cancelled, true);
}

void qw_job_overtake(qw_job *job) {
    job->overtaken = true;
    qw_job_cancel(job);
}

void qw_job_forget(qw_job *job) {
    job->request.epoch = 0;
}

void qw_job_fail(qw_job *job, qw_status status, const char *why) {
    job->outcome.status = QW_FAIL(&job->outcome.error, status, "%s", why);
    job->ended = true;
}

void qw_job_cut_short(qw_job *job) {
    job->ended = true;
}

size_t qw_job_prompt_left(const qw_job *job) {
    size_t prompt = job->key.tokens.count - job->outcome.generated_tokens;
    return prompt - qw_min(prompt, job->fed);
}

static size_t cached_tokens(const qw_job *job) {
    const qw_outcome *o = &job->outcome;
    size_t missing = o->generated_tokens ? 0 : qw_job_prompt_left(job);
    return o->prompt_tokens - qw_min(o->prompt_tokens, o->computed_tokens + missing);
}

qw_job_view qw_job_describe(const qw_job *job) {
    const qw_outcome *o = &job->outcome;
    qw_job_view view = {
        .running = job->slot != NULL,
        .ahead = job->request.ahead,
        .prompt_tokens = o->prompt_tokens,
        .cached_tokens = cached_tokens(job),
        .computed_tokens = o->computed_tokens,
        .generated_tokens = o->generated_tokens,
        .prefill_rate = qw_prefill_rate(o),
        .decode_rate = qw_decode_rate(o),
    };
    memcpy(view.id, job->request.id, sizeof view.id);
    return view;
}

/* Appends the job's tokens, with the sequence's own in place of those that it stands for. */
static void list_tokens(const qw_job *job, const qw_sequence *sequence, qw_tokens *out) {
    size_t fed = sequence ? job->fed : 0;
    if (sequence) qw_tokens_append(out, sequence->key.tokens.items, qw_sequence_length(sequence));
    qw_tokens_append(out, job->key.tokens.items + fed, job->key.tokens.count - fed);
}

void qw_job_report(qw_job *job, const qw_sequence *sequence) {
    qw_tokens tokens = {0};
    list_tokens(job, job->outcome.status == QW_OK ? sequence : NULL, &tokens);
    job->outcome.cached_tokens = cached_tokens(job);
    job->outcome.sequence = &tokens;
    job->request.on_end(job->request.context, &job->outcome);
    job->outcome.sequence = NULL;
    free(tokens.items);
}

/* --- Waiting --- */

bool qw_job_is_scoring(const qw_job *job) {
    return job->request.on_score && job->scored + 1 < job->outcome.prompt_tokens;
}

qw_goal qw_job_goal(const qw_job *job, size_t context) {
    /* No logits are stored, so every token whose logits are needed has to be computed. */
    size_t deepest = qw_job_is_scoring(job) ? job->scored : job->key.tokens.count - 1;
    return (qw_goal){&job->key, job->request.exact, qw_min(deepest, job->deepest), context - 1};
}

void qw_job_set_estimate(qw_job *job, qw_resume_plan plan, bool awaits_opening) {
    job->estimate = plan;
    job->estimate.source = NULL;
    job->awaits_opening = awaits_opening;
}

void qw_job_note_divergence(qw_job *job, qw_divergence divergence) {
    qw_divergence *known = &job->outcome.divergence;
    if (!job->outcome.started && divergence.token >= known->token &&
        (divergence.token > 0 || divergence.broke))
        *known = divergence;
}

size_t qw_job_expected_reply(const qw_job *job) {
    size_t generated = job->outcome.generated_tokens;
    return qw_min(job->request.max_tokens - generated, qw_max(generated, TYPICAL_REPLY_TOKENS));
}

/* --- Taking and leaving a slot --- */

void qw_job_take_slot(qw_job *job, qw_seq_slot *slot, qw_resume_plan plan) {
    job->slot = slot;
    job->served_at = qw_now();
    job->outcome.queue_seconds += job->served_at - job->waiting_since;
    job->obstacle = QW_NO_OBSTACLE;
    job->lost_sequence = false;
    qw_job_set_estimate(job, plan, false);
}

static void place_marks(qw_job *job) {
    size_t length = qw_sequence_length(&job->slot->sequence);
    job->marks.count = 0;
    for (size_t i = 0; i < job->byte_marks.count; i++) {
        qw_byte_mark mark = job->byte_marks.items[i];
        size_t token = qw_key_tokens_within(&job->key, mark.offset);
        if (token >= job->fed)
            QW_PUSH(&job->marks, (qw_mark){length + token - job->fed, mark.kind});
    }
}

/* Whether a checkpoint of this kind is there for other conversations to start from. */
static bool is_shared(qw_save_kind kind) {
    return kind == QW_SAVE_TOOLS || kind == QW_SAVE_SYSTEM || kind == QW_SAVE_DIVERGENCE;
}

static bool has_shared_mark(const qw_job *job, size_t offset) {
    for (size_t i = 0; i < job->byte_marks.count; i++)
        if (job->byte_marks.items[i].offset == offset && is_shared(job->byte_marks.items[i].kind))
            return true;
    return false;
}

/* Asks for a checkpoint at the last line break before `token`, unless that is before `least` or a
 * mark is nearer. */
static void mark_divergence(qw_job *job, size_t token, size_t least) {
    for (; token >= least; token--) {
        size_t offset = qw_offset_of(&job->key, token);
        if (has_shared_mark(job, offset)) return;
        if (job->key.bytes.data[offset - 1] != '\n') continue;
        QW_PUSH(&job->byte_marks, (qw_byte_mark){offset, QW_SAVE_DIVERGENCE});
        return;
    }
}

/* Whether the request goes on with a conversation, rather than sharing another one's opening. */
static bool is_continuation(const qw_resume_plan *plan) {
    if (plan->origin != QW_FROM_DISK) return plan->ends_request;
    qw_save_kind kind = plan->checkpoint.kind;
    return kind == QW_SAVE_INTERVAL ? plan->checkpoint.continued : !is_shared(kind);
}

static void begin(qw_job *job, const qw_resume_plan *plan, size_t min_gain) {
    qw_outcome *outcome = &job->outcome;
    outcome->started = true;
    outcome->origin = plan->origin;
    outcome->save_kind = plan->checkpoint.kind;
    job->continued = is_continuation(plan);
    if (outcome->divergence.token < plan->covered)
        outcome->divergence = (qw_divergence){.token = plan->covered};
    if (outcome->divergence.broke)
        mark_divergence(job, outcome->divergence.token, job->fed + min_gain);
    /* A new human message may be edited, or be a side request that the client then discards. The
     * point before it serves either way, and usually makes the checkpoint after it needless. */
    size_t here = qw_offset_of(&job->key, job->fed);
    bool has_new_human = false;
    for (size_t i = 0; i < job->byte_marks.count; i++)
        has_new_human |= job->byte_marks.items[i].kind == QW_SAVE_HUMAN &&
                         job->byte_marks.items[i].offset > here;
    if (has_new_human && plan->origin != QW_FROM_DISK)
        QW_PUSH(&job->byte_marks, (qw_byte_mark){here, QW_SAVE_TIP});
}

void qw_job_start(qw_job *job, size_t min_gain) {
    job->outcome.restore_seconds += qw_now() - job->served_at;
    job->outcome.restored_bytes += job->estimate.read_bytes;
    job->fed = job->estimate.covered;
    job->failed_restores = job->parked_bytes = 0;
    job->deepest = SIZE_MAX;
    if (!job->outcome.started) begin(job, &job->estimate, min_gain);
    qw_sequence_begin_request(&job->slot->sequence, job->continued);
    place_marks(job);
}

void qw_job_leave_unstarted(qw_job *job) {
    double now = qw_now();
    job->outcome.restore_seconds += now - job->served_at;
    if (++job->failed_restores >= SIBLING_TRIES) job->deepest = job->estimate.covered - 1;
    job->waiting_since = now;
    job->slot = NULL;
}

void qw_job_leave_slot(qw_job *job) {
    const qw_sequence *s = &job->slot->sequence;
    job->slot = NULL;
    if (job->ended) return;
    job->waiting_since = qw_now();
    job->outcome.preemptions++;
    if (job->outcome.generated_tokens == 0) return;
    /* The reply must go on from the very tokens that it began with. */
    qw_tokens tokens = {0};
    list_tokens(job, s, &tokens);
    qw_key_truncate(&job->key, 0);
    qw_key_append(&job->key, tokens.items, tokens.count);
    free(tokens.items);
    job->fed = qw_sequence_length(s);
    job->parked_bytes = s->key.bytes.size;
    qw_lookup_state_free(&job->lookup);
    job->lookup = qw_lookup_state_make();
    job->request.exact = true;
}

void qw_job_share_opening(qw_job *job, const qw_job *other, size_t min_gain) {
    if (job->outcome.generated_tokens > 0 || other->request.transient) return;
    size_t agreement = qw_key_agreement(&job->key, 0, &other->key);
    if (agreement == qw_min(job->key.bytes.size, other->key.bytes.size)) return;
    bool is_there = !job->slot->restoring;
    mark_divergence(job, qw_key_tokens_within(&job->key, agreement),
                    (is_there ? job->fed : job->estimate.covered) + min_gain);
    if (is_there) place_marks(job);
}

size_t qw_job_will_cover(const qw_job *job, qw_goal goal) {
    if (job->request.ahead || job->slot->discarded || job->outcome.generated_tokens > 0) return 0;
    size_t agreement = qw_key_agreement(&job->key, 0, goal.key);
    size_t reached =
        qw_offset_of(&job->key, job->slot->restoring ? job->estimate.covered : job->fed);
    size_t most = 0;
    for (size_t i = 0; i < job->byte_marks.count; i++) {
        size_t offset = job->byte_marks.items[i].offset;
        size_t covered = qw_key_tokens_within(goal.key, offset);
        if (offset >= reached && offset <= agreement && covered <= goal.deepest)
            most = qw_max(most, covered);
    }
    return most;
}

/* --- Running --- */

void qw_job_set_obstacle(qw_job *job, qw_obstacle obstacle) {
    job->obstacle = obstacle;
}

void qw_job_note_failed_batch(qw_job *job, bool alone, qw_status status, const qw_error *why) {
    job->lost_sequence = job->runs_alone = true;
    if (alone || status == QW_DEVICE_LOST) qw_job_fail(job, status, why->message);
}

void qw_job_advance(qw_job *job, size_t count, qw_phase phase) {
    qw_sequence_append(&job->slot->sequence, job->key.tokens.items + job->fed, count, phase);
    job->fed += count;
    if (phase == QW_PREFILL) job->outcome.computed_tokens += count;
    job->ended |= job->request.max_tokens == 0 && job->fed == job->key.tokens.count;
}

void qw_job_note_batch(qw_job *job, qw_phase phase, double seconds, double now) {
    *(phase == QW_PREFILL ? &job->outcome.prefill_seconds : &job->outcome.decode_seconds) +=
        seconds;
    job->served_at = now;
}

void qw_job_note_encoding(qw_job *job, double seconds, bool ends_image) {
    job->outcome.encode_seconds += seconds;
    job->outcome.encoded_images += ends_image;
}

void qw_job_note_draft(qw_job *job, qw_draft_plan plan, size_t accepted) {
    job->outcome.drafted_tokens[plan.source] += plan.tokens;
    job->outcome.accepted_tokens[plan.source] += accepted;
}

qw_status qw_job_score(qw_job *job, qw_logit_row row, size_t count, qw_error *err) {
    for (size_t i = 0; i < count && qw_job_is_scoring(job); i++, row.values += row.size) {
        if (job->fed + i < job->scored) continue;
        qw_sample sample;
        QW_TRY(qw_score_token(&row, job->key.tokens.items[++job->scored], job->request.top_logprobs,
                              &sample, err));
        job->request.on_score(job->request.context, &sample);
    }
    return QW_OK;
}

static qw_status draw_token(qw_job *job, qw_next_logits logits, qw_sample *out, qw_error *err) {
    qw_steering steering = job->request.steer(job->request.context);
    if (logits.list) {
        if (qw_sampler_next_among(&job->sampler, &logits.row, logits.list, steering, out))
            return QW_OK;
        const qw_sequence *s = &job->slot->sequence;
        qw_backend *b = s->device->backend;
        QW_TRY(qw_device_check(
            s->device, b->ops->fetch_logits(b, s->handle, logits.index, logits.row.values, err),
            err));
    }
    return qw_sampler_next(&job->sampler, &logits.row, steering, out, err);
}

qw_status qw_job_sample(qw_job *job, qw_next_logits logits, qw_error *err) {
    qw_outcome *outcome = &job->outcome;
    qw_sample sample;
    QW_TRY(draw_token(job, logits, &sample, err));
    if (outcome->generated_tokens++ == 0)
        outcome->first_token_seconds = qw_now() - job->submitted_at;
    else
        outcome->decode_steps++;
    qw_key_append(&job->key, &sample.chosen.token, 1);
    qw_lookup_note_token(&job->lookup, job->key.tokens.items, job->key.tokens.count);
    bool last = outcome->generated_tokens == job->request.max_tokens || logits.fills_context;
    job->verdict = job->request.on_token(job->request.context, &sample, last);
    qw_sequence_set_tip_may_match(&job->slot->sequence, job->verdict.may_match);
    job->ended = last || job->verdict.stop;
    return QW_OK;
}
