#include "api/protocols/openai.h"

#include <stdio.h>

#include "api/protocols/fields.h"
#include "api/protocols/sse.h"

#define END_OF_STREAM "data: [DONE]\n\n"

void qw_openai_begin(qw_generation_request *request, const char *object) {
    qw_buf *out = &request->out;
    if (request->stream)
        qw_sse_begin(out, NULL);
    else
        qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "id", request->id);
    qw_json_put_string(out, "object", object);
    qw_json_put_size(out, "created", request->created);
    qw_json_put_string(out, "model", request->runtime->model_name);
    qw_json_begin_array(out, "choices");
}

void qw_openai_end_chunk(qw_generation_request *request) {
    qw_json_end_array(&request->out);
    qw_sse_end(&request->out);
}

bool qw_openai_streams_usage(const qw_json *body) {
    return qw_json_is_true(qw_field_at(body, "stream_options.include_usage"));
}

const char *qw_openai_finish_reason(qw_finish finish) {
    return finish == QW_FINISH_LENGTH       ? "length"
           : finish == QW_FINISH_TOOL_CALLS ? "tool_calls"
                                            : "stop";
}

static void put_usage(qw_buf *out, const qw_outcome *outcome, size_t reasoning_tokens) {
    qw_json_begin_object(out, "usage");
    qw_json_put_size(out, "prompt_tokens", outcome->prompt_tokens);
    qw_json_put_size(out, "completion_tokens", outcome->generated_tokens);
    qw_json_put_size(out, "total_tokens", outcome->prompt_tokens + outcome->generated_tokens);
    qw_json_begin_object(out, "prompt_tokens_details");
    qw_json_put_size(out, "cached_tokens", outcome->cached_tokens);
    qw_json_end_object(out);
    qw_json_begin_object(out, "completion_tokens_details");
    qw_json_put_size(out, "reasoning_tokens", reasoning_tokens);
    qw_json_end_object(out);
    qw_json_end_object(out);
}

static void put_phase(qw_buf *out, const char *phase, size_t tokens, double seconds, double rate) {
    const struct {
        const char *suffix;
        double value;
        int decimals;
    } figures[] = {{"n", (double)tokens, 0},
                   {"ms", seconds * 1000, 3},
                   {"per_token_ms", rate > 0 ? 1000 / rate : 0, 6},
                   {"per_second", rate, 3}};
    for (size_t i = 0; i < QW_COUNT(figures); i++) {
        char key[32];
        snprintf(key, sizeof key, "%s_%s", phase, figures[i].suffix);
        qw_json_put_decimal(out, key, figures[i].value, figures[i].decimals);
    }
}

void qw_openai_put_timings(qw_buf *out, const qw_outcome *o) {
    qw_json_begin_object(out, "timings");
    qw_json_put_size(out, "cache_n", o->cached_tokens);
    put_phase(out, "prompt", o->computed_tokens, o->prefill_seconds, qw_prefill_rate(o));
    put_phase(out, "predicted", o->generated_tokens, o->decode_seconds, qw_decode_rate(o));
    if (qw_of_all_sources(o->drafted_tokens) > 0) {
        qw_json_put_size(out, "draft_n", qw_of_all_sources(o->drafted_tokens));
        qw_json_put_size(out, "draft_n_accepted", qw_of_all_sources(o->accepted_tokens));
    }
    qw_json_put_decimal(out, "queue_ms", o->queue_seconds * 1000, 3);
    qw_json_put_decimal(out, "restore_ms", o->restore_seconds * 1000, 3);
    qw_json_put_decimal(out, "ttft_ms", o->first_token_seconds * 1000, 3);
    qw_json_end_object(out);
}

void qw_openai_end(qw_generation_request *request, qw_openai_ending ending) {
    qw_buf *out = &request->out;
    if (request->stream && ending.streams_usage) {
        qw_openai_end_chunk(request);
        qw_openai_begin(request, ending.chunk_object);
    }
    qw_json_end_array(out);
    if (!request->stream || ending.streams_usage)
        put_usage(out, ending.outcome, ending.reasoning_tokens);
    qw_openai_put_timings(out, ending.outcome);
    if (!request->stream) {
        qw_json_end_object(out);
        return;
    }
    qw_sse_end(out);
    qw_buf_puts(out, END_OF_STREAM);
}

void qw_openai_fail(qw_generation_request *request, qw_failure failure) {
    qw_sse_put_failure(&request->out, QW_OPENAI, failure);
    qw_buf_puts(&request->out, END_OF_STREAM);
}
