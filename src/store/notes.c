/* Notes: one small file each, a checksum and then the caller's bytes. They are not synced: one that
 * a power cut tears fails its checksum, and then counts as absent. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "store/private.h"

#define NOTES_DIR "notes"
#define MAX_SHARE_BYTES (64 * QW_MIB)
#define BLOCK_BYTES (4 * QW_KIB) /* What the smallest file takes on disk. */
/* A use is recorded at most this often, as every request reads the notes of its whole history. */
#define TOUCH_AFTER_NS ((uint64_t)600 * QW_NS_PER_SECOND)

size_t qw_store_note_share(size_t cap_bytes) {
    return cap_bytes ? qw_min(cap_bytes / 16, MAX_SHARE_BYTES) : MAX_SHARE_BYTES;
}

static char *note_path(const qw_store *store, const char *name) {
    return qw_format("%s/" NOTES_DIR "/%s", store->config.dir, name);
}

static bool read_note(qw_store *store, qw_digest key, qw_buf *out) {
    const qw_fs *fs = store->fs;
    char *path = note_path(store, qw_digest_hex(key).text);
    qw_file_info info;
    qw_digest checksum;
    int file = 0;
    bool found = fs->stat(fs, path, &info) == 0 && info.size >= sizeof checksum &&
                 info.size <= MAX_SHARE_BYTES && fs->open(fs, path, QW_OPEN_READ, &file) == 0;
    if (found) {
        size_t size = info.size - sizeof checksum;
        qw_buf_truncate(out, 0);
        found = fs->read(fs, file, 0, &checksum, sizeof checksum) == 0 &&
                fs->read(fs, file, sizeof checksum, qw_buf_extend(out, size), size) == 0 &&
                qw_digest_equal(qw_checksum(out->data, size, key.words[0]), checksum);
        fs->close(fs, file);
    }
    if (found && info.modified_ns + TOUCH_AFTER_NS < qw_wall_ns() &&
        qw_store_get_stats(store).writable)
        fs->touch(fs, path, qw_wall_ns());
    free(path);
    return found;
}

bool qw_store_get_note(qw_store *store, qw_digest key, qw_buf *out) {
    for (size_t i = 0; i < qw_store_members(store); i++)
        if (read_note(qw_store_member(store, i), key, out)) return true;
    return false;
}

static bool write_note(const qw_store *store, qw_digest key, qw_str bytes, uint64_t stamp) {
    const qw_fs *fs = store->fs;
    char *dir = note_path(store, "");
    char *path = note_path(store, qw_digest_hex(key).text);
    char *temporary = qw_format("%s.%08x", path, (unsigned)stamp);
    qw_digest checksum = qw_checksum(bytes.data, bytes.size, key.words[0]);
    int file = 0;
    bool written =
        fs->make_dir(fs, dir) == 0 && fs->open(fs, temporary, QW_OPEN_REPLACE, &file) == 0;
    if (written) {
        written = fs->append(fs, file, &checksum, sizeof checksum) == 0 &&
                  fs->append(fs, file, bytes.data, bytes.size) == 0;
        fs->close(fs, file);
        written = written && fs->rename(fs, temporary, path) == 0;
        if (!written) fs->remove(fs, temporary);
    }
    free(temporary);
    free(path);
    free(dir);
    return written;
}

void qw_store_put_note(qw_store *store, qw_digest key, qw_str bytes) {
    pthread_mutex_lock(&store->lock);
    uint64_t stamp = qw_store_stamp(store);
    size_t share = qw_store_note_share(store->config.limits.max_bytes);
    pthread_mutex_unlock(&store->lock);
    if (bytes.size > share / 2 || !qw_store_still_attached(store) ||
        !write_note(store, key, bytes, stamp))
        return;
    pthread_mutex_lock(&store->lock);
    /* A note that replaced another is counted twice until the next trim. */
    store->stats.note_bytes += qw_round_up(bytes.size + sizeof(qw_digest), BLOCK_BYTES);
    bool over = store->stats.note_bytes > share;
    pthread_mutex_unlock(&store->lock);
    if (over) qw_store_trim_notes(store, share - share / 4);
}

typedef struct {
    uint64_t used_ns;
    qw_stored_file file;
} note;

typedef struct {
    const qw_store *store;
    QW_ARRAY(note) notes;
    size_t bytes;
} note_list;

static void list_note(void *context, const char *name) {
    note_list *list = context;
    note found = {0};
    qw_digest key;
    if (!qw_digest_parse(name, &key) ||
        (size_t)snprintf(found.file.name, sizeof found.file.name, NOTES_DIR "/%s", name) >=
            sizeof found.file.name)
        return;
    char *path = note_path(list->store, name);
    qw_file_info info;
    if (list->store->fs->stat(list->store->fs, path, &info) == 0) {
        found.used_ns = info.modified_ns;
        list->bytes += found.file.bytes = qw_round_up(qw_max(info.size, 1), BLOCK_BYTES);
        QW_PUSH(&list->notes, found);
    }
    free(path);
}

static int oldest_first(const void *a, const void *b) {
    return qw_compare(((const note *)a)->used_ns, ((const note *)b)->used_ns);
}

void qw_store_trim_notes(qw_store *store, size_t max_bytes) {
    note_list list = {.store = store};
    QW_RESERVE(&list.notes, 0);
    char *dir = note_path(store, "");
    store->fs->list(store->fs, dir, list_note, &list);
    free(dir);
    qsort(list.notes.items, list.notes.count, sizeof(note), oldest_first);
    qw_stored_files doomed = {0};
    pthread_mutex_lock(&store->lock);
    for (size_t i = 0; i < list.notes.count && list.bytes > max_bytes && store->may_change; i++) {
        QW_PUSH(&doomed, list.notes.items[i].file);
        list.bytes -= list.notes.items[i].file.bytes;
    }
    store->stats.note_bytes = list.bytes;
    pthread_mutex_unlock(&store->lock);
    qw_store_remove_files(store, &doomed);
    free(list.notes.items);
}
