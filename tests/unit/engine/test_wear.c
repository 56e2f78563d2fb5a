/* A conversation that only grows writes at most 2.5 times its KV, however its turns are paced.
 * As on Qwen3.5-122B, a snapshot here is as large as an interval's rows, and the least gain is a
 * twelfth of an interval. */
#include <unistd.h>

#include "support/rig.h"

enum { STATE_LAYERS = 17, INTERVAL = 12 * STATE_LAYERS, MIN_GAIN = INTERVAL / 12 };

typedef struct {
    size_t turn_tokens;
    size_t human_every; /* The other turns are tool results. */
    bool is_slow;       /* The sequence rests after each turn. */
    bool drops_replies;
} pace;

static void check_wear(rig *r, const dialogue *d, pace p) {
    qw_store_flush(r->store);
    double kv_bytes = (double)(d->tokens.count * HASH_ROW_BYTES);
    double wear = (double)qw_store_get_stats(r->store).written_bytes / kv_bytes;
    if (!(wear <= 2.5))
        FAIL(
            "%.2f times the KV of %zu tokens, with turns of %zu, a human in %zu, slow %d, drops %d",
            wear, d->tokens.count, p.turn_tokens, p.human_every, p.is_slow, p.drops_replies);
}

static void converse(pace p, size_t intervals) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    r.backend_options.state_layers = STATE_LAYERS;
    r.engine_config.policy = (qw_save_policy){INTERVAL, MIN_GAIN, 16};
    r.engine_config.idle_seconds = p.is_slow ? 0 : 1000;
    r.unchecked = true;
    rig_start(&r);
    dialogue d = {0};
    dialogue_add_system(&d, 100, 1);
    for (uint64_t turn = 0; d.tokens.count < intervals * INTERVAL; turn++) {
        (turn % p.human_every ? dialogue_add : dialogue_add_human)(&d, p.turn_tokens, turn);
        ask a = {.reply_tokens = 4, .unmatchable = p.drops_replies};
        CHECK(rig_submit(&r, &d, &a) == QW_OK);
        qw_outcome o = rig_finish(&r, &a, p.drops_replies ? NULL : &d);
        CHECK(turn == 0 || o.computed_tokens <= p.turn_tokens + 2 + RIG_OPENING);
        if (p.is_slow) usleep(500);
        qw_engine_drain(r.engine);
        if (d.tokens.count > (size_t)2 * INTERVAL) check_wear(&r, &d, p);
    }
    qw_engine_stop(r.engine);
    check_wear(&r, &d, p);
    rig_restart(&r);
    CHECK(rig_probe(&r, &d).computed_tokens <= 2 + RIG_OPENING);
    rig_stop(&r);
    dialogue_free(&d);
    memory_fs_free(fs);
}

static void no_pace_writes_more_than_the_limit(void **state) {
    static const size_t TURN_TOKENS[] = {MIN_GAIN + 4, 70, INTERVAL + 30};
    static const size_t HUMAN_EVERY[] = {1, 5, 1000};
    for (size_t i = 0; i < QW_COUNT(TURN_TOKENS); i++)
        for (size_t j = 0; j < QW_COUNT(HUMAN_EVERY); j++)
            for (unsigned way = 0; way < 4; way++) {
                pace p = {TURN_TOKENS[i], HUMAN_EVERY[j], way & 1, way & 2};
                converse(p, 6);
                converse(p, 16);
            }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_pace_writes_more_than_the_limit)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
