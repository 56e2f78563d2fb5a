/* Eviction. In order, until enough is free:
 *   1. junk, and checkpoints that have lost an ancestor or lead to no snapshot;
 *   2. by last use, branches that no later request came back to;
 *   3. interior snapshots, so that their spacing doubles with the distance from the tip;
 *   4. other branches, from the leaves up, by last use.
 * Pinned and queued checkpoints stay, and a segment outlives its descendants. */
#include <stdlib.h>

#include "base/log.h"
#include "base/units.h"
#include "store/private.h"

/* Free space that is left on the disk; less on a small or nearly full one. */
#define MAX_RESERVE_BYTES (2 * QW_GIB)

typedef struct entry {
    qw_node *node; /* NULL once evicted. */
    struct entry *parent;
    size_t end_token, children;
    bool rooted; /* All its ancestors exist. */
    bool pinned;

    /* Over the checkpoint and its descendants: */
    uint64_t used_ns;
    bool pinned_below, reused;

    /* Along the most recently used branch below it: */
    uint64_t branch_used_ns;
    size_t tip_token;
    size_t kept_distance; /* From the tip, of the nearest snapshot that thinning keeps. */
    bool human_below;

    bool thinnable;
} entry;

typedef struct {
    qw_folder *folder;
    entry *entries;
    entry **order;
    size_t count;
    size_t target_bytes;
    qw_stored_files removals;
} plan;

static int deepest_first(const void *a, const void *b) {
    return qw_compare((*(entry *const *)b)->end_token, (*(entry *const *)a)->end_token);
}

/* A parent is never older than its children, so it comes after them. */
static int oldest_first(const void *a, const void *b) {
    int order = qw_compare((*(entry *const *)a)->used_ns, (*(entry *const *)b)->used_ns);
    return order ? order : deepest_first(a, b);
}

/* Decides whether thinning may take the snapshot. All children must have been folded in. */
static void mark_thinnable(entry *e) {
    const qw_node *node = e->node;
    if (!qw_node_has_snapshot(node)) return;
    size_t distance = e->tip_token - e->end_token;
    uint32_t kind = node->about.kind;
    bool newest_human = kind == QW_SAVE_HUMAN && !e->human_below;
    bool spared = e->children != 1 || e->pinned || newest_human || kind == QW_SAVE_SYSTEM ||
                  kind == QW_SAVE_TOOLS;
    e->thinnable = !spared && distance < 2 * e->kept_distance;
    if (!e->thinnable) e->kept_distance = distance;
    e->human_below |= newest_human;
}

static void fold_into_parent(const entry *e) {
    entry *parent = e->parent;
    parent->used_ns = qw_max(parent->used_ns, e->used_ns);
    parent->pinned_below |= e->pinned_below;
    parent->reused |= e->reused;
    if (parent->children++ > 0 && e->used_ns <= parent->branch_used_ns) return;
    parent->branch_used_ns = e->used_ns;
    parent->tip_token = e->tip_token;
    parent->kept_distance = e->kept_distance;
    parent->human_below = e->human_below;
}

static plan make_plan(qw_folder *folder) {
    const qw_index *index = &folder->index;
    plan p = {.folder = folder, .count = index->nodes.count};
    p.entries = qw_alloc(p.count, sizeof *p.entries);
    p.order = qw_alloc(p.count, sizeof(entry *));
    for (size_t i = 0; i < p.count; i++) {
        qw_node *node = index->nodes.items[i];
        const qw_node *parent = qw_index_parent(index, node);
        p.order[i] = &p.entries[i];
        p.entries[i] = (entry){
            .node = node,
            .parent = parent ? &p.entries[parent->position] : NULL,
            .end_token = node->about.end_token,
            .tip_token = node->about.end_token,
            .pinned = node->state.pending[QW_SEGMENT] || node->state.pending[QW_SNAPSHOT],
            .used_ns = node->state.used_ns,
            .reused = (node->about.flags & QW_FLAG_CONTINUED) ||
                      node->state.used_ns > node->about.created_ns,
        };
    }
    for (size_t i = 0; i < folder->pins.count; i++) {
        const qw_node *node = qw_index_find(index, folder->pins.items[i].id);
        if (node) p.entries[node->position].pinned = true;
    }
    qsort(p.order, p.count, sizeof(entry *), deepest_first);
    for (size_t i = 0; i < p.count; i++) {
        entry *e = p.order[i];
        e->pinned_below |= e->pinned;
        /* A pin without a snapshot of its own needs the nearest snapshot above it. */
        if (e->pinned && e->parent && !qw_node_has_snapshot(e->node)) e->parent->pinned = true;
        mark_thinnable(e);
        if (e->parent) fold_into_parent(e);
    }
    for (size_t i = p.count; i-- > 0;) {
        entry *e = p.order[i];
        e->rooted = e->parent ? e->parent->rooted : e->node->about.first_token == 0;
    }
    qsort(p.order, p.count, sizeof(entry *), oldest_first);
    return p;
}

static bool is_enough(const plan *p) {
    return p->folder->stats.held_bytes <= p->target_bytes;
}

/* Evicts a leaf, and the ancestors that have neither a snapshot nor another child. */
static void evict_leaf(plan *p, entry *e) {
    while (e && e->node && e->children == 0 && !e->pinned_below) {
        qw_folder_drop(p->folder, e->node, &p->removals);
        e->node = NULL;
        e = e->parent;
        if (!e) break;
        e->children--;
        if (e->node && qw_node_has_snapshot(e->node)) break;
    }
}

static void evict_snapshot(plan *p, const entry *e) {
    if (!e->node || !e->node->state.on_disk[QW_SNAPSHOT] || e->children == 0 || e->pinned) return;
    qw_folder_drop_file(p->folder, e->node, QW_SNAPSHOT, &p->removals);
}

static void evict_junk(plan *p) {
    qw_folder_drop_junk(p->folder, &p->removals);
    for (entry **e = p->order; e < p->order + p->count; e++)
        if ((*e)->node && (!(*e)->rooted || !qw_node_has_snapshot((*e)->node))) evict_leaf(p, *e);
}

static void run_plan(plan *p, size_t needed_bytes) {
    entry **end = p->order + p->count;
    evict_junk(p);
    for (entry **e = p->order; e < end && !is_enough(p); e++)
        if (!(*e)->reused) evict_leaf(p, *e);
    for (entry **e = p->order; e < end && !is_enough(p); e++)
        if ((*e)->thinnable) evict_snapshot(p, *e);
    for (entry **e = p->order; e < end && !is_enough(p); e++) evict_leaf(p, *e);
    /* Only pinned paths are left. Their unpinned snapshots go only if the write needs the room. */
    p->target_bytes = needed_bytes;
    for (size_t i = p->count; i-- > 0 && !is_enough(p);) evict_snapshot(p, p->order[i]);
}

/* What no eviction can free. */
static size_t pinned_bytes(const plan *p) {
    size_t bytes = 0;
    for (const entry *e = p->entries; e < p->entries + p->count; e++) {
        if (e->pinned_below && e->node->state.on_disk[QW_SEGMENT]) bytes += e->node->segment_bytes;
        if (e->pinned && e->node->state.on_disk[QW_SNAPSHOT])
            bytes += e->node->about.snapshot_bytes;
    }
    return bytes;
}

/* Evicts to the low-water mark of `limit`. If `incoming` bytes could not fit even then, it evicts
 * nothing and returns false. */
static bool evict(qw_folder *folder, size_t limit, size_t incoming) {
    pthread_mutex_lock(&folder->lock);
    size_t before = folder->stats.held_bytes;
    plan p = make_plan(folder);
    bool fits = incoming == 0 || pinned_bytes(&p) + incoming <= limit;
    if (fits) {
        size_t low_water = (size_t)((double)limit * folder->stats.limits.low_water);
        p.target_bytes = qw_min(low_water, limit - incoming);
        run_plan(&p, limit - incoming);
    }
    size_t after = folder->stats.held_bytes;
    qw_folder_count_evicted(folder, before - after);
    pthread_mutex_unlock(&folder->lock);
    if (p.removals.count > 0 && folder->mode == QW_STORE_SERVE)
        qw_log("cache: evicted %s in %zu files, %s left", qw_format_bytes(before - after).text,
               p.removals.count, qw_format_bytes(after).text);
    qw_folder_remove_files(folder, &p.removals);
    free(p.order);
    free(p.entries);
    return fits;
}

#define UNLIMITED (SIZE_MAX / 2)

/* The checkpoints' part of the cap. */
static size_t cap_of(qw_store_limits limits) {
    return limits.max_bytes ? limits.max_bytes - qw_records_share(limits.max_bytes) : UNLIMITED;
}

/* The most that the disk lets us hold. */
static size_t disk_limit(const qw_folder *folder, size_t held_bytes) {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    if (folder->dir.fs->space(folder->dir.fs, folder->dir.path, &free_bytes, &total_bytes) != 0 ||
        total_bytes == 0)
        return UNLIMITED;
    size_t reachable = held_bytes + free_bytes;
    return reachable - qw_min(qw_min(MAX_RESERVE_BYTES, total_bytes / 20), reachable / 2);
}

static bool has_room(qw_folder *folder, size_t incoming, size_t *limit) {
    qw_store_stats stats = qw_folder_stats(folder);
    *limit = qw_min(cap_of(stats.limits), disk_limit(folder, stats.held_bytes));
    return stats.held_bytes + incoming <= *limit;
}

qw_status qw_folder_make_room(qw_folder *folder, size_t incoming, qw_error *err) {
    size_t limit = 0;
    if (has_room(folder, incoming, &limit)) return QW_OK;
    qw_folder_scan(folder); /* Another process may have pruned. */
    if (has_room(folder, incoming, &limit) || evict(folder, limit, incoming)) return QW_OK;
    qw_store_limits limits = qw_folder_stats(folder).limits;
    if (limit < cap_of(limits)) return QW_FAIL(err, QW_IO, "the disk is nearly full");
    return QW_FAIL(err, QW_IO,
                   "the conversations in use need more than the cap of %s (--cache-max-bytes)",
                   qw_format_bytes(limits.max_bytes).text);
}

void qw_store_set_limits(qw_store *store, qw_store_limits limits) {
    qw_folder *own = store->own;
    pthread_mutex_lock(&own->disk_lock);
    qw_folder_set_limits(own, limits);
    if (qw_folder_may_change(own) && qw_folder_stats(own).held_bytes > cap_of(limits)) {
        qw_folder_scan(own);
        evict(own, cap_of(limits), 0);
    }
    qw_store_trim_records(store, qw_records_share(limits.max_bytes));
    pthread_mutex_unlock(&own->disk_lock);
}

void qw_store_prune(qw_store *store) {
    qw_folder *own = store->own;
    pthread_mutex_lock(&own->disk_lock);
    qw_store_limits limits = qw_folder_stats(own).limits;
    evict(own, cap_of(limits), 0);
    qw_store_trim_records(store, qw_records_share(limits.max_bytes));
    pthread_mutex_unlock(&own->disk_lock);
}
