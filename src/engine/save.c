/* Turning the live sequence into checkpoints. Only the rows beyond its path are ever written. */
#include <stdlib.h>

#include "base/log.h"
#include "engine/kv_codec.h"
#include "engine/live.h"

static size_t deepest_snapshot(const qw_path *path, bool with_progress) {
    for (size_t i = path->count; i-- > 0;)
        if (path->items[i].snapshot_bytes > 0 &&
            (with_progress || path->items[i].kind != QW_SAVE_PROGRESS))
            return path->items[i].end_token;
    return 0;
}

size_t qw_live_saved_tokens(const qw_live *live) {
    return deepest_snapshot(&live->path, true);
}

/* A checkpoint that an interruption forced at some arbitrary place does not stand in for a marked
 * one: every later turn would pay for the tokens between them. */
static bool gains_enough(const qw_live *live, size_t end, qw_save_kind kind, size_t min_gain) {
    bool marked = kind == QW_SAVE_TOOLS || kind == QW_SAVE_SYSTEM || kind == QW_SAVE_HUMAN;
    return end > qw_live_saved_tokens(live) &&
           end >= deepest_snapshot(&live->path, !marked) + min_gain;
}

/* Rows go out in pieces of about this size, and the checksum follows behind. */
#define PIECE_BYTES (16 * QW_MIB)

static void export_rows(const qw_live *live, qw_kv_codec codec, size_t first, size_t count,
                        qw_payload *payload) {
    qw_backend *backend = live->backend;
    uint8_t *out = payload->bytes.data;
    if (codec.bits == 16) {
        size_t row_bytes = qw_shape_kv_row_bytes(backend->shape);
        size_t piece = qw_div_up(PIECE_BYTES, qw_max(row_bytes, 1));
        for (size_t done = 0; done < count; done += piece) {
            size_t rows = qw_min(piece, count - done);
            backend->ops->export_kv(backend, first + done, rows, out + done * row_bytes);
            qw_payload_filled(payload, (done + rows) * row_bytes);
        }
        return;
    }
    qw_half *block = qw_alloc(QW_KV_BLOCK_ROWS * codec.channels, sizeof *block);
    for (size_t done = 0; done < count; done += QW_KV_BLOCK_ROWS) {
        size_t rows = qw_min(QW_KV_BLOCK_ROWS, count - done);
        backend->ops->export_kv(backend, first + done, rows, block);
        qw_kv_encode_block(codec, block, rows, out + qw_kv_encoded_bytes(codec, done));
    }
    free(block);
}

static void export_snapshot(const qw_live *live, size_t end, qw_payload *payload) {
    size_t layer_bytes = qw_shape_layer_state_bytes(live->backend->shape);
    for (size_t at = 0; at < payload->size; at += layer_bytes) {
        char *out = (char *)payload->bytes.data + at;
        if (end == live->undo_tokens)
            memcpy(out, (char *)live->undo_state.data + at, layer_bytes);
        else
            live->backend->ops->export_state(live->backend, at / layer_bytes, out);
        qw_payload_filled(payload, at + layer_bytes);
    }
}

/* Rows are only written if all of them are valid, and the output only if the next row would be. */
static void export_mtp(const qw_live *live, size_t first, size_t end, qw_draft *draft) {
    qw_backend *backend = live->backend;
    size_t row_bytes = qw_shape_mtp_row_bytes(backend->shape);
    size_t output_bytes = backend->shape->hidden * sizeof(float);
    if (live->first_mtp_row <= qw_max(first, 1)) {
        void *rows = qw_alloc(end - first, row_bytes);
        backend->mtp->export_rows(backend, first, end - first, rows);
        draft->extras[QW_SEGMENT] =
            (qw_extra){QW_TAG_MTP_ROWS, (uint32_t)row_bytes, (end - first) * row_bytes, rows};
    }
    if (!draft->state.tag || live->first_mtp_row > end) return;
    float *output = qw_alloc(output_bytes, 1);
    if (end == live->undo_tokens)
        memcpy(output, qw_live_undo_output(live), output_bytes);
    else
        backend->mtp->export_output(backend, output);
    draft->extras[QW_SNAPSHOT] =
        (qw_extra){QW_TAG_MTP_OUTPUT, (uint32_t)output_bytes, output_bytes, output};
}

/* Extends the path to `end`, which is the tip or the undo snapshot if a snapshot is wanted. */
static qw_status extend_path(qw_live *live, size_t end, qw_save_kind kind, bool with_snapshot,
                             qw_error *err) {
    const qw_shape *shape = live->backend->shape;
    size_t first = qw_path_end(&live->path);
    /* A parked reply is gone again before long, so there is no reason to round it. */
    qw_kv_codec codec = {kind == QW_SAVE_PARKED ? 16 : live->policy.kv_bits,
                         qw_shape_kv_row_bytes(shape) / sizeof(qw_half)};
    qw_draft draft = {
        .parent = live->path.count ? &live->path.items[live->path.count - 1] : NULL,
        .key = &live->key,
        .end_token = end,
        .kind = kind,
        .continued = live->continued,
        .rows = {.tag = qw_kv_tag(codec.bits),
                 .unit_bytes = (uint32_t)qw_max(qw_kv_encoded_bytes(codec, QW_KV_BLOCK_ROWS), 1),
                 .size = qw_kv_encoded_bytes(codec, end - first)},
        .state = {.tag = with_snapshot ? QW_TAG_STATE : 0,
                  .unit_bytes = (uint32_t)qw_max(qw_shape_layer_state_bytes(shape), 1),
                  .size = with_snapshot ? qw_shape_state_bytes(shape) : 0},
    };
    QW_TRY(qw_store_prepare(live->store, &draft, err));
    export_rows(live, codec, first, end - first, &draft.rows);
    if (with_snapshot) export_snapshot(live, end, &draft.state);
    if (live->backend->mtp) export_mtp(live, first, end, &draft);
    qw_checkpoint written = qw_store_put(live->store, &draft);
    QW_PUSH(&live->path, written);
    qw_live_pin(live);
    return QW_OK;
}

static bool save_up_to(qw_live *live, size_t end, qw_save_kind kind, size_t min_gain) {
    if (!live->store || !qw_store_accepts(live->store)) return false;
    qw_store_check_path(live->store, &live->path);
    if (end < qw_path_end(&live->path) || !gains_enough(live, end, kind, min_gain)) return false;
    /* The last checkpoint ends here but lost its snapshot. The same bits give it back. */
    if (end == qw_path_end(&live->path)) live->path.count--;
    if (qw_path_end(&live->path) < live->lossy_tokens) return false;
    qw_error err;
    qw_status st = QW_OK;
    /* After an outage many rows may be unsaved, and the queue takes an interval at a time. */
    size_t interval = live->policy.interval;
    while (st == QW_OK && end - qw_path_end(&live->path) > interval) {
        st = extend_path(live, qw_path_end(&live->path) + interval, QW_SAVE_INTERVAL, false, &err);
        if (!qw_store_accepts(live->store)) return false;
    }
    if (st == QW_OK) st = extend_path(live, end, kind, true, &err);
    if (st != QW_OK) qw_warn("cache: skipping a checkpoint: %s", err.message);
    return st == QW_OK;
}

bool qw_live_save(qw_live *live, qw_save_kind kind, size_t min_gain) {
    return live->has_state && save_up_to(live, qw_live_length(live), kind, min_gain);
}

void qw_live_save_undo(qw_live *live, size_t min_gain) {
    if (live->undo_tokens > 0) save_up_to(live, live->undo_tokens, QW_SAVE_UNDO, min_gain);
}

void qw_live_retire(qw_live *live, qw_save_kind tip_kind, size_t min_gain) {
    qw_live_save_undo(live, min_gain);
    if (live->tip_may_match) qw_live_save(live, tip_kind, min_gain);
}

void qw_live_put_away(qw_live *live) {
    if (!live->store) return;
    qw_store_flush(live->store);
    qw_store_refresh(live->store, true);
    qw_live_retire(live, QW_SAVE_TIP, 1);
    qw_store_rest(live->store);
    qw_pages_free(&live->undo_state);
    live->undo_tokens = 0;
}
