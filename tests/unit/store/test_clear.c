/* Nothing that was computed before a clear reaches the disk or a later request. */
#include "support/rig.h"

static size_t stored_files(memory_fs *fs) {
    return memory_fs_count(fs, "") - memory_fs_count(fs, "lock");
}

/* `qwarm cache clear` is another process, with a store of its own. */
static void clear(rig *r, bool from_outside) {
    qw_store_config config = r->store_config;
    config.mode = QW_STORE_MAINTAIN;
    qw_store *outside = from_outside ? qw_store_open(&config) : NULL;
    qw_error err;
    CHECK_OK(qw_store_clear(outside ? outside : r->store, &err));
    qw_store_close(outside);
}

/* Clears while one conversation is idle, one request has been fed `fed` tokens, and one waits. */
static void clear_during(ask running, size_t fed, bool from_outside, bool restarts) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    r.engine_config.budget.max_sequences = 2;
    rig_start(&r);
    dialogue d[3] = {0};
    for (size_t i = 0; i < 3; i++) dialogue_add_human(&d[i], 900, i);
    rig_ask(&r, &d[0], 2);
    rig_set_gate(&r, atomic_load(&r.backend->fed) + fed);
    CHECK(rig_submit(&r, &d[1], &running) == QW_OK);
    rig_await_gate(&r);
    ask waiting = {.reply_tokens = 2};
    CHECK(rig_submit(&r, &d[2], &waiting) == QW_OK);
    qw_epoch epoch = qw_store_epoch(r.store);

    clear(&r, from_outside);
    CHECK(stored_files(fs) == 0);
    rig_set_gate(&r, 0);
    CHECK(rig_finish(&r, &running, &d[1]).status == QW_OK || running.ahead);
    CHECK(rig_finish(&r, &waiting, &d[2]).status == QW_OK);
    qw_store_put_record(r.store, epoch, (qw_digest){{1, 2}}, QW_STR("{\"text\":\"a reply\"}"));
    if (restarts) rig_restart(&r);
    qw_engine_drain(r.engine);
    qw_store_flush(r.store);
    CHECK(stored_files(fs) == 0);
    for (size_t i = 0; i < 3; i++) {
        CHECK(rig_probe(&r, &d[i]).cached_tokens == 0);
        CHECK(rig_probe(&r, &d[i]).computed_tokens == RIG_OPENING);
        dialogue_free(&d[i]);
    }
    rig_stop(&r);
    CHECK(stored_files(fs) > 0);
    memory_fs_free(fs);
}

static void whatever_runs_during_a_clear_leaves_nothing(void **state) {
    for (unsigned way = 0; way < 4; way++) {
        clear_during((ask){.reply_tokens = 2}, 450, way & 1, way & 2);
        clear_during((ask){.reply_tokens = 500}, 1000, way & 1, way & 2);
        clear_during((ask){.ahead = true}, 450, way & 1, way & 2);
    }
}

static void forget(rig *r, const dialogue *d, size_t opening) {
    qw_error err;
    CHECK_OK(
        qw_engine_forget_conversation(r->engine, d->tokens.items, opening, d->system_end, &err));
}

static void forgetting_a_conversation_spares_those_that_share_its_start(void **state) {
    enum { SYSTEM = 100, COMMON = SYSTEM + RIG_INTERVAL, OPENING = 730 };
    for (int is_running = 0; is_running < 2; is_running++) {
        memory_fs *fs = memory_fs_create();
        rig r = rig_make(fs);
        r.engine_config.budget.max_sequences = 2;
        rig_start(&r);
        dialogue d[2] = {0};
        for (size_t i = 0; i < 2; i++) {
            dialogue_add_system(&d[i], SYSTEM, 1);
            dialogue_add(&d[i], COMMON + 10 - SYSTEM, 2);
            dialogue_add(&d[i], OPENING - COMMON - 10, 3 + i);
        }
        rig_probe(&r, &d[0]);
        rig_restart(&r);
        size_t rows = rig_stored_rows(&r);
        rig_ask(&r, &d[1], 5);
        dialogue_add_human(&d[1], 500, 5);
        ask a = {.reply_tokens = is_running ? 1000 : 5};
        CHECK(rig_submit(&r, &d[1], &a) == QW_OK);
        ask_await_tokens(&a, is_running ? 1 : SIZE_MAX);
        forget(&r, &d[1], OPENING);
        CHECK(rig_stored_rows(&r) == rows);
        CHECK(rig_finish(&r, &a, NULL).status == QW_OK);
        rig_restart(&r);
        CHECK(rig_stored_rows(&r) == rows);
        CHECK(rig_probe(&r, &d[0]).cached_tokens == OPENING);
        forget(&r, &d[0], OPENING);
        CHECK(rig_stored_rows(&r) == SYSTEM && rig_probe(&r, &d[0]).cached_tokens == SYSTEM);
        rig_stop(&r);
        for (size_t i = 0; i < 2; i++) dialogue_free(&d[i]);
        memory_fs_free(fs);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(whatever_runs_during_a_clear_leaves_nothing),
        cmocka_unit_test(forgetting_a_conversation_spares_those_that_share_its_start),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
