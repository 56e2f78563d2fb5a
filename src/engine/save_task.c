#include "engine/save_task.h"

#include <stdlib.h>

#include "base/log.h"
#include "engine/kv_codec.h"

/* Rows are copied in pieces of about this size, so that their checksum can follow behind. */
#define PIECE_BYTES (16 * QW_MIB)

/* What one checkpoint holds. */
typedef struct {
    const qw_checkpoint *parent;
    size_t first, end;
    qw_save_kind kind;
    const qw_snapshot *snapshot; /* Or NULL. */
} extent;

static qw_kv_codec codec_of(const qw_save_task *t, const qw_plane *plane, qw_save_kind kind) {
    /* A parked reply must continue exactly, and its checkpoint is soon deleted anyway. */
    bool rounds = plane->compressible && kind != QW_SAVE_PARKED;
    return (qw_kv_codec){rounds ? t->rules.policy.kv_bits : 16,
                         plane->unit_bytes / sizeof(qw_half)};
}

/* A plane that only drafts use is left out unless all of it is valid. */
static bool includes(const qw_save_task *t, extent x, const qw_plane *plane) {
    size_t valid_from = plane->drafts_only ? t->quality.draft_start : 0;
    if (plane->kind == QW_PLANE_ROWS) return valid_from <= qw_max(x.first, 1);
    return x.snapshot && valid_from <= x.end;
}

static qw_payload describe(const qw_save_task *t, extent x, const qw_plane *plane) {
    qw_kv_codec codec = codec_of(t, plane, x.kind);
    size_t unit_bytes = plane->unit_bytes;
    size_t size = unit_bytes * (plane->kind == QW_PLANE_ROWS ? x.end - x.first : plane->units);
    if (plane->compressible) {
        unit_bytes = qw_kv_encoded_bytes(codec, QW_KV_BLOCK_ROWS);
        size = qw_kv_encoded_bytes(codec, x.end - x.first);
    }
    return (qw_payload){qw_plane_tag(plane, codec.bits), (uint32_t)qw_max(unit_bytes, 1), size};
}

static qw_status copy_exactly(qw_save_task *t, qw_units all, qw_payload *payload) {
    size_t unit_bytes = t->backend->planes[all.plane].unit_bytes;
    size_t piece = qw_div_up(PIECE_BYTES, qw_max(unit_bytes, 1));
    for (size_t done = 0; done < all.count; done += piece) {
        qw_units part = all;
        part.first += done;
        part.count = qw_min(piece, all.count - done);
        QW_TRY(qw_save_units(t->inbox, part, (char *)payload->bytes.data + done * unit_bytes,
                             &t->error));
        qw_payload_filled(payload, (done + part.count) * unit_bytes);
    }
    return QW_OK;
}

static qw_status copy_rounded(qw_save_task *t, qw_units all, qw_kv_codec codec, uint8_t *out) {
    qw_half *block = qw_alloc(QW_KV_BLOCK_ROWS * codec.channels, sizeof *block);
    qw_status st = QW_OK;
    for (size_t done = 0; done < all.count && st == QW_OK; done += QW_KV_BLOCK_ROWS) {
        qw_units part = all;
        part.first += done;
        part.count = qw_min(QW_KV_BLOCK_ROWS, all.count - done);
        st = qw_save_units(t->inbox, part, block, &t->error);
        qw_kv_encode_block(codec, block, part.count, out + qw_kv_encoded_bytes(codec, done));
    }
    free(block);
    return st;
}

static qw_status fill(qw_save_task *t, extent x, size_t index, qw_payload *payload) {
    const qw_plane *plane = &t->backend->planes[index];
    if (plane->kind == QW_PLANE_STATE) {
        assert(x.snapshot);
        return copy_exactly(t, (qw_units){t->backend, x.snapshot->handle, index, 0, plane->units},
                            payload);
    }
    qw_units rows = {t->backend, t->rows, index, x.first, x.end - x.first};
    qw_kv_codec codec = codec_of(t, plane, x.kind);
    return codec.bits == 16 ? copy_exactly(t, rows, payload)
                            : copy_rounded(t, rows, codec, payload->bytes.data);
}

static qw_status write_checkpoint(qw_save_task *t, extent x, qw_checkpoint *out) {
    qw_store *store = t->rules.store;
    if (!qw_store_accepts(store)) return QW_CANCELLED;
    qw_checkpoint_write write = {.epoch = t->epoch,
                                 .parent = x.parent,
                                 .key = &t->key,
                                 .end_token = x.end,
                                 .kind = x.kind,
                                 .continued = t->continued,
                                 .omit_snapshot = x.snapshot && x.snapshot->rows_only};
    qw_payload *payloads[QW_MAX_PLANES] = {0};
    for (size_t i = 0; i < t->backend->plane_count; i++) {
        const qw_plane *plane = &t->backend->planes[i];
        if (!includes(t, x, plane)) continue;
        qw_payloads *part =
            &write.payloads[plane->kind == QW_PLANE_ROWS ? QW_SEGMENT : QW_SNAPSHOT];
        payloads[i] = &part->items[part->count++];
        *payloads[i] = describe(t, x, plane);
    }
    QW_TRY(qw_store_begin_write(store, &write, &t->error));
    qw_status st = QW_OK;
    for (size_t i = 0; i < t->backend->plane_count && st == QW_OK; i++)
        if (payloads[i]) st = fill(t, x, i, payloads[i]);
    if (st == QW_OK) return qw_store_commit_write(store, &write, out) ? QW_OK : QW_CANCELLED;
    qw_store_abort_write(store, &write);
    return st;
}

/* The extent from the end of the path's first `depth` checkpoints. */
static extent extent_after(const qw_path *path, size_t depth, size_t end, qw_save_kind kind) {
    const qw_checkpoint *parent = depth ? &path->items[depth - 1] : NULL;
    return (extent){parent, parent ? parent->end_token : 0, end, kind};
}

static qw_status extend_path(qw_save_task *t, size_t end, qw_save_kind kind,
                             const qw_snapshot *snapshot) {
    extent x = extent_after(&t->path, t->path.count, end, kind);
    x.snapshot = snapshot;
    if (x.first < t->quality.lossy_end) return QW_CANCELLED;
    qw_checkpoint written;
    QW_TRY(write_checkpoint(t, x, &written));
    QW_PUSH(&t->path, written);
    return QW_OK;
}

/* A checkpoint of the path may end here and lack its snapshot. The same bits give the same id, so
 * the store then writes only the snapshot. */
static qw_status add_snapshot(qw_save_task *t, const qw_snapshot *snapshot) {
    size_t depth = 0;
    while (t->path.items[depth].end_token < snapshot->tokens) depth++;
    qw_checkpoint *known = &t->path.items[depth];
    extent x = extent_after(&t->path, depth, snapshot->tokens, snapshot->kind);
    x.snapshot = snapshot;
    if (known->end_token != x.end || known->snapshot_bytes > 0 || snapshot->rows_only ||
        x.first < t->quality.lossy_end)
        return QW_OK;
    qw_checkpoint written;
    QW_TRY(write_checkpoint(t, x, &written));
    if (depth + 1 == t->path.count || qw_digest_equal(written.id, known->id)) *known = written;
    return QW_OK;
}

static qw_status save(qw_save_task *t, const qw_snapshot *snapshot) {
    if (snapshot->tokens <= qw_path_end(&t->path)) return add_snapshot(t, snapshot);
    /* After an outage many rows may be unsaved, and the queue has room for one interval. */
    size_t interval = t->rules.policy.interval;
    while (snapshot->tokens - qw_path_end(&t->path) > interval)
        QW_TRY(extend_path(t, qw_path_end(&t->path) + interval, QW_SAVE_INTERVAL, NULL));
    return extend_path(t, snapshot->tokens, snapshot->kind, snapshot);
}

static void run(qw_task *task) {
    qw_save_task *t = (qw_save_task *)task;
    qw_key_append(&t->key, t->tokens.items, t->tokens.count);
    qw_store_check_path(t->rules.store, &t->path);
    for (size_t i = 0; i < t->snapshots.count && t->status == QW_OK; i++)
        t->status = save(t, &t->snapshots.items[i]);
    qw_key_free(&t->key);
    /* QW_CANCELLED stands for a clear, or for trouble that the store has logged. */
    if (t->status != QW_OK && t->status != QW_CANCELLED)
        qw_warn("cache: skipping a checkpoint: %s", t->error.message);
}

qw_save_task *qw_save_task_create(const qw_save_rules *rules, const qw_sequence *s, qw_epoch epoch,
                                  qw_inbox *inbox) {
    qw_save_task *t = qw_alloc(1, sizeof *t);
    *t = (qw_save_task){.task = {run},
                        .rules = *rules,
                        .inbox = inbox,
                        .epoch = epoch,
                        .backend = s->device->backend,
                        .rows = s->handle,
                        .key = qw_key_make(s->key.spelling, s->key.points.items[0].hash),
                        .quality = s->quality,
                        .continued = s->continued};
    for (size_t i = 0; i < s->snapshots.count; i++)
        if (s->snapshots.items[i].planned) QW_PUSH(&t->snapshots, s->snapshots.items[i]);
    qw_tokens_append(&t->tokens, s->key.tokens.items, qw_sequence_length(s));
    QW_APPEND(&t->path, s->path.items, s->path.count);
    return t;
}

void qw_save_task_free(qw_save_task *t) {
    free(t->tokens.items);
    free(t->snapshots.items);
    free(t->path.items);
    free(t);
}
