/* The calls that go over the whole store. Pruning is in evict.c. */
#include <stdlib.h>

#include "store/read.h"

qw_status qw_store_clear(qw_store *store, qw_error *err) {
    pthread_mutex_lock(&store->disk_lock);
    qw_store_scan(store);
    pthread_mutex_lock(&store->lock);
    bool allowed = store->may_change;
    qw_stored_files doomed = {0};
    if (allowed) {
        doomed = store->junk;
        store->junk = (qw_stored_files){0};
        while (store->index.nodes.count > 0)
            qw_store_drop(store, store->index.nodes.items[0], &doomed);
        store->stats.held_bytes = 0;
    }
    pthread_mutex_unlock(&store->lock);
    int failure = qw_store_remove_files(store, &doomed);
    if (allowed) qw_store_trim_notes(store, 0);
    pthread_mutex_unlock(&store->disk_lock);
    if (!allowed) return QW_FAIL(err, QW_BUSY, "this server may only read %s", store->config.dir);
    if (failure)
        return QW_FAIL(err, QW_IO, "cannot remove files in %s: %s", store->config.dir,
                       strerror(failure));
    return QW_OK;
}

qw_listing *qw_store_list(qw_store *store, size_t *count) {
    pthread_mutex_lock(&store->lock);
    *count = store->index.nodes.count;
    qw_listing *all = qw_alloc(*count, sizeof *all);
    for (size_t i = 0; i < *count; i++) {
        const qw_node *node = store->index.nodes.items[i];
        all[i] = (qw_listing){node->about, node->segment_bytes,
                              qw_node_checkpoint(node).snapshot_bytes, node->used_ns};
    }
    pthread_mutex_unlock(&store->lock);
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
