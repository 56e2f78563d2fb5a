/* Other workers' folders. A checkpoint is read where it lies. Its segments are copied only when a
 * child is written, so that our own folder always holds whole paths. */
#include <stdlib.h>

#include "store/private.h"

void qw_store_rescan_peers(qw_store *store) {
    for (qw_folder *peer = store->folders + 1; peer < store->folders + store->folder_count;
         peer++) {
        pthread_mutex_lock(&peer->disk_lock);
        qw_folder_scan(peer);
        pthread_mutex_unlock(&peer->disk_lock);
    }
}

static bool describe(qw_folder *folder, qw_digest id, qw_description *about, size_t *bytes) {
    pthread_mutex_lock(&folder->lock);
    const qw_node *node = qw_index_find(&folder->index, id);
    bool found = node && qw_folder_can_read(folder, node, QW_SEGMENT);
    if (found) {
        *about = node->about;
        *bytes = node->segment_bytes;
    }
    pthread_mutex_unlock(&folder->lock);
    return found;
}

/* Lists the ancestors that only peers have, the nearest first, and returns their size. 0 if there
 * are none, or if one is nowhere. */
static size_t list_missing(qw_store *store, const qw_description *child, qw_digests *out) {
    size_t total = 0;
    out->count = 0;
    for (qw_description about = *child; about.first_token > 0;) {
        qw_digest id = about.parent;
        uint64_t end = about.first_token;
        qw_folder *folder = qw_store_folder_with(store, id, QW_SEGMENT);
        size_t bytes = 0;
        if (!describe(folder, id, &about, &bytes) || about.end_token != end) return 0;
        if (folder == store->own) break;
        QW_PUSH(out, id);
        total += bytes;
    }
    return total;
}

typedef struct {
    qw_store *store;
    qw_epoch epoch;
    qw_header header;
    qw_new_file file; /* Zeroed until the original is open. */
} copy;

static void begin_copy(void *context, const qw_header *header) {
    copy *c = context;
    c->header = *header;
    c->file = qw_new_checkpoint_file(c->store, c->epoch, header, QW_SEGMENT);
}

static void append_slice(void *context, const qw_slice *slice) {
    qw_new_file_append(&((copy *)context)->file, slice->data, slice->size);
}

static qw_status copy_segment(qw_store *store, qw_epoch epoch, qw_digest id, qw_error *err) {
    copy c = {store, epoch};
    qw_slice_sink sink = {.opened = begin_copy, .filled = append_slice, .context = &c};
    if (qw_store_stream(store, id, QW_SEGMENT, 0, QW_MAX_SECTIONS, &sink, err) != QW_OK) {
        qw_new_file_abort(&c.file);
        return QW_CANCELLED;
    }
    qw_dir dir = store->own->dir;
    qw_new_file_sync(&c.file, c.header.about.created_ns);
    int failure = qw_new_file_commit(&c.file);
    QW_TRY(qw_write_status(failure ? failure : dir.fs->sync_dir(dir.fs, dir.path), err));
    qw_folder_count_written(store->own, qw_header_file_bytes(&c.header));
    return qw_folder_index_file(store->own, id, false, err);
}

qw_status qw_store_copy_ancestors(qw_store *store, qw_epoch epoch, const qw_description *child,
                                  qw_error *err) {
    qw_digests missing = {0};
    qw_status st = QW_OK;
    size_t room = 0;
    size_t bytes = 0;
    /* Making room may evict ancestors that we did have, and then those must be copied too. */
    while (st == QW_OK && (bytes = list_missing(store, child, &missing)) > room)
        st = qw_folder_make_room(store->own, room = bytes, err);
    for (size_t i = missing.count; st == QW_OK && bytes > 0 && i-- > 0;)
        st = copy_segment(store, epoch, missing.items[i], err);
    free(missing.items);
    return st;
}
