/* Brings a folder's index into line with the files in it. */
#include <errno.h>
#include <stdlib.h>

#include "store/private.h"

enum { PREFETCH_FILES = 64 };
enum { HAS_SEGMENT = 1, HAS_SNAPSHOT = 2 };

typedef struct {
    qw_digest id;
    unsigned parts;
} found_id;

typedef struct {
    QW_ARRAY(found_id) ids; /* After merge_ids: sorted, and each once. */
    qw_stored_files junk, temporary;
} listing;

static void add_name(void *context, const char *name) {
    listing *found = context;
    qw_checkpoint_name parsed;
    if (!qw_parse_checkpoint_name(name, &parsed)) return;
    qw_stored_file file =
        qw_file_in_stage(qw_checkpoint_file(parsed.id, parsed.part, 0), parsed.stage);
    unsigned parts = parsed.part == QW_SEGMENT ? HAS_SEGMENT : HAS_SNAPSHOT;
    if (parsed.stage == QW_FILE_COMPLETE) QW_PUSH(&found->ids, (found_id){parsed.id, parts});
    if (parsed.stage == QW_FILE_QUARANTINED) QW_PUSH(&found->junk, file);
    if (parsed.stage == QW_FILE_TEMPORARY) QW_PUSH(&found->temporary, file);
}

static int compare_ids(const void *a, const void *b) {
    return memcmp(a, b, sizeof(qw_digest));
}

static void merge_ids(listing *found) {
    QW_RESERVE(&found->ids, 0);
    found_id *ids = found->ids.items;
    qsort(ids, found->ids.count, sizeof *ids, compare_ids);
    size_t kept = 0;
    for (size_t i = 0; i < found->ids.count; i++) {
        if (kept > 0 && qw_digest_equal(ids[kept - 1].id, ids[i].id))
            ids[kept - 1].parts |= ids[i].parts;
        else
            ids[kept++] = ids[i];
    }
    found->ids.count = kept;
    for (size_t i = 0; i < kept; i++)
        if (ids[i].parts == HAS_SNAPSHOT)
            QW_PUSH(&found->junk, qw_checkpoint_file(ids[i].id, QW_SNAPSHOT, 0));
}

static void measure_junk(qw_dir dir, qw_stored_files *junk) {
    for (size_t i = 0; i < junk->count; i++) {
        qw_stored_file *file = &junk->items[i];
        qw_file_info info;
        if (qw_dir_stat(dir, file->name, &info) == 0) file->bytes = info.size;
    }
}

/* Updates the known checkpoints, and leaves in found->ids only the segments that are new. */
static void reconcile(qw_folder *folder, listing *found) {
    for (size_t i = folder->index.nodes.count; i-- > 0;) {
        qw_node *node = folder->index.nodes.items[i];
        const found_id *on_disk = bsearch(&node->about.id, found->ids.items, found->ids.count,
                                          sizeof *on_disk, compare_ids);
        unsigned parts = on_disk ? on_disk->parts : 0;
        qw_folder_set_on_disk(folder, node, QW_SNAPSHOT, parts == (HAS_SEGMENT | HAS_SNAPSHOT));
        if (!(parts & HAS_SEGMENT)) qw_folder_forget(folder, node, QW_SEGMENT);
    }
    qw_folder_set_junk(folder, found->junk);
    found->junk = (qw_stored_files){0};
    size_t kept = 0;
    for (size_t i = 0; i < found->ids.count; i++) {
        found_id entry = found->ids.items[i];
        if ((entry.parts & HAS_SEGMENT) && !qw_index_find(&folder->index, entry.id))
            found->ids.items[kept++] = entry;
    }
    found->ids.count = kept;
}

qw_status qw_folder_index_file(qw_folder *folder, qw_digest id, bool with_snapshot, qw_error *err) {
    qw_header header;
    uint64_t *anchors = NULL;
    qw_file_info info;
    qw_status st = qw_read_segment_head(folder->dir, id, &header, &anchors, &info, err);
    pthread_mutex_lock(&folder->lock);
    if (st == QW_OK && !qw_index_find(&folder->index, id)) {
        qw_node *node = qw_folder_add(folder, &header, anchors, info.modified_ns);
        qw_folder_set_on_disk(folder, node, QW_SEGMENT, true);
        qw_folder_set_on_disk(folder, node, QW_SNAPSHOT, with_snapshot);
    }
    pthread_mutex_unlock(&folder->lock);
    free(anchors);
    return st;
}

/* Lets the disk work on many headers at once. */
static void prefetch_headers(qw_dir dir, const found_id *ids, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int file = 0;
        qw_stored_file segment = qw_checkpoint_file(ids[i].id, QW_SEGMENT, 0);
        if (qw_dir_open(dir, segment.name, QW_OPEN_READ, &file) != 0) continue;
        dir.fs->prefetch(dir.fs, file, 0, QW_FS_BLOCK_BYTES);
        dir.fs->close(dir.fs, file);
    }
}

static void index_files(qw_folder *folder, const found_id *ids, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (i % PREFETCH_FILES == 0)
            prefetch_headers(folder->dir, ids + i, qw_min(PREFETCH_FILES, count - i));
        qw_error err;
        qw_status st = qw_folder_index_file(folder, ids[i].id, ids[i].parts & HAS_SNAPSHOT, &err);
        if (st != QW_OK && st != QW_UNSUPPORTED)
            qw_folder_read_failed(folder, ids[i].id, QW_SEGMENT, st, &err);
        if (st == QW_IO) qw_folder_set_needs_scan(folder, true);
    }
}

void qw_folder_scan(qw_folder *folder) {
    listing found = {0};
    qw_folder_set_needs_scan(folder, false); /* First, as anything may set it again meanwhile. */
    int failure = folder->dir.fs->list(folder->dir.fs, folder->dir.path, add_name, &found);
    if (failure && failure != ENOENT) qw_folder_listing_failed(folder, failure);
    if (!failure || failure == ENOENT || failure == ENOTDIR) {
        merge_ids(&found);
        measure_junk(folder->dir, &found.junk);
        pthread_mutex_lock(&folder->lock);
        reconcile(folder, &found);
        pthread_mutex_unlock(&folder->lock);
        /* Only the holder of the lock file writes, and not while it scans: a crash left these. */
        if (folder->mode == QW_STORE_SERVE && qw_folder_may_change(folder))
            qw_folder_remove_files(folder, &found.temporary);
        index_files(folder, found.ids.items, found.ids.count);
    }
    free(found.junk.items);
    free(found.temporary.items);
    free(found.ids.items);
}
