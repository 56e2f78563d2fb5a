/* store.h: a tree of immutable checkpoints on disk. It knows tokens and opaque bytes, and nothing
 * of models. Any thread may make any call, except open and close.
 *
 * Invariants:
 *  1. After a crash a file is whole or absent.
 *  2. A read that succeeds has verified every byte that it delivered.
 *  3. Disk failures are logged and retried later. The caller never has to handle one.
 *  4. Once a clear has returned, in any process, no write from an earlier epoch is on disk.
 *
 * A call marked "No I/O" neither touches the disk nor waits for it. */
#pragma once
#include "base/async_checksum.h"
#include "base/fs.h"
#include "store/format.h"

typedef struct qw_store qw_store;

typedef struct {
    size_t max_bytes; /* Over all namespaces; 0 for no cap. */
    double low_water; /* The share of the cap that eviction leaves. */
} qw_store_limits;

typedef enum {
    QW_STORE_SERVE,    /* Locks the folder, or is read-only while another process has the lock. */
    QW_STORE_MAINTAIN, /* Takes no lock and only removes files, which is safe beside a server. */
    QW_STORE_INSPECT,  /* Changes nothing. */
} qw_store_mode;

/* The checkpoints of one model. Its keys have the first word of the id as their seed. */
typedef struct {
    qw_digest id;
    const char *model; /* Borrowed until close. Listings show it. */
} qw_namespace;

enum { QW_MAX_NAMESPACES = 8 };

typedef struct {
    const qw_fs *fs; /* Borrowed until close. */
    const char *dir;
    qw_store_mode mode;
    qw_store_limits limits;
    /* For QW_STORE_SERVE: */
    qw_namespace namespaces[QW_MAX_NAMESPACES]; /* Those that are read and written. */
    size_t namespace_count;
    const char *const *read_dirs; /* The folders of other workers (peers); never changed. */
    size_t read_dir_count;
    size_t queue_bytes;   /* An empty write queue takes one checkpoint of any size. */
    double retry_seconds; /* Between tries of a disk that failed. */
} qw_store_config;

/* Never fails: a folder that cannot be used gives an empty store, which keeps trying. */
qw_store *qw_store_open(const qw_store_config *config);
void qw_store_close(qw_store *store); /* Writes what is queued first. Accepts NULL. */

/* Call before each request. It notices a folder that was cleared, removed, replaced or unlocked,
 * and offers files that could not be read again. `now` skips the wait after a disk failure. */
void qw_store_refresh(qw_store *store, bool now);

/* --- Clearing --- */

/* Grows with every clear, and is never 0. A request takes the epoch before it reads anything that
 * is cached, and all that is computed for it carries that number. The store refuses writes from an
 * earlier epoch; callers drop what they hold in memory. A NULL store is always in epoch 1. */
typedef uint64_t qw_epoch;

/* Checks the folder, so it sees a clear by any process. */
qw_epoch qw_store_epoch(qw_store *store);
/* The latest epoch that any thread has seen. No I/O. */
qw_epoch qw_store_known_epoch(qw_store *store);

/* Removes the checkpoints and reply records of every namespace, with temporary and quarantined
 * files, and nothing else. This store's epoch advances even if that fails. */
QW_MUST_USE qw_status qw_store_clear(qw_store *store, qw_error *err);

/* Removes the checkpoints that contain or follow the whole opening, and those within it that end
 * beyond `shared_bytes` and lead nowhere else. No write of that text may be under way. */
QW_MUST_USE qw_status qw_store_forget(qw_store *store, const qw_key *opening, size_t shared_bytes,
                                      qw_error *err);

/* --- Finding. It covers the write queue and the peers too. --- */

/* Indexes what the peers have written since the last scan. */
void qw_store_rescan_peers(qw_store *store);

typedef struct {
    qw_digest id;
    size_t first_token, end_token; /* In the stored tokens, which need not be the prompt's. */
    size_t first_byte, end_byte;   /* In the key. */
    size_t segment_bytes, snapshot_bytes; /* The latter is 0 without a snapshot. */
    qw_save_kind kind;
    bool continued; /* See QW_FLAG_CONTINUED. */
} qw_checkpoint;

/* From a root down; each is the child of the one before. */
typedef QW_ARRAY(qw_checkpoint) qw_path;

/* Sets `path` to the deepest checkpoint with a snapshot that, by its hash, covers more than `least`
 * and at most `most` whole tokens of the prompt. Empty if there is none. No I/O. */
void qw_store_find(qw_store *store, const qw_key *prompt, size_t least, size_t most, qw_path *path);

/* The checkpoint that matches the prompt furthest and then diverges, if there is one. No I/O. */
QW_MUST_USE bool qw_store_find_nearest(qw_store *store, const qw_key *prompt, qw_checkpoint *out);

/* Keeps qw_store_find from offering this checkpoint until the next refresh. No I/O. */
void qw_store_avoid(qw_store *store, qw_digest id);

/* Cuts the path at the first checkpoint that has left the index, and updates the others. No I/O. */
void qw_store_update_path(qw_store *store, qw_path *path);
/* The same, after checking that the path's files still exist. */
void qw_store_check_path(qw_store *store, qw_path *path);

/* Records a use, for the order of eviction. No I/O. */
void qw_store_touch(qw_store *store, qw_digest id);

/* Replaces the owner's pins. Eviction spares pinned and queued checkpoints, and their ancestors. No
 * I/O. */
void qw_store_set_pins(qw_store *store, const void *owner, const qw_digest *ids, size_t count);

/* --- Reading. After a failure qw_store_find no longer offers the file at fault. --- */

/* A hint that these segments will be read. It prefetches their headers and tokens together. */
void qw_store_expect(qw_store *store, const qw_checkpoint *segments, size_t count);

/* Appends a checkpoint's own tokens to the key, or nothing after a failure. */
QW_MUST_USE qw_status qw_store_read_key(qw_store *store, const qw_checkpoint *checkpoint,
                                        qw_key *key, qw_error *err);

/* Part of a payload section: a multiple of its unit, unless the section ends with it. */
typedef struct {
    uint32_t tag;
    size_t offset, size;
    const void *data;
} qw_slice;

typedef void qw_slice_fn(void *context, const qw_slice *slice);

/* Streams the payloads of `count` segments and then of one snapshot to `take`, on the caller's
 * thread, while another thread reads. Slices arrive before their file's checksum is known: after a
 * failure only those of the first *verified segments can be trusted. */
QW_MUST_USE qw_status qw_store_restore(qw_store *store, const qw_checkpoint *segments, size_t count,
                                       qw_digest snapshot, qw_slice_fn *take, void *context,
                                       size_t *verified, qw_error *err);

/* --- Writing: begin, fill the payloads, then commit or abort. --- */

/* One section of a file. */
typedef struct {
    uint32_t tag, unit_bytes;
    size_t size;
    /* Set by qw_store_begin_write. The caller fills `bytes`. */
    qw_pages bytes;
    qw_async_checksum *checksum_job;
    size_t filled;
} qw_payload;

/* Optional: says that the first `size` bytes are final, so that their checksum can start. */
void qw_payload_filled(qw_payload *payload, size_t size);

typedef struct {
    qw_payload items[QW_MAX_SECTIONS]; /* A segment has room for QW_FIRST_PAYLOAD fewer. */
    size_t count;
} qw_payloads;

typedef struct {
    qw_epoch epoch;              /* In which the payloads were computed. */
    const qw_checkpoint *parent; /* NULL at token 0. Like the key, it is only read by the commit. */
    const qw_key *key;
    size_t end_token;
    qw_save_kind kind;
    bool continued;
    qw_payloads payloads[2]; /* By qw_part. With none for QW_SNAPSHOT, there is no snapshot. */
    /* The snapshot enters the id but is not kept, as if it had been evicted. Committing the same
     * bits again without this writes only the snapshot. */
    bool omit_snapshot;
} qw_checkpoint_write;

/* Whether this process may write, and its last write worked. It takes no lock. */
bool qw_store_is_healthy(qw_store *store);
/* Whether a write is worth making: the store is healthy, or a retry is due. No I/O. */
bool qw_store_accepts(qw_store *store);

/* Blocks until the queue has room, reserves it, and allocates the payloads. A thread must end one
 * write before it begins another, or it may wait for itself.
 * QW_CANCELLED if the epoch is over. */
QW_MUST_USE qw_status qw_store_begin_write(qw_store *store, qw_checkpoint_write *write,
                                           qw_error *err);
/* Takes the payloads and queues the checkpoint, which can be found and read at once. Returns false,
 * and keeps nothing, if the epoch is over. No I/O. */
QW_MUST_USE bool qw_store_commit_write(qw_store *store, qw_checkpoint_write *write,
                                       qw_checkpoint *out);
void qw_store_abort_write(qw_store *store, qw_checkpoint_write *write);

/* Blocks until all that was committed is written. */
void qw_store_flush(qw_store *store);
/* Also frees the buffers that were kept for the next write. */
void qw_store_rest(qw_store *store);

/* Removes a checkpoint of kind QW_SAVE_PARKED, unless it has children. No I/O. */
void qw_store_unpark(qw_store *store, qw_digest id);

/* --- Reply records: small values by key, beside the checkpoints. A power cut may lose one, and
 * the least recently used go when they outgrow their share of the cap. --- */

/* Does nothing if the epoch is over. */
void qw_store_put_record(qw_store *store, qw_epoch epoch, qw_digest key, qw_str bytes);
QW_MUST_USE bool qw_store_get_record(qw_store *store, qw_digest key, qw_buf *out);
/* From our own folder. */
void qw_store_remove_record(qw_store *store, qw_digest key);

/* --- Maintenance --- */

typedef struct {
    qw_store_limits limits;
    size_t checkpoints;
    size_t held_bytes; /* Without the reply records. */
    size_t record_bytes;
    size_t junk_files; /* Quarantined, or snapshots without a segment. Part of held_bytes. */
    size_t written_bytes, evicted_bytes, quarantined_bytes; /* Since the store was opened. */
    size_t damaged_files, unreadable_files;                 /* Likewise. */
    bool writable;
} qw_store_stats;

qw_store_stats qw_store_get_stats(qw_store *store); /* No I/O. */

/* Evicts at once if the store is above the new cap. */
void qw_store_set_limits(qw_store *store, qw_store_limits limits);

/* Removes junk and unreachable checkpoints, and then evicts down to the low-water mark. */
void qw_store_prune(qw_store *store);

/* Removes every checkpoint of a namespace. */
void qw_store_remove_namespace(qw_store *store, qw_digest id);

/* Reads every file, and quarantines the bad ones. The findings are in the stats. */
void qw_store_verify(qw_store *store, qw_progress progress);

typedef struct {
    qw_description about;
    size_t segment_bytes, snapshot_bytes; /* The latter is 0 without a snapshot. */
    uint64_t used_ns;
} qw_listing;

/* Every checkpoint, in no order. The caller frees the array. */
qw_listing *qw_store_list(qw_store *store, size_t *count);
