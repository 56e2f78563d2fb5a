/* Other workers' stores. Each is opened as a store of its own that changes nothing, so their files
 * may come and go as ours may. A checkpoint is read where it lies, and its segments are copied only
 * when a child needs them: our own folder always holds whole paths. */
#include <stdlib.h>

#include "store/read.h"

void qw_store_open_peers(qw_store *store, const char *const *dirs, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (strcmp(dirs[i], store->config.dir) == 0) continue; /* Workers may share one list. */
        qw_store_config config = {.fs = store->fs,
                                  .dir = dirs[i],
                                  .mode = QW_STORE_INSPECT,
                                  .namespace_id = store->config.namespace_id};
        QW_PUSH(&store->peers, qw_store_open(&config));
    }
}

void qw_store_rescan_peers(qw_store *store) {
    for (size_t i = 1; i < qw_store_members(store); i++) {
        qw_store *peer = qw_store_member(store, i);
        pthread_mutex_lock(&peer->disk_lock);
        qw_store_scan(peer);
        pthread_mutex_unlock(&peer->disk_lock);
    }
}

/* Fills *out, if it is given. */
static bool offers(qw_store *store, qw_digest id, qw_part part, qw_node *out) {
    pthread_mutex_lock(&store->lock);
    const qw_node *node = qw_index_find(&store->index, id);
    bool found = node && qw_store_can_read(store, node, part) &&
                 (part == QW_SEGMENT || qw_node_has_snapshot(node));
    if (found && out) *out = *node;
    pthread_mutex_unlock(&store->lock);
    return found;
}

qw_store *qw_store_holder(qw_store *store, qw_digest id, qw_part part) {
    for (size_t i = 0; i < qw_store_members(store); i++)
        if (offers(qw_store_member(store, i), id, part, NULL)) return qw_store_member(store, i);
    return store;
}

typedef QW_ARRAY(qw_digest) digests;

/* Lists the ancestors that only peers have, the nearest first, and returns their size. 0 if there
 * are none, or if one is nowhere. */
static size_t list_missing(qw_store *store, const qw_description *child, digests *out) {
    size_t bytes = 0;
    out->count = 0;
    for (qw_node node = {.about = *child}; node.about.first_token > 0;) {
        qw_digest id = node.about.parent;
        uint64_t end = node.about.first_token;
        qw_store *holder = qw_store_holder(store, id, QW_SEGMENT);
        if (!offers(holder, id, QW_SEGMENT, &node) || node.about.end_token != end) return 0;
        if (holder == store) break;
        QW_PUSH(out, id);
        bytes += node.segment_bytes;
    }
    return bytes;
}

typedef struct {
    qw_store *store;
    qw_header header;
    qw_new_file file; /* Zeroed until the original is open. */
} copy;

static void begin_copy(void *context, const qw_header *header) {
    copy *c = context;
    c->header = *header;
    c->file = qw_new_file_begin(c->store, header, QW_SEGMENT);
}

static void append_slice(void *context, const qw_slice *slice) {
    qw_new_file_append(&((copy *)context)->file, slice->data, slice->size);
}

/* QW_CANCELLED if the peer's file is at fault, which that store has then noted. */
static qw_status copy_segment(qw_store *store, qw_digest id, qw_error *err) {
    copy c = {store};
    qw_slice_sink sink = {.opened = begin_copy, .filled = append_slice, .context = &c};
    bool sound = qw_store_stream(store, id, QW_SEGMENT, 0, QW_MAX_SECTIONS, &sink, err) == QW_OK;
    int failure = qw_new_file_end(&c.file, sound, c.header.about.created_ns);
    if (!sound) return QW_CANCELLED;
    if (!failure) failure = store->fs->sync_dir(store->fs, store->config.dir);
    if (failure) return QW_FAIL(err, QW_IO, "%s", strerror(failure));
    pthread_mutex_lock(&store->lock);
    store->stats.written_bytes += qw_header_offset(&c.header, c.header.section_count);
    pthread_mutex_unlock(&store->lock);
    return qw_store_learn(store, id, false, err);
}

qw_status qw_store_copy_ancestors(qw_store *store, const qw_description *child, qw_error *err) {
    digests missing = {0};
    qw_status st = QW_OK;
    size_t room = 0;
    size_t bytes = 0;
    /* Making room may evict more of them, as nothing here leads to the child yet. */
    while (st == QW_OK && (bytes = list_missing(store, child, &missing)) > room)
        st = qw_store_make_room(store, room = bytes, err);
    for (size_t i = missing.count; st == QW_OK && bytes > 0 && i-- > 0;)
        st = copy_segment(store, missing.items[i], err);
    free(missing.items);
    return st;
}
