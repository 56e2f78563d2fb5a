#include "engine/restore_task.h"

#include <stdlib.h>

#include "engine/kv_codec.h"

size_t qw_shared_checkpoints(const qw_path *a, const qw_path *b) {
    size_t shared = 0;
    while (shared < qw_min(a->count, b->count) &&
           qw_digest_equal(a->items[shared].id, b->items[shared].id))
        shared++;
    return shared;
}

/* The index only compared hashes. This reads the path's tokens and compares their bytes. */
static bool read_key(qw_restore_task *t) {
    const qw_path *path = &t->restored.path;
    qw_key *key = &t->restored.key;
    qw_store_expect(t->store, path->items + t->shared, path->count - t->shared);
    qw_error ignored; /* The store has logged it. */
    for (size_t i = t->shared; i < path->count; i++)
        if (qw_store_read_key(t->store, &path->items[i], key, &ignored) != QW_OK) return false;
    return key->bytes.size == path->items[path->count - 1].end_byte &&
           key->tokens.count == qw_path_end(path) &&
           qw_goal_covered(t->goal, key, key->tokens.count, qw_key_agreement(t->goal.key, 0, key));
}

/* Where the slices of the store go. */
typedef struct {
    qw_restore_task *task;
    qw_backend *backend;
    const qw_checkpoint *segments; /* Those that are read. */
    size_t segment_count, segments_begun;
    /* By plane: the latest run of units that were loaded without a gap. */
    size_t start[QW_MAX_PLANES], end[QW_MAX_PLANES];
    size_t lossy_end;
    qw_half *block;
    bool malformed;
} loader;

static bool is_required_rows(const qw_plane *plane) {
    return plane->kind == QW_PLANE_ROWS && !plane->drafts_only && plane->unit_bytes > 0;
}

/* `limit` is where the section must end. One that does not fit a plane for drafts is of another MTP
 * layer, and is skipped. */
static void load(loader *l, qw_units units, size_t limit, const void *bytes) {
    qw_restore_task *t = l->task;
    bool optional = l->backend->planes[units.plane].drafts_only;
    if (units.count == 0 || units.first + units.count > limit ||
        (!optional && units.first != l->end[units.plane])) {
        l->malformed |= !optional;
        return;
    }
    if (l->malformed || t->status != QW_OK) return;
    t->status = qw_load_units(t->inbox, units, bytes, &t->error);
    if (units.first != l->end[units.plane]) l->start[units.plane] = units.first;
    l->end[units.plane] = units.first + units.count;
}

static void load_rounded(loader *l, qw_units units, size_t limit, qw_kv_codec codec,
                         const qw_slice *slice) {
    size_t block_bytes = qw_kv_encoded_bytes(codec, QW_KV_BLOCK_ROWS);
    l->block = qw_realloc(l->block, QW_KV_BLOCK_ROWS * codec.channels, sizeof *l->block);
    for (size_t at = 0; at < slice->size && !l->malformed; at += block_bytes) {
        units.first = l->end[units.plane];
        units.count = qw_kv_decode_block(codec, (const uint8_t *)slice->data + at, slice->size - at,
                                         l->block);
        load(l, units, limit, l->block);
    }
    l->lossy_end = l->end[units.plane];
}

static void load_slice(loader *l, size_t index, unsigned bits, const qw_slice *slice) {
    const qw_plane *plane = &l->backend->planes[index];
    qw_units units = {l->backend, l->task->sequence->handle, index,
                      slice->offset / plane->unit_bytes,
                      slice->size % plane->unit_bytes ? 0 : slice->size / plane->unit_bytes};
    if (plane->kind == QW_PLANE_STATE) {
        load(l, units, plane->units, slice->data);
        return;
    }
    /* Every segment starts with the first plane, which is how one is told from the next. */
    l->segments_begun += index == 0 && slice->offset == 0;
    if (l->segments_begun == 0 || l->segments_begun > l->segment_count) {
        l->malformed |= !plane->drafts_only;
        return;
    }
    const qw_checkpoint *segment = &l->segments[l->segments_begun - 1];
    units.first += segment->first_token;
    if (bits == 16)
        load(l, units, segment->end_token, slice->data);
    else
        load_rounded(l, units, segment->end_token,
                     (qw_kv_codec){bits, plane->unit_bytes / sizeof(qw_half)}, slice);
}

/* A section that no plane claims is skipped. */
static void take_slice(void *context, const qw_slice *slice) {
    loader *l = context;
    for (size_t i = 0; i < l->backend->plane_count; i++) {
        const qw_plane *plane = &l->backend->planes[i];
        unsigned bits = qw_plane_bits(plane, slice->tag);
        if (bits && plane->unit_bytes > 0) load_slice(l, i, bits, slice);
    }
}

static bool has_rows(const loader *l, size_t end) {
    for (size_t i = 0; i < l->backend->plane_count; i++)
        if (is_required_rows(&l->backend->planes[i]) && l->end[i] < end) return false;
    return !l->malformed && l->task->status == QW_OK;
}

static bool has_state(const loader *l, bool for_drafts) {
    for (size_t i = 0; i < l->backend->plane_count; i++) {
        const qw_plane *plane = &l->backend->planes[i];
        if (plane->kind == QW_PLANE_STATE && plane->drafts_only == for_drafts &&
            plane->unit_bytes > 0 && l->end[i] != plane->units)
            return false;
    }
    return true;
}

static size_t draft_start(const loader *l, size_t end) {
    size_t start = has_state(l, true) ? 1 : end + 1;
    for (size_t i = 0; i < l->backend->plane_count; i++)
        if (l->backend->planes[i].kind == QW_PLANE_ROWS && l->backend->planes[i].drafts_only)
            start = qw_max(start, l->end[i] < end ? end : l->start[i]);
    return qw_min(start, end + 1);
}

static void run(qw_task *task) {
    qw_restore_task *t = (qw_restore_task *)task;
    qw_restored *r = &t->restored;
    size_t kept = qw_sequence_length(t->sequence);
    loader l = {t, t->sequence->device->backend, r->path.items + t->shared,
                r->path.count - t->shared, .lossy_end = r->quality.lossy_end};
    for (size_t i = 0; i < l.backend->plane_count; i++) {
        if (l.backend->planes[i].kind != QW_PLANE_ROWS) continue;
        l.start[i] = r->quality.draft_start;
        l.end[i] = kept;
    }
    qw_key_append(&r->key, t->sequence->key.tokens.items, kept);
    size_t verified = 0;
    qw_error ignored;
    bool is_read = read_key(t) && qw_store_restore(t->store, l.segments, l.segment_count,
                                                   r->path.items[r->path.count - 1].id, take_slice,
                                                   &l, &verified, &ignored) == QW_OK;
    free(l.block);
    r->path.count = t->shared + verified;
    bool rows_are_good = has_rows(&l, qw_path_end(&r->path));
    r->has_state = is_read && rows_are_good && has_state(&l, false);
    if (!rows_are_good) r->path.count = t->shared;
    size_t end = qw_path_end(&r->path);
    qw_key_truncate(&r->key, end);
    r->quality.lossy_end = qw_min(l.lossy_end, end);
    r->quality.draft_start = draft_start(&l, end);
}

qw_restore_task *qw_restore_task_create(qw_store *store, qw_inbox *inbox, qw_goal goal,
                                        const qw_sequence *s, const qw_path *path) {
    qw_restore_task *t = qw_alloc(1, sizeof *t);
    *t = (qw_restore_task){
        .task = {run},
        .store = store,
        .inbox = inbox,
        .goal = goal,
        .sequence = s,
        .shared = s->path.count,
        .restored = {qw_key_make(s->key.spelling, s->key.points.items[0].hash),
                     .quality = s->quality},
    };
    QW_APPEND(&t->restored.path, path->items, path->count);
    return t;
}
