/* reply_cache.h: reply memory. Clients do not send back what the model said, nor always the
 * preamble that it saw, so each served history has a note of both, kept in the store.
 *
 * A note is keyed by a hash of the messages so far, without system messages, reasoning and call
 * ids:
 *     {"preamble": KEY, "replies": [{"reasoning", "text", "calls": [{"id", "name", "arguments"}],
 *                                    "generated": [text or control id, ...]}]}
 * A preamble is a note of its own:
 *     {"system": [hash of each block], "tool_hashes": [...], "tools": [definition, ...]} */
#pragma once
#include <pthread.h>

#include "reply/reply.h"
#include "store/store.h"
#include "text/tokenizer.h"

typedef struct {
    qw_store *store;
    qw_digest namespace_id;
    pthread_mutex_t lock; /* Around changing a note. */
} qw_reply_cache;

/* What is known of one conversation. */
typedef struct {
    qw_digest key; /* Of the whole history. */
    bool *served;  /* Per message: a request with tools has ended with it. */
} qw_history;

/* Sets `generated` in the assistant messages that equal a reply of ours. Puts system blocks and
 * tools back in the order that this history had, and gives back tools that it had and now lacks. */
qw_history qw_reply_cache_history(qw_reply_cache *recall, qw_conversation *conversation);
void qw_history_free(qw_history *history);

/* Notes that the history is being served with the conversation's preamble. */
void qw_reply_cache_note_request(qw_reply_cache *recall, const qw_history *history,
                                 const qw_conversation *conversation);

/* Notes the reply to the history. `generated` is its opening and tokens, without the stop token.
 * Returns false if they are not UTF-8, so that no prompt could hold them. */
bool qw_reply_cache_note_reply(qw_reply_cache *recall, const qw_history *history,
                               const qw_reply *reply, const qw_tokenizer *tokenizer,
                               const qw_tokens *generated);
