/* Opening and closing, and the calls that cover the whole store. */
#include <stdlib.h>

#include "base/log.h"
#include "store/private.h"

static void add_folder(qw_store *store, const char *dir, qw_store_mode mode) {
    qw_store_config config = store->config;
    config.dir = qw_strdup(dir);
    config.mode = mode;
    qw_folder_init(&store->folders[store->folder_count++], &config);
}

qw_store *qw_store_open(const qw_store_config *config) {
    qw_store *store = qw_alloc(1, sizeof *store);
    store->config = *config;
    store->own = store->folders = qw_alloc(1 + config->read_dir_count, sizeof *store->folders);
    add_folder(store, config->dir, config->mode);
    store->config.dir = store->own->dir.path;
    qw_clear_state_init(&store->clear);
    qw_queue_init(&store->queue);
    if (config->mode != QW_STORE_SERVE) {
        qw_folder_scan(store->own);
        qw_store_trim_records(store, SIZE_MAX);
        return store;
    }
    /* All workers may be given the same list, which then includes our own folder. */
    for (size_t i = 0; i < config->read_dir_count; i++)
        if (strcmp(config->read_dirs[i], config->dir) != 0)
            add_folder(store, config->read_dirs[i], QW_STORE_INSPECT);
    qw_store_rescan_peers(store);
    qw_store_attach(store);
    qw_store_set_limits(store, config->limits);
    store->has_writer = pthread_create(&store->writer, NULL, qw_store_run_writer, store) == 0;
    if (!store->has_writer) qw_warn("cache: cannot start the writer, so nothing will be saved");
    return store;
}

void qw_store_close(qw_store *store) {
    if (!store) return;
    qw_queue_close(store);
    if (store->has_writer) pthread_join(store->writer, NULL);
    qw_store_detach(store);
    qw_queue_free(&store->queue);
    qw_clear_state_free(&store->clear);
    for (size_t i = 0; i < store->folder_count; i++) {
        free((char *)store->folders[i].dir.path);
        qw_folder_free(&store->folders[i]);
    }
    free(store->folders);
    free(store);
}

void qw_store_refresh(qw_store *store, bool now) {
    qw_store_epoch(store);
    for (size_t i = 0; i < store->folder_count; i++) qw_folder_refresh(&store->folders[i]);
    if (now) qw_queue_retry_now(store);
    qw_store_attach_if_needed(store, now);
}

void qw_store_set_pins(qw_store *store, const void *owner, const qw_digest *ids, size_t count) {
    qw_folder_set_pins(store->own, owner, ids, count);
}

qw_status qw_store_clear(qw_store *store, qw_error *err) {
    qw_folder *own = store->own;
    qw_folder_start_epoch(own); /* At once, so that the writer gives up its queue and disk_lock. */
    pthread_mutex_lock(&own->disk_lock);
    if (own->mode == QW_STORE_SERVE && !qw_store_is_attached(store)) qw_store_attach(store);
    bool allowed = qw_folder_may_change(own);
    int failure = allowed ? qw_clear_folder(own->dir) : 0;
    qw_store_epoch(store);
    qw_folder_scan(own);
    qw_store_trim_records(store, SIZE_MAX);
    pthread_mutex_unlock(&own->disk_lock);
    if (!allowed)
        return QW_FAIL(err, QW_BUSY, "this server may only read %s; use `qwarm cache clear`",
                       own->dir.path);
    if (failure)
        return QW_FAIL(err, QW_IO, "cannot remove files in %s: %s", own->dir.path,
                       strerror(failure));
    return QW_OK;
}

void qw_store_remove_namespace(qw_store *store, qw_digest id) {
    qw_folder *own = store->own;
    qw_stored_files removals = {0};
    pthread_mutex_lock(&own->disk_lock);
    pthread_mutex_lock(&own->lock);
    for (size_t i = own->index.nodes.count; own->may_change && i-- > 0;) {
        qw_node *node = own->index.nodes.items[i];
        if (qw_digest_equal(node->about.namespace_id, id)) qw_folder_drop(own, node, &removals);
    }
    pthread_mutex_unlock(&own->lock);
    qw_folder_remove_files(own, &removals);
    pthread_mutex_unlock(&own->disk_lock);
}

qw_store_stats qw_store_get_stats(qw_store *store) {
    qw_store_stats stats = qw_folder_stats(store->own);
    stats.record_bytes = qw_store_record_bytes(store);
    stats.writable = qw_store_is_healthy(store);
    return stats;
}

qw_listing *qw_store_list(qw_store *store, size_t *count) {
    qw_folder *own = store->own;
    pthread_mutex_lock(&own->lock);
    *count = own->index.nodes.count;
    qw_listing *all = qw_alloc(*count, sizeof *all);
    for (size_t i = 0; i < *count; i++) {
        const qw_node *node = own->index.nodes.items[i];
        all[i] = (qw_listing){node->about, node->segment_bytes,
                              qw_node_checkpoint(node).snapshot_bytes, node->state.used_ns};
    }
    pthread_mutex_unlock(&own->lock);
    return all;
}

void qw_store_verify(qw_store *store, qw_progress progress) {
    size_t count = 0;
    qw_listing *all = qw_store_list(store, &count);
    size_t total = 0;
    for (size_t i = 0; i < count; i++) total += all[i].segment_bytes + all[i].snapshot_bytes;
    const qw_slice_sink sink = {0};
    size_t done = 0;
    for (size_t i = 0; i < count && qw_progress_report(progress, "verifying", done, total); i++) {
        qw_digest id = all[i].about.id;
        qw_error err;
        qw_status st = qw_store_stream(store, id, QW_SEGMENT, 0, QW_MAX_SECTIONS, &sink, &err);
        if (st == QW_OK && all[i].snapshot_bytes)
            st = qw_store_stream(store, id, QW_SNAPSHOT, 0, QW_MAX_SECTIONS, &sink, &err);
        (void)st; /* Failures are logged and counted where they occur. */
        done += all[i].segment_bytes + all[i].snapshot_bytes;
    }
    qw_progress_report(progress, "verifying", done, total);
    free(all);
}
