#include "api/protocols/tools.h"

#include <stdio.h>

#include "base/python_json.h"

qw_status qw_read_tools(qw_generation_request *request, const qw_json *body, const char *key,
                        qw_element_fn *read, void *context, qw_error *err) {
    size_t listed = qw_json_length(qw_json_get(body, key));
    if (listed <= QW_MAX_TOOLS) QW_TRY(qw_read_each(body, key, read, context, err));
    if (qw_max(listed, request->conversation.tools.count) <= QW_MAX_TOOLS) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "'%s' holds more than the limit of %d tools", key,
                   QW_MAX_TOOLS);
}

qw_status qw_refuse_functions(const qw_json *body, qw_error *err) {
    if (!qw_field_is_set(qw_json_get(body, "functions"))) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED,
                   "'functions' only works on /v1/chat/completions; declare them in 'tools'");
}

void qw_add_hosted_tool(qw_generation_request *request, qw_str type) {
    qw_json *note = json_object_new_object();
    json_object_object_add(note, "type",
                           json_object_new_string_len(type.data, qw_plain_type_size(type)));
    json_object_object_add(note, "note",
                           json_object_new_string("Not available here. Do not call it."));
    qw_buf definition = {0};
    qw_python_dumps(&definition, note);
    qw_json_free(note);
    qw_tool tool = {.name = QW_STR(""), .definition = qw_keep_buffer(request, &definition)};
    QW_PUSH(&request->conversation.tools, tool);
}

qw_str qw_qualified_tool_name(qw_generation_request *request, qw_str group, qw_str name) {
    qw_buf joined = {0};
    qw_buf_append(&joined, group);
    if (group.size > 0 && !qw_str_ends(group, "__")) qw_buf_puts(&joined, "__");
    qw_buf_append(&joined, name);
    return qw_keep_buffer(request, &joined);
}

qw_status qw_add_call(qw_generation_request *request, qw_message *message, qw_str id,
                      const qw_json *function, const qw_json *arguments, qw_error *err) {
    qw_str name;
    qw_str group = qw_json_get_text(function, "namespace");
    QW_TRY(qw_read_name(request, function, &name, err));
    if (group.size > 0) name = qw_qualified_tool_name(request, group, name);
    if (qw_json_is_object(arguments)) arguments = qw_keep_json(request, arguments);
    qw_conversation_add_call(&request->conversation, message, qw_keep_text(request, id), name,
                             arguments);
    return QW_OK;
}

/* The tool that a choice names, or "". Chat Completions nests the name under the tool's type. */
static qw_str chosen_name(qw_generation_request *request, const qw_json *choice) {
    if (qw_json_is_string(choice)) return qw_json_text(choice);
    const qw_json *nested = qw_json_get(choice, "function");
    if (!nested) nested = qw_json_get(choice, "custom");
    qw_str name = qw_json_get_text(nested ? nested : choice, "name");
    if (name.size == 0) return QW_STR("");
    return qw_qualified_tool_name(request, qw_json_get_text(choice, "namespace"), name);
}

/* Lifts the ban on the tool, or on all tools of the namespace, that an entry names. */
static qw_status allow_tool(qw_generation_request *request, const qw_json *entry, qw_error *err) {
    const qw_tools *tools = &request->conversation.tools;
    qw_str name = chosen_name(request, entry);
    qw_str type = qw_json_get_text(entry, "type");
    if (name.size == 0 && type.size > 0 && !qw_is_one_of(type, "function custom tool"))
        return QW_OK; /* A hosted tool, which cannot be called here anyway. */
    bool is_namespace = qw_str_is(type, "namespace");
    bool found = false;
    for (size_t i = 0; i < tools->count && name.size > 0; i++) {
        qw_tool *tool = &tools->items[i];
        if (!qw_str_equal(is_namespace ? tool->group : tool->name, name)) continue;
        tool->forbidden = false;
        found = true;
    }
    if (found) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "'allowed_tools' names the tool '%.100s', which is not declared in 'tools'",
                   name.data);
}

/* The other tools stay in the prompt, so that it still matches the cache. */
static qw_status read_allowed_tools(qw_generation_request *request, const qw_json *choice,
                                    qw_error *err) {
    qw_conversation *c = &request->conversation;
    if (qw_json_is_object(qw_json_get(choice, "allowed_tools")))
        choice = qw_json_get(choice, "allowed_tools");
    const qw_json *allowed = qw_json_get(choice, "tools");
    qw_str mode = qw_json_get_text(choice, "mode");
    bool required = qw_is_one_of(mode, "required any");
    if (!qw_json_is_array(allowed) || qw_json_length(allowed) > QW_MAX_TOOLS ||
        (mode.size > 0 && !required && !qw_is_one_of(mode, "auto")))
        return QW_FAIL(err, QW_INVALID,
                       "'allowed_tools' must have a 'mode' of auto or required, and a list of at "
                       "most %d 'tools'",
                       QW_MAX_TOOLS);
    for (size_t i = 0; i < c->tools.count; i++) c->tools.items[i].forbidden = true;
    for (size_t i = 0; i < qw_json_length(allowed); i++)
        QW_TRY(allow_tool(request, qw_json_at(allowed, i), err));
    bool any_allowed = false;
    for (size_t i = 0; i < c->tools.count; i++) any_allowed |= !c->tools.items[i].forbidden;
    if (required && !any_allowed)
        return QW_FAIL(err, QW_INVALID,
                       "'allowed_tools' requires a call, and allows no tool that qwarm can offer");
    c->call_policy = required ? QW_CALLS_REQUIRED : any_allowed ? QW_CALLS_AUTO : QW_CALLS_NONE;
    return QW_OK;
}

static bool is_hosted_type(const qw_json *body, qw_str type) {
    const qw_json *tools = qw_json_get(body, "tools");
    if (type.size == 0 || qw_is_one_of(type, "function custom tool")) return false;
    for (size_t i = 0; i < qw_json_length(tools); i++)
        if (qw_str_equal(qw_json_get_text(qw_json_at(tools, i), "type"), type)) return true;
    return false;
}

qw_status qw_read_tool_choice(qw_generation_request *request, const qw_json *body, qw_error *err) {
    qw_conversation *c = &request->conversation;
    const char *key = qw_json_get(body, "tool_choice") ? "tool_choice" : "function_call";
    const qw_json *choice = qw_json_get(body, key);
    bool parallel = true;
    QW_TRY(qw_json_read_bool(body, "parallel_tool_calls", &parallel, err));
    c->single_call = !parallel;
    QW_TRY(qw_json_read_bool(choice, "disable_parallel_tool_use", &c->single_call, err));

    bool is_object = qw_json_is_object(choice);
    qw_str mode = is_object ? qw_json_get_text(choice, "type") : qw_json_text(choice);
    c->required_tool = QW_STR("");
    if (qw_is_one_of(mode, "allowed_tools")) return read_allowed_tools(request, choice, err);
    if (!qw_field_is_set(choice) || qw_is_one_of(mode, "auto") || is_hosted_type(body, mode))
        return QW_OK;
    if (qw_is_one_of(mode, "none")) {
        c->call_policy = QW_CALLS_NONE;
        return QW_OK;
    }
    if (is_object) c->required_tool = chosen_name(request, choice);
    c->call_policy = QW_CALLS_REQUIRED;
    if (c->required_tool.size > 0 || qw_is_one_of(mode, "required any")) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "'%s' must be auto, none, required (any), a named tool or allowed_tools", key);
}

void qw_put_call_id(qw_buf *out, const char *key, const char *prefix, const qw_item *call) {
    char id[sizeof call->id + 16];
    snprintf(id, sizeof id, "%s%s", prefix, call->id);
    qw_json_put_string(out, key, id);
}
