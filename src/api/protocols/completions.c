/* OpenAI's Completions. It takes bare prompts and runs them one after another. With `echo` and
 * `logprobs` it also scores them, as evaluation harnesses need. With `suffix` it fills in the
 * middle. */
#include <stdlib.h>

#include "api/protocols/bare_prompt.h"
#include "api/protocols/fields.h"
#include "api/protocols/generation_settings.h"
#include "api/protocols/handlers.h"
#include "api/protocols/openai.h"
#include "base/utf8.h"

#define OBJECT "text_completion"

enum { DEFAULT_TOKENS = 16 };

typedef struct {
    QW_ARRAY(qw_bare_prompt) prompts;
    bool echo, streams_usage;
    size_t current; /* The prompt that is running; prompts.count once the last has finished. */
    qw_buf choices; /* Those that are finished, for an answer that is not streamed. */
    qw_outcome total;

    /* How much of the current choice has been written. */
    bool echoed;
    size_t samples_sent;
    size_t text_offset; /* In characters. */
} batch;

/* `tokens_left` is how many tokens the remaining prompts may have together. */
static qw_status read_prompt(qw_generation_request *request, const qw_json *json, qw_str suffix,
                             size_t *tokens_left, qw_error *err) {
    batch *b = request->state;
    QW_PUSH(&b->prompts, (qw_bare_prompt){0});
    qw_bare_prompt *p = &b->prompts.items[b->prompts.count - 1];
    if (suffix.size > 0 && !qw_json_is_string(json))
        return QW_FAIL(err, QW_INVALID, "with 'suffix', 'prompt' must be text");
    qw_fim_input fim = {qw_json_text(json), suffix};
    qw_status st = suffix.size > 0 ? qw_read_fim_prompt(request, &fim, *tokens_left, p, err)
                                   : qw_read_bare_prompt(request, json, *tokens_left, p, err);
    *tokens_left -= qw_min(*tokens_left, p->tokens.count);
    return st;
}

static qw_status read_logprobs(const qw_json *body, qw_generation *g, qw_error *err) {
    const qw_json *logprobs = qw_json_get(body, "logprobs");
    g->logprobs = qw_field_is_set(logprobs);
    if (qw_json_is_bool(logprobs)) return QW_OK;
    return qw_json_read_size(body, "logprobs", 0, QW_MAX_TOP_LOGPROBS, &g->top_logprobs, err);
}

static qw_status read_request(qw_generation_request *request, const qw_json *body, qw_error *err) {
    batch *b = request->state;
    b->streams_usage = qw_openai_streams_usage(body);
    QW_TRY(qw_json_read_bool(body, "echo", &b->echo, err));
    QW_TRY(qw_read_completion_settings(request, body, DEFAULT_TOKENS, err));
    QW_TRY(read_logprobs(body, &request->generation, err));
    request->generation.score_prompt = b->echo && request->generation.logprobs;
    qw_str suffix = {0};
    QW_TRY(qw_json_read_text(body, "suffix", &suffix, err));
    if (suffix.size > 0 && b->echo)
        return QW_FAIL(err, QW_UNSUPPORTED, "'echo' is not supported with 'suffix'");

    const qw_json *prompts = qw_json_get(body, "prompt");
    size_t tokens_left = qw_chat_token_limit(request->runtime->chat);
    if (!qw_json_is_string(qw_json_at(prompts, 0)) && !qw_json_is_array(qw_json_at(prompts, 0)))
        return read_prompt(request, prompts, suffix, &tokens_left, err);
    for (size_t i = 0; i < qw_json_length(prompts); i++)
        QW_TRY(read_prompt(request, qw_json_at(prompts, i), suffix, &tokens_left, err));
    return QW_OK;
}

static qw_status start_turn(qw_generation_request *request, qw_turn **out, qw_error *err) {
    batch *b = request->state;
    b->samples_sent = b->text_offset = 0;
    b->echoed = false;
    return qw_start_bare_turn(request, &b->prompts.items[b->current], out, err);
}

static bool has_next_turn(const qw_generation_request *request) {
    const batch *b = request->state;
    return b->current < b->prompts.count;
}

/* Tokens are also used as keys, so one that is not UTF-8 gets OpenAI's unique "bytes:\xNN" form. */
static void put_token(qw_buf *out, qw_str piece, bool as_key) {
    qw_buf bytes = {0};
    if (qw_utf8_valid_prefix(piece) < piece.size) {
        qw_buf_puts(&bytes, "bytes:");
        for (size_t i = 0; i < piece.size; i++)
            qw_buf_printf(&bytes, "\\x%02x", (unsigned char)piece.data[i]);
        piece = qw_buf_str(&bytes);
    }
    if (as_key)
        qw_json_put_key(out, piece);
    else
        qw_json_put_text(out, NULL, piece);
    qw_buf_free(&bytes);
}

/* The four parallel arrays of "logprobs". */
enum { TOKENS, TOKEN_LOGPROBS, TOP_LOGPROBS, TEXT_OFFSET, COLUMNS };

/* `sample` is NULL for the first token of a prompt, which nothing predicts. */
static void add_row(qw_generation_request *request, qw_buf columns[COLUMNS], qw_token token,
                    const qw_sample *sample) {
    batch *b = request->state;
    const qw_vocab *vocab = &request->runtime->tokenizer->vocab;
    qw_buf *tops = &columns[TOP_LOGPROBS];
    put_token(&columns[TOKENS], qw_vocab_piece(vocab, token), false);
    qw_json_put_size(&columns[TEXT_OFFSET], NULL, b->text_offset);
    b->text_offset += qw_utf8_length(qw_vocab_piece(vocab, token));
    if (!sample) {
        qw_json_put_null(&columns[TOKEN_LOGPROBS], NULL);
        qw_json_put_null(tops, NULL);
        return;
    }
    qw_json_put_float(&columns[TOKEN_LOGPROBS], NULL, sample->chosen.value);
    qw_json_begin_object(tops, NULL);
    for (size_t i = 0; i < sample->top_count; i++) {
        put_token(tops, qw_vocab_piece(vocab, sample->top[i].token), true);
        qw_json_put_float(tops, NULL, sample->top[i].value);
    }
    qw_json_end_object(tops);
}

static void put_logprobs(qw_generation_request *request, qw_buf *out, bool with_prompt) {
    static const char *const KEYS[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
    batch *b = request->state;
    const qw_turn *turn = request->turn;
    qw_buf columns[COLUMNS] = {0};
    if (with_prompt) add_row(request, columns, b->prompts.items[b->current].tokens.items[0], NULL);
    for (size_t i = 0; with_prompt && i < turn->scores.count; i++)
        add_row(request, columns, turn->scores.items[i].chosen.token, &turn->scores.items[i]);
    for (; b->samples_sent < turn->samples.count; b->samples_sent++) {
        const qw_sample *sample = &turn->samples.items[b->samples_sent];
        add_row(request, columns, sample->chosen.token, sample);
    }
    qw_json_begin_object(out, "logprobs");
    for (size_t i = 0; i < COLUMNS; i++) {
        qw_json_begin_array(out, KEYS[i]);
        qw_json_put_raw(out, NULL, qw_buf_str(&columns[i]));
        qw_json_end_array(out);
        qw_buf_free(&columns[i]);
    }
    qw_json_end_object(out);
}

static void begin_choice(const batch *b, qw_buf *out, qw_str text) {
    qw_json_begin_object(out, NULL);
    qw_json_put_size(out, "index", b->current);
    qw_json_put_text(out, "text", text);
}

/* With `echo`, the first piece that is written for a prompt starts with the prompt. */
static void put_choice(qw_generation_request *request, qw_buf *out, qw_str text,
                       const char *finish_reason) {
    batch *b = request->state;
    const qw_bare_prompt *p = &b->prompts.items[b->current];
    bool echoes = b->echo && !b->echoed;
    b->echoed = true;
    qw_buf whole = {0};
    if (echoes && p->text.data) qw_buf_append(&whole, p->text);
    if (echoes && !p->text.data)
        qw_tokenizer_decode(request->runtime->tokenizer, p->tokens.items, p->tokens.count, &whole);
    qw_buf_append(&whole, text);
    begin_choice(b, out, qw_buf_str(&whole));
    qw_buf_free(&whole);
    if (request->generation.logprobs)
        put_logprobs(request, out, echoes);
    else
        qw_json_put_null(out, "logprobs");
    qw_json_put_string(out, "finish_reason", finish_reason);
    qw_json_end_object(out);
}

static void add_to_item(qw_generation_request *request, const qw_item *item, qw_str text) {
    qw_openai_begin(request, OBJECT);
    put_choice(request, &request->out, text, NULL);
    qw_openai_end_chunk(request);
}

static void keep_alive(qw_generation_request *request) {
    qw_openai_begin(request, OBJECT);
    begin_choice(request->state, &request->out, QW_STR(""));
    qw_json_put_null(&request->out, "logprobs");
    qw_json_put_null(&request->out, "finish_reason");
    qw_json_end_object(&request->out);
    qw_openai_end_chunk(request);
}

static void add_outcome(qw_outcome *total, const qw_outcome *o) {
    if (total->prompt_tokens == 0) total->first_token_seconds = o->first_token_seconds;
    total->prompt_tokens += o->prompt_tokens;
    total->cached_tokens += o->cached_tokens;
    total->computed_tokens += o->computed_tokens;
    total->generated_tokens += o->generated_tokens;
    total->decode_steps += o->decode_steps;
    for (size_t i = 0; i < QW_DRAFT_SOURCES; i++) {
        total->drafted_tokens[i] += o->drafted_tokens[i];
        total->accepted_tokens[i] += o->accepted_tokens[i];
    }
    total->queue_seconds += o->queue_seconds;
    total->restore_seconds += o->restore_seconds;
    total->prefill_seconds += o->prefill_seconds;
    total->decode_seconds += o->decode_seconds;
}

static void finish(qw_generation_request *request) {
    batch *b = request->state;
    const qw_turn *turn = request->turn;
    add_outcome(&b->total, &turn->outcome);
    qw_buf text = {0};
    if (!request->stream) qw_reply_join(&turn->reply, QW_ITEM_TEXT, &text);
    put_choice(request, &b->choices, qw_buf_str(&text),
               qw_openai_finish_reason(turn->reply.finish));
    qw_buf_free(&text);
    b->current = turn->outcome.status == QW_CANCELLED ? b->prompts.count : b->current + 1;
    if (!request->stream && has_next_turn(request)) return;
    qw_openai_begin(request, OBJECT);
    qw_json_put_raw(&request->out, NULL, qw_buf_str(&b->choices));
    qw_buf_truncate(&b->choices, 0);
    if (has_next_turn(request))
        qw_openai_end_chunk(request);
    else
        qw_openai_end(request, (qw_openai_ending){OBJECT, b->streams_usage, &b->total});
}

static void free_batch(void *state) {
    batch *b = state;
    for (size_t i = 0; i < b->prompts.count; i++) free(b->prompts.items[i].tokens.items);
    free(b->prompts.items);
    qw_buf_free(&b->choices);
}

qw_status qw_route_completions(qw_http_call *call, qw_error *err) {
    static const qw_protocol COMPLETIONS = {
        .dialect = QW_OPENAI,
        .id_prefix = "cmpl-",
        .state_bytes = sizeof(batch),
        .free_state = free_batch,
        .read = read_request,
        .start_turn = start_turn,
        .has_next_turn = has_next_turn,
        .open = keep_alive,
        .add_to_item = add_to_item,
        .keep_alive = keep_alive,
        .fail = qw_openai_fail,
        .finish = finish,
    };
    return qw_generation_request_start(call, &COMPLETIONS, err);
}
