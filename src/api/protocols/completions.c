/* OpenAI's Completions: bare prompts, one turn after another, with the scoring of prompts that
 * evaluation harnesses need. */
#include <stdlib.h>

#include "api/protocols/fields.h"
#include "api/protocols/openai.h"
#include "base/utf8.h"

#define OBJECT "text_completion"
enum { DEFAULT_TOKENS = 16 };

typedef struct {
    qw_tokens tokens;
    qw_str text; /* Its data is NULL for a prompt of ids. */
} prompt;

typedef struct {
    QW_ARRAY(prompt) prompts;
    size_t current;
    bool echo;
    bool echoed;        /* The current prompt has been written. */
    size_t text_offset; /* In characters. */
    qw_buf choices;
    qw_outcome total;
} batch;

static const qw_tokenizer *tokenizer_of(const qw_generation_request *x) {
    return x->service->chat->config.tokenizer;
}

/* `allowance` is the tokens that all prompts together may still have. */
static qw_status read_prompt(qw_generation_request *x, const qw_json *json, size_t *allowance,
                             qw_error *err) {
    batch *b = x->own;
    QW_PUSH(&b->prompts, (prompt){0});
    prompt *p = &b->prompts.items[b->prompts.count - 1];
    qw_status st = qw_read_token_ids(tokenizer_of(x), json, &p->tokens, err);
    if (qw_json_is_string(json)) {
        p->text = qw_json_text(json);
        QW_TRY(qw_chat_check_size(x->service->chat, p->text.size, err));
        qw_encoding how = {.parse_control = true, .max_tokens = *allowance};
        st = qw_tokenizer_encode(tokenizer_of(x), p->text, how, &p->tokens, err);
    }
    *allowance -= qw_min(*allowance, p->tokens.count);
    if (st == QW_INVALID) qw_error_prefix(err, "'prompt'");
    if (st == QW_OK && p->tokens.count == 0)
        return QW_FAIL(err, QW_INVALID,
                       "'prompt' must be text or token ids, or a list of either, and not empty");
    const qw_budget *budget = qw_engine_budget(x->service->chat->config.engine);
    return p->tokens.count >= budget->context ? qw_budget_admit(budget, p->tokens.count, 0, err)
                                              : st;
}

static qw_status read_request(qw_generation_request *x, qw_error *err) {
    batch *b = x->own = qw_alloc(1, sizeof *b);
    qw_generation *g = &x->generation;
    QW_TRY(qw_json_read_bool(x->body, "echo", &b->echo, err));
    QW_TRY(qw_read_generation(x, 0, DEFAULT_TOKENS, err));
    const qw_json *logprobs = qw_json_get(x->body, "logprobs");
    bool is_switch = qw_json_is_bool(logprobs);
    g->logprobs = is_switch ? qw_json_is_true(logprobs) : logprobs != NULL;
    if (!is_switch)
        QW_TRY(
            qw_json_read_size(x->body, "logprobs", 0, QW_MAX_TOP_LOGPROBS, &g->top_logprobs, err));
    g->score_prompt = b->echo && g->logprobs;
    if (qw_json_get_text(x->body, "suffix").size > 0)
        return QW_FAIL(err, QW_UNSUPPORTED, "'suffix' is not supported");

    const qw_json *prompts = qw_json_get(x->body, "prompt");
    size_t allowance = qw_chat_token_limit(x->service->chat);
    if (!qw_json_is_string(qw_json_at(prompts, 0)) && !qw_json_is_array(qw_json_at(prompts, 0)))
        return read_prompt(x, prompts, &allowance, err);
    for (size_t i = 0; i < qw_json_length(prompts); i++)
        QW_TRY(read_prompt(x, qw_json_at(prompts, i), &allowance, err));
    return QW_OK;
}

static qw_status start(qw_generation_request *x, qw_error *err) {
    batch *b = x->own;
    const prompt *p = &b->prompts.items[b->current];
    qw_turn_close(x->turn);
    x->item = x->item_offset = x->samples_sent = b->text_offset = 0;
    b->echoed = false;
    return qw_turn_start_raw(x->service->chat, &p->tokens, !p->text.data, &x->generation, x->id,
                             &x->turn, err);
}

/* The four parallel arrays of "logprobs". */
typedef struct {
    qw_buf tokens, values, tops, offsets;
} columns;

/* Tokens are keys, so one that is not UTF-8 gets OpenAI's spelling for bytes. */
static void put_token(qw_buf *out, qw_str piece) {
    if (qw_utf8_valid_prefix(piece) == piece.size) {
        qw_json_quote(out, piece);
        return;
    }
    qw_buf_puts(out, "\"bytes:");
    for (size_t i = 0; i < piece.size; i++)
        qw_buf_printf(out, "\\\\x%02x", (unsigned char)piece.data[i]);
    qw_buf_putc(out, '"');
}

/* `sample` is NULL for the first token of a prompt, which nothing predicts. */
static void add_row(qw_generation_request *x, columns *c, qw_token token, const qw_sample *sample) {
    batch *b = x->own;
    const qw_vocab *vocab = &tokenizer_of(x)->vocab;
    qw_str piece = qw_vocab_piece(vocab, token);
    const char *comma = c->tokens.size > 0 ? "," : "";
    qw_buf_puts(&c->tokens, comma);
    put_token(&c->tokens, piece);
    qw_buf_printf(&c->offsets, "%s%zu", comma, b->text_offset);
    b->text_offset += qw_utf8_length(piece);
    if (!sample) {
        qw_buf_puts(&c->values, "null");
        qw_buf_puts(&c->tops, "null");
        return;
    }
    qw_buf_printf(&c->values, "%s%.9g", comma, (double)sample->chosen.value);
    qw_buf_printf(&c->tops, "%s{", comma);
    for (size_t i = 0; i < sample->top_count; i++) {
        if (i > 0) qw_buf_putc(&c->tops, ',');
        put_token(&c->tops, qw_vocab_piece(vocab, sample->top[i].token));
        qw_buf_printf(&c->tops, ":%.9g", (double)sample->top[i].value);
    }
    qw_buf_putc(&c->tops, '}');
}

static void put_logprobs(qw_generation_request *x, qw_buf *out, bool with_prompt) {
    const batch *b = x->own;
    const qw_turn *turn = x->turn;
    columns c = {0};
    if (with_prompt) add_row(x, &c, b->prompts.items[b->current].tokens.items[0], NULL);
    for (size_t i = 0; with_prompt && i < turn->scores.count; i++)
        add_row(x, &c, turn->scores.items[i].chosen.token, &turn->scores.items[i]);
    for (; x->samples_sent < turn->samples.count; x->samples_sent++)
        add_row(x, &c, turn->samples.items[x->samples_sent].chosen.token,
                &turn->samples.items[x->samples_sent]);
    const char *names[] = {"{\"tokens\":[", "],\"token_logprobs\":[", "],\"top_logprobs\":[",
                           "],\"text_offset\":["};
    qw_buf *lists[] = {&c.tokens, &c.values, &c.tops, &c.offsets};
    for (size_t i = 0; i < QW_COUNT(lists); i++) {
        qw_buf_puts(out, names[i]);
        qw_buf_append(out, qw_buf_str(lists[i]));
        qw_buf_free(lists[i]);
    }
    qw_buf_puts(out, "]}");
}

/* The first choice that is written for a prompt also echoes it. */
static void put_choice(qw_generation_request *x, qw_buf *out, qw_str text,
                       const char *finish_reason) {
    batch *b = x->own;
    const prompt *p = &b->prompts.items[b->current];
    bool echoes = b->echo && !b->echoed;
    b->echoed = true;
    qw_buf whole = {0};
    if (echoes && p->text.data) qw_buf_append(&whole, p->text);
    if (echoes && !p->text.data)
        qw_tokenizer_decode(tokenizer_of(x), p->tokens.items, p->tokens.count, &whole);
    qw_buf_append(&whole, text);
    qw_buf_printf(out, "{\"index\":%zu", b->current);
    qw_json_put_text(out, "text", qw_buf_str(&whole));
    qw_buf_free(&whole);
    qw_buf_puts(out, ",\"logprobs\":");
    if (x->generation.logprobs)
        put_logprobs(x, out, echoes);
    else
        qw_buf_puts(out, "null");
    qw_buf_printf(out, finish_reason ? ",\"finish_reason\":\"%s\"}" : ",\"finish_reason\":null}",
                  finish_reason);
}

static void add_to_item(qw_generation_request *x, const qw_item *item, qw_str text) {
    qw_openai_begin(x, OBJECT);
    put_choice(x, &x->out, text, NULL);
    qw_buf_putc(&x->out, ']');
    qw_event_end(&x->out);
}

static void keep_alive(qw_generation_request *x) {
    qw_openai_begin(x, OBJECT);
    qw_buf_printf(&x->out,
                  "{\"index\":%zu,\"text\":\"\",\"logprobs\":null,\"finish_reason\":null}]",
                  ((const batch *)x->own)->current);
    qw_event_end(&x->out);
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

static qw_status finish(qw_generation_request *x, qw_error *err) {
    batch *b = x->own;
    const qw_turn *turn = x->turn;
    bool last = b->current + 1 == b->prompts.count || turn->outcome.status == QW_CANCELLED;
    add_outcome(&b->total, &turn->outcome);
    qw_buf text = {0};
    if (!x->stream) qw_reply_join(&turn->reply, QW_ITEM_TEXT, &text);
    if (b->choices.size > 0) qw_buf_putc(&b->choices, ',');
    put_choice(x, &b->choices, qw_buf_str(&text), qw_openai_finish_reason(turn->reply.finish));
    qw_buf_free(&text);
    if (x->stream || last) {
        qw_openai_begin(x, OBJECT);
        qw_buf_append(&x->out, qw_buf_str(&b->choices));
        qw_buf_putc(&x->out, ']');
        qw_buf_truncate(&b->choices, 0);
    }
    if (!last) {
        if (x->stream) qw_event_end(&x->out);
        b->current++;
        x->done = x->item_open = false;
        return start(x, err);
    }
    qw_openai_end(x, OBJECT, &b->total);
    return QW_OK;
}

static void release(qw_generation_request *x) {
    batch *b = x->own;
    if (!b) return;
    for (size_t i = 0; i < b->prompts.count; i++) free(b->prompts.items[i].tokens.items);
    free(b->prompts.items);
    qw_buf_free(&b->choices);
}

qw_status qw_route_completions(qw_http_call *call, qw_error *err) {
    static const qw_protocol COMPLETIONS = {
        .dialect = QW_OPENAI,
        .id_prefix = "cmpl-",
        .read = read_request,
        .start = start,
        .open = keep_alive,
        .add_to_item = add_to_item,
        .keep_alive = keep_alive,
        .fail = qw_openai_fail,
        .finish = finish,
        .release = release,
    };
    return qw_generation_request_begin(call, &COMPLETIONS, err);
}
