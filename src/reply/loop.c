#include "reply/loop.h"

size_t qw_loop_watch_step(qw_loop_watch *watch, const qw_tokens *tokens) {
    size_t last = tokens->count - 1;
    for (size_t period = 1; period <= qw_min(last, QW_LOOP_LONGEST_PERIOD); period++) {
        uint32_t *run = &watch->runs[period - 1];
        *run = tokens->items[last] == tokens->items[last - period] ? *run + 1 : 0;
        if (*run + period >= qw_max(QW_LOOP_TOKENS, QW_LOOP_ROUNDS * period)) return period;
    }
    return 0;
}
