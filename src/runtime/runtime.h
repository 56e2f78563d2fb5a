/* runtime.h: a loaded model with its store, engine and chat: everything that the routes serve from.
 * Once it is open, any thread may read its fields, except `setup`. */
#pragma once
#include "chat/chat.h"
#include "chat/sampling.h"
#include "runtime/engine_setup.h"

typedef struct {
    const qw_runtime_config *config;
    const char *model_name; /* As answers give it. */
    const char *backend_name;
    uint64_t loaded_at; /* Seconds since 1970. */
    const qw_tokenizer *tokenizer;
    const qw_template *template;
    qw_store *store; /* NULL with --disable-prefix-cache. */
    qw_engine *engine;
    qw_chat *chat;

    qw_model_files files;
    qw_noise noise;
    qw_sampling_defaults sampling;
    qw_engine_setup setup;
} qw_runtime;

/* `model` is as qw_model_files_open takes it. Borrows `model` and `config`. The runtime must not be
 * moved, and must be closed even after a failure. */
QW_MUST_USE qw_status qw_runtime_open(qw_runtime *runtime, const char *model,
                                      const qw_runtime_config *config, qw_observer observer,
                                      qw_progress progress, qw_error *err);

/* The settings for a request that gives none. They depend on whether the reply to `conversation`
 * starts by thinking. `conversation` is NULL for a raw completion. */
qw_sampling qw_runtime_sampling(const qw_runtime *runtime, const qw_conversation *conversation);

/* Ends every request and saves the conversations that are in memory. */
void qw_runtime_stop(qw_runtime *runtime);
void qw_runtime_close(qw_runtime *runtime); /* Accepts a zeroed one. */
