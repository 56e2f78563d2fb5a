#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

/* Long enough to bridge the sampler between two decode steps, short enough to leave an idle
 * server's cores alone. */
#define SPIN_SECONDS 0.002
enum { SPINS_PER_YIELD = 512, CACHE_LINE_BYTES = 128 };

typedef struct {
    qw_pool *pool;
    size_t index;
    pthread_t handle;
} worker;

struct qw_pool {
    /* A run waits for its tasks, not for the workers, so a descheduled idle worker delays nothing.
     * The three fields below do not change while any claimed task is unfinished. */
    qw_task_fn *fn;
    void *context;
    size_t count;
    atomic_ptrdiff_t unclaimed; /* Threads that come too late take it below 0. */

    /* Idle workers poll the cache line above, and the caller polls this one. */
    char gap[CACHE_LINE_BYTES];
    atomic_size_t unfinished;
    char second_gap[CACHE_LINE_BYTES];

    atomic_size_t sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    worker *workers;
    size_t worker_count;
};

bool qw_spin(size_t spin) {
    if (spin % SPINS_PER_YIELD == SPINS_PER_YIELD - 1) {
        sched_yield();
        return true;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return false;
}

static void run_tasks(qw_pool *pool, size_t thread) {
    size_t done = 0;
    for (ptrdiff_t left = 2; left > 1 && (left = atomic_fetch_sub(&pool->unclaimed, 1)) > 0; done++)
        pool->fn(pool->context, pool->count - (size_t)left, thread);
    if (done > 0) atomic_fetch_sub(&pool->unfinished, done);
}

static bool has_news(qw_pool *pool) {
    return atomic_load(&pool->unclaimed) > 0 || atomic_load(&pool->closing);
}

static void await_news(qw_pool *pool) {
    double until = qw_now() + SPIN_SECONDS;
    for (size_t spin = 0; !has_news(pool); spin++) {
        if (!qw_spin(spin) || qw_now() < until) continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!has_news(pool)) pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
        return;
    }
}

static void *work(void *argument) {
    worker *self = argument;
    while (!atomic_load(&self->pool->closing)) {
        run_tasks(self->pool, self->index);
        await_news(self->pool);
    }
    return NULL;
}

static void wake_sleepers(qw_pool *pool) {
    if (atomic_load(&pool->sleepers) == 0) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

qw_status qw_pool_create(size_t threads, qw_pool **out, qw_error *err) {
    *out = NULL;
    qw_pool *pool = qw_alloc(1, sizeof *pool);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->workers = qw_alloc(threads, sizeof *pool->workers);
    for (size_t i = 1; i < threads; i++) {
        worker *next = &pool->workers[pool->worker_count];
        *next = (worker){.pool = pool, .index = i};
        int failure = pthread_create(&next->handle, NULL, work, next);
        if (failure) {
            qw_pool_destroy(pool);
            return QW_FAIL(err, QW_NO_MEMORY, "cannot start %zu threads: %s", threads,
                           strerror(failure));
        }
        pool->worker_count++;
    }
    *out = pool;
    return QW_OK;
}

void qw_pool_destroy(qw_pool *pool) {
    if (!pool) return;
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (size_t i = 0; i < pool->worker_count; i++) pthread_join(pool->workers[i].handle, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool->workers);
    free(pool);
}

size_t qw_pool_threads(const qw_pool *pool) {
    return pool->worker_count + 1;
}

void qw_pool_run(qw_pool *pool, size_t count, qw_task_fn *fn, void *context) {
    if (count == 1 || pool->worker_count == 0) {
        for (size_t task = 0; task < count; task++) fn(context, task, 0);
        return;
    }
    pool->fn = fn;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, (ptrdiff_t)count);
    wake_sleepers(pool);
    run_tasks(pool, 0);
    for (size_t spin = 0; atomic_load(&pool->unfinished) > 0; spin++) qw_spin(spin);
}
