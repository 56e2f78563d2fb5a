/* depth.h: long contexts for benchmarks, without the wait. */
#pragma once
#include <stdlib.h>

#include "backend/backend.h"

/* Copies of the rows already there take no time to make, and as long to attend to as real ones. */
static inline void qw_fill_to_depth(qw_backend *backend, size_t depth) {
    size_t count = backend->length;
    void *rows = qw_alloc(count, qw_shape_kv_row_bytes(backend->shape));
    backend->ops->export_kv(backend, 0, count, rows);
    while (backend->length < depth) backend->ops->import_kv(backend, count, rows);
    free(rows);
}
