/* The engine's thread, and the calls through which other threads reach it. */
#include "engine/engine.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "engine/admission.h"
#include "engine/batch.h"
#include "engine/image_encoder.h"
#include "engine/swap_group.h"

/* Between batches, the copies that workers cannot make themselves get this long, at least. */
#define MIN_COPY_SECONDS 0.005
#define LONGEST_WAIT_SECONDS 3600.0

typedef struct {
    qw_job *job;
    qw_job_view view;
} listed_job;

/* A call of qw_engine_forget_conversation. */
typedef struct {
    qw_key opening;
    size_t shared_bytes;
} forgetting;

struct qw_engine {
    qw_engine_config config;
    qw_inbox *inbox;
    pthread_t thread;

    /* Guarded by `lock`. */
    pthread_mutex_t lock;
    pthread_cond_t changed;       /* The engine has drained, or is done with `forgetting`. */
    listed_job jobs[QW_MAX_JOBS]; /* Those that have not ended, in the order of arrival. */
    size_t job_count;
    size_t arrivals;   /* The last jobs of that list, which the thread has not seen yet. */
    size_t unreported; /* Jobs whose on_end has not returned. */
    /* Where the idle sequences end, and where their snapshots are. */
    QW_ARRAY(qw_point) known_points;
    size_t held_tokens; /* Rows that sequences have reserved. */
    const forgetting *forgetting;
    bool is_saving, unloaded, forget, stopped, has_exited;
    qw_status refusal; /* For every later request, unless it is QW_OK. */
    qw_error refusal_error;

    atomic_bool unload_requested;

    /* The thread's own. */
    qw_slots slots;
    qw_admission admission;
    qw_batcher batcher;
    qw_image_encoder encoder;
    double last_work, last_batch_seconds;
};

/* --- The engine's thread --- */

/* Needs `lock`. */
static void publish_slots(qw_engine *engine) {
    const qw_slots *slots = &engine->slots;
    engine->unloaded = !slots->device.backend;
    engine->is_saving = qw_slots_are_saving(slots);
    engine->held_tokens = 0;
    engine->known_points.count = 0;
    for (size_t i = 0; i < slots->count; i++) {
        const qw_sequence *s = &slots->items[i]->sequence;
        engine->held_tokens += s->handle->capacity;
        if (slots->items[i]->in_use || slots->items[i]->discarded) continue;
        QW_PUSH(&engine->known_points, s->key.points.items[qw_sequence_length(s)]);
        for (size_t j = 0; j < s->snapshots.count; j++)
            QW_PUSH(&engine->known_points, s->key.points.items[s->snapshots.items[j].tokens]);
    }
}

static void publish(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    publish_slots(engine);
    for (size_t i = 0; i + engine->arrivals < engine->job_count; i++)
        engine->jobs[i].view = qw_job_describe(engine->jobs[i].job);
    if (engine->unreported == 0 && !engine->is_saving) pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

static void finish(qw_engine *engine, qw_job *job) {
    const qw_sequence *sequence = job->slot ? &job->slot->sequence : NULL;
    qw_admission_remove(&engine->admission, job);
    engine->last_work = qw_now();
    pthread_mutex_lock(&engine->lock);
    listed_job *at = engine->jobs;
    while (at->job != job) at++;
    memmove(at, at + 1, (size_t)(engine->jobs + --engine->job_count - at) * sizeof *at);
    publish_slots(engine);
    pthread_mutex_unlock(&engine->lock);
    qw_job_report(job, sequence);
    qw_job_free(job);
    pthread_mutex_lock(&engine->lock);
    engine->unreported--;
    pthread_mutex_unlock(&engine->lock);
}

/* Ends the jobs that nobody wants any more, or all of them with `status`, and reports every job
 * that has ended. A job that is being restored must wait for its worker. */
static void end_jobs(qw_engine *engine, qw_status status, const qw_error *why) {
    const qw_admission *a = &engine->admission;
    qw_epoch epoch = qw_store_known_epoch(engine->config.store);
    for (size_t i = 0; i < a->job_count;) {
        qw_job *job = a->jobs[i];
        bool can_end = !job->ended && !(job->slot && job->slot->restoring);
        bool was_cleared = job->request.ahead && job->request.epoch != epoch;
        if (can_end && status != QW_OK)
            qw_job_fail(job, status, why->message);
        else if (can_end && (atomic_load(&job->cancelled) || was_cleared))
            qw_job_fail(job, QW_CANCELLED, "the request was cancelled");
        if (job->ended)
            finish(engine, job);
        else
            i++;
    }
}

static void forget_conversation(qw_engine *engine, const forgetting *f) {
    if (!qw_admission_forget(&engine->admission, &f->opening, f->shared_bytes)) return;
    pthread_mutex_lock(&engine->lock);
    engine->forgetting = NULL;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

/* Takes what other threads have left, and returns why every job must end, or QW_OK. */
static qw_status take_arrivals(qw_engine *engine, qw_error *why) {
    qw_slots *slots = &engine->slots;
    qw_job *arrivals[QW_MAX_JOBS];
    pthread_mutex_lock(&engine->lock);
    size_t count = engine->arrivals;
    for (size_t i = 0; i < count; i++)
        arrivals[i] = engine->jobs[engine->job_count - count + i].job;
    bool forget = engine->forget;
    const forgetting *conversation = engine->forgetting;
    engine->arrivals = 0;
    engine->forget = false;
    if (slots->device.is_lost && engine->refusal != QW_DEVICE_LOST) {
        engine->refusal = QW_DEVICE_LOST;
        engine->refusal_error = slots->device.lost_error;
    }
    qw_status refusal = engine->refusal;
    if (refusal != QW_OK) *why = engine->refusal_error;
    pthread_mutex_unlock(&engine->lock);
    for (size_t i = 0; forget && i < slots->count; i++) qw_slots_discard(slots, slots->items[i]);
    for (size_t i = 0; i < count; i++) qw_admission_add(&engine->admission, arrivals[i]);
    if (forget || conversation) qw_image_encoder_forget(&engine->encoder);
    if (conversation) forget_conversation(engine, conversation);
    return refusal;
}

static qw_obstacle prepare(qw_engine *engine, qw_job *job) {
    qw_error err;
    qw_status st;
    qw_room_answer room = QW_ROOM_MADE;
    while (qw_is_out_of_memory(st = qw_prepare_job(&engine->slots, job, &err))) {
        room = qw_make_room_for(&engine->admission, job);
        if (room != QW_ROOM_MADE) break;
    }
    if (st == QW_BUSY) return QW_WAITS_FOR_DISK;
    if (room == QW_ROOM_LATER) return QW_WANTS_MEMORY;
    /* It can do without a snapshot. Without a row, a reply ends as at its token limit. */
    const qw_sequence *s = &job->slot->sequence;
    bool has_row = s->handle->capacity > qw_sequence_length(s);
    if (st == QW_OK || (qw_is_out_of_memory(st) && has_row)) return QW_NO_OBSTACLE;
    if (qw_is_out_of_memory(st) && job->outcome.generated_tokens > 0)
        qw_job_cut_short(job);
    else
        qw_job_fail(job, st, err.message);
    return QW_NO_OBSTACLE;
}

/* Returns whether there was a batch to run, or an image to encode. */
static bool run_batch(qw_engine *engine) {
    qw_admission *a = &engine->admission;
    for (size_t i = 0; i < a->job_count; i++) {
        qw_job *job = a->jobs[i];
        if (!qw_job_is_running(job) || job->ended) continue;
        qw_obstacle obstacle = prepare(engine, job);
        if (obstacle != job->obstacle) qw_slots_note_change(&engine->slots);
        qw_job_set_obstacle(job, obstacle);
    }
    /* Preparing one job may have parked another, so they are only listed now. */
    qw_job *jobs[QW_MAX_RUNNING];
    size_t count = 0;
    for (size_t i = 0; i < a->job_count; i++)
        if (qw_job_is_running(a->jobs[i]) && !a->jobs[i]->ended && !a->jobs[i]->obstacle)
            jobs[count++] = a->jobs[i];
    if (count == 0 || engine->slots.device.is_lost) return false;
    bool has_encoded = qw_encode_images(&engine->encoder, jobs, &count);
    if (has_encoded) publish(engine);
    if (count == 0 || engine->slots.device.is_lost) return has_encoded;
    /* A restore that ends during a batch waits for it, and so does each copy that is relayed. */
    bool relays = !engine->slots.device.backend->concurrent_copies;
    bool hurried =
        a->restores.count > 0 || (relays && a->next) || qw_slots_expect_transient(&engine->slots);
    publish(engine);
    engine->last_batch_seconds = qw_run_batch(&engine->batcher, jobs, count, hurried);
    if (engine->config.unloading.group) qw_swap_group_note_batch(engine->config.unloading.group);
    qw_admission_note_batch(a, engine->last_batch_seconds);
    return true;
}

/* --- Loading and unloading --- */

static void release_memory(qw_engine *engine) {
    qw_swap_group *group = engine->config.unloading.group;
    if (group) qw_swap_group_release(group, engine->inbox);
}

static void unload(qw_engine *engine, qw_unload_reason reason) {
    qw_image_encoder_unload(&engine->encoder);
    qw_slots_detach(&engine->slots, reason == QW_UNLOAD_SWAP);
    qw_admission_pin_parked(&engine->admission);
    qw_batcher_follow_backend(&engine->batcher);
    engine->config.unloading.unload(engine->config.unloading.context, reason);
    publish(engine);
    if (engine->admission.job_count == 0) atomic_store(&engine->unload_requested, false);
    release_memory(engine);
}

/* A failure ends the jobs that wait, and the next one tries again. */
static void reload(qw_engine *engine) {
    qw_backend *backend = NULL;
    qw_error err;
    qw_status st =
        engine->config.unloading.reload(engine->config.unloading.context, &backend, &err);
    if (qw_device_check(&engine->slots.device, st, &err) != QW_OK) {
        release_memory(engine);
        end_jobs(engine, st == QW_DEVICE_LOST ? st : QW_UNAVAILABLE, &err);
        return;
    }
    qw_slots_attach(&engine->slots, backend);
    qw_batcher_follow_backend(&engine->batcher);
}

static bool has_requests(const qw_engine *engine) {
    for (size_t i = 0; i < engine->admission.job_count; i++)
        if (!engine->admission.jobs[i]->request.ahead) return true;
    return false;
}

/* Work ahead is not worth loading the model for, or keeping another one waiting. */
static void cancel_work_ahead(qw_engine *engine) {
    for (size_t i = 0; i < engine->admission.job_count; i++)
        if (engine->admission.jobs[i]->request.ahead) qw_job_cancel(engine->admission.jobs[i]);
    end_jobs(engine, QW_OK, NULL);
}

static void load_if_needed(qw_engine *engine) {
    qw_swap_group *group = engine->config.unloading.group;
    cancel_work_ahead(engine);
    if (engine->admission.job_count == 0)
        release_memory(engine);
    else if (!group || qw_swap_group_acquire(group, engine->inbox))
        reload(engine);
}

/* When the model must make way for another. */
static double swap_due(const qw_engine *engine) {
    if (!engine->config.unloading.group) return HUGE_VAL;
    qw_swap_holder holder = {has_requests(engine)};
    for (size_t i = 0; i < engine->slots.count; i++)
        if (engine->slots.items[i]->expects_follow_up)
            holder.called_tool_at = fmax(holder.called_tool_at, engine->slots.items[i]->used_at);
    return qw_swap_group_due(engine->config.unloading.group, holder);
}

/* Starts jobs, or else makes way for another model. Returns when it is next needed. */
static double admit_or_swap(qw_engine *engine) {
    double due = swap_due(engine);
    if (qw_now() < due) return fmin(due, qw_admit_jobs(&engine->admission));
    cancel_work_ahead(engine);
    if (qw_admission_vacate(&engine->admission)) unload(engine, QW_UNLOAD_SWAP);
    return engine->slots.device.backend ? HUGE_VAL : 0;
}

/* Unloads the model if that is due, and otherwise returns when it will be. */
static double unload_if_idle(qw_engine *engine) {
    if (engine->admission.job_count > 0 || !engine->slots.device.backend) return HUGE_VAL;
    double seconds = engine->config.unloading.seconds;
    double due = seconds > 0 ? engine->last_work + seconds : HUGE_VAL;
    bool is_requested = atomic_load(&engine->unload_requested);
    if (!is_requested && qw_now() < due) return due;
    unload(engine, is_requested ? QW_UNLOAD_REQUESTED : QW_UNLOAD_IDLE);
    return HUGE_VAL;
}

/* --- The loop --- */

/* One round of the engine. Returns false once it must stop and no job is left. */
static bool run_once(qw_engine *engine) {
    qw_slots *slots = &engine->slots;
    qw_error why = {""};
    size_t changes = slots->changes;
    qw_status refusal = take_arrivals(engine, &why);
    qw_slots_collect(slots);
    end_jobs(engine, refusal, &why);
    if (refusal != QW_OK && engine->admission.job_count == 0) return false;
    if (!slots->device.backend) load_if_needed(engine);
    double wake_at = slots->device.backend ? admit_or_swap(engine) : HUGE_VAL;
    bool has_run = false;
    if (slots->device.backend) {
        has_run = refusal == QW_OK && run_batch(engine);
        end_jobs(engine, refusal, &why);
        wake_at = fmin(wake_at, qw_slots_maintain(slots));
    }
    wake_at = fmin(wake_at, unload_if_idle(engine));
    if (!has_run) publish(engine);
    bool must_refuse = slots->device.is_lost && refusal != QW_DEVICE_LOST;
    if (!has_run && changes == slots->changes && !must_refuse)
        qw_inbox_wait(engine->inbox, fmin(wake_at, qw_now() + LONGEST_WAIT_SECONDS));
    qw_inbox_serve(engine->inbox, fmax(engine->last_batch_seconds / 2, MIN_COPY_SECONDS));
    return true;
}

static void *run(void *argument) {
    qw_engine *engine = argument;
    const qw_device *device = &engine->slots.device;
    while (run_once(engine)) continue;
    qw_image_encoder_unload(&engine->encoder);
    if (device->backend) qw_slots_detach(&engine->slots, false);
    pthread_mutex_lock(&engine->lock);
    engine->has_exited = true;
    pthread_mutex_unlock(&engine->lock);
    publish(engine);
    if (device->is_lost && engine->config.on_device_lost)
        engine->config.on_device_lost(engine->config.context, &device->lost_error);
    return NULL;
}

/* --- Other threads --- */

static qw_status start_threads(qw_engine *engine, qw_error *err) {
    const qw_engine_config *config = &engine->config;
    QW_TRY(qw_slots_init(&engine->slots, config, engine->inbox, err));
    QW_TRY(
        qw_admission_init(&engine->admission, config, &engine->slots, &engine->batcher.costs, err));
    engine->config.budget.max_sequences = engine->slots.max_count;
    qw_batcher_init(&engine->batcher, config, &engine->slots);
    engine->encoder = (qw_image_encoder){config, &engine->slots.device};
    engine->unloaded = !config->backend;
    if (config->backend) {
        qw_slots_attach(&engine->slots, config->backend);
        qw_batcher_follow_backend(&engine->batcher);
        if (config->unloading.group)
            qw_swap_group_set_holder(config->unloading.group, engine->inbox);
    }
    int failure = pthread_create(&engine->thread, NULL, run, engine);
    return failure ? QW_FAIL(err, QW_NO_MEMORY, "cannot start a thread: %s", strerror(failure))
                   : QW_OK;
}

qw_status qw_engine_open(const qw_engine_config *config, qw_engine **out, qw_error *err) {
    qw_engine *engine = qw_alloc(1, sizeof *engine);
    engine->config = *config;
    engine->inbox = qw_inbox_create();
    engine->last_work = qw_now();
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->changed, NULL);
    qw_status st = start_threads(engine, err);
    if (st != QW_OK) {
        engine->stopped = true;
        qw_engine_close(engine);
    }
    *out = st == QW_OK ? engine : NULL;
    return st;
}

void qw_engine_stop(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    bool stopped = engine->stopped;
    engine->stopped = true;
    if (engine->refusal == QW_OK)
        engine->refusal =
            QW_FAIL(&engine->refusal_error, QW_UNAVAILABLE, "the server is shutting down");
    pthread_mutex_unlock(&engine->lock);
    qw_inbox_wake(engine->inbox);
    if (!stopped) pthread_join(engine->thread, NULL);
}

void qw_engine_close(qw_engine *engine) {
    if (!engine) return;
    qw_engine_stop(engine);
    release_memory(engine);
    qw_batcher_free(&engine->batcher);
    if (engine->admission.config) qw_admission_free(&engine->admission);
    qw_slots_free(&engine->slots);
    qw_inbox_free(engine->inbox);
    free(engine->known_points.items);
    pthread_cond_destroy(&engine->changed);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

/* The bytes of the prompt that an idle sequence seems to hold. */
static size_t bytes_in_memory(qw_engine *engine, const qw_key *prompt) {
    size_t known = 0;
    pthread_mutex_lock(&engine->lock);
    for (size_t i = 0; i < engine->known_points.count; i++) {
        qw_point point = engine->known_points.items[i];
        if (point.offset > known && qw_key_passes(prompt, point)) known = point.offset;
    }
    pthread_mutex_unlock(&engine->lock);
    return known;
}

/* The part of a lookup that waits for the disk, which is why the caller's thread does it. A
 * follow-up to a sequence in memory needs next to none of it. */
static void search_disk(qw_engine *engine, qw_job *job) {
    qw_store *store = engine->config.store;
    const qw_key *prompt = &job->key;
    size_t known_bytes = bytes_in_memory(engine, prompt);
    size_t known = qw_key_tokens_within(prompt, known_bytes);
    size_t enough =
        prompt->tokens.count - qw_min(prompt->tokens.count, engine->config.policy.min_gain);
    qw_store_refresh(store, false);
    qw_path path = {0};
    if (known <= enough) qw_store_find(store, prompt, enough, prompt->tokens.count, &path);
    if (known <= enough && enough > 0 && path.count == 0) qw_store_rescan_peers(store);
    free(path.items);
    qw_job_note_divergence(job, qw_find_stored_divergence(store, prompt, known_bytes));
}

/* Needs `lock`. */
static qw_status check_room(const qw_engine *engine, bool ahead, qw_error *err) {
    if (engine->refusal != QW_OK)
        return QW_FAIL(err, engine->refusal, "%s", engine->refusal_error.message);
    size_t alike = 0;
    for (size_t i = 0; i < engine->job_count; i++) alike += engine->jobs[i].view.ahead == ahead;
    if (alike < (ahead ? QW_MAX_AHEAD : QW_MAX_WAITING + engine->config.budget.max_sequences))
        return QW_OK;
    return QW_FAIL(err, QW_BUSY, "the limit of %d waiting requests is reached", QW_MAX_WAITING);
}

qw_status qw_engine_submit(qw_engine *engine, const qw_request *request, qw_error *err) {
    const qw_engine_config *config = &engine->config;
    pthread_mutex_lock(&engine->lock);
    /* What is free while another model has the memory says nothing about this one's turn. */
    bool awaits_swap = engine->unloaded && config->unloading.group;
    size_t held_tokens = awaits_swap ? SIZE_MAX : engine->held_tokens;
    pthread_mutex_unlock(&engine->lock);
    QW_TRY(qw_budget_admit(&config->budget, request->prompt_count, held_tokens, err));
    qw_job *job = qw_job_create(request, config);
    if (config->store) search_disk(engine, job);
    pthread_mutex_lock(&engine->lock);
    qw_status st = check_room(engine, request->ahead, err);
    if (st == QW_OK) {
        engine->jobs[engine->job_count++] = (listed_job){job, qw_job_describe(job)};
        engine->arrivals++;
        engine->unreported++;
    }
    pthread_mutex_unlock(&engine->lock);
    if (st == QW_OK)
        qw_inbox_wake(engine->inbox);
    else
        qw_job_free(job);
    return st;
}

bool qw_engine_cancel(qw_engine *engine, const char *id) {
    bool found = false;
    pthread_mutex_lock(&engine->lock);
    for (size_t i = 0; i < engine->job_count; i++) {
        if (strcmp(engine->jobs[i].view.id, id) != 0) continue;
        qw_job_cancel(engine->jobs[i].job);
        found = true;
    }
    pthread_mutex_unlock(&engine->lock);
    qw_inbox_wake(engine->inbox);
    return found;
}

void qw_engine_drain(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    while (engine->unreported > 0 || engine->is_saving)
        pthread_cond_wait(&engine->changed, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
}

void qw_engine_forget(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->forget = true;
    pthread_mutex_unlock(&engine->lock);
    qw_inbox_wake(engine->inbox);
}

qw_status qw_engine_forget_conversation(qw_engine *engine, const qw_token *opening, size_t count,
                                        size_t keep, qw_error *err) {
    const qw_engine_config *config = &engine->config;
    if (!config->store || count <= keep) return QW_OK;
    forgetting f = {qw_key_make(config->spelling, config->key_seed)};
    qw_key_append(&f.opening, opening, count);
    f.shared_bytes = qw_offset_of(&f.opening, keep);
    pthread_mutex_lock(&engine->lock);
    while (engine->forgetting && !engine->has_exited)
        pthread_cond_wait(&engine->changed, &engine->lock);
    engine->forgetting = &f;
    qw_inbox_wake(engine->inbox);
    while (engine->forgetting == &f && !engine->has_exited)
        pthread_cond_wait(&engine->changed, &engine->lock);
    if (engine->has_exited) engine->forgetting = NULL;
    pthread_mutex_unlock(&engine->lock);
    qw_status st = qw_store_forget(config->store, &f.opening, f.shared_bytes, err);
    qw_key_free(&f.opening);
    return st;
}

void qw_engine_unload(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    if (engine->config.unloading.unload && (!engine->unloaded || engine->job_count > 0))
        atomic_store(&engine->unload_requested, true);
    pthread_mutex_unlock(&engine->lock);
    qw_inbox_wake(engine->inbox);
}

const qw_budget *qw_engine_budget(const qw_engine *engine) {
    return &engine->config.budget;
}

qw_engine_load qw_engine_list(qw_engine *engine, qw_job_view jobs[QW_MAX_JOBS]) {
    pthread_mutex_lock(&engine->lock);
    qw_engine_load load = {.loaded = !engine->unloaded};
    for (size_t i = 0; i < engine->job_count; i++) {
        const listed_job *listed = &engine->jobs[i];
        *(listed->view.running ? &load.running : &load.waiting) += 1;
        if (!jobs) continue;
        jobs[i] = listed->view;
        jobs[i].seconds = qw_now() - listed->job->submitted_at;
    }
    pthread_mutex_unlock(&engine->lock);
    return load;
}

qw_engine_load qw_engine_get_load(qw_engine *engine) {
    return qw_engine_list(engine, NULL);
}
