/* failure.h: errors in each protocol's own shape. */
#pragma once
#include "base/buffer.h"
#include "base/error.h"

typedef enum { QW_OPENAI, QW_ANTHROPIC } qw_dialect;

typedef struct {
    unsigned http_status;
    const char *message;
    bool overflow; /* The prompt exceeds the context. Agents react by compacting their history. */
} qw_failure;

/* Borrows the message. */
qw_failure qw_failure_of(qw_status status, const qw_error *err);

const char *qw_failure_code(qw_failure failure); /* OpenAI's `error.code`. */
void qw_failure_write(qw_buf *out, qw_dialect dialect, qw_failure failure);
