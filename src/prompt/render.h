/* render.h: the chat templates, written in C. For what a template accepts, the text is byte for
 * byte what Jinja gives. Beyond that, before Qwen4, system messages at the start are joined into
 * one, and a later one gets a turn of its own where it stands. */
#pragma once
#include "prompt/prompt.h"
#include "prompt/template.h"

/* Whether the reply starts inside a block of reasoning. */
bool qw_render_thinks(const qw_template *template, const qw_conversation *conversation);

/* What follows "<|im_start|>assistant\n" before the model's first token. */
const char *qw_render_opening(const qw_template *template, bool thinking);

/* What ends the reasoning. */
const char *qw_render_reasoning_end(const qw_template *template);

/* Whether it is a human message: a user message that is not wrapped in <tool_response>. */
bool qw_is_query(const qw_message *message);

/* Renders the messages and the generation prompt. Call qw_choose_reasoning first. */
void qw_render(const qw_template *template, const qw_conversation *conversation, qw_prompt *out);

/* Renders the messages without a generation prompt. */
void qw_render_history(const qw_template *template, const qw_conversation *conversation,
                       qw_prompt *out);

/* Renders the messages in [first, end), except system messages. */
void qw_render_turns(const qw_template *template, const qw_conversation *conversation, size_t first,
                     size_t end, qw_prompt *out);

/* What follows the reasoning in an assistant's turn: `text`, and then the message's calls. */
void qw_render_answer(const qw_template *template, qw_str text, const qw_message *message,
                      qw_prompt *out);
