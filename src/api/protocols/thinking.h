/* thinking.h: whether and how much the model thinks. Each server has its own names for this, and
 * clients send them to any route. */
#pragma once
#include "prompt/conversation.h"

/* Sets `thinking`, `effort` and `preserve_thinking`, as far as the body says. */
QW_MUST_USE qw_status qw_read_thinking(qw_conversation *conversation, const qw_json *body,
                                       qw_error *err);

/* *tokens is SIZE_MAX if the body has no budget. */
QW_MUST_USE qw_status qw_read_thinking_budget(const qw_json *body, size_t *tokens, qw_error *err);
