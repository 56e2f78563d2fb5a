/* workers.h: threads that wait for the disk in place of the engine's, and the inbox through which
 * they and the callers of engine.h wake that thread. */
#pragma once
#include <pthread.h>

#include "backend/backend.h"

/* The first member of whatever a worker is to do. */
typedef struct qw_task {
    void (*run)(struct qw_task *task);
    struct qw_task *next;
} qw_task;

typedef struct qw_inbox qw_inbox;

qw_inbox *qw_inbox_create(void);
void qw_inbox_free(qw_inbox *inbox);
void qw_inbox_wake(qw_inbox *inbox);

/* These two are for the engine's thread. The first returns at `until`, or sooner if the inbox was
 * woken since the last wait. The second makes the copies that workers are waiting for, and keeps
 * making them for up to `seconds` while more follow. */
void qw_inbox_wait(qw_inbox *inbox, double until);
void qw_inbox_serve(qw_inbox *inbox, double seconds);

/* Units of a plane, as in the back end's `save` and `load`. */
typedef struct {
    qw_backend *backend;
    qw_seq *seq;
    size_t plane, first, count;
} qw_units;

/* For workers. A back end without `concurrent_copies` is called on the engine's thread. */
QW_MUST_USE qw_status qw_save_units(qw_inbox *inbox, qw_units units, void *out, qw_error *err);
QW_MUST_USE qw_status qw_load_units(qw_inbox *inbox, qw_units units, const void *bytes,
                                    qw_error *err);

typedef struct qw_workers qw_workers;

/* Tasks start in the order they are given. Each one that ends wakes the inbox. */
QW_MUST_USE qw_status qw_workers_start(size_t threads, qw_inbox *inbox, qw_workers **out,
                                       qw_error *err);
void qw_workers_stop(qw_workers *workers); /* No task may be left. Accepts NULL. */
void qw_workers_give(qw_workers *workers, qw_task *task);
/* A task that has ended, or NULL. */
qw_task *qw_workers_take(qw_workers *workers);
