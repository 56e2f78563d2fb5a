/* Matching a prompt against the index. The cost follows the prompt, not the size of the store. */
#include <errno.h>
#include <stdlib.h>

#include "store/private.h"

static bool is_usable(const qw_store *store, const qw_node *node, qw_part part) {
    return (node->pending || node->avoided[part] != store->epoch) &&
           qw_digest_equal(node->about.namespace_id, store->config.namespace_id);
}

/* Fills `path` from the root down to the node, or empties it if a link is missing. */
static bool trace_path(const qw_store *store, const qw_node *node, qw_path *path) {
    path->count = 0;
    for (; node && is_usable(store, node, QW_SEGMENT);
         node = qw_index_parent(&store->index, node)) {
        QW_PUSH(path, qw_node_checkpoint(node));
        if (node->about.first_token > 0) continue;
        for (size_t i = 0, j = path->count - 1; i < j; i++, j--) {
            qw_checkpoint swapped = path->items[i];
            path->items[i] = path->items[j];
            path->items[j] = swapped;
        }
        return true;
    }
    path->count = 0;
    return false;
}

static bool find_ending_at(const qw_store *store, qw_point point, qw_path *path) {
    const qw_link *link = qw_table_find(&store->index.by_end, point.hash);
    for (; link; link = qw_table_next(link)) {
        const qw_node *node = link->node;
        if (node->about.end.offset == point.offset && qw_node_has_snapshot(node) &&
            node->refused != store->epoch && is_usable(store, node, QW_SNAPSHOT) &&
            trace_path(store, node, path))
            return true;
    }
    return false;
}

void qw_store_find(qw_store *store, const qw_key *prompt, size_t least, size_t most,
                   qw_path *path) {
    path->count = 0;
    pthread_mutex_lock(&store->lock);
    for (size_t i = most; i > least; i--)
        if (find_ending_at(store, prompt->points.items[i], path)) break;
    pthread_mutex_unlock(&store->lock);
}

/* A checkpoint that has this point and goes on beyond it. */
static const qw_node *passing_through(const qw_store *store, qw_point point) {
    const qw_link *link = qw_table_find(&store->index.by_anchor, point.hash);
    for (; link; link = qw_table_next(link)) {
        const qw_node *node = link->node;
        if (node->about.start.offset <= point.offset && point.offset < node->about.end.offset &&
            is_usable(store, node, QW_SEGMENT))
            return node;
    }
    return NULL;
}

bool qw_store_find_nearest(qw_store *store, const qw_key *prompt, qw_checkpoint *out) {
    pthread_mutex_lock(&store->lock);
    const qw_node *nearest = NULL;
    size_t reached = 0;
    for (size_t at = 0; at <= prompt->bytes.size; at = qw_next_anchor(at)) {
        const qw_node *node = passing_through(store, qw_key_point_at(prompt, at));
        if (!node) break;
        nearest = node;
        reached = at;
    }
    /* Between that anchor and the next, other checkpoints may start. */
    for (size_t i = qw_key_tokens_within(prompt, reached) + 1; i < prompt->points.count; i++) {
        if (prompt->points.items[i].offset >= qw_next_anchor(reached)) break;
        const qw_node *node = passing_through(store, prompt->points.items[i]);
        if (node) nearest = node;
    }
    if (nearest) *out = qw_node_checkpoint(nearest);
    pthread_mutex_unlock(&store->lock);
    return nearest != NULL;
}

void qw_store_avoid(qw_store *store, qw_digest id) {
    pthread_mutex_lock(&store->lock);
    qw_node *node = qw_index_find(&store->index, id);
    if (node) node->refused = store->epoch;
    pthread_mutex_unlock(&store->lock);
}

/* Someone may have removed the file behind our back. */
static void confirm(qw_store *store, qw_digest id, qw_part part) {
    char *path = qw_store_path(store, qw_store_file(id, part, 0).name);
    pthread_mutex_lock(&store->lock);
    qw_node *node = qw_index_find(&store->index, id);
    bool expected = node && node->on_disk[part];
    pthread_mutex_unlock(&store->lock);
    qw_file_info info;
    qw_error ignored = {""};
    if (expected && store->fs->stat(store->fs, path, &info) == ENOENT)
        qw_store_note_failure(store, id, part, QW_NOT_FOUND, &ignored);
    free(path);
}

void qw_store_check_path(qw_store *store, qw_path *path) {
    for (size_t i = 0; i < path->count; i++) {
        confirm(store, path->items[i].id, QW_SEGMENT);
        confirm(store, path->items[i].id, QW_SNAPSHOT);
        pthread_mutex_lock(&store->lock);
        const qw_node *node = qw_index_find(&store->index, path->items[i].id);
        if (node)
            path->items[i] = qw_node_checkpoint(node);
        else
            path->count = i;
        pthread_mutex_unlock(&store->lock);
    }
}
