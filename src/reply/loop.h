/* loop.h: detects a reply that is stuck repeating the same tokens. */
#pragma once
#include "base/memory.h"

/* A loop must last this many tokens and rounds. A table of zeros or a horizontal rule is shorter,
 * and a model that is not stuck seldom repeats one paragraph that often. */
enum { QW_LOOP_TOKENS = 2048, QW_LOOP_ROUNDS = 8, QW_LOOP_LONGEST_PERIOD = 1024 };

/* Starts zeroed. */
typedef struct {
    /* At p - 1: how many tokens in a row have equalled the one p before them. */
    uint32_t runs[QW_LOOP_LONGEST_PERIOD];
} qw_loop_watch;

/* Call it after each new token. Returns the period of the loop that `tokens` end in, or 0. */
size_t qw_loop_watch_step(qw_loop_watch *watch, const qw_tokens *tokens);
