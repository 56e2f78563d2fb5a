#include "runtime/model_set.h"

#include <math.h>
#include <stdlib.h>

#include "base/log.h"
#include "runtime/model_name.h"

enum { MAX_UNKNOWN_NAMES = 64, LOGGED_NAME_BYTES = 100 };

/* The names that have been logged. Once it is full, no more are. */
struct qw_unknown_names {
    pthread_mutex_t lock;
    qw_strings names;
};

static qw_status open_files(qw_model_set *set, const qw_names *names, qw_progress progress,
                            qw_error *err) {
    if (names->count > QW_MAX_MODELS)
        return QW_FAIL(err, QW_INVALID, "one server takes at most %d models", QW_MAX_MODELS);
    for (size_t i = 0; i < qw_max(names->count, 1); i++) {
        qw_runtime *model = &set->items[set->count++];
        QW_TRY(qw_runtime_open_files(model, names->count ? names->items[i] : NULL,
                                     i == 0 ? set->config->draft_model : NULL, set->config,
                                     progress, err));
        if (i == 0 && set->config->served_name) model->model_name = set->config->served_name;
        for (const qw_runtime *other = set->items; other < model; other++)
            if (qw_match_model_name(other->model_name, qw_str_of(model->model_name)) ==
                QW_FULL_NAME)
                return QW_FAIL(err, QW_INVALID, "two models are named %s", model->model_name);
    }
    return QW_OK;
}

static void log_swapping(const qw_model_set *set) {
    qw_buf names = {0};
    for (size_t i = 0; i < set->count; i++)
        if (set->swaps[i])
            qw_buf_printf(&names, "%s%s", names.size ? ", " : "", set->items[i].model_name);
    if (names.size > 0)
        qw_log("these models take turns in memory%s: %s",
               set->config->always_swap ? "" : ", because they do not fit together", names.data);
    qw_buf_free(&names);
}

/* The last is loaded first, so that of those that swap the first one stays. Each is loaded once in
 * any case, as its namespace depends on its weights. */
static qw_status load_shared(qw_model_set *set, const qw_memory_demand *demands,
                             qw_progress progress, qw_error *err) {
    qw_memory_share shares[QW_MAX_MODELS];
    qw_share_memory(demands, set->count, set->config->always_swap, shares);
    for (size_t i = 0; i < set->count; i++) set->swaps[i] = shares[i].swaps;
    log_swapping(set);
    qw_engine_setup *holders[2] = {0};
    double slowest[2] = {0};
    for (size_t i = set->count; i-- > 0;) {
        qw_engine_setup *setup = &set->items[i].setup;
        size_t room = demands[i].dedicated;
        if (set->swaps[i] && holders[room]) qw_engine_setup_unload(holders[room]);
        QW_TRY(qw_engine_setup_plan_share(setup, demands[i], shares[i], err));
        QW_TRY(qw_runtime_load(&set->items[i], progress, err));
        if (!set->swaps[i]) continue;
        holders[room] = setup;
        slowest[room] = fmax(slowest[room], setup->load_seconds);
    }
    for (size_t room = 0; room < QW_COUNT(holders); room++)
        if (holders[room]) set->groups[room] = qw_swap_group_create(slowest[room]);
    return QW_OK;
}

static qw_status load(qw_model_set *set, qw_memory_demand *demands, qw_progress progress,
                      qw_error *err) {
    qw_machine_memory host = qw_host_memory(set->config);
    for (size_t i = 0; i < set->count; i++) {
        qw_runtime *model = &set->items[i];
        qw_status st = qw_runtime_plan(model, host, &demands[i], err);
        if (set->count == 1) return st == QW_OK ? qw_runtime_load(model, progress, err) : st;
        if (st != QW_OK) qw_error_prefix(err, "%s", model->files.name);
        QW_TRY(st);
        qw_engine_setup_unload(&model->setup); /* A GPU's memory is taken by the plan already. */
    }
    return load_shared(set, demands, progress, err);
}

qw_status qw_model_set_open(qw_model_set *set, const qw_names *names,
                            const qw_runtime_config *config, qw_observer observer,
                            qw_progress progress, qw_error *err) {
    *set = (qw_model_set){config, .unknown_names = qw_alloc(1, sizeof *set->unknown_names)};
    pthread_mutex_init(&set->unknown_names->lock, NULL);
    qw_memory_demand demands[QW_MAX_MODELS] = {0};
    QW_TRY(open_files(set, names, progress, err));
    QW_TRY(load(set, demands, progress, err));
    set->store = qw_runtime_open_store(set->items, set->count);
    for (size_t i = 0; i < set->count; i++) {
        qw_swap_group *group = set->swaps[i] ? set->groups[demands[i].dedicated] : NULL;
        qw_runtime_links links = {set->store, group, observer, set->count > 1};
        QW_TRY(qw_runtime_start(&set->items[i], links, err));
    }
    return QW_OK;
}

const qw_runtime *qw_model_set_find(const qw_model_set *set, qw_str name) {
    const char *names[QW_MAX_MODELS];
    for (size_t i = 0; i < set->count; i++) names[i] = set->items[i].model_name;
    size_t at = qw_find_model_name(&(qw_names){.items = names, .count = set->count}, name);
    if (at != QW_NOWHERE) return &set->items[at];
    /* --served-model-name may have replaced it. */
    return qw_match_model_name(set->items[0].files.name, name) != QW_OTHER_NAME ? set->items : NULL;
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

/* No model may start to load while the others are being stopped. */
void qw_model_set_stop(qw_model_set *set) {
    for (size_t i = 0; i < set->count; i++) qw_engine_setup_cancel(&set->items[i].setup);
    for (size_t i = 0; i < set->count; i++) qw_runtime_stop(&set->items[i]);
}

void qw_model_set_close(qw_model_set *set) {
    for (size_t i = 0; i < set->count; i++) qw_runtime_close(&set->items[i]);
    qw_store_close(set->store);
    for (size_t i = 0; i < QW_COUNT(set->groups); i++) qw_swap_group_free(set->groups[i]);
    if (!set->unknown_names) return;
    pthread_mutex_destroy(&set->unknown_names->lock);
    qw_strings_free(&set->unknown_names->names);
    free(set->unknown_names);
}
