#include "engine/job.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"

/* A hang-up or a short request waits for one chunk. Smaller ones than this prefill slowly. */
#define CHUNK_SECONDS 0.5
enum { MIN_CHUNK = 32 };

/* A reply is taken to last this long, or as long again as it already has. */
enum { TYPICAL_REPLY_TOKENS = 32 };

#define SLOW_RESTORE_SECONDS 3.0

qw_job *qw_job_create(const qw_request *request, qw_spelling spelling, uint64_t key_seed) {
    qw_job *job = qw_alloc(1, sizeof *job);
    job->request = *request;
    job->submitted_at = job->waiting_since = qw_now();
    job->key = qw_key_make(spelling, key_seed);
    qw_key_append(&job->key, request->prompt, request->prompt_count);
    for (size_t i = 0; i < request->mark_count; i++)
        QW_PUSH(&job->waypoints,
                (qw_waypoint){job->key.points.items[request->marks[i].token].offset,
                              request->marks[i].kind});
    job->sampler = (qw_sampler){.settings = request->sampling,
                                .logprobs = request->logprobs,
                                .top_logprobs = request->top_logprobs};
    job->outcome.prompt_tokens = request->prompt_count;
    qw_job_update_view(job);
    return job;
}

static size_t cached_tokens(const qw_job *job) {
    const qw_outcome *o = &job->outcome;
    size_t missing = o->generated_tokens ? 0 : job->key.tokens.count - job->fed;
    return o->prompt_tokens - qw_min(o->prompt_tokens, o->computed_tokens + missing);
}

void qw_job_update_view(qw_job *job) {
    const qw_outcome *o = &job->outcome;
    job->view = (qw_job_view){
        .ahead = job->request.ahead,
        .prompt_tokens = o->prompt_tokens,
        .cached_tokens = cached_tokens(job),
        .computed_tokens = o->computed_tokens,
        .generated_tokens = o->generated_tokens,
        .prefill_rate = qw_prefill_rate(o),
        .decode_rate = qw_decode_rate(o),
    };
    memcpy(job->view.id, job->request.id, sizeof job->view.id);
}

static bool is_scoring(const qw_job *job) {
    return job->request.on_score && job->scored + 1 < job->outcome.prompt_tokens;
}

qw_goal qw_job_goal(const qw_job *job, const qw_runner *runner) {
    /* No logits are stored, so every token whose logits are needed has to be computed. */
    size_t deepest = is_scoring(job) ? job->scored : job->key.tokens.count - 1;
    return (qw_goal){&job->key, job->request.exact, deepest, runner->budget.context - 1};
}

void qw_job_fail(qw_job *job, qw_status status, const char *why) {
    job->outcome.status = QW_FAIL(&job->outcome.error, status, "%s", why);
    job->ended = true;
}

static void update_rate(double *rate, double amount, double seconds) {
    if (seconds > 0) *rate = *rate > 0 ? 0.7 * *rate + 0.3 * amount / seconds : amount / seconds;
}

double qw_job_remaining(const qw_job *job, const qw_rates *rates, size_t known_tokens) {
    size_t generated = job->outcome.generated_tokens;
    size_t reply =
        qw_min(job->request.max_tokens - generated, qw_max(generated, TYPICAL_REPLY_TOKENS));
    /* Before anything was timed, only the proportions matter. */
    double prefill = rates->prefill > 0 ? rates->prefill : 100;
    double decode = rates->decode > 0 ? rates->decode : prefill / 5;
    return (double)(job->key.tokens.count - known_tokens) / prefill + (double)reply / decode;
}

/* The live sequence's length once it reaches this offset, which lies ahead. */
static size_t length_at(const qw_job *job, const qw_live *live, size_t offset) {
    return qw_live_length(live) + qw_key_tokens_within(&job->key, offset) - job->fed;
}

/* Asks for a checkpoint at the last line break before `token`, if that is far enough ahead. */
static void mark_divergence(qw_job *job, const qw_live *live, size_t token) {
    const qw_key *key = &job->key;
    for (; token >= job->fed + live->policy.min_gain; token--) {
        size_t offset = key->points.items[token].offset;
        if (key->bytes.data[offset - 1] != '\n') continue;
        QW_PUSH(&job->waypoints, (qw_waypoint){offset, QW_SAVE_DIVERGENCE});
        return;
    }
}

void qw_job_share_opening(qw_job *job, const qw_runner *runner, const qw_job *other) {
    size_t agreement = qw_key_agreement(&job->key, 0, &other->key);
    if (agreement < qw_min(job->key.bytes.size, other->key.bytes.size))
        mark_divergence(job, &runner->live, qw_key_tokens_within(&job->key, agreement));
}

/* Where the next checkpoint is due. One that would crowd out a marked place comes earlier. */
static size_t next_interval(const qw_job *job, const qw_live *live) {
    size_t due = qw_live_saved_tokens(live) + live->policy.interval;
    size_t earliest = due;
    for (size_t i = 0; i < job->waypoints.count; i++) {
        qw_waypoint way = job->waypoints.items[i];
        if (way.kind == QW_SAVE_UNDO || way.offset <= live->key.bytes.size) continue;
        size_t mark = length_at(job, live, way.offset);
        if (mark > due && mark < due + live->policy.min_gain)
            earliest = qw_min(earliest, mark - live->policy.min_gain);
    }
    return earliest;
}

static void save_if_due(qw_job *job, qw_live *live) {
    for (size_t i = 0; i < job->waypoints.count; i++) {
        qw_waypoint way = job->waypoints.items[i];
        if (way.offset != live->key.bytes.size) continue;
        if (way.kind == QW_SAVE_UNDO)
            qw_live_take_undo(live);
        else
            qw_live_save(live, way.kind, live->policy.min_gain);
    }
    if (!live->store) return;
    /* After a failed write the path promises more than the disk has. */
    if (!qw_store_is_healthy(live->store) && qw_store_accepts(live->store))
        qw_store_check_path(live->store, &live->path);
    if (qw_live_length(live) < next_interval(job, live)) return;
    if (job->outcome.generated_tokens == 0) {
        qw_live_save(live, QW_SAVE_INTERVAL, live->policy.min_gain);
        return;
    }
    /* Within a reply the undo snapshot goes first, as the client may drop the reply. */
    if (live->undo_tokens >= qw_live_saved_tokens(live) + live->policy.min_gain)
        qw_live_save_undo(live, live->policy.min_gain);
    if (live->tip_may_match) qw_live_save(live, QW_SAVE_INTERVAL, live->policy.interval);
}

static void note_restore(qw_job *job, qw_runner *runner, const qw_resumption *r, double seconds) {
    job->outcome.restore_seconds += seconds;
    job->outcome.restored_bytes += r->read_bytes;
    if (r->read_bytes >= QW_MIB) update_rate(&runner->rates.read, (double)r->read_bytes, seconds);
    bool mostly_rows = r->read_bytes > 2 * r->checkpoint.snapshot_bytes;
    if (seconds < SLOW_RESTORE_SECONDS || !mostly_rows || runner->live.policy.kv_bits < 16 ||
        runner->suggested_fewer_bits)
        return;
    runner->suggested_fewer_bits = true;
    qw_log("restoring %s took %.1f s; --cache-bits 8 would nearly halve that, at a small loss",
           qw_format_bytes(r->read_bytes).text, seconds);
}

/* Whether the request goes on with a conversation, rather than sharing another one's opening. */
static bool is_continuation(const qw_resumption *r) {
    if (r->origin != QW_FROM_DISK) return r->origin != QW_FROM_NOTHING;
    switch (r->checkpoint.kind) {
    case QW_SAVE_TOOLS:
    case QW_SAVE_SYSTEM:
    case QW_SAVE_DIVERGENCE: return false;
    case QW_SAVE_INTERVAL: return r->checkpoint.continued;
    default: return true;
    }
}

static void begin(qw_job *job, qw_live *live, const qw_resumption *r) {
    qw_outcome *outcome = &job->outcome;
    outcome->origin = r->origin;
    outcome->save_kind = r->checkpoint.kind;
    live->continued = is_continuation(r);
    if (live->path.count > 0)
        qw_store_touch(live->store, live->path.items[live->path.count - 1].id);
    if (outcome->divergence.token < r->prompt_tokens)
        outcome->divergence = (qw_divergence){.token = r->prompt_tokens};
    if (outcome->divergence.broke) mark_divergence(job, live, outcome->divergence.token);
    /* A new human message may be edited, or be a side request that the client then discards. The
     * point before it serves either way, and usually makes the checkpoint after it needless. */
    for (size_t i = 0; i < job->waypoints.count && r->origin != QW_FROM_DISK; i++)
        if (job->waypoints.items[i].kind == QW_SAVE_HUMAN &&
            job->waypoints.items[i].offset > live->key.bytes.size)
            qw_live_save(live, QW_SAVE_HUMAN, live->policy.min_gain);
}

static void drop_parked_tip(qw_job *job, qw_live *live) {
    if (!job->has_parked_tip) return;
    job->has_parked_tip = false;
    qw_store_unpark(live->store, job->parked_tip);
    qw_store_check_path(live->store, &live->path);
    qw_live_pin(live);
}

qw_status qw_runner_make_room(qw_runner *runner, size_t length, qw_error *err) {
    qw_backend *backend = runner->live.backend;
    if (length <= backend->capacity) return QW_OK;
    QW_TRY(qw_budget_admit(&runner->budget, length, backend->capacity, err));
    return backend->ops->reserve(backend, length, err);
}

static void refresh_store(const qw_job *job, const qw_runner *runner) {
    const qw_live *live = &runner->live;
    qw_store_refresh(live->store, false);
    /* The estimate is of just now: the job was chosen by it. */
    if (job->estimate.prompt_tokens + live->policy.min_gain <= job->key.tokens.count)
        qw_store_rescan_peers(live->store);
}

void qw_job_start(qw_job *job, qw_runner *runner) {
    qw_live *live = &runner->live;
    qw_outcome *outcome = &job->outcome;
    double start = qw_now();
    outcome->queue_seconds += start - job->waiting_since;
    outcome->status = qw_runner_make_room(runner, job->key.tokens.count, &outcome->error);
    job->ended = outcome->status != QW_OK;
    if (job->ended) return;
    if (live->store) refresh_store(job, runner);
    if (!outcome->started) outcome->divergence = qw_live_divergence(live, &job->key);
    qw_resumption r = qw_live_resume(live, qw_job_goal(job, runner));
    job->fed = r.prompt_tokens;
    note_restore(job, runner, &r, qw_now() - start);
    if (outcome->started)
        live->continued = job->continued;
    else
        begin(job, live, &r);
    outcome->started = true;
    qw_drafter_restart(&runner->drafter);
    drop_parked_tip(job, live);
    save_if_due(job, live);
}

/* SIZE_MAX if the checkpoint is overdue, as it then could not be written. */
static size_t tokens_until_due(const qw_job *job, const qw_live *live) {
    size_t due = live->store ? next_interval(job, live) : 0;
    return due > qw_live_length(live) ? due - qw_live_length(live) : SIZE_MAX;
}

static size_t chunk_tokens(const qw_job *job, const qw_runner *runner) {
    const qw_live *live = &runner->live;
    size_t timely = (size_t)(runner->rates.prefill * CHUNK_SECONDS) / MIN_CHUNK * MIN_CHUNK;
    size_t least = qw_max(live->backend->least_batch, MIN_CHUNK);
    size_t count = qw_max(qw_min(timely, live->backend->best_batch), least);
    count = qw_min(is_scoring(job) ? MIN_CHUNK : count, job->key.tokens.count - job->fed);
    if (!live->store) return count;
    size_t length = qw_live_length(live);
    for (size_t i = 0; i < job->waypoints.count; i++)
        if (job->waypoints.items[i].offset > live->key.bytes.size)
            count = qw_min(count, length_at(job, live, job->waypoints.items[i].offset) - length);
    return qw_min(count, tokens_until_due(job, live));
}

/* Feeds tokens and scores the one after each. The last row is left in the runner's logits. */
static qw_status feed_and_score(qw_job *job, qw_runner *runner, size_t count, qw_error *err) {
    const qw_token *tokens = job->key.tokens.items;
    qw_logit_row row = runner->logits;
    qw_pages rows;
    QW_TRY(qw_pages_alloc(count * row.size * sizeof *row.values, &rows, err));
    qw_status st =
        qw_live_feed(&runner->live, tokens + job->fed, count, QW_LOGITS_ALL, rows.data, err);
    for (size_t i = 0; i < count && st == QW_OK; i++) {
        row.values = (float *)rows.data + i * row.size;
        if (i + 1 == count)
            memcpy(runner->logits.values, row.values, row.size * sizeof *row.values);
        if (job->fed + i < job->scored || !is_scoring(job)) continue;
        qw_sample sample;
        st = qw_score_token(&row, tokens[++job->scored], job->request.top_logprobs, &sample, err);
        if (st == QW_OK) job->request.on_score(job->request.context, &sample);
    }
    qw_pages_free(&rows);
    return st;
}

static qw_status prefill(qw_job *job, qw_runner *runner, qw_error *err) {
    qw_live *live = &runner->live;
    size_t count = chunk_tokens(job, runner);
    bool reaches_end = job->fed + count == job->key.tokens.count;
    bool samples = reaches_end && job->request.max_tokens > 0;
    double start = qw_now();
    QW_TRY(qw_runner_make_room(runner, qw_live_length(live) + count, err));
    if (is_scoring(job))
        QW_TRY(feed_and_score(job, runner, count, err));
    else
        QW_TRY(qw_live_feed(live, job->key.tokens.items + job->fed, count,
                            samples ? QW_LOGITS_LAST : QW_LOGITS_NONE, runner->logits.values, err));
    job->fed += count;
    job->ended = reaches_end;
    if (samples) QW_TRY(qw_job_sample(job, runner, err));
    if (!job->ended) save_if_due(job, live);
    double seconds = qw_now() - start;
    job->outcome.prefill_seconds += seconds;
    job->outcome.computed_tokens += count;
    if (count >= MIN_CHUNK) update_rate(&runner->rates.prefill, (double)count, seconds);
    return QW_OK;
}

static qw_status decode(qw_job *job, qw_runner *runner, qw_error *err) {
    qw_live *live = &runner->live;
    size_t before = job->outcome.generated_tokens;
    double start = qw_now();
    QW_TRY(qw_job_decode(job, runner, tokens_until_due(job, live), err));
    if (!job->ended) save_if_due(job, live);
    double seconds = qw_now() - start;
    size_t count = job->outcome.generated_tokens - before;
    job->outcome.decode_steps += count;
    job->outcome.decode_seconds += seconds;
    update_rate(&runner->rates.decode, (double)count, seconds);
    return QW_OK;
}

void qw_job_step(qw_job *job, qw_runner *runner) {
    bool decoding = job->outcome.generated_tokens > 0 && job->fed + 1 == job->key.tokens.count;
    job->outcome.status = (decoding ? decode : prefill)(job, runner, &job->outcome.error);
    job->ended |= job->outcome.status != QW_OK;
}

/* Replaces the tokens that were fed by the live sequence's own. */
static void adopt_live_tokens(qw_job *job, const qw_live *live) {
    qw_key own = job->key;
    job->key = qw_key_make(own.spelling, own.points.items[0].hash);
    qw_key_append(&job->key, live->key.tokens.items, qw_live_length(live));
    qw_key_append(&job->key, own.tokens.items + job->fed, own.tokens.count - job->fed);
    job->fed = qw_live_length(live);
    qw_key_free(&own);
}

void qw_job_park(qw_job *job, qw_runner *runner) {
    qw_live *live = &runner->live;
    if (job->outcome.generated_tokens == 0) {
        qw_live_save(live, QW_SAVE_PROGRESS, job->request.ahead ? live->policy.min_gain : 1);
    } else {
        qw_live_save_undo(live, 1);
        job->has_parked_tip = qw_live_save(live, QW_SAVE_PARKED, 1);
        if (job->has_parked_tip) job->parked_tip = live->path.items[live->path.count - 1].id;
        adopt_live_tokens(job, live);
        job->request.exact = true;
    }
    job->continued = live->continued;
    job->waiting_since = qw_now();
    job->outcome.preemptions++;
}

void qw_job_finish(qw_job *job, qw_runner *runner, bool running) {
    qw_live *live = &runner->live;
    qw_outcome *outcome = &job->outcome;
    drop_parked_tip(job, live);
    bool cut_short = outcome->status == QW_CANCELLED || outcome->status == QW_UNAVAILABLE;
    if (running && cut_short) {
        if (outcome->generated_tokens > 0) live->tip_may_match = false;
        qw_live_retire(live, QW_SAVE_PROGRESS, live->policy.min_gain);
    }
    outcome->cached_tokens = cached_tokens(job);
    qw_tokens sequence = {0};
    size_t from_live = running && outcome->status == QW_OK ? job->fed : 0;
    if (from_live) qw_tokens_append(&sequence, live->key.tokens.items, qw_live_length(live));
    qw_tokens_append(&sequence, job->key.tokens.items + from_live,
                     job->key.tokens.count - from_live);
    outcome->sequence = &sequence;
    job->request.on_end(job->request.context, outcome);
    free(sequence.items);
    qw_job_free(job);
}

void qw_job_free(qw_job *job) {
    qw_sampler_free(&job->sampler);
    qw_key_free(&job->key);
    free(job->waypoints.items);
    free(job);
}
