/* ollama_context.h: the `context` of /api/generate, a list of numbers that a client sends back to
 * go on with a conversation. Each message is its role, the tokens of its text and <|im_end|>.
 * Images and reasoning are left out. */
#pragma once
#include "api/generation_request.h"

/* Appends the messages to the conversation. If that has a system message, theirs is left out.
 * Accepts NULL. */
QW_MUST_USE qw_status qw_ollama_read_context(qw_generation_request *request, const qw_json *context,
                                             qw_error *err);

/* Writes the conversation and the finished reply. */
void qw_ollama_put_context(qw_generation_request *request);
