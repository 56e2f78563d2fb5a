/* OpenAI's Chat Completions, and /apply-template, which takes the same body. */
#include "api/protocols/fields.h"
#include "api/protocols/openai.h"
#include "base/python_json.h"

#define CHUNK "chat.completion.chunk"

/* The template shows the whole object, as the client wrote it. */
static qw_status read_tool(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_conversation *c = context;
    const qw_json *function = qw_json_get(json, "function");
    qw_str type = qw_json_get_text(json, "type");
    if (!function && type.size > 0 && !qw_str_is(type, "function")) {
        qw_add_hosted_tool(c, type);
        return QW_OK;
    }
    if (!function) function = json;
    qw_tool tool = {.parameters = qw_json_get(function, "parameters")};
    QW_TRY(qw_read_name(function, &tool.name, err));
    QW_TRY(qw_json_read_bool(function, "strict", &tool.strict, err));
    qw_buf definition = {0};
    qw_python_dumps(&definition, json);
    tool.definition = qw_conversation_keep_text(c, &definition);
    QW_PUSH(&c->tools, tool);
    return QW_OK;
}

static qw_status read_call(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_conversation *c = context;
    const qw_json *function = qw_json_get(json, "function") ? qw_json_get(json, "function") : json;
    qw_str name;
    QW_TRY(qw_read_name(function, &name, err));
    qw_conversation_add_call(c, &c->messages.items[c->messages.count - 1],
                             qw_json_get_text(json, "id"), name,
                             qw_json_get(function, "arguments"));
    return QW_OK;
}

static qw_status read_message(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_conversation *c = context;
    qw_role role = QW_USER;
    qw_str text;
    QW_TRY(qw_read_role(json, &role, err));
    QW_TRY(qw_read_content(c, qw_json_get(json, "content"), &text, err));
    qw_message *message = qw_conversation_add(c, role, index, text);
    message->call_id = qw_json_get_text(json, "tool_call_id");
    if (role != QW_ASSISTANT) return QW_OK;
    const qw_json *reasoning = qw_json_get(json, "reasoning_content");
    if (!qw_json_is_string(reasoning)) reasoning = qw_json_get(json, "reasoning");
    if (qw_json_is_string(reasoning)) message->reasoning = qw_json_text(reasoning);
    return qw_read_each(json, "tool_calls", read_call, c, err);
}

static qw_status read_request(qw_generation_request *x, qw_error *err) {
    qw_conversation *c = &x->conversation;
    qw_generation *g = &x->generation;
    if (qw_json_length(qw_json_get(x->body, "messages")) == 0)
        return QW_FAIL(err, QW_INVALID, "'messages' must be a list of at least one message");
    QW_TRY(qw_read_tools(x, read_tool, c, err));
    QW_TRY(qw_read_each(x->body, "messages", read_message, c, err));
    QW_TRY(qw_read_tool_choice(x, err));
    QW_TRY(qw_read_format(c, qw_json_get(x->body, "response_format"), "response_format", err));
    qw_read_effort(c, qw_json_get(x->body, "reasoning_effort"), true);
    QW_TRY(qw_read_template_switches(x, err));
    QW_TRY(qw_json_read_bool(x->body, "logprobs", &g->logprobs, err));
    QW_TRY(
        qw_json_read_size(x->body, "top_logprobs", 0, QW_MAX_TOP_LOGPROBS, &g->top_logprobs, err));
    g->logprobs |= g->top_logprobs > 0;
    return qw_read_generation(x, 1, SIZE_MAX, err);
}

static void put_scored(qw_generation_request *x, qw_scored scored) {
    qw_str piece = qw_vocab_piece(&x->service->chat->config.tokenizer->vocab, scored.token);
    qw_buf_printf(&x->out, "{\"id\":%d,\"logprob\":%.9g", scored.token, (double)scored.value);
    qw_json_put_text(&x->out, "token", piece);
    qw_buf_puts(&x->out, ",\"bytes\":");
    qw_json_list_bytes(&x->out, piece);
}

/* Those that have not been sent yet. */
static void put_logprobs(qw_generation_request *x) {
    const qw_samples *samples = &x->turn->samples;
    if (!x->generation.logprobs) {
        qw_buf_puts(&x->out, ",\"logprobs\":null");
        return;
    }
    qw_buf_puts(&x->out, ",\"logprobs\":{\"content\":[");
    for (size_t i = x->samples_sent; i < samples->count; i++) {
        if (i > x->samples_sent) qw_buf_putc(&x->out, ',');
        put_scored(x, samples->items[i].chosen);
        qw_buf_puts(&x->out, ",\"top_logprobs\":[");
        for (size_t j = 0; j < samples->items[i].top_count; j++) {
            if (j > 0) qw_buf_putc(&x->out, ',');
            put_scored(x, samples->items[i].top[j]);
            qw_buf_putc(&x->out, '}');
        }
        qw_buf_puts(&x->out, "]}");
    }
    qw_buf_puts(&x->out, "]}");
    x->samples_sent = samples->count;
}

static void begin_delta(qw_generation_request *x) {
    qw_openai_begin(x, CHUNK);
    qw_buf_puts(&x->out, "{\"index\":0,\"delta\":{");
}

static void end_delta(qw_generation_request *x, bool with_logprobs) {
    qw_buf_putc(&x->out, '}');
    if (with_logprobs) put_logprobs(x);
    qw_buf_puts(&x->out, ",\"finish_reason\":null}]");
    qw_event_end(&x->out);
}

static void open_stream(qw_generation_request *x) {
    begin_delta(x);
    qw_buf_puts(&x->out, "\"role\":\"assistant\",\"content\":\"\"");
    end_delta(x, false);
}

static void keep_alive(qw_generation_request *x) {
    begin_delta(x);
    end_delta(x, false);
}

/* The members of a call's object. */
static void put_call(qw_buf *out, const qw_item *item, qw_str arguments) {
    qw_buf_printf(out,
                  "\"id\":\"call_%s\",\"type\":\"function\",\"function\":{\"name\":", item->id);
    qw_json_quote(out, qw_buf_str(&item->name));
    qw_json_put_text(out, "arguments", arguments);
    qw_buf_putc(out, '}');
}

static void begin_item(qw_generation_request *x, const qw_item *item) {
    if (item->kind != QW_ITEM_CALL) return;
    begin_delta(x);
    qw_buf_printf(&x->out, "\"tool_calls\":[{\"index\":%zu,", x->counter++);
    put_call(&x->out, item, QW_STR(""));
    qw_buf_puts(&x->out, "}]");
    end_delta(x, false);
}

static void add_to_item(qw_generation_request *x, const qw_item *item, qw_str text) {
    begin_delta(x);
    if (item->kind == QW_ITEM_CALL)
        qw_buf_printf(
            &x->out, "\"tool_calls\":[{\"index\":%zu,\"function\":{\"arguments\":", x->counter - 1);
    else
        qw_buf_puts(&x->out,
                    item->kind == QW_ITEM_TEXT ? "\"content\":" : "\"reasoning_content\":");
    qw_json_quote(&x->out, text);
    if (item->kind == QW_ITEM_CALL) qw_buf_puts(&x->out, "}}]");
    end_delta(x, true);
}

static void put_message(qw_buf *out, const qw_reply *reply) {
    qw_buf text = {0};
    qw_buf reasoning = {0};
    qw_reply_join(reply, QW_ITEM_TEXT, &text);
    qw_reply_join(reply, QW_ITEM_REASONING, &reasoning);
    qw_buf_puts(out, "\"message\":{\"role\":\"assistant\"");
    if (text.size == 0 && qw_reply_complete_calls(reply) > 0)
        qw_buf_puts(out, ",\"content\":null");
    else
        qw_json_put_text(out, "content", qw_buf_str(&text));
    if (reasoning.size > 0) qw_json_put_text(out, "reasoning_content", qw_buf_str(&reasoning));
    size_t calls = 0;
    for (size_t i = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        if (!item->complete) continue;
        qw_buf_puts(out, calls++ ? ",{" : ",\"tool_calls\":[{");
        put_call(out, item, qw_buf_str(&item->text));
        qw_buf_putc(out, '}');
    }
    qw_buf_puts(out, calls ? "]}" : "}");
    qw_buf_free(&reasoning);
    qw_buf_free(&text);
}

static qw_status finish(qw_generation_request *x, qw_error *err) {
    const qw_turn *turn = x->turn;
    qw_openai_begin(x, x->stream ? CHUNK : "chat.completion");
    qw_buf_puts(&x->out, "{\"index\":0,");
    if (x->stream)
        qw_buf_puts(&x->out, "\"delta\":{}");
    else
        put_message(&x->out, &turn->reply);
    put_logprobs(x);
    qw_buf_printf(&x->out, ",\"finish_reason\":\"%s\"}]",
                  qw_openai_finish_reason(turn->reply.finish));
    qw_openai_end(x, CHUNK, &turn->outcome);
    return QW_OK;
}

static const qw_protocol CHAT = {
    .dialect = QW_OPENAI,
    .id_prefix = "chatcmpl-",
    .read = read_request,
    .open = open_stream,
    .begin_item = begin_item,
    .add_to_item = add_to_item,
    .keep_alive = keep_alive,
    .fail = qw_openai_fail,
    .finish = finish,
};

qw_status qw_route_chat(qw_http_call *call, qw_error *err) {
    return qw_generation_request_begin(call, &CHAT, err);
}

qw_status qw_route_apply_template(qw_http_call *call, qw_error *err) {
    qw_generation_request *x = NULL;
    qw_prepared prepared = {0};
    qw_status st = qw_generation_request_read(call, &CHAT, &x, err);
    if (st == QW_OK) st = qw_chat_render(call->service->chat, &x->conversation, &prepared, err);
    qw_buf_puts(&call->out, "{\"prompt\":");
    qw_json_quote(&call->out, qw_buf_str(&prepared.prompt.text));
    qw_buf_putc(&call->out, '}');
    qw_prepared_free(&prepared);
    qw_generation_request_free(x);
    return st;
}
