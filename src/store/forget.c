/* Removes one conversation from our own folder. */
#include <stdlib.h>

#include "store/private.h"

typedef QW_ARRAY(qw_checkpoint) checkpoints;

static int deepest_first(const void *a, const void *b) {
    return qw_compare(((const qw_checkpoint *)b)->end_byte, ((const qw_checkpoint *)a)->end_byte);
}

/* The checkpoints that start within the opening, and end within it too or else beyond it. */
static checkpoints list_candidates(qw_folder *own, const qw_key *opening) {
    checkpoints found = {0};
    QW_RESERVE(&found, 0);
    pthread_mutex_lock(&own->lock);
    for (size_t i = 0; i < own->index.nodes.count; i++) {
        const qw_node *node = own->index.nodes.items[i];
        const qw_description *about = &node->about;
        if (about->start.offset < opening->bytes.size && qw_key_passes(opening, about->start) &&
            (about->end.offset > opening->bytes.size || qw_key_passes(opening, about->end)))
            QW_PUSH(&found, qw_node_checkpoint(node));
    }
    pthread_mutex_unlock(&own->lock);
    qsort(found.items, found.count, sizeof *found.items, deepest_first);
    return found;
}

/* A file that is gone or corrupt holds nothing: the read has forgotten or quarantined it. */
static qw_status holds_rest(qw_store *store, const qw_checkpoint *c, const qw_key *opening,
                            bool *holds, qw_error *err) {
    qw_key key = qw_key_make(opening->spelling, 0);
    qw_status st = qw_store_read_key(store, c, &key, err);
    *holds = c->first_byte + qw_key_agreement(opening, c->first_byte, &key) == opening->bytes.size;
    qw_key_free(&key);
    return st == QW_NOT_FOUND || st == QW_CORRUPT ? QW_OK : st;
}

/* The caller holds the lock. */
static void drop_with_descendants(qw_folder *own, qw_node *root, qw_stored_files *removals) {
    QW_ARRAY(qw_node *) nodes = {0};
    QW_PUSH(&nodes, root);
    for (size_t i = 0; i < nodes.count; i++) {
        const qw_node *parent = nodes.items[i];
        const qw_link *link = qw_table_find(&own->index.by_parent, parent->about.id.words[0]);
        for (; link; link = qw_table_next(link))
            if (qw_index_parent(&own->index, link->node) == parent) QW_PUSH(&nodes, link->node);
    }
    /* From the leaves up, so that a second try after a crash still finds what is left. */
    while (nodes.count > 0) qw_folder_drop(own, nodes.items[--nodes.count], removals);
    free(nodes.items);
}

qw_status qw_store_forget(qw_store *store, const qw_key *opening, size_t shared_bytes,
                          qw_error *err) {
    qw_folder *own = store->own;
    if (!qw_folder_may_change(own))
        return QW_FAIL(err, QW_BUSY, "this server may only read %s", own->dir.path);
    pthread_mutex_lock(&own->disk_lock);
    checkpoints found = list_candidates(own, opening);
    qw_stored_files removals = {0};
    qw_status st = QW_OK;
    for (size_t i = 0; i < found.count && st == QW_OK; i++) {
        const qw_checkpoint *c = &found.items[i];
        bool is_its_own = false;
        if (c->end_byte >= opening->bytes.size)
            st = holds_rest(store, c, opening, &is_its_own, err);
        bool is_prefix = c->end_byte < opening->bytes.size && c->end_byte > shared_bytes;
        pthread_mutex_lock(&own->lock);
        qw_node *node = qw_index_find(&own->index, c->id);
        if (node && (is_its_own || (is_prefix && !qw_index_has_children(&own->index, node))))
            drop_with_descendants(own, node, &removals);
        pthread_mutex_unlock(&own->lock);
    }
    pthread_mutex_lock(&own->lock);
    qw_folder_drop_junk(own, &removals); /* There is no telling whose it is. */
    pthread_mutex_unlock(&own->lock);
    int failure = qw_dir_remove_all(own->dir, &removals);
    if (!failure) failure = own->dir.fs->sync_dir(own->dir.fs, own->dir.path);
    if (failure) qw_folder_scan(own);
    pthread_mutex_unlock(&own->disk_lock);
    free(found.items);
    if (failure)
        return QW_FAIL(err, QW_IO, "cannot remove files in %s: %s", own->dir.path,
                       strerror(failure));
    return st;
}
