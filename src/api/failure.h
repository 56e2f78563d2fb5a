/* failure.h: errors in each protocol's own shape. */
#pragma once
#include "base/buffer.h"
#include "base/error.h"

typedef enum { QW_OPENAI, QW_ANTHROPIC, QW_OLLAMA } qw_dialect;

typedef struct {
    unsigned http_status;
    const char *message;
    bool overflow; /* The prompt exceeds the context. Agents react by compacting their history. */
} qw_failure;

/* Borrows the message. */
qw_failure qw_failure_of(qw_status status, const qw_error *err);

/* Each reason has one of OpenAI's values for `error.code`. */
enum { QW_FAILURE_REASONS = 11 };
size_t qw_failure_reason(qw_failure failure);
const char *qw_reason_code(size_t reason);
const char *qw_failure_code(qw_failure failure);

void qw_failure_write(qw_buf *out, qw_dialect dialect, qw_failure failure);
