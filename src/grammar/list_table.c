#include "grammar/list_table.h"

#include <stdlib.h>

/* The slot that holds this list, or the free one where it belongs. */
static uint32_t *find_slot(const qw_list_table *t, const uint32_t *values, size_t count) {
    uint64_t hash = count;
    for (size_t i = 0; i < count; i++) hash = qw_mix64(hash + values[i]);
    for (;; hash++) {
        uint32_t *slot = &t->slots[hash & (t->slot_count - 1)];
        if (*slot == 0) return slot;
        if (qw_list_size(t, *slot - 1) != count) continue;
        const uint32_t *stored = t->values.items + qw_list_start(t, *slot - 1);
        if (count == 0 || memcmp(stored, values, count * sizeof *values) == 0) return slot;
    }
}

static void grow(qw_list_table *t) {
    free(t->slots);
    t->slot_count = qw_max(t->slot_count * 4, 64);
    t->slots = qw_alloc(t->slot_count, sizeof *t->slots);
    QW_RESERVE(&t->values, 1);
    for (uint32_t id = 0; id < t->ends.count; id++)
        *find_slot(t, t->values.items + qw_list_start(t, id), qw_list_size(t, id)) = id + 1;
}

uint32_t qw_list_intern(qw_list_table *t, const uint32_t *values, size_t count) {
    if (t->ends.count * 2 >= t->slot_count) grow(t);
    uint32_t *slot = find_slot(t, values, count);
    if (*slot == 0) {
        QW_APPEND(&t->values, values, count);
        QW_PUSH(&t->ends, (uint32_t)t->values.count);
        *slot = (uint32_t)t->ends.count;
    }
    return *slot - 1;
}

void qw_list_table_free(qw_list_table *t) {
    free(t->values.items);
    free(t->ends.items);
    free(t->slots);
}

static int by_value(const void *a, const void *b) {
    return qw_compare(*(const uint32_t *)a, *(const uint32_t *)b);
}

void qw_ids_sort_unique(qw_ids *ids, size_t first) {
    if (ids->count - first < 2) return;
    qsort(ids->items + first, ids->count - first, sizeof *ids->items, by_value);
    size_t kept = first + 1;
    for (size_t i = kept; i < ids->count; i++)
        if (ids->items[i] != ids->items[kept - 1]) ids->items[kept++] = ids->items[i];
    ids->count = kept;
}
