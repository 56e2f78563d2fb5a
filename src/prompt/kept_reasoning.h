/* kept_reasoning.h: decides which assistant messages are rendered with their reasoning.
 *
 * A tool loop is everything between two human messages. Qwen3.5's template shows reasoning only in
 * the newest loop, so each human message changes the text of the loop before it, and that loop has
 * to be computed again. The decision depends on the messages alone, so it is the same in every
 * later request. */
#pragma once
#include "prompt/render.h"

typedef enum {
    QW_KEEP_NEWEST_LOOP, /* As Qwen3.5's template does. */
    QW_KEEP_LONG_LOOPS,  /* Also loops that were interrupted, or are longer than QW_LONG_LOOP. */
    QW_KEEP_ALL,
} qw_reasoning_policy;

enum { QW_LONG_LOOP = 2048 }; /* Tokens. */

typedef struct {
    qw_reasoning_policy policy;
    const qw_template *template;
    const qw_tokenizer *tokenizer;
    qw_token_cache *token_cache;
    uint64_t epoch;
} qw_reasoning_rule;

/* Sets `shows_reasoning` in every message. With `human_follows`, the newest loop is treated as if a
 * human message came after it. Under QW_KEEP_LONG_LOOPS it returns that loop's length in tokens,
 * which is exact up to QW_LONG_LOOP; otherwise 0. */
size_t qw_choose_reasoning(const qw_reasoning_rule *rule, qw_conversation *conversation,
                           bool human_follows);
