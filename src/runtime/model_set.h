/* model_set.h: the models that one server offers, over one store. Once it is open, any thread may
 * read its fields and make any call but close.
 *
 * Every runtime in it can be used at any time. Its tokenizer, template, chat and engine stay in
 * memory, and a request that is submitted to its engine waits there until its weights are too. */
#pragma once
#include "runtime/runtime.h"

enum { QW_MAX_MODELS = QW_MAX_NAMESPACES };

typedef struct {
    const qw_runtime_config *config;
    qw_runtime items[QW_MAX_MODELS]; /* In the order in which they were named. */
    size_t count;
    qw_store *store;           /* For what covers all models; NULL with --disable-prefix-cache. */
    bool swaps[QW_MAX_MODELS]; /* It takes turns in memory with another. */

    /* Private. */
    qw_swap_group *groups[2]; /* In the host's memory, and in a GPU's own. */
    struct qw_unknown_names *unknown_names;
} qw_model_set;

/* Each name is as qw_model_files_open takes it; with none, the default model is served. Borrows the
 * names' text and `config`. The set must not be moved, and must be closed even after a failure. */
QW_MUST_USE qw_status qw_model_set_open(qw_model_set *set, const qw_names *names,
                                        const qw_runtime_config *config, qw_observer observer,
                                        qw_progress progress, qw_error *err);

/* The model that `name` stands for, or NULL. See qw_find_model_name. */
const qw_runtime *qw_model_set_find(const qw_model_set *set, qw_str name);

/* The same, or else the first model. A name that is not served is logged once. */
const qw_runtime *qw_model_set_choose(const qw_model_set *set, qw_str name);

/* Returns whether any model had a request with this id. */
bool qw_model_set_cancel(const qw_model_set *set, const char *id);

/* Empties the store, and drops what every model holds in memory even if that fails. */
QW_MUST_USE qw_status qw_model_set_clear(const qw_model_set *set, qw_error *err);

/* Ends every request and saves the conversations that are in memory. */
void qw_model_set_stop(qw_model_set *set);
void qw_model_set_close(qw_model_set *set); /* Accepts a zeroed one. */
