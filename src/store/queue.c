/* The bounded write queue. Its checkpoints are in the index, so lookups and reads see them. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "store/private.h"

void qw_queue_init(qw_write_queue *queue) {
    *queue = (qw_write_queue){0};
    pthread_cond_init(&queue->changed, NULL);
    qw_buffer_pool_init(&queue->pool);
}

void qw_queue_free(qw_write_queue *queue) {
    pthread_cond_destroy(&queue->changed);
    qw_buffer_pool_free(&queue->pool);
    free(queue->writes.items);
    free(queue->chores.touched.items);
    free(queue->chores.removals.items);
}

static qw_write_queue *lock_queue(qw_store *store) {
    pthread_mutex_lock(&store->own->lock);
    return &store->queue;
}

static void unlock_queue(qw_store *store) {
    pthread_mutex_unlock(&store->own->lock);
}

static void wake_and_unlock(qw_store *store) {
    pthread_cond_broadcast(&store->queue.changed);
    unlock_queue(store);
}

static qw_queued_write pop(qw_queued_writes *writes) {
    if (writes->count == 0) return (qw_queued_write){0};
    qw_queued_write first = writes->items[0];
    memmove(writes->items, writes->items + 1, --writes->count * sizeof first);
    return first;
}

qw_node *qw_queue_node_of(const qw_store *store, const qw_pending *file) {
    qw_node *node = file ? qw_index_find(&store->own->index, file->header.about.id) : NULL;
    return node && node->state.pending[file->part] == file ? node : NULL;
}

static void release_room(qw_store *store, size_t bytes) {
    lock_queue(store)->used_bytes -= bytes;
    wake_and_unlock(store);
}

/* Frees the files before their room, so that memory never exceeds the bound. */
static void release_files(qw_store *store, qw_pending *const files[2]) {
    size_t bytes = 0;
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++) {
        if (files[part]) bytes += files[part]->payload_bytes;
        qw_pending_release(files[part]);
    }
    release_room(store, bytes);
}

/* --- Writing --- */

bool qw_store_is_healthy(qw_store *store) {
    return store->has_writer && qw_folder_may_change(store->own) &&
           !atomic_load(&store->queue.write_failed);
}

bool qw_store_accepts(qw_store *store) {
    if (qw_store_is_healthy(store)) return true;
    qw_write_queue *queue = lock_queue(store);
    bool may_change = store->own->may_change;
    bool accepts =
        store->has_writer && may_change && (!queue->write_failed || qw_now() >= queue->next_try);
    if (!may_change && qw_now() >= atomic_load(&store->lock_file.next_try)) {
        queue->chores.attach = true;
        pthread_cond_broadcast(&queue->changed);
    }
    unlock_queue(store);
    return accepts;
}

void qw_queue_retry_now(qw_store *store) {
    lock_queue(store)->next_try = 0;
    unlock_queue(store);
}

qw_status qw_store_begin_write(qw_store *store, qw_checkpoint_write *write, qw_error *err) {
    if (!store->has_writer) return QW_FAIL(err, QW_IO, "the store has no writer thread");
    if (write->epoch != qw_store_known_epoch(store))
        return QW_FAIL(err, QW_CANCELLED, "the cache was cleared");
    size_t bytes = qw_write_payload_bytes(write);
    qw_write_queue *queue = lock_queue(store);
    while (queue->used_bytes > 0 && queue->used_bytes + bytes > store->config.queue_bytes)
        pthread_cond_wait(&queue->changed, &store->own->lock);
    queue->used_bytes += bytes;
    unlock_queue(store);
    qw_status st = qw_write_alloc_payloads(write, &queue->pool, err);
    if (st != QW_OK) release_room(store, bytes);
    return st;
}

void qw_store_abort_write(qw_store *store, qw_checkpoint_write *write) {
    qw_write_free_payloads(write);
    release_room(store, qw_write_payload_bytes(write));
}

/* Indexes the checkpoint, and moves the files that the store lacks from `files` into the queue. It
 * may have both already, if the same bits were computed before. The caller holds the lock. */
static qw_node *enqueue(qw_store *store, const qw_checkpoint_write *write, qw_pending *files[2]) {
    const qw_pending *segment = files[QW_SEGMENT];
    const qw_description *about = &segment->header.about;
    qw_node *node = qw_index_find(&store->own->index, about->id);
    if (!node)
        node =
            qw_folder_add(store->own, &segment->header, segment->sections[QW_SECTION_ANCHORS], 0);
    qw_node_set_used(node, about->created_ns);
    qw_folder_discard_unreadable(store->own, node);
    qw_queued_write queued = {.epoch = write->epoch};
    qw_part last = write->omit_snapshot ? QW_SEGMENT : QW_SNAPSHOT;
    for (qw_part part = QW_SEGMENT; part <= last; part++) {
        if (!files[part] || node->state.on_disk[part] || node->state.pending[part]) continue;
        qw_node_set_pending(node, part, files[part]);
        queued.files[part] = files[part];
        files[part] = NULL;
    }
    if (queued.files[QW_SEGMENT] || queued.files[QW_SNAPSHOT])
        QW_PUSH(&store->queue.writes, queued);
    return node;
}

bool qw_store_commit_write(qw_store *store, qw_checkpoint_write *write, qw_checkpoint *out) {
    qw_pending *files[2];
    qw_pending_create(write, qw_namespace_of_key(store, write->key),
                      qw_folder_timestamp(store->own), &store->queue.pool, files);
    lock_queue(store);
    bool current = write->epoch == qw_store_known_epoch(store);
    if (current) *out = qw_node_checkpoint(enqueue(store, write, files));
    unlock_queue(store);
    release_files(store, files); /* Also wakes the writer. */
    return current;
}

/* --- Chores --- */

void qw_store_touch(qw_store *store, qw_digest id) {
    uint64_t now_ns = qw_folder_timestamp(store->own);
    qw_write_queue *queue = lock_queue(store);
    qw_node *node = qw_index_find(&store->own->index, id);
    if (node) qw_node_set_used(node, now_ns);
    if (node && store->has_writer && store->own->may_change) QW_PUSH(&queue->chores.touched, id);
    wake_and_unlock(store);
}

void qw_store_unpark(qw_store *store, qw_digest id) {
    qw_write_queue *queue = lock_queue(store);
    qw_folder *own = store->own;
    qw_node *node = qw_index_find(&own->index, id);
    if (node && own->may_change && node->about.kind == QW_SAVE_PARKED &&
        !qw_index_has_children(&own->index, node))
        qw_folder_drop(own, node, &queue->chores.removals);
    wake_and_unlock(store);
}

/* --- Waiting for the writer --- */

static bool is_empty(const qw_write_queue *queue) {
    const qw_chores *chores = &queue->chores;
    return !queue->writes.count && !chores->attach && !chores->touched.count &&
           !chores->removals.count;
}

void qw_store_flush(qw_store *store) {
    qw_write_queue *queue = lock_queue(store);
    while (store->has_writer && (queue->busy || !is_empty(queue)))
        pthread_cond_wait(&queue->changed, &store->own->lock);
    unlock_queue(store);
}

void qw_store_rest(qw_store *store) {
    qw_store_flush(store);
    qw_buffer_pool_empty(&store->queue.pool);
}

void qw_queue_close(qw_store *store) {
    lock_queue(store)->closing = true;
    wake_and_unlock(store);
}

/* --- The writer's side --- */

bool qw_queue_take(qw_store *store, qw_chores *chores, qw_queued_write *write) {
    qw_write_queue *queue = lock_queue(store);
    while (is_empty(queue) && !queue->closing)
        pthread_cond_wait(&queue->changed, &store->own->lock);
    queue->busy = !is_empty(queue);
    *chores = queue->chores;
    queue->chores = (qw_chores){0};
    *write = pop(&queue->writes);
    bool has_work = queue->busy;
    unlock_queue(store);
    return has_work;
}

void qw_queue_finish(qw_store *store, const qw_queued_write *write, qw_status outcome,
                     qw_error *err) {
    qw_write_queue *queue = lock_queue(store);
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++) {
        qw_node *node = qw_queue_node_of(store, write->files[part]);
        if (node) qw_node_set_pending(node, part, NULL);
        if (node && !node->state.on_disk[part]) qw_folder_forget(store->own, node, part);
    }
    bool failed = outcome != QW_OK && outcome != QW_CANCELLED;
    bool recovered = outcome == QW_OK && queue->write_failed;
    if (outcome != QW_CANCELLED) queue->write_failed = failed;
    if (failed) queue->next_try = qw_now() + store->config.retry_seconds;
    unlock_queue(store);

    if (recovered) {
        qw_folder_reset_warning(store->own);
        qw_log("cache: saving works again");
    }
    if (failed) {
        qw_error_prefix(err, "cannot save to %s, will try again", store->config.dir);
        qw_folder_warn(store->own, err);
    }
    release_files(store, write->files);
    lock_queue(store)->busy = false;
    wake_and_unlock(store);
}
