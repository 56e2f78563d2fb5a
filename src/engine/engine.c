/* The engine's thread: it admits jobs, asks the schedule whose turn it is, and steps them. */
#include "engine/engine.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "engine/job.h"
#include "engine/schedule.h"

#define FIRST_READ_RATE 1e9 /* Bytes per second, until a restore was timed. */
#define SWITCH_OVERHEAD_SECONDS 0.002

typedef struct {
    qw_job *items[QW_MAX_JOBS];
    size_t count;
} job_list;

struct qw_engine {
    qw_engine_config config;
    pthread_t thread;
    atomic_size_t held_tokens; /* The back end's capacity. */

    /* Guarded by `lock`. */
    pthread_mutex_t lock;
    pthread_cond_t wake, drained;
    job_list jobs;     /* Every job that has not ended. */
    job_list arrivals; /* Those that the thread has not seen yet. */
    size_t unreported; /* Jobs whose on_end has not returned. */
    const qw_job *shown_running;
    bool has_news, unloaded, forget, stopping, stopped;

    /* The thread's own. */
    qw_runner runner;
    qw_schedule schedule;
    qw_job *running;
    job_list waiting;
    qw_candidate candidates[QW_MAX_JOBS];
    qw_job *candidate_jobs[QW_MAX_JOBS];
    double idle_since, called_at; /* The latter is when the last reply called a tool, or 0. */
    double last_work;
    bool idle_saved, idle_work_done;
};

static void remove_job(job_list *list, const qw_job *job) {
    size_t at = 0;
    while (list->items[at] != job) at++;
    memmove(&list->items[at], &list->items[at + 1], (--list->count - at) * sizeof(qw_job *));
}

static void finish(qw_engine *engine, qw_job *job) {
    assert(job);
    bool running = job == engine->running;
    if (running) {
        engine->running = NULL;
        engine->idle_since = engine->last_work = qw_now();
        engine->idle_saved = engine->idle_work_done = false;
        bool called = job->outcome.status == QW_OK && job->verdict.expects_follow_up;
        engine->called_at = called ? engine->idle_since : 0;
    } else {
        remove_job(&engine->waiting, job);
    }
    pthread_mutex_lock(&engine->lock);
    remove_job(&engine->jobs, job);
    engine->shown_running = engine->running;
    pthread_mutex_unlock(&engine->lock);
    qw_job_finish(job, &engine->runner, running && job->outcome.started);
    pthread_mutex_lock(&engine->lock);
    if (--engine->unreported == 0) pthread_cond_broadcast(&engine->drained);
    pthread_mutex_unlock(&engine->lock);
}

static void show_progress(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->shown_running = engine->running;
    qw_job_update_view(engine->running);
    pthread_mutex_unlock(&engine->lock);
}

/* Writing the live sequence out and reading it back. */
static double switch_cost(const qw_engine *engine) {
    const qw_live *live = &engine->runner.live;
    const qw_shape *shape = live->backend->shape;
    size_t bytes =
        2 * qw_shape_state_bytes(shape) + qw_live_length(live) * qw_shape_kv_row_bytes(shape);
    return SWITCH_OVERHEAD_SECONDS + (double)bytes / engine->runner.rates.read;
}

/* Looks every waiting job up again, and pins what it would resume from. */
static void estimate_waiting(qw_engine *engine) {
    qw_live *live = &engine->runner.live;
    live->wanted.count = 0;
    for (size_t i = 0; i < engine->waiting.count; i++) {
        qw_job *job = engine->waiting.items[i];
        job->estimate = qw_live_estimate(live, qw_job_goal(job, &engine->runner));
        if (job->estimate.origin == QW_FROM_DISK)
            QW_PUSH(&live->wanted, job->estimate.checkpoint.id);
    }
    qw_live_pin(live);
}

/* The waiting jobs that someone waits for. */
static qw_candidates candidates(qw_engine *engine) {
    const qw_rates *rates = &engine->runner.rates;
    size_t count = 0;
    for (size_t i = 0; i < engine->waiting.count; i++) {
        qw_job *job = engine->waiting.items[i];
        const qw_resumption *r = &job->estimate;
        if (job->request.ahead) continue;
        engine->candidate_jobs[count] = job;
        engine->candidates[count++] = (qw_candidate){
            .waiting_since = job->waiting_since,
            .cost = (double)r->read_bytes / rates->read +
                    qw_job_remaining(job, rates, r->prompt_tokens),
            .continues_live = r->origin == QW_FROM_LIVE || r->origin == QW_FROM_UNDO,
        };
    }
    return (qw_candidates){engine->candidates, count};
}

static void end_if_unwanted(qw_engine *engine, qw_job *job, bool stopping) {
    if (stopping)
        qw_job_fail(job, QW_UNAVAILABLE, "the server is shutting down");
    else if (atomic_load(&job->cancelled))
        qw_job_fail(job, QW_CANCELLED, "the request was cancelled");
    if (job->ended) finish(engine, job);
}

static void cancel_if_overtaken(qw_job *job, const qw_job *arrival) {
    if (job->request.ahead && job != arrival &&
        qw_key_agreement(&job->key, 0, &arrival->key) == job->key.bytes.size)
        atomic_store(&job->cancelled, true);
}

static void greet(qw_engine *engine, const qw_job *arrival) {
    for (size_t i = 0; i < engine->waiting.count; i++)
        cancel_if_overtaken(engine->waiting.items[i], arrival);
    if (!engine->running) return;
    cancel_if_overtaken(engine->running, arrival);
    qw_job_share_opening(engine->running, &engine->runner, arrival);
}

/* Returns whether the engine is to go on. */
static bool take_news(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    bool has_news = engine->has_news;
    bool stopping = engine->stopping;
    size_t known = engine->waiting.count;
    for (size_t i = 0; i < engine->arrivals.count; i++)
        engine->waiting.items[engine->waiting.count++] = engine->arrivals.items[i];
    engine->arrivals.count = 0;
    engine->has_news = false;
    bool forget = engine->forget && !engine->running;
    engine->forget &= !forget;
    pthread_mutex_unlock(&engine->lock);

    if (forget && engine->runner.live.backend) qw_live_reset(&engine->runner.live);
    if (!has_news) return true;
    for (size_t i = known; i < engine->waiting.count; i++) greet(engine, engine->waiting.items[i]);
    if (engine->running) end_if_unwanted(engine, engine->running, stopping);
    for (size_t i = engine->waiting.count; i-- > 0;)
        end_if_unwanted(engine, engine->waiting.items[i], stopping);
    if (engine->running) estimate_waiting(engine);
    return !stopping;
}

static void sleep_until(qw_engine *engine, double until) {
    pthread_mutex_lock(&engine->lock);
    if (!engine->has_news) qw_cond_wait_for(&engine->wake, &engine->lock, until - qw_now());
    pthread_mutex_unlock(&engine->lock);
}

static void set_backend(qw_engine *engine, qw_backend *backend) {
    engine->runner.live.backend = backend;
    engine->last_work = qw_now();
    pthread_mutex_lock(&engine->lock);
    engine->unloaded = !backend;
    pthread_mutex_unlock(&engine->lock);
}

static void unload(qw_engine *engine) {
    qw_live_put_away(&engine->runner.live);
    engine->config.unloading.unload(engine->config.unloading.context);
    engine->idle_work_done = true;
    set_backend(engine, NULL);
}

/* A failure ends the jobs that wait, and the next one tries again. */
static void reload(qw_engine *engine) {
    qw_backend *backend = NULL;
    qw_error err;
    if (engine->config.unloading.reload(engine->config.unloading.context, &backend, &err) ==
        QW_OK) {
        set_backend(engine, backend);
        qw_live_reset(&engine->runner.live);
        return;
    }
    while (engine->waiting.count > 0) {
        qw_job_fail(engine->waiting.items[0], QW_UNAVAILABLE, err.message);
        finish(engine, engine->waiting.items[0]);
    }
}

static void idle(qw_engine *engine) {
    qw_live *live = &engine->runner.live;
    double now = qw_now();
    double patience = live->backend ? engine->config.unloading.seconds : 0;
    double never = now + 3600;
    double unload_at = patience > 0 ? engine->last_work + patience : never;
    double save_at =
        engine->idle_work_done ? never : engine->idle_since + engine->config.idle_seconds;
    if (now < fmin(save_at, unload_at)) {
        sleep_until(engine, fmin(save_at, unload_at));
        return;
    }
    if (now >= unload_at) {
        unload(engine);
        return;
    }
    qw_live_retire(live, QW_SAVE_TIP, live->policy.min_gain);
    live->backend->ops->release(live->backend, qw_live_length(live));
    /* Whether the write worked is seen after the next wait, so that no request waits for it. */
    engine->idle_work_done =
        !live->store || (engine->idle_saved && qw_store_is_healthy(live->store));
    engine->idle_saved = true;
    engine->idle_since = qw_now();
}

/* Starts the chosen job, and parks the running one if there is one. */
static void switch_jobs(qw_engine *engine) {
    qw_candidates awaited = candidates(engine);
    qw_job *job =
        awaited.count > 0
            ? engine->candidate_jobs[qw_schedule_pick(&engine->schedule, awaited, qw_now())]
            : engine->waiting.items[engine->waiting.count - 1];
    remove_job(&engine->waiting, job);
    if (engine->running) {
        qw_job_park(engine->running, &engine->runner);
        engine->waiting.items[engine->waiting.count++] = engine->running;
        const qw_path *path = &engine->runner.live.path;
        if (path->count > 0) QW_PUSH(&engine->runner.live.wanted, path->items[path->count - 1].id);
    }
    engine->running = job;
    show_progress(engine);
    qw_job_start(job, &engine->runner);
    show_progress(engine);
    for (size_t i = 0; i < engine->waiting.count && !job->ended; i++)
        qw_job_share_opening(job, &engine->runner, engine->waiting.items[i]);
    estimate_waiting(engine);
    if (job->ended) finish(engine, job);
}

static void start_next(qw_engine *engine) {
    estimate_waiting(engine);
    double linger_until = qw_schedule_linger_until(&engine->schedule, candidates(engine),
                                                   engine->called_at, switch_cost(engine));
    if (engine->called_at > 0 && qw_now() < linger_until)
        sleep_until(engine, linger_until);
    else
        switch_jobs(engine);
}

static void step(qw_engine *engine) {
    qw_job *job = engine->running;
    qw_live *live = &engine->runner.live;
    size_t saved = qw_path_end(&live->path);
    double start = qw_now();
    qw_job_step(job, &engine->runner);
    if (job->ended) {
        finish(engine, job);
        return;
    }
    show_progress(engine);
    if (qw_path_end(&live->path) != saved) estimate_waiting(engine);
    /* While nothing can be written, a parked job would lose its work. */
    bool can_park = live->store && qw_store_is_healthy(live->store) &&
                    live->lossy_tokens <= qw_path_end(&live->path);
    double now = qw_now();
    if (qw_schedule_preempts(&engine->schedule, can_park ? candidates(engine) : (qw_candidates){0},
                             now - start, qw_job_remaining(job, &engine->runner.rates, job->fed),
                             switch_cost(engine), now))
        switch_jobs(engine);
}

static void *run(void *argument) {
    qw_engine *engine = argument;
    qw_live *live = &engine->runner.live;
    while (take_news(engine)) {
        if (engine->running && engine->running->request.ahead && candidates(engine).count > 0)
            switch_jobs(engine);
        else if (engine->running)
            step(engine);
        else if (engine->waiting.count == 0)
            idle(engine);
        else if (live->backend)
            start_next(engine);
        else
            reload(engine);
        atomic_store(&engine->held_tokens, live->backend ? live->backend->capacity : 0);
    }
    if (live->backend) qw_live_put_away(live);
    return NULL;
}

static qw_logit_row make_logit_row(const qw_engine_config *config) {
    qw_logit_row row = {.size = config->backend->shape->vocab, .usable = config->spelling.vocab};
    row.values = qw_alloc(qw_max(config->backend->most_verified, 1) * row.size, sizeof *row.values);
    for (qw_token id = 0; (size_t)id < row.usable; id++) {
        bool control = false;
        if (config->spelling.piece(config->spelling.context, id, &control).size == 0)
            QW_PUSH(&row.holes, id);
    }
    return row;
}

qw_status qw_engine_open(const qw_engine_config *config, qw_engine **out, qw_error *err) {
    *out = NULL;
    qw_engine *engine = qw_alloc(1, sizeof *engine);
    engine->config = *config;
    engine->schedule.deadline = config->deadline_seconds;
    engine->idle_work_done = true;
    engine->last_work = qw_now();
    qw_drafting drafting = config->drafting;
    drafting.mtp &= config->backend->mtp != NULL;
    engine->runner = (qw_runner){
        .live = {.backend = config->backend,
                 .store = config->store,
                 .policy = config->policy,
                 .window = config->window,
                 .key = qw_key_make(config->spelling, config->key_seed)},
        .budget = config->budget,
        .logits = make_logit_row(config),
        .drafter = qw_drafter_make(drafting),
        .rates = {.read = FIRST_READ_RATE},
    };
    qw_live_reset(&engine->runner.live);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->wake, NULL);
    pthread_cond_init(&engine->drained, NULL);
    int failure = pthread_create(&engine->thread, NULL, run, engine);
    if (failure) {
        engine->stopped = true;
        qw_engine_close(engine);
        return QW_FAIL(err, QW_NO_MEMORY, "cannot start a thread: %s", strerror(failure));
    }
    *out = engine;
    return QW_OK;
}

/* Needs `lock`. */
static void announce(qw_engine *engine) {
    engine->has_news = true;
    pthread_cond_signal(&engine->wake);
}

void qw_engine_stop(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    bool stopped = engine->stopped;
    engine->stopping = engine->stopped = true;
    announce(engine);
    pthread_mutex_unlock(&engine->lock);
    if (!stopped) pthread_join(engine->thread, NULL);
}

void qw_engine_close(qw_engine *engine) {
    if (!engine) return;
    qw_engine_stop(engine);
    qw_live_free(&engine->runner.live);
    free(engine->runner.logits.values);
    free(engine->runner.logits.holes.items);
    pthread_cond_destroy(&engine->drained);
    pthread_cond_destroy(&engine->wake);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

qw_status qw_engine_submit(qw_engine *engine, const qw_request *request, qw_error *err) {
    const qw_engine_config *config = &engine->config;
    QW_TRY(qw_budget_admit(&config->budget, request->prompt_count,
                           atomic_load(&engine->held_tokens), err));
    qw_job *job = qw_job_create(request, config->spelling, config->key_seed);
    qw_status st = QW_OK;
    pthread_mutex_lock(&engine->lock);
    size_t alike = 0;
    for (size_t i = 0; i < engine->jobs.count; i++)
        alike += engine->jobs.items[i]->request.ahead == request->ahead;
    if (engine->stopping) {
        st = QW_FAIL(err, QW_UNAVAILABLE, "the server is shutting down");
    } else if (alike == (request->ahead ? QW_MAX_AHEAD : QW_MAX_WAITING + 1)) {
        st = QW_FAIL(err, QW_BUSY, "the limit of %d waiting requests is reached", QW_MAX_WAITING);
    } else {
        engine->jobs.items[engine->jobs.count++] = job;
        engine->arrivals.items[engine->arrivals.count++] = job;
        engine->unreported++;
        announce(engine);
    }
    pthread_mutex_unlock(&engine->lock);
    if (st != QW_OK) qw_job_free(job);
    return st;
}

bool qw_engine_cancel(qw_engine *engine, const char *id) {
    bool found = false;
    pthread_mutex_lock(&engine->lock);
    for (size_t i = 0; i < engine->jobs.count; i++) {
        if (strcmp(engine->jobs.items[i]->request.id, id) != 0) continue;
        atomic_store(&engine->jobs.items[i]->cancelled, true);
        announce(engine);
        found = true;
    }
    pthread_mutex_unlock(&engine->lock);
    return found;
}

void qw_engine_drain(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    while (engine->unreported > 0) pthread_cond_wait(&engine->drained, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
}

void qw_engine_forget(qw_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->forget = true;
    announce(engine);
    pthread_mutex_unlock(&engine->lock);
}

const qw_budget *qw_engine_budget(const qw_engine *engine) {
    return &engine->config.budget;
}

qw_engine_load qw_engine_list(qw_engine *engine, qw_job_view jobs[QW_MAX_JOBS]) {
    pthread_mutex_lock(&engine->lock);
    size_t running = engine->shown_running != NULL;
    qw_engine_load load = {running, engine->jobs.count - running, !engine->unloaded};
    for (size_t i = 0; jobs && i < engine->jobs.count; i++) {
        const qw_job *job = engine->jobs.items[i];
        jobs[i] = job->view;
        jobs[i].running = job == engine->shown_running;
        jobs[i].seconds = qw_now() - job->submitted_at;
    }
    pthread_mutex_unlock(&engine->lock);
    return load;
}

qw_engine_load qw_engine_get_load(qw_engine *engine) {
    return qw_engine_list(engine, NULL);
}
