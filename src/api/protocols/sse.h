/* sse.h: server-sent events whose data is a JSON object. */
#pragma once
#include "api/failure.h"

/* Opens an event and its object. With a `type`, the event has that name, and the object has it as
 * its first member. `type` may be NULL. */
void qw_sse_begin(qw_buf *out, const char *type);

/* Closes the object and the event. */
void qw_sse_end(qw_buf *out);

/* Writes a whole event that reports an error. */
void qw_sse_put_failure(qw_buf *out, qw_dialect dialect, qw_failure failure);
