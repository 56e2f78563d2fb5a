/* This follows CommonMark, except that a fence may open after any indentation or in the middle of a
 * line, as models write it. */
#include "reply/markdown.h"

#include <ctype.h>

enum { SHORTEST_FENCE = 3, LIST_INDENT = 2, CODE_INDENT = 4 };

static void open_code(qw_markdown *m, bool fenced) {
    m->code_marks = m->run;
    m->code_mark = m->last;
    m->is_fenced = m->opened_fence = fenced;
    m->fence_indent = m->indent;
    m->opened_mid_line = !fenced;
    m->code_has_text = m->code_is_example = m->has_inner_space = false;
}

static void close_code(qw_markdown *m) {
    m->code_marks = 0;
    m->is_fenced = m->opened_fence = false;
}

static void end_run(qw_markdown *m) {
    bool is_backtick = m->last == '`';
    bool is_same_mark = m->code_marks > 0 && m->last == m->code_mark;
    if (m->is_fenced && !m->opened_fence) {
        m->closes_fence = m->run_is_first && is_same_mark && m->run >= m->code_marks &&
                          m->indent < m->fence_indent + CODE_INDENT;
        m->code_has_text = true;
    } else if (m->run_is_first && m->run >= SHORTEST_FENCE) {
        open_code(m, true);
    } else if (is_backtick && is_same_mark && m->run == m->code_marks) {
        close_code(m); /* Also for ```code``` on one line. */
    } else if (is_backtick && m->code_marks == 0) {
        open_code(m, false);
    }
    m->run = 0;
}

static void end_line(qw_markdown *m) {
    bool ends_paragraph = !m->has_text && !m->is_fenced;
    if (m->closes_fence || ends_paragraph) {
        close_code(m);
    } else if (!m->is_fenced && m->code_marks >= SHORTEST_FENCE && !m->has_inner_space) {
        m->is_fenced = m->code_has_text = true;
    }
    m->has_paragraph |= m->has_text;
    m->follows_blank_line = ends_paragraph && m->has_paragraph;
    m->indent = 0;
    m->has_text = m->past_markers = m->is_quote = m->closes_fence = m->opened_fence = false;
}

static void add_visible(qw_markdown *m, char c) {
    if (!m->has_text)
        m->in_indented_code = !m->is_fenced && m->indent >= CODE_INDENT &&
                              (m->in_indented_code || m->follows_blank_line);
    bool is_escaped = m->last == '\\' && m->code_marks == 0;
    if ((c == '`' || c == '~') && !is_escaped) {
        if (m->run++ == 0) m->run_is_first = !m->past_markers;
    } else {
        /* The word after an opening fence names the language. */
        m->code_has_text |= !m->opened_fence;
    }
    m->has_inner_space |= m->last == ' ';
    m->has_nested_fence |= m->closes_fence && isalpha((unsigned char)c);
    m->closes_fence = false;
    m->is_quote |= c == '>' && !m->past_markers;
    m->past_markers |= !c || !strchr(m->is_fenced ? ">" : ">-+*.)0123456789", c);
    m->has_text = true;
}

static void add_byte(qw_markdown *m, char c) {
    if (m->run > 0 && c != m->last) end_run(m);
    if (c == '\n')
        end_line(m);
    else if (c != ' ' && c != '\t' && c != '\r')
        add_visible(m, c);
    else if (!m->has_text && c != '\r')
        m->indent += c == '\t' ? CODE_INDENT : 1;
    m->last = c;
}

void qw_markdown_add(qw_markdown *markdown, qw_str text) {
    for (size_t i = 0; i < text.size; i++) add_byte(markdown, text.data[i]);
}

qw_markdown_place qw_markdown_next_place(const qw_markdown *markdown) {
    qw_markdown m = *markdown;
    if (m.run > 0) end_run(&m);
    qw_markdown_place place = {QW_IN_PROSE, m.is_fenced && !m.opened_mid_line, !m.has_text, m.last,
                               !m.has_text && m.has_paragraph && m.indent >= LIST_INDENT};
    bool in_code = m.code_marks > 0 && !m.closes_fence;
    bool opened_for_tag = in_code && (!m.code_has_text || m.code_is_example);
    add_byte(&m, '<');
    if (opened_for_tag || m.is_quote || m.in_indented_code)
        place.context = QW_IN_QUOTATION;
    else if (in_code || m.has_nested_fence)
        place.context = QW_IN_OPEN_CODE;
    return place;
}

void qw_markdown_begin_example(qw_markdown *markdown) {
    if (markdown->run > 0) end_run(markdown);
    markdown->code_is_example = true;
}
