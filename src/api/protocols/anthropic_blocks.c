#include "api/protocols/anthropic_blocks.h"

#include "api/protocols/content.h"
#include "api/protocols/tools.h"

qw_status qw_read_anthropic_tool(qw_generation_request *request, const qw_json *json,
                                 qw_error *err) {
    qw_str name;
    QW_TRY(qw_read_name(request, json, &name, err));
    qw_tool *tool =
        qw_conversation_add_tool(&request->conversation, name, qw_json_get(json, "description"),
                                 qw_keep_json(request, qw_json_get(json, "input_schema")));
    QW_TRY(qw_json_read_bool(json, "strict", &tool->strict, err));
    return qw_json_read_bool(json, "defer_loading", &tool->deferred, err);
}

/* One of the client's messages. Its tool results become messages of their own, before its text. */
typedef struct {
    qw_message message;
    qw_content content;
    size_t results;
} message_reader;

static qw_status read_block(void *context, const qw_json *block, size_t index, qw_error *err) {
    message_reader *reader = context;
    qw_generation_request *request = reader->content.request;
    qw_str type = qw_json_get_text(block, "type");
    if (qw_str_is(type, "tool_use"))
        return qw_add_call(request, &reader->message, qw_json_get_text(block, "id"), block,
                           qw_json_get(block, "input"), err);
    if (!qw_str_is(type, "tool_result")) return qw_content_add_part(&reader->content, block, err);
    reader->results++;
    return qw_add_tool_result(request, reader->message.index, block, "tool_use_id",
                              qw_json_get(block, "content"), err);
}

qw_status qw_read_anthropic_message(void *context, const qw_json *json, size_t index,
                                    qw_error *err) {
    qw_generation_request *request = context;
    qw_role role = QW_USER;
    QW_TRY(qw_read_role(json, &role, err));
    message_reader reader = {{.role = role, .index = index}, {request, role}};
    const qw_json *content = qw_json_get(json, "content");
    qw_status st = qw_json_is_array(content)
                       ? qw_read_each(json, "content", read_block, &reader, err)
                       : qw_content_add(&reader.content, content, err);
    qw_content_finish(&reader.content, &reader.message);
    if (reader.results == 0 || reader.message.text.size > 0 || reader.message.calls.count > 0)
        QW_PUSH(&request->conversation.messages, reader.message);
    return st;
}

bool qw_has_anthropic_tool_blocks(const qw_json *message) {
    const qw_json *content = qw_json_get(message, "content");
    for (size_t i = 0; i < qw_json_length(content); i++)
        if (qw_is_one_of(qw_json_get_text(qw_json_at(content, i), "type"), "tool_use tool_result"))
            return true;
    return false;
}
