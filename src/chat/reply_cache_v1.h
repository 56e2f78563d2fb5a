/* reply_cache_v1.h: reads the reply records of qwarm 0.1.0.
 *
 * Their keys leave out the system messages and the tools, so a record alone does not show whose
 * reply it is. It is used only if a checkpoint holds this very prompt through that reply. So the
 * records are applied on trial, the prompt is rendered, and the unconfirmed ones are undone. */
#pragma once
#include "chat/reply_cache.h"
#include "prompt/prompt.h"

/* The conversation's messages and tools as they were before the trial. */
typedef struct {
    qw_message *messages;
    qw_tool *tools;
} qw_v1_trial;

/* Applies every record that matches, and appends its key to `found`. Returns false, with nothing
 * changed, if there is none. */
bool qw_v1_trial_begin(const qw_reply_cache *cache, qw_conversation *conversation,
                       qw_v1_trial *trial, qw_record_keys *found);

/* Keeps the replies that are rendered within the first `stored_tokens` tokens of `prompt`, and
 * frees the trial. */
void qw_v1_trial_end(qw_v1_trial *trial, qw_conversation *conversation, const qw_prompt *prompt,
                     size_t stored_tokens);
