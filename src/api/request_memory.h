/* request_memory.h: limits the memory of all requests together. Thread-safe.
 *
 * A request holds memory while its body arrives, and while it waits or runs. That is reserved, and
 * a request that does not fit is refused. In between it briefly needs much more, for its JSON tree
 * and to tokenize. That is limited by making requests take turns at parsing. */
#pragma once
#include "base/error.h"

#define QW_MAX_REQUEST_MEMORY (512 * QW_MIB)

typedef struct qw_request_memory qw_request_memory;

qw_request_memory *qw_request_memory_create(size_t limit_bytes);
void qw_request_memory_free(qw_request_memory *memory);

/* One request's share. Set `memory` and zero the rest. Release it when the request ends. */
typedef struct {
    qw_request_memory *memory;
    size_t bytes;
} qw_reservation;

/* Fails with QW_BUSY, and changes nothing, if the other requests leave too little room. These
 * always succeed: shrinking, a small size, and any size while no other request holds much.
 * Accepts NULL. */
QW_MUST_USE qw_status qw_reservation_resize(qw_reservation *reservation, size_t bytes,
                                            qw_error *err);
void qw_reservation_release(qw_reservation *reservation);

/* Fails if a resize would fail now, but reserves nothing. */
QW_MUST_USE qw_status qw_reservation_check(const qw_reservation *reservation, size_t bytes,
                                           qw_error *err);

/* Blocks until a request that needs this much scratch memory may be parsed. Pass the same size to
 * qw_request_memory_end_parse once the scratch memory is freed. */
void qw_request_memory_begin_parse(qw_request_memory *memory, size_t bytes);
void qw_request_memory_end_parse(qw_request_memory *memory, size_t bytes);
