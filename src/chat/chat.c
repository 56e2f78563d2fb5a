#include "chat/chat.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "chat/reply_cache_v1.h"

/* An over-long prompt is still counted up to here, since agents trim by the figure in the error. */
#define MIN_TOKEN_LIMIT ((size_t)2000000)
enum { MAX_BYTES_PER_TOKEN = 8, TYPICAL_BYTES_PER_TOKEN = 4 };

/* About 25 conversations of 150,000 tokens. */
#define TOKEN_CACHE_BYTES (32 * QW_MIB)

/* Covers a turn's markup, and sampled tokens that differ from the canonical ones. */
enum { LOOP_LENGTH_MARGIN = 64 };

struct qw_chat {
    qw_chat_config config;
    qw_control_tokens controls;
    qw_token_cache *token_cache;
    qw_reply_cache replies;
    qw_change_watch *watch;
    qw_conversation_index *conversations;
    atomic_bool warned_of_tools;
    pthread_mutex_t index_lock; /* Guards token_index. */
    qw_token_index *token_index;
};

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
    chat->controls = (qw_control_tokens){
        .end_of_turn = qw_tokenizer_control(config->tokenizer, "<|im_end|>"),
        .end_of_text = qw_tokenizer_control(config->tokenizer, "<|endoftext|>"),
        .end_of_thought = qw_tokenizer_control(config->tokenizer, "</think>"),
        .fim = qw_fim_tokens_of(config->tokenizer),
    };
    chat->token_cache = qw_token_cache_create(config->tokenizer, TOKEN_CACHE_BYTES);
    qw_reply_cache_init(&chat->replies, config->store, config->namespace_id);
    chat->watch = qw_change_watch_create();
    chat->conversations = qw_conversation_index_create();
    pthread_mutex_init(&chat->index_lock, NULL);
    return chat;
}

void qw_chat_free(qw_chat *chat) {
    if (!chat) return;
    pthread_mutex_destroy(&chat->index_lock);
    qw_token_index_free(chat->token_index);
    qw_conversation_index_free(chat->conversations);
    qw_change_watch_free(chat->watch);
    qw_reply_cache_destroy(&chat->replies);
    qw_token_cache_free(chat->token_cache);
    free(chat);
}

const qw_tokenizer *qw_chat_tokenizer(const qw_chat *chat) {
    return chat->config.tokenizer;
}

const qw_template *qw_chat_template(const qw_chat *chat) {
    return chat->config.template;
}

const qw_control_tokens *qw_chat_controls(const qw_chat *chat) {
    return &chat->controls;
}

size_t qw_chat_context(const qw_chat *chat) {
    return qw_engine_budget(chat->config.engine)->context;
}

bool qw_chat_is_strict(const qw_chat *chat) {
    return chat->config.strict;
}

bool qw_chat_is_observed(const qw_chat *chat) {
    return chat->config.observer.ended != NULL;
}

bool qw_chat_allows_forced_output(const qw_chat *chat) {
    return chat->config.allow_forced_output;
}

bool qw_chat_thinks(const qw_chat *chat, const qw_conversation *c) {
    return qw_render_thinks(chat->config.template, c);
}

const qw_token_index *qw_chat_token_index(qw_chat *chat) {
    pthread_mutex_lock(&chat->index_lock);
    if (!chat->token_index)
        chat->token_index = qw_token_index_create(&chat->config.tokenizer->vocab);
    pthread_mutex_unlock(&chat->index_lock);
    return chat->token_index;
}

/* Returns the store's epoch, after dropping what is older. */
static qw_epoch enter_epoch(qw_chat *chat) {
    qw_epoch epoch = qw_store_epoch(chat->config.store);
    qw_token_cache_advance(chat->token_cache, epoch);
    qw_change_watch_advance(chat->watch, epoch);
    qw_vision_advance(chat->config.vision, epoch);
    qw_conversation_index_advance(chat->conversations, epoch);
    return epoch;
}

void qw_chat_forget(qw_chat *chat) {
    enter_epoch(chat);
}

qw_status qw_chat_forget_conversation(qw_chat *chat, uint64_t id, qw_error *err) {
    qw_cached_conversation cached;
    if (!qw_conversation_index_take(chat->conversations, id, &cached))
        return QW_FAIL(err, QW_NOT_FOUND,
                       "no recent conversation has this id; /v1/requests lists them");
    for (size_t i = 0; i < cached.records.count; i++)
        qw_store_remove_record(chat->config.store, cached.records.items[i]);
    qw_status st = qw_engine_forget_conversation(chat->config.engine, cached.opening.items,
                                                 cached.opening.count, cached.system_tokens, err);
    qw_cached_conversation_free(&cached);
    return st;
}

/* --- Before the reply --- */

size_t qw_chat_token_limit(const qw_chat *chat) {
    return qw_max(MIN_TOKEN_LIMIT, qw_chat_context(chat));
}

qw_status qw_chat_check_size(const qw_chat *chat, size_t bytes, qw_error *err) {
    if (bytes <= qw_chat_token_limit(chat) * MAX_BYTES_PER_TOKEN) return QW_OK;
    return qw_budget_admit(qw_engine_budget(chat->config.engine), bytes / TYPICAL_BYTES_PER_TOKEN,
                           0, err);
}

qw_status qw_chat_tokenize(const qw_chat *chat, qw_prompt *prompt, qw_error *err) {
    QW_TRY(qw_chat_check_size(chat, prompt->text.size, err));
    qw_status st = qw_prompt_tokenize(prompt, chat->token_cache, qw_chat_token_limit(chat), err);
    if (st != QW_OVERFLOW) return st;
    return qw_budget_admit(qw_engine_budget(chat->config.engine), prompt->tokens.count, 0, err);
}

void qw_chat_index_conversation(qw_chat *chat, const qw_conversation *c, qw_prepared *prepared) {
    if (!chat->config.store) return;
    prepared->conversation =
        qw_conversation_index_add(chat->conversations, c, &prepared->prompt, &prepared->records);
}

static qw_reasoning_policy reasoning_policy(const qw_chat_config *config,
                                            const qw_conversation *c) {
    const qw_template *t = config->template;
    if (!t->thinks) return QW_KEEP_ALL;
    qw_switch wish = t->can_preserve && c->preserve_thinking != QW_UNSET
                         ? c->preserve_thinking
                         : config->preserve_thinking;
    if (wish != QW_UNSET) return wish == QW_ON ? QW_KEEP_ALL : QW_KEEP_NEWEST_LOOP;
    if (t->preserves_by_default) return QW_KEEP_ALL;
    if (config->strict || c->tools.count == 0 || c->preserve_thinking == QW_OFF)
        return QW_KEEP_NEWEST_LOOP;
    return t->can_preserve ? QW_KEEP_ALL : QW_KEEP_LONG_LOOPS;
}

static size_t choose_reasoning(const qw_chat *chat, qw_conversation *c, qw_epoch epoch,
                               bool human_follows) {
    const qw_chat_config *config = &chat->config;
    qw_reasoning_rule rule = {reasoning_policy(config, c), config->template, config->tokenizer,
                              chat->token_cache, epoch};
    return qw_choose_reasoning(&rule, c, human_follows);
}

/* How many of the prompt's tokens the deepest checkpoint covers. */
static size_t stored_tokens(const qw_chat *chat, const qw_prompt *prompt) {
    qw_key key = qw_key_make(chat->config.spelling, chat->config.namespace_id.words[0]);
    qw_key_append(&key, prompt->tokens.items, prompt->tokens.count);
    qw_path path = {0};
    qw_store_rescan_peers(chat->config.store);
    qw_store_find(chat->config.store, &key, 0, key.tokens.count, &path);
    size_t tokens =
        path.count ? qw_key_tokens_within(&key, path.items[path.count - 1].end_byte) : 0;
    free(path.items);
    qw_key_free(&key);
    return tokens;
}

static void restore_v1_replies(qw_chat *chat, qw_conversation *c, qw_epoch epoch,
                               qw_record_keys *found) {
    qw_v1_trial trial;
    if (!qw_v1_trial_begin(&chat->replies, c, &trial, found)) return;
    qw_prompt prompt = {.tokenizer = chat->config.tokenizer, .epoch = epoch};
    qw_error ignored; /* The request itself will meet the same error. */
    choose_reasoning(chat, c, epoch, false);
    qw_render(chat->config.template, c, &prompt);
    bool tokenized = qw_chat_tokenize(chat, &prompt, &ignored) == QW_OK;
    qw_v1_trial_end(&trial, c, &prompt, tokenized ? stored_tokens(chat, &prompt) : 0);
    qw_prompt_free(&prompt);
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

static qw_prepared begin_request(qw_chat *chat) {
    qw_prepared prepared = {
        .prompt = {.tokenizer = chat->config.tokenizer, .epoch = enter_epoch(chat)},
        .context = {.first_proven = SIZE_MAX},
        .reasoning_policy = QW_KEEP_ALL};
    snprintf(prepared.reply_id, sizeof prepared.reply_id, "%016" PRIx64, qw_entropy());
    return prepared;
}

qw_status qw_chat_render(qw_chat *chat, qw_conversation *c, qw_prepared *out, qw_error *err) {
    const qw_chat_config *config = &chat->config;
    *out = begin_request(chat);
    if (c->messages.count == 0) return QW_FAIL(err, QW_INVALID, "the request has no messages");
    QW_TRY(check_call_policy(chat, c, err));
    qw_vision_request images = {config->store, out->prompt.epoch, qw_chat_context(chat)};
    QW_TRY(qw_vision_resolve(config->vision, c, images, err));
    qw_order_tool_results(c);
    if (!config->strict) qw_drop_noise(config->noise, c);
    out->uses_reply_cache = config->store && !config->strict;
    if (out->uses_reply_cache) {
        restore_v1_replies(chat, c, out->prompt.epoch, &out->records);
        out->context = qw_reply_cache_restore(&chat->replies, c, &out->records);
    }
    out->reasoning_policy = reasoning_policy(config, c);
    out->loop_tokens = choose_reasoning(chat, c, out->prompt.epoch, false);
    qw_render(config->template, c, &out->prompt);
    return QW_OK;
}

void qw_chat_prepare_raw(qw_chat *chat, const qw_tokens *tokens, qw_prepared *out) {
    *out = begin_request(chat);
    qw_prompt_set_tokens(&out->prompt, tokens);
    out->is_fim = qw_fim_place_save_points(&chat->controls.fim, &out->prompt);
}

void qw_prepared_free(qw_prepared *prepared) {
    qw_prompt_free(&prepared->prompt);
    free(prepared->records.items);
}

qw_status qw_chat_submit(const qw_chat *chat, const qw_prompt *prompt, qw_request *request,
                         qw_error *err) {
    qw_mark *marks = qw_alloc(prompt->save_points.count, sizeof *marks);
    for (size_t i = 0; i < prompt->save_points.count; i++)
        marks[i] =
            (qw_mark){prompt->save_points.items[i].place.token, prompt->save_points.items[i].kind};
    request->epoch = prompt->epoch;
    request->prompt = prompt->tokens.items;
    request->prompt_count = prompt->tokens.count;
    request->images = prompt->images.items;
    request->image_count = prompt->images.count;
    request->marks = marks;
    request->mark_count = prompt->save_points.count;
    qw_status st = qw_engine_submit(chat->config.engine, request, err);
    request->marks = NULL;
    free(marks);
    return st;
}

bool qw_chat_cancel(const qw_chat *chat, const char *id) {
    return qw_engine_cancel(chat->config.engine, id);
}

/* --- During and after the reply --- */

bool qw_prepared_keeps_reply(const qw_prepared *p, bool may_call, size_t reply_tokens) {
    if (p->reasoning_policy == QW_KEEP_ALL || may_call) return true;
    return p->reasoning_policy == QW_KEEP_LONG_LOOPS &&
           p->loop_tokens + reply_tokens + LOOP_LENGTH_MARGIN > QW_LONG_LOOP;
}

void qw_chat_report(qw_chat *chat, const qw_conversation *c, const qw_prepared *prepared,
                    const qw_outcome *outcome, const char *id, qw_ending ending) {
    const qw_prompt *prompt = &prepared->prompt;
    const qw_conversation none = {0};
    if (!c) c = &none;
    qw_explanation why = {0};
    if (!prepared->is_fim)
        why = qw_explain(c, prompt, outcome, prepared->context.first_proven, chat->watch);
    qw_change_watch_add_prompt(chat->watch, c, prompt);
    qw_report report = {outcome,          .epoch = prompt->epoch,
                        .id = id,         .model = chat->config.model,
                        .ending = ending, .why = &why};
    for (size_t i = 0; i < prompt->save_points.count; i++)
        if (prompt->save_points.items[i].kind == QW_SAVE_UNDO && !prepared->is_fim)
            report.repeated = outcome->cached_tokens >= prompt->save_points.items[i].place.token;
    report.conversation = prepared->conversation;
    report.forgotten = !qw_conversation_index_begin_use(chat->conversations, report.conversation);
    qw_report_publish(&report, chat->config.observer);
    if (!report.forgotten)
        qw_conversation_index_end_use(chat->conversations, report.conversation, NULL);
    qw_explanation_free(&why);
}

static void on_prefilled(void *context, const qw_outcome *outcome) {
    const qw_chat *chat = context;
    qw_report_publish(&(qw_report){outcome, .ahead = true}, chat->config.observer);
}

/* Queues the history with this answer, as the next human message will have it rendered, unless that
 * keeps the reasoning and so is computed already. */
static void prefill_next_prompt(qw_chat *chat, qw_conversation *c, qw_epoch epoch,
                                const qw_json *record) {
    qw_message *answer =
        qw_conversation_add(c, QW_ASSISTANT, c->messages.count, qw_json_get_text(record, "text"));
    qw_reply_record_apply(record, answer);
    choose_reasoning(chat, c, epoch, true);
    if (!answer->shows_reasoning) {
        qw_prompt prompt = {.tokenizer = chat->config.tokenizer, .epoch = epoch};
        qw_render_history(chat->config.template, c, &prompt);
        qw_request request = {.ahead = true, .on_end = on_prefilled, .context = chat};
        qw_error ignored; /* After a failure the next request does the work itself. */
        qw_status st = qw_chat_tokenize(chat, &prompt, &ignored);
        /* It outlives the conversation, and so has only the embeddings that the engine kept. */
        for (size_t i = 0; i < prompt.images.count; i++)
            prompt.images.items[i].source = (qw_str){0};
        if (st == QW_OK) st = qw_chat_submit(chat, &prompt, &request, &ignored);
        (void)st;
        qw_prompt_free(&prompt);
    }
    c->messages.count--;
}

void qw_chat_remember_reply(qw_chat *chat, qw_conversation *c, const qw_prepared *prepared,
                            const qw_reply *reply, const qw_tokens *generated) {
    qw_epoch epoch = prepared->prompt.epoch;
    if (!prepared->uses_reply_cache || c->continues_last || epoch != enter_epoch(chat)) return;
    qw_json *record = qw_reply_record_create(reply, chat->config.tokenizer, generated);
    if (!record || !qw_conversation_index_begin_use(chat->conversations, prepared->conversation)) {
        qw_json_free(record);
        return;
    }
    qw_digest key = qw_reply_cache_add(&chat->replies, epoch, &prepared->context, c,
                                       prepared->reply_id, record);
    /* Requests that cannot call tools are mostly titles and summaries, which get no follow-up. */
    bool offers_calls = c->tools.count > 0 && c->call_policy != QW_CALLS_NONE;
    if (offers_calls && qw_reply_complete_calls(reply) == 0 &&
        prepared->reasoning_policy != QW_KEEP_ALL)
        prefill_next_prompt(chat, c, epoch, record);
    qw_conversation_index_end_use(chat->conversations, prepared->conversation, &key);
    qw_json_free(record);
}
