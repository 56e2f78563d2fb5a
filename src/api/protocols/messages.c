/* Anthropic's Messages, and its count_tokens. */
#include "api/protocols/fields.h"

/* Some clients only return reasoning that is signed. Nothing checks it. */
#define SIGNATURE "cXdhcm0="

static qw_status read_tool(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_conversation *c = context;
    const qw_json *schema = qw_json_get(json, "input_schema");
    qw_str type = qw_json_get_text(json, "type");
    if (!schema && type.size > 0 && !qw_str_is(type, "custom")) {
        qw_add_hosted_tool(c, type);
        if (qw_str_equal(c->required_tool, qw_json_get_text(json, "name")))
            c->call_policy = QW_CALLS_AUTO;
        return QW_OK;
    }
    qw_str name;
    QW_TRY(qw_read_name(json, &name, err));
    qw_tool *tool = qw_conversation_add_tool(c, name, qw_json_get(json, "description"), schema);
    QW_TRY(qw_json_read_bool(json, "strict", &tool->strict, err));
    return qw_json_read_bool(json, "defer_loading", &tool->deferred, err);
}

/* One of the client's messages. Its tool results become messages of their own, ahead of its text.
 */
typedef struct {
    qw_conversation *conversation;
    qw_message message;
    qw_buf text, reasoning;
    size_t results;
} blocks;

static qw_status read_block(void *context, const qw_json *block, size_t index, qw_error *err) {
    blocks *b = context;
    qw_conversation *c = b->conversation;
    qw_str type = qw_json_get_text(block, "type");
    qw_str text;
    if (qw_str_is(type, "thinking") || qw_str_is(type, "redacted_thinking")) {
        qw_buf_append(&b->reasoning, qw_json_get_text(block, "thinking"));
    } else if (qw_str_is(type, "tool_use")) {
        QW_TRY(qw_read_name(block, &text, err));
        qw_conversation_add_call(c, &b->message, qw_json_get_text(block, "id"), text,
                                 qw_json_get(block, "input"));
    } else if (qw_str_is(type, "tool_result")) {
        QW_TRY(qw_read_content(c, qw_json_get(block, "content"), &text, err));
        qw_conversation_add(c, QW_TOOL, b->message.index, text)->call_id =
            qw_json_get_text(block, "tool_use_id");
        b->results++;
    } else {
        return qw_append_part(c, block, &b->text, err);
    }
    return QW_OK;
}

static qw_status read_message(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_conversation *c = context;
    blocks b = {.conversation = c, .message = {.index = index}};
    QW_TRY(qw_read_role(json, &b.message.role, err));
    const qw_json *content = qw_json_get(json, "content");
    qw_status st = qw_json_is_array(content) ? qw_read_each(json, "content", read_block, &b, err)
                                             : qw_append_content(c, content, &b.text, err);
    b.message.text = qw_conversation_keep_text(c, &b.text);
    if (b.reasoning.data) b.message.reasoning = qw_conversation_keep_text(c, &b.reasoning);
    if (b.results == 0 || b.message.text.size > 0 || b.message.calls.count > 0)
        QW_PUSH(&c->messages, b.message);
    return st;
}

static qw_status read_system_block(void *context, const qw_json *block, size_t index,
                                   qw_error *err) {
    qw_conversation *c = context;
    qw_buf text = {0};
    qw_status st = qw_append_part(c, block, &text, err);
    qw_conversation_add(c, QW_SYSTEM, index, qw_conversation_keep_text(c, &text));
    return st;
}

static qw_status read_tool_choice(qw_conversation *c, const qw_json *choice, qw_error *err) {
    qw_str type = qw_json_get_text(choice, "type");
    c->required_tool = qw_str_is(type, "tool") ? qw_json_get_text(choice, "name") : QW_STR("");
    if (qw_str_is(type, "any") || c->required_tool.size > 0)
        c->call_policy = QW_CALLS_REQUIRED;
    else if (qw_str_is(type, "none"))
        c->call_policy = QW_CALLS_NONE;
    else if (choice && !qw_str_is(type, "auto"))
        return QW_FAIL(err, QW_INVALID,
                       "'tool_choice' must have the type auto, any, none, or tool with a name");
    return qw_json_read_bool(choice, "disable_parallel_tool_use", &c->single_call, err);
}

static qw_status read_request(qw_generation_request *x, qw_error *err) {
    qw_conversation *c = &x->conversation;
    if (qw_json_length(qw_json_get(x->body, "messages")) == 0)
        return QW_FAIL(err, QW_INVALID, "'messages' must be a list of at least one message");
    QW_TRY(read_tool_choice(c, qw_json_get(x->body, "tool_choice"), err));
    QW_TRY(qw_read_tools(x, read_tool, c, err));
    const qw_json *system = qw_json_get(x->body, "system");
    if (!qw_json_is_string(system))
        QW_TRY(qw_read_each(x->body, "system", read_system_block, c, err));
    else if (qw_json_text(system).size > 0)
        qw_conversation_add(c, QW_SYSTEM, 0, qw_json_text(system));
    QW_TRY(qw_read_each(x->body, "messages", read_message, c, err));
    const qw_message *last = &c->messages.items[c->messages.count - 1];
    c->continues_last = last->role == QW_ASSISTANT && last->calls.count == 0;
    qw_str thinking = qw_json_get_text(qw_json_get(x->body, "thinking"), "type");
    c->thinking = thinking.size > 0 && !qw_str_is(thinking, "disabled") ? QW_ON : QW_OFF;
    const qw_json *output = qw_json_get(x->body, "output_config");
    qw_read_effort(c, qw_json_get(output, "effort"), false);
    QW_TRY(qw_read_format(c, qw_json_get(x->body, "output_format"), "output_format", err));
    QW_TRY(qw_read_format(c, qw_json_get(output, "format"), "output_config.format", err));
    QW_TRY(qw_read_template_switches(x, err));
    return qw_read_generation(x, 1, SIZE_MAX, err);
}

/* The three input counts do not overlap. */
static void put_usage(qw_buf *out, size_t prompt, size_t cached, size_t generated) {
    qw_buf_printf(out,
                  ",\"usage\":{\"input_tokens\":%zu,\"cache_read_input_tokens\":%zu,"
                  "\"cache_creation_input_tokens\":0,\"output_tokens\":%zu}",
                  prompt - cached, cached, generated);
}

static void put_stop(qw_buf *out, const qw_reply *reply) {
    static const char *const REASONS[] = {"end_turn", "stop_sequence", "tool_use", "max_tokens"};
    qw_buf_printf(out, "\"stop_reason\":\"%s\"", REASONS[reply->finish]);
    if (reply->finish == QW_FINISH_STOP_STRING)
        qw_json_put_text(out, "stop_sequence", reply->stop_string);
    else
        qw_buf_puts(out, ",\"stop_sequence\":null");
}

static void begin_message(qw_generation_request *x) {
    qw_buf_printf(&x->out, "{\"id\":\"%s\",\"type\":\"message\",\"role\":\"assistant\"", x->id);
    qw_json_put_text(&x->out, "model", qw_str_of(x->service->model_name));
    qw_buf_puts(&x->out, ",\"content\":[");
}

/* A whole block, or the empty one that a stream starts with. */
static void put_block(qw_buf *out, const qw_item *item, bool whole) {
    qw_str text = whole ? qw_buf_str(&item->text) : QW_STR("");
    if (item->kind == QW_ITEM_CALL) {
        qw_buf_printf(out, "{\"type\":\"tool_use\",\"id\":\"toolu_%s\"", item->id);
        qw_json_put_text(out, "name", qw_buf_str(&item->name));
        qw_buf_puts(out, ",\"input\":");
        qw_buf_append(out, whole ? text : QW_STR("{}"));
    } else if (item->kind == QW_ITEM_TEXT) {
        qw_buf_puts(out, "{\"type\":\"text\"");
        qw_json_put_text(out, "text", text);
    } else {
        qw_buf_printf(out, "{\"type\":\"thinking\",\"signature\":\"%s\"", whole ? SIGNATURE : "");
        qw_json_put_text(out, "thinking", text);
    }
    qw_buf_putc(out, '}');
}

/* The block that is open. A keep-alive may have opened it before there was an item for it. */
typedef struct {
    bool open;
    qw_item_kind kind;
} stream_state;

static void open_stream(qw_generation_request *x) {
    x->own = qw_alloc(1, sizeof(stream_state));
    qw_event_begin(&x->out, "message_start");
    qw_buf_puts(&x->out, ",\"message\":");
    begin_message(x);
    qw_buf_puts(&x->out, "],\"stop_reason\":null,\"stop_sequence\":null");
    /* How much is cached is only known once the request runs; message_delta corrects the split. */
    put_usage(&x->out, x->turn->prepared.prompt.tokens.count, 0, 0);
    qw_buf_putc(&x->out, '}');
    qw_event_end(&x->out);
}

static void put_delta(qw_generation_request *x, const char *type, const char *key, qw_str text) {
    qw_event_begin(&x->out, "content_block_delta");
    qw_buf_printf(&x->out, ",\"index\":%zu,\"delta\":{\"type\":\"%s\"", x->counter, type);
    qw_json_put_text(&x->out, key, text);
    qw_buf_putc(&x->out, '}');
    qw_event_end(&x->out);
}

static void add_to_item(qw_generation_request *x, const qw_item *item, qw_str text) {
    static const char *const TYPES[] = {"thinking_delta", "text_delta", "input_json_delta"};
    static const char *const KEYS[] = {"thinking", "text", "partial_json"};
    put_delta(x, TYPES[item->kind], KEYS[item->kind], text);
}

static void end_block(qw_generation_request *x, const qw_item *unused) {
    stream_state *block = x->own;
    if (!block->open) return;
    if (block->kind == QW_ITEM_REASONING)
        put_delta(x, "signature_delta", "signature", QW_STR(SIGNATURE));
    qw_event_begin(&x->out, "content_block_stop");
    qw_buf_printf(&x->out, ",\"index\":%zu", x->counter++);
    qw_event_end(&x->out);
    block->open = false;
}

static void begin_block(qw_generation_request *x, const qw_item *item) {
    stream_state *block = x->own;
    if (block->open && block->kind == item->kind) return;
    end_block(x, NULL);
    *block = (stream_state){true, item->kind};
    qw_event_begin(&x->out, "content_block_start");
    qw_buf_printf(&x->out, ",\"index\":%zu,\"content_block\":", x->counter);
    put_block(&x->out, item, false);
    qw_event_end(&x->out);
}

/* Claude Code gives up on pings in the end, but not on empty deltas. */
static void keep_alive(qw_generation_request *x) {
    const stream_state *block = x->own;
    if (!block->open && x->counter == 0)
        begin_block(x, &(qw_item){.kind = x->turn->thinking ? QW_ITEM_REASONING : QW_ITEM_TEXT});
    if (block->open) {
        add_to_item(x, &(qw_item){.kind = block->kind}, QW_STR(""));
    } else {
        qw_event_begin(&x->out, "ping");
        qw_event_end(&x->out);
    }
}

static void fail(qw_generation_request *x, qw_failure failure) {
    qw_buf_puts(&x->out, "event: error\ndata: ");
    qw_failure_write(&x->out, QW_ANTHROPIC, failure);
    qw_buf_puts(&x->out, "\n\n");
}

static qw_status finish(qw_generation_request *x, qw_error *err) {
    const qw_reply *reply = &x->turn->reply;
    const qw_outcome *o = &x->turn->outcome;
    if (x->stream) {
        end_block(x, NULL);
        qw_event_begin(&x->out, "message_delta");
        qw_buf_puts(&x->out, ",\"delta\":{");
        put_stop(&x->out, reply);
        qw_buf_putc(&x->out, '}');
        put_usage(&x->out, o->prompt_tokens, o->cached_tokens, o->generated_tokens);
        qw_event_end(&x->out);
        qw_event_begin(&x->out, "message_stop");
        qw_event_end(&x->out);
        return QW_OK;
    }
    begin_message(x);
    for (size_t i = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        if (item->kind == QW_ITEM_CALL && !item->complete) break;
        if (i > 0) qw_buf_putc(&x->out, ',');
        put_block(&x->out, item, true);
    }
    qw_buf_puts(&x->out, "],");
    put_stop(&x->out, reply);
    put_usage(&x->out, o->prompt_tokens, o->cached_tokens, o->generated_tokens);
    qw_buf_putc(&x->out, '}');
    return QW_OK;
}

static const qw_protocol MESSAGES = {
    .dialect = QW_ANTHROPIC,
    .id_prefix = "msg_",
    .read = read_request,
    .open = open_stream,
    .begin_item = begin_block,
    .add_to_item = add_to_item,
    .end_item = end_block,
    .keep_alive = keep_alive,
    .fail = fail,
    .finish = finish,
};

qw_status qw_route_messages(qw_http_call *call, qw_error *err) {
    return qw_generation_request_begin(call, &MESSAGES, err);
}

qw_status qw_route_count_tokens(qw_http_call *call, qw_error *err) {
    qw_chat *chat = call->service->chat;
    qw_generation_request *x = NULL;
    qw_prepared prepared = {0};
    qw_status st = qw_generation_request_read(call, &MESSAGES, &x, err);
    if (st == QW_OK) st = qw_chat_render(chat, &x->conversation, &prepared, err);
    if (st == QW_OK) st = qw_chat_tokenize(chat, &prepared.prompt, err);
    qw_buf_printf(&call->out, "{\"input_tokens\":%zu}", prepared.prompt.tokens.count);
    if (st == QW_OK && call->trace)
        qw_recorder_write(call->service->recorder, call->trace, NULL, false);
    qw_prepared_free(&prepared);
    qw_generation_request_free(x);
    return st;
}
