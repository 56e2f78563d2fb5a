#include "chat/explain.h"

#include <ctype.h>

#include "base/utf8.h"
#include "prompt/template.h"

enum { SHOWN_BYTES = 48, LINE_TOKENS = 96, MAX_PATTERN_TEXT = 60, MIN_PATTERN_TEXT = 3 };
enum { OWN_TEXT_BYTES = 192 };
enum { NOTABLE_REREAD = 512 }; /* Tokens. The engine skips checkpoints that would save fewer. */

#define DROPS_REASONING "the template drops earlier reasoning"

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
    if (region >= c->messages.count)
        return c->messages.count > 0 ? "the thinking switch changed, or the history was cut"
                                     : "another prompt";
    switch (c->messages.items[region].role) {
    case QW_SYSTEM: return "the system text differs";
    case QW_TOOL: return "a tool result differs";
    case QW_ASSISTANT:
        return qw_str_starts(known, "<think>") ? DROPS_REASONING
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

/* Escapes text for a regular expression that a shell will read in single quotes. */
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

/* Builds a pattern for a line that differs at `at`, from the words before its first digit or else
 * after its last. Leaves `out` empty if there are none. */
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

/* Suggests a --drop-line the second time that the same line has changed. */
static void advise(qw_explanation *e, qw_change_watch *watch, uint64_t epoch) {
    qw_str before = qw_buf_str(&e->before);
    qw_str after = qw_buf_str(&e->got);
    qw_buf *advice = &e->advice;
    size_t start = qw_str_find_last(before, QW_STR("\n"));
    if (start == QW_NOWHERE) return;
    qw_buf line = {0};
    qw_buf pattern = {0};
    qw_buf_append(&line, qw_str_from(before, start + 1));
    size_t at = line.size + (qw_str_starts(after, " ") ? 1 : 0);
    size_t end = qw_min(qw_str_find(after, QW_STR("\n")), qw_str_find(after, QW_STR("<|im_end|>")));
    qw_buf_append(&line, qw_str_slice(after, 0, qw_min(end, after.size)));
    put_pattern(&pattern, qw_buf_str(&line), at);
    if (pattern.size > 0 && qw_change_watch_count_line(watch, epoch, qw_buf_str(&pattern)) == 2) {
        qw_buf_puts(advice, "the opening keeps changing in the line ");
        qw_json_quote(advice, qw_buf_str(&line));
        qw_buf_printf(advice, "; if the model can do without it, serve with --drop-line '%s'",
                      pattern.data);
    }
    qw_buf_free(&pattern);
    qw_buf_free(&line);
}

/* Appends what an earlier prompt of the same conversation had at this token, if there was one. */
static void find_own_text(const qw_conversation *c, const qw_prompt *prompt, size_t token,
                          qw_change_watch *watch, qw_buf *out) {
    size_t region = qw_prompt_region_of(prompt, token);
    size_t offset = qw_prompt_offset_of(prompt, token);
    if (region != QW_REGION_OPENING)
        qw_change_watch_earlier_text(watch, c, prompt, offset,
                                     region == QW_REGION_TOOLS ? 0 : region + 1, OWN_TEXT_BYTES,
                                     out);
}

/* The level that the start of a prompt states. Empty if it states none. */
static qw_str stated_effort(qw_str prompt) {
    const qw_str lead_in = QW_STR("<|im_start|>system\n" QW_EFFORT_LEAD_IN);
    if (!qw_str_starts(prompt, lead_in.data)) return QW_STR("");
    qw_str level = qw_str_from(prompt, lead_in.size);
    return qw_str_slice(level, 0, qw_min(qw_str_find(level, QW_STR(".")), level.size));
}

/* Compares with the conversation's previous prompt, or else with the nearest cached text. */
static bool effort_differs(const qw_conversation *c, const qw_prompt *prompt, qw_str before,
                           qw_str cached, qw_change_watch *watch) {
    qw_buf earlier = {0};
    qw_change_watch_earlier_text(watch, c, prompt, 0, 0, OWN_TEXT_BYTES, &earlier);
    if (earlier.size == 0 && qw_str_starts(qw_buf_str(&prompt->text), before.data)) {
        qw_buf_append(&earlier, before);
        qw_buf_append(&earlier, cached);
    }
    bool differs = earlier.size > 0 && !qw_str_equal(stated_effort(qw_buf_str(&earlier)),
                                                     stated_effort(qw_buf_str(&prompt->text)));
    qw_buf_free(&earlier);
    return differs;
}

static void explain_divergence(const qw_conversation *c, const qw_prompt *prompt,
                               const qw_divergence *d, size_t first_proven, qw_change_watch *watch,
                               qw_explanation *e) {
    const qw_token *at = prompt->tokens.items + d->token;
    size_t back = qw_min(d->token, LINE_TOKENS);
    qw_buf cached = {0};
    qw_tokenizer_decode(prompt->tokenizer, at - back, back, &e->before);
    qw_tokenizer_decode(prompt->tokenizer, at, qw_min(prompt->tokens.count - d->token, LINE_TOKENS),
                        &e->got);
    qw_tokenizer_decode(prompt->tokenizer, d->known, d->known_count, &cached);

    size_t region = qw_prompt_region_of(prompt, d->token);
    const qw_message *message = region < c->messages.count ? &c->messages.items[region] : NULL;
    bool in_image = d->token < prompt->tokens.count && qw_token_is_image(*at);
    bool by_effort = effort_differs(c, prompt, qw_buf_str(&e->before), qw_buf_str(&cached), watch);
    e->cause = by_effort  ? "the reasoning effort or the thinking switch changed"
               : in_image ? "an image differs"
                          : likely_cause(c, region, qw_buf_str(&cached));
    if (region == QW_REGION_TOOLS) qw_buf_puts(&e->place, "the tools");
    if (message)
        qw_buf_printf(&e->place, "message %zu (%s)", message->index, qw_role_name(message->role));
    qw_buf_printf(&e->detail, "diverged at token %zu%s%s: had ", d->token,
                  e->place.size > 0 ? " in " : "", qw_buf_str(&e->place).data);
    put_excerpt(&e->detail, qw_buf_str(&cached));
    qw_buf_puts(&e->detail, ", got ");
    put_excerpt(&e->detail, qw_buf_str(&e->got));
    qw_buf_printf(&e->detail, ": %s", e->cause);
    /* Until the history holds a call id that qwarm issued, the nearest cached text may belong to
     * another conversation. */
    if (region != QW_REGION_TOOLS && region >= first_proven)
        qw_buf_append(&e->had, qw_buf_str(&cached));
    else
        find_own_text(c, prompt, d->token, watch, &e->had);
    qw_buf_free(&cached);

    /* A first user message that differs before any reply is just another conversation's. */
    bool in_opening = message && !has_replies_before(c, region) &&
                      (message->role == QW_SYSTEM ||
                       (message->role == QW_USER && has_replies_before(c, SIZE_MAX)));
    if (in_opening && !in_image && !by_effort) advise(e, watch, prompt->epoch);
}

/* Counts the computed tokens that lie within the match or before the end of the last reply. All of
 * them could have come from the cache. */
static void explain_reread(const qw_conversation *c, const qw_prompt *prompt, const qw_outcome *o,
                           qw_explanation *e) {
    size_t known = o->divergence.token;
    bool drops_reasoning = false;
    for (size_t i = 0; i + 1 < prompt->regions.count; i++) {
        size_t index = prompt->regions.items[i].message;
        size_t end = prompt->regions.items[i + 1].place.token;
        if (index >= c->messages.count || c->messages.items[index].role != QW_ASSISTANT) continue;
        known = qw_max(known, end);
        drops_reasoning |= end > o->cached_tokens && !c->messages.items[index].shows_reasoning;
    }
    size_t reread = qw_min(known - qw_min(known, o->cached_tokens), o->computed_tokens);
    if (o->cached_tokens == 0 || reread <= NOTABLE_REREAD) return;
    e->reread_tokens = reread;
    if (o->divergence.token > o->cached_tokens + reread / 2)
        e->reread_cause = "no checkpoint stood at the end of the match";
    else if (e->cause)
        e->reread_cause = e->cause;
    else
        e->reread_cause = drops_reasoning ? DROPS_REASONING : "they were not in the cache";
}

qw_explanation qw_explain(const qw_conversation *c, const qw_prompt *prompt,
                          const qw_outcome *outcome, size_t first_proven, qw_change_watch *watch) {
    qw_explanation e = {0};
    if (outcome->divergence.broke)
        explain_divergence(c, prompt, &outcome->divergence, first_proven, watch, &e);
    explain_reread(c, prompt, outcome, &e);
    return e;
}

void qw_explanation_free(qw_explanation *e) {
    qw_buf *all[] = {&e->place, &e->before, &e->had, &e->got, &e->detail, &e->advice};
    for (size_t i = 0; i < QW_COUNT(all); i++) qw_buf_free(all[i]);
}
