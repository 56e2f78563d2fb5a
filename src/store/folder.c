/* Owning the folder, and bringing the index into line with the files in it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "store/private.h"

#define LOCK_NAME "lock"
enum { ID_DIGITS = 32, PREFETCH_FILES = 64 };

bool qw_store_still_attached(qw_store *store) {
    char *path = qw_store_path(store, LOCK_NAME);
    qw_file_info info;
    bool present = store->fs->stat(store->fs, path, &info) == 0;
    free(path);
    pthread_mutex_lock(&store->lock);
    bool attached = present && store->may_change && info.identity == store->lock_identity;
    pthread_mutex_unlock(&store->lock);
    return attached;
}

static int take_lock(qw_store *store, qw_file_info *info) {
    const qw_fs *fs = store->fs;
    if (store->has_lock_file) fs->close(fs, store->lock_file);
    char *path = qw_store_path(store, LOCK_NAME);
    int failure = fs->make_dir(fs, store->config.dir);
    if (!failure) failure = fs->open(fs, path, QW_OPEN_LOCK, &store->lock_file);
    store->has_lock_file = !failure;
    if (!failure) failure = fs->stat(fs, path, info);
    free(path);
    return failure;
}

void qw_store_attach(qw_store *store) {
    if (!qw_store_still_attached(store)) {
        qw_file_info info = {0};
        int failure = take_lock(store, &info);
        pthread_mutex_lock(&store->lock);
        bool recovered = !failure && !store->may_change && store->last_complaint.message[0];
        if (recovered) store->last_complaint.message[0] = '\0';
        store->may_change = !failure;
        store->lock_identity = info.identity;
        pthread_mutex_unlock(&store->lock);
        qw_error why;
        if (failure == EWOULDBLOCK)
            qw_error_set(&why, "another process has locked %s, so this one runs read-only",
                         store->config.dir);
        else
            qw_error_set(&why, "cannot write to %s (%s); running read-only and trying again later",
                         store->config.dir, strerror(failure));
        if (failure) qw_store_complain(store, &why);
        if (recovered) qw_log("cache: %s can be written again", store->config.dir);
    }
    qw_store_scan(store);
    pthread_mutex_lock(&store->lock);
    store->next_attach = qw_now() + store->config.retry_seconds;
    pthread_mutex_unlock(&store->lock);
}

/* The files that we name. Anything else in the folder is not ours to touch. */
enum { HAS_SEGMENT = 1, HAS_SNAPSHOT = 2 };

typedef struct {
    qw_digest id;
    unsigned parts;
} found_id;

typedef struct {
    QW_ARRAY(found_id) ids; /* After merge_ids: sorted, and each once. */
    qw_stored_files junk, temporary;
} listing;

static void note_name(void *context, const char *name) {
    listing *found = context;
    qw_digest id;
    qw_stored_file file = {0};
    if (!qw_digest_parse(name, &id) || strlen(name) >= sizeof file.name) return;
    memcpy(file.name, name, strlen(name));
    bool segment = strncmp(name + ID_DIGITS, ".seg", 4) == 0;
    if (!segment && strncmp(name + ID_DIGITS, ".snap", 5) != 0) return;
    const char *rest = name + ID_DIGITS + (segment ? 4 : 5);
    if (!*rest) QW_PUSH(&found->ids, (found_id){id, segment ? HAS_SEGMENT : HAS_SNAPSHOT});
    if (strcmp(rest, ".bad") == 0) QW_PUSH(&found->junk, file);
    if (strcmp(rest, ".tmp") == 0) QW_PUSH(&found->temporary, file);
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
            QW_PUSH(&found->junk, qw_store_file(ids[i].id, QW_SNAPSHOT, 0));
}

static void measure_junk(qw_store *store, qw_stored_files *junk) {
    for (size_t i = 0; i < junk->count; i++) {
        char *path = qw_store_path(store, junk->items[i].name);
        qw_file_info info;
        if (store->fs->stat(store->fs, path, &info) == 0) junk->items[i].bytes = info.size;
        free(path);
    }
}

/* Updates what is known, and leaves in `found` only the segments that are new. */
static void reconcile(qw_store *store, listing *found) {
    for (size_t i = store->index.nodes.count; i-- > 0;) {
        qw_node *node = store->index.nodes.items[i];
        const found_id *on_disk = bsearch(&node->about.id, found->ids.items, found->ids.count,
                                          sizeof *on_disk, compare_ids);
        unsigned parts = on_disk ? on_disk->parts : 0;
        qw_store_set_on_disk(store, node, QW_SNAPSHOT, parts == (HAS_SEGMENT | HAS_SNAPSHOT));
        if (!(parts & HAS_SEGMENT)) qw_store_forget(store, node, QW_SEGMENT);
    }
    for (size_t i = 0; i < store->junk.count; i++)
        store->stats.held_bytes -= store->junk.items[i].bytes;
    free(store->junk.items);
    store->junk = found->junk;
    for (size_t i = 0; i < store->junk.count; i++)
        store->stats.held_bytes += store->junk.items[i].bytes;
    size_t kept = 0;
    for (size_t i = 0; i < found->ids.count; i++) {
        found_id entry = found->ids.items[i];
        if ((entry.parts & HAS_SEGMENT) && !qw_index_find(&store->index, entry.id))
            found->ids.items[kept++] = entry;
    }
    found->ids.count = kept;
}

qw_status qw_store_learn(qw_store *store, qw_digest id, bool with_snapshot, qw_error *err) {
    int file = 0;
    qw_header header;
    qw_file_info info;
    QW_TRY(qw_store_open_file(store, id, QW_SEGMENT, &file, &header, &info, err));
    uint64_t *anchors = qw_alloc(header.sections[QW_SECTION_ANCHORS].size, 1);
    qw_status st = qw_store_read_section(store, file, &header, QW_SECTION_ANCHORS, anchors, err);
    store->fs->close(store->fs, file);
    pthread_mutex_lock(&store->lock);
    if (st == QW_OK && !qw_index_find(&store->index, id)) {
        qw_node *node = qw_index_add(&store->index, &header, anchors);
        node->used_ns = qw_max(node->used_ns, info.modified_ns);
        qw_store_set_on_disk(store, node, QW_SEGMENT, true);
        qw_store_set_on_disk(store, node, QW_SNAPSHOT, with_snapshot);
    }
    pthread_mutex_unlock(&store->lock);
    free(anchors);
    return st;
}

/* Lets the disk work on many headers at once. */
static void prefetch_headers(qw_store *store, const found_id *ids, size_t count) {
    for (size_t i = 0; i < count; i++) {
        char *path = qw_store_part_path(store, ids[i].id, QW_SEGMENT);
        int file = 0;
        if (store->fs->open(store->fs, path, QW_OPEN_READ, &file) == 0) {
            store->fs->prefetch(store->fs, file, 0, 4 * QW_KIB);
            store->fs->close(store->fs, file);
        }
        free(path);
    }
}

/* Returns whether every header could be read. */
static bool learn_all(qw_store *store, const found_id *ids, size_t count) {
    bool complete = true;
    for (size_t i = 0; i < count; i++) {
        if (i % PREFETCH_FILES == 0)
            prefetch_headers(store, ids + i, qw_min(PREFETCH_FILES, count - i));
        qw_error err;
        qw_status st = qw_store_learn(store, ids[i].id, ids[i].parts & HAS_SNAPSHOT, &err);
        if (st != QW_OK && st != QW_UNSUPPORTED)
            qw_store_note_failure(store, ids[i].id, QW_SEGMENT, st, &err);
        complete &= st != QW_IO;
    }
    return complete;
}

void qw_store_scan(qw_store *store) {
    listing found = {0};
    int failure = store->fs->list(store->fs, store->config.dir, note_name, &found);
    bool complete = !failure || failure == ENOENT || failure == ENOTDIR;
    if (complete) {
        merge_ids(&found);
        measure_junk(store, &found.junk);
        pthread_mutex_lock(&store->lock);
        reconcile(store, &found);
        /* Only the owner writes, and not while it scans: these were left by a crash. */
        if (!store->may_change || store->config.mode != QW_STORE_SERVE) found.temporary.count = 0;
        pthread_mutex_unlock(&store->lock);
        complete = qw_store_remove_files(store, &found.temporary) == 0;
        complete &= learn_all(store, found.ids.items, found.ids.count);
    } else {
        qw_error why;
        qw_error_set(&why, "cannot list %s: %s", store->config.dir, strerror(failure));
        qw_store_complain(store, &why);
        free(found.junk.items);
    }
    pthread_mutex_lock(&store->lock);
    store->scan_failed = !complete;
    store->stats.unreadable_files += failure && failure != ENOENT;
    pthread_mutex_unlock(&store->lock);
    free(found.temporary.items);
    free(found.ids.items);
}
