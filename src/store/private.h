/* private.h: the store's struct, and the calls between its files.
 *
 * A file only calls those before it: format, key, index, files, pending, folder, read, scan, clear,
 * lock, new_file, records, evict, forget, peers, queue, writer, find, restore, store. */
#pragma once
#include "store/folder.h"

/* clear.c writes it. */
typedef struct {
    pthread_mutex_t lock; /* Held from reading the marker until the epoch has followed it. */
    uint64_t cleared_ns;  /* The marker's modification time, as last seen. */
} qw_clear_state;

/* lock.c writes it, under the folder's disk_lock. */
typedef struct {
    bool is_open;
    int file;
    _Atomic uint64_t identity;
    _Atomic double next_try;
} qw_lock_file;

/* records.c writes it. */
typedef struct {
    atomic_size_t bytes;
    _Atomic qw_epoch epoch; /* In which they were counted. */
} qw_records;

typedef struct {
    qw_pending *files[2]; /* By qw_part. One of them may be NULL. */
    qw_epoch epoch;
} qw_queued_write;

typedef QW_ARRAY(qw_queued_write) qw_queued_writes;

typedef QW_ARRAY(qw_digest) qw_digests;

/* Small jobs that are left to the writer's thread, so that their callers do no I/O. */
typedef struct {
    qw_digests touched;
    qw_stored_files removals;
    bool attach;
} qw_chores;

/* queue.c writes it, under the folder's lock. */
typedef struct {
    pthread_cond_t changed;
    qw_queued_writes writes; /* Oldest first. */
    qw_chores chores;
    size_t used_bytes; /* Of payloads: reserved, queued or being written. */
    bool busy;         /* The writer has taken work and not finished it. */
    bool closing;
    atomic_bool write_failed; /* May be read without the lock. */
    double next_try;
    qw_buffer_pool pool;
} qw_write_queue;

/* store.c writes the fields that are not named above, and only while it opens the store. */
struct qw_store {
    qw_store_config config; /* The current limits are in own->stats. */
    qw_folder *own;
    qw_folder *folders; /* Our own, and then the peers'. */
    size_t folder_count;
    qw_clear_state clear;
    qw_lock_file lock_file;
    qw_records records;
    qw_write_queue queue;
    bool has_writer;
    pthread_t writer;
};

static inline const qw_namespace *qw_namespace_of_key(const qw_store *store, const qw_key *key) {
    const qw_namespace *at = store->config.namespaces;
    const qw_namespace *end = at + store->config.namespace_count;
    while (at + 1 < end && at->id.words[0] != key->points.items[0].hash) at++;
    return at;
}

/* --- read.c --- */

/* The first folder that offers this file, or else our own. */
qw_folder *qw_store_folder_with(qw_store *store, qw_digest id, qw_part part);

/* Reads and checks a segment's header and anchors. The caller frees *anchors, even on failure. */
QW_MUST_USE qw_status qw_read_segment_head(qw_dir dir, qw_digest id, qw_header *header,
                                           uint64_t **anchors, qw_file_info *info, qw_error *err);

/* Any of the functions may be NULL. */
typedef struct {
    void (*opened)(void *context, const qw_header *header); /* Once the header is verified. */
    void *(*get_buffer)(void *context, size_t size);        /* For the next slice; may give NULL. */
    qw_slice_fn *filled;
    void *context;
    bool alternates; /* get_buffer never gives the same buffer twice in a row. */
} qw_slice_sink;

/* Streams and verifies a range of a file's sections, from memory if it is pending. On a failure it
 * has already called qw_folder_read_failed. */
QW_MUST_USE qw_status qw_store_stream(qw_store *store, qw_digest id, qw_part part,
                                      size_t first_section, size_t end_section,
                                      const qw_slice_sink *sink, qw_error *err);

/* --- scan.c. The caller holds the folder's disk_lock. --- */

/* Brings the index into line with the files. */
void qw_folder_scan(qw_folder *folder);
/* Indexes one segment that is on disk. */
QW_MUST_USE qw_status qw_folder_index_file(qw_folder *folder, qw_digest id, bool with_snapshot,
                                           qw_error *err);

/* --- clear.c --- */

void qw_clear_state_init(qw_clear_state *state);
void qw_clear_state_free(qw_clear_state *state);
/* Empties the folder, and makes every process that uses it start a new epoch. 0 or an errno. */
QW_MUST_USE int qw_clear_folder(qw_dir dir);
/* Completes a clear that has begun, in case its process was killed. 0 or an errno. */
int qw_finish_clear(qw_dir dir);
/* Returns 0 if data from `epoch` may go into a temporary file that already exists. ECANCELED if
 * the epoch is over or a clear is running, and another errno if that cannot be told. */
QW_MUST_USE int qw_store_check_epoch(qw_store *store, qw_epoch epoch);

/* --- lock.c --- */

/* Whether the folder's lock file is the one that we hold. */
bool qw_store_is_attached(qw_store *store);
/* Takes the lock file unless we hold it, and scans the folder. The caller holds disk_lock. */
void qw_store_attach(qw_store *store);
/* The same if it is needed and due, or needed and `now`. It takes disk_lock. */
void qw_store_attach_if_needed(qw_store *store, bool now);
void qw_store_detach(qw_store *store);

/* --- new_file.c --- */

/* After a failure the other calls do nothing, and commit returns the errno. */
typedef struct {
    qw_store *store;
    qw_epoch epoch;
    qw_stored_file temporary, final;
    int file, failure;
    bool is_open;
} qw_new_file;

qw_new_file qw_new_file_begin(qw_store *store, qw_epoch epoch, qw_stored_file temporary,
                              qw_stored_file final);
/* Begins a segment or a snapshot, and writes its header. */
qw_new_file qw_new_checkpoint_file(qw_store *store, qw_epoch epoch, const qw_header *header,
                                   qw_part part);
void qw_new_file_append(qw_new_file *file, const void *data, size_t size);
/* Sets the modification time, and waits until the bytes are on the disk. */
void qw_new_file_sync(qw_new_file *file, uint64_t modified_ns);
/* Gives the file its final name. ECANCELED if a clear came first. */
QW_MUST_USE int qw_new_file_commit(qw_new_file *file);
void qw_new_file_abort(qw_new_file *file); /* Accepts a zeroed one. */
/* The status for 0 or an errno of these calls. */
qw_status qw_write_status(int failure, qw_error *err);

/* --- records.c --- */

/* The part of the cap that reply records may take. */
size_t qw_records_share(size_t cap_bytes);
size_t qw_store_record_bytes(qw_store *store);
/* Counts the records, and removes the least recently used while they exceed `max_bytes`. */
void qw_store_trim_records(qw_store *store, size_t max_bytes);

/* --- evict.c --- */

/* Makes room for `incoming` bytes, or says why it cannot. The caller holds disk_lock. */
QW_MUST_USE qw_status qw_folder_make_room(qw_folder *folder, size_t incoming, qw_error *err);

/* --- peers.c --- */

/* Copies the segments above `child` that only peers have. The caller holds disk_lock.
 * QW_CANCELLED if a peer's file could not be read. */
QW_MUST_USE qw_status qw_store_copy_ancestors(qw_store *store, qw_epoch epoch,
                                              const qw_description *child, qw_error *err);

/* --- queue.c --- */

void qw_queue_init(qw_write_queue *queue);
void qw_queue_free(qw_write_queue *queue);
/* Makes qw_queue_take return false once all is written. */
void qw_queue_close(qw_store *store);
/* Ends the wait that follows a failed write. */
void qw_queue_retry_now(qw_store *store);

/* Blocks until there are chores or a write; without a write both its files are NULL. The caller
 * frees the chores' arrays, and then calls qw_queue_finish. */
QW_MUST_USE bool qw_queue_take(qw_store *store, qw_chores *chores, qw_queued_write *write);
/* QW_CANCELLED says that nothing had to be written, and nothing about the disk. */
void qw_queue_finish(qw_store *store, const qw_queued_write *write, qw_status outcome,
                     qw_error *err);

/* The node of a pending file, unless it was cleared or unparked since. Needs the folder's lock. */
qw_node *qw_queue_node_of(const qw_store *store, const qw_pending *file);

/* --- writer.c --- */

void *qw_store_run_writer(void *store);
