/* runtime.h: one model with its engine and chat: everything that the routes serve from.
 * Once it is open, any thread may read its fields, except `setup`. */
#pragma once
#include "chat/chat.h"
#include "chat/sampling.h"
#include "runtime/engine_setup.h"
#include "runtime/tower_setup.h"

typedef struct {
    const qw_runtime_config *config;
    const char *model_name; /* As answers give it. */
    const char *backend_name, *quantize_name;
    qw_footprint memory;
    qw_digest namespace_id;
    uint64_t loaded_at; /* Seconds since 1970. */
    const qw_tokenizer *tokenizer;
    const qw_template *template;
    qw_store *store; /* NULL with --disable-prefix-cache. */
    qw_engine *engine;
    qw_chat *chat;
    qw_vision *vision;

    qw_model_files files;
    qw_noise noise;
    qw_sampling_defaults sampling;
    qw_tower_setup tower;
    qw_engine_setup setup;
    bool owns_store;
} qw_runtime;

/* Opens a model that has the machine and a store to itself.
 * `model` is as qw_model_files_open takes it. Borrows `model` and `config`. The runtime must not be
 * moved, and must be closed even after a failure. */
QW_MUST_USE qw_status qw_runtime_open(qw_runtime *runtime, const char *model,
                                      const qw_runtime_config *config, qw_observer observer,
                                      qw_progress progress, qw_error *err);

/* --- The steps of qw_runtime_open, in order, for models that share a machine and a store --- */

/* `draft_model` is the config's, or NULL for a model after the first. */
QW_MUST_USE qw_status qw_runtime_open_files(qw_runtime *runtime, const char *model,
                                            const char *draft_model,
                                            const qw_runtime_config *config, qw_progress progress,
                                            qw_error *err);

/* Chooses the back end and the precision, as if the model were alone. */
QW_MUST_USE qw_status qw_runtime_plan(qw_runtime *runtime, qw_machine_memory host,
                                      qw_memory_demand *demand, qw_error *err);
QW_MUST_USE qw_status qw_runtime_load(qw_runtime *runtime, qw_progress progress, qw_error *err);

/* One store for all of these runtimes, to be closed after their engines. NULL without a cache. */
qw_store *qw_runtime_open_store(const qw_runtime *runtimes, size_t count);

typedef struct {
    qw_store *store;      /* Or NULL. */
    qw_swap_group *group; /* Or NULL. */
    qw_observer observer;
    bool names_model; /* In the log line of each request. */
} qw_runtime_links;

QW_MUST_USE qw_status qw_runtime_start(qw_runtime *runtime, qw_runtime_links links, qw_error *err);

/* --- Once it is open --- */

/* The settings for a request that gives none. They depend on whether the reply to `conversation`
 * starts by thinking. `conversation` is NULL for a raw completion. */
qw_sampling qw_runtime_sampling(const qw_runtime *runtime, const qw_conversation *conversation);

/* Ends every request and saves the conversations that are in memory. */
void qw_runtime_stop(qw_runtime *runtime);
void qw_runtime_close(qw_runtime *runtime); /* Accepts a zeroed one. */
