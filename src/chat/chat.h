/* chat.h: between the protocols and the engine. It turns a conversation into a prompt that matches
 * what was computed before as far as it can. Thread-safe once set up. */
#pragma once
#include "chat/reply_cache.h"
#include "chat/report.h"
#include "grammar/token_index.h"
#include "prompt/normalize.h"
#include "prompt/render.h"

typedef struct {
    /* Borrowed; they outlive the engine's last job. */
    const qw_tokenizer *tokenizer;
    const qw_template *template;
    const qw_noise *noise;
    qw_engine *engine;
    qw_store *store; /* Or NULL. */

    qw_digest namespace_id;
    qw_sampling default_sampling;
    bool strict;                 /* Render only what the client sent. */
    qw_switch preserve_thinking; /* QW_UNSET is auto. */
    bool allow_forced_output;
    qw_observer observer;
} qw_chat_config;

typedef struct {
    qw_chat_config config;
    qw_prompt_memo *memo;
    qw_reply_cache recall;
    qw_change_watch watch;
    atomic_bool warned_of_tools;
    pthread_mutex_t index_lock;
    qw_token_index *token_index;
    qw_token end_of_turn;
    qw_token end_of_text, end_of_thought, call_start; /* Or QW_NO_TOKEN. */
} qw_chat;

/* Refuses a tokenizer that cannot spell the template's turns. */
QW_MUST_USE qw_status qw_chat_check_tokenizer(const qw_tokenizer *tokenizer, qw_error *err);

qw_chat *qw_chat_create(const qw_chat_config *config);
void qw_chat_free(qw_chat *chat); /* After the engine has stopped. Accepts NULL. */

/* Built on first use, since most servers never constrain a reply. */
const qw_token_index *qw_chat_token_index(qw_chat *chat);

/* A conversation that is ready to run. */
typedef struct {
    qw_prompt prompt;
    qw_history history;
    bool recalls;   /* Reply memory is on, and `history` is valid. */
    bool preserves; /* Reasoning stays in the history for good. */
} qw_prepared;

/* Tidies the conversation in place and renders it. Nothing is recorded yet.
 * Free `out` even after a failure. */
QW_MUST_USE qw_status qw_chat_render(qw_chat *chat, qw_conversation *conversation, qw_prepared *out,
                                     qw_error *err);
void qw_prepared_free(qw_prepared *prepared);

/* Tokenizes a prompt, giving up with QW_OVERFLOW well beyond the context. */
QW_MUST_USE qw_status qw_chat_tokenize(const qw_chat *chat, qw_prompt *prompt, qw_error *err);

/* The most tokens that any text is split into. */
size_t qw_chat_token_limit(const qw_chat *chat);

/* QW_OVERFLOW for more text than any context holds, which is then not worth tokenizing. */
QW_MUST_USE qw_status qw_chat_check_size(const qw_chat *chat, size_t bytes, qw_error *err);

/* Fills in the request's prompt and marks, and submits it. */
QW_MUST_USE qw_status qw_chat_submit(const qw_chat *chat, const qw_prompt *prompt,
                                     qw_request *request, qw_error *err);

/* Has the engine read, while it is idle, the history with this answer as the next request will
 * render it. */
void qw_chat_warm_ahead(qw_chat *chat, qw_conversation *conversation, qw_str answer);
