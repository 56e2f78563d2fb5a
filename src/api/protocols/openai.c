#include "api/protocols/openai.h"

#include <inttypes.h>

void qw_openai_begin(qw_generation_request *x, const char *object) {
    qw_buf_printf(&x->out, "%s{\"id\":\"%s\",\"object\":\"%s\",\"created\":%" PRIu64,
                  x->stream ? "data: " : "", x->id, object, x->created);
    qw_json_put_text(&x->out, "model", qw_str_of(x->service->model_name));
    qw_buf_puts(&x->out, ",\"choices\":[");
}

const char *qw_openai_finish_reason(qw_finish finish) {
    return finish == QW_FINISH_LENGTH       ? "length"
           : finish == QW_FINISH_TOOL_CALLS ? "tool_calls"
                                            : "stop";
}

static void put_usage(qw_buf *out, const qw_outcome *o) {
    qw_buf_printf(
        out,
        ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
        "\"prompt_tokens_details\":{\"cached_tokens\":%zu}}",
        o->prompt_tokens, o->generated_tokens, o->prompt_tokens + o->generated_tokens,
        o->cached_tokens);
}

static void put_phase(qw_buf *out, const char *name, size_t tokens, double seconds, double rate) {
    qw_buf_printf(out,
                  ",\"%s_n\":%zu,\"%s_ms\":%.3f,\"%s_per_token_ms\":%.6f,\"%s_per_second\":%.3f",
                  name, tokens, name, seconds * 1000, name, rate > 0 ? 1000 / rate : 0, name, rate);
}

void qw_openai_put_timings(qw_buf *out, const qw_outcome *o) {
    qw_buf_printf(out, ",\"timings\":{\"cache_n\":%zu", o->cached_tokens);
    put_phase(out, "prompt", o->computed_tokens, o->prefill_seconds, qw_prefill_rate(o));
    put_phase(out, "predicted", o->generated_tokens, o->decode_seconds, qw_decode_rate(o));
    if (qw_of_all_sources(o->drafted_tokens) > 0)
        qw_buf_printf(out, ",\"draft_n\":%zu,\"draft_n_accepted\":%zu",
                      qw_of_all_sources(o->drafted_tokens), qw_of_all_sources(o->accepted_tokens));
    qw_buf_printf(out, ",\"queue_ms\":%.3f,\"restore_ms\":%.3f,\"ttft_ms\":%.3f}",
                  o->queue_seconds * 1000, o->restore_seconds * 1000,
                  o->first_token_seconds * 1000);
}

static void end_stream(qw_generation_request *x, const char *object, const qw_outcome *outcome) {
    if (qw_json_is_true(qw_json_get(qw_json_get(x->body, "stream_options"), "include_usage"))) {
        qw_event_end(&x->out);
        qw_openai_begin(x, object);
        qw_buf_putc(&x->out, ']');
        put_usage(&x->out, outcome);
    }
    qw_openai_put_timings(&x->out, outcome);
    qw_event_end(&x->out);
    qw_buf_puts(&x->out, "data: [DONE]\n\n");
}

void qw_openai_end(qw_generation_request *x, const char *chunk_object, const qw_outcome *outcome) {
    if (x->stream) {
        end_stream(x, chunk_object, outcome);
        return;
    }
    put_usage(&x->out, outcome);
    qw_openai_put_timings(&x->out, outcome);
    qw_buf_putc(&x->out, '}');
}

void qw_openai_fail(qw_generation_request *x, qw_failure failure) {
    qw_buf_puts(&x->out, "data: ");
    qw_failure_write(&x->out, QW_OPENAI, failure);
    qw_buf_puts(&x->out, "\n\ndata: [DONE]\n\n");
}
