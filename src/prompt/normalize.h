/* normalize.h: takes out of a conversation what differs between requests and means nothing. */
#pragma once
#include "prompt/conversation.h"

/* The templates ignore ids, so results must stand in the order of their calls. */
void qw_order_tool_results(qw_conversation *conversation);

/* Lines to drop. Thread-safe once made. */
typedef struct {
    QW_ARRAY(struct pcre2_real_code_8 *) patterns;
} qw_noise;

QW_MUST_USE qw_status qw_noise_add(qw_noise *noise, const char *pattern, qw_error *err);
void qw_noise_free(qw_noise *noise);

/* Drops Claude Code's billing line from system messages, and every line that a pattern is found in
 * from system and user messages. A system message with nothing left is removed. */
void qw_drop_noise(const qw_noise *noise, qw_conversation *conversation);
