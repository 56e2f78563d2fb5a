/* A seeded property test of the engine and the store: random appends, forks, edits, cancels,
 * restarts, drafts, faults and evictions, several requests at once. The rig checks each answer
 * against a cold run. QWARM_TEST_SEEDS runs more. */
#include <errno.h>
#include <unistd.h>

#include "base/file.h"
#include "support/rig.h"

enum { DIALOGUES = 5, ROUNDS = 40, MAX_TOKENS = 1500 };

typedef struct {
    uint64_t seed;
    memory_fs *fs;
    rig rig;
    dialogue dialogues[DIALOGUES];
    size_t hits, preemptions, cancels, accepted;
} world;

static bool one_in(world *w, size_t n) {
    return random_below(&w->seed, n) == 0;
}

static void change(world *w, dialogue *d) {
    const dialogue *origin = one_in(w, 2) ? d : &w->dialogues[random_below(&w->seed, DIALOGUES)];
    if (one_in(w, 4) || d->tokens.count > MAX_TOKENS) { /* A fork, or an edit. */
        dialogue fork = dialogue_copy(origin, random_below(&w->seed, origin->tokens.count + 1));
        dialogue_free(d);
        *d = fork;
    }
    size_t count = one_in(w, 8) && d->tokens.count > 0 ? 0 : 1 + random_below(&w->seed, 300);
    uint64_t text = random_below(&w->seed, 6); /* Few, so that different histories meet again. */
    (d->tokens.count == 0 ? dialogue_add_system
     : one_in(w, 2)       ? dialogue_add_human
                          : dialogue_add)(d, count, text);
}

static void disturb(world *w) {
    qw_error err;
    switch (random_below(&w->seed, 12)) {
    case 0:
        qw_store_set_limits(w->rig.store,
                            (qw_store_limits){(100 + random_below(&w->seed, 900)) * QW_KIB, 0.7});
        break;
    case 1: qw_store_set_limits(w->rig.store, (qw_store_limits){0, 0.8}); break;
    case 2:
        if (one_in(w, 3) && qw_store_clear(w->rig.store, &err) == QW_OK)
            qw_engine_forget(w->rig.engine);
        break;
    case 3:
        pthread_mutex_lock(&w->fs->lock);
        w->fs->fail_from = w->fs->calls + random_below(&w->seed, 50);
        w->fs->fail_to = w->fs->fail_from + random_below(&w->seed, 50);
        w->fs->failure = one_in(w, 2) ? EIO : ENOENT;
        pthread_mutex_unlock(&w->fs->lock);
        break;
    default: break;
    }
}

/* Checkpoints with and without the MTP layer's sections come to lie on one path. */
static void choose_drafting(world *w) {
    w->rig.engine_config.drafting =
        (qw_drafting){one_in(w, 3), !one_in(w, 3), random_below(&w->seed, 8)};
}

static void play_round(world *w) {
    ask asks[DIALOGUES] = {0};
    bool asked[DIALOGUES] = {false};
    bool cancelled[DIALOGUES] = {false};
    for (size_t i = 0; i < DIALOGUES; i++) {
        asked[i] = one_in(w, 2);
        if (!asked[i]) continue;
        change(w, &w->dialogues[i]);
        asks[i] =
            (ask){.ahead = one_in(w, 10), .unmatchable = one_in(w, 5), .calls_tool = one_in(w, 20)};
        asks[i].reply_tokens =
            asks[i].ahead ? 0 : 1 + random_below(&w->seed, one_in(w, 4) ? 250 : 20);
        CHECK(rig_submit(&w->rig, &w->dialogues[i], &asks[i]) == QW_OK);
        /* A long reply is slow and gets a start, so that later requests pre-empt it. */
        if (asks[i].reply_tokens < 150) continue;
        atomic_store(&w->rig.backend->token_us, 200);
        usleep(10000);
    }
    for (size_t i = 0; i < DIALOGUES; i++) {
        usleep((useconds_t)random_below(&w->seed, 3000));
        disturb(w);
        if (asked[i] && one_in(w, 6)) cancelled[i] = qw_engine_cancel(w->rig.engine, asks[i].id);
    }
    bool restarts = one_in(w, 8);
    if (restarts) qw_engine_stop(w->rig.engine);
    for (size_t i = 0; i < DIALOGUES; i++) {
        if (!asked[i]) continue;
        qw_outcome o = rig_finish(&w->rig, &asks[i], one_in(w, 5) ? NULL : &w->dialogues[i]);
        CHECK(o.status == QW_OK || (o.status == QW_CANCELLED && (cancelled[i] || asks[i].ahead)) ||
              (o.status == QW_UNAVAILABLE && restarts));
        w->hits += o.origin == QW_FROM_DISK;
        w->accepted += qw_of_all_sources(o.accepted_tokens);
        w->preemptions += o.preemptions;
        w->cancels += o.status == QW_CANCELLED;
    }
    if (restarts) choose_drafting(w);
    if (restarts) rig_restart(&w->rig);
    atomic_store(&w->rig.backend->token_us, 40);
}

static void every_answer_equals_a_cold_run(void **state) {
    size_t seeds = qw_env("QWARM_TEST_SEEDS") ? strtoul(qw_env("QWARM_TEST_SEEDS"), NULL, 10) : 6;
    world w = {0};
    for (uint64_t seed = 1; seed <= seeds; seed++) {
        print_message("seed %zu\n", (size_t)seed);
        w.seed = seed;
        w.fs = memory_fs_create();
        w.rig = rig_make(w.fs);
        w.rig.engine_config.budget.max_sequences = 1 + (seed + 2) % 3;
        w.rig.engine_config.deadline_seconds = 0.01;
        w.rig.engine_config.idle_seconds = seed % 2 ? 0.001 : 1000;
        choose_drafting(&w);
        rig_start(&w.rig);
        for (size_t round = 0; round < ROUNDS; round++) play_round(&w);
        rig_stop(&w.rig);
        CHECK(w.fs->open_files == 0 && memory_fs_count(w.fs, ".bad") == 0);
        for (size_t i = 0; i < DIALOGUES; i++) dialogue_free(&w.dialogues[i]);
        memory_fs_free(w.fs);
    }
    print_message("%zu restores, %zu pre-emptions, %zu cancels\n", w.hits, w.preemptions,
                  w.cancels);
    CHECK(w.hits > 10 * seeds && w.preemptions > 0 && w.cancels > 0 && w.accepted > 100 * seeds);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_answer_equals_a_cold_run)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
