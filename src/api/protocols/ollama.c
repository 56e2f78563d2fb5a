/* Ollama's /api/chat and /api/generate. A stream has one JSON object on each line. */
#include <stdlib.h>

#include "api/protocols/handlers.h"
#include "api/protocols/logprobs.h"
#include "api/protocols/ollama_context.h"
#include "api/protocols/ollama_request.h"
#include "api/protocols/tools.h"
#include "base/clock.h"

typedef struct {
    bool is_chat;
    qw_bare_prompt bare; /* Has no tokens if the turn is on the conversation. */
    double started_at;
    size_t calls_sent, samples_sent;
    size_t line_start; /* In the request's `out`. */
} ollama_state;

static qw_status read_chat(qw_generation_request *request, const qw_json *body, qw_error *err) {
    *(ollama_state *)request->state = (ollama_state){.is_chat = true, .started_at = qw_now()};
    return qw_ollama_read_chat(request, body, err);
}

static qw_status read_generate(qw_generation_request *request, const qw_json *body, qw_error *err) {
    ollama_state *state = request->state;
    state->started_at = qw_now();
    return qw_ollama_read_generate(request, body, &state->bare, err);
}

static qw_status start_turn(qw_generation_request *request, qw_turn **out, qw_error *err) {
    const ollama_state *state = request->state;
    if (state->bare.tokens.count > 0) return qw_start_bare_turn(request, &state->bare, out, err);
    return qw_turn_start(request->runtime->chat, &request->conversation, &request->generation,
                         request->id, out, err);
}

static void free_state(void *state) {
    free(((ollama_state *)state)->bare.tokens.items);
}

/* --- Lines --- */

/* Ends the line of JSON that starts at `start`. It may not hold anything that a client takes for a
 * line break: Python's also splits at three Unicode characters, and a call's arguments may have
 * line breaks between their values. */
static void end_line(qw_buf *out, size_t start) {
    static const char *const BREAKS[][2] = {{"\n", " "},
                                            {"\r", " "},
                                            {"\xc2\x85", "\\u0085"},
                                            {"\xe2\x80\xa8", "\\u2028"},
                                            {"\xe2\x80\xa9", "\\u2029"}};
    qw_buf line = {0};
    for (qw_str rest = qw_str_from(qw_buf_str(out), start); rest.size > 0;) {
        size_t i = 0;
        while (i < QW_COUNT(BREAKS) && !qw_str_starts(rest, BREAKS[i][0])) i++;
        bool breaks = i < QW_COUNT(BREAKS);
        qw_buf_append(&line, breaks ? qw_str_of(BREAKS[i][1]) : qw_str_slice(rest, 0, 1));
        rest = qw_str_from(rest, breaks ? strlen(BREAKS[i][0]) : 1);
    }
    qw_buf_truncate(out, start);
    qw_buf_append(out, qw_buf_str(&line));
    qw_buf_putc(out, '\n');
    qw_buf_free(&line);
}

/* Opens an answer or a chunk and, for a chat, its "message". */
static void begin_answer(qw_buf *out, const qw_runtime *runtime, bool is_chat, qw_str text,
                         qw_str thinking) {
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "model", runtime->model_name);
    qw_json_put_time(out, "created_at", qw_wall_ns());
    if (is_chat) {
        qw_json_begin_object(out, "message");
        qw_json_put_string(out, "role", "assistant");
    }
    qw_json_put_text(out, is_chat ? "content" : "response", text);
    if (thinking.size > 0) qw_json_put_text(out, "thinking", thinking);
}

static void begin_chunk(qw_generation_request *request, qw_str text, qw_str thinking) {
    ollama_state *state = request->state;
    state->line_start = request->out.size;
    begin_answer(&request->out, request->runtime, state->is_chat, text, thinking);
}

static void end_message(qw_generation_request *request) {
    const ollama_state *state = request->state;
    if (state->is_chat) qw_json_end_object(&request->out);
}

static void end_chunk(qw_generation_request *request, bool done) {
    ollama_state *state = request->state;
    if (state->samples_sent < request->turn->samples.count)
        qw_put_logprobs(request, "logprobs", &state->samples_sent);
    qw_json_put_bool(&request->out, "done", done);
    qw_json_end_object(&request->out);
    end_line(&request->out, state->line_start);
}

/* --- The reply --- */

/* Writes "tool_calls" with the complete calls among the items. */
static void put_calls(qw_generation_request *request, const qw_item *items, size_t count) {
    ollama_state *state = request->state;
    qw_buf *out = &request->out;
    qw_json_begin_array(out, "tool_calls");
    for (const qw_item *call = items; call < items + count; call++) {
        if (!call->complete) continue;
        qw_json_begin_object(out, NULL);
        qw_put_call_id(out, "id", "call_", call);
        qw_json_begin_object(out, "function");
        qw_json_put_size(out, "index", state->calls_sent++);
        qw_json_put_text(out, "name", qw_buf_str(&call->name));
        qw_json_put_raw(out, "arguments", qw_buf_str(&call->text));
        qw_json_end_object(out);
        qw_json_end_object(out);
    }
    qw_json_end_array(out);
}

/* `call` may be NULL. */
static void put_chunk(qw_generation_request *request, qw_str text, qw_str thinking,
                      const qw_item *call) {
    begin_chunk(request, text, thinking);
    if (call) put_calls(request, call, 1);
    end_message(request);
    end_chunk(request, false);
}

static void add_to_item(qw_generation_request *request, const qw_item *item, qw_str text) {
    if (item->kind == QW_ITEM_TEXT) put_chunk(request, text, QW_STR(""), NULL);
    if (item->kind == QW_ITEM_REASONING) put_chunk(request, QW_STR(""), text, NULL);
}

/* A call is sent whole, since its arguments are an object and not text. */
static void end_item(qw_generation_request *request, const qw_item *item) {
    if (item->complete) put_chunk(request, QW_STR(""), QW_STR(""), item);
}

static void keep_alive(qw_generation_request *request) {
    put_chunk(request, QW_STR(""), QW_STR(""), NULL);
}

static void fail(qw_generation_request *request, qw_failure failure) {
    size_t start = request->out.size;
    qw_failure_write(&request->out, QW_OLLAMA, failure);
    end_line(&request->out, start);
}

/* Clients divide by durations, so none is 0. */
static void put_duration(qw_buf *out, const char *key, double seconds) {
    qw_json_put_size(out, key, qw_max(1, (size_t)(seconds * QW_NS_PER_SECOND)));
}

static void put_figures(qw_buf *out, const qw_outcome *o, double total_seconds) {
    put_duration(out, "total_duration", total_seconds);
    put_duration(out, "load_duration", o->queue_seconds + o->restore_seconds);
    qw_json_put_size(out, "prompt_eval_count", o->prompt_tokens);
    qw_json_put_size(out, "prompt_eval_cached_count", o->cached_tokens);
    put_duration(out, "prompt_eval_duration", o->prefill_seconds);
    qw_json_put_size(out, "eval_count", o->generated_tokens);
    put_duration(out, "eval_duration", o->decode_seconds);
}

static void finish(qw_generation_request *request) {
    const ollama_state *state = request->state;
    const qw_reply *reply = &request->turn->reply;
    qw_buf text = {0};
    qw_buf thinking = {0};
    if (!request->stream) {
        qw_reply_join(reply, QW_ITEM_TEXT, &text);
        qw_reply_join(reply, QW_ITEM_REASONING, &thinking);
    }
    begin_chunk(request, qw_buf_str(&text), qw_buf_str(&thinking));
    if (!request->stream && qw_reply_complete_calls(reply) > 0)
        put_calls(request, reply->items.items, reply->items.count);
    end_message(request);
    qw_json_put_string(&request->out, "done_reason",
                       reply->finish == QW_FINISH_LENGTH ? "length" : "stop");
    if (!state->is_chat && state->bare.tokens.count == 0) qw_ollama_put_context(request);
    put_figures(&request->out, &request->turn->outcome, qw_now() - state->started_at);
    end_chunk(request, true);
    qw_buf_free(&thinking);
    qw_buf_free(&text);
}

/* --- Routes --- */

#define PROTOCOL(reader)                                                                           \
    {                                                                                              \
        .dialect = QW_OLLAMA, .id_prefix = "ollama-", .state_bytes = sizeof(ollama_state),         \
        .free_state = free_state, .read = (reader), .start_turn = start_turn,                      \
        .streams_by_default = true, .stream_type = "application/x-ndjson",                         \
        .add_to_item = add_to_item, .end_item = end_item, .keep_alive = keep_alive, .fail = fail,  \
        .finish = finish,                                                                          \
    }

/* A number of seconds, or a duration such as "0s". */
static bool is_zero_duration(const qw_json *value) {
    qw_str text = qw_json_text(value);
    if (qw_json_is_number(value)) return json_object_get_double(value) == 0;
    return qw_str_starts(text, "0") && strcspn(text.data, "123456789") == text.size;
}

/* A request without a prompt asks to load the model, or with a `keep_alive` of 0 to unload it. A
 * model that is not loaded stays so until a prompt comes for it. */
static qw_status answer_empty_request(qw_http_call *call, bool is_chat) {
    bool unloads = is_zero_duration(qw_json_get(call->body, "keep_alive"));
    if (unloads) qw_engine_unload(call->runtime->engine);
    begin_answer(&call->out, call->runtime, is_chat, QW_STR(""), QW_STR(""));
    if (is_chat) qw_json_end_object(&call->out);
    qw_json_put_string(&call->out, "done_reason", unloads ? "unload" : "load");
    qw_json_put_bool(&call->out, "done", true);
    qw_json_end_object(&call->out);
    end_line(&call->out, 0);
    return QW_OK;
}

qw_status qw_route_ollama_chat(qw_http_call *call, qw_error *err) {
    static const qw_protocol CHAT = PROTOCOL(read_chat);
    if (!qw_field_is_set(qw_json_get(call->body, "messages")))
        return answer_empty_request(call, true);
    return qw_generation_request_start(call, &CHAT, err);
}

qw_status qw_route_ollama_generate(qw_http_call *call, qw_error *err) {
    static const qw_protocol GENERATE = PROTOCOL(read_generate);
    static const char *const INPUTS[] = {"prompt", "suffix", "images"};
    for (size_t i = 0; i < QW_COUNT(INPUTS); i++)
        if (qw_field_is_set(qw_json_get(call->body, INPUTS[i])))
            return qw_generation_request_start(call, &GENERATE, err);
    return answer_empty_request(call, false);
}
