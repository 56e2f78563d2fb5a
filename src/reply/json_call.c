#include "reply/json_call.h"

#include "base/utf8.h"
#include "reply/argument.h"
#include "reply/python_literal.h"

qw_answer qw_json_scan(qw_json_scanner *s, const qw_output *output, size_t *at) {
    for (; *at < output->text.size; ++*at) {
        char c = output->text.data[*at];
        if (s->quote) {
            if (c == s->quote && !s->escaped) s->quote = '\0';
            s->escaped = c == '\\' && !s->escaped;
        } else if (c == '"' || c == '\'') {
            s->quote = c;
        } else if (c == '<') {
            return QW_YES;
        } else if (c == '{') {
            s->depth++;
        } else if (c == '}' && --s->depth == 0) {
            ++*at;
            return QW_YES;
        }
    }
    return output->state == QW_OUTPUT_GROWS ? QW_MAYBE : QW_NO;
}

/* Models often leave out the last of two closing braces. */
static qw_json *parse_object(const qw_json_scanner *scanner, qw_str text) {
    qw_buf closed = {0};
    qw_json *object = NULL;
    qw_buf_append(&closed, qw_utf8_trim(text));
    if (scanner->depth == 1 && qw_str_ends(qw_buf_str(&closed), "}")) qw_buf_putc(&closed, '}');
    bool valid = qw_parse_json_or_python(qw_buf_str(&closed), &object);
    qw_buf_free(&closed);
    return valid ? object : NULL;
}

static void write_arguments(const qw_json *arguments, qw_item *call) {
    for (qw_json_member m = qw_json_first(arguments); m.key; m = qw_json_next(m)) {
        qw_call_add_key(call, qw_str_of(m.key));
        qw_argument_from_json(call->tool->parameters, m.key, m.value, &call->text);
        if (call->tool->freeform) qw_buf_append(&call->input, qw_json_text(m.value));
    }
}

static bool read_bare_arguments(const qw_json *arguments, qw_item *call) {
    if (!call->tool) return false;
    for (qw_json_member m = qw_json_first(arguments); m.key; m = qw_json_next(m))
        if (!qw_schema_declares(call->tool->parameters, m.key)) return false;
    write_arguments(arguments, call);
    return true;
}

/* The member that names the tool. */
static const char *name_key(const qw_json *body) {
    static const char *const KEYS[] = {"function", "tool", "tool_name"};
    for (size_t i = 0; i < QW_COUNT(KEYS) && !qw_json_get(body, "name"); i++)
        if (qw_json_get(body, KEYS[i])) return KEYS[i];
    return "name";
}

/* Finds the arguments. False if the body has a member that could be a misplaced argument. */
static bool find_arguments(const qw_json *body, const qw_json **out) {
    *out = NULL;
    for (qw_json_member m = qw_json_first(body); m.key; m = qw_json_next(m)) {
        qw_str key = qw_str_of(m.key);
        if (qw_str_is(key, name_key(body)) || qw_str_is(key, "id") || qw_str_is(key, "type"))
            continue;
        bool is_arguments = qw_str_is(key, "arguments") || qw_str_is(key, "parameters") ||
                            qw_str_is(key, "args") || qw_str_is(key, "input");
        if (!is_arguments || *out) return false;
        *out = m.value;
    }
    return true;
}

static bool read_named_call(const qw_json *body, const qw_tools *tools, qw_item *call) {
    if (qw_json_is_object(qw_json_get(body, "function"))) body = qw_json_get(body, "function");
    const qw_json *arguments = NULL;
    qw_call_set_name(call, qw_json_get_text(body, name_key(body)), tools);
    if (call->name.size == 0 || !call->tool || !find_arguments(body, &arguments)) return false;
    qw_json *decoded = NULL;
    if (qw_json_is_string(arguments)) {
        qw_str text = qw_json_text(arguments);
        if (text.size > 0 && !qw_parse_json_or_python(text, &decoded)) return false;
        arguments = decoded;
    }
    bool valid = !arguments || qw_json_is_object(arguments);
    if (valid) write_arguments(arguments, call);
    qw_json_free(decoded);
    return valid;
}

bool qw_json_call_read(const qw_json_scanner *scanner, qw_str text, const qw_tools *tools,
                       qw_item *call) {
    qw_json *object = parse_object(scanner, text);
    bool valid =
        qw_json_is_object(object) && (call->name.size > 0 ? read_bare_arguments(object, call)
                                                          : read_named_call(object, tools, call));
    qw_json_free(object);
    return valid;
}
