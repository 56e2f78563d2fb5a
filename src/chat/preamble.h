/* preamble.h: a conversation's leading system blocks and its tools. Some clients reorder them, or
 * the keys of a schema, between requests, which would change the prompt from its first tokens on.
 *
 * Deferred tools are not part of it: they are rendered in the message that loads them. */
#pragma once
#include "chat/digests.h"

typedef struct {
    qw_digest system, tools; /* The same in any order. */
    qw_digest layout;        /* Of the blocks and definitions exactly as they are rendered. */
} qw_preamble_id;

qw_preamble_id qw_preamble_identify(const qw_conversation *conversation);

/* {"system": [digest of each block], "tools": [definition, ...]}. The caller frees it. */
qw_json *qw_preamble_describe(const qw_conversation *conversation);

/* Gives the blocks, the tools and their keys the order that they have in `description`. A list
 * whose content differs from the description's stays as it is. The conversation must keep
 * `description` alive, here and below. */
void qw_preamble_reorder(qw_conversation *conversation, const qw_json *description);

/* Adds the description's tools to a conversation that has none, and forbids calls. */
void qw_preamble_restore_tools(qw_conversation *conversation, const qw_json *description);

/* The two halves of qw_preamble_reorder. `wanted` is an array of hex digests, as `digest` computes
 * them. */
void qw_preamble_reorder_system(qw_conversation *conversation, const qw_json *wanted,
                                qw_digest (*digest)(const qw_message *));
void qw_preamble_reorder_tools(qw_conversation *conversation, const qw_json *description);
