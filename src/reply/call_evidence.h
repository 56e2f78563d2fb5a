/* call_evidence.h: tells a call that the model makes from one that it only shows or considers. */
#pragma once
#include "reply/markdown.h"
#include "reply/tags.h"

/* What it takes for a call to count, from the least to the most. */
typedef enum {
    QW_NEEDS_NOTHING,
    QW_NEEDS_CLOSING_LINE, /* </tool_call> must end its line, or the turn must end after it. */
    QW_NEEDS_TURN_END,     /* Only more calls may come between it and the end of the turn. */
    QW_IS_EXAMPLE,         /* It never counts. */
} qw_evidence;

typedef struct {
    qw_answer answer;
    size_t body;  /* Where its function tag or JSON object starts, white space aside. */
    bool wrapped; /* It starts with <tool_call>. */
    qw_evidence evidence;
} qw_call_start;

/* Whether a call starts with the '<' at `at`, which stands at `place` in prose. */
qw_call_start qw_find_call_start(const qw_output *output, size_t at, qw_markdown_place place);

/* Whether output that was cut off ends with the opening tags of a call, which start at `at`. */
bool qw_is_cut_call_start(const qw_output *output, size_t at);

/* Whether the request lets the model make this call. `tool` is NULL for a name that it made up,
 * which the client can then report to it, unless only some tools are allowed. */
bool qw_call_is_allowed(const qw_tools *tools, const qw_tool *tool);
