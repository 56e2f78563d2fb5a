/* index.h: the checkpoints in memory, found by id, by parent and by the hashes of their text.
 * Not thread-safe: the folder's lock guards it.
 *
 * A node names its parent by id and holds no pointer to it. A checkpoint whose parent is lost is
 * unreachable until the parent comes back or is computed again. */
#pragma once
#include "store/format.h"

typedef struct qw_node qw_node;

typedef struct qw_link {
    uint64_t key;
    qw_node *node;
    struct qw_link *next, **referrer; /* The latter is the pointer that leads to this link. */
} qw_link;

/* A chained hash table. Several links may have one key; the newest comes first. */
typedef struct {
    qw_link **buckets;
    size_t size, count;
} qw_table;

/* The part of a node that changes. folder.c writes it. The arrays are by qw_part. */
typedef struct {
    uint64_t used_ns;
    bool on_disk[2];
    struct qw_pending *pending[2]; /* The file, while it waits in memory to be written. */
    /* The folder's count of refreshes when the file could not be read, and when the caller asked
     * to avoid the checkpoint. */
    uint64_t unreadable_in[2], avoided_in;
} qw_node_state;

struct qw_node {
    qw_description about;
    size_t segment_bytes;
    qw_node_state state;
    size_t position; /* In the index's `nodes`. */
    size_t link_count;
    qw_link links[];
};

typedef struct {
    QW_ARRAY(qw_node *) nodes;
    qw_table by_id, by_parent;
    qw_table by_end;    /* The hash at a checkpoint's end. */
    qw_table by_anchor; /* The hashes at its start and at the anchors within it. */
} qw_index;

qw_node *qw_index_add(qw_index *index, const qw_header *segment, const uint64_t *anchors);
void qw_index_remove(qw_index *index, qw_node *node); /* Frees it. */
void qw_index_free(qw_index *index);                  /* Leaves it empty and usable. */

qw_node *qw_index_find(const qw_index *index, qw_digest id);
bool qw_index_has_children(const qw_index *index, const qw_node *node);

/* The parent, if it is there and ends where the node starts. */
qw_node *qw_index_parent(const qw_index *index, const qw_node *node);

/* The first link with this key, and then the next; NULL after the last. */
const qw_link *qw_table_find(const qw_table *table, uint64_t key);
const qw_link *qw_table_next(const qw_link *link);

static inline bool qw_node_has_snapshot(const qw_node *node) {
    return node->state.on_disk[QW_SNAPSHOT] || node->state.pending[QW_SNAPSHOT];
}

static inline size_t qw_node_part_bytes(const qw_node *node, qw_part part) {
    return part == QW_SEGMENT ? node->segment_bytes : node->about.snapshot_bytes;
}
