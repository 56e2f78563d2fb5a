/* markdown.h: follows prose byte by byte, to tell whether a tag at its end would be quoted. */
#pragma once
#include "base/buffer.h"

/* Starts zeroed. It owns nothing, so it can be copied. */
typedef struct {
    /* The current line. */
    size_t indent;     /* In columns. */
    bool has_text;     /* More than indentation. */
    bool past_markers; /* More than indentation and the markers of lists and quotes. */
    bool is_quote;     /* It starts with '>'. */
    bool closes_fence; /* So far it is a closing fence. */
    char last;         /* The last byte. */
    size_t run;        /* How many backticks or tildes the text ends with. */
    bool run_is_first; /* Only markers come before that run on its line. */
    bool opened_fence; /* It opened the current fence. */

    bool has_paragraph, follows_blank_line;
    bool in_indented_code;
    /* A fence has held the opening line of another. Models nest fences of equal length, so it is no
     * longer known which lines are code. */
    bool has_nested_fence;

    /* The open fenced block or code span. */
    size_t code_marks; /* How many backticks or tildes opened it; 0 if none is open. */
    char code_mark;
    bool is_fenced;
    bool opened_mid_line; /* Such a fence may only have been mentioned. */
    bool has_inner_space; /* A span with one is no fence, whose line has at most one word. */
    size_t fence_indent;
    bool code_has_text;
    bool code_is_example; /* It starts with a call. */
} qw_markdown;

typedef enum {
    QW_IN_PROSE,
    QW_IN_OPEN_CODE, /* After other text in code that the model may have forgotten to close. */
    QW_IN_QUOTATION, /* In a block quote, an indented block, or code that was opened for it. */
} qw_markdown_context;

/* Where a tag that came next would stand. */
typedef struct {
    qw_markdown_context context;
    bool in_fence; /* In one that was opened at the start of a line. */
    bool starts_line;
    char previous;    /* The byte before it, or NUL. */
    bool is_indented; /* It starts an indented line below other text, as in a list item. */
} qw_markdown_place;

void qw_markdown_add(qw_markdown *markdown, qw_str text);
qw_markdown_place qw_markdown_next_place(const qw_markdown *markdown);

/* Says that a quoted call comes next. The rest of its code block or span is then quoted too. */
void qw_markdown_begin_example(qw_markdown *markdown);
