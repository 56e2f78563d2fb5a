/* digests.h: SHA-256 digests of a conversation's parts, which the reply cache is keyed by. They
 * ignore the order of JSON keys, and white space around a message. */
#pragma once
#include "base/hash.h"
#include "prompt/conversation.h"

qw_digest qw_digest_pair(qw_digest first, qw_digest second);
qw_digest qw_digest_text(qw_digest before, qw_str text);

/* The same for the same digests in any order. Sorts its argument. */
qw_digest qw_digest_set(qw_digest *digests, size_t count);

/* Covers the role, text, calls and error flag, but neither reasoning nor call ids. */
qw_digest qw_digest_message(const qw_message *message);
qw_digest qw_digest_tool(const qw_tool *tool);
