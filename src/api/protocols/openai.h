/* openai.h: the parts of an answer that OpenAI's APIs have in common. */
#pragma once
#include "api/generation_request.h"

/* Opens the answer, or a chunk of a stream, and its "choices" array. */
void qw_openai_begin(qw_generation_request *request, const char *object);

/* Closes the "choices" array and a chunk that is not the last. */
void qw_openai_end_chunk(qw_generation_request *request);

typedef struct {
    const char *chunk_object;
    bool streams_usage; /* See qw_openai_streams_usage. */
    const qw_outcome *outcome;
    size_t reasoning_tokens;
} qw_openai_ending;

/* Closes the "choices" array, and ends the answer or the stream with the usage and the timings. */
void qw_openai_end(qw_generation_request *request, qw_openai_ending ending);

/* Whether a stream is to end with a chunk that has the usage. */
bool qw_openai_streams_usage(const qw_json *body);

const char *qw_openai_finish_reason(qw_finish finish);

/* Writes llama.cpp's "timings" member. */
void qw_openai_put_timings(qw_buf *out, const qw_outcome *outcome);

/* Ends a stream with an error. */
void qw_openai_fail(qw_generation_request *request, qw_failure failure);
