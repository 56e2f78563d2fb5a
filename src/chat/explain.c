#include "chat/explain.h"

#include <ctype.h>

#include "base/utf8.h"

enum { SHOWN_BYTES = 48, LINE_TOKENS = 96, MAX_PATTERN_TEXT = 60, MIN_PATTERN_TEXT = 3 };

static void put_excerpt(qw_buf *out, qw_str text) {
    qw_buf shown = {0};
    qw_utf8_append_repaired(&shown, qw_str_slice(text, 0, qw_min(text.size, SHOWN_BYTES)), false);
    qw_json_quote(out, qw_buf_str(&shown));
    qw_buf_free(&shown);
}

static bool has_replies_before(const qw_conversation *c, size_t message) {
    for (size_t i = 0; i < qw_min(message, c->messages.count); i++)
        if (c->messages.items[i].role == QW_ASSISTANT) return true;
    return false;
}

static const char *likely_cause(const qw_conversation *c, size_t region, qw_str known) {
    if (region == QW_REGION_TOOLS) return "the tools differ";
    if (region == QW_REGION_OPENING)
        return c->messages.count > 0 ? "the thinking switch changed, or the history was cut"
                                     : "another prompt";
    switch (c->messages.items[region].role) {
    case QW_SYSTEM: return "the system text differs";
    case QW_TOOL: return "a tool result differs";
    case QW_ASSISTANT:
        return qw_str_starts(known, "<think>") ? "the template drops earlier reasoning"
                                               : "the client changed the reply or cut it short";
    default: break;
    }
    if (qw_str_starts(known, "assistant")) return "the client dropped the reply";
    if (has_replies_before(c, region))
        return "a user message was edited, or the conversation forked";
    return has_replies_before(c, SIZE_MAX) ? "the first user message differs"
                                           : "a new conversation";
}

static bool is_word_byte(char c) {
    return isalnum((unsigned char)c) || (c & 0x80) || c == '-' || c == '_';
}

/* For a regular expression inside single quotes of a shell. */
static void put_escaped(qw_buf *out, qw_str text) {
    qw_buf whole = {0};
    qw_utf8_append_repaired(&whole, qw_str_slice(text, 0, qw_min(text.size, MAX_PATTERN_TEXT)),
                            false);
    for (size_t i = 0; i < whole.size; i++) {
        unsigned char c = (unsigned char)whole.data[i];
        if (c == '\'' || c < ' ')
            qw_buf_printf(out, "\\x%02x", c);
        else
            qw_buf_printf(out, strchr("\\^$.|?*+()[]{}", c) ? "\\%c" : "%c", c);
    }
    qw_buf_free(&whole);
}

/* A pattern for the line, from the words that do not look as if they change. `at` is where it
 * differs. Leaves `out` empty if there are none. */
static void put_pattern(qw_buf *out, qw_str line, size_t at) {
    size_t fixed = 0;
    while (fixed < at && !isdigit((unsigned char)line.data[fixed])) fixed++;
    while (fixed > 0 && is_word_byte(line.data[fixed - 1])) fixed--;
    if (qw_utf8_trim(qw_str_slice(line, 0, fixed)).size >= MIN_PATTERN_TEXT) {
        qw_buf_putc(out, '^');
        put_escaped(out, qw_str_slice(line, 0, fixed));
        return;
    }
    size_t tail = line.size;
    while (tail > at && !isdigit((unsigned char)line.data[tail - 1])) tail--;
    while (tail < line.size && is_word_byte(line.data[tail])) tail++;
    if (line.size - tail >= MIN_PATTERN_TEXT) put_escaped(out, qw_str_from(line, tail));
}

static bool changed_once_before(qw_change_watch *watch, qw_str pattern) {
    uint64_t hash = qw_checksum(pattern.data, pattern.size, 0).words[0];
    pthread_mutex_lock(&watch->lock);
    size_t at = 0;
    while (at < QW_COUNT(watch->lines) && watch->lines[at].hash != hash) at++;
    if (at == QW_COUNT(watch->lines)) {
        at = watch->next++ % QW_COUNT(watch->lines);
        watch->lines[at].hash = hash;
        watch->lines[at].count = 0;
    }
    bool second = ++watch->lines[at].count == 2;
    pthread_mutex_unlock(&watch->lock);
    return second;
}

/* `before` and `after` are the prompt's text on either side of the token that differs. */
static void advise(qw_str before, qw_str after, qw_change_watch *watch, qw_buf *advice) {
    size_t start = qw_str_find_last(before, QW_STR("\n"));
    if (start == QW_NOWHERE) return;
    qw_buf line = {0};
    qw_buf pattern = {0};
    qw_buf_append(&line, qw_str_from(before, start + 1));
    size_t at = line.size + (qw_str_starts(after, " ") ? 1 : 0);
    size_t end = qw_min(qw_str_find(after, QW_STR("\n")), qw_str_find(after, QW_STR("<|im_end|>")));
    qw_buf_append(&line, qw_str_slice(after, 0, qw_min(end, after.size)));
    put_pattern(&pattern, qw_buf_str(&line), at);
    if (pattern.size > 0 && changed_once_before(watch, qw_buf_str(&pattern))) {
        qw_buf_puts(advice, "the opening keeps changing in the line ");
        qw_json_quote(advice, qw_buf_str(&line));
        qw_buf_printf(advice, "; if the model can do without it, serve with --drop-line '%s'",
                      pattern.data);
    }
    qw_buf_free(&pattern);
    qw_buf_free(&line);
}

qw_explanation qw_explain(const qw_conversation *c, const qw_prompt *prompt, const qw_divergence *d,
                          qw_change_watch *watch) {
    qw_explanation e = {0};
    if (!d->broke) return e;
    const qw_token *at = prompt->tokens.items + d->token;
    size_t back = qw_min(d->token, LINE_TOKENS);
    qw_tokenizer_decode(prompt->tokenizer, at - back, back, &e.before);
    qw_tokenizer_decode(prompt->tokenizer, at, qw_min(prompt->tokens.count - d->token, LINE_TOKENS),
                        &e.got);
    qw_tokenizer_decode(prompt->tokenizer, d->known, d->known_count, &e.had);

    size_t region = qw_prompt_region_of(prompt, d->token);
    e.cause = likely_cause(c, region, qw_buf_str(&e.had));
    if (region == QW_REGION_TOOLS) qw_buf_puts(&e.place, "the tools");
    const qw_message *message = region < c->messages.count ? &c->messages.items[region] : NULL;
    if (message)
        qw_buf_printf(&e.place, "message %zu (%s)", message->index, qw_role_name(message->role));
    qw_buf_printf(&e.detail, "diverged at token %zu%s%s: had ", d->token,
                  e.place.size > 0 ? " in " : "", qw_buf_str(&e.place).data);
    put_excerpt(&e.detail, qw_buf_str(&e.had));
    qw_buf_puts(&e.detail, ", got ");
    put_excerpt(&e.detail, qw_buf_str(&e.got));
    qw_buf_printf(&e.detail, ": %s", e.cause);

    /* A first user message that differs before any reply is just another conversation's. */
    bool in_opening = message && !has_replies_before(c, region) &&
                      (message->role == QW_SYSTEM ||
                       (message->role == QW_USER && has_replies_before(c, SIZE_MAX)));
    if (in_opening) advise(qw_buf_str(&e.before), qw_buf_str(&e.got), watch, &e.advice);
    return e;
}

void qw_explanation_free(qw_explanation *e) {
    qw_buf *all[] = {&e->place, &e->before, &e->had, &e->got, &e->detail, &e->advice};
    for (size_t i = 0; i < QW_COUNT(all); i++) qw_buf_free(all[i]);
}
