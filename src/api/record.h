/* record.h: --record, which writes traces for `qwarm bench replay`. Each request is one line of
 * JSON, with its path, headers, body and reply. */
#pragma once
#include "reply/reply.h"

typedef struct qw_recorder qw_recorder;

/* Appends to the file. A new file is readable only by its owner. */
QW_MUST_USE qw_status qw_recorder_open(const char *path, qw_recorder **out, qw_error *err);
void qw_recorder_close(qw_recorder *recorder); /* Accepts NULL. */

/* Build the start of a line by calling these in order, the second once per header. The value of a
 * header that may hold a secret is left out. */
void qw_trace_begin(qw_buf *trace, const char *path);
void qw_trace_add_header(qw_buf *trace, const char *name, const char *value);
void qw_trace_add_body(qw_buf *trace, const qw_json *body);

/* Completes the line and appends it to the file, either whole or not at all. `reply` is NULL for a
 * request that generates nothing. Thread-safe. */
void qw_recorder_write(qw_recorder *recorder, qw_buf *trace, const qw_reply *reply,
                       bool interrupted);
