/* store.h: a tree of immutable checkpoints on disk. It knows tokens and opaque bytes, and nothing
 * of models. Thread-safe, with one thread at a time calling qw_store_put.
 *
 * Invariants:
 *  1. After a crash a file is whole or absent.
 *  2. A read that succeeds has checked every byte that it delivered.
 *  3. Trouble with the disk is logged and tried again later. It is never the caller's problem. */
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
    QW_STORE_SERVE,    /* Locks the folder, or reads only while another process holds it. */
    QW_STORE_MAINTAIN, /* Takes no lock and only removes files, which a server tolerates. */
    QW_STORE_INSPECT,  /* Changes nothing. */
} qw_store_mode;

typedef struct {
    const qw_fs *fs; /* Borrowed until close. */
    const char *dir;
    qw_store_mode mode;
    qw_store_limits limits;
    /* For QW_STORE_SERVE: */
    qw_digest namespace_id;
    const char *model;
    const char *const *read_dirs; /* Other workers' folders, which are never changed. */
    size_t read_dir_count;
    size_t queue_bytes;   /* One checkpoint is admitted whatever its size. */
    double retry_seconds; /* Between tries of a disk that failed. */
} qw_store_config;

/* Never fails: a folder that cannot be used is an empty store that accepts nothing, for now. */
qw_store *qw_store_open(const qw_store_config *config);
void qw_store_close(qw_store *store); /* Writes what is queued first. Accepts NULL. */

/* Call before each request. It notices a folder that was removed, replaced or unlocked, and gives
 * files that could not be read another chance. `now` tries a failed disk without waiting. */
void qw_store_refresh(qw_store *store, bool now);

/* --- Finding and reading cover the other workers' folders too. --- */

/* Notices what those have written since. */
void qw_store_rescan_peers(qw_store *store);

typedef struct {
    qw_digest id;
    size_t first_token, end_token;        /* In its own tokens, which need not be the prompt's. */
    size_t first_byte, end_byte;          /* In the key. */
    size_t segment_bytes, snapshot_bytes; /* The latter is 0 without a snapshot. */
    qw_save_kind kind;
    bool continued;
} qw_checkpoint;

/* From a root down; each is the child of the one before. */
typedef QW_ARRAY(qw_checkpoint) qw_path;

/* Sets `path` to the deepest checkpoint with a snapshot whose hash says that it covers more than
 * `least` and at most `most` whole tokens of the prompt. Empty if there is none. */
void qw_store_find(qw_store *store, const qw_key *prompt, size_t least, size_t most, qw_path *path);

/* The checkpoint that follows the prompt furthest and then parts from it, if there is one. */
QW_MUST_USE bool qw_store_find_nearest(qw_store *store, const qw_key *prompt, qw_checkpoint *out);

/* Keeps qw_store_find from offering this checkpoint until the next refresh. */
void qw_store_avoid(qw_store *store, qw_digest id);

/* Cuts the path at the first checkpoint that is gone, and updates the others. */
void qw_store_check_path(qw_store *store, qw_path *path);

/* Records a use, for eviction. */
void qw_store_touch(qw_store *store, qw_digest id);

/* Replaces the set of checkpoints that eviction spares, together with their ancestors. */
void qw_store_pin(qw_store *store, const qw_digest *ids, size_t count);

/* --- Reading. After a failure qw_store_find offers something else. --- */

/* A hint that these segments will be read. It asks the disk for all their small parts at once. */
void qw_store_expect(qw_store *store, const qw_checkpoint *segments, size_t count);

/* Appends a checkpoint's own tokens. They are checked against the checksum, not the vocabulary. */
QW_MUST_USE qw_status qw_store_read_tokens(qw_store *store, qw_digest id, qw_tokens *out,
                                           qw_error *err);

/* Part of a payload section: a multiple of its unit, unless the section ends with it. */
typedef struct {
    uint32_t tag;
    size_t offset, size;
    const void *data;
} qw_slice;

typedef void qw_slice_fn(void *context, const qw_slice *slice);

/* Streams the payloads of `count` segments and then of one snapshot, reading ahead on a thread of
 * its own. Slices arrive before their file's checksum is known: only those of the first *verified
 * segments can be trusted after a failure. */
QW_MUST_USE qw_status qw_store_restore(qw_store *store, const qw_checkpoint *segments, size_t count,
                                       qw_digest snapshot, qw_slice_fn *take, void *context,
                                       size_t *verified, qw_error *err);

/* --- Writing --- */

typedef struct {
    uint32_t tag, unit_bytes;
    size_t size;
    /* Set by qw_store_prepare. */
    qw_pages bytes;
    qw_async_checksum *checksum_job;
    size_t filled;
} qw_payload;

/* Optional: says that the first `size` bytes are final, so their checksum need not wait for the
 * rest. */
void qw_payload_filled(qw_payload *payload, size_t size);

/* A small section after a file's payload. Tag 0 is none. */
typedef struct {
    uint32_t tag, unit_bytes;
    size_t size;
    void *data; /* From the heap; qw_store_put takes it. */
} qw_extra;

typedef struct {
    const qw_checkpoint *parent; /* NULL at token 0. */
    const qw_key *key;
    size_t end_token;
    qw_save_kind kind;
    bool continued;
    qw_payload rows;
    qw_payload state;   /* Tag 0 for a checkpoint without a snapshot. */
    qw_extra extras[2]; /* By qw_part. */
} qw_draft;

/* Whether the last write worked, and whether it is time to try one. */
bool qw_store_is_healthy(qw_store *store);
bool qw_store_accepts(qw_store *store);

/* Blocks until the queue has room for the draft, and then gives its payloads memory to fill. */
QW_MUST_USE qw_status qw_store_prepare(qw_store *store, qw_draft *draft, qw_error *err);

/* Must follow qw_store_prepare. Queues the checkpoint and takes its memory back. It can be found
 * and read at once. */
qw_checkpoint qw_store_put(qw_store *store, qw_draft *draft);

/* Blocks until the queue is empty. */
void qw_store_flush(qw_store *store);
/* Also frees the memory that is kept for the next checkpoint. */
void qw_store_rest(qw_store *store);

/* Removes a parked checkpoint, unless something was built on it. */
void qw_store_unpark(qw_store *store, qw_digest id);

/* --- Notes: small records that callers keep beside the checkpoints. A crash may lose one, and
 * the least recently used go when they outgrow their share of the cap. --- */

void qw_store_put_note(qw_store *store, qw_digest key, qw_str bytes);
QW_MUST_USE bool qw_store_get_note(qw_store *store, qw_digest key, qw_buf *out);

/* --- Upkeep --- */

typedef struct {
    qw_store_limits limits;
    size_t checkpoints;
    size_t held_bytes; /* Without the notes. */
    size_t note_bytes;
    size_t junk_files; /* Quarantined, or snapshots without a segment. Part of held_bytes. */
    size_t written_bytes, evicted_bytes, quarantined_bytes; /* Since the store was opened. */
    size_t damaged_files, unreadable_files;                 /* Likewise. */
    bool writable;
} qw_store_stats;

qw_store_stats qw_store_get_stats(qw_store *store);

/* Evicts at once if the store is above the new cap. */
void qw_store_set_limits(qw_store *store, qw_store_limits limits);

/* Removes junk and what nothing can match, and then evicts down to the low-water mark. */
void qw_store_prune(qw_store *store);

/* Removes every checkpoint and note of every namespace. */
QW_MUST_USE qw_status qw_store_clear(qw_store *store, qw_error *err);

/* Reads every file, quarantining the bad ones. The findings are in the stats. */
void qw_store_verify(qw_store *store, qw_progress progress);

typedef struct {
    qw_description about;
    size_t segment_bytes, snapshot_bytes; /* The latter is 0 without a snapshot. */
    uint64_t used_ns;
} qw_listing;

/* Every checkpoint, in no order. The caller frees the array. */
qw_listing *qw_store_list(qw_store *store, size_t *count);
