/* runtime.h: a loaded model with its back end, store, engine and chat: everything behind the
 * routes. */
#pragma once
#include "cli/known_models.h"
#include "cli/model_files.h"
#include "cli/options.h"

typedef struct {
    const qw_options *options;
    qw_model_files files;
    qw_noise noise;
    qw_pool *pool;
    /* Once the engine runs, these two are its thread's, which may free them. */
    qw_weights *weights;
    qw_backend *backend;
    size_t backend_choice; /* Never QW_BACKEND_AUTO. */
    const char *backend_name;
    qw_room room;
    qw_window_rule window;
    qw_digest namespace_id;
    atomic_bool stopping;
    qw_store *store;
    qw_engine *engine;
    qw_chat *chat;
} qw_runtime;

/* Borrows `options`. Close `runtime` even after a failure. */
QW_MUST_USE qw_status qw_runtime_open(qw_runtime *runtime, const char *model,
                                      const qw_options *options, qw_observer observer,
                                      qw_progress progress, qw_error *err);

/* Makes the service ready. */
void qw_runtime_serve(const qw_runtime *runtime, qw_service *service);

/* Ends every request and saves the live conversation. */
void qw_runtime_stop(qw_runtime *runtime);
void qw_runtime_close(qw_runtime *runtime);

qw_spelling qw_runtime_spelling(const qw_runtime *runtime);

/* The memory that the back end for these options would give a model. Without a GPU, a
 * --memory-limit is taken at its word. */
QW_MUST_USE qw_status qw_find_room(const qw_options *options, qw_room *out, qw_error *err);
