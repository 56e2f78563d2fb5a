#include "store/index.h"

#include <stdlib.h>

enum { LINK_ID, LINK_PARENT, LINK_END, LINK_START }; /* The anchors' links follow. */

static qw_link **bucket_of(const qw_table *table, uint64_t key) {
    return &table->buckets[qw_mix64(key) & (table->size - 1)];
}

static void link_at(qw_link **place, qw_link *link) {
    link->next = *place;
    link->referrer = place;
    if (link->next) link->next->referrer = &link->next;
    *place = link;
}

static void grow(qw_table *table) {
    qw_table old = *table;
    table->size = qw_max(old.size * 2, 64);
    table->buckets = qw_alloc(table->size, sizeof(qw_link *));
    for (size_t i = 0; i < old.size; i++) {
        /* Reversed first, so that the order within a key survives. */
        qw_link *reversed = NULL;
        for (qw_link *link = old.buckets[i], *next = NULL; link; link = next) {
            next = link->next;
            link->next = reversed;
            reversed = link;
        }
        for (qw_link *link = reversed, *next = NULL; link; link = next) {
            next = link->next;
            link_at(bucket_of(table, link->key), link);
        }
    }
    free(old.buckets);
}

static qw_table *table_of(qw_index *index, size_t link) {
    qw_table *tables[] = {&index->by_id, &index->by_parent, &index->by_end, &index->by_anchor};
    return tables[qw_min(link, LINK_START)];
}

static const qw_link *first_with(const qw_link *link, uint64_t key) {
    while (link && link->key != key) link = link->next;
    return link;
}

const qw_link *qw_table_find(const qw_table *table, uint64_t key) {
    return table->size ? first_with(*bucket_of(table, key), key) : NULL;
}

const qw_link *qw_table_next(const qw_link *link) {
    return first_with(link->next, link->key);
}

qw_node *qw_index_add(qw_index *index, const qw_header *segment, const uint64_t *anchors) {
    const qw_description *about = &segment->about;
    const uint64_t keys[] = {about->id.words[0], about->parent.words[0], about->end.hash,
                             about->start.hash};
    size_t count = QW_COUNT(keys) + segment->sections[QW_SECTION_ANCHORS].size / sizeof *anchors;
    qw_node *node = qw_alloc(1, sizeof *node + count * sizeof(qw_link));
    node->about = *about;
    node->segment_bytes = qw_header_file_bytes(segment);
    node->position = index->nodes.count;
    node->link_count = count;
    QW_PUSH(&index->nodes, node);
    for (size_t i = 0; i < count; i++) {
        qw_table *table = table_of(index, i);
        if (2 * ++table->count > table->size) grow(table);
        qw_link *link = &node->links[i];
        *link = (qw_link){.key = i < QW_COUNT(keys) ? keys[i] : anchors[i - QW_COUNT(keys)],
                          .node = node};
        link_at(bucket_of(table, link->key), link);
    }
    return node;
}

void qw_index_remove(qw_index *index, qw_node *node) {
    for (size_t i = 0; i < node->link_count; i++) {
        qw_link *link = &node->links[i];
        *link->referrer = link->next;
        if (link->next) link->next->referrer = link->referrer;
        table_of(index, i)->count--;
    }
    qw_node *last = index->nodes.items[--index->nodes.count];
    index->nodes.items[node->position] = last;
    last->position = node->position;
    free(node);
}

void qw_index_free(qw_index *index) {
    for (size_t i = 0; i < index->nodes.count; i++) free(index->nodes.items[i]);
    free(index->nodes.items);
    for (size_t i = 0; i <= LINK_START; i++) free(table_of(index, i)->buckets);
    *index = (qw_index){0};
}

qw_node *qw_index_find(const qw_index *index, qw_digest id) {
    const qw_link *link = qw_table_find(&index->by_id, id.words[0]);
    while (link && !qw_digest_equal(link->node->about.id, id)) link = qw_table_next(link);
    return link ? link->node : NULL;
}

bool qw_index_has_children(const qw_index *index, const qw_node *node) {
    return qw_table_find(&index->by_parent, node->about.id.words[0]) != NULL;
}

qw_node *qw_index_parent(const qw_index *index, const qw_node *node) {
    qw_node *parent = qw_index_find(index, node->about.parent);
    return parent && parent->about.end_token == node->about.first_token ? parent : NULL;
}
