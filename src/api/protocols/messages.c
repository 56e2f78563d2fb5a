/* Anthropic's Messages, and its count_tokens. */
#include "api/protocols/anthropic_blocks.h"
#include "api/protocols/content.h"
#include "api/protocols/generation_settings.h"
#include "api/protocols/handlers.h"
#include "api/protocols/sse.h"
#include "api/protocols/tools.h"

/* Some clients only send reasoning back if it has a signature. The server never checks it. */
#define SIGNATURE "cXdhcm0="

/* --- Reading the request --- */

static bool is_hosted_tool(const qw_json *tool) {
    qw_str type = qw_json_get_text(tool, "type");
    return !qw_json_get(tool, "input_schema") && type.size > 0 && !qw_str_is(type, "custom");
}

static qw_status read_tool(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_generation_request *request = context;
    if (qw_str_is(qw_json_get_text(json, "type"), "function") && is_hosted_tool(json))
        return QW_FAIL(err, QW_INVALID,
                       "this tool is in OpenAI's form; Messages needs 'name' and 'input_schema'");
    if (is_hosted_tool(json)) {
        qw_add_hosted_tool(request, qw_json_get_text(json, "type"));
        return QW_OK;
    }
    return qw_read_anthropic_tool(request, json, err);
}

/* A hosted tool cannot be called here, so a choice that names one becomes "auto". */
static void ignore_choice_of_hosted_tool(qw_conversation *c, const qw_json *tools) {
    for (size_t i = 0; i < qw_json_length(tools) && c->required_tool.size > 0; i++) {
        const qw_json *tool = qw_json_at(tools, i);
        if (is_hosted_tool(tool) && qw_str_equal(c->required_tool, qw_json_get_text(tool, "name")))
            c->call_policy = QW_CALLS_AUTO;
    }
}

static qw_status read_system_block(void *context, const qw_json *block, size_t index,
                                   qw_error *err) {
    qw_generation_request *request = context;
    qw_content content = {request, QW_SYSTEM};
    qw_status st = qw_content_add_part(&content, block, err);
    qw_message *message = qw_conversation_add(&request->conversation, QW_SYSTEM, index, QW_STR(""));
    qw_content_finish(&content, message);
    message->is_block = true;
    return st;
}

static qw_status read_request(qw_generation_request *request, const qw_json *body, qw_error *err) {
    qw_conversation *c = &request->conversation;
    if (qw_json_length(qw_json_get(body, "messages")) == 0)
        return QW_FAIL(err, QW_INVALID, "'messages' must be a list of at least one message");
    QW_TRY(qw_refuse_functions(body, err));
    QW_TRY(qw_read_tools(request, body, "tools", read_tool, request, err));
    QW_TRY(qw_read_tool_choice(request, body, err));
    ignore_choice_of_hosted_tool(c, qw_json_get(body, "tools"));
    const qw_json *system = qw_json_get(body, "system");
    if (!qw_json_is_string(system))
        QW_TRY(qw_read_each(body, "system", read_system_block, request, err));
    else if (qw_json_text(system).size > 0)
        QW_TRY(qw_add_message(request, QW_SYSTEM, 0, system, err));
    QW_TRY(qw_read_each(body, "messages", qw_read_anthropic_message, request, err));
    c->continues_last = qw_ends_with_answer(c);
    c->thinking = QW_OFF;
    return qw_read_chat_settings(request, body, err);
}

/* --- Writing the answer --- */

/* The content block that a stream has open. A keep-alive may open one before the reply has begun.
 */
typedef struct {
    size_t index;
    bool open;
    qw_item_kind kind;
} stream_block;

/* Anthropic's three input counts do not overlap. */
static void put_usage(qw_buf *out, const qw_outcome *outcome, size_t thinking_tokens) {
    qw_json_begin_object(out, "usage");
    qw_json_put_size(out, "input_tokens", outcome->prompt_tokens - outcome->cached_tokens);
    qw_json_put_size(out, "cache_read_input_tokens", outcome->cached_tokens);
    qw_json_put_size(out, "cache_creation_input_tokens", 0);
    qw_json_put_size(out, "output_tokens", outcome->generated_tokens);
    qw_json_begin_object(out, "output_tokens_details");
    qw_json_put_size(out, "thinking_tokens", thinking_tokens);
    qw_json_end_object(out);
    qw_json_end_object(out);
}

/* `reply` is NULL at the start of a stream. */
static void put_stop(qw_buf *out, const qw_reply *reply) {
    static const char *const REASONS[] = {[QW_FINISH_STOP] = "end_turn",
                                          [QW_FINISH_STOP_STRING] = "stop_sequence",
                                          [QW_FINISH_TOOL_CALLS] = "tool_use",
                                          [QW_FINISH_LENGTH] = "max_tokens"};
    qw_json_put_string(out, "stop_reason", reply ? REASONS[reply->finish] : NULL);
    if (reply && reply->finish == QW_FINISH_STOP_STRING)
        qw_json_put_text(out, "stop_sequence", reply->stop_string);
    else
        qw_json_put_null(out, "stop_sequence");
}

/* Opens the message and its "content" array. */
static void begin_message(qw_generation_request *request, const char *key) {
    qw_buf *out = &request->out;
    qw_json_begin_object(out, key);
    qw_json_put_string(out, "id", request->id);
    qw_json_put_string(out, "type", "message");
    qw_json_put_string(out, "role", "assistant");
    qw_json_put_string(out, "model", request->runtime->model_name);
    qw_json_begin_array(out, "content");
}

/* Writes a whole block, or the empty one that starts it in a stream. */
static void put_block(qw_buf *out, const char *key, const qw_item *item, bool whole) {
    qw_str text = whole ? qw_buf_str(&item->text) : QW_STR("");
    qw_json_begin_object(out, key);
    if (item->kind == QW_ITEM_CALL) {
        qw_json_put_string(out, "type", "tool_use");
        qw_put_call_id(out, "id", "toolu_", item);
        qw_json_put_text(out, "name", qw_buf_str(&item->name));
        qw_json_put_raw(out, "input", whole ? text : QW_STR("{}"));
    } else if (item->kind == QW_ITEM_TEXT) {
        qw_json_put_string(out, "type", "text");
        qw_json_put_text(out, "text", text);
    } else {
        qw_json_put_string(out, "type", "thinking");
        qw_json_put_string(out, "signature", whole ? SIGNATURE : "");
        qw_json_put_text(out, "thinking", text);
    }
    qw_json_end_object(out);
}

static void open_stream(qw_generation_request *request) {
    qw_buf *out = &request->out;
    qw_sse_begin(out, "message_start");
    begin_message(request, "message");
    qw_json_end_array(out);
    put_stop(out, NULL);
    /* How much is cached is only known once the request runs; message_delta corrects the counts. */
    put_usage(out, &(qw_outcome){.prompt_tokens = request->turn->prepared.prompt.tokens.count}, 0);
    qw_json_end_object(out);
    qw_sse_end(out);
}

static void begin_block_event(qw_generation_request *request, const char *type) {
    const stream_block *block = request->state;
    qw_sse_begin(&request->out, type);
    qw_json_put_size(&request->out, "index", block->index);
}

static void put_delta(qw_generation_request *request, const char *type, const char *key,
                      qw_str text) {
    qw_buf *out = &request->out;
    begin_block_event(request, "content_block_delta");
    qw_json_begin_object(out, "delta");
    qw_json_put_string(out, "type", type);
    qw_json_put_text(out, key, text);
    qw_json_end_object(out);
    qw_sse_end(out);
}

static void add_to_block(qw_generation_request *request, const qw_item *item, qw_str text) {
    static const char *const TYPES[] = {"thinking_delta", "text_delta", "input_json_delta"};
    static const char *const KEYS[] = {"thinking", "text", "partial_json"};
    put_delta(request, TYPES[item->kind], KEYS[item->kind], text);
}

static void end_block(qw_generation_request *request, const qw_item *unused) {
    stream_block *block = request->state;
    if (!block->open) return;
    if (block->kind == QW_ITEM_REASONING)
        put_delta(request, "signature_delta", "signature", QW_STR(SIGNATURE));
    begin_block_event(request, "content_block_stop");
    qw_sse_end(&request->out);
    block->index++;
    block->open = false;
}

static void begin_block(qw_generation_request *request, const qw_item *item) {
    stream_block *block = request->state;
    if (block->open && block->kind == item->kind) return;
    end_block(request, NULL);
    block->open = true;
    block->kind = item->kind;
    begin_block_event(request, "content_block_start");
    put_block(&request->out, "content_block", item, false);
    qw_sse_end(&request->out);
}

/* Claude Code hangs up after ten minutes of pings, but keeps waiting through empty deltas. */
static void keep_alive(qw_generation_request *request) {
    const stream_block *block = request->state;
    if (!block->open && block->index == 0)
        begin_block(request,
                    &(qw_item){.kind = request->turn->thinking ? QW_ITEM_REASONING : QW_ITEM_TEXT});
    if (block->open) {
        add_to_block(request, &(qw_item){.kind = block->kind}, QW_STR(""));
    } else {
        qw_sse_begin(&request->out, "ping");
        qw_sse_end(&request->out);
    }
}

static void fail(qw_generation_request *request, qw_failure failure) {
    qw_sse_put_failure(&request->out, QW_ANTHROPIC, failure);
}

static void finish_stream(qw_generation_request *request) {
    const qw_turn *turn = request->turn;
    qw_buf *out = &request->out;
    end_block(request, NULL);
    qw_sse_begin(out, "message_delta");
    qw_json_begin_object(out, "delta");
    put_stop(out, &turn->reply);
    qw_json_end_object(out);
    put_usage(out, &turn->outcome, turn->reasoning_tokens);
    qw_sse_end(out);
    qw_sse_begin(out, "message_stop");
    qw_sse_end(out);
}

static void finish(qw_generation_request *request) {
    const qw_turn *turn = request->turn;
    qw_buf *out = &request->out;
    if (request->stream) {
        finish_stream(request);
        return;
    }
    begin_message(request, NULL);
    for (size_t i = 0; i < turn->reply.items.count; i++) {
        const qw_item *item = &turn->reply.items.items[i];
        if (item->kind != QW_ITEM_CALL || item->complete) put_block(out, NULL, item, true);
    }
    qw_json_end_array(out);
    put_stop(out, &turn->reply);
    put_usage(out, &turn->outcome, turn->reasoning_tokens);
    qw_json_end_object(out);
}

static const qw_protocol MESSAGES = {
    .dialect = QW_ANTHROPIC,
    .id_prefix = "msg_",
    .state_bytes = sizeof(stream_block),
    .read = read_request,
    .open = open_stream,
    .begin_item = begin_block,
    .add_to_item = add_to_block,
    .end_item = end_block,
    .keep_alive = keep_alive,
    .fail = fail,
    .finish = finish,
};

qw_status qw_route_messages(qw_http_call *call, qw_error *err) {
    return qw_generation_request_start(call, &MESSAGES, err);
}

qw_status qw_route_count_tokens(qw_http_call *call, qw_error *err) {
    qw_chat *chat = call->runtime->chat;
    qw_generation_request *request = NULL;
    qw_prepared prepared = {0};
    qw_status st = qw_generation_request_read(call, &MESSAGES, &request, err);
    if (st == QW_OK) st = qw_chat_render(chat, &request->conversation, &prepared, err);
    if (st == QW_OK) st = qw_chat_tokenize(chat, &prepared.prompt, err);
    qw_json_begin_object(&call->out, NULL);
    qw_json_put_size(&call->out, "input_tokens", prepared.prompt.tokens.count);
    qw_json_end_object(&call->out);
    if (st == QW_OK && call->trace.size > 0)
        qw_recorder_write(call->service->recorder, &call->trace, NULL, false);
    qw_prepared_free(&prepared);
    qw_generation_request_free(request);
    return st;
}
