/* folder.h: what is known about one cache folder, our own or a peer's. Other files read these
 * fields under `lock`, and change them through the calls below. */
#pragma once
#include "store/files.h"
#include "store/index.h"
#include "store/pending.h"

typedef struct {
    const void *owner;
    qw_digest id;
} qw_pin;

typedef struct {
    qw_dir dir; /* Constant, as is the next. */
    qw_store_mode mode;

    /* Held while checkpoints are written, evicted or scanned. Taken before `lock`. */
    pthread_mutex_t disk_lock;

    /* Guards the rest, and is never held during I/O. */
    pthread_mutex_t lock;
    qw_index index;
    qw_stored_files junk; /* Quarantined files, and snapshots without a segment. */
    QW_ARRAY(qw_pin) pins;
    qw_store_stats stats;   /* Only the limits and the counters of checkpoint files. */
    _Atomic qw_epoch epoch; /* May be read without the lock. */
    uint64_t refreshes;     /* From 1. */
    uint64_t last_timestamp_ns;
    uint64_t hidden_until_ns; /* A peer's files from before our last clear are ignored. */
    atomic_bool may_change;   /* We hold the lock file, or maintain the folder. Needs no lock. */
    bool needs_scan;          /* The index may differ from the files. */
    qw_error last_warning;
} qw_folder;

/* Borrows the config's strings. The index starts empty. */
void qw_folder_init(qw_folder *folder, const qw_store_config *config);
void qw_folder_free(qw_folder *folder);

/* --- These take `lock` themselves. --- */

qw_store_stats qw_folder_stats(qw_folder *folder);
bool qw_folder_may_change(qw_folder *folder);
void qw_folder_set_may_change(qw_folder *folder, bool may_change);
void qw_folder_set_needs_scan(qw_folder *folder, bool needs_scan);
void qw_folder_set_limits(qw_folder *folder, qw_store_limits limits);
void qw_folder_set_pins(qw_folder *folder, const void *owner, const qw_digest *ids, size_t count);
void qw_folder_hide_until(qw_folder *folder, uint64_t time_ns);
void qw_folder_count_written(qw_folder *folder, size_t bytes);

/* Wall-clock time, and never the same twice. */
uint64_t qw_folder_timestamp(qw_folder *folder);

/* Offers the files that could not be read, and the checkpoints that were avoided, again. */
void qw_folder_refresh(qw_folder *folder);
void qw_folder_avoid(qw_folder *folder, qw_digest id);

/* Advances the epoch and empties the index, which also cancels every queued write. */
void qw_folder_start_epoch(qw_folder *folder);

/* Removes the files and frees the list. */
void qw_folder_remove_files(qw_folder *folder, qw_stored_files *files);

/* Logs a warning, unless it repeats the last one. */
void qw_folder_warn(qw_folder *folder, const qw_error *warning);
/* Lets the last warning be logged again. Returns whether there was one. */
bool qw_folder_reset_warning(qw_folder *folder);

/* Acts on a failed read, and adds the file's name to `err`. A missing file is forgotten, a corrupt
 * one is quarantined, and any other is left out until the next refresh. */
void qw_folder_read_failed(qw_folder *folder, qw_digest id, qw_part part, qw_status status,
                           qw_error *err);
void qw_folder_listing_failed(qw_folder *folder, int failure);

/* --- The caller holds `lock` for these. --- */

bool qw_folder_can_read(const qw_folder *folder, const qw_node *node, qw_part part);

/* Adds a checkpoint that has neither file on disk yet. */
qw_node *qw_folder_add(qw_folder *folder, const qw_header *segment, const uint64_t *anchors,
                       uint64_t used_ns);
void qw_folder_set_on_disk(qw_folder *folder, qw_node *node, qw_part part, bool on_disk);
/* Treats the files that could not be read as absent, so that a write replaces them. */
void qw_folder_discard_unreadable(qw_folder *folder, qw_node *node);
/* Records that a file is gone. Without a segment, on disk or pending, the node is freed. */
void qw_folder_forget(qw_folder *folder, qw_node *node, qw_part part);
/* Replaces the list of junk, and takes the new one. */
void qw_folder_set_junk(qw_folder *folder, qw_stored_files junk);
void qw_folder_count_evicted(qw_folder *folder, size_t bytes);

/* Each forgets files and appends them to `removals`. The last also frees the node. */
void qw_folder_drop_junk(qw_folder *folder, qw_stored_files *removals);
void qw_folder_drop_file(qw_folder *folder, qw_node *node, qw_part part, qw_stored_files *removals);
void qw_folder_drop(qw_folder *folder, qw_node *node, qw_stored_files *removals);

void qw_node_set_used(qw_node *node, uint64_t used_ns);
/* The node borrows `pending`, which may be NULL. */
void qw_node_set_pending(qw_node *node, qw_part part, qw_pending *pending);
qw_checkpoint qw_node_checkpoint(const qw_node *node);
