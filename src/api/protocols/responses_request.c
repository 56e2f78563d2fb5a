#include "api/protocols/responses_request.h"

#include "api/protocols/content.h"
#include "api/protocols/generation_settings.h"
#include "api/protocols/tools.h"

/* A custom tool takes raw text. The model sees it as a function with one string parameter. */
static const qw_json *custom_tool_parameters(qw_generation_request *request, const qw_json *tool) {
    qw_str grammar = qw_json_text(qw_field_at(tool, "format.definition"));
    qw_buf description = {0};
    qw_buf_puts(&description,
                grammar.size > 0 ? "The raw input, in this grammar:\n" : "The raw input");
    qw_buf_append(&description, grammar);
    qw_json *schema = json_tokener_parse("{\"type\":\"object\",\"properties\":{\"input\":{\"type\":"
                                         "\"string\"}},\"required\":[\"input\"]}");
    json_object_object_add(qw_json_get(qw_json_get(schema, "properties"), "input"), "description",
                           qw_json_string(qw_buf_str(&description)));
    qw_buf_free(&description);
    return qw_conversation_keep_json(&request->conversation, schema);
}

typedef struct {
    qw_generation_request *request;
    qw_str group; /* The enclosing namespace, or empty. */
} tool_scope;

static qw_status read_tool(void *context, const qw_json *json, size_t index, qw_error *err) {
    enum { MAX_GROUP_BYTES = 128 };
    const tool_scope *scope = context;
    qw_generation_request *request = scope->request;
    qw_str type = qw_json_get_text(json, "type");
    bool freeform = qw_str_is(type, "custom");
    bool is_group = qw_str_is(type, "namespace");
    if (!freeform && !is_group && type.size > 0 && !qw_str_is(type, "function")) {
        qw_add_hosted_tool(request, type);
        return QW_OK;
    }
    if (qw_json_get(json, "function")) json = qw_json_get(json, "function");
    qw_str name;
    QW_TRY(qw_read_name(request, json, &name, err));
    if (is_group && name.size > MAX_GROUP_BYTES)
        return QW_FAIL(err, QW_INVALID, "a namespace's name may have at most %d bytes",
                       MAX_GROUP_BYTES);
    if (is_group)
        return qw_read_tools(request, json, "tools", read_tool, &(tool_scope){request, name}, err);
    const qw_json *parameters = freeform ? custom_tool_parameters(request, json)
                                         : qw_keep_json(request, qw_json_get(json, "parameters"));
    qw_tool *tool = qw_conversation_add_tool(&request->conversation,
                                             qw_qualified_tool_name(request, scope->group, name),
                                             qw_json_get(json, "description"), parameters);
    tool->freeform = freeform;
    tool->group = scope->group;
    tool->short_name = name;
    return qw_json_read_bool(json, "strict", &tool->strict, err);
}

/* The client sends one reply back as several items: reasoning, text and calls. They are collected
 * into one assistant message. */
typedef struct {
    bool open;
    qw_message message;
    qw_content content;
} reply_reader;

static void close_reply(reply_reader *reply) {
    if (!reply->open) return;
    qw_content_finish(&reply->content, &reply->message);
    QW_PUSH(&reply->content.request->conversation.messages, reply->message);
    reply->open = false;
}

/* The reply's id inside an item id of the form PREFIX_REPLY_INDEX, as responses.c writes it. Any
 * other id gives "". */
static qw_str reply_id_in(qw_str item_id) {
    size_t size = sizeof((qw_prepared){0}.reply_id) - 1;
    size_t first = qw_str_find(item_id, QW_STR("_"));
    bool fits = first != QW_NOWHERE && qw_str_find_last(item_id, QW_STR("_")) == first + size + 1;
    return fits ? qw_str_slice(item_id, first + 1, first + 1 + size) : QW_STR("");
}

static void open_reply(reply_reader *reply, const qw_json *item, size_t index,
                       bool starts_another) {
    if (starts_another) close_reply(reply);
    if (!reply->open) reply->message = (qw_message){.role = QW_ASSISTANT, .index = index};
    reply->open = true;
    qw_str reply_id = reply_id_in(qw_json_get_text(item, "id"));
    if (reply_id.size > 0) reply->message.reply_id = qw_keep_text(reply->content.request, reply_id);
}

static qw_status read_message(reply_reader *reply, const qw_json *item, size_t index,
                              qw_error *err) {
    const qw_json *content = qw_json_get(item, "content");
    qw_role role = QW_USER;
    QW_TRY(qw_read_role(item, &role, err));
    if (role == QW_ASSISTANT) {
        open_reply(reply, item, index,
                   reply->content.text.size > 0 && reply->message.calls.count == 0);
        return qw_content_add(&reply->content, content, err);
    }
    close_reply(reply);
    if (role == QW_TOOL)
        return qw_add_tool_result(reply->content.request, index, item, "tool_call_id", content,
                                  err);
    return qw_add_message(reply->content.request, role, index, content, err);
}

static qw_status read_call(reply_reader *reply, const qw_json *item, bool freeform, qw_error *err) {
    qw_json *input = freeform ? json_object_new_object() : NULL;
    if (input)
        json_object_object_add(input, "input", qw_json_string(qw_json_get_text(item, "input")));
    qw_status st =
        qw_add_call(reply->content.request, &reply->message, qw_json_get_text(item, "call_id"),
                    item, input ? input : qw_json_get(item, "arguments"), err);
    qw_json_free(input);
    return st;
}

static qw_status read_item(void *context, const qw_json *item, size_t index, qw_error *err) {
    reply_reader *reply = context;
    qw_str type = qw_json_get_text(item, "type");
    if (type.size == 0 || qw_str_is(type, "message")) return read_message(reply, item, index, err);
    if (qw_str_is(type, "item_reference"))
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "qwarm stores no responses, so send the item itself (store: false)");
    if (qw_str_ends(type, "_output")) {
        close_reply(reply);
        return qw_add_tool_result(reply->content.request, index, item, "call_id",
                                  qw_json_get(item, "output"), err);
    }
    bool has_answered = reply->content.text.size > 0 || reply->message.calls.count > 0;
    open_reply(reply, item, index, qw_str_is(type, "reasoning") && has_answered);
    bool freeform = qw_str_is(type, "custom_tool_call");
    if (freeform || qw_str_is(type, "function_call")) return read_call(reply, item, freeform, err);
    /* What remains is reasoning, or a hosted tool's call, which becomes a placeholder. */
    return qw_content_add_part(&reply->content, item, err);
}

static qw_status read_input(qw_generation_request *request, const qw_json *body, qw_error *err) {
    qw_str instructions = QW_STR("");
    QW_TRY(qw_json_read_text(body, "instructions", &instructions, err));
    if (instructions.size > 0)
        qw_conversation_add(&request->conversation, QW_SYSTEM, 0,
                            qw_keep_text(request, instructions));
    const qw_json *input = qw_json_get(body, "input");
    if (qw_json_is_string(input)) return qw_add_message(request, QW_USER, 0, input, err);
    if (qw_json_length(input) == 0)
        return QW_FAIL(err, QW_INVALID, "'input' must be a string or a list of at least one item");
    reply_reader reply = {.content = {request, QW_ASSISTANT}};
    qw_status st = qw_read_each(body, "input", read_item, &reply, err);
    close_reply(&reply);
    return st;
}

qw_status qw_responses_read(qw_generation_request *request, const qw_json *body, qw_error *err) {
    static const char *const STORED[] = {"previous_response_id", "conversation"};
    for (size_t i = 0; i < QW_COUNT(STORED); i++)
        if (qw_json_get(body, STORED[i]))
            return QW_FAIL(
                err, QW_UNSUPPORTED,
                "'%s' is not supported: qwarm stores no responses. Send the whole conversation as "
                "'input'; what was computed before is reused",
                STORED[i]);
    QW_TRY(qw_refuse_functions(body, err));
    QW_TRY(
        qw_read_tools(request, body, "tools", read_tool, &(tool_scope){request, QW_STR("")}, err));
    QW_TRY(read_input(request, body, err));
    QW_TRY(qw_read_tool_choice(request, body, err));
    return qw_read_chat_settings(request, body, err);
}
