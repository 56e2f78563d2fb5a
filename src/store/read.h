/* read.h: streaming the sections of one file, within the store. */
#pragma once
#include "store/private.h"

/* Each of the functions may be left out. */
typedef struct {
    void (*opened)(void *context, const qw_header *header); /* Once it is found sound. */
    void *(*lend)(void *context, size_t size); /* A buffer for the next slice, or NULL. */
    qw_slice_fn *filled;
    void *context;
    bool alternates; /* It never lends the same buffer twice in a row. */
} qw_slice_sink;

/* Streams and checks a range of sections, from the queue or the disk. It has already called
 * qw_store_note_failure when it fails. */
QW_MUST_USE qw_status qw_store_stream(qw_store *store, qw_digest id, qw_part part,
                                      size_t first_section, size_t end_section,
                                      const qw_slice_sink *sink, qw_error *err);
