/* Many conversations at once. The rig checks every reply against a cold run by itself.
 * QWARM_TEST_SEEDS runs more random crowds. */
#include <unistd.h>

#include "base/file.h"
#include "support/rig.h"

enum { AGENTS = 4, OPEN = 0 };

typedef struct {
    memory_fs *fs;
    rig rig;
    dialogue d[AGENTS];
    ask asks[AGENTS];
    atomic_size_t segments_when_lost;
} scene;

static void note_device_lost(void *context, const qw_error *why) {
    scene *s = context;
    atomic_store(&s->segments_when_lost, memory_fs_count(s->fs, ".seg"));
}

static int set_up(void **state) {
    scene *s = *state = qw_alloc(1, sizeof *s);
    s->fs = memory_fs_create();
    s->rig = rig_make(s->fs);
    s->rig.engine_config.budget.max_sequences = AGENTS;
    s->rig.engine_config.on_device_lost = note_device_lost;
    s->rig.engine_config.context = s;
    rig_start(&s->rig);
    return 0;
}

static int tear_down(void **state) {
    scene *s = *state;
    rig_stop(&s->rig);
    memory_fs_free(s->fs);
    for (size_t i = 0; i < AGENTS; i++) dialogue_free(&s->d[i]);
    free(s);
    return 0;
}

static void submit(scene *s, size_t agent, ask how) {
    s->asks[agent] = how;
    CHECK(rig_submit(&s->rig, &s->d[agent], &s->asks[agent]) == QW_OK);
}

static qw_outcome finish(scene *s, size_t agent) {
    return rig_finish(&s->rig, &s->asks[agent], &s->d[agent]);
}

static size_t fed(scene *s) {
    return atomic_load(&s->rig.backend->fed);
}

/* Submits every agent's request while the back end stands still after the first one's batch. */
static void submit_all_and_hold(scene *s, size_t reply_tokens) {
    rig_set_gate(&s->rig, fed(s) + 1);
    for (size_t i = 0; i < AGENTS; i++) {
        submit(s, i, (ask){.reply_tokens = reply_tokens});
        if (i == 0) rig_await_gate(&s->rig);
    }
}

static void alternating_conversations_read_nothing_back(void **state) {
    scene *s = *state;
    for (uint64_t turn = 0; turn < (size_t)10 * AGENTS; turn++) {
        dialogue *d = &s->d[turn % AGENTS];
        dialogue_add(d, 30, turn);
        qw_outcome o = rig_ask(&s->rig, d, 4);
        CHECK(turn < AGENTS || (o.origin == QW_FROM_TIP && o.computed_tokens <= 34));
    }
    qw_store_flush(s->rig.store);
    CHECK(atomic_load(&s->rig.backend->loaded_bytes) == 0);
    CHECK(memory_fs_count(s->fs, ".snap") <= fed(s) / RIG_INTERVAL);
}

static void follow_ups_share_a_prefill_and_replies_a_batch(void **state) {
    scene *s = *state;
    for (size_t i = 0; i < AGENTS; i++) {
        dialogue_add(&s->d[i], 100, i);
        rig_ask(&s->rig, &s->d[i], 2);
        dialogue_add(&s->d[i], 5, i);
    }
    size_t runs = atomic_load(&s->rig.backend->prefill_runs);
    submit_all_and_hold(s, 20);
    rig_set_gate(&s->rig, OPEN);
    for (size_t i = 0; i < AGENTS; i++) CHECK(finish(s, i).status == QW_OK);
    CHECK(atomic_load(&s->rig.backend->prefill_runs) == runs + 2);
    CHECK(atomic_load(&s->rig.backend->most_replies) == AGENTS);
}

/* Holding the file system's lock stands for a disk that does not answer. A longer opening would
 * leave more snapshots waiting than the engine allows. */
static void sub_agents_share_an_opening_without_waiting_for_the_disk(void **state) {
    enum { OPENING = 380, OWN = 60 };
    scene *s = *state;
    for (size_t i = 0; i < AGENTS; i++) {
        dialogue_add_system(&s->d[i], OPENING, 1);
        QW_PUSH(&s->d[i].tokens, (qw_token)i);
        dialogue_add_human(&s->d[i], OWN - 1, 2);
    }
    submit_all_and_hold(s, 1);
    pthread_mutex_lock(&s->fs->lock);
    rig_set_gate(&s->rig, OPEN);
    for (size_t i = 0; i < AGENTS; i++) CHECK(finish(s, i).status == QW_OK);
    pthread_mutex_unlock(&s->fs->lock);
    size_t least = OPENING + AGENTS * (OWN + RIG_OPENING);
    size_t all = fed(s);
    /* An agent does not wait for the last few tokens of the opening. */
    CHECK(all >= least && all < least + (size_t)(AGENTS - 1) * RIG_MIN_GAIN);
    rig_restart(&s->rig);
    CHECK(rig_stored_rows(&s->rig) <= all);
    for (size_t i = 0; i < AGENTS; i++)
        CHECK(rig_probe(&s->rig, &s->d[i]).cached_tokens >= OPENING + OWN);
}

/* The memory would hold two copies of the opening. */
static void sub_agents_stay_live_in_the_memory_of_one_opening(void **state) {
    enum { OPENING = 3000 };
    scene *s = *state;
    rig_stop(&s->rig);
    qw_budget *budget = &s->rig.engine_config.budget;
    budget->context = 2 * (size_t)OPENING;
    budget->token_bytes = HASH_ROW_BYTES;
    budget->limit_bytes = budget->context * budget->token_bytes;
    rig_start(&s->rig);
    for (size_t i = 0; i < AGENTS; i++) {
        dialogue_add_system(&s->d[i], OPENING, 1);
        QW_PUSH(&s->d[i].tokens, (qw_token)i);
        dialogue_add_human(&s->d[i], 30, 2);
    }
    submit_all_and_hold(s, 60);
    rig_set_gate(&s->rig, OPEN);
    for (size_t i = 0; i < AGENTS; i++) CHECK(finish(s, i).status == QW_OK);
    for (size_t i = 0; i < AGENTS; i++) {
        dialogue_add(&s->d[i], 10, 3);
        CHECK(rig_ask(&s->rig, &s->d[i], 2).origin == QW_FROM_TIP);
    }
    /* One that starts late reads the opening's snapshot, but none of its rows. */
    CHECK(atomic_load(&s->rig.backend->loaded_bytes) <= AGENTS * s->rig.backend->base.seq_bytes);
}

static void a_reply_goes_on_while_a_restore_waits_for_the_disk(void **state) {
    scene *s = *state;
    dialogue_add(&s->d[1], 500, 1);
    rig_ask(&s->rig, &s->d[1], 2);
    rig_restart(&s->rig);
    dialogue_add(&s->d[0], 10, 2);
    rig_set_gate(&s->rig, 1);
    submit(s, 0, (ask){.reply_tokens = 2 * (size_t)RIG_INTERVAL});
    rig_await_gate(&s->rig);
    submit(s, 1, (ask){.reply_tokens = 2});
    pthread_mutex_lock(&s->fs->lock);
    rig_set_gate(&s->rig, OPEN);
    CHECK(finish(s, 0).status == QW_OK);
    pthread_mutex_unlock(&s->fs->lock);
    CHECK(finish(s, 1).origin == QW_FROM_DISK);
}

static void a_span_that_always_fails_ends_only_its_own_request(void **state) {
    scene *s = *state;
    for (size_t i = 0; i < AGENTS; i++) dialogue_add(&s->d[i], i == 0 ? 300 : 20, i);
    atomic_store(&s->rig.backend->failing_row, 320);
    submit_all_and_hold(s, 100);
    rig_set_gate(&s->rig, OPEN);
    CHECK(finish(s, 0).status == QW_IO);
    for (size_t i = 1; i < AGENTS; i++) {
        qw_outcome o = finish(s, i);
        CHECK(o.status == QW_OK && o.generated_tokens == 100 && o.preemptions == 1);
    }
}

static void a_lost_gpu_ends_every_request_and_flushes_the_queue(void **state) {
    scene *s = *state;
    dialogue_add(&s->d[0], 5000, 1);
    dialogue_add(&s->d[1], 5000, 2);
    rig_set_gate(&s->rig, 1);
    submit(s, 0, (ask){.reply_tokens = 2});
    rig_await_gate(&s->rig);
    submit(s, 1, (ask){.reply_tokens = 2});
    pthread_mutex_lock(&s->fs->lock);
    rig_set_gate(&s->rig, RIG_INTERVAL + 100);
    while (qw_store_get_stats(s->rig.store).checkpoints == 0) usleep(200);
    atomic_store(&s->rig.backend->is_lost, true);
    rig_set_gate(&s->rig, OPEN);
    CHECK(finish(s, 0).status == QW_DEVICE_LOST && finish(s, 1).status == QW_DEVICE_LOST);
    pthread_mutex_unlock(&s->fs->lock);
    ask late = {.reply_tokens = 1};
    CHECK(rig_submit(&s->rig, &s->d[0], &late) == QW_DEVICE_LOST);
    rig_restart(&s->rig);
    CHECK(atomic_load(&s->segments_when_lost) == 1);
    s->d[0].tokens.count = 300;
    CHECK(rig_probe(&s->rig, &s->d[0]).cached_tokens == RIG_INTERVAL);
}

/* Other files, the text up to near the cursor, what was typed, and the text after the cursor. */
static qw_outcome complete(scene *s, size_t before_cursor, size_t typed) {
    dialogue file = {0};
    dialogue_add_system(&file, 300, 1);
    dialogue_add_human(&file, before_cursor, 2);
    dialogue_add(&file, typed, 3);
    QW_PUSH(&file.tokens, HASH_CONTROL);
    dialogue_add(&file, 100, 4);
    ask a = {.reply_tokens = 3, .transient = true};
    CHECK(rig_submit(&s->rig, &file, &a) == QW_OK);
    qw_outcome o = rig_finish(&s->rig, &a, NULL);
    dialogue_free(&file);
    CHECK(o.status == QW_OK);
    return o;
}

static void typing_stays_warm_and_is_never_saved(void **state) {
    scene *s = *state;
    s->rig.engine_config.idle_seconds = 0.001;
    rig_restart(&s->rig);
    CHECK(complete(s, 1000, 0).cached_tokens == 0);
    for (size_t line = 0; line < 8; line++) {
        CHECK(complete(s, 1000 + 10 * line, 1).cached_tokens + 10 >= 1300 + 10 * line);
        CHECK(complete(s, 1000 + 10 * line, 2).cached_tokens == 1300 + 10 * line);
    }
    CHECK(complete(s, 500, 1).cached_tokens == 300);
    rig_restart(&s->rig);
    CHECK(memory_fs_used(s->fs) == 0);
}

static void a_completion_waits_for_no_reply_and_displaces_none(void **state) {
    scene *s = *state;
    for (size_t i = 0; i < AGENTS; i++) dialogue_add(&s->d[i], 10, i);
    atomic_store(&s->rig.backend->token_us, 20);
    for (size_t i = 0; i < AGENTS; i++) submit(s, i, (ask){.reply_tokens = 10000});
    for (size_t i = 0; i < AGENTS; i++) ask_await_tokens(&s->asks[i], 1);
    complete(s, 100, 0);
    for (size_t i = 0; i < AGENTS; i++) {
        CHECK(qw_engine_cancel(s->rig.engine, s->asks[i].id));
        CHECK(finish(s, i).preemptions == 0);
    }
}

/* --- Random crowds --- */

enum { CLIENTS = 7, CROWD_CONTEXT = 1500, ACTIONS = 250 };

typedef struct {
    dialogue d;
    ask ask;
    bool is_asking, may_be_cancelled;
} client;

static void finish_client(rig *r, client *c, uint64_t *seed) {
    bool keeps_reply = !c->ask.ahead && !c->ask.unmatchable && random_below(seed, 4) > 0;
    qw_outcome o = rig_finish(r, &c->ask, keeps_reply ? &c->d : NULL);
    CHECK(o.status == QW_OK ? o.generated_tokens == c->ask.reply_tokens
                            : o.status == QW_CANCELLED && c->may_be_cancelled);
    c->is_asking = false;
}

static void start_client(rig *r, client *c, const client *other, uint64_t *seed) {
    size_t kind = random_below(seed, 10);
    if (kind == 0 && other != c) {
        dialogue_free(&c->d);
        c->d = dialogue_copy(&other->d, qw_min(other->d.tokens.count, random_below(seed, 1200)));
    }
    if (c->d.tokens.count > CROWD_CONTEXT - 500) dialogue_free(&c->d);
    if (c->d.tokens.count == 0) dialogue_add_system(&c->d, 260, random_below(seed, 2));
    if (kind > 1)
        (kind % 2 ? dialogue_add : dialogue_add_human)(&c->d, 1 + random_below(seed, 250), *seed);
    bool ahead = random_below(seed, 12) == 0;
    c->ask = (ask){.reply_tokens = ahead ? 0 : 1 + random_below(seed, 100),
                   .unmatchable = random_below(seed, 8) == 0,
                   .calls_tool = random_below(seed, 8) == 0,
                   .ahead = ahead,
                   .transient = !ahead && random_below(seed, 8) == 0};
    CHECK(rig_submit(r, &c->d, &c->ask) == QW_OK);
    c->is_asking = true;
    c->may_be_cancelled = ahead;
}

static rig random_rig(memory_fs *fs, uint64_t *seed) {
    rig r = rig_make(fs);
    uint64_t bits = qw_random_next(seed);
    r.backend_options = (hash_options){.best_prefill = bits & 1 ? 32 : 512,
                                       .no_chains = bits & 2,
                                       .no_topk = bits & 4,
                                       .no_concurrent_copies = bits & 8,
                                       .no_sharing = (bits >> 12) % 4 == 0};
    qw_engine_config *config = &r.engine_config;
    config->drafting = (qw_drafting){bits & 16, bits & 32, bits & 64 ? 3 : 0};
    config->budget.max_sequences = 1 + random_below(seed, CLIENTS);
    config->budget.context = CROWD_CONTEXT;
    config->budget.token_bytes = (size_t)HASH_ROW_BYTES * (config->drafting.mtp ? 2 : 1);
    config->budget.limit_bytes = (CROWD_CONTEXT + HASH_PAGE_ROWS) * config->budget.token_bytes *
                                 (bits & 128 ? 1 : 1 + random_below(seed, 10));
    config->budget.system_root = bits & 256 ? NULL : "/absent";
    config->idle_seconds = bits & 512 ? 0.002 : 1000;
    config->deadline_seconds = bits & 1024 ? 0.002 : 0.03;
    r.store_config.limits.max_bytes = bits & 2048 ? QW_MIB : 0;
    return r;
}

static void meddle(rig *r, client *c, uint64_t *seed) {
    qw_error err;
    size_t opening = qw_min(c->d.tokens.count, 300);
    size_t kind = random_below(seed, 3);
    if (kind == 0) CHECK_OK(qw_store_clear(r->store, &err));
    if (kind == 1) qw_engine_forget(r->engine);
    if (kind == 2)
        CHECK_OK(qw_engine_forget_conversation(r->engine, c->d.tokens.items, opening,
                                               c->d.system_end, &err));
}

static void run_crowd(uint64_t seed) {
    memory_fs *fs = memory_fs_create();
    rig r = random_rig(fs, &seed);
    rig_start(&r);
    client clients[CLIENTS] = {0};
    for (size_t action = 0; action < ACTIONS; action++) {
        client *c = &clients[random_below(&seed, CLIENTS)];
        if (random_below(&seed, 40) == 0) meddle(&r, c, &seed);
        if (c->is_asking && random_below(&seed, 5) == 0) {
            qw_engine_cancel(r.engine, c->ask.id);
            c->may_be_cancelled = true;
        }
        if (c->is_asking) finish_client(&r, c, &seed);
        start_client(&r, c, &clients[random_below(&seed, CLIENTS)], &seed);
    }
    for (client *c = clients; c < clients + CLIENTS; c++) {
        if (c->is_asking) finish_client(&r, c, &seed);
        dialogue_free(&c->d);
    }
    size_t handles = (1 + QW_BUDGETED_SNAPSHOTS) * r.backend->base.seq_bytes;
    CHECK(atomic_load(&r.backend->most_bytes) <= r.engine_config.budget.limit_bytes + handles);
    CHECK(atomic_load(&r.backend->most_replies) <= r.engine_config.budget.max_sequences + 2);
    rig_stop(&r);
    CHECK(fs->open_files == 0 && memory_fs_count(fs, ".bad") == 0);
    memory_fs_free(fs);
}

static void random_crowds_get_their_solo_replies_within_the_budget(void **state) {
    size_t seeds = qw_env("QWARM_TEST_SEEDS") ? strtoul(qw_env("QWARM_TEST_SEEDS"), NULL, 10) : 6;
    for (uint64_t seed = 1; seed <= seeds; seed++) {
        print_message("seed %zu\n", (size_t)seed);
        run_crowd(seed);
    }
}

#define SCENE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        SCENE(alternating_conversations_read_nothing_back),
        SCENE(follow_ups_share_a_prefill_and_replies_a_batch),
        SCENE(sub_agents_share_an_opening_without_waiting_for_the_disk),
        SCENE(sub_agents_stay_live_in_the_memory_of_one_opening),
        SCENE(a_reply_goes_on_while_a_restore_waits_for_the_disk),
        SCENE(a_span_that_always_fails_ends_only_its_own_request),
        SCENE(a_lost_gpu_ends_every_request_and_flushes_the_queue),
        SCENE(typing_stays_warm_and_is_never_saved),
        SCENE(a_completion_waits_for_no_reply_and_displaces_none),
        cmocka_unit_test(random_crowds_get_their_solo_replies_within_the_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
