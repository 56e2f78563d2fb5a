#include "api/protocols/content.h"

#include "api/protocols/fields.h"

#define REASONING_TYPES                                                                            \
    "reasoning reasoning_text reasoning_content summary_text thinking redacted_thinking"

/* A part starts a line of its own, so that two texts do not run together, and dropping a line of
 * one leaves the other whole. The exceptions are the assistant's parts, which are pieces of one
 * reply, text after an image, and --strict-prompt. Those are joined with nothing, as the chat
 * templates do. */
static void add_text(qw_content *content, qw_str text) {
    qw_str before = qw_buf_str(&content->text);
    const qw_image_part *image = content->last_image;
    bool follows_image = image && image->offset + strlen(QW_IMAGE_MARK) == before.size;
    bool separates = !follows_image && content->role != QW_ASSISTANT &&
                     !content->request->runtime->config->strict_prompt;
    if (separates && before.size > 0 && text.size > 0 && !qw_str_ends(before, "\n") &&
        !qw_str_starts(text, "\n"))
        qw_buf_putc(&content->text, '\n');
    qw_buf_append(&content->text, text);
}

static void add_placeholder(qw_content *content, qw_str type) {
    qw_buf_printf(&content->text, "[%.*s omitted: this server cannot read it]",
                  qw_plain_type_size(type), type.data);
}

/* `data` is a string, or NULL. Whatever is wrong with it shows when the prompt is rendered, where
 * it is known which turn the image belongs to. */
static void add_image(qw_content *content, const qw_json *data) {
    qw_generation_request *request = content->request;
    qw_image_part *image = qw_conversation_add_image(&request->conversation, &content->text,
                                                     qw_json_text(qw_keep_json(request, data)));
    *(content->last_image ? &content->last_image->next : &content->first_image) = image;
    content->last_image = image;
}

/* In the shapes of Chat Completions, Responses, Anthropic, MCP and the AI SDK. */
static const qw_json *image_data_of(const qw_json *part) {
    static const char *const KEYS[] = {"image_url", "source", "image", "data", "url"};
    for (size_t i = 0; i < QW_COUNT(KEYS) && qw_json_is_object(part); i++)
        if (qw_json_get(part, KEYS[i])) return image_data_of(qw_json_get(part, KEYS[i]));
    return qw_json_is_string(part) ? part : NULL;
}

qw_status qw_content_add_images(qw_content *content, const qw_json *message, qw_error *err) {
    const qw_json *images = qw_json_get(message, "images");
    bool is_valid = !images || qw_json_is_array(images);
    for (size_t i = 0; i < qw_json_length(images); i++)
        is_valid &= qw_json_is_string(qw_json_at(images, i));
    if (!is_valid) return QW_FAIL(err, QW_INVALID, "'images' must be a list of base64 strings");
    for (size_t i = 0; i < qw_json_length(images); i++) add_image(content, qw_json_at(images, i));
    return QW_OK;
}

/* A deferred tool's definition is shown where a part first refers to it. */
static void add_tool_reference(qw_content *content, qw_str name) {
    qw_tool *tool = qw_tools_find(&content->request->conversation.tools, name);
    qw_buf_puts(&content->text, "\nThis function is available:\n");
    qw_buf_append(&content->text,
                  tool && tool->deferred && !tool->loaded ? tool->definition : name);
    if (tool) tool->loaded = true;
}

void qw_content_add_reasoning(qw_content *content, const qw_json *value) {
    static const char *const KEYS[] = {"text",    "thinking", "reasoning", "reasoning_content",
                                       "content", "summary"};
    qw_buf_append(&content->reasoning, qw_json_text(value));
    for (size_t i = 0; i < qw_json_length(value); i++)
        qw_content_add_reasoning(content, qw_json_at(value, i));
    for (size_t i = 0; i < QW_COUNT(KEYS); i++) {
        if (!qw_field_is_set(qw_json_get(value, KEYS[i]))) continue;
        qw_content_add_reasoning(content, qw_json_get(value, KEYS[i]));
        return;
    }
}

static const qw_json *text_of(const qw_json *part) {
    const qw_json *source = qw_json_get(part, "source");
    if (qw_json_is_string(part)) return part;
    if (qw_str_is(qw_json_get_text(source, "type"), "text")) return qw_json_get(source, "data");
    return qw_json_get(part,
                       qw_str_is(qw_json_get_text(part, "type"), "refusal") ? "refusal" : "text");
}

qw_status qw_content_add_part(qw_content *content, const qw_json *part, qw_error *err) {
    qw_str type = qw_json_get_text(part, "type");
    if (content->role == QW_ASSISTANT && qw_is_one_of(type, REASONING_TYPES))
        qw_content_add_reasoning(content, part);
    else if (qw_str_has(type, "image"))
        add_image(content, image_data_of(part));
    else if (qw_json_is_string(text_of(part)))
        add_text(content, qw_json_text(text_of(part)));
    else if (qw_str_is(type, "tool_reference"))
        add_tool_reference(content, qw_json_get_text(part, "tool_name"));
    else if (qw_str_is(type, "search_result"))
        return qw_content_add(content, qw_json_get(part, "content"), err);
    else if (type.size == 0 || qw_str_ends(type, "text"))
        return QW_FAIL(err, QW_INVALID, "a part of 'content' has no 'text'");
    else
        add_placeholder(content, type);
    return QW_OK;
}

qw_status qw_content_add(qw_content *content, const qw_json *value, qw_error *err) {
    if (value && !qw_json_is_string(value) && !qw_json_is_array(value))
        return QW_FAIL(err, QW_INVALID, "'content' must be a string or a list of parts");
    add_text(content, qw_json_text(value));
    for (size_t i = 0; i < qw_json_length(value); i++)
        QW_TRY(qw_content_add_part(content, qw_json_at(value, i), err));
    return QW_OK;
}

void qw_content_finish(qw_content *content, qw_message *message) {
    message->text = qw_keep_buffer(content->request, &content->text);
    message->images = content->first_image;
    content->first_image = content->last_image = NULL;
    if (content->reasoning.data)
        message->reasoning = qw_keep_buffer(content->request, &content->reasoning);
}

qw_status qw_add_message(qw_generation_request *request, qw_role role, size_t index,
                         const qw_json *value, qw_error *err) {
    qw_content content = {request, role};
    qw_status st = qw_content_add(&content, value, err);
    qw_content_finish(&content,
                      qw_conversation_add(&request->conversation, role, index, QW_STR("")));
    return st;
}

qw_status qw_add_tool_result(qw_generation_request *request, size_t index, const qw_json *result,
                             const char *id_key, const qw_json *value, qw_error *err) {
    qw_content content = {request, QW_TOOL};
    qw_status st = qw_content_add_images(&content, result, err);
    if (st == QW_OK)
        st =
            (qw_json_is_object(value) ? qw_content_add_part : qw_content_add)(&content, value, err);
    qw_message *message = qw_conversation_add(&request->conversation, QW_TOOL, index, QW_STR(""));
    qw_content_finish(&content, message);
    message->call_id = qw_keep_member(request, result, id_key);
    message->is_error = qw_json_is_true(qw_json_get(result, "is_error")) ||
                        qw_json_is_true(qw_json_get(result, "isError")) ||
                        qw_is_one_of(qw_json_get_text(result, "status"), "failed error");
    return st;
}

qw_status qw_read_role(const qw_json *message, qw_role *out, qw_error *err) {
    static const char *const NAMES[] = {[QW_SYSTEM] = "system developer",
                                        [QW_USER] = "user",
                                        [QW_ASSISTANT] = "assistant",
                                        [QW_TOOL] = "tool function"};
    qw_str name = qw_json_get_text(message, "role");
    for (*out = QW_SYSTEM; *out <= QW_TOOL; ++*out)
        if (qw_is_one_of(name, NAMES[*out])) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "'role' is '%.40s'; it must be system, developer, user, assistant or tool",
                   name.data);
}
