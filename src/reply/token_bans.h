/* token_bans.h: keeps the sampler from control tokens that would spoil the reply at this point. A
 * few banned tokens, unlike a mask, never need more than the best logits. */
#pragma once
#include "engine/engine.h"
#include "reply/parser.h"
#include "text/tokenizer.h"

typedef struct {
    bool needs_answer;   /* The turn may not end with nothing but reasoning. */
    bool has_think_tags; /* No think tag may come between the reasoning and the answer. */
    bool forbids_calls;  /* The prompt has tools, which may not be called. */
} qw_ban_rules;

/* A token is QW_NO_TOKEN if the vocabulary lacks it, or its rule is off. */
typedef struct {
    qw_token turn_ends[2], think_tags[2];
    qw_token next_turn_starts[2]; /* With these, the model would make up a call's result. */
    qw_token call_start;
} qw_token_bans;

qw_token_bans qw_token_bans_for(const qw_tokenizer *tokenizer, qw_ban_rules rules);

/* Adds the bans for the token that follows what the parser has read. */
void qw_token_bans_apply(const qw_token_bans *bans, const qw_parser *parser, qw_steering *steering);
