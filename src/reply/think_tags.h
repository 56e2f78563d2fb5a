/* think_tags.h: decides which <think> and </think> tags mark the reasoning, and which are text. */
#pragma once
#include "reply/markdown.h"
#include "reply/tags.h"

#define QW_THINK_END "</think>"

/* Where the output has the control token </think>, and not just its spelling. Starts zeroed. */
typedef QW_ARRAY(size_t) qw_offsets;
typedef struct {
    qw_offsets all;
    qw_offsets binding;    /* Those that end the reasoning whatever surrounds them. */
    qw_offsets ends_calls; /* Those that no value runs past: binding, or at the start of a line. */
} qw_think_tokens;

/* Records a token that comes after the text `before`. */
void qw_think_tokens_add(qw_think_tokens *tokens, qw_str before, bool binding);
void qw_think_tokens_free(qw_think_tokens *tokens);

/* The output as a call in the reasoning sees it from `at`: ended by the next such token. */
qw_output qw_think_tokens_limit(const qw_think_tokens *tokens, qw_output output, size_t at);

typedef enum {
    QW_THINK_UNDECIDED, /* More output will tell. */
    QW_THINK_TEXT,
    QW_THINK_STRAY, /* It is dropped. */
    QW_THINK_OPENS,
    QW_THINK_CLOSES,
    QW_THINK_MAY_CLOSE, /* It closes the reasoning unless a later tag plainly does. */
} qw_think_role;

typedef struct {
    qw_think_role role;
    size_t end;
} qw_think_tag;

/* For the '<' at `at`, within the reasoning. */
qw_think_tag qw_think_tag_in_reasoning(const qw_think_tokens *tokens, const qw_output *output,
                                       size_t at, qw_markdown_place place);

/* For the start of the reasoning or the answer, which white space may precede. */
qw_think_tag qw_think_tag_at_start(const qw_output *output, size_t at, bool in_reasoning);
