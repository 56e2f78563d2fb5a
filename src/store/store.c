/* The store's life, and its bookkeeping. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "store/private.h"

qw_stored_file qw_store_file(qw_digest id, qw_part part, size_t bytes) {
    qw_stored_file file = {.bytes = bytes};
    snprintf(file.name, sizeof file.name, "%.32s.%s", qw_digest_hex(id).text,
             part == QW_SEGMENT ? "seg" : "snap");
    return file;
}

char *qw_store_path(const qw_store *store, const char *name) {
    return qw_format("%s/%s", store->config.dir, name);
}

char *qw_store_part_path(const qw_store *store, qw_digest id, qw_part part) {
    return qw_store_path(store, qw_store_file(id, part, 0).name);
}

void qw_store_set_on_disk(qw_store *store, qw_node *node, qw_part part, bool on_disk) {
    if (node->on_disk[part]) store->stats.held_bytes -= qw_node_part_bytes(node, part);
    if (on_disk) store->stats.held_bytes += qw_node_part_bytes(node, part);
    node->on_disk[part] = on_disk;
}

void qw_store_forget(qw_store *store, qw_node *node, qw_part part) {
    qw_store_set_on_disk(store, node, part, false);
    if (part == QW_SNAPSHOT || node->pending) return;
    if (node->on_disk[QW_SNAPSHOT])
        QW_PUSH(&store->junk,
                qw_store_file(node->about.id, QW_SNAPSHOT, node->about.snapshot_bytes));
    qw_index_remove(&store->index, node);
}

void qw_store_drop(qw_store *store, qw_node *node, qw_stored_files *doomed) {
    /* The snapshot first: a segment without one is still a sound checkpoint. */
    static const qw_part ORDER[] = {QW_SNAPSHOT, QW_SEGMENT};
    for (const qw_part *part = ORDER; part < ORDER + QW_COUNT(ORDER); part++) {
        if (node->on_disk[*part])
            QW_PUSH(doomed, qw_store_file(node->about.id, *part, qw_node_part_bytes(node, *part)));
        qw_store_set_on_disk(store, node, *part, false);
    }
    qw_index_remove(&store->index, node);
}

uint64_t qw_store_stamp(qw_store *store) {
    store->last_stamp_ns = qw_max(qw_wall_ns(), store->last_stamp_ns + 1000);
    return store->last_stamp_ns;
}

int qw_store_remove_files(qw_store *store, qw_stored_files *files) {
    int first_failure = 0;
    for (size_t i = 0; i < files->count; i++) {
        char *path = qw_store_path(store, files->items[i].name);
        int failure = store->fs->remove(store->fs, path);
        if (failure != ENOENT && !first_failure) first_failure = failure;
        free(path);
    }
    free(files->items);
    *files = (qw_stored_files){0};
    if (first_failure) {
        pthread_mutex_lock(&store->lock);
        store->scan_failed = true; /* The next scan counts what is still there. */
        pthread_mutex_unlock(&store->lock);
    }
    return first_failure;
}

void qw_store_complain(qw_store *store, const qw_error *what) {
    pthread_mutex_lock(&store->lock);
    bool repeated = strcmp(store->last_complaint.message, what->message) == 0;
    store->last_complaint = *what;
    pthread_mutex_unlock(&store->lock);
    if (!repeated) qw_warn("cache: %s", what->message);
}

qw_checkpoint qw_node_checkpoint(const qw_node *node) {
    const qw_description *about = &node->about;
    return (qw_checkpoint){
        .id = about->id,
        .first_token = about->first_token,
        .end_token = about->end_token,
        .first_byte = about->start.offset,
        .end_byte = about->end.offset,
        .segment_bytes = node->segment_bytes,
        .snapshot_bytes = qw_node_has_snapshot(node) ? about->snapshot_bytes : 0,
        .kind = (qw_save_kind)about->kind,
        .continued = about->flags & QW_FLAG_CONTINUED,
    };
}

qw_store *qw_store_open(const qw_store_config *config) {
    qw_store *store = qw_alloc(1, sizeof *store);
    store->config = *config;
    store->config.dir = qw_strdup(config->dir);
    store->config.model = qw_strdup(config->model ? config->model : "");
    store->fs = config->fs;
    store->epoch = 1;
    store->queue_end = &store->queue;
    store->may_change = config->mode == QW_STORE_MAINTAIN;
    pthread_mutex_init(&store->disk_lock, NULL);
    pthread_mutex_init(&store->lock, NULL);
    pthread_cond_init(&store->queue_changed, NULL);
    if (config->mode != QW_STORE_SERVE) {
        qw_store_scan(store);
        qw_store_trim_notes(store, SIZE_MAX);
        return store;
    }
    qw_store_open_peers(store, config->read_dirs, config->read_dir_count);
    qw_store_attach(store);
    qw_store_set_limits(store, config->limits);
    store->has_writer = pthread_create(&store->writer, NULL, qw_store_run_writer, store) == 0;
    if (!store->has_writer) qw_warn("cache: cannot start the writer, so nothing will be saved");
    return store;
}

void qw_store_close(qw_store *store) {
    if (!store) return;
    pthread_mutex_lock(&store->lock);
    store->closing = true;
    pthread_cond_broadcast(&store->queue_changed);
    pthread_mutex_unlock(&store->lock);
    if (store->has_writer) pthread_join(store->writer, NULL);
    for (size_t i = 1; i < qw_store_members(store); i++) qw_store_close(qw_store_member(store, i));
    free(store->peers.items);
    if (store->has_lock_file) store->fs->close(store->fs, store->lock_file);
    pthread_cond_destroy(&store->queue_changed);
    pthread_mutex_destroy(&store->lock);
    pthread_mutex_destroy(&store->disk_lock);
    qw_index_free(&store->index);
    qw_pages_free(&store->spare[QW_SEGMENT]);
    qw_pages_free(&store->spare[QW_SNAPSHOT]);
    free(store->junk.items);
    free(store->pins.items);
    free((char *)store->config.dir);
    free((char *)store->config.model);
    free(store);
}

void qw_store_refresh(qw_store *store, bool now) {
    bool attached = qw_store_still_attached(store);
    for (size_t i = 0; i < qw_store_members(store); i++) {
        qw_store *member = qw_store_member(store, i);
        pthread_mutex_lock(&member->lock);
        member->epoch++;
        pthread_mutex_unlock(&member->lock);
    }
    pthread_mutex_lock(&store->lock);
    if (now) store->next_attach = store->next_write = 0;
    bool lost = store->may_change && !attached;
    bool due = (!attached || store->scan_failed) && qw_now() >= store->next_attach;
    pthread_mutex_unlock(&store->lock);
    if (!lost && !due) return;
    pthread_mutex_lock(&store->disk_lock);
    qw_store_attach(store);
    pthread_mutex_unlock(&store->disk_lock);
}

void qw_store_touch(qw_store *store, qw_digest id) {
    pthread_mutex_lock(&store->lock);
    qw_node *node = qw_index_find(&store->index, id);
    uint64_t stamp = qw_store_stamp(store);
    bool persist = node && node->on_disk[QW_SEGMENT] && store->may_change;
    if (node) node->used_ns = stamp;
    pthread_mutex_unlock(&store->lock);
    if (!persist) return;
    char *path = qw_store_part_path(store, id, QW_SEGMENT);
    store->fs->touch(store->fs, path, stamp); /* Only the order of eviction depends on it. */
    free(path);
}

void qw_store_pin(qw_store *store, const qw_digest *ids, size_t count) {
    pthread_mutex_lock(&store->lock);
    store->pins.count = 0;
    QW_APPEND(&store->pins, ids, count);
    pthread_mutex_unlock(&store->lock);
}

void qw_store_unpark(qw_store *store, qw_digest id) {
    qw_stored_files doomed = {0};
    pthread_mutex_lock(&store->lock);
    qw_node *node = qw_index_find(&store->index, id);
    if (node && store->may_change && node->about.kind == QW_SAVE_PARKED &&
        !qw_index_has_children(&store->index, node))
        qw_store_drop(store, node, &doomed);
    pthread_mutex_unlock(&store->lock);
    qw_store_remove_files(store, &doomed);
}

qw_store_stats qw_store_get_stats(qw_store *store) {
    pthread_mutex_lock(&store->lock);
    qw_store_stats stats = store->stats;
    stats.limits = store->config.limits;
    stats.checkpoints = store->index.nodes.count;
    stats.junk_files = store->junk.count;
    stats.writable = store->may_change && !store->write_failed;
    pthread_mutex_unlock(&store->lock);
    return stats;
}
