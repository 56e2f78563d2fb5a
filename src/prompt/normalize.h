/* normalize.h: removes meaningless differences between requests, so that their prompts match. */
#pragma once
#include "prompt/conversation.h"

/* Sorts tool results into the order of their calls, since the templates do not show call ids. */
void qw_order_tool_results(qw_conversation *conversation);

/* Patterns of lines to drop. Starts zeroed; thread-safe once all are added. */
typedef struct {
    QW_ARRAY(struct pcre2_real_code_8 *) patterns;
} qw_noise;

QW_MUST_USE qw_status qw_noise_add(qw_noise *noise, const char *pattern, qw_error *err);
void qw_noise_free(qw_noise *noise);

/* Drops Claude Code's billing line from system messages, and every line that a pattern is found in
 * from system and user messages. A system message with nothing left is removed. */
void qw_drop_noise(const qw_noise *noise, qw_conversation *conversation);
