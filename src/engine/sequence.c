#include "engine/sequence.h"

#include <stdlib.h>

qw_status qw_sequence_open(qw_sequence *s, qw_device *device, const qw_engine_config *config,
                           bool transient, qw_error *err) {
    *s = (qw_sequence){.device = device, .transient = transient, .quality = {.draft_start = 1}};
    QW_TRY(qw_device_take(device, false, &s->handle, err));
    s->key = qw_key_make(config->spelling, config->key_seed);
    return QW_OK;
}

void qw_sequence_close(qw_sequence *s) {
    assert(!s->has_save_task);
    for (size_t i = 0; i < s->snapshots.count; i++)
        qw_device_give_back(s->device, s->snapshots.items[i].handle);
    qw_device_give_back(s->device, s->handle);
    free(s->snapshots.items);
    free(s->path.items);
    qw_key_free(&s->key);
}

size_t qw_sequence_bytes(const qw_sequence *s) {
    return qw_device_bytes(s->device, s->handle->capacity) +
           s->snapshots.count * qw_device_bytes(s->device, 0);
}

size_t qw_sequence_shared_rows(const qw_sequence *s) {
    return qw_device_shared_rows(s->device, s->handle, NULL);
}

/* --- Running --- */

void qw_sequence_begin_request(qw_sequence *s, bool continued) {
    s->continued = continued;
    s->tip_may_match = true;
    s->failed_save = 0;
}

void qw_sequence_set_tip_may_match(qw_sequence *s, bool may_match) {
    s->tip_may_match = may_match;
}

void qw_sequence_append(qw_sequence *s, const qw_token *tokens, size_t count, qw_phase phase) {
    qw_key_append(&s->key, tokens, count);
    assert(s->handle->length == qw_sequence_length(s));
    if (phase == QW_DECODE) s->generated_end = qw_sequence_length(s);
}

qw_window qw_sequence_window(qw_sequence *s, const qw_window_rule *rule, const qw_token *more,
                             size_t count) {
    /* Kept when there is no system turn: models rely on attending to the first few tokens. */
    enum { SINK_TOKENS = 4 };
    if (rule->recent == 0) return (qw_window){0};
    size_t length = qw_sequence_length(s);
    for (size_t i = 0; !s->opening && i < length + count; i++) {
        qw_token token = i < length ? s->key.tokens.items[i] : more[i - length];
        bool no_system = i < rule->system_start.count && token != rule->system_start.items[i];
        if (!no_system && token != rule->turn_end) continue;
        size_t opening = no_system ? SINK_TOKENS : i + 1;
        if (i >= length) return (qw_window){opening, rule->recent}; /* A draft may be rejected. */
        s->opening = opening;
    }
    return (qw_window){s->opening ? s->opening : SIZE_MAX, rule->recent};
}

/* --- Snapshots --- */

static void drop_unused_snapshots(qw_sequence *s) {
    size_t kept = 0;
    for (size_t i = 0; i < s->snapshots.count; i++) {
        qw_snapshot snapshot = s->snapshots.items[i];
        if (snapshot.roles || snapshot.planned || snapshot.saving)
            s->snapshots.items[kept++] = snapshot;
        else
            qw_device_give_back(s->device, snapshot.handle);
    }
    s->snapshots.count = kept;
}

qw_snapshot *qw_sequence_find_snapshot(const qw_sequence *s, size_t tokens) {
    for (size_t i = 0; i < s->snapshots.count; i++)
        if (s->snapshots.items[i].tokens == tokens) return &s->snapshots.items[i];
    return NULL;
}

static qw_status copy_state(qw_device *device, qw_seq *to, qw_seq *from, qw_error *err) {
    qw_backend *b = device->backend;
    return qw_device_check(device, b->ops->copy_state(b, to, from, err), err);
}

qw_status qw_sequence_add_snapshot(qw_sequence *s, size_t tokens, bool only_to_save,
                                   qw_error *err) {
    assert(s->has_state && tokens >= qw_sequence_length(s));
    qw_seq *handle = NULL;
    QW_TRY(qw_device_take(s->device, only_to_save, &handle, err));
    qw_status st =
        tokens == qw_sequence_length(s) ? copy_state(s->device, handle, s->handle, err) : QW_OK;
    if (st == QW_OK)
        QW_PUSH(&s->snapshots, (qw_snapshot){handle, tokens});
    else
        qw_device_give_back(s->device, handle);
    return st;
}

void qw_sequence_move_roles(qw_sequence *s, unsigned roles, size_t tokens) {
    for (size_t i = 0; i < s->snapshots.count; i++) {
        qw_snapshot *snapshot = &s->snapshots.items[i];
        snapshot->roles = (snapshot->roles & ~roles) | (snapshot->tokens == tokens ? roles : 0);
    }
    drop_unused_snapshots(s);
}

qw_status qw_sequence_keep_mark(qw_sequence *s, size_t tokens, qw_error *err) {
    enum { MAX_KEPT_MARKS = 4 };
    if (qw_sequence_find_snapshot(s, tokens)) return QW_OK;
    if (s->snapshots.count == MAX_KEPT_MARKS) {
        s->snapshots.items[1].roles = 0;
        drop_unused_snapshots(s);
    }
    QW_TRY(qw_sequence_add_snapshot(s, tokens, false, err));
    s->snapshots.items[s->snapshots.count - 1].roles = QW_ROLE_MARK;
    return QW_OK;
}

/* --- Saving --- */

void qw_sequence_plan_save(qw_snapshot *snapshot, qw_save_kind kind, bool rows_only) {
    snapshot->planned = true;
    snapshot->kind = kind;
    snapshot->rows_only = rows_only;
}

void qw_sequence_cancel_planned_saves(qw_sequence *s) {
    for (size_t i = 0; i < s->snapshots.count; i++) s->snapshots.items[i].planned = false;
    drop_unused_snapshots(s);
}

bool qw_sequence_is_saving(const qw_sequence *s, size_t length) {
    for (size_t i = 0; i < s->snapshots.count && s->snapshots.items[i].tokens <= length; i++)
        if (s->snapshots.items[i].planned || s->snapshots.items[i].saving) return true;
    return false;
}

void qw_sequence_begin_saves(qw_sequence *s) {
    for (size_t i = 0; i < s->snapshots.count; i++) {
        s->snapshots.items[i].saving = s->snapshots.items[i].planned;
        s->snapshots.items[i].planned = false;
    }
    s->has_save_task = true;
}

void qw_sequence_end_saves(qw_sequence *s, qw_path *path, bool failed) {
    for (size_t i = 0; i < s->snapshots.count; i++) {
        qw_snapshot *snapshot = &s->snapshots.items[i];
        if (snapshot->saving) s->failed_save = failed ? snapshot->tokens : 0;
        snapshot->saving = false;
    }
    drop_unused_snapshots(s);
    free(s->path.items);
    s->path = *path;
    *path = (qw_path){0};
    s->has_save_task = false;
}

/* Replaces the path by the part of `from`'s that lies within `length` rows. */
static void take_path(qw_sequence *s, const qw_sequence *from, size_t length) {
    if (from != s) {
        s->path.count = 0;
        QW_APPEND(&s->path, from->path.items, from->path.count);
    }
    while (qw_path_end(&s->path) > length) s->path.count--;
}

void qw_sequence_follow_source(qw_sequence *s, const qw_sequence *source, bool gave_up) {
    if (s->awaited.source != source) return;
    take_path(s, source, s->awaited.rows);
    if (gave_up || qw_path_end(&source->path) >= s->awaited.rows ||
        !qw_sequence_is_saving(source, s->awaited.rows))
        s->awaited = (qw_awaited_path){0};
}

void qw_sequence_update_path(qw_sequence *s, qw_store *store, bool check_files) {
    (check_files ? qw_store_check_path : qw_store_update_path)(store, &s->path);
}

/* --- Resuming --- */

bool qw_sequence_can_cut(const qw_sequence *s, size_t length) {
    for (size_t i = 0; i < s->snapshots.count; i++) {
        const qw_snapshot *snapshot = &s->snapshots.items[i];
        if (snapshot->tokens > length && (snapshot->planned || snapshot->saving)) return false;
    }
    return !s->has_save_task || qw_path_end(&s->path) <= length;
}

static void set_length(qw_sequence *s, size_t length) {
    assert(length >= qw_sequence_shared_rows(s));
    s->device->backend->ops->set_length(s->device->backend, s->handle, length);
    s->has_state = length == 0;
}

/* The checkpoints that are still to come for the first `length` rows of `from`. */
static qw_awaited_path awaited_within(const qw_sequence *from, size_t length, bool is_copy) {
    qw_awaited_path awaited = from->awaited;
    awaited.rows = qw_min(awaited.rows, length);
    if (awaited.saved_tokens > length) awaited.saved_tokens = 0;
    for (size_t i = 0; is_copy && i < from->snapshots.count; i++) {
        const qw_snapshot *snapshot = &from->snapshots.items[i];
        if (snapshot->tokens > length || !(snapshot->planned || snapshot->saving)) continue;
        awaited = (qw_awaited_path){from, snapshot->tokens,
                                    snapshot->rows_only ? awaited.saved_tokens : snapshot->tokens};
    }
    return awaited.rows > qw_path_end(&from->path) ? awaited : (qw_awaited_path){0};
}

qw_status qw_sequence_take_rows(qw_sequence *s, const qw_sequence *from, size_t length,
                                qw_error *err) {
    qw_backend *b = s->device->backend;
    if (from != s && length > 0) {
        QW_TRY(qw_device_check(s->device,
                               b->ops->copy_rows(b, s->handle, from->handle, length, err), err));
        qw_key_append(&s->key, from->key.tokens.items, length);
    }
    set_length(s, length);
    qw_key_truncate(&s->key, length);
    s->awaited = awaited_within(from, length, from != s);
    take_path(s, from, length);
    s->quality = (qw_row_quality){qw_min(from->quality.lossy_end, length),
                                  qw_min(from->quality.draft_start, length + 1)};
    s->generated_end = qw_min(from->generated_end, length);
    s->opening = 0;
    for (size_t i = 0; i < s->snapshots.count; i++)
        if (s->snapshots.items[i].tokens > length) s->snapshots.items[i].roles = 0;
    drop_unused_snapshots(s);
    return QW_OK;
}

qw_status qw_sequence_resume(qw_sequence *s, const qw_sequence *from, size_t length,
                             qw_error *err) {
    bool at_tip = from->has_state && length == qw_sequence_length(from);
    if (at_tip && from == s) return QW_OK;
    qw_seq *state = at_tip ? from->handle : qw_sequence_find_snapshot(from, length)->handle;
    QW_TRY(qw_sequence_take_rows(s, from, length, err));
    QW_TRY(copy_state(s->device, s->handle, state, err));
    s->has_state = true;
    return QW_OK;
}

void qw_sequence_begin_restore(qw_sequence *s, size_t length) {
    set_length(s, length);
}

void qw_sequence_end_restore(qw_sequence *s, qw_restored *restored) {
    qw_key_free(&s->key);
    free(s->path.items);
    s->key = restored->key;
    s->path = restored->path;
    s->quality = restored->quality;
    if (!restored->has_state) set_length(s, qw_sequence_length(s));
    s->has_state = restored->has_state;
    *restored = (qw_restored){0};
}
