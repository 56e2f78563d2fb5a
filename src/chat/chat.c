#include "chat/chat.h"

#include <stdlib.h>

#include "base/log.h"

/* An over-long prompt is still counted up to here, since agents trim by the figure in the error. */
#define MIN_TOKEN_LIMIT ((size_t)2000000)
enum { MAX_BYTES_PER_TOKEN = 8, TYPICAL_BYTES_PER_TOKEN = 4 };

qw_status qw_chat_check_tokenizer(const qw_tokenizer *tokenizer, qw_error *err) {
    if (qw_tokenizer_control(tokenizer, "<|im_start|>") != QW_NO_TOKEN &&
        qw_tokenizer_control(tokenizer, "<|im_end|>") != QW_NO_TOKEN)
        return QW_OK;
    return QW_FAIL(
        err, QW_UNSUPPORTED,
        "the tokenizer lacks <|im_start|> or <|im_end|>: qwarm only has Qwen's chat format");
}

qw_chat *qw_chat_create(const qw_chat_config *config) {
    qw_chat *chat = qw_alloc(1, sizeof *chat);
    chat->config = *config;
    chat->memo = qw_prompt_memo_create();
    chat->recall.store = config->store;
    chat->recall.namespace_id = config->namespace_id;
    pthread_mutex_init(&chat->recall.lock, NULL);
    pthread_mutex_init(&chat->watch.lock, NULL);
    pthread_mutex_init(&chat->index_lock, NULL);
    chat->end_of_turn = qw_tokenizer_control(config->tokenizer, "<|im_end|>");
    chat->end_of_text = qw_tokenizer_control(config->tokenizer, "<|endoftext|>");
    chat->end_of_thought = qw_tokenizer_control(config->tokenizer, "</think>");
    chat->call_start = qw_tokenizer_control(config->tokenizer, "<tool_call>");
    return chat;
}

void qw_chat_free(qw_chat *chat) {
    if (!chat) return;
    pthread_mutex_destroy(&chat->watch.lock);
    pthread_mutex_destroy(&chat->recall.lock);
    pthread_mutex_destroy(&chat->index_lock);
    qw_token_index_free(chat->token_index);
    qw_prompt_memo_free(chat->memo);
    free(chat);
}

const qw_token_index *qw_chat_token_index(qw_chat *chat) {
    pthread_mutex_lock(&chat->index_lock);
    if (!chat->token_index)
        chat->token_index = qw_token_index_create(&chat->config.tokenizer->vocab);
    pthread_mutex_unlock(&chat->index_lock);
    return chat->token_index;
}

static bool is_automatic(const qw_chat *chat) {
    return chat->config.preserve_thinking == QW_UNSET && !chat->config.strict;
}

static bool preserves(const qw_chat *chat, const qw_conversation *c) {
    const qw_template *t = chat->config.template;
    if (t->can_preserve && c->preserve_thinking != QW_UNSET) return c->preserve_thinking == QW_ON;
    if (chat->config.preserve_thinking != QW_UNSET) return chat->config.preserve_thinking == QW_ON;
    return t->preserves_by_default || (t->can_preserve && is_automatic(chat) && c->tools.count > 0);
}

/* A tool loop that we served, and that did not reach an answer of ours before the user spoke, was
 * never warmed without its reasoning. It keeps the reasoning instead, in this request and in every
 * later one. */
static void keep_interrupted_turns(qw_conversation *c, const qw_history *history) {
    qw_message *messages = c->messages.items;
    size_t first = 0;
    bool served = false;
    bool answered = false;
    for (size_t i = 0; i < c->messages.count; i++) {
        const qw_message *m = &messages[i];
        if (m->role == QW_SYSTEM) continue;
        if (!qw_is_query(m)) {
            served |= history->served[i] || m->generated;
            answered = m->generated && m->calls.count == 0;
            continue;
        }
        for (; first < i; first++) messages[first].keeps_reasoning = served && !answered;
        served = false;
    }
}

static qw_status check_call_policy(qw_chat *chat, const qw_conversation *c, qw_error *err) {
    if (c->tools.count > 0 && !chat->config.template->knows_tools &&
        !atomic_exchange(&chat->warned_of_tools, true))
        qw_warn("this model was not trained on tools; they are offered to it in Qwen's format");
    if (c->call_policy != QW_CALLS_REQUIRED) return QW_OK;
    if (c->required_tool.size > 0 && !qw_tools_find(&c->tools, c->required_tool))
        return QW_FAIL(err, QW_INVALID,
                       "'tool_choice' names the tool '%.*s', which is not declared in 'tools'",
                       (int)qw_min(c->required_tool.size, 100), c->required_tool.data);
    if (c->tools.count == 0)
        return QW_FAIL(
            err, QW_INVALID,
            "'tool_choice' requires a call, and no tool that qwarm can offer is declared");
    return QW_OK;
}

qw_status qw_chat_render(qw_chat *chat, qw_conversation *c, qw_prepared *out, qw_error *err) {
    const qw_chat_config *config = &chat->config;
    *out = (qw_prepared){.prompt = {.tokenizer = config->tokenizer},
                         .recalls = config->store && !config->strict};
    if (c->messages.count == 0) return QW_FAIL(err, QW_INVALID, "the request has no messages");
    QW_TRY(check_call_policy(chat, c, err));
    qw_order_tool_results(c);
    if (!config->strict) qw_drop_noise(config->noise, c);
    if (out->recalls) out->history = qw_reply_cache_history(&chat->recall, c);
    out->preserves = preserves(chat, c);
    for (size_t i = 0; i < c->messages.count; i++)
        c->messages.items[i].keeps_reasoning = out->preserves;
    if (out->recalls && is_automatic(chat) && !config->template->can_preserve && c->tools.count > 0)
        keep_interrupted_turns(c, &out->history);
    qw_render(config->template, c, &out->prompt);
    return QW_OK;
}

void qw_prepared_free(qw_prepared *prepared) {
    qw_prompt_free(&prepared->prompt);
    qw_history_free(&prepared->history);
}

size_t qw_chat_token_limit(const qw_chat *chat) {
    return qw_max(MIN_TOKEN_LIMIT, qw_engine_budget(chat->config.engine)->context);
}

qw_status qw_chat_check_size(const qw_chat *chat, size_t bytes, qw_error *err) {
    if (bytes <= qw_chat_token_limit(chat) * MAX_BYTES_PER_TOKEN) return QW_OK;
    return qw_budget_admit(qw_engine_budget(chat->config.engine), bytes / TYPICAL_BYTES_PER_TOKEN,
                           0, err);
}

qw_status qw_chat_tokenize(const qw_chat *chat, qw_prompt *prompt, qw_error *err) {
    QW_TRY(qw_chat_check_size(chat, prompt->text.size, err));
    qw_status st = qw_prompt_tokenize(prompt, chat->memo, qw_chat_token_limit(chat), err);
    if (st != QW_OVERFLOW) return st;
    return qw_budget_admit(qw_engine_budget(chat->config.engine), prompt->tokens.count, 0, err);
}

qw_status qw_chat_submit(const qw_chat *chat, const qw_prompt *prompt, qw_request *request,
                         qw_error *err) {
    qw_mark *marks = qw_alloc(prompt->save_points.count, sizeof *marks);
    for (size_t i = 0; i < prompt->save_points.count; i++)
        marks[i] =
            (qw_mark){prompt->save_points.items[i].place.token, prompt->save_points.items[i].kind};
    request->prompt = prompt->tokens.items;
    request->prompt_count = prompt->tokens.count;
    request->marks = marks;
    request->mark_count = prompt->save_points.count;
    qw_status st = qw_engine_submit(chat->config.engine, request, err);
    request->marks = NULL;
    free(marks);
    return st;
}

static void on_warmed(void *context, const qw_outcome *outcome) {
    const qw_chat *chat = context;
    qw_report_publish(&(qw_report){outcome, .ahead = true}, chat->config.observer);
}

void qw_chat_warm_ahead(qw_chat *chat, qw_conversation *c, qw_str answer) {
    qw_conversation_add(c, QW_ASSISTANT, c->messages.count, answer)->reasoning = QW_STR("");
    qw_prompt prompt = {.tokenizer = chat->config.tokenizer};
    qw_render_history(chat->config.template, c, &prompt);
    c->messages.count--;
    qw_request request = {.ahead = true, .on_end = on_warmed, .context = chat};
    qw_error ignored; /* The next request then simply does the work itself. */
    qw_status st = qw_chat_tokenize(chat, &prompt, &ignored);
    if (st == QW_OK) st = qw_chat_submit(chat, &prompt, &request, &ignored);
    (void)st;
    qw_prompt_free(&prompt);
}
