/* Reply records, one small file each. They are not synced: one that a power cut tears fails its
 * checksum, and then counts as absent. */
#include <stdlib.h>

#include "base/clock.h"
#include "store/private.h"

#define BLOCK_BYTES (4 * QW_KIB) /* What the smallest file takes on disk. */
/* A use is written down at most this often, as a request reads the records of its whole history. */
#define TOUCH_AFTER_NS ((uint64_t)600 * QW_NS_PER_SECOND)

size_t qw_records_share(size_t cap_bytes) {
    return cap_bytes ? qw_min(cap_bytes / 16, QW_MAX_RECORD_BYTES) : QW_MAX_RECORD_BYTES;
}

size_t qw_store_record_bytes(qw_store *store) {
    qw_epoch epoch = qw_store_known_epoch(store);
    if (atomic_exchange(&store->records.epoch, epoch) != epoch)
        atomic_store(&store->records.bytes, 0); /* A clear removed them. */
    return atomic_load(&store->records.bytes);
}

static bool read_record(qw_folder *folder, qw_digest key, qw_buf *out) {
    qw_stored_file file = qw_record_file(key);
    qw_file_info info;
    if (qw_read_record_file(folder->dir, file.name, out, &info) != 0 ||
        !qw_record_is_intact(key, qw_buf_str(out)))
        return false;
    qw_buf_drop_front(out, sizeof(qw_digest));
    pthread_mutex_lock(&folder->lock);
    bool hidden = info.modified_ns < folder->hidden_until_ns;
    pthread_mutex_unlock(&folder->lock);
    if (info.modified_ns + TOUCH_AFTER_NS < qw_wall_ns() && qw_folder_may_change(folder))
        qw_dir_touch(folder->dir, file.name, qw_wall_ns());
    return !hidden;
}

bool qw_store_get_record(qw_store *store, qw_digest key, qw_buf *out) {
    for (size_t i = 0; i < store->folder_count; i++)
        if (read_record(&store->folders[i], key, out)) return true;
    return false;
}

static bool write_record(qw_store *store, qw_epoch epoch, qw_digest key, qw_str value) {
    if (qw_dir_make_dir(store->own->dir, QW_RECORDS_DIR) != 0) return false;
    uint64_t now_ns = qw_folder_timestamp(store->own);
    qw_digest checksum = qw_record_checksum(key, value);
    qw_buf contents = {0};
    qw_buf_append(&contents, (qw_str){(const char *)&checksum, sizeof checksum});
    qw_buf_append(&contents, value);
    qw_new_file file = qw_new_file_begin(
        store, epoch, qw_record_temporary_file(key, (uint32_t)now_ns), qw_record_file(key));
    qw_new_file_append(&file, contents.data, contents.size);
    qw_buf_free(&contents);
    /* A clear leaves an empty file alone, as it cannot tell whose it is. So check once more, now
     * that a clear would recognise this one. */
    if (qw_store_check_epoch(store, epoch) != 0) {
        qw_new_file_abort(&file);
        return false;
    }
    qw_dir_touch(store->own->dir, file.temporary.name, now_ns);
    return qw_new_file_commit(&file) == 0;
}

void qw_store_put_record(qw_store *store, qw_epoch epoch, qw_digest key, qw_str bytes) {
    size_t share = qw_records_share(qw_folder_stats(store->own).limits.max_bytes);
    if (bytes.size > share / 2 || epoch != qw_store_known_epoch(store) ||
        !qw_store_is_attached(store) || !write_record(store, epoch, key, bytes))
        return;
    /* A record that replaced another is counted twice until the next trim. */
    size_t added = qw_round_up(bytes.size + sizeof(qw_digest), BLOCK_BYTES);
    bool over = qw_store_record_bytes(store) + added > share;
    atomic_fetch_add(&store->records.bytes, added);
    if (over) qw_store_trim_records(store, share - share / 4);
}

/* Its bytes are still counted until the next trim. */
void qw_store_remove_record(qw_store *store, qw_digest key) {
    if (qw_folder_may_change(store->own))
        qw_remove_record_file(store->own->dir, qw_record_file(key).name);
}

typedef struct {
    uint64_t used_ns;
    qw_stored_file file;
} record;

static int oldest_first(const void *a, const void *b) {
    return qw_compare(((const record *)a)->used_ns, ((const record *)b)->used_ns);
}

void qw_store_trim_records(qw_store *store, size_t max_bytes) {
    qw_dir dir = store->own->dir;
    qw_stored_files files = {0};
    bool listed = qw_list_record_files(dir, &files) == 0;
    record *records = qw_alloc(files.count, sizeof *records);
    size_t count = 0;
    size_t bytes = 0;
    for (size_t i = 0; i < files.count; i++) {
        qw_file_info info;
        if (qw_dir_stat(dir, files.items[i].name, &info) != 0) continue;
        records[count] = (record){info.modified_ns, files.items[i]};
        bytes += records[count++].file.bytes = qw_round_up(info.size, BLOCK_BYTES);
    }
    qsort(records, count, sizeof *records, oldest_first);
    bool may_change = qw_folder_may_change(store->own);
    for (size_t i = 0; i < count && bytes > max_bytes && may_change; i++)
        if (qw_remove_record_file(dir, records[i].file.name) == 0) bytes -= records[i].file.bytes;
    if (listed) {
        atomic_store(&store->records.epoch, qw_store_known_epoch(store));
        atomic_store(&store->records.bytes, bytes);
    }
    free(records);
    free(files.items);
}
