#include "engine/live.h"

#include <stdlib.h>

void qw_live_free(qw_live *live) {
    qw_key_free(&live->key);
    qw_pages_free(&live->undo_state);
    free(live->path.items);
    free(live->wanted.items);
}

void qw_live_cut(qw_live *live, size_t length) {
    live->backend->ops->cut(live->backend, length);
    qw_key_truncate(&live->key, length);
    while (qw_path_end(&live->path) > length) live->path.count--;
    if (live->undo_tokens > length) live->undo_tokens = 0;
    live->lossy_tokens = qw_min(live->lossy_tokens, length);
    live->first_mtp_row = qw_min(qw_max(live->first_mtp_row, 1), length + 1);
    live->has_state = false;
}

void qw_live_reset(qw_live *live) {
    qw_live_cut(live, 0);
    live->backend->ops->reset_state(live->backend);
    live->has_state = true;
    live->continued = false;
}

/* Of the sequence followed by `more`; SIZE_MAX while its system turn is open. */
static size_t opening_of(const qw_live *live, const qw_token *more, size_t count) {
    enum { SINK_TOKENS = 4 }; /* Models park attention on the first tokens, whatever those are. */
    const qw_window_rule *rule = &live->window;
    size_t length = qw_live_length(live);
    for (size_t i = 0; i < length + count; i++) {
        qw_token token = i < length ? live->key.tokens.items[i] : more[i - length];
        if (i < rule->system_start.count && token != rule->system_start.items[i])
            return SINK_TOKENS;
        if (token == rule->turn_end) return i + 1;
    }
    return SIZE_MAX;
}

static void place_window(const qw_live *live, const qw_token *more, size_t count) {
    if (live->window.recent == 0) return;
    live->backend->ops->set_window(live->backend,
                                   (qw_window){opening_of(live, more, count), live->window.recent});
}

static qw_status note_feeding(qw_live *live, const qw_token *tokens, size_t count, qw_status st) {
    if (st == QW_OK)
        qw_key_append(&live->key, tokens, count);
    else
        qw_live_reset(live);
    return st;
}

qw_status qw_live_feed(qw_live *live, const qw_token *tokens, size_t count, qw_logits want,
                       float *logits, qw_error *err) {
    qw_backend *b = live->backend;
    place_window(live, tokens, count);
    return note_feeding(live, tokens, count, b->ops->forward(b, tokens, count, want, logits, err));
}

qw_status qw_live_step(qw_live *live, qw_token token, qw_topk *out, qw_error *err) {
    place_window(live, &token, 1);
    return note_feeding(live, &token, 1, live->backend->ops->step(live->backend, token, out, err));
}

qw_status qw_live_verify(qw_live *live, const qw_token *tokens, size_t count, float *logits,
                         qw_error *err) {
    place_window(live, tokens, count);
    return note_feeding(live, tokens, 0,
                        live->backend->ops->verify(live->backend, tokens, count, logits, err));
}

qw_status qw_live_commit(qw_live *live, const qw_token *tokens, size_t count, qw_error *err) {
    return note_feeding(live, tokens, count, live->backend->ops->commit(live->backend, count, err));
}

qw_status qw_live_guess(qw_live *live, qw_token token, size_t count, qw_token *out, qw_error *err) {
    size_t length = qw_live_length(live);
    size_t first =
        qw_max(live->first_mtp_row, qw_window_start((qw_window){0, live->window.recent}, length));
    qw_backend *b = live->backend;
    return note_feeding(live, out, 0,
                        b->mtp->guess(b, token, qw_min(first, length), count, out, NULL, err));
}

static char *undo_layer(const qw_live *live, size_t layer) {
    return (char *)live->undo_state.data + layer * qw_shape_layer_state_bytes(live->backend->shape);
}

float *qw_live_undo_output(const qw_live *live) {
    return (float *)undo_layer(live, qw_shape_delta_layers(live->backend->shape));
}

void qw_live_take_undo(qw_live *live) {
    qw_backend *backend = live->backend;
    qw_error ignored; /* Without the memory there is no undo, which only costs time. */
    size_t bytes = qw_shape_state_bytes(backend->shape) + backend->shape->hidden * sizeof(float);
    if (!live->store || live->undo_tokens == qw_live_length(live)) return;
    if (!live->undo_state.data && qw_pages_alloc(bytes, &live->undo_state, &ignored) != QW_OK)
        return;
    for (size_t i = 0; i < qw_shape_delta_layers(backend->shape); i++)
        backend->ops->export_state(backend, i, undo_layer(live, i));
    if (backend->mtp) backend->mtp->export_output(backend, qw_live_undo_output(live));
    live->undo_tokens = qw_live_length(live);
}

void qw_live_undo(qw_live *live) {
    qw_backend *backend = live->backend;
    qw_live_cut(live, live->undo_tokens);
    for (size_t i = 0; i < qw_shape_delta_layers(backend->shape); i++)
        backend->ops->import_state(backend, i, undo_layer(live, i));
    if (backend->mtp) backend->mtp->import_output(backend, qw_live_undo_output(live));
    live->has_state = true;
}

void qw_live_pin(qw_live *live) {
    if (!live->store) return;
    size_t others = live->wanted.count;
    if (live->path.count > 0) QW_PUSH(&live->wanted, live->path.items[live->path.count - 1].id);
    qw_store_pin(live->store, live->wanted.items, live->wanted.count);
    live->wanted.count = others;
}
