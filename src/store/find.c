/* Matches a prompt against the index, in time that depends on the prompt's length alone. */
#include <errno.h>
#include <stdlib.h>

#include "store/private.h"

/* One namespace of one folder. */
typedef struct {
    qw_folder *folder;
    qw_digest namespace_id;
} scope;

static scope scope_of(const qw_store *store, size_t folder, const qw_key *prompt) {
    return (scope){&store->folders[folder], qw_namespace_of_key(store, prompt)->id};
}

static bool offers(scope s, const qw_node *node, qw_part part) {
    return qw_digest_equal(node->about.namespace_id, s.namespace_id) &&
           qw_folder_can_read(s.folder, node, part);
}

/* Fills `path` from the root down to the node, or empties it if a link is missing. */
static bool trace_path(scope s, const qw_node *node, qw_path *path) {
    path->count = 0;
    for (; node && offers(s, node, QW_SEGMENT); node = qw_index_parent(&s.folder->index, node)) {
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

static bool find_ending_at(scope s, qw_point point, qw_path *path) {
    const qw_link *link = qw_table_find(&s.folder->index.by_end, point.hash);
    for (; link; link = qw_table_next(link)) {
        const qw_node *node = link->node;
        if (node->about.end.offset == point.offset && qw_node_has_snapshot(node) &&
            node->state.avoided_in != s.folder->refreshes && offers(s, node, QW_SNAPSHOT) &&
            trace_path(s, node, path))
            return true;
    }
    return false;
}

void qw_store_find(qw_store *store, const qw_key *prompt, size_t least, size_t most,
                   qw_path *path) {
    path->count = 0;
    qw_path found = {0};
    for (size_t i = 0; i < store->folder_count; i++) {
        scope s = scope_of(store, i, prompt);
        size_t end = most;
        pthread_mutex_lock(&s.folder->lock);
        while (end > least && !find_ending_at(s, prompt->points.items[end], &found)) end--;
        pthread_mutex_unlock(&s.folder->lock);
        if (end <= least) continue;
        qw_path shallower = *path;
        *path = found;
        found = shallower;
        least = end;
    }
    free(found.items);
}

/* A checkpoint that contains this point and ends after it. */
static const qw_node *passing_through(scope s, qw_point point) {
    const qw_link *link = qw_table_find(&s.folder->index.by_anchor, point.hash);
    for (; link; link = qw_table_next(link)) {
        const qw_node *node = link->node;
        if (node->about.start.offset <= point.offset && point.offset < node->about.end.offset &&
            offers(s, node, QW_SEGMENT))
            return node;
    }
    return NULL;
}

/* Replaces *out if this folder matches the prompt further than *best: a byte offset plus 1, or 0
 * for no match. */
static void find_nearer(scope s, const qw_key *prompt, qw_checkpoint *out, size_t *best) {
    pthread_mutex_lock(&s.folder->lock);
    const qw_node *nearest = NULL;
    size_t reached = 0;
    for (size_t at = 0; at <= prompt->bytes.size; at = qw_next_anchor(at)) {
        const qw_node *node = passing_through(s, qw_key_point_at(prompt, at));
        if (!node) break;
        nearest = node;
        reached = at;
    }
    /* Between that anchor and the next, other checkpoints may start. */
    for (size_t i = qw_key_tokens_within(prompt, reached) + 1; i < prompt->points.count; i++) {
        if (prompt->points.items[i].offset >= qw_next_anchor(reached)) break;
        const qw_node *node = passing_through(s, prompt->points.items[i]);
        if (node) nearest = node;
    }
    size_t depth = nearest ? 1 + qw_max(reached, nearest->about.start.offset) : 0;
    if (nearest && depth > *best) {
        *out = qw_node_checkpoint(nearest);
        *best = depth;
    }
    pthread_mutex_unlock(&s.folder->lock);
}

bool qw_store_find_nearest(qw_store *store, const qw_key *prompt, qw_checkpoint *out) {
    size_t best = 0;
    for (size_t i = 0; i < store->folder_count; i++)
        find_nearer(scope_of(store, i, prompt), prompt, out, &best);
    return best > 0;
}

void qw_store_avoid(qw_store *store, qw_digest id) {
    for (size_t i = 0; i < store->folder_count; i++) qw_folder_avoid(&store->folders[i], id);
}

/* Forgets a file that another process has removed. */
static void check_exists(qw_folder *folder, qw_digest id, qw_part part) {
    pthread_mutex_lock(&folder->lock);
    const qw_node *node = qw_index_find(&folder->index, id);
    bool expected = node && node->state.on_disk[part];
    pthread_mutex_unlock(&folder->lock);
    qw_file_info info;
    qw_error ignored = {""};
    if (expected && qw_dir_stat(folder->dir, qw_checkpoint_file(id, part, 0).name, &info) == ENOENT)
        qw_folder_read_failed(folder, id, part, QW_NOT_FOUND, &ignored);
}

static bool update(qw_folder *folder, qw_checkpoint *checkpoint, bool check_files) {
    for (qw_part part = QW_SEGMENT; check_files && part <= QW_SNAPSHOT; part++)
        check_exists(folder, checkpoint->id, part);
    pthread_mutex_lock(&folder->lock);
    const qw_node *node = qw_index_find(&folder->index, checkpoint->id);
    if (node) *checkpoint = qw_node_checkpoint(node);
    pthread_mutex_unlock(&folder->lock);
    return node != NULL;
}

static void update_path(qw_store *store, qw_path *path, bool check_files) {
    for (size_t i = 0; i < path->count; i++) {
        bool found = false;
        for (size_t f = 0; f < store->folder_count && !found; f++)
            found = update(&store->folders[f], &path->items[i], check_files);
        if (!found) path->count = i;
    }
}

void qw_store_update_path(qw_store *store, qw_path *path) {
    update_path(store, path, false);
}

void qw_store_check_path(qw_store *store, qw_path *path) {
    update_path(store, path, true);
}
