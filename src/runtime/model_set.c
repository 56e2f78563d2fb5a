#include "runtime/model_set.h"

#include <stdlib.h>

#include "base/log.h"
#include "runtime/model_name.h"

enum { MAX_UNKNOWN_NAMES = 64, LOGGED_NAME_BYTES = 100 };

/* The names that have been logged. Once it is full, no more are. */
struct qw_unknown_names {
    pthread_mutex_t lock;
    qw_strings names;
};

qw_status qw_model_set_open(qw_model_set *set, const qw_names *names,
                            const qw_runtime_config *config, qw_observer observer,
                            qw_progress progress, qw_error *err) {
    *set = (qw_model_set){config, .count = 1};
    set->unknown_names = qw_alloc(1, sizeof *set->unknown_names);
    pthread_mutex_init(&set->unknown_names->lock, NULL);
    QW_TRY(qw_runtime_open(set->items, names->count ? names->items[0] : NULL, config, observer,
                           progress, err));
    set->store = set->items[0].store;
    return QW_OK;
}

const qw_runtime *qw_model_set_find(const qw_model_set *set, qw_str name) {
    const qw_runtime *found = NULL;
    qw_name_match best = QW_OTHER_NAME;
    for (const qw_runtime *model = set->items; model < set->items + set->count; model++) {
        const char *names[] = {model->model_name, model->files.name};
        for (size_t i = 0; i < QW_COUNT(names); i++) {
            qw_name_match match = qw_match_model_name(names[i], name);
            if (match <= best) continue;
            best = match;
            found = model;
        }
    }
    return found;
}

static void log_unknown_name(const qw_model_set *set, qw_str name) {
    qw_strings *logged = &set->unknown_names->names;
    char *text = qw_format("%.*s", (int)qw_min(name.size, LOGGED_NAME_BYTES), name.data);
    pthread_mutex_lock(&set->unknown_names->lock);
    bool is_new = logged->count < MAX_UNKNOWN_NAMES;
    for (size_t i = 0; i < logged->count; i++) is_new &= strcmp(logged->items[i], text) != 0;
    if (is_new) QW_PUSH(logged, qw_strdup(text));
    pthread_mutex_unlock(&set->unknown_names->lock);
    if (is_new) qw_log("'%s' is not served; %s answers for it", text, set->items[0].model_name);
    free(text);
}

const qw_runtime *qw_model_set_choose(const qw_model_set *set, qw_str name) {
    const qw_runtime *found = qw_model_set_find(set, name);
    if (!found && name.size > 0) log_unknown_name(set, name);
    return found ? found : set->items;
}

bool qw_model_set_cancel(const qw_model_set *set, const char *id) {
    bool found = false;
    for (size_t i = 0; i < set->count; i++) found |= qw_engine_cancel(set->items[i].engine, id);
    return found;
}

qw_status qw_model_set_clear(const qw_model_set *set, qw_error *err) {
    for (size_t i = 0; i < set->count; i++) qw_engine_forget(set->items[i].engine);
    qw_status st = qw_store_clear(set->store, err);
    for (size_t i = 0; i < set->count; i++) qw_chat_forget(set->items[i].chat);
    return st;
}

void qw_model_set_stop(qw_model_set *set) {
    for (size_t i = 0; i < set->count; i++) qw_runtime_stop(&set->items[i]);
}

void qw_model_set_close(qw_model_set *set) {
    for (size_t i = 0; i < set->count; i++) qw_runtime_close(&set->items[i]);
    if (!set->unknown_names) return;
    pthread_mutex_destroy(&set->unknown_names->lock);
    qw_strings_free(&set->unknown_names->names);
    free(set->unknown_names);
}
