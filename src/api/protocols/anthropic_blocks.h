/* anthropic_blocks.h: reads tools and messages in Anthropic's form. Some clients send that form to
 * Chat Completions too. */
#pragma once
#include "api/protocols/fields.h"

/* A tool with `name`, `description` and `input_schema`. */
QW_MUST_USE qw_status qw_read_anthropic_tool(qw_generation_request *request, const qw_json *json,
                                             qw_error *err);

/* A qw_element_fn whose context is the request. */
QW_MUST_USE qw_status qw_read_anthropic_message(void *context, const qw_json *json, size_t index,
                                                qw_error *err);

/* Whether the message's content has a `tool_use` or a `tool_result` block. */
bool qw_has_anthropic_tool_blocks(const qw_json *message);
