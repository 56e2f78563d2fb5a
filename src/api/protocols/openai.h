/* openai.h: what Chat Completions and Completions write alike. */
#pragma once
#include "api/generation_request.h"

/* Opens the answer or a chunk of it, up to and including `"choices":[`. */
void qw_openai_begin(qw_generation_request *x, const char *object);

const char *qw_openai_finish_reason(qw_finish finish);

/* Appends `,"timings":{...}`. */
void qw_openai_put_timings(qw_buf *out, const qw_outcome *outcome);

/* Ends an answer, or a stream's last choice chunk, that is still open after its "choices". In a
 * stream the usage follows in a chunk of its own if the client asked, and the timings go on
 * whichever chunk is last. */
void qw_openai_end(qw_generation_request *x, const char *chunk_object, const qw_outcome *outcome);

void qw_openai_fail(qw_generation_request *x, qw_failure failure);
