/* record.h: traces for `qwarm bench replay`: a line of JSON per request, with its path, headers,
 * body and reply. Thread-safe. */
#pragma once
#include "reply/reply.h"

typedef struct qw_recorder qw_recorder;

/* Appends to the file, which only its owner may read. */
QW_MUST_USE qw_status qw_recorder_open(const char *path, qw_recorder **out, qw_error *err);
void qw_recorder_close(qw_recorder *recorder); /* Accepts NULL. */

/* A trace starts with the request. It shares the body; release it with qw_json_free. */
qw_json *qw_trace_begin(const char *path, qw_json *body);
/* Leaves out the value of any header that may hold a secret. */
void qw_trace_add_header(qw_json *trace, const char *name, const char *value);

/* `reply` is NULL for a request that generates nothing. */
void qw_recorder_write(qw_recorder *recorder, qw_json *trace, const qw_reply *reply,
                       bool interrupted);
