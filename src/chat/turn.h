/* turn.h: one reply, from its submission to its end. One thread owns a turn, while the engine's
 * thread fills it. The owner holds the lock only to copy text, so a slow client never stalls the
 * engine. */
#pragma once
#include "chat/chat.h"
#include "reply/constraint.h"
#include "reply/line_limit.h"
#include "reply/loop.h"
#include "reply/token_bans.h"

typedef struct {
    qw_sampling sampling;
    size_t max_tokens;
    size_t thinking_budget; /* Tokens of reasoning, after which it is closed. */
    bool logprobs;
    size_t top_logprobs;
    bool score_prompt;
    QW_ARRAY(qw_str) stops; /* None is empty. */
    qw_line_rules line_rules;
    bool ignore_eos;
    qw_str forced_text;      /* Replaces sampling, unless its data is NULL. */
    qw_str forced_reasoning; /* Likewise, before the text, if the reply starts by thinking. */
    bool forced_cut;         /* It ends as if by the token limit. */
} qw_generation;

typedef QW_ARRAY(qw_sample) qw_samples;

typedef struct {
    /* For the owner to read between qw_turn_lock and qw_turn_unlock, or once `ended`. */
    qw_reply reply;
    qw_samples samples; /* One per generated token, with `logprobs`. */
    size_t reasoning_tokens;
    qw_samples scores; /* One per prompt token but the first, with `score_prompt`. */

    /* For the owner to read. */
    qw_prepared prepared;
    bool thinking;
    bool ended; /* Set by qw_turn_wait; `outcome` is valid from then on. */
    qw_outcome outcome;

    /* Private. */
    qw_chat *chat;
    qw_conversation *conversation;
    const qw_generation *generation;
    char id[QW_ID_SIZE];
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool has_news, has_outcome, parsed_all;
    bool awaits_token; /* The owner wants to be woken for the next one. */
    double delivered_at;
    bool is_cacheable; /* The reply may go into the reply cache. */
    qw_parser parser;
    qw_token_bans bans;
    size_t doubtful_tokens;    /* Those of `reasoning_tokens` that may turn out to be the answer. */
    qw_tokens generated;       /* The reply's opening and tokens, without the stop token. */
    qw_tokens script;          /* Tokens to force: the whole reply, or the end of the reasoning. */
    size_t scripted;           /* How many of them have been forced. */
    qw_constraint *constraint; /* Or NULL. */
    bool constrained;          /* It is still in force. */
    bool is_stuck;             /* It allowed no next token. */
    qw_line_limit line_limit;
    qw_loop_watch loop_watch;
    size_t loop_period; /* Of the loop that ended the reply, or 0. */
    qw_tokens sequence; /* A copy of outcome.sequence, if the chat has an observer. */
} qw_turn;

/* Both borrow `conversation` and `generation` until the turn is closed. A failure means that
 * nothing was submitted. */
QW_MUST_USE qw_status qw_turn_start(qw_chat *chat, qw_conversation *conversation,
                                    const qw_generation *generation, const char *id, qw_turn **out,
                                    qw_error *err);
/* Completes bare tokens, with no template and no parsing. `exact`: see qw_request. */
QW_MUST_USE qw_status qw_turn_start_raw(qw_chat *chat, const qw_tokens *prompt, bool exact,
                                        const qw_generation *generation, const char *id,
                                        qw_turn **out, qw_error *err);

/* Waits for more of the reply, at most this long. Returns whether any came. When it finds the turn
 * ended, it first logs it, adds the reply to the reply cache and starts any prefill of the next
 * prompt. */
bool qw_turn_wait(qw_turn *turn, double seconds);

void qw_turn_lock(qw_turn *turn);
void qw_turn_unlock(qw_turn *turn);

/* Cancels the turn if it still runs, and waits for its end. */
void qw_turn_abandon(qw_turn *turn);
void qw_turn_close(qw_turn *turn); /* Abandons it first. Accepts NULL. */
