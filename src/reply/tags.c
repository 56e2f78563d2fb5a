#include "reply/tags.h"

#include "base/utf8.h"
#include "grammar/schema.h"

/* These bound the look-ahead. */
enum { MAX_SPACE_BYTES = 64, MAX_TAGS_IN_A_ROW = 8 };

static const qw_match NO_MATCH = {QW_NO};

/* How many bytes from `at` are in the set, or with !inside are not; at most `most` + 1. */
static size_t span(qw_str text, size_t at, const char *set, bool inside, size_t most) {
    size_t size = 0;
    while (at + size < text.size && size <= most &&
           (text.data[at + size] && strchr(set, text.data[at + size])) == inside)
        size++;
    return size;
}

qw_match qw_match_pattern(const qw_output *output, size_t at, const char *pattern) {
    qw_str text = output->text;
    qw_match match = {QW_YES, QW_NOWHERE, QW_STR("")};
    for (; *pattern; pattern++) {
        if (*pattern == '|') {
            match.end = at;
        } else if (*pattern == '~' || *pattern == ' ') {
            size_t size =
                span(text, at, *pattern == '~' ? QW_SPACE : " \t\r", true, MAX_SPACE_BYTES);
            if (size > MAX_SPACE_BYTES) return NO_MATCH;
            at += size;
        } else if (*pattern == '*') {
            size_t size = span(text, at, "<>\n", false, QW_MAX_NAME_BYTES);
            qw_str name = qw_str_slice(text, at, at + size);
            /* A key with NUL would be refused when the client sent the call back. */
            if (size > QW_MAX_NAME_BYTES || memchr(name.data, 0, size)) return NO_MATCH;
            match.name = qw_utf8_trim(name);
            at += size;
        } else if (at == text.size) {
            if (output->state == QW_OUTPUT_GROWS) return (qw_match){QW_MAYBE};
            if (*pattern != '$' || output->state != QW_OUTPUT_ENDED_BY_MODEL) return NO_MATCH;
        } else if (*pattern == '$' || text.data[at++] != *pattern) {
            return NO_MATCH;
        }
    }
    match.end = qw_min(match.end, at);
    return match;
}

qw_match qw_match_first(const qw_output *output, size_t at, const char *const *patterns) {
    for (; *patterns; patterns++) {
        qw_match match = qw_match_pattern(output, at, *patterns);
        if (match.answer != QW_NO) return match;
    }
    return NO_MATCH;
}

/* The name within "f", f(), f/ or functions.f. */
static qw_str bare_name(qw_str name) {
    name = qw_str_from(name, span(name, 0, "\"'", true, name.size));
    while (name.size > 0 && strchr("\"'()/ ", name.data[name.size - 1])) name.size--;
    return qw_str_starts(name, "functions.") ? qw_str_from(name, strlen("functions.")) : name;
}

static bool is_declared_tool(const qw_output *output, qw_str name) {
    return output->tools && qw_tools_find(output->tools, name);
}

qw_match qw_match_function(const qw_output *output, size_t at) {
    qw_match match = qw_match_pattern(output, at, "~<function=*>");
    bool is_exact = match.answer != QW_NO;
    if (!is_exact)
        match = QW_MATCH_FIRST(output, at, "~<function=*|\n", "~<function=*|<", "~function=*>",
                               "~<function =*>", "~<function:*>", "~<function name=*>",
                               "~<invoke name=*>", "~<function>*</function>", "~<function>*|\n");
    if (match.answer != QW_YES || is_declared_tool(output, match.name)) return match;
    if (!is_declared_tool(output, bare_name(match.name)))
        return is_exact && match.name.size > 0 ? match : NO_MATCH;
    match.name = bare_name(match.name);
    return match;
}

qw_match qw_match_wrapped_function(const qw_output *output, size_t at) {
    qw_match match = qw_match_function(output, at);
    if (match.answer != QW_NO) return match;
    match = QW_MATCH_FIRST(output, at, " \n<*>|~<parameter", " \n*|\n<parameter");
    return match.answer == QW_YES && !is_declared_tool(output, match.name) ? NO_MATCH : match;
}

bool qw_is_declared_parameter(const qw_json *parameters, qw_str name) {
    char key[QW_MAX_NAME_BYTES + 1] = {0};
    memcpy(key, name.data, qw_min(name.size, QW_MAX_NAME_BYTES));
    return qw_schema_declares(parameters, key);
}

qw_match qw_match_parameter(const qw_output *output, size_t at, const qw_json *parameters) {
    qw_match match = qw_match_pattern(output, at, "~<parameter=*>");
    bool is_exact = match.answer != QW_NO;
    if (!is_exact)
        match = QW_MATCH_FIRST(output, at, "~<parameter=*|\n", "~<parameter name=*>",
                               "~parameter=*>", "~<parameter =*>", "~<parameter:*>", "~<param=*>",
                               "~<param name=*>", "~<parameter>*|\n");
    if (match.answer != QW_YES || qw_is_declared_parameter(parameters, match.name)) return match;
    if (!qw_is_declared_parameter(parameters, bare_name(match.name)))
        return is_exact ? match : NO_MATCH;
    match.name = bare_name(match.name);
    return match;
}

qw_match qw_match_json_body(const qw_output *output, size_t at) {
    return QW_MATCH_FIRST(output, at, "~|{", "~[~|{", "~,~|{", "~```json~|{", "~```~|{");
}

qw_match qw_match_call_start(const qw_output *output, size_t at) {
    for (size_t i = 0; i < MAX_TAGS_IN_A_ROW; i++) {
        qw_match wrapper = QW_MATCH_FIRST(output, at, "~<tool_call>", "~<tool_calls>",
                                          "~<function_call>", "~<function_calls>");
        if (wrapper.answer != QW_YES) return wrapper;
        at = wrapper.end;
        qw_match body = qw_match_wrapped_function(output, at);
        if (body.answer == QW_NO) body = qw_match_json_body(output, at);
        if (body.answer != QW_NO) return (qw_match){body.answer, at};
    }
    return NO_MATCH;
}

bool qw_is_quoting_element(qw_str name) {
    static const char *const NAMES[] = {"pre", "code", "samp", "blockquote", "example", "examples"};
    for (size_t i = 0; i < QW_COUNT(NAMES); i++)
        if (qw_str_is(name, NAMES[i])) return true;
    return false;
}

qw_match qw_match_closing_tag(const qw_output *output, size_t at) {
    qw_match match = QW_MATCH_FIRST(output, at, "~</*>", "~</function| \n", "~</parameter| \n",
                                    "~</tool_call| \n", "~</function~$", "~</tool_call~$",
                                    "~<function>|~</tool_call>");
    return match.answer == QW_YES && qw_is_quoting_element(match.name) ? NO_MATCH : match;
}

bool qw_closes_wrapper(qw_str tag) {
    return qw_str_starts(tag, "</tool_call") || qw_str_starts(tag, "</function_call");
}

/* Records the closing tag that lies between `at` and match.end. */
static void add_closing_tag(qw_call_end *end, const qw_output *output, size_t at, qw_match match) {
    qw_str tag = qw_utf8_trim(qw_str_slice(output->text, at, match.end));
    if (qw_closes_wrapper(tag))
        end->has_wrapper = true;
    else if (qw_str_starts(tag, "</function") || qw_str_is(tag, "</invoke>"))
        end->has_function = true;
    else if (qw_str_starts(tag, "</parameter"))
        end->has_parameter = true;
    else if (!qw_str_is(tag, "</think>"))
        end->has_other = true;
}

static qw_answer turn_ends_or_call_follows(const qw_output *output, size_t at) {
    qw_match next = QW_MATCH_FIRST(output, at, "~$", "~<tool_call>~$");
    if (next.answer == QW_NO) next = qw_match_call_start(output, at);
    if (next.answer != QW_NO) return next.answer;
    next = qw_match_function(output, at);
    return next.answer == QW_YES && !is_declared_tool(output, next.name) ? QW_NO : next.answer;
}

qw_call_end qw_match_call_end(const qw_output *output, size_t at, bool wrapper_suffices) {
    qw_call_end end = {QW_NO};
    for (size_t i = 0; i < MAX_TAGS_IN_A_ROW; i++) {
        qw_match tag = qw_match_closing_tag(output, at);
        if (tag.answer != QW_YES) {
            end.answer = tag.answer == QW_NO ? turn_ends_or_call_follows(output, at) : QW_MAYBE;
            break;
        }
        add_closing_tag(&end, output, at, tag);
        if (end.has_wrapper && wrapper_suffices) {
            end.answer = QW_YES;
            break;
        }
        at = tag.end;
    }
    return end;
}
