#include "api/request_memory.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"

/* This much of each request is not counted, so that large requests cannot lock out small ones. The
 * limit on connections bounds the sum. */
#define UNCOUNTED_BYTES (256 * QW_KIB)

/* Requests that need more than LARGE_PARSE_BYTES are parsed one at a time. The others share
 * SHARED_PARSE_BYTES, and never wait for a large one. */
#define LARGE_PARSE_BYTES (32 * QW_MIB)
#define SHARED_PARSE_BYTES (128 * QW_MIB)

struct qw_request_memory {
    size_t limit_bytes;
    pthread_mutex_t large_parse;

    pthread_mutex_t lock; /* For the fields below. */
    pthread_cond_t parse_ended;
    size_t reserved_bytes, parsing_bytes;
};

qw_request_memory *qw_request_memory_create(size_t limit_bytes) {
    qw_request_memory *memory = qw_alloc(1, sizeof *memory);
    memory->limit_bytes = limit_bytes;
    pthread_mutex_init(&memory->large_parse, NULL);
    pthread_mutex_init(&memory->lock, NULL);
    pthread_cond_init(&memory->parse_ended, NULL);
    return memory;
}

void qw_request_memory_free(qw_request_memory *memory) {
    pthread_cond_destroy(&memory->parse_ended);
    pthread_mutex_destroy(&memory->lock);
    pthread_mutex_destroy(&memory->large_parse);
    free(memory);
}

static size_t counted(size_t bytes) {
    return bytes - qw_min(bytes, UNCOUNTED_BYTES);
}

/* The caller holds the lock. */
static qw_status check_room(const qw_reservation *reservation, size_t bytes, qw_error *err) {
    const qw_request_memory *memory = reservation->memory;
    size_t others = memory->reserved_bytes - counted(reservation->bytes);
    if (counted(bytes) <= counted(reservation->bytes) || others == 0 ||
        others + counted(bytes) <= memory->limit_bytes)
        return QW_OK;
    return QW_FAIL(err, QW_BUSY,
                   "the server is busy: this request needs %zu MiB of memory, and other requests "
                   "hold %zu MiB of the %zu MiB that they share; try again when some have ended",
                   qw_div_up(bytes, QW_MIB), qw_div_up(others, QW_MIB),
                   memory->limit_bytes / QW_MIB);
}

qw_status qw_reservation_check(const qw_reservation *reservation, size_t bytes, qw_error *err) {
    pthread_mutex_lock(&reservation->memory->lock);
    qw_status st = check_room(reservation, bytes, err);
    pthread_mutex_unlock(&reservation->memory->lock);
    return st;
}

qw_status qw_reservation_resize(qw_reservation *reservation, size_t bytes, qw_error *err) {
    if (!reservation) return QW_OK;
    qw_request_memory *memory = reservation->memory;
    pthread_mutex_lock(&memory->lock);
    qw_status st = check_room(reservation, bytes, err);
    if (st == QW_OK) {
        memory->reserved_bytes -= counted(reservation->bytes);
        memory->reserved_bytes += counted(bytes);
        reservation->bytes = bytes;
    }
    pthread_mutex_unlock(&memory->lock);
    return st;
}

void qw_reservation_release(qw_reservation *reservation) {
    qw_request_memory *memory = reservation->memory;
    /* Otherwise glibc could keep this much in each thread's arena. */
    if (reservation->bytes > LARGE_PARSE_BYTES) qw_heap_trim();
    pthread_mutex_lock(&memory->lock);
    memory->reserved_bytes -= counted(reservation->bytes);
    pthread_mutex_unlock(&memory->lock);
    reservation->bytes = 0;
}

void qw_request_memory_begin_parse(qw_request_memory *memory, size_t bytes) {
    if (bytes > LARGE_PARSE_BYTES) {
        pthread_mutex_lock(&memory->large_parse);
        return;
    }
    pthread_mutex_lock(&memory->lock);
    while (memory->parsing_bytes + bytes > SHARED_PARSE_BYTES)
        pthread_cond_wait(&memory->parse_ended, &memory->lock);
    memory->parsing_bytes += bytes;
    pthread_mutex_unlock(&memory->lock);
}

void qw_request_memory_end_parse(qw_request_memory *memory, size_t bytes) {
    if (bytes > LARGE_PARSE_BYTES) {
        /* glibc keeps freed memory in the thread's own arena, where the next thread cannot reuse
         * it. */
        qw_heap_trim();
        pthread_mutex_unlock(&memory->large_parse);
        return;
    }
    pthread_mutex_lock(&memory->lock);
    memory->parsing_bytes -= bytes;
    pthread_cond_broadcast(&memory->parse_ended);
    pthread_mutex_unlock(&memory->lock);
}
