#include "reply/call_evidence.h"

#include <ctype.h>

enum { LEAD_IN_BYTES = 200 };

/* The end of the last line before `at` that is not blank, in lower case. */
static qw_str lead_in(const qw_output *output, size_t at, char buffer[LEAD_IN_BYTES]) {
    size_t size = 0;
    for (size_t i = at - qw_min(at, LEAD_IN_BYTES); i < at; i++)
        buffer[size++] = (char)tolower((unsigned char)output->text.data[i]);
    while (size > 0 && isspace((unsigned char)buffer[size - 1])) size--;
    qw_str text = {buffer, size};
    size_t line_break = qw_str_find_last(text, QW_STR("\n"));
    return line_break == QW_NOWHERE ? text : qw_str_from(text, line_break + 1);
}

static bool opens_quotation(qw_str line) {
    static const char *const MARKS[] = {"<!--", "/*", "\"\"\"", "'''", "<![cdata["};
    for (size_t i = 0; i < QW_COUNT(MARKS); i++)
        if (qw_str_ends(line, MARKS[i])) return true;
    size_t tag = qw_str_find_last(line, QW_STR("<"));
    if (tag == QW_NOWHERE || !qw_str_ends(line, ">")) return false;
    qw_str name = qw_str_slice(line, tag + 1, line.size - 1);
    name.size = qw_min(name.size, qw_str_find(name, QW_STR(" ")));
    return qw_is_quoting_element(name);
}

static bool announces_example(qw_str line) {
    static const char *const CUES[] = {"example", "for instance", "e.g.",       "like this",
                                       "like so", "look like",    "looks like", "would",
                                       "syntax",  "例如",         "示例"};
    if (!qw_str_ends(line, ":") && !qw_str_ends(line, "：")) return false;
    for (size_t i = 0; i < QW_COUNT(CUES); i++)
        if (qw_str_find(line, qw_str_of(CUES[i])) != QW_NOWHERE) return true;
    return false;
}

/* Such a call is real only if the turn ends with it, as the model was trained to end it. */
static bool may_be_example(const qw_output *output, size_t at, qw_markdown_place place) {
    char buffer[LEAD_IN_BYTES];
    qw_str line = lead_in(output, at, buffer);
    return place.is_indented || opens_quotation(line) || announces_example(line);
}

/* The template puts a call at the start of a line, and a line break after each opening tag. */
static qw_evidence evidence_for(qw_markdown_place place, bool wrapped, bool breaks_line) {
    if (place.context == QW_IN_QUOTATION) return QW_IS_EXAMPLE;
    if (place.context == QW_IN_OPEN_CODE) return QW_NEEDS_TURN_END;
    if (place.starts_line) return wrapped ? QW_NEEDS_NOTHING : QW_NEEDS_CLOSING_LINE;
    if (!breaks_line) return wrapped ? QW_NEEDS_TURN_END : QW_IS_EXAMPLE;
    if (!wrapped || strchr("\"'(>*_", place.previous)) return QW_NEEDS_TURN_END;
    return place.previous == ' ' ? QW_NEEDS_CLOSING_LINE : QW_NEEDS_NOTHING;
}

qw_call_start qw_find_call_start(const qw_output *output, size_t at, qw_markdown_place place) {
    qw_match tag = qw_match_call_start(output, at);
    bool wrapped = tag.answer != QW_NO;
    if (!wrapped) {
        tag = qw_match_function(output, at);
        if (tag.answer == QW_YES && !qw_tools_find(output->tools, tag.name)) tag.answer = QW_NO;
    }
    if (tag.answer != QW_YES) return (qw_call_start){tag.answer};
    qw_answer breaks_line = qw_match_pattern(output, tag.end, " \n").answer;
    if (breaks_line == QW_MAYBE) return (qw_call_start){QW_MAYBE};
    qw_evidence evidence = evidence_for(place, wrapped, breaks_line == QW_YES);
    if (evidence < QW_NEEDS_TURN_END && may_be_example(output, at, place))
        evidence = QW_NEEDS_TURN_END;
    return (qw_call_start){QW_YES, wrapped ? tag.end : at, wrapped, evidence};
}

bool qw_is_cut_call_start(const qw_output *output, size_t at) {
    qw_output uncut = {output->text, QW_OUTPUT_GROWS, output->tools};
    return qw_match_pattern(output, at, "<tool_call>").answer == QW_YES &&
           qw_match_call_start(&uncut, at).answer == QW_MAYBE;
}

bool qw_call_is_allowed(const qw_tools *tools, const qw_tool *tool) {
    if (tool) return !tool->forbidden;
    for (size_t i = 0; i < tools->count; i++)
        if (tools->items[i].forbidden) return false;
    return true;
}
