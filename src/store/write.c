/* The write queue, and the thread that empties it. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "store/private.h"

bool qw_store_is_healthy(qw_store *store) {
    return store->has_writer && qw_store_get_stats(store).writable;
}

bool qw_store_accepts(qw_store *store) {
    pthread_mutex_lock(&store->lock);
    bool attach_due = !store->may_change && qw_now() >= store->next_attach;
    pthread_mutex_unlock(&store->lock);
    if (attach_due) qw_store_refresh(store, false);
    pthread_mutex_lock(&store->lock);
    bool accepts = store->has_writer && store->may_change &&
                   (!store->write_failed || qw_now() >= store->next_write);
    pthread_mutex_unlock(&store->lock);
    return accepts;
}

static void await_room(qw_store *store, size_t bytes) {
    pthread_mutex_lock(&store->lock);
    while ((store->queue || store->queued_bytes) &&
           store->queued_bytes + bytes > store->config.queue_bytes)
        pthread_cond_wait(&store->queue_changed, &store->lock);
    pthread_mutex_unlock(&store->lock);
}

void qw_store_flush(qw_store *store) {
    await_room(store, SIZE_MAX / 2);
}

/* Gives the part's spare memory, and keeps `pages` in its place. */
static qw_pages swap_spare(qw_store *store, qw_part part, qw_pages pages) {
    pthread_mutex_lock(&store->lock);
    qw_pages spare = store->spare[part];
    store->spare[part] = pages;
    pthread_mutex_unlock(&store->lock);
    return spare;
}

void qw_store_rest(qw_store *store) {
    qw_store_flush(store);
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++) {
        qw_pages spare = swap_spare(store, part, (qw_pages){0});
        qw_pages_free(&spare);
    }
}

static qw_status lend(qw_store *store, qw_part part, qw_payload *payload, qw_error *err) {
    payload->bytes = swap_spare(store, part, (qw_pages){0});
    if (payload->bytes.data && payload->size <= payload->bytes.size &&
        payload->size >= payload->bytes.size / 2)
        return QW_OK;
    qw_pages_free(&payload->bytes);
    return qw_pages_alloc(payload->size, &payload->bytes, err);
}

qw_status qw_store_prepare(qw_store *store, qw_draft *draft, qw_error *err) {
    await_room(store, draft->rows.size + draft->state.size);
    QW_TRY(lend(store, QW_SEGMENT, &draft->rows, err));
    qw_status st = lend(store, QW_SNAPSHOT, &draft->state, err);
    if (st != QW_OK) {
        qw_pages_free(&draft->rows.bytes);
        return st;
    }
    qw_payload *payloads[] = {&draft->rows, &draft->state};
    for (size_t i = 0; i < QW_COUNT(payloads); i++) {
        payloads[i]->checksum_job =
            qw_async_checksum_begin(payloads[i]->size >= QW_ASYNC_CHECKSUM_LEAST_BYTES);
        payloads[i]->filled = 0;
    }
    return QW_OK;
}

void qw_payload_filled(qw_payload *payload, size_t size) {
    qw_async_checksum_add(payload->checksum_job, (char *)payload->bytes.data + payload->filled,
                          size - payload->filled);
    payload->filled = size;
}

static void add_section(qw_pending *pending, qw_part part, void *data, qw_section section) {
    qw_header *header = &pending->headers[part];
    pending->sections[part][header->section_count] = data;
    header->sections[header->section_count++] = section;
}

static void add_array(qw_pending *pending, uint32_t tag, void *items, size_t count,
                      uint32_t item_bytes) {
    size_t size = count * item_bytes;
    add_section(pending, QW_SEGMENT, items,
                (qw_section){tag, item_bytes, size, qw_checksum(items, size, 0)});
}

static void add_payloads(qw_pending *pending, qw_draft *draft) {
    qw_payload *payloads[] = {[QW_SEGMENT] = &draft->rows, [QW_SNAPSHOT] = &draft->state};
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++)
        qw_payload_filled(payloads[part], payloads[part]->size);
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++) {
        const qw_payload *p = payloads[part];
        qw_section section = {p->tag, p->unit_bytes, p->size,
                              qw_async_checksum_end(p->checksum_job)};
        if (part == QW_SEGMENT || p->tag) add_section(pending, part, p->bytes.data, section);
        const qw_extra *x = &draft->extras[part];
        pending->extras[part] = x->data;
        pending->payload_bytes += x->size;
        if (x->tag)
            add_section(
                pending, part, x->data,
                (qw_section){x->tag, x->unit_bytes, x->size, qw_checksum(x->data, x->size, 0)});
    }
}

static void add_key_sections(qw_pending *pending, const qw_key *key, const qw_description *about) {
    size_t count = qw_anchors_between(about->start.offset, about->end.offset);
    uint64_t *anchors = qw_alloc(count, sizeof *anchors);
    for (size_t i = 0, at = about->start.offset; i < count; i++) {
        at = qw_next_anchor(at);
        anchors[i] = qw_key_point_at(key, at).hash;
    }
    add_array(pending, QW_TAG_ANCHORS, anchors, count, sizeof *anchors);
    count = about->end_token - about->first_token;
    qw_token *tokens = qw_clone(key->tokens.items + about->first_token, count, sizeof *tokens);
    add_array(pending, QW_TAG_TOKENS, tokens, count, sizeof *tokens);
}

static qw_pending *describe(const qw_store *store, qw_draft *draft, uint64_t stamp) {
    qw_pending *pending = qw_alloc(1, sizeof *pending);
    qw_header *segment = &pending->headers[QW_SEGMENT];
    qw_header *snapshot = &pending->headers[QW_SNAPSHOT];
    size_t first_token = draft->parent ? draft->parent->end_token : 0;
    qw_description *about = &segment->about;
    *about = (qw_description){
        .namespace_id = store->config.namespace_id,
        .parent = draft->parent ? draft->parent->id : store->config.namespace_id,
        .first_token = first_token,
        .end_token = draft->end_token,
        .start = draft->key->points.items[first_token],
        .end = draft->key->points.items[draft->end_token],
        .created_ns = stamp,
        .kind = draft->kind,
        .flags = draft->continued ? QW_FLAG_CONTINUED : 0,
    };
    snprintf(about->model, sizeof about->model, "%s", store->config.model);
    pending->references = 1;
    pending->payloads[QW_SEGMENT] = draft->rows.bytes;
    pending->payloads[QW_SNAPSHOT] = draft->state.bytes;
    pending->payload_bytes = draft->rows.size + draft->state.size;
    add_key_sections(pending, draft->key, about);
    add_payloads(pending, draft);
    if (draft->state.tag) {
        about->snapshot_digest = qw_header_section_digest(snapshot);
        about->snapshot_bytes = qw_header_offset(snapshot, snapshot->section_count);
    }
    about->id = qw_header_id(segment);
    snapshot->about = *about;
    qw_header_seal(segment, QW_SEGMENT);
    qw_header_seal(snapshot, QW_SNAPSHOT);
    return pending;
}

void qw_pending_release(qw_store *store, qw_pending *pending) {
    pthread_mutex_lock(&store->lock);
    bool last = --pending->references == 0;
    pthread_mutex_unlock(&store->lock);
    if (!last) return;
    free(pending->sections[QW_SEGMENT][QW_SECTION_ANCHORS]);
    free(pending->sections[QW_SEGMENT][QW_SECTION_TOKENS]);
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++) {
        qw_pages older = swap_spare(store, part, pending->payloads[part]);
        qw_pages_free(&older);
        free(pending->extras[part]);
    }
    free(pending);
}

static bool lacks(const qw_node *node, qw_part part) {
    return !node->on_disk[part] && qw_node_part_bytes(node, part) > 0;
}

qw_checkpoint qw_store_put(qw_store *store, qw_draft *draft) {
    pthread_mutex_lock(&store->lock);
    uint64_t stamp = qw_store_stamp(store);
    pthread_mutex_unlock(&store->lock);
    qw_pending *pending = describe(store, draft, stamp);
    const qw_header *segment = &pending->headers[QW_SEGMENT];

    pthread_mutex_lock(&store->lock);
    /* The same bits may have been computed before. Then only what is missing gets written. */
    qw_node *node = qw_index_find(&store->index, segment->about.id);
    if (!node)
        node =
            qw_index_add(&store->index, segment, pending->sections[QW_SEGMENT][QW_SECTION_ANCHORS]);
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++) {
        if (node->avoided[part] == store->epoch) qw_store_set_on_disk(store, node, part, false);
        node->avoided[part] = 0;
    }
    node->used_ns = stamp;
    bool needed = !node->pending && (lacks(node, QW_SEGMENT) || lacks(node, QW_SNAPSHOT));
    if (needed) {
        node->pending = pending;
        *store->queue_end = pending;
        store->queue_end = &pending->next;
        store->queued_bytes += pending->payload_bytes;
        pthread_cond_broadcast(&store->queue_changed);
    }
    qw_checkpoint checkpoint = qw_node_checkpoint(node);
    pthread_mutex_unlock(&store->lock);
    if (!needed) qw_pending_release(store, pending);
    return checkpoint;
}

static int publish(qw_store *store, const qw_pending *pending, qw_part part, uint64_t used_ns) {
    const qw_header *header = &pending->headers[part];
    qw_new_file file = qw_new_file_begin(store, header, part);
    for (size_t i = 0; i < header->section_count; i++)
        qw_new_file_append(&file, pending->sections[part][i], header->sections[i].size);
    return qw_new_file_end(&file, true, used_ns);
}

/* The node, unless it was cleared or unparked meanwhile. Needs `lock`. */
static qw_node *node_of(const qw_store *store, const qw_pending *pending) {
    qw_node *node = qw_index_find(&store->index, pending->headers[QW_SEGMENT].about.id);
    return node && node->pending == pending ? node : NULL;
}

/* What is left to write: nothing if the checkpoint could not be matched. A parent is written before
 * its children, so one that is not on disk has failed, even if it was queued again since. */
static size_t missing_bytes(qw_store *store, const qw_pending *pending, qw_part part,
                            uint64_t *used_ns) {
    pthread_mutex_lock(&store->lock);
    const qw_node *node = node_of(store, pending);
    const qw_node *parent = node ? qw_index_parent(&store->index, node) : NULL;
    bool rooted = parent ? parent->on_disk[QW_SEGMENT] : node && node->about.first_token == 0;
    size_t bytes = rooted && lacks(node, part) ? qw_node_part_bytes(node, part) : 0;
    if (node) *used_ns = node->used_ns;
    pthread_mutex_unlock(&store->lock);
    return bytes;
}

static int write_part(qw_store *store, const qw_pending *pending, qw_part part) {
    uint64_t used_ns = 0;
    size_t bytes = missing_bytes(store, pending, part, &used_ns);
    int failure = bytes > 0 ? publish(store, pending, part, used_ns) : 0;
    if (bytes == 0 || failure) return failure;
    qw_stored_files unwanted = {0};
    pthread_mutex_lock(&store->lock);
    qw_node *node = node_of(store, pending);
    store->stats.written_bytes += bytes;
    if (node)
        qw_store_set_on_disk(store, node, part, true);
    else
        QW_PUSH(&unwanted, qw_store_file(pending->headers[part].about.id, part, bytes));
    pthread_mutex_unlock(&store->lock);
    qw_store_remove_files(store, &unwanted);
    return 0;
}

/* QW_CANCELLED if there was nothing to write. */
static qw_status write_checkpoint(qw_store *store, const qw_pending *pending, qw_error *err) {
    if (!qw_store_still_attached(store)) {
        qw_store_attach(store);
        if (!qw_store_still_attached(store)) return QW_CANCELLED;
    }
    QW_TRY(qw_store_copy_ancestors(store, &pending->headers[QW_SEGMENT].about, err));
    uint64_t used_ns = 0;
    size_t bytes = missing_bytes(store, pending, QW_SEGMENT, &used_ns) +
                   missing_bytes(store, pending, QW_SNAPSHOT, &used_ns);
    if (bytes == 0) return QW_CANCELLED;
    QW_TRY(qw_store_make_room(store, bytes, err));
    int failure = write_part(store, pending, QW_SEGMENT);
    if (!failure) failure = write_part(store, pending, QW_SNAPSHOT);
    if (!failure) failure = store->fs->sync_dir(store->fs, store->config.dir);
    return failure ? QW_FAIL(err, QW_IO, "%s", strerror(failure)) : QW_OK;
}

/* Takes the first checkpoint off the queue. */
static void settle(qw_store *store, qw_status outcome, qw_error *err) {
    pthread_mutex_lock(&store->lock);
    qw_pending *pending = store->queue;
    qw_node *node = node_of(store, pending);
    if (node) node->pending = NULL;
    if (node && !node->on_disk[QW_SEGMENT]) qw_store_forget(store, node, QW_SEGMENT);
    bool failed = outcome != QW_OK && outcome != QW_CANCELLED;
    bool recovered = outcome == QW_OK && store->write_failed;
    if (outcome != QW_CANCELLED) store->write_failed = failed;
    if (failed) store->next_write = qw_now() + store->config.retry_seconds;
    if (recovered) store->last_complaint.message[0] = '\0';
    qw_pending *next = pending->next;
    size_t bytes = pending->payload_bytes;
    if (!next) store->queue_end = &store->queue;
    store->queue = next;
    pthread_mutex_unlock(&store->lock);

    if (recovered) qw_log("cache: saving works again");
    if (failed) {
        qw_error_prefix(err, "cannot save to %s, will try again", store->config.dir);
        qw_store_complain(store, err);
    }
    qw_pending_release(store, pending);
    pthread_mutex_lock(&store->lock);
    store->queued_bytes -= bytes;
    pthread_cond_broadcast(&store->queue_changed);
    pthread_mutex_unlock(&store->lock);
}

void *qw_store_run_writer(void *argument) {
    qw_store *store = argument;
    for (;;) {
        pthread_mutex_lock(&store->lock);
        while (!store->queue && !store->closing)
            pthread_cond_wait(&store->queue_changed, &store->lock);
        const qw_pending *pending = store->queue;
        pthread_mutex_unlock(&store->lock);
        if (!pending) return NULL;
        qw_error err;
        pthread_mutex_lock(&store->disk_lock);
        settle(store, write_checkpoint(store, pending, &err), &err);
        pthread_mutex_unlock(&store->disk_lock);
    }
}
