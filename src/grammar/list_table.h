/* list_table.h: interns lists of integers. Equal lists get one id, and ids count up from 0. */
#pragma once
#include "base/memory.h"

typedef QW_ARRAY(uint32_t) qw_ids;

/* Starts zeroed. */
typedef struct {
    qw_ids values;   /* All lists, end to end. */
    qw_ids ends;     /* Per list: where it ends in `values`. */
    uint32_t *slots; /* Open addressing: an id plus 1, or 0. */
    size_t slot_count;
} qw_list_table;

/* `values` must not point into the table. */
uint32_t qw_list_intern(qw_list_table *table, const uint32_t *values, size_t count);
void qw_list_table_free(qw_list_table *table);

static inline size_t qw_list_start(const qw_list_table *table, uint32_t id) {
    return id > 0 ? table->ends.items[id - 1] : 0;
}

static inline size_t qw_list_size(const qw_list_table *table, uint32_t id) {
    return table->ends.items[id] - qw_list_start(table, id);
}

static inline uint32_t qw_list_at(const qw_list_table *table, uint32_t id, size_t index) {
    return table->values.items[qw_list_start(table, id) + index];
}

/* Sorts the ids from `first` on, and drops the repeats among them. */
void qw_ids_sort_unique(qw_ids *ids, size_t first);
