#include "prompt/kept_reasoning.h"

#include "base/utf8.h"

/* Bounds the work for a request that is too long for any context. Later loops count as long. */
#define MAX_MEASURED_TOKENS ((size_t)2000000)

/* Messages [first, end). */
typedef struct {
    size_t first, end;
} tool_loop;

static void show_reasoning(qw_conversation *c, tool_loop loop, bool shown) {
    for (size_t i = loop.first; i < loop.end; i++) c->messages.items[i].shows_reasoning = shown;
}

static bool has_calls(const qw_conversation *c, tool_loop loop) {
    for (size_t i = loop.first; i < loop.end; i++)
        if (c->messages.items[i].calls.count > 0) return true;
    return false;
}

/* Claude Code and Codex say so in the next human message. Any loop that does not end with an answer
 * was interrupted too. */
static bool was_interrupted(const qw_conversation *c, tool_loop loop) {
    if (loop.end < c->messages.count) {
        qw_str next = qw_utf8_trim(c->messages.items[loop.end].text);
        if (qw_str_starts(next, "[Request interrupted by user") ||
            qw_str_starts(next, "<turn_aborted>"))
            return true;
    }
    for (size_t i = loop.end; i > loop.first; i--) {
        const qw_message *m = &c->messages.items[i - 1];
        if (m->role == QW_SYSTEM) continue;
        return m->role != QW_ASSISTANT || m->calls.count > 0 || qw_utf8_trim(m->text).size == 0;
    }
    return false;
}

/* A loop with calls is measured with its reasoning. A lone answer is measured without: long
 * reasoning before a short answer is cheap to drop. */
static size_t measure(const qw_reasoning_rule *rule, qw_conversation *c, tool_loop loop) {
    qw_prompt prompt = {.tokenizer = rule->tokenizer, .epoch = rule->epoch};
    qw_error ignored;
    show_reasoning(c, loop, has_calls(c, loop));
    qw_render_turns(rule->template, c, loop.first, loop.end, &prompt);
    bool fits = qw_prompt_tokenize(&prompt, rule->token_cache, QW_LONG_LOOP, &ignored) == QW_OK;
    size_t tokens = fits ? prompt.tokens.count : QW_LONG_LOOP + 1;
    qw_prompt_free(&prompt);
    return tokens;
}

size_t qw_choose_reasoning(const qw_reasoning_rule *rule, qw_conversation *c, bool human_follows) {
    size_t count = c->messages.count;
    size_t tokens = 0;
    size_t measured = 0;
    for (tool_loop loop = {0}; loop.first <= count; loop.first = ++loop.end) {
        while (loop.end < count && !qw_is_query(&c->messages.items[loop.end])) loop.end++;
        bool shown = rule->policy == QW_KEEP_ALL || (loop.end == count && !human_follows);
        if (rule->policy == QW_KEEP_LONG_LOOPS) {
            tokens = measured < MAX_MEASURED_TOKENS ? measure(rule, c, loop) : QW_LONG_LOOP + 1;
            measured += tokens;
            shown |= tokens > QW_LONG_LOOP || (has_calls(c, loop) && was_interrupted(c, loop));
        }
        show_reasoning(c, loop, shown);
    }
    return tokens;
}
