/* OpenAI's Chat Completions, and /apply-template, which takes the same body. */
#include "api/protocols/chat_messages.h"
#include "api/protocols/generation_settings.h"
#include "api/protocols/handlers.h"
#include "api/protocols/logprobs.h"
#include "api/protocols/openai.h"
#include "api/protocols/tools.h"

#define CHUNK "chat.completion.chunk"

typedef struct {
    bool streams_usage;
    bool uses_functions; /* The client declared `functions`, and expects one `function_call`. */
    size_t calls_begun, samples_sent;
} chat_state;

/* --- Reading the request --- */

static qw_status read_request(qw_generation_request *request, const qw_json *body, qw_error *err) {
    chat_state *state = request->state;
    qw_conversation *c = &request->conversation;
    const qw_json *messages = qw_json_get(body, "messages");
    QW_TRY(qw_read_chat_messages(request, body, &state->uses_functions, err));

    /* DeepSeek's and Alibaba's APIs mark the message that is to be continued. */
    const qw_json *last = qw_json_at(messages, qw_json_length(messages) - 1);
    c->continues_last = qw_ends_with_answer(c) && (qw_json_is_true(qw_json_get(last, "prefix")) ||
                                                   qw_json_is_true(qw_json_get(last, "partial")));
    state->streams_usage = qw_openai_streams_usage(body);
    QW_TRY(qw_read_logprobs(request, body, err));
    return qw_read_chat_settings(request, body, err);
}

/* --- Writing the answer --- */

/* Writes those that have not been sent yet. */
static void put_logprobs(qw_generation_request *request) {
    chat_state *state = request->state;
    qw_buf *out = &request->out;
    if (!request->generation.logprobs) {
        qw_json_put_null(out, "logprobs");
        return;
    }
    qw_json_begin_object(out, "logprobs");
    qw_put_logprobs(request, "content", &state->samples_sent);
    qw_json_end_object(out);
}

/* Opens the answer or a chunk, its one choice, and the choice's "delta" or "message". */
static void begin_choice(qw_generation_request *request) {
    qw_openai_begin(request, request->stream ? CHUNK : "chat.completion");
    qw_json_begin_object(&request->out, NULL);
    qw_json_put_size(&request->out, "index", 0);
    qw_json_begin_object(&request->out, request->stream ? "delta" : "message");
}

static void end_choice(qw_generation_request *request, bool with_logprobs,
                       const char *finish_reason) {
    qw_json_end_object(&request->out);
    if (with_logprobs) put_logprobs(request);
    qw_json_put_string(&request->out, "finish_reason", finish_reason);
    qw_json_end_object(&request->out);
}

static void end_delta(qw_generation_request *request, bool with_logprobs) {
    end_choice(request, with_logprobs, NULL);
    qw_openai_end_chunk(request);
}

static void open_stream(qw_generation_request *request) {
    begin_choice(request);
    qw_json_put_string(&request->out, "role", "assistant");
    qw_json_put_string(&request->out, "content", "");
    end_delta(request, false);
}

static void keep_alive(qw_generation_request *request) {
    begin_choice(request);
    end_delta(request, false);
}

/* `call` is NULL in a stream's later chunks, which only add to the arguments. */
static void put_function(qw_buf *out, const char *key, const qw_item *call, qw_str arguments) {
    qw_json_begin_object(out, key);
    if (call) qw_json_put_text(out, "name", qw_buf_str(&call->name));
    qw_json_put_text(out, "arguments", arguments);
    qw_json_end_object(out);
}

/* Writes an element of "tool_calls". */
static void put_tool_call(qw_generation_request *request, const qw_item *call, qw_str arguments) {
    const chat_state *state = request->state;
    qw_buf *out = &request->out;
    qw_json_begin_object(out, NULL);
    if (request->stream) qw_json_put_size(out, "index", state->calls_begun - 1);
    if (call) {
        qw_put_call_id(out, "id", "call_", call);
        qw_json_put_string(out, "type", "function");
    }
    put_function(out, "function", call, arguments);
    qw_json_end_object(out);
}

static void put_call_delta(qw_generation_request *request, const qw_item *call, qw_str arguments) {
    const chat_state *state = request->state;
    if (state->uses_functions) {
        put_function(&request->out, "function_call", call, arguments);
        return;
    }
    qw_json_begin_array(&request->out, "tool_calls");
    put_tool_call(request, call, arguments);
    qw_json_end_array(&request->out);
}

static void begin_item(qw_generation_request *request, const qw_item *item) {
    chat_state *state = request->state;
    if (item->kind != QW_ITEM_CALL) return;
    state->calls_begun++;
    begin_choice(request);
    put_call_delta(request, item, QW_STR(""));
    end_delta(request, false);
}

static void add_to_item(qw_generation_request *request, const qw_item *item, qw_str text) {
    begin_choice(request);
    if (item->kind == QW_ITEM_CALL)
        put_call_delta(request, NULL, text);
    else
        qw_json_put_text(&request->out,
                         item->kind == QW_ITEM_TEXT ? "content" : "reasoning_content", text);
    end_delta(request, true);
}

static void put_calls(qw_generation_request *request) {
    const chat_state *state = request->state;
    const qw_reply *reply = &request->turn->reply;
    if (!state->uses_functions) qw_json_begin_array(&request->out, "tool_calls");
    for (size_t i = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        if (!item->complete) continue;
        if (state->uses_functions) {
            put_function(&request->out, "function_call", item, qw_buf_str(&item->text));
            return;
        }
        put_tool_call(request, item, qw_buf_str(&item->text));
    }
    qw_json_end_array(&request->out);
}

static void put_message(qw_generation_request *request) {
    const qw_reply *reply = &request->turn->reply;
    bool has_calls = qw_reply_complete_calls(reply) > 0;
    qw_buf *out = &request->out;
    qw_buf text = {0};
    qw_buf reasoning = {0};
    qw_reply_join(reply, QW_ITEM_TEXT, &text);
    qw_reply_join(reply, QW_ITEM_REASONING, &reasoning);
    qw_json_put_string(out, "role", "assistant");
    if (text.size == 0 && has_calls)
        qw_json_put_null(out, "content");
    else
        qw_json_put_text(out, "content", qw_buf_str(&text));
    if (reasoning.size > 0) qw_json_put_text(out, "reasoning_content", qw_buf_str(&reasoning));
    if (has_calls) put_calls(request);
    qw_buf_free(&reasoning);
    qw_buf_free(&text);
}

static void finish(qw_generation_request *request) {
    const chat_state *state = request->state;
    const qw_turn *turn = request->turn;
    bool calls_function = state->uses_functions && turn->reply.finish == QW_FINISH_TOOL_CALLS;
    begin_choice(request);
    if (!request->stream) put_message(request);
    end_choice(request, true,
               calls_function ? "function_call" : qw_openai_finish_reason(turn->reply.finish));
    qw_openai_end(request, (qw_openai_ending){CHUNK, state->streams_usage, &turn->outcome,
                                              turn->reasoning_tokens});
}

static const qw_protocol CHAT = {
    .dialect = QW_OPENAI,
    .id_prefix = "chatcmpl-",
    .state_bytes = sizeof(chat_state),
    .read = read_request,
    .open = open_stream,
    .begin_item = begin_item,
    .add_to_item = add_to_item,
    .keep_alive = keep_alive,
    .fail = qw_openai_fail,
    .finish = finish,
};

qw_status qw_route_chat(qw_http_call *call, qw_error *err) {
    return qw_generation_request_start(call, &CHAT, err);
}

qw_status qw_route_apply_template(qw_http_call *call, qw_error *err) {
    bool adds_generation_prompt = true;
    QW_TRY(qw_json_read_bool(call->body, "add_generation_prompt", &adds_generation_prompt, err));
    qw_generation_request *request = NULL;
    qw_prepared prepared = {0};
    qw_status st = qw_generation_request_read(call, &CHAT, &request, err);
    qw_conversation *c = &request->conversation;
    c->omits_generation_prompt = !adds_generation_prompt && !c->continues_last;
    if (st == QW_OK) st = qw_chat_render(call->runtime->chat, c, &prepared, err);
    qw_json_begin_object(&call->out, NULL);
    qw_json_put_text(&call->out, "prompt", qw_buf_str(&prepared.prompt.text));
    qw_json_end_object(&call->out);
    qw_prepared_free(&prepared);
    qw_generation_request_free(request);
    return st;
}
