/* Writes the answers of OpenAI's Responses. */
#include <stdio.h>

#include "api/protocols/handlers.h"
#include "api/protocols/openai.h"
#include "api/protocols/responses_request.h"
#include "api/protocols/sse.h"
#include "api/protocols/tools.h"
#include "base/python_json.h"

typedef struct {
    qw_buf settings; /* The request's members that every response object repeats. */
    size_t events_sent;
    size_t content_sent; /* Bytes of the open item's content. */
} response_state;

typedef enum { REASONING, MESSAGE, FUNCTION_CALL, CUSTOM_CALL } item_type;

/* The protocol's names for each type of item. */
static const struct {
    const char *type, *id_prefix;
    const char *delta_event, *done_event;
    const char *content_key;
} NAMES[] = {
    {"reasoning", "rs", "response.reasoning_text.delta", "response.reasoning_text.done", "text"},
    {"message", "msg", "response.output_text.delta", "response.output_text.done", "text"},
    {"function_call", "fc", "response.function_call_arguments.delta",
     "response.function_call_arguments.done", "arguments"},
    {"custom_tool_call", "ctc", "response.custom_tool_call_input.delta",
     "response.custom_tool_call_input.done", "input"},
};

static qw_status read_request(qw_generation_request *request, const qw_json *body, qw_error *err) {
    static const struct {
        const char *key, *default_json;
    } REPEATED[] = {{"instructions", "null"},
                    {"max_output_tokens", "null"},
                    {"parallel_tool_calls", "true"},
                    {"tool_choice", "\"auto\""},
                    {"tools", "[]"}};
    response_state *state = request->state;
    QW_TRY(qw_responses_read(request, body, err));
    for (size_t i = 0; i < QW_COUNT(REPEATED); i++) {
        const qw_json *value = qw_json_get(body, REPEATED[i].key);
        qw_json_put_key(&state->settings, qw_str_of(REPEATED[i].key));
        if (value)
            qw_python_dumps(&state->settings, value);
        else
            qw_json_put_raw(&state->settings, NULL, qw_str_of(REPEATED[i].default_json));
    }
    /* A stream starts with two more copies. */
    qw_count_state_bytes(request, 3 * state->settings.size);
    return QW_OK;
}

static void free_state(void *state) {
    qw_buf_free(&((response_state *)state)->settings);
}

static item_type type_of(const qw_item *item) {
    if (item->kind == QW_ITEM_CALL)
        return item->tool && item->tool->freeform ? CUSTOM_CALL : FUNCTION_CALL;
    return item->kind == QW_ITEM_TEXT ? MESSAGE : REASONING;
}

static qw_str content_of(const qw_item *item) {
    return qw_buf_str(type_of(item) == CUSTOM_CALL ? &item->input : &item->text);
}

static size_t index_of(const qw_generation_request *request, const qw_item *item) {
    return (size_t)(item - request->turn->reply.items.items);
}

static bool is_incomplete_call(const qw_item *item) {
    return item->kind == QW_ITEM_CALL && !item->complete;
}

static const char *status_of(const qw_generation_request *request, const qw_item *item) {
    const qw_reply *reply = &request->turn->reply;
    bool last = index_of(request, item) + 1 == reply->items.count;
    return last && !item->complete && reply->finish == QW_FINISH_LENGTH ? "incomplete"
                                                                        : "completed";
}

static void put_empty_array(qw_buf *out, const char *key) {
    qw_json_begin_array(out, key);
    qw_json_end_array(out);
}

/* The id is PREFIX_REPLY_INDEX. A client that sends it back proves that the reply is its own. */
static void put_item_id(qw_generation_request *request, const char *key, const qw_item *item) {
    char id[QW_ID_SIZE + 32];
    snprintf(id, sizeof id, "%s_%s_%zu", NAMES[type_of(item)].id_prefix,
             request->turn->prepared.reply_id, index_of(request, item));
    qw_json_put_string(&request->out, key, id);
}

/* Writes the one content part of a message or of reasoning. */
static void put_part(qw_buf *out, const char *key, const qw_item *item, bool whole) {
    qw_json_begin_object(out, key);
    qw_json_put_string(out, "type", item->kind == QW_ITEM_TEXT ? "output_text" : "reasoning_text");
    if (item->kind == QW_ITEM_TEXT) {
        put_empty_array(out, "annotations");
        put_empty_array(out, "logprobs");
    }
    qw_json_put_text(out, "text", whole ? content_of(item) : QW_STR(""));
    qw_json_end_object(out);
}

/* Writes a whole item, or the empty one that starts it in a stream. */
static void put_item(qw_generation_request *request, const char *key, const qw_item *item,
                     bool whole) {
    qw_buf *out = &request->out;
    item_type type = type_of(item);
    qw_json_begin_object(out, key);
    qw_json_put_string(out, "type", NAMES[type].type);
    qw_json_put_string(out, "status", whole ? status_of(request, item) : "in_progress");
    put_item_id(request, "id", item);
    if (item->kind == QW_ITEM_CALL) {
        bool grouped = item->tool && item->tool->group.size > 0;
        qw_put_call_id(out, "call_id", "call_", item);
        if (grouped) qw_json_put_text(out, "namespace", item->tool->group);
        qw_json_put_text(out, "name", grouped ? item->tool->short_name : qw_buf_str(&item->name));
        qw_json_put_text(out, NAMES[type].content_key, whole ? content_of(item) : QW_STR(""));
    } else {
        if (type == MESSAGE) qw_json_put_string(out, "role", "assistant");
        if (type == REASONING) put_empty_array(out, "summary");
        qw_json_begin_array(out, "content");
        if (whole) put_part(out, NULL, item, true);
        qw_json_end_array(out);
    }
    qw_json_end_object(out);
}

/* Opens a response object, and writes the members that do not depend on the reply. `failure` is
 * NULL unless it has failed. */
static void begin_response(qw_generation_request *request, const char *status,
                           const qw_failure *failure) {
    const response_state *state = request->state;
    qw_buf *out = &request->out;
    qw_json_begin_object(out, request->stream ? "response" : NULL);
    qw_json_put_string(out, "id", request->id);
    qw_json_put_string(out, "object", "response");
    qw_json_put_size(out, "created_at", request->created);
    qw_json_put_string(out, "status", status);
    qw_json_put_bool(out, "store", false);
    qw_json_put_string(out, "model", request->runtime->model_name);
    qw_json_put_raw(out, NULL, qw_buf_str(&state->settings));
    if (!failure) {
        qw_json_put_null(out, "error");
        return;
    }
    qw_json_begin_object(out, "error");
    qw_json_put_string(out, "code", qw_failure_code(*failure));
    qw_json_put_string(out, "message", failure->message);
    qw_json_end_object(out);
}

static void put_usage(qw_buf *out, const qw_turn *turn) {
    const qw_outcome *outcome = &turn->outcome;
    qw_json_begin_object(out, "usage");
    qw_json_put_size(out, "input_tokens", outcome->prompt_tokens);
    qw_json_begin_object(out, "input_tokens_details");
    qw_json_put_size(out, "cached_tokens", outcome->cached_tokens);
    qw_json_put_size(out, "cache_write_tokens", 0);
    qw_json_end_object(out);
    qw_json_put_size(out, "output_tokens", outcome->generated_tokens);
    qw_json_begin_object(out, "output_tokens_details");
    qw_json_put_size(out, "reasoning_tokens", turn->reasoning_tokens);
    qw_json_end_object(out);
    qw_json_put_size(out, "total_tokens", outcome->prompt_tokens + outcome->generated_tokens);
    qw_json_end_object(out);
}

static void put_whole_response(qw_generation_request *request) {
    const qw_reply *reply = &request->turn->reply;
    qw_buf *out = &request->out;
    bool incomplete = reply->finish == QW_FINISH_LENGTH;
    begin_response(request, incomplete ? "incomplete" : "completed", NULL);
    if (incomplete) {
        qw_json_begin_object(out, "incomplete_details");
        qw_json_put_string(out, "reason", "max_output_tokens");
        qw_json_end_object(out);
    } else {
        qw_json_put_null(out, "incomplete_details");
    }
    qw_json_begin_array(out, "output");
    for (size_t i = 0; i < reply->items.count; i++)
        if (!is_incomplete_call(&reply->items.items[i]))
            put_item(request, NULL, &reply->items.items[i], true);
    qw_json_end_array(out);
    put_usage(out, request->turn);
    qw_openai_put_timings(out, &request->turn->outcome);
    qw_json_end_object(out);
}

static void begin_event(qw_generation_request *request, const char *type) {
    response_state *state = request->state;
    qw_sse_begin(&request->out, type);
    qw_json_put_size(&request->out, "sequence_number", state->events_sent++);
}

/* Writes an event whose response has no output: it is still in progress, or it has failed. */
static void put_status_event(qw_generation_request *request, const char *type,
                             const qw_failure *failure) {
    qw_buf *out = &request->out;
    begin_event(request, type);
    begin_response(request, failure ? "failed" : "in_progress", failure);
    qw_json_put_null(out, "incomplete_details");
    put_empty_array(out, "output");
    qw_json_put_null(out, "usage");
    qw_json_end_object(out);
    qw_sse_end(out);
}

static void keep_alive(qw_generation_request *request) {
    put_status_event(request, "response.in_progress", NULL);
}

static void open_stream(qw_generation_request *request) {
    put_status_event(request, "response.created", NULL);
    keep_alive(request);
}

static void fail(qw_generation_request *request, qw_failure failure) {
    put_status_event(request, "response.failed", &failure);
}

static void begin_content_event(qw_generation_request *request, const char *type,
                                const qw_item *item) {
    begin_event(request, type);
    qw_json_put_size(&request->out, "output_index", index_of(request, item));
    put_item_id(request, "item_id", item);
    if (item->kind != QW_ITEM_CALL) qw_json_put_size(&request->out, "content_index", 0);
}

static void put_part_event(qw_generation_request *request, const qw_item *item, bool done) {
    if (item->kind == QW_ITEM_CALL) return;
    begin_content_event(request,
                        done ? "response.content_part.done" : "response.content_part.added", item);
    put_part(&request->out, "part", item, done);
    qw_sse_end(&request->out);
}

static void put_item_event(qw_generation_request *request, const qw_item *item, bool done) {
    begin_event(request, done ? "response.output_item.done" : "response.output_item.added");
    qw_json_put_size(&request->out, "output_index", index_of(request, item));
    put_item(request, "item", item, done);
    qw_sse_end(&request->out);
}

static void put_text_event(qw_generation_request *request, const char *type, const qw_item *item,
                           const char *key, qw_str text) {
    qw_buf *out = &request->out;
    begin_content_event(request, type, item);
    qw_json_put_text(out, key, text);
    if (item->kind == QW_ITEM_TEXT) put_empty_array(out, "logprobs");
    if (strcmp(key, "arguments") == 0) qw_json_put_text(out, "name", qw_buf_str(&item->name));
    qw_sse_end(out);
}

static void begin_item(qw_generation_request *request, const qw_item *item) {
    response_state *state = request->state;
    state->content_sent = 0;
    put_item_event(request, item, false);
    put_part_event(request, item, false);
}

/* `text` is not used, because a custom call streams its raw input instead of JSON arguments. */
static void add_to_item(qw_generation_request *request, const qw_item *item, qw_str text) {
    response_state *state = request->state;
    qw_str more = qw_str_from(content_of(item), state->content_sent);
    if (more.size > 0)
        put_text_event(request, NAMES[type_of(item)].delta_event, item, "delta", more);
    state->content_sent += more.size;
}

/* Codex runs a call as soon as its item is done, so a call that was cut off is never marked done.
 */
static void end_item(qw_generation_request *request, const qw_item *item) {
    if (is_incomplete_call(item)) return;
    item_type type = type_of(item);
    put_text_event(request, NAMES[type].done_event, item, NAMES[type].content_key,
                   content_of(item));
    put_part_event(request, item, true);
    put_item_event(request, item, true);
}

static void finish(qw_generation_request *request) {
    bool incomplete = request->turn->reply.finish == QW_FINISH_LENGTH;
    if (request->stream)
        begin_event(request, incomplete ? "response.incomplete" : "response.completed");
    put_whole_response(request);
    if (request->stream) qw_sse_end(&request->out);
}

qw_status qw_route_responses(qw_http_call *call, qw_error *err) {
    static const qw_protocol RESPONSES = {
        .dialect = QW_OPENAI,
        .id_prefix = "resp_",
        .state_bytes = sizeof(response_state),
        .free_state = free_state,
        .read = read_request,
        .open = open_stream,
        .begin_item = begin_item,
        .add_to_item = add_to_item,
        .end_item = end_item,
        .keep_alive = keep_alive,
        .fail = fail,
        .streams_overflow = true, /* Codex only recognises it as a response.failed event. */
        .finish = finish,
    };
    return qw_generation_request_start(call, &RESPONSES, err);
}
