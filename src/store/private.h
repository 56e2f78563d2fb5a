/* private.h: what the files of the store share. */
#pragma once
#include <pthread.h>

#include "store/index.h"
#include "store/store.h"

/* A checkpoint's bytes on their way to the disk. */
typedef struct qw_pending {
    struct qw_pending *next;
    size_t references; /* The queue's, and one per reader. */
    size_t payload_bytes;
    qw_header headers[2]; /* By qw_part. */
    void *sections[2][QW_MAX_SECTIONS];
    qw_pages payloads[2];
    void *extras[2];
} qw_pending;

typedef struct {
    char name[48];
    size_t bytes;
} qw_stored_file;

typedef QW_ARRAY(qw_stored_file) qw_stored_files;

struct qw_store {
    qw_store_config config; /* Constant but for `limits`, which `lock` guards. */
    const qw_fs *fs;
    QW_ARRAY(qw_store *) peers; /* Constant. */

    /* Held while files are written, evicted or listed, and guards the two fields below.
     * Taken before `lock`. */
    pthread_mutex_t disk_lock;
    int lock_file;
    bool has_lock_file;

    /* Guards everything below, and is never held during a call of `fs`. */
    pthread_mutex_t lock;
    pthread_cond_t queue_changed;
    qw_index index;
    qw_stored_files junk;
    QW_ARRAY(qw_digest) pins;
    qw_store_stats stats; /* Only the byte and file counters are kept up to date. */
    uint64_t epoch;
    uint64_t last_stamp_ns;

    bool may_change; /* We own the folder, or maintain it. */
    uint64_t lock_identity;
    bool scan_failed, write_failed;
    double next_attach, next_write; /* When a retry is due. */
    qw_error last_complaint;

    qw_pending *queue, **queue_end;
    size_t queued_bytes;
    qw_pages spare[2]; /* By qw_part. Fresh memory would cost more than filling it does. */
    bool closing, has_writer;
    pthread_t writer;
};

/* The store itself, and then its peers. */
static inline size_t qw_store_members(const qw_store *store) {
    return 1 + store->peers.count;
}

static inline qw_store *qw_store_member(qw_store *store, size_t index) {
    return index ? store->peers.items[index - 1] : store;
}

/* Needs `lock`. */
static inline bool qw_store_can_read(const qw_store *store, const qw_node *node, qw_part part) {
    return (node->pending || node->avoided[part] != store->epoch) &&
           qw_digest_equal(node->about.namespace_id, store->config.namespace_id);
}

/* peers.c */
void qw_store_open_peers(qw_store *store, const char *const *dirs, size_t count);
/* The first member that offers this file, or else the store itself. */
qw_store *qw_store_holder(qw_store *store, qw_digest id, qw_part part);
/* Needs `disk_lock`. QW_CANCELLED if a peer's file could not be read. */
QW_MUST_USE qw_status qw_store_copy_ancestors(qw_store *store, const qw_description *child,
                                              qw_error *err);

/* new_file.c. After a failure the rest does nothing, and the end returns its errno.
 * A zeroed one may be ended, without `keep`. */
typedef struct {
    const qw_fs *fs;
    char *path, *temporary;
    int file, failure;
    bool opened;
} qw_new_file;

qw_new_file qw_new_file_begin(qw_store *store, const qw_header *header, qw_part part);
void qw_new_file_append(qw_new_file *file, const void *data, size_t size);
int qw_new_file_end(qw_new_file *file, bool keep, uint64_t used_ns);

/* store.c */
qw_stored_file qw_store_file(qw_digest id, qw_part part, size_t bytes);
/* The caller frees these two. */
char *qw_store_path(const qw_store *store, const char *name);
char *qw_store_part_path(const qw_store *store, qw_digest id, qw_part part);
/* These four need `lock`. */
void qw_store_set_on_disk(qw_store *store, qw_node *node, qw_part part, bool on_disk);
/* Forgets a part. Losing the segment frees the node, unless it is about to be written. */
void qw_store_forget(qw_store *store, qw_node *node, qw_part part);
/* Frees the node and adds its files to `doomed`. */
void qw_store_drop(qw_store *store, qw_node *node, qw_stored_files *doomed);
uint64_t qw_store_stamp(qw_store *store); /* The time, and never the same twice. */
/* Removes the files and frees the list. Returns the first errno, or 0. */
int qw_store_remove_files(qw_store *store, qw_stored_files *files);
/* Logs a warning, unless it is the same as the last one. */
void qw_store_complain(qw_store *store, const qw_error *what);
qw_checkpoint qw_node_checkpoint(const qw_node *node);

/* folder.c; these need `disk_lock`. */
void qw_store_attach(qw_store *store);
bool qw_store_still_attached(qw_store *store); /* Needs neither lock. */
void qw_store_scan(qw_store *store);
/* Adds a segment that is in the folder to the index. */
QW_MUST_USE qw_status qw_store_learn(qw_store *store, qw_digest id, bool with_snapshot,
                                     qw_error *err);

/* read.c */
/* Opens a file and checks its header and size. The caller closes *file on success. */
QW_MUST_USE qw_status qw_store_open_file(qw_store *store, qw_digest id, qw_part part, int *file,
                                         qw_header *header, qw_file_info *info, qw_error *err);
/* Reads a whole section into `out` and checks it. */
QW_MUST_USE qw_status qw_store_read_section(qw_store *store, int file, const qw_header *header,
                                            size_t index, void *out, qw_error *err);
/* Acts on the outcome of a read: forgets what is missing, quarantines what is bad, and avoids what
 * could not be read. */
void qw_store_note_failure(qw_store *store, qw_digest id, qw_part part, qw_status status,
                           qw_error *err);

/* write.c */
void *qw_store_run_writer(void *store);
void qw_pending_release(qw_store *store, qw_pending *pending);

/* notes.c */
size_t qw_store_note_share(size_t cap_bytes);
/* Counts the notes, and removes the least recently used if they take more than `max_bytes`. */
void qw_store_trim_notes(qw_store *store, size_t max_bytes);

/* evict.c; needs `disk_lock`. Makes room for `incoming` bytes, or says why it cannot. */
QW_MUST_USE qw_status qw_store_make_room(qw_store *store, size_t incoming, qw_error *err);
