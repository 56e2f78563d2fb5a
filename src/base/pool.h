/* pool.h: fork-join threads for kernels. One thread at a time may call qw_pool_run. */
#pragma once
#include "base/error.h"

typedef struct qw_pool qw_pool;

/* `thread` is below qw_pool_threads() and selects private scratch memory. */
typedef void qw_task_fn(void *context, size_t task, size_t thread);

/* The calling thread counts as one of `threads`. */
QW_MUST_USE qw_status qw_pool_create(size_t threads, qw_pool **out, qw_error *err);
void qw_pool_destroy(qw_pool *pool); /* Accepts NULL. */
size_t qw_pool_threads(const qw_pool *pool);

/* Iteration number `spin` of a spin wait. Returns true if it called sched_yield. */
bool qw_spin(size_t spin);

/* Runs tasks 0 to count - 1, started in that order, and returns when all have ended. */
void qw_pool_run(qw_pool *pool, size_t count, qw_task_fn *fn, void *context);
