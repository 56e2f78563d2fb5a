/* trace.h: reads the requests of a trace from `qwarm serve --record`. */
#pragma once
#include <stdio.h>

#include "base/json.h"

typedef struct {
    const char *path;
    size_t line; /* Of the latest entry. */
    FILE *file;
    char *text;
    size_t capacity;
    qw_json *issued_ids; /* From a call's id in the trace to its id in this replay. */
    qw_json *item_ids;   /* By position in a Responses `input`: the id of the reply put there. */
} qw_trace_reader;

/* Borrows `path`. Close the reader even after a failure. */
QW_MUST_USE qw_status qw_trace_reader_open(qw_trace_reader *reader, const char *path,
                                           qw_error *err);
void qw_trace_reader_close(qw_trace_reader *reader);

/* Gives the next entry, which the caller frees, or NULL at the end. An entry that a crash or a full
 * disk cut off is skipped with a warning. */
QW_MUST_USE qw_status qw_trace_reader_next(qw_trace_reader *reader, qw_json **out, qw_error *err);

/* Later bodies will refer to this call by the id that was issued now, as a real client's would. */
void qw_trace_reader_rename_call(qw_trace_reader *reader, const char *recorded, const char *issued);

/* The same for the item id of the reply to `body`. Traces do not record those, so the reply is
 * taken to be the item that follows this body's `input` in later ones. */
void qw_trace_reader_rename_reply(qw_trace_reader *reader, const qw_json *body,
                                  const char *reply_id);
