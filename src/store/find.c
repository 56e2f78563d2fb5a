/* Matching a prompt against the index. The cost follows the prompt, not the size of the store. */
#include <errno.h>
#include <stdlib.h>

#include "store/private.h"

/* Fills `path` from the root down to the node, or empties it if a link is missing. */
static bool trace_path(const qw_store *store, const qw_node *node, qw_path *path) {
    path->count = 0;
    for (; node && qw_store_can_read(store, node, QW_SEGMENT);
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
            node->refused != store->epoch && qw_store_can_read(store, node, QW_SNAPSHOT) &&
            trace_path(store, node, path))
            return true;
    }
    return false;
}

void qw_store_find(qw_store *store, const qw_key *prompt, size_t least, size_t most,
                   qw_path *path) {
    path->count = 0;
    qw_path found = {0};
    for (size_t m = 0; m < qw_store_members(store); m++) {
        qw_store *member = qw_store_member(store, m);
        size_t end = most;
        pthread_mutex_lock(&member->lock);
        while (end > least && !find_ending_at(member, prompt->points.items[end], &found)) end--;
        pthread_mutex_unlock(&member->lock);
        if (end <= least) continue;
        qw_path shallower = *path;
        *path = found;
        found = shallower;
        least = end;
    }
    free(found.items);
}

/* A checkpoint that has this point and goes on beyond it. */
static const qw_node *passing_through(const qw_store *store, qw_point point) {
    const qw_link *link = qw_table_find(&store->index.by_anchor, point.hash);
    for (; link; link = qw_table_next(link)) {
        const qw_node *node = link->node;
        if (node->about.start.offset <= point.offset && point.offset < node->about.end.offset &&
            qw_store_can_read(store, node, QW_SEGMENT))
            return node;
    }
    return NULL;
}

/* Replaces *out if this store follows the prompt beyond *best, which counts bytes from 1. */
static void find_nearer(qw_store *store, const qw_key *prompt, qw_checkpoint *out, size_t *best) {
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
    size_t depth = nearest ? 1 + qw_max(reached, nearest->about.start.offset) : 0;
    if (nearest && depth > *best) {
        *out = qw_node_checkpoint(nearest);
        *best = depth;
    }
    pthread_mutex_unlock(&store->lock);
}

bool qw_store_find_nearest(qw_store *store, const qw_key *prompt, qw_checkpoint *out) {
    size_t best = 0;
    for (size_t i = 0; i < qw_store_members(store); i++)
        find_nearer(qw_store_member(store, i), prompt, out, &best);
    return best > 0;
}

void qw_store_avoid(qw_store *store, qw_digest id) {
    for (size_t i = 0; i < qw_store_members(store); i++) {
        qw_store *member = qw_store_member(store, i);
        pthread_mutex_lock(&member->lock);
        qw_node *node = qw_index_find(&member->index, id);
        if (node) node->refused = member->epoch;
        pthread_mutex_unlock(&member->lock);
    }
}

/* Someone may have removed the file behind our back. */
static void confirm(qw_store *store, qw_digest id, qw_part part) {
    char *path = qw_store_part_path(store, id, part);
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

static bool update(qw_store *store, qw_checkpoint *checkpoint) {
    confirm(store, checkpoint->id, QW_SEGMENT);
    confirm(store, checkpoint->id, QW_SNAPSHOT);
    pthread_mutex_lock(&store->lock);
    const qw_node *node = qw_index_find(&store->index, checkpoint->id);
    if (node) *checkpoint = qw_node_checkpoint(node);
    pthread_mutex_unlock(&store->lock);
    return node != NULL;
}

void qw_store_check_path(qw_store *store, qw_path *path) {
    for (size_t i = 0; i < path->count; i++) {
        size_t m = 0;
        while (m < qw_store_members(store) && !update(qw_store_member(store, m), &path->items[i]))
            m++;
        if (m == qw_store_members(store)) path->count = i;
    }
}
