#include "prompt/conversation.h"

#include <stdlib.h>

#include "base/python_json.h"
#include "base/utf8.h"

/* The limit on a request's JSON values does not see inside strings, so arguments that are sent as
 * strings have a limit of their own. */
#define MAX_ARGUMENT_VALUES ((size_t)1000000)

void qw_conversation_free(qw_conversation *c) {
    for (size_t i = 0; i < c->messages.count; i++) free(c->messages.items[i].calls.items);
    for (size_t i = 0; i < c->kept_json.count; i++) qw_json_free(c->kept_json.items[i]);
    for (size_t i = 0; i < c->images.count; i++) free(c->images.items[i]);
    free((void *)c->images.items);
    free(c->messages.items);
    free(c->tools.items);
    qw_strings_free(&c->kept_text);
    free(c->kept_json.items);
    *c = (qw_conversation){0};
}

qw_str qw_conversation_keep_text(qw_conversation *c, qw_buf *text) {
    qw_str kept = qw_buf_str(text);
    QW_PUSH(&c->kept_text, text->data);
    *text = (qw_buf){0};
    return kept;
}

qw_json *qw_conversation_keep_json(qw_conversation *c, qw_json *json) {
    QW_PUSH(&c->kept_json, json);
    return json;
}

qw_message *qw_conversation_add(qw_conversation *c, qw_role role, size_t index, qw_str text) {
    QW_PUSH(&c->messages, (qw_message){.role = role, .index = index, .text = text});
    return &c->messages.items[c->messages.count - 1];
}

qw_image_part *qw_conversation_add_image(qw_conversation *c, qw_buf *text, qw_str data) {
    /* The hash leaves out a data URL's label, so that an image is the same in every API. */
    size_t comma = qw_str_starts(data, "data:") ? qw_str_find(data, QW_STR(",")) : QW_NOWHERE;
    qw_str hashed = comma == QW_NOWHERE ? data : qw_str_from(data, comma + 1);
    qw_image_part *image = qw_alloc(1, sizeof *image);
    *image = (qw_image_part){data, qw_sha256(hashed.data, hashed.size), text->size};
    qw_buf_puts(text, QW_IMAGE_MARK);
    QW_PUSH(&c->images, image);
    return image;
}

static const qw_json *parse_arguments(qw_conversation *c, qw_str text) {
    if (qw_utf8_trim(text).size == 0) return NULL;
    qw_json *parsed = NULL;
    qw_error ignored;
    size_t allowance = MAX_ARGUMENT_VALUES - qw_min(c->argument_values, MAX_ARGUMENT_VALUES);
    if (qw_json_parse(text, allowance, &parsed, &ignored) == QW_OK && qw_json_is_object(parsed)) {
        c->argument_values += qw_json_count_values(parsed);
        return qw_conversation_keep_json(c, parsed);
    }
    qw_json_free(parsed);
    qw_json *wrapped = json_object_new_object();
    json_object_object_add(wrapped, "arguments", qw_json_string(text));
    return qw_conversation_keep_json(c, wrapped);
}

void qw_conversation_add_call(qw_conversation *c, qw_message *message, qw_str id, qw_str name,
                              const qw_json *arguments) {
    if (!qw_json_is_object(arguments)) arguments = parse_arguments(c, qw_json_text(arguments));
    QW_PUSH(&message->calls, (qw_call){id, name, arguments});
}

qw_tool *qw_conversation_add_tool(qw_conversation *c, qw_str name, const qw_json *description,
                                  const qw_json *parameters) {
    qw_buf json = {0};
    qw_buf_puts(&json, "{\"type\": \"function\", \"function\": {\"name\": ");
    qw_json_quote(&json, name);
    if (description) {
        qw_buf_puts(&json, ", \"description\": ");
        qw_python_dumps(&json, description);
    }
    if (parameters) {
        qw_buf_puts(&json, ", \"parameters\": ");
        qw_python_dumps(&json, parameters);
    }
    qw_buf_puts(&json, "}}");
    qw_tool tool = {
        .name = name, .definition = qw_conversation_keep_text(c, &json), .parameters = parameters};
    QW_PUSH(&c->tools, tool);
    return &c->tools.items[c->tools.count - 1];
}

qw_tool *qw_tools_find(const qw_tools *tools, qw_str name) {
    for (size_t i = 0; i < tools->count; i++)
        if (qw_str_equal(tools->items[i].name, name)) return &tools->items[i];
    return NULL;
}

bool qw_conversation_is_constrained(const qw_conversation *c) {
    for (size_t i = 0; i < c->tools.count && c->call_policy == QW_CALLS_AUTO; i++)
        if (c->tools.items[i].strict || c->tools.items[i].forbidden) return true;
    return c->format.wanted || c->call_policy == QW_CALLS_REQUIRED;
}

size_t qw_conversation_preamble(const qw_conversation *c) {
    size_t count = 0;
    while (count < c->messages.count && c->messages.items[count].role == QW_SYSTEM) count++;
    return count;
}

size_t qw_conversation_history(const qw_conversation *c) {
    return c->messages.count - (c->continues_last && c->messages.count > 0);
}

qw_str qw_message_reasoning(const qw_message *m) {
    return m->reasoning.data ? qw_utf8_trim(m->reasoning) : QW_STR("");
}

const char *qw_role_name(qw_role role) {
    static const char *const NAMES[] = {"system", "user", "assistant", "tool"};
    return NAMES[role];
}
