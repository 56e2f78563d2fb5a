#include "reply/think_tags.h"

#include <stdlib.h>

void qw_think_tokens_add(qw_think_tokens *tokens, qw_str before, bool binding) {
    QW_PUSH(&tokens->all, before.size);
    if (binding) QW_PUSH(&tokens->binding, before.size);
    if (binding || qw_str_ends(before, "\n")) QW_PUSH(&tokens->ends_calls, before.size);
}

void qw_think_tokens_free(qw_think_tokens *tokens) {
    free(tokens->all.items);
    free(tokens->binding.items);
    free(tokens->ends_calls.items);
}

/* The first offset that is at least `at`, or QW_NOWHERE. */
static size_t first_from(const qw_offsets *offsets, size_t at) {
    size_t low = 0;
    for (size_t high = offsets->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (offsets->items[middle] < at)
            low = middle + 1;
        else
            high = middle;
    }
    return low < offsets->count ? offsets->items[low] : QW_NOWHERE;
}

qw_output qw_think_tokens_limit(const qw_think_tokens *tokens, qw_output output, size_t at) {
    size_t limit = first_from(&tokens->ends_calls, at);
    if (limit == QW_NOWHERE) return output;
    return (qw_output){qw_str_slice(output.text, 0, limit), QW_OUTPUT_ENDED_BY_MODEL, output.tools};
}

static bool is_among(const char *set, char c) {
    return c && strchr(set, c);
}

static qw_think_tag tag_if(qw_match match, qw_think_role role) {
    return (qw_think_tag){match.answer == QW_YES  ? role
                          : match.answer == QW_NO ? QW_THINK_TEXT
                                                  : QW_THINK_UNDECIDED,
                          match.end};
}

/* For the control token. The model writes a line break before the real one. */
static qw_think_role role_of_token(const qw_output *output, size_t end, qw_markdown_place place) {
    if (place.in_fence) {
        qw_answer fence_closes = qw_match_pattern(output, end, " \n ``` \n").answer;
        if (fence_closes == QW_NO) return QW_THINK_MAY_CLOSE;
        return fence_closes == QW_YES ? QW_THINK_TEXT : QW_THINK_UNDECIDED;
    }
    if (place.starts_line) return QW_THINK_CLOSES;
    if (end == output->text.size && output->state == QW_OUTPUT_GROWS) return QW_THINK_UNDECIDED;
    char next = (char)(end < output->text.size ? output->text.data[end] : '\0');
    bool in_span = place.context != QW_IN_PROSE;
    if (next == place.previous && is_among(in_span ? "`\"'" : "\"'", next)) return QW_THINK_TEXT;
    bool in_sentence = is_among(" \t\"'([>", place.previous) || is_among(" ,.)\"'`", next);
    return in_span || in_sentence ? QW_THINK_MAY_CLOSE : QW_THINK_CLOSES;
}

qw_think_tag qw_think_tag_in_reasoning(const qw_think_tokens *tokens, const qw_output *output,
                                       size_t at, qw_markdown_place place) {
    size_t end = at + strlen(QW_THINK_END);
    if (first_from(&tokens->binding, at) == at) return (qw_think_tag){QW_THINK_CLOSES, end};
    if (first_from(&tokens->all, at) == at)
        return (qw_think_tag){role_of_token(output, end, place), end};
    if (!place.starts_line || place.context != QW_IN_PROSE) return (qw_think_tag){QW_THINK_TEXT};
    return tag_if(QW_MATCH_FIRST(output, at, "</think>| \n", "</thinking>| \n"),
                  QW_THINK_MAY_CLOSE);
}

/* Whether the tag that ends at `at` is the subject of a sentence: "<think> is a tag". */
static qw_answer is_named_in_sentence(const qw_output *output, size_t at) {
    qw_str rest = qw_str_from(output->text, at);
    if (rest.size > 0 && rest.data[0] != ' ') return QW_NO;
    if (rest.size < 2) return output->state == QW_OUTPUT_GROWS ? QW_MAYBE : QW_NO;
    return rest.data[1] >= 'a' && rest.data[1] <= 'z' ? QW_YES : QW_NO;
}

qw_think_tag qw_think_tag_at_start(const qw_output *output, size_t at, bool in_reasoning) {
    qw_think_tag tag = {QW_THINK_TEXT};
    if (!in_reasoning)
        tag = tag_if(QW_MATCH_FIRST(output, at, "~</think>", "~<think>~</think>"), QW_THINK_STRAY);
    if (tag.role == QW_THINK_TEXT)
        tag = tag_if(qw_match_pattern(output, at, "~<think>"),
                     in_reasoning ? QW_THINK_STRAY : QW_THINK_OPENS);
    if (tag.role == QW_THINK_TEXT || tag.role == QW_THINK_UNDECIDED) return tag;
    qw_answer named = is_named_in_sentence(output, tag.end);
    if (named != QW_NO) tag.role = named == QW_YES ? QW_THINK_TEXT : QW_THINK_UNDECIDED;
    return tag;
}
