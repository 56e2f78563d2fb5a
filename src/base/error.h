/* error.h: a fallible call returns a status and describes the cause in a qw_error. */
#pragma once
#include "base/common.h"

typedef enum {
    QW_OK = 0,
    QW_INVALID,     /* The caller's input is wrong. */
    QW_UNSUPPORTED, /* Valid input that qwarm cannot serve. */
    QW_NOT_FOUND,
    QW_CORRUPT, /* The bytes were read and are wrong. */
    QW_IO,      /* The bytes could not be read or written; they may be fine. */
    QW_NO_MEMORY,
    QW_REFUSED,  /* A remote host rejected the request. */
    QW_OVERFLOW, /* The conversation is too long for the context or for memory. */
    QW_BUSY,
    QW_CANCELLED,
    QW_UNAVAILABLE, /* The server is starting or stopping. */
    QW_DEVICE_LOST, /* The GPU failed, and the process cannot use it again. */
} qw_status;

typedef struct {
    char message[640];
} qw_error;

void qw_error_set(qw_error *err, const char *format, ...) QW_PRINTF(2);

/* Turns "cause" into "context: cause". */
void qw_error_prefix(qw_error *err, const char *format, ...) QW_PRINTF(2);

/* Fills err and evaluates to status. */
#define QW_FAIL(err, status, ...) (qw_error_set(err, __VA_ARGS__), (qw_status)(status))

/* Returns a failure to the caller. Only for functions that own nothing at that point. */
#define QW_TRY(call)                                                                               \
    do {                                                                                           \
        qw_status try_status = (call);                                                             \
        if (try_status != QW_OK) return try_status;                                                \
    } while (0)
