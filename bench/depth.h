/* depth.h: gives a benchmark a long context without computing it. */
#pragma once
#include <stdlib.h>

#include "backend/backend.h"

/* Lengthens a sequence to `depth` rows by repeating the rows that it has. Such copies take no time
 * to compute, and as long to attend to as real ones. */
static inline qw_status qw_fill_to_depth(qw_backend *backend, qw_seq *seq, size_t depth,
                                         qw_error *err) {
    size_t count = seq->length;
    if (depth <= count) return QW_OK;
    qw_status st = backend->ops->reserve(backend, seq, depth, err);
    for (size_t plane = 0; plane < backend->plane_count && st == QW_OK; plane++) {
        if (backend->planes[plane].kind != QW_PLANE_ROWS) continue;
        void *rows = qw_alloc(count, backend->planes[plane].unit_bytes);
        st = backend->ops->save(backend, seq, plane, 0, count, rows, err);
        for (size_t at = count; at < depth && st == QW_OK; at += count)
            st = backend->ops->load(backend, seq, plane, at, qw_min(count, depth - at), rows, err);
        free(rows);
    }
    if (st == QW_OK) backend->ops->set_length(backend, seq, depth);
    return st;
}
