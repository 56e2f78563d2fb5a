/* reply_record.h: one reply as the reply cache stores it:
 *     {"reasoning", "text", "calls": [{"id", "name", "arguments"}],
 *      "generated": [string or control token id, ...]} */
#pragma once
#include "reply/reply.h"
#include "store/store.h"
#include "text/tokenizer.h"

/* `generated` is the generation prompt's <think> part and the reply's tokens, without the stop
 * token. Returns NULL if they are not UTF-8, since no prompt could hold them. */
qw_json *qw_reply_record_create(const qw_reply *reply, const qw_tokenizer *tokenizer,
                                const qw_tokens *generated);

/* Whether the message carries the id that was issued for the record's first call. */
bool qw_reply_record_is_proven(const qw_json *record, const qw_message *message);

/* Whether the message is this reply: the same trimmed text, the same reasoning or none, and the
 * same calls under the ids that were issued. Key order and declared defaults do not count. */
bool qw_reply_record_matches(const qw_json *record, const qw_message *message,
                             const qw_tools *tools);

/* Has the message rendered as it was generated. `record` must outlive the message. */
void qw_reply_record_apply(const qw_json *record, qw_message *message);

/* The JSON stored under `key`, or NULL. The caller frees it. */
qw_json *qw_record_read(qw_store *store, qw_digest key);
