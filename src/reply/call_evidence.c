#include "reply/call_evidence.h"

/* The template puts a call at the start of a line, and a line break after each opening tag. */
static qw_evidence evidence_for(qw_markdown_place place, bool wrapped, bool breaks_line) {
    if (place.context == QW_IN_QUOTATION) return QW_IS_EXAMPLE;
    if (place.context == QW_IN_OPEN_CODE) return QW_NEEDS_TURN_END;
    if (place.starts_line) return wrapped ? QW_NEEDS_NOTHING : QW_NEEDS_CLOSING_LINE;
    if (!breaks_line) return wrapped ? QW_NEEDS_TURN_END : QW_IS_EXAMPLE;
    if (!wrapped || strchr("\"'(>", place.previous)) return QW_NEEDS_TURN_END;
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
    return (qw_call_start){QW_YES, wrapped ? tag.end : at, wrapped,
                           evidence_for(place, wrapped, breaks_line == QW_YES)};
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
