/* async_checksum.h: qw_checksum with seed 0, on a thread of its own, while the caller is still
 * reading or copying what comes next. One thread at a time may use it. */
#pragma once
#include "base/hash.h"

typedef struct qw_async_checksum qw_async_checksum;

/* Without `threaded`, or if no thread can be had, each piece is hashed as it is added. */
qw_async_checksum *qw_async_checksum_begin(bool threaded);

/* Queues a piece, which must not change until it is hashed. Waits for the earlier pieces first,
 * unless this one directly follows them in memory. */
void qw_async_checksum_add(qw_async_checksum *job, const void *data, size_t size);
void qw_async_checksum_wait(qw_async_checksum *job);

/* Waits, and frees the job. */
qw_digest qw_async_checksum_end(qw_async_checksum *job);

/* Below this a thread costs more than it saves. */
#define QW_ASYNC_CHECKSUM_LEAST_BYTES (4 * QW_MIB)
