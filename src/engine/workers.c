#include "engine/workers.h"

#include <stdlib.h>

#include "base/clock.h"

/* A worker that copies piece by piece asks for the next one within this time. */
#define NEXT_COPY_SECONDS 0.001

typedef struct {
    qw_task *first, *last;
} task_list;

static void push(task_list *list, qw_task *task) {
    task->next = NULL;
    *(list->first ? &list->last->next : &list->first) = task;
    list->last = task;
}

static qw_task *pop(task_list *list) {
    qw_task *task = list->first;
    if (task) list->first = task->next;
    return task;
}

/* --- The inbox --- */

struct qw_inbox {
    pthread_mutex_t lock;
    pthread_cond_t woken, served;
    bool is_woken;
    task_list copies;
};

typedef struct {
    qw_task task;
    qw_units units;
    void *out;         /* For a save. */
    const void *bytes; /* For a load. */
    qw_error *err;
    qw_status status;
    bool done;
} copy;

qw_inbox *qw_inbox_create(void) {
    qw_inbox *inbox = qw_alloc(1, sizeof *inbox);
    pthread_mutex_init(&inbox->lock, NULL);
    pthread_cond_init(&inbox->woken, NULL);
    pthread_cond_init(&inbox->served, NULL);
    return inbox;
}

void qw_inbox_free(qw_inbox *inbox) {
    pthread_cond_destroy(&inbox->served);
    pthread_cond_destroy(&inbox->woken);
    pthread_mutex_destroy(&inbox->lock);
    free(inbox);
}

void qw_inbox_wake(qw_inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    inbox->is_woken = true;
    pthread_cond_signal(&inbox->woken);
    pthread_mutex_unlock(&inbox->lock);
}

void qw_inbox_wait(qw_inbox *inbox, double until) {
    pthread_mutex_lock(&inbox->lock);
    double seconds = until - qw_now();
    if (!inbox->is_woken && !inbox->copies.first && seconds > 0)
        qw_cond_wait_for(&inbox->woken, &inbox->lock, seconds);
    inbox->is_woken = false;
    pthread_mutex_unlock(&inbox->lock);
}

static void make_copy(copy *c) {
    qw_units u = c->units;
    const qw_backend_ops *ops = u.backend->ops;
    c->status = c->out ? ops->save(u.backend, u.seq, u.plane, u.first, u.count, c->out, c->err)
                       : ops->load(u.backend, u.seq, u.plane, u.first, u.count, c->bytes, c->err);
}

void qw_inbox_serve(qw_inbox *inbox, double seconds) {
    pthread_mutex_lock(&inbox->lock);
    double until = inbox->copies.first ? qw_now() + seconds : 0;
    for (copy *c; (c = (copy *)pop(&inbox->copies));) {
        pthread_mutex_unlock(&inbox->lock);
        make_copy(c);
        pthread_mutex_lock(&inbox->lock);
        c->done = true;
        pthread_cond_broadcast(&inbox->served);
        if (qw_now() >= until) break;
        if (!inbox->copies.first) qw_cond_wait_for(&inbox->woken, &inbox->lock, NEXT_COPY_SECONDS);
    }
    pthread_mutex_unlock(&inbox->lock);
}

static qw_status request_copy(qw_inbox *inbox, copy c) {
    if (c.units.count == 0 || c.units.backend->planes[c.units.plane].unit_bytes == 0) return QW_OK;
    if (c.units.backend->concurrent_copies) {
        make_copy(&c);
        return c.status;
    }
    pthread_mutex_lock(&inbox->lock);
    push(&inbox->copies, &c.task);
    pthread_cond_signal(&inbox->woken);
    while (!c.done) pthread_cond_wait(&inbox->served, &inbox->lock);
    pthread_mutex_unlock(&inbox->lock);
    return c.status;
}

qw_status qw_save_units(qw_inbox *inbox, qw_units units, void *out, qw_error *err) {
    return request_copy(inbox, (copy){.units = units, .out = out, .err = err});
}

qw_status qw_load_units(qw_inbox *inbox, qw_units units, const void *bytes, qw_error *err) {
    return request_copy(inbox, (copy){.units = units, .bytes = bytes, .err = err});
}

/* --- Workers --- */

struct qw_workers {
    qw_inbox *inbox;
    QW_ARRAY(pthread_t) threads;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    task_list waiting, ended;
    bool stopping;
};

static void *work(void *argument) {
    qw_workers *w = argument;
    pthread_mutex_lock(&w->lock);
    while (!w->stopping) {
        qw_task *task = pop(&w->waiting);
        if (!task) {
            pthread_cond_wait(&w->changed, &w->lock);
            continue;
        }
        pthread_mutex_unlock(&w->lock);
        task->run(task);
        pthread_mutex_lock(&w->lock);
        push(&w->ended, task);
        qw_inbox_wake(w->inbox);
    }
    pthread_mutex_unlock(&w->lock);
    return NULL;
}

qw_status qw_workers_start(size_t threads, qw_inbox *inbox, qw_workers **out, qw_error *err) {
    qw_workers *w = qw_alloc(1, sizeof *w);
    w->inbox = inbox;
    pthread_mutex_init(&w->lock, NULL);
    pthread_cond_init(&w->changed, NULL);
    *out = NULL;
    while (w->threads.count < threads) {
        pthread_t thread;
        int failure = pthread_create(&thread, NULL, work, w);
        if (failure) {
            qw_workers_stop(w);
            return QW_FAIL(err, QW_NO_MEMORY, "cannot start a thread: %s", strerror(failure));
        }
        QW_PUSH(&w->threads, thread);
    }
    *out = w;
    return QW_OK;
}

void qw_workers_stop(qw_workers *w) {
    if (!w) return;
    pthread_mutex_lock(&w->lock);
    w->stopping = true;
    pthread_cond_broadcast(&w->changed);
    pthread_mutex_unlock(&w->lock);
    for (size_t i = 0; i < w->threads.count; i++) pthread_join(w->threads.items[i], NULL);
    free(w->threads.items);
    pthread_cond_destroy(&w->changed);
    pthread_mutex_destroy(&w->lock);
    free(w);
}

void qw_workers_give(qw_workers *w, qw_task *task) {
    pthread_mutex_lock(&w->lock);
    push(&w->waiting, task);
    pthread_cond_signal(&w->changed);
    pthread_mutex_unlock(&w->lock);
}

qw_task *qw_workers_take(qw_workers *w) {
    pthread_mutex_lock(&w->lock);
    qw_task *task = pop(&w->ended);
    pthread_mutex_unlock(&w->lock);
    return task;
}
