/* chat.h: sits between the protocols and the engine. It turns a conversation into a prompt that
 * matches what was computed before as far as it can, and records the reply for the next request.
 * Thread-safe. */
#pragma once
#include "chat/conversation_index.h"
#include "chat/report.h"
#include "chat/vision.h"
#include "grammar/token_index.h"
#include "prompt/fim.h"
#include "prompt/kept_reasoning.h"
#include "prompt/normalize.h"

typedef struct {
    /* Borrowed; they outlive the engine's last job. */
    const qw_tokenizer *tokenizer;
    const qw_template *template;
    const qw_noise *noise;
    qw_vision *vision;
    qw_engine *engine;
    qw_store *store; /* Or NULL. */

    qw_digest namespace_id;
    qw_spelling spelling;        /* The engine's. */
    bool strict;                 /* Render only what the client sent. */
    qw_switch preserve_thinking; /* QW_UNSET is auto. */
    bool allow_forced_output;
    qw_observer observer;
    const char *model; /* For reports. Borrowed; NULL if the server has only one. */
} qw_chat_config;

typedef struct {
    qw_token end_of_turn;
    qw_token end_of_text, end_of_thought; /* Or QW_NO_TOKEN. */
    qw_fim_tokens fim;
} qw_control_tokens;

typedef struct qw_chat qw_chat;

/* Refuses a tokenizer that lacks the control tokens of Qwen's chat format. */
QW_MUST_USE qw_status qw_chat_check_tokenizer(const qw_tokenizer *tokenizer, qw_error *err);

qw_chat *qw_chat_create(const qw_chat_config *config);
void qw_chat_free(qw_chat *chat); /* After the engine has stopped. Accepts NULL. */

const qw_tokenizer *qw_chat_tokenizer(const qw_chat *chat);
const qw_template *qw_chat_template(const qw_chat *chat);
const qw_control_tokens *qw_chat_controls(const qw_chat *chat);
size_t qw_chat_context(const qw_chat *chat); /* In tokens. */
bool qw_chat_is_strict(const qw_chat *chat);
bool qw_chat_is_observed(const qw_chat *chat);
bool qw_chat_allows_forced_output(const qw_chat *chat);

/* Whether the reply to this conversation starts with reasoning. */
bool qw_chat_thinks(const qw_chat *chat, const qw_conversation *conversation);

/* Built on first use, since most servers never constrain a reply. */
const qw_token_index *qw_chat_token_index(qw_chat *chat);

/* Drops the users' text that is held in memory, if the store was cleared since it came. Every
 * request does this too. */
void qw_chat_forget(qw_chat *chat);

/* Removes one conversation from memory and from the store: its sequences, its checkpoints beyond
 * the system turn, and its reply records. `id` is from a qw_report. QW_NOT_FOUND if it is not a
 * recent conversation of this chat. */
QW_MUST_USE qw_status qw_chat_forget_conversation(qw_chat *chat, uint64_t id, qw_error *err);

/* --- Before the reply --- */

typedef struct {
    qw_prompt prompt;
    /* Random, and for this client alone: unlike the request's id it is in no log or list. A client
     * that sends it back in qw_message.reply_id proves that the reply is its own. */
    char reply_id[17];
    bool is_fim; /* An editor's autocomplete, whose prompt changes with every keystroke. */

    /* Private to chat.c. */
    bool uses_reply_cache;
    qw_reply_context context;
    qw_record_keys records; /* Of the earlier replies. */
    uint64_t conversation;  /* Its id in the index, or 0. */
    qw_reasoning_policy reasoning_policy;
    size_t loop_tokens; /* See qw_choose_reasoning. */
} qw_prepared;

/* Normalises the conversation in place, restores what the reply cache knows of it, and renders it.
 * Nothing is recorded. Free `out` even after a failure. */
QW_MUST_USE qw_status qw_chat_render(qw_chat *chat, qw_conversation *conversation, qw_prepared *out,
                                     qw_error *err);

/* A prompt of at least one token, without a template. */
void qw_chat_prepare_raw(qw_chat *chat, const qw_tokens *tokens, qw_prepared *out);
void qw_prepared_free(qw_prepared *prepared);

/* Tokenizes a rendered prompt. QW_OVERFLOW beyond qw_chat_token_limit. */
QW_MUST_USE qw_status qw_chat_tokenize(const qw_chat *chat, qw_prompt *prompt, qw_error *err);

/* Makes the conversation one that can be forgotten. Call it once the prompt is tokenized. */
void qw_chat_index_conversation(qw_chat *chat, const qw_conversation *conversation,
                                qw_prepared *prepared);

/* The most tokens that any text is split into. It is well beyond the context. */
size_t qw_chat_token_limit(const qw_chat *chat);

/* QW_OVERFLOW for more text than any context holds, which is then not worth tokenizing. */
QW_MUST_USE qw_status qw_chat_check_size(const qw_chat *chat, size_t bytes, qw_error *err);

/* Fills in the request's prompt, marks and epoch, and submits it to the engine. */
QW_MUST_USE qw_status qw_chat_submit(const qw_chat *chat, const qw_prompt *prompt,
                                     qw_request *request, qw_error *err);

/* Returns whether a request with this id was waiting or running. */
bool qw_chat_cancel(const qw_chat *chat, const char *id);

/* --- During and after the reply --- */

/* Whether the next prompt may hold a reply of this length as it was generated, reasoning included.
 * It takes no lock, so the engine's thread may call it. */
bool qw_prepared_keeps_reply(const qw_prepared *prepared, bool may_call, size_t reply_tokens);

/* Logs a request that has ended and tells the observer. `conversation` is NULL for a raw prompt. */
void qw_chat_report(qw_chat *chat, const qw_conversation *conversation, const qw_prepared *prepared,
                    const qw_outcome *outcome, const char *id, qw_ending ending);

/* Adds a finished reply to the reply cache; qw_reply_record_create describes `generated`. If the
 * next prompt will drop its reasoning, the engine computes that prompt while it is idle. */
void qw_chat_remember_reply(qw_chat *chat, qw_conversation *conversation,
                            const qw_prepared *prepared, const qw_reply *reply,
                            const qw_tokens *generated);
