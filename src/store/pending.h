/* pending.h: the files of a checkpoint while they are still in memory. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "store/store.h"

/* The buffers of the last write, for the next one: faulting in fresh pages takes longer than
 * filling them. Thread-safe. */
typedef struct {
    pthread_mutex_t lock;
    qw_pages buffers[2][QW_MAX_SECTIONS]; /* By qw_part, and then by payload. */
} qw_buffer_pool;

void qw_buffer_pool_init(qw_buffer_pool *pool);
void qw_buffer_pool_empty(qw_buffer_pool *pool);
void qw_buffer_pool_free(qw_buffer_pool *pool);

size_t qw_write_payload_bytes(const qw_checkpoint_write *write);
QW_MUST_USE qw_status qw_write_alloc_payloads(qw_checkpoint_write *write, qw_buffer_pool *pool,
                                              qw_error *err);
void qw_write_free_payloads(qw_checkpoint_write *write);

/* Immutable, and freed with its last reference. */
typedef struct qw_pending {
    atomic_size_t references;
    qw_part part;
    qw_header header;
    void *sections[QW_MAX_SECTIONS];
    qw_pages payloads[QW_MAX_SECTIONS]; /* The memory of the payload sections. */
    size_t payload_count, payload_bytes;
    qw_buffer_pool *pool;
} qw_pending;

/* Takes the write's payloads and gives its files, by qw_part. Without a snapshot that is NULL. */
void qw_pending_create(qw_checkpoint_write *write, const qw_namespace *space, uint64_t created_ns,
                       qw_buffer_pool *pool, qw_pending *files[2]);

/* Both accept NULL. */
qw_pending *qw_pending_retain(qw_pending *pending);
void qw_pending_release(qw_pending *pending);
