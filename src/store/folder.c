#include "store/folder.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"

void qw_folder_init(qw_folder *folder, const qw_store_config *config) {
    *folder = (qw_folder){
        .dir = {config->fs, config->dir},
        .mode = config->mode,
        .stats.limits = config->limits,
        .refreshes = 1,
        .may_change = config->mode == QW_STORE_MAINTAIN,
    };
    atomic_init(&folder->epoch, 1);
    pthread_mutex_init(&folder->disk_lock, NULL);
    pthread_mutex_init(&folder->lock, NULL);
}

void qw_folder_free(qw_folder *folder) {
    pthread_mutex_destroy(&folder->lock);
    pthread_mutex_destroy(&folder->disk_lock);
    qw_index_free(&folder->index);
    free(folder->junk.items);
    free(folder->pins.items);
}

qw_store_stats qw_folder_stats(qw_folder *folder) {
    pthread_mutex_lock(&folder->lock);
    qw_store_stats stats = folder->stats;
    stats.checkpoints = folder->index.nodes.count;
    stats.junk_files = folder->junk.count;
    pthread_mutex_unlock(&folder->lock);
    return stats;
}

bool qw_folder_may_change(qw_folder *folder) {
    return atomic_load(&folder->may_change);
}

void qw_folder_set_may_change(qw_folder *folder, bool may_change) {
    pthread_mutex_lock(&folder->lock);
    folder->may_change = may_change;
    pthread_mutex_unlock(&folder->lock);
}

void qw_folder_set_needs_scan(qw_folder *folder, bool needs_scan) {
    pthread_mutex_lock(&folder->lock);
    folder->needs_scan = needs_scan;
    pthread_mutex_unlock(&folder->lock);
}

void qw_folder_set_limits(qw_folder *folder, qw_store_limits limits) {
    pthread_mutex_lock(&folder->lock);
    folder->stats.limits = limits;
    pthread_mutex_unlock(&folder->lock);
}

void qw_folder_set_pins(qw_folder *folder, const void *owner, const qw_digest *ids, size_t count) {
    pthread_mutex_lock(&folder->lock);
    for (size_t i = folder->pins.count; i-- > 0;)
        if (folder->pins.items[i].owner == owner)
            folder->pins.items[i] = folder->pins.items[--folder->pins.count];
    for (size_t i = 0; i < count; i++) QW_PUSH(&folder->pins, (qw_pin){owner, ids[i]});
    pthread_mutex_unlock(&folder->lock);
}

void qw_folder_hide_until(qw_folder *folder, uint64_t time_ns) {
    pthread_mutex_lock(&folder->lock);
    folder->hidden_until_ns = time_ns;
    pthread_mutex_unlock(&folder->lock);
}

void qw_folder_count_written(qw_folder *folder, size_t bytes) {
    pthread_mutex_lock(&folder->lock);
    folder->stats.written_bytes += bytes;
    pthread_mutex_unlock(&folder->lock);
}

uint64_t qw_folder_timestamp(qw_folder *folder) {
    pthread_mutex_lock(&folder->lock);
    uint64_t now_ns = qw_max(qw_wall_ns(), folder->last_timestamp_ns + 1000);
    folder->last_timestamp_ns = now_ns;
    pthread_mutex_unlock(&folder->lock);
    return now_ns;
}

void qw_folder_refresh(qw_folder *folder) {
    pthread_mutex_lock(&folder->lock);
    folder->refreshes++;
    pthread_mutex_unlock(&folder->lock);
}

void qw_folder_avoid(qw_folder *folder, qw_digest id) {
    pthread_mutex_lock(&folder->lock);
    qw_node *node = qw_index_find(&folder->index, id);
    if (node) node->state.avoided_in = folder->refreshes;
    pthread_mutex_unlock(&folder->lock);
}

void qw_folder_start_epoch(qw_folder *folder) {
    pthread_mutex_lock(&folder->lock);
    atomic_fetch_add(&folder->epoch, 1);
    qw_index_free(&folder->index);
    folder->junk.count = 0;
    folder->stats.held_bytes = 0;
    folder->needs_scan = true;
    pthread_mutex_unlock(&folder->lock);
}

void qw_folder_remove_files(qw_folder *folder, qw_stored_files *files) {
    if (qw_dir_remove_all(folder->dir, files) != 0) qw_folder_set_needs_scan(folder, true);
}

void qw_folder_warn(qw_folder *folder, const qw_error *warning) {
    pthread_mutex_lock(&folder->lock);
    bool repeated = strcmp(folder->last_warning.message, warning->message) == 0;
    folder->last_warning = *warning;
    pthread_mutex_unlock(&folder->lock);
    if (!repeated) qw_warn("cache: %s", warning->message);
}

bool qw_folder_reset_warning(qw_folder *folder) {
    pthread_mutex_lock(&folder->lock);
    bool had_one = folder->last_warning.message[0] != '\0';
    folder->last_warning.message[0] = '\0';
    pthread_mutex_unlock(&folder->lock);
    return had_one;
}

static void quarantine(qw_folder *folder, qw_stored_file file) {
    qw_stored_file bad = qw_file_in_stage(file, QW_FILE_QUARANTINED);
    qw_file_info info = {0};
    bool moved = qw_dir_rename(folder->dir, file.name, bad.name) == 0 &&
                 qw_dir_stat(folder->dir, bad.name, &info) == 0;
    bad.bytes = info.size;
    pthread_mutex_lock(&folder->lock);
    if (moved) QW_PUSH(&folder->junk, bad);
    folder->needs_scan |= !moved;
    folder->stats.held_bytes += bad.bytes;
    folder->stats.quarantined_bytes += bad.bytes;
    pthread_mutex_unlock(&folder->lock);
}

void qw_folder_read_failed(qw_folder *folder, qw_digest id, qw_part part, qw_status status,
                           qw_error *err) {
    bool gone = status == QW_NOT_FOUND || status == QW_CORRUPT;
    pthread_mutex_lock(&folder->lock);
    bool may_change = folder->may_change;
    qw_node *node = qw_index_find(&folder->index, id);
    if (node) node->state.unreadable_in[part] = folder->refreshes;
    if (node && gone) qw_folder_forget(folder, node, part);
    folder->stats.damaged_files += status == QW_CORRUPT;
    folder->stats.unreadable_files += !gone;
    folder->needs_scan |= status == QW_NOT_FOUND; /* An unplugged disk may come back. */
    pthread_mutex_unlock(&folder->lock);

    qw_stored_file file = qw_checkpoint_file(id, part, 0);
    if (status == QW_CORRUPT && may_change) {
        quarantine(folder, file);
        qw_error_prefix(err, "quarantined %s", file.name);
    } else if (status == QW_CORRUPT) {
        qw_error_prefix(err, "ignoring %s in %s", file.name, folder->dir.path);
    } else {
        qw_error_prefix(err, "cannot read %s", file.name);
    }
    if (status != QW_NOT_FOUND) qw_folder_warn(folder, err);
}

void qw_folder_listing_failed(qw_folder *folder, int failure) {
    pthread_mutex_lock(&folder->lock);
    folder->stats.unreadable_files++;
    folder->needs_scan |= failure != ENOTDIR;
    pthread_mutex_unlock(&folder->lock);
    qw_error warning;
    qw_error_set(&warning, "cannot list %s: %s", folder->dir.path, strerror(failure));
    if (failure != ENOTDIR) qw_folder_warn(folder, &warning);
}

bool qw_folder_can_read(const qw_folder *folder, const qw_node *node, qw_part part) {
    return (node->state.pending[part] || node->state.unreadable_in[part] != folder->refreshes) &&
           node->about.created_ns >= folder->hidden_until_ns;
}

qw_node *qw_folder_add(qw_folder *folder, const qw_header *segment, const uint64_t *anchors,
                       uint64_t used_ns) {
    qw_node *node = qw_index_add(&folder->index, segment, anchors);
    node->state.used_ns = qw_max(segment->about.created_ns, used_ns);
    return node;
}

void qw_folder_set_on_disk(qw_folder *folder, qw_node *node, qw_part part, bool on_disk) {
    if (node->state.on_disk[part]) folder->stats.held_bytes -= qw_node_part_bytes(node, part);
    if (on_disk) folder->stats.held_bytes += qw_node_part_bytes(node, part);
    node->state.on_disk[part] = on_disk;
}

void qw_folder_discard_unreadable(qw_folder *folder, qw_node *node) {
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++) {
        if (node->state.unreadable_in[part] == folder->refreshes)
            qw_folder_set_on_disk(folder, node, part, false);
        node->state.unreadable_in[part] = 0;
    }
}

void qw_folder_forget(qw_folder *folder, qw_node *node, qw_part part) {
    qw_folder_set_on_disk(folder, node, part, false);
    if (part == QW_SNAPSHOT || node->state.pending[QW_SEGMENT]) return;
    if (node->state.on_disk[QW_SNAPSHOT])
        QW_PUSH(&folder->junk,
                qw_checkpoint_file(node->about.id, QW_SNAPSHOT, node->about.snapshot_bytes));
    qw_index_remove(&folder->index, node);
}

static size_t total_bytes(const qw_stored_files *files) {
    size_t bytes = 0;
    for (size_t i = 0; i < files->count; i++) bytes += files->items[i].bytes;
    return bytes;
}

void qw_folder_set_junk(qw_folder *folder, qw_stored_files junk) {
    folder->stats.held_bytes -= total_bytes(&folder->junk);
    free(folder->junk.items);
    folder->junk = junk;
    folder->stats.held_bytes += total_bytes(&folder->junk);
}

void qw_folder_count_evicted(qw_folder *folder, size_t bytes) {
    folder->stats.evicted_bytes += bytes;
}

void qw_folder_drop_junk(qw_folder *folder, qw_stored_files *removals) {
    QW_APPEND(removals, folder->junk.items, folder->junk.count);
    qw_folder_set_junk(folder, (qw_stored_files){0});
}

void qw_folder_drop_file(qw_folder *folder, qw_node *node, qw_part part,
                         qw_stored_files *removals) {
    if (node->state.on_disk[part])
        QW_PUSH(removals, qw_checkpoint_file(node->about.id, part, qw_node_part_bytes(node, part)));
    qw_folder_set_on_disk(folder, node, part, false);
}

void qw_folder_drop(qw_folder *folder, qw_node *node, qw_stored_files *removals) {
    /* The snapshot first: a crash in between leaves a segment alone, which is a valid state. */
    qw_folder_drop_file(folder, node, QW_SNAPSHOT, removals);
    qw_folder_drop_file(folder, node, QW_SEGMENT, removals);
    qw_index_remove(&folder->index, node);
}

void qw_node_set_used(qw_node *node, uint64_t used_ns) {
    node->state.used_ns = used_ns;
}

void qw_node_set_pending(qw_node *node, qw_part part, qw_pending *pending) {
    node->state.pending[part] = pending;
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
