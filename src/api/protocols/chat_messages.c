#include "api/protocols/chat_messages.h"

#include "api/protocols/anthropic_blocks.h"
#include "api/protocols/content.h"
#include "api/protocols/tools.h"
#include "base/python_json.h"

/* The template shows the tool's whole object, as the client wrote it. */
static qw_status read_tool(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_generation_request *request = context;
    const qw_json *function = qw_json_get(json, "function");
    qw_str type = qw_json_get_text(json, "type");
    if (!function && qw_json_get(json, "input_schema"))
        return qw_read_anthropic_tool(request, json, err);
    if (!function && type.size > 0 && !qw_str_is(type, "function")) {
        qw_add_hosted_tool(request, type);
        return QW_OK;
    }
    if (!function) function = json;
    qw_tool tool = {.parameters = qw_keep_json(request, qw_json_get(function, "parameters"))};
    QW_TRY(qw_read_name(request, function, &tool.name, err));
    QW_TRY(qw_json_read_bool(function, "strict", &tool.strict, err));
    qw_buf definition = {0};
    qw_python_dumps(&definition, json);
    tool.definition = qw_conversation_keep_text(&request->conversation, &definition);
    QW_PUSH(&request->conversation.tools, tool);
    return QW_OK;
}

static qw_status read_function(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_json *tool = json_object_new_object();
    json_object_object_add(tool, "type", json_object_new_string("function"));
    json_object_object_add(tool, "function", json_object_get((qw_json *)json));
    qw_status st = read_tool(context, tool, index, err);
    qw_json_free(tool);
    return st;
}

/* Adds a call to the last message. */
static qw_status read_call(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_generation_request *request = context;
    qw_conversation *c = &request->conversation;
    const qw_json *function = qw_json_get(json, "function") ? qw_json_get(json, "function") : json;
    return qw_add_call(request, &c->messages.items[c->messages.count - 1],
                       qw_json_get_text(json, "id"), function, qw_json_get(function, "arguments"),
                       err);
}

static qw_status read_assistant_message(qw_generation_request *request, const qw_json *json,
                                        size_t index, qw_error *err) {
    /* Clients often fill several of these with the same text, so only the first is used. */
    static const char *const REASONING_KEYS[] = {"reasoning_content", "reasoning",
                                                 "reasoning_text",    "thinking",
                                                 "reasoning_details", "thinking_blocks"};
    qw_content content = {request, QW_ASSISTANT};
    qw_status st = qw_content_add(&content, qw_json_get(json, "content"), err);
    for (size_t i = 0; i < QW_COUNT(REASONING_KEYS) && content.reasoning.size == 0; i++) {
        const qw_json *reasoning = qw_json_get(json, REASONING_KEYS[i]);
        if (qw_json_is_string(reasoning) || qw_json_length(reasoning) > 0)
            qw_content_add_reasoning(&content, reasoning);
    }
    qw_content_finish(&content,
                      qw_conversation_add(&request->conversation, QW_ASSISTANT, index, QW_STR("")));
    QW_TRY(st);
    const qw_json *function_call = qw_json_get(json, "function_call");
    if (qw_field_is_set(function_call) && qw_json_length(qw_json_get(json, "tool_calls")) == 0)
        return read_call(request, function_call, 0, err);
    return qw_read_each(json, "tool_calls", read_call, request, err);
}

qw_status qw_add_chat_message(qw_generation_request *request, qw_role role, size_t index,
                              const qw_json *json, const char *key, qw_error *err) {
    qw_content content = {request, role};
    qw_status st = qw_content_add_images(&content, json, err);
    if (st == QW_OK) st = qw_content_add(&content, qw_json_get(json, key), err);
    qw_content_finish(&content,
                      qw_conversation_add(&request->conversation, role, index, QW_STR("")));
    return st;
}

static bool is_part(const qw_json *value) {
    return qw_json_is_string(value) || qw_json_is_string(qw_json_get(value, "text")) ||
           qw_json_is_string(qw_json_get(value, "type"));
}

/* Programs often pass on what their function returned. Unless that is content, the model gets its
 * JSON. */
static qw_status read_tool_result(qw_generation_request *request, const qw_json *json, size_t index,
                                  qw_error *err) {
    const qw_json *value = qw_json_get(json, "content");
    bool is_content = !value || is_part(value) || qw_json_is_array(value);
    for (size_t i = 0; i < qw_json_length(value); i++) is_content &= is_part(qw_json_at(value, i));
    if (is_content) return qw_add_tool_result(request, index, json, "tool_call_id", value, err);
    qw_buf text = {0};
    qw_python_dumps(&text, value);
    qw_json *string = qw_json_string(qw_buf_str(&text));
    qw_buf_free(&text);
    qw_status st = qw_add_tool_result(request, index, json, "tool_call_id", string, err);
    qw_json_free(string);
    return st;
}

static qw_status read_message(void *context, const qw_json *json, size_t index, qw_error *err) {
    qw_generation_request *request = context;
    qw_role role = QW_USER;
    QW_TRY(qw_read_role(json, &role, err));
    if (qw_has_anthropic_tool_blocks(json) && qw_json_length(qw_json_get(json, "tool_calls")) == 0)
        return qw_read_anthropic_message(request, json, index, err);
    if (role == QW_ASSISTANT) return read_assistant_message(request, json, index, err);
    if (role == QW_TOOL) return read_tool_result(request, json, index, err);
    return qw_add_chat_message(request, role, index, json, "content", err);
}

qw_status qw_read_chat_messages(qw_generation_request *request, const qw_json *body,
                                bool *uses_functions, qw_error *err) {
    qw_conversation *c = &request->conversation;
    *uses_functions = false;
    if (qw_json_length(qw_json_get(body, "messages")) == 0)
        return QW_FAIL(err, QW_INVALID, "'messages' must be a list of at least one message");
    QW_TRY(qw_read_tools(request, body, "tools", read_tool, request, err));
    if (c->tools.count == 0) {
        QW_TRY(qw_read_tools(request, body, "functions", read_function, request, err));
        *uses_functions = c->tools.count > 0;
    } else if (qw_field_is_set(qw_json_get(body, "functions"))) {
        return QW_FAIL(err, QW_INVALID, "send either 'tools' or 'functions', not both");
    }
    QW_TRY(qw_read_each(body, "messages", read_message, request, err));
    QW_TRY(qw_read_tool_choice(request, body, err));
    c->single_call |= *uses_functions;
    return QW_OK;
}
