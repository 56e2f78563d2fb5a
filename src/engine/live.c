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
    live->has_state = false;
}

void qw_live_reset(qw_live *live) {
    qw_live_cut(live, 0);
    live->backend->ops->reset_state(live->backend);
    live->has_state = true;
    live->continued = false;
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
    return note_feeding(live, tokens, count, b->ops->forward(b, tokens, count, want, logits, err));
}

qw_status qw_live_step(qw_live *live, qw_token token, qw_shortlist *out, qw_error *err) {
    return note_feeding(live, &token, 1, live->backend->ops->step(live->backend, token, out, err));
}

void qw_live_export_state(const qw_live *live, void *state) {
    qw_backend *backend = live->backend;
    size_t layer_bytes = qw_shape_layer_state_bytes(backend->shape);
    for (size_t i = 0; i < qw_shape_delta_layers(backend->shape); i++)
        backend->ops->export_state(backend, i, (char *)state + i * layer_bytes);
}

void qw_live_take_undo(qw_live *live) {
    qw_error ignored; /* Without the memory there is no undo, which only costs time. */
    size_t bytes = qw_shape_state_bytes(live->backend->shape);
    if (!live->store || live->undo_tokens == qw_live_length(live)) return;
    if (!live->undo_state.data && qw_pages_alloc(bytes, &live->undo_state, &ignored) != QW_OK)
        return;
    qw_live_export_state(live, live->undo_state.data);
    live->undo_tokens = qw_live_length(live);
}

void qw_live_undo(qw_live *live) {
    qw_backend *backend = live->backend;
    size_t layer_bytes = qw_shape_layer_state_bytes(backend->shape);
    qw_live_cut(live, live->undo_tokens);
    for (size_t i = 0; i < qw_shape_delta_layers(backend->shape); i++)
        backend->ops->import_state(backend, i, (char *)live->undo_state.data + i * layer_bytes);
    live->has_state = true;
}

void qw_live_pin(qw_live *live) {
    if (!live->store) return;
    size_t others = live->wanted.count;
    if (live->path.count > 0) QW_PUSH(&live->wanted, live->path.items[live->path.count - 1].id);
    qw_store_pin(live->store, live->wanted.items, live->wanted.count);
    live->wanted.count = others;
}
