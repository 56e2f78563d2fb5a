#include "prompt/normalize.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

#define BILLING_LINE "x-anthropic-billing-header:"

typedef struct {
    qw_str id;
    size_t rank;
} ranked_call;

static int by_id(const void *a, const void *b) {
    return qw_str_compare(((const ranked_call *)a)->id, ((const ranked_call *)b)->id);
}

typedef struct {
    size_t rank, position;
    qw_message message;
} ranked_result;

static int by_rank(const void *a, const void *b) {
    const ranked_result *x = a;
    const ranked_result *y = b;
    return x->rank != y->rank ? qw_compare(x->rank, y->rank) : qw_compare(x->position, y->position);
}

/* Sorts the tool results among messages [first, end) by the calls in that range. Other messages
 * keep their positions. Results that answer no call go last, in the order that they came. */
static void order_results(qw_message *messages, size_t first, size_t end) {
    QW_ARRAY(ranked_call) calls = {0};
    QW_ARRAY(ranked_result) results = {0};
    QW_RESERVE(&calls, 0);
    QW_RESERVE(&results, 0);
    for (size_t i = first; i < end; i++)
        for (size_t j = 0; j < messages[i].calls.count; j++) {
            ranked_call call = {messages[i].calls.items[j].id, calls.count};
            QW_PUSH(&calls, call);
        }
    qsort(calls.items, calls.count, sizeof *calls.items, by_id);
    for (size_t i = first; i < end; i++) {
        if (messages[i].role != QW_TOOL) continue;
        const ranked_call *call = bsearch(&(ranked_call){messages[i].call_id, 0}, calls.items,
                                          calls.count, sizeof *calls.items, by_id);
        QW_PUSH(&results, (ranked_result){call ? call->rank : SIZE_MAX, i, messages[i]});
    }
    qsort(results.items, results.count, sizeof *results.items, by_rank);
    for (size_t i = first, next = 0; i < end; i++)
        if (messages[i].role == QW_TOOL) messages[i] = results.items[next++].message;
    free(results.items);
    free(calls.items);
}

void qw_order_tool_results(qw_conversation *c) {
    qw_message *messages = c->messages.items;
    size_t first = 0;
    size_t results = 0;
    /* A range starts at each run of assistant messages: some clients send one for each call. */
    for (size_t i = 1; i <= c->messages.count; i++) {
        results += messages[i - 1].role == QW_TOOL;
        if (i < c->messages.count &&
            (messages[i].role != QW_ASSISTANT || messages[i - 1].role == QW_ASSISTANT))
            continue;
        if (results > 1) order_results(messages, first, i);
        first = i;
        results = 0;
    }
}

qw_status qw_noise_add(qw_noise *noise, const char *pattern, qw_error *err) {
    int failure = 0;
    size_t offset = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF,
                                     &failure, &offset, NULL);
    if (!code) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(failure, reason, sizeof reason);
        return QW_FAIL(err, QW_INVALID, "'%s' is not a valid regular expression: %s at offset %zu",
                       pattern, reason, offset);
    }
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    QW_PUSH(&noise->patterns, code);
    return QW_OK;
}

void qw_noise_free(qw_noise *noise) {
    for (size_t i = 0; i < noise->patterns.count; i++) pcre2_code_free(noise->patterns.items[i]);
    free(noise->patterns.items);
    *noise = (qw_noise){0};
}

static bool is_noise(const qw_noise *noise, qw_role role, qw_str line, pcre2_match_data *match) {
    if (role == QW_SYSTEM && qw_str_starts(line, BILLING_LINE)) return true;
    if (qw_str_ends(line, "\r")) line.size--;
    for (size_t i = 0; i < noise->patterns.count && match; i++)
        if (pcre2_match(noise->patterns.items[i], (PCRE2_SPTR)line.data, line.size, 0,
                        PCRE2_NO_UTF_CHECK, match, NULL) >= 0)
            return true;
    return false;
}

/* Returns whether anything was dropped. A line with an image stays. */
static bool drop_lines(const qw_noise *noise, qw_conversation *c, qw_message *m,
                       pcre2_match_data *match) {
    qw_buf kept = {0};
    size_t copied = 0;
    qw_image_part *image = m->images;
    for (size_t at = 0, next = 0; at < m->text.size; at = next) {
        qw_str rest = qw_str_from(m->text, at);
        size_t size = qw_min(qw_str_find(rest, QW_STR("\n")), rest.size);
        next = qw_min(at + size + 1, m->text.size);
        bool has_image = image && image->offset < next;
        for (; image && image->offset < next; image = image->next)
            image->offset -= copied - kept.size;
        if (has_image || !is_noise(noise, m->role, qw_str_slice(rest, 0, size), match)) continue;
        qw_buf_append(&kept, qw_str_slice(m->text, copied, at));
        copied = next;
    }
    if (copied == 0) return false;
    qw_buf_append(&kept, qw_str_from(m->text, copied));
    m->text = qw_conversation_keep_text(c, &kept);
    return true;
}

void qw_drop_noise(const qw_noise *noise, qw_conversation *c) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    size_t kept = 0;
    for (size_t i = 0; i < c->messages.count; i++) {
        qw_message *m = &c->messages.items[i];
        bool searched = m->role == QW_SYSTEM || (m->role == QW_USER && noise->patterns.count > 0);
        bool emptied = searched && drop_lines(noise, c, m, match) && m->text.size == 0;
        if (emptied && m->role == QW_SYSTEM)
            free(m->calls.items);
        else
            c->messages.items[kept++] = *m;
    }
    c->messages.count = kept;
    pcre2_match_data_free(match);
}
