#include "engine/admission.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"

#define FIRST_READ_RATE 1e9 /* Bytes per second, until a restore has been timed. */
#define SWITCH_OVERHEAD_SECONDS 0.002
#define SLOW_RESTORE_SECONDS 3.0
/* Two, so that a short restore need not wait for a long one. Each has buffers of its own. */
enum { READER_THREADS = 2 };
/* A job only starts beside others if there is memory for this much of its reply. */
enum { REPLY_MARGIN = 256 };

qw_status qw_admission_init(qw_admission *a, const qw_engine_config *config, qw_slots *slots,
                            const qw_batch_costs *costs, qw_error *err) {
    *a = (qw_admission){config,
                        slots,
                        costs,
                        .schedule = {.deadline = config->deadline_seconds},
                        .retry_at = HUGE_VAL,
                        .read_rate = FIRST_READ_RATE};
    size_t threads = config->store ? qw_min(READER_THREADS, slots->max_count) : 0;
    return qw_workers_start(threads, slots->inbox, &a->readers, err);
}

void qw_admission_free(qw_admission *a) {
    qw_workers_stop(a->readers);
    if (a->config->store) qw_store_set_pins(a->config->store, a, NULL, 0);
    free(a->restores.items);
}

static size_t min_gain(const qw_admission *a) {
    return a->config->policy.min_gain;
}

static qw_goal goal_of(const qw_admission *a, const qw_job *job) {
    return qw_job_goal(job, a->config->budget.context);
}

static bool is_waiting(const qw_job *job) {
    return !job->slot && !job->ended;
}

/* --- Arriving and leaving --- */

void qw_admission_add(qw_admission *a, qw_job *arrival) {
    for (size_t i = 0; i < a->job_count; i++) {
        qw_job *job = a->jobs[i];
        if (job->request.ahead && qw_key_starts_with(&arrival->key, &job->key))
            qw_job_overtake(job);
        if (job->slot) qw_job_share_opening(job, arrival, min_gain(a));
    }
    a->jobs[a->job_count++] = arrival;
    qw_slots_note_change(a->slots);
}

void qw_admission_remove(qw_admission *a, qw_job *job) {
    size_t at = 0;
    while (a->jobs[at] != job) at++;
    memmove(&a->jobs[at], &a->jobs[at + 1], (--a->job_count - at) * sizeof(qw_job *));
    if (a->next == job) a->next = NULL;
    qw_slots_note_change(a->slots);
    qw_seq_slot *slot = job->slot;
    if (!slot) return;
    qw_status status = job->outcome.status;
    qw_job_leave_slot(job);
    qw_slots_release(a->slots, slot, status == QW_OK && job->verdict.expects_follow_up);
    if (status == QW_OK || job->overtaken) return;
    if (job->outcome.generated_tokens > 0) qw_sequence_set_tip_may_match(&slot->sequence, false);
    qw_slots_retire(a->slots, slot, QW_SAVE_PROGRESS, min_gain(a));
}

bool qw_admission_forget(qw_admission *a, const qw_key *opening, size_t shared_bytes) {
    for (size_t i = 0; i < a->job_count; i++) {
        qw_job *job = a->jobs[i];
        if (!qw_key_starts_with(&job->key, opening)) continue;
        qw_job_forget(job);
        if (job->slot) qw_slots_discard(a->slots, job->slot);
    }
    bool is_saving = false;
    for (size_t i = 0; i < a->slots->count; i++) {
        qw_seq_slot *slot = a->slots->items[i];
        const qw_key *key = &slot->sequence.key;
        bool is_cut_short = key->bytes.size > shared_bytes && qw_key_starts_with(opening, key);
        if (!slot->in_use && !slot->discarded && (is_cut_short || qw_key_starts_with(key, opening)))
            qw_slots_discard(a->slots, slot);
        is_saving |= slot->discarded && slot->save_task;
    }
    return !is_saving;
}

/* Sends a running job back to wait. Its slot is the next to be closed, once it has been saved. */
static void park(qw_admission *a, qw_job *job) {
    qw_seq_slot *slot = job->slot;
    qw_job_leave_slot(job);
    qw_slots_release(a->slots, slot, false);
    qw_slots_displace(a->slots, slot,
                      job->outcome.generated_tokens > 0 ? QW_SAVE_PARKED : QW_SAVE_PROGRESS,
                      job->request.ahead ? min_gain(a) : 1);
}

/* Deletes the parked checkpoints that no job will resume from. */
static void unpark_unwanted(qw_admission *a) {
    for (size_t i = a->slots->parked.count; i-- > 0;) {
        bool wanted = false;
        for (size_t j = 0; j < a->job_count; j++)
            wanted |= a->jobs[j]->parked_bytes == a->slots->parked.items[i].end_byte;
        if (!wanted) qw_slots_unpark(a->slots, i);
    }
}

/* --- Estimates --- */

/* Also notes in the job what it would resume from, and whether it had better wait for more. */
static qw_resume_plan plan_resume(qw_admission *a, qw_job *job, qw_path *path) {
    qw_goal goal = goal_of(a, job);
    qw_resume_plan plan = qw_plan_resume(a->slots, goal, path);
    bool waits = false;
    for (size_t i = 0; i < a->job_count && !waits; i++)
        waits =
            a->jobs[i]->slot && qw_job_will_cover(a->jobs[i], goal) >= plan.covered + min_gain(a);
    qw_job_set_estimate(job, plan, waits);
    return plan;
}

/* Pins the checkpoints that jobs are to resume from. */
static void pin_estimates(qw_admission *a) {
    qw_digest ids[QW_MAX_JOBS];
    size_t count = 0;
    for (size_t i = 0; i < a->job_count; i++)
        if (!qw_job_is_running(a->jobs[i]) && a->jobs[i]->estimate.origin == QW_FROM_DISK)
            ids[count++] = a->jobs[i]->estimate.checkpoint.id;
    if (a->config->store) qw_store_set_pins(a->config->store, a, ids, count);
}

static double seconds_left(const qw_admission *a, const qw_job *job) {
    /* Before anything was timed, only the proportions matter. */
    double token = a->costs->token_seconds > 0 ? a->costs->token_seconds : 0.01;
    double decode = a->costs->decode_seconds > 0 ? a->costs->decode_seconds : 5 * token;
    size_t known = job->slot ? job->fed : job->estimate.covered;
    double reading = job->slot ? 0 : (double)job->estimate.read_bytes / a->read_rate;
    return reading + (double)(job->key.tokens.count - known) * token +
           (double)qw_job_expected_reply(job) * decode;
}

/* Of writing a sequence out and reading it back. */
static double switch_cost(const qw_admission *a, const qw_seq_slot *slot) {
    const qw_backend *b = a->slots->device.backend;
    size_t bytes = 2 * qw_plane_bytes(b, QW_PLANE_STATE) +
                   qw_sequence_length(&slot->sequence) * qw_plane_bytes(b, QW_PLANE_ROWS);
    return SWITCH_OVERHEAD_SECONDS + (double)bytes / a->read_rate;
}

/* Whether it competes for the slots that `max_sequences` limits. */
static bool is_queued(const qw_job *job) {
    return is_waiting(job) && !job->request.ahead && !job->request.transient;
}

/* The requests that want a slot now. */
typedef struct {
    qw_candidate items[QW_MAX_JOBS];
    qw_job *jobs[QW_MAX_JOBS];
    size_t count;
} queue;

static qw_candidates list_candidates(const qw_admission *a, queue *q) {
    q->count = 0;
    for (size_t i = 0; i < a->job_count; i++) {
        qw_job *job = a->jobs[i];
        if (!is_queued(job) || job->awaits_opening) continue;
        qw_origin origin = job->estimate.origin;
        q->jobs[q->count] = job;
        q->items[q->count++] = (qw_candidate){job->waiting_since, seconds_left(a, job),
                                              origin == QW_FROM_TIP || origin == QW_FROM_UNDO};
    }
    return (qw_candidates){q->items, q->count};
}

/* --- Starting a job --- */

static void run_job(qw_admission *a, qw_job *job) {
    const qw_path *path = &job->slot->sequence.path;
    if (!job->outcome.started && path->count > 0)
        qw_store_touch(a->config->store, path->items[path->count - 1].id);
    qw_job_start(job, min_gain(a));
}

static void note_read(qw_admission *a, const qw_resume_plan *plan, double seconds) {
    if (plan->read_bytes >= QW_MIB && seconds > 0)
        a->read_rate = 0.7 * a->read_rate + 0.3 * (double)plan->read_bytes / seconds;
    bool mostly_rows = plan->read_bytes > 2 * plan->checkpoint.snapshot_bytes;
    bool could_round = a->config->policy.kv_bits == 16 &&
                       a->slots->device.backend->planes[QW_PLANE_KV].compressible;
    if (seconds < SLOW_RESTORE_SECONDS || !mostly_rows || !could_round || a->suggested_fewer_bits)
        return;
    a->suggested_fewer_bits = true;
    qw_log("restoring %s took %.1f s; --cache-bits 8 would nearly halve that, at a small loss",
           qw_format_bytes(plan->read_bytes).text, seconds);
}

static void end_restore(qw_admission *a, qw_job *job, qw_restore_task *task) {
    qw_seq_slot *slot = job->slot;
    qw_device_check(&a->slots->device, task->status, &task->error);
    qw_sequence_end_restore(&slot->sequence, &task->restored);
    free(task);
    if (slot->sequence.has_state) {
        note_read(a, &job->estimate, qw_now() - job->served_at);
        qw_slots_claim(a->slots, slot, job->request.epoch, false);
        run_job(a, job);
        return;
    }
    qw_store_avoid(a->config->store, job->estimate.checkpoint.id);
    qw_job_leave_unstarted(job);
    qw_slots_release(a->slots, slot, false);
    if (!a->next) a->next = job;
}

static void collect_restores(qw_admission *a) {
    for (qw_task *task; (task = qw_workers_take(a->readers));) {
        qw_restore *restore = a->restores.items;
        while (&restore->task->task != task) restore++;
        qw_job *job = restore->job;
        *restore = a->restores.items[--a->restores.count];
        end_restore(a, job, (qw_restore_task *)task);
    }
}

/* Of the job's sequence, once it has all of the job's tokens. */
static size_t length_after(const qw_job *job, const qw_resume_plan *plan) {
    return plan->length + job->key.tokens.count - plan->covered;
}

/* Saving the source may have found a part of its path gone, which leaves fewer rows to keep. */
static void update_kept_rows(qw_resume_plan *plan, const qw_path *path) {
    if (plan->origin != QW_FROM_DISK || !plan->source) return;
    size_t shared = qw_shared_checkpoints(&plan->source->sequence.path, path);
    plan->rows = shared ? path->items[shared - 1].end_token : 0;
}

/* The rows that a new sequence for the job shares with the source. Transient ones share none, as
 * they are cut at every key. */
static size_t rows_to_share(const qw_job *job, const qw_resume_plan *plan) {
    if (!plan->source || plan->source->sequence.transient || job->request.transient) return 0;
    return qw_device_shareable_rows(plan->source->sequence.device, plan->rows);
}

/* Gives the job a slot that has room for its tokens. */
static void occupy(qw_admission *a, qw_job *job, qw_seq_slot *slot, qw_resume_plan plan,
                   const qw_path *path) {
    qw_sequence *s = &slot->sequence;
    const qw_sequence *from = plan.source ? &plan.source->sequence : s;
    bool in_memory = plan.origin == QW_FROM_TIP || plan.origin == QW_FROM_UNDO;
    qw_job_take_slot(job, slot, plan);
    qw_error err;
    qw_status st = in_memory ? qw_sequence_resume(s, from, plan.rows, &err)
                             : qw_sequence_take_rows(s, from, plan.rows, &err);
    qw_slots_claim(a->slots, slot, job->request.epoch, st == QW_OK && plan.origin == QW_FROM_DISK);
    if (st != QW_OK) {
        qw_slots_discard(a->slots, slot);
        qw_job_fail(job, st, err.message);
        return;
    }
    qw_device_shrink(s->device, s->handle, length_after(job, &plan) + REPLY_MARGIN);
    if (slot->restoring) {
        qw_restore_task *task =
            qw_restore_task_create(a->config->store, a->slots->inbox, goal_of(a, job), s, path);
        qw_sequence_begin_restore(s, plan.length);
        pin_estimates(a);
        QW_PUSH(&a->restores, (qw_restore){job, task});
        qw_workers_give(a->readers, &task->task);
    } else {
        run_job(a, job);
    }
    for (size_t i = 0; i < a->job_count; i++)
        if (is_waiting(a->jobs[i])) qw_job_share_opening(job, a->jobs[i], min_gain(a));
}

typedef enum {
    STARTED,  /* Or it has failed. */
    DEFERRED, /* It waits for another job's work on its prompt. */
    SOON,     /* Room is being made. */
    FULL,     /* The running jobs leave no room. */
} start_result;

static bool is_any_slot_in_use(const qw_admission *a) {
    for (size_t i = 0; i < a->slots->count; i++)
        if (a->slots->items[i]->in_use) return true;
    return false;
}

/* Memory that is freed for such a job must not go to a new one. */
static bool does_any_job_want_memory(const qw_admission *a) {
    for (size_t i = 0; i < a->job_count; i++)
        if (a->jobs[i]->slot && a->jobs[i]->obstacle == QW_WANTS_MEMORY) return true;
    return false;
}

/* Whether the job goes on with the source's conversation, so that nothing of value is cut off. An
 * agent that waits for a tool is spared, as another one may have begun with the same prompt. */
static bool continues_source(const qw_resume_plan *plan, bool has_free_slot) {
    const qw_seq_slot *source = plan->source;
    const qw_sequence *s = &source->sequence;
    if (plan->origin == QW_FROM_DISK) return !s->has_state && s->snapshots.count == 0;
    if (plan->origin == QW_FROM_TIP || s->transient) return true;
    return (qw_sequence_find_snapshot(s, plan->rows)->roles & QW_ROLE_UNDO) &&
           !(source->expects_follow_up && has_free_slot);
}

/* Retires the victim, unless its tool is about to answer. Returns whether its slot is free. */
static bool displace(qw_admission *a, qw_seq_slot *victim) {
    if (victim->expects_follow_up && !victim->leaving && !victim->discarded) {
        queue q;
        double until = qw_schedule_linger_until(&a->schedule, list_candidates(a, &q),
                                                victim->used_at, switch_cost(a, victim));
        if (qw_now() < until) {
            a->retry_at = until;
            return false;
        }
    }
    qw_slots_displace(a->slots, victim, QW_SAVE_TIP, min_gain(a));
    return qw_slot_is_settled(victim);
}

/* Sets *out to the plan's source if the job is to take that over, and otherwise leaves room for
 * another slot. */
static start_result find_slot(qw_admission *a, const qw_job *job, const qw_resume_plan *plan,
                              size_t bytes, qw_seq_slot **out) {
    qw_slots *slots = a->slots;
    qw_slot_usage usage = qw_slots_usage(slots, job->request.transient);
    if (usage.in_use == usage.limit) return FULL;
    bool is_free = usage.count < usage.limit;
    qw_seq_slot *source = plan->source;
    if (source && (source->in_use || source->sequence.transient != job->request.transient ||
                   plan->rows < qw_sequence_shared_rows(&source->sequence)))
        source = NULL;
    if (source && continues_source(plan, is_free)) {
        *out = source;
        bool is_ready =
            plan->origin == QW_FROM_DISK
                ? qw_slot_is_settled(source)
                : !source->must_retire && qw_sequence_can_cut(&source->sequence, plan->rows);
        return is_ready ? STARTED : SOON;
    }
    size_t own_bytes = bytes - rows_to_share(job, plan) * slots->device.row_bytes;
    bool both_fit =
        !source || qw_slots_could_fit(slots, own_bytes + qw_sequence_bytes(&source->sequence));
    if (!is_free || !both_fit) {
        /* Work ahead is not worth another conversation's slot. */
        bool takes_source = source && (!both_fit || job->request.ahead);
        qw_seq_slot *victim = takes_source ? source : usage.victim;
        if (!displace(a, victim)) {
            /* The job need not wait for the victim's save if it can have a slot meanwhile. */
            size_t most = usage.limit + qw_min(usage.limit, QW_LEAVING_SLOTS);
            if (!victim->leaving || takes_source || usage.count >= most) return SOON;
        } else if (victim == source) {
            *out = source;
            return STARTED;
        } else {
            bool was_source = victim == plan->source;
            qw_slots_close(slots, victim);
            if (was_source) return SOON; /* The job then resumes from the store. */
        }
    }
    return STARTED;
}

/* Opens a slot unless *slot is one, and reserves its rows. A failure leaves no new slot behind. */
static qw_status reserve_slot(qw_slots *slots, qw_seq_slot **slot, const qw_job *job,
                              const qw_resume_plan *plan, qw_error *err) {
    bool is_new = !*slot;
    if (is_new) QW_TRY(qw_slots_open(slots, job->request.transient, slot, err));
    assert(*slot);
    qw_seq *handle = (*slot)->sequence.handle;
    qw_status st = QW_OK;
    if (is_new && plan->source && rows_to_share(job, plan) > 0)
        st =
            qw_device_share(&slots->device, handle, plan->source->sequence.handle, plan->rows, err);
    if (st == QW_OK) st = qw_device_reserve(&slots->device, handle, length_after(job, plan), err);
    if (st != QW_OK && is_new) {
        qw_slots_close(slots, *slot);
        *slot = NULL;
    }
    return st;
}

static start_result start_by_plan(qw_admission *a, qw_job *job, qw_resume_plan plan,
                                  const qw_path *path) {
    qw_slots *slots = a->slots;
    size_t length = length_after(job, &plan);
    size_t margin = qw_min(job->request.max_tokens - job->outcome.generated_tokens, REPLY_MARGIN);
    size_t bytes = qw_device_bytes(&slots->device, length + margin) +
                   (a->config->store ? qw_device_bytes(&slots->device, 0) : 0);
    bool has_company = is_any_slot_in_use(a);
    size_t held_rows = plan.source && plan.source->in_use ? rows_to_share(job, &plan) : 0;
    if (has_company && (does_any_job_want_memory(a) ||
                        !qw_slots_could_fit(slots, bytes - held_rows * slots->device.row_bytes)))
        return FULL;
    qw_seq_slot *slot = NULL;
    start_result result = find_slot(a, job, &plan, bytes, &slot);
    if (result != STARTED) return result;
    update_kept_rows(&plan, path);
    if (slot && plan.rows < qw_sequence_shared_rows(&slot->sequence)) {
        qw_slots_close(slots, slot);
        return SOON;
    }
    qw_error err;
    qw_status st;
    qw_room_answer room = QW_ROOM_MADE;
    while ((st = reserve_slot(slots, &slot, job, &plan, &err)) != QW_OK) {
        room = qw_is_out_of_memory(st) ? qw_slots_free_memory(slots, plan.source) : QW_ROOM_NONE;
        if (room != QW_ROOM_MADE) break;
    }
    if (st == QW_OK) {
        occupy(a, job, slot, plan, path);
        return STARTED;
    }
    if (room == QW_ROOM_LATER) return SOON;
    if (qw_is_out_of_memory(st) && has_company) return FULL;
    if (qw_is_out_of_memory(st) && plan.source) {
        /* The source is all that is left to close. The job then resumes from the store. */
        qw_slots_displace(slots, plan.source, QW_SAVE_TIP, min_gain(a));
        if (qw_slot_is_settled(plan.source)) qw_slots_close(slots, plan.source);
        return SOON;
    }
    qw_job_fail(job, st, err.message);
    qw_slots_note_change(slots);
    return STARTED;
}

static start_result try_to_start(qw_admission *a, qw_job *job) {
    qw_path path = {0};
    qw_resume_plan plan = plan_resume(a, job, &path);
    start_result result = DEFERRED;
    if (!job->awaits_opening) {
        qw_job_note_divergence(job, qw_find_slot_divergence(a->slots, &job->key));
        result = start_by_plan(a, job, plan, &path);
    }
    free(path.items);
    return result;
}

/* --- Choosing the job --- */

/* Work ahead starts when nothing else is there, the newest first. */
static qw_job *next_work_ahead(const qw_admission *a) {
    for (size_t i = 0; i < a->job_count; i++)
        if (!a->jobs[i]->request.ahead || a->jobs[i]->slot) return NULL;
    qw_job *job = a->job_count ? a->jobs[a->job_count - 1] : NULL;
    return job && is_waiting(job) && !job->awaits_opening ? job : NULL;
}

static bool park_work_ahead(qw_admission *a) {
    for (size_t i = 0; i < a->job_count; i++) {
        qw_job *job = a->jobs[i];
        if (!job->request.ahead || !qw_job_is_running(job) || job->ended) continue;
        park(a, job);
        return true;
    }
    return false;
}

/* While room is made for another job, a follow-up can still go on in its own slot. */
static void start_follow_ups(qw_admission *a) {
    if (qw_now() >= a->next->waiting_since + a->schedule.deadline) return;
    for (size_t i = 0; i < a->job_count; i++) {
        qw_job *job = a->jobs[i];
        if (job == a->next || !is_queued(job) || job->estimate.origin != QW_FROM_TIP) continue;
        qw_path path = {0};
        qw_resume_plan plan = plan_resume(a, job, &path);
        free(path.items);
        if (plan.origin == QW_FROM_TIP && !plan.source->in_use && !plan.source->leaving)
            try_to_start(a, job);
    }
}

/* Returns whether another job might start too. */
static bool start_next(qw_admission *a) {
    queue q;
    qw_candidates waiting = list_candidates(a, &q);
    qw_schedule schedule = a->schedule; /* It only changes if the choice stands. */
    qw_job *job = a->next && is_waiting(a->next) ? a->next
                  : waiting.count > 0 ? q.jobs[qw_schedule_pick(&schedule, waiting, qw_now())]
                                      : next_work_ahead(a);
    if (!job) return false;
    a->retry_at = HUGE_VAL;
    start_result result = try_to_start(a, job);
    if (result == FULL && park_work_ahead(a)) return true;
    bool lingers = isfinite(a->retry_at);
    bool stands = result == STARTED || (result == SOON && !lingers);
    if (stands) a->schedule = schedule;
    if (result == STARTED || result == DEFERRED || job->request.ahead)
        a->next = NULL;
    else if (stands)
        a->next = job;
    a->is_full = result == FULL;
    if (a->next) start_follow_ups(a);
    return result == STARTED || result == DEFERRED;
}

double qw_admit_jobs(qw_admission *a) {
    collect_restores(a);
    if (a->seen_changes == a->slots->changes && qw_now() < a->retry_at) return a->retry_at;
    a->seen_changes = a->slots->changes;
    a->retry_at = HUGE_VAL;
    a->is_full = false;
    if (a->config->store) qw_slots_update_paths(a->slots);
    qw_path path = {0};
    for (size_t i = 0; i < a->job_count; i++)
        if (is_waiting(a->jobs[i])) plan_resume(a, a->jobs[i], &path);
    free(path.items);
    pin_estimates(a);
    for (size_t i = 0; i < a->job_count && !a->slots->device.is_lost; i++)
        if (is_waiting(a->jobs[i]) && a->jobs[i]->request.transient) try_to_start(a, a->jobs[i]);
    while (!a->slots->device.is_lost && start_next(a)) continue;
    unpark_unwanted(a);
    return a->retry_at;
}

/* --- Taking room from running jobs --- */

/* Otherwise it would have to compute its tokens again. */
static bool can_park(const qw_admission *a, const qw_job *job) {
    return !job->request.transient && qw_slot_can_match(job->slot) &&
           qw_store_is_healthy(a->config->store);
}

bool qw_admission_vacate(qw_admission *a) {
    collect_restores(a);
    for (size_t i = 0; i < a->job_count; i++) {
        qw_job *job = a->jobs[i];
        if (qw_job_is_running(job) && !job->ended && can_park(a, job)) park(a, job);
    }
    a->next = NULL;
    a->is_full = false;
    return !is_any_slot_in_use(a);
}

void qw_admission_pin_parked(qw_admission *a) {
    qw_digest ids[QW_MAX_JOBS];
    size_t count = qw_min(a->slots->parked.count, QW_MAX_JOBS);
    for (size_t i = 0; i < count; i++) ids[i] = a->slots->parked.items[i].id;
    if (a->config->store) qw_store_set_pins(a->config->store, a, ids, count);
}

qw_room_answer qw_make_room_for(qw_admission *a, qw_job *job) {
    qw_room_answer answer = qw_slots_free_memory(a->slots, NULL);
    if (answer != QW_ROOM_NONE) return answer;
    if (!job->request.ahead && park_work_ahead(a)) return QW_ROOM_MADE;
    qw_job *youngest = NULL;
    bool is_older = true;
    bool has_older = false;
    bool others_move = false;
    for (size_t i = 0; i < a->job_count; i++) {
        qw_job *other = a->jobs[i];
        is_older &= other != job;
        if (other == job || !other->slot) continue;
        has_older |= is_older;
        others_move |= other->obstacle != QW_WANTS_MEMORY;
        if (!is_older && qw_job_is_running(other) && !other->ended) youngest = other;
    }
    if (youngest && (can_park(a, youngest) || !others_move)) {
        park(a, youngest);
        return QW_ROOM_MADE;
    }
    return has_older || others_move ? QW_ROOM_LATER : QW_ROOM_NONE;
}

void qw_admission_note_batch(qw_admission *a, double seconds) {
    qw_job *longest = NULL;
    double soonest = HUGE_VAL;
    for (size_t i = 0; i < a->job_count; i++) {
        qw_job *job = a->jobs[i];
        if (!qw_job_is_running(job)) continue;
        if (job->lost_sequence && !job->ended) {
            park(a, job);
            continue;
        }
        if (job->request.transient) continue; /* Its slot is of no use to those that wait. */
        double left = job->ended ? 0 : seconds_left(a, job);
        soonest = fmin(soonest, left);
        if (!longest || left > seconds_left(a, longest)) longest = job;
    }
    if (!longest) return;
    queue q;
    bool may_preempt = a->is_full && can_park(a, longest);
    qw_candidates waiting = may_preempt ? list_candidates(a, &q) : (qw_candidates){0};
    double now = qw_now();
    if (!qw_schedule_preempts(&a->schedule, waiting, seconds, soonest,
                              switch_cost(a, longest->slot), now))
        return;
    if (!a->next) a->next = q.jobs[qw_schedule_pick(&a->schedule, waiting, now)];
    park(a, longest);
}
