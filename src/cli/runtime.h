/* runtime.h: a loaded model with its back end, store, engine and chat: everything behind the
 * routes. */
#pragma once
#include "cli/model_files.h"
#include "cli/options.h"

typedef struct {
    qw_model_files files;
    qw_noise noise;
    qw_pool *pool;
    qw_weights *weights;
    qw_backend *backend;
    qw_store *store;
    qw_engine *engine;
    qw_chat *chat;
} qw_runtime;

/* Close `runtime` even after a failure. */
QW_MUST_USE qw_status qw_runtime_open(qw_runtime *runtime, const char *model,
                                      const qw_options *options, qw_observer observer,
                                      qw_progress progress, qw_error *err);

/* Makes the service ready. */
void qw_runtime_serve(const qw_runtime *runtime, const qw_options *options, qw_service *service);

/* Ends every request and saves the live conversation. */
void qw_runtime_stop(qw_runtime *runtime);
void qw_runtime_close(qw_runtime *runtime);

qw_spelling qw_runtime_spelling(const qw_runtime *runtime);
size_t qw_memory_limit(const qw_options *options);
