/* What is saved, and where the next request resumes. */
#include <unistd.h>

#include "support/rig.h"

typedef struct {
    memory_fs *fs;
    rig rig;
    dialogue a, b;
} scene;

#define OPEN 0

/* Submits the first request, and holds the engine after `fed` tokens until the gate is moved. */
static void submit_and_hold(scene *s, const dialogue *d, ask *a, size_t fed) {
    rig_set_gate(&s->rig, fed);
    CHECK(rig_submit(&s->rig, d, a) == QW_OK);
    rig_await_gate(&s->rig);
}

/* Submits a request to an engine that is held, and lets that go on to `fed` tokens in all. */
static void submit_and_release(scene *s, const dialogue *d, ask *a, size_t fed) {
    CHECK(rig_submit(&s->rig, d, a) == QW_OK);
    rig_set_gate(&s->rig, fed);
}

/* Likewise for a short request, which must be answered by then. */
static void interpose(scene *s, size_t fed) {
    ask a = {.reply_tokens = 2};
    submit_and_release(s, &s->b, &a, fed);
    qw_outcome o = rig_finish(&s->rig, &a, NULL);
    CHECK(o.status == QW_OK && o.generated_tokens == 2);
}

static int set_up(void **state) {
    scene *s = *state = qw_alloc(1, sizeof *s);
    s->fs = memory_fs_create();
    s->rig = rig_make(s->fs);
    rig_start(&s->rig);
    return 0;
}

static int tear_down(void **state) {
    scene *s = *state;
    rig_stop(&s->rig);
    CHECK(s->fs->open_files == 0);
    memory_fs_free(s->fs);
    dialogue_free(&s->a);
    dialogue_free(&s->b);
    free(s);
    return 0;
}

static size_t count_kind(scene *s, qw_save_kind kind) {
    size_t count = 0;
    size_t found = 0;
    qw_store_flush(s->rig.store);
    qw_listing *all = qw_store_list(s->rig.store, &count);
    for (size_t i = 0; i < count; i++) found += all[i].about.kind == kind;
    free(all);
    return found;
}

/* The reply comes back in other tokens than it was sampled in. Its last token was never fed. */
static void a_follow_up_computes_only_what_is_new(void **state) {
    scene *s = *state;
    dialogue_add_human(&s->a, 500, 1);
    CHECK(rig_ask(&s->rig, &s->a, 30).cached_tokens == 0);
    for (int restart = 0; restart < 2; restart++) {
        if (restart) rig_restart(&s->rig);
        dialogue_add(&s->a, 10, 2);
        qw_outcome o = rig_ask(&s->rig, &s->a, 30);
        CHECK(o.origin == (restart ? QW_FROM_DISK : QW_FROM_TIP));
        CHECK(o.computed_tokens <= 2 + 10 + RIG_OPENING && !o.divergence.broke);
    }
}

static void a_retry_or_a_dropped_reply_resumes_at_the_undo_snapshot(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 430, 1);
    rig_probe(&s->rig, &s->a);
    qw_outcome o = rig_probe(&s->rig, &s->a);
    CHECK(o.origin == QW_FROM_UNDO && o.computed_tokens == RIG_OPENING);
    dialogue_add(&s->a, 7, 2);
    o = rig_probe(&s->rig, &s->a);
    CHECK(o.origin == QW_FROM_UNDO && o.computed_tokens == 7 + RIG_OPENING);
    CHECK(o.divergence.broke && o.divergence.token == 430 && o.divergence.known[0] == HASH_CONTROL);
    rig_restart(&s->rig);
    CHECK(rig_probe(&s->rig, &s->a).computed_tokens == RIG_OPENING);
}

static void a_control_token_differs_from_its_spelling(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 300, 1);
    s->a.tokens.items[100] = 0;
    rig_probe(&s->rig, &s->a);
    s->a.tokens.items[100] = HASH_CONTROL;
    qw_outcome o = rig_probe(&s->rig, &s->a);
    CHECK(o.cached_tokens == 0 && o.divergence.token == 100);
}

static void a_snapshot_must_end_on_a_boundary_of_the_prompt(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 100, 1);
    s->a.tokens.items[99] = 0;
    rig_probe(&s->rig, &s->a);
    s->a.tokens.items[99] = HASH_FIRST_PAIR; /* "aa", which starts as the "a" did. */
    CHECK(rig_probe(&s->rig, &s->a).cached_tokens == 0);
}

static void conversations_share_their_system_turn(void **state) {
    scene *s = *state;
    dialogue_add_system(&s->a, RIG_INTERVAL + 20,
                        1); /* Too near an interval's end to be saved too. */
    s->b = dialogue_copy(&s->a, s->a.tokens.count);
    dialogue_add_human(&s->a, 100, 2);
    dialogue_add_human(&s->b, 100, 3);
    rig_ask(&s->rig, &s->a, 5);
    qw_outcome o = rig_ask(&s->rig, &s->b, 5);
    CHECK(o.cached_tokens == s->a.system_end && o.save_kind == QW_SAVE_SYSTEM);
    CHECK(o.restored_bytes < 8 * QW_KIB); /* Only the snapshot: the rows were still there. */
}

static void the_second_prompt_to_diverge_leaves_a_checkpoint_for_the_third(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 350, 1);
    s->a.tokens.items[340] = HASH_NEWLINE;
    for (size_t i = 341; i < 350; i++) s->a.tokens.items[i] = 0;
    size_t cached[3];
    for (qw_token i = 0; i < 3; i++) {
        s->b = dialogue_copy(&s->a, 350);
        QW_PUSH(&s->b.tokens, i);
        dialogue_add(&s->b, 100, 5);
        cached[i] = rig_probe(&s->rig, &s->b).cached_tokens;
        dialogue_free(&s->b);
        rig_restart(&s->rig);
    }
    CHECK(cached[0] == 0 && cached[1] == RIG_INTERVAL && cached[2] == 341);
}

static void a_tool_loop_writes_each_row_once(void **state) {
    scene *s = *state;
    dialogue_add_human(&s->a, 100, 1);
    for (uint64_t step = 0; step < 40; step++) {
        rig_ask(&s->rig, &s->a, 10);
        dialogue_add(&s->a, 40, step);
    }
    qw_store_flush(s->rig.store);
    size_t fed = atomic_load(&s->rig.backend->fed);
    CHECK(rig_stored_rows(&s->rig) <= fed &&
          rig_stored_rows(&s->rig) + RIG_INTERVAL + RIG_MIN_GAIN > fed);
    CHECK(memory_fs_count(s->fs, ".snap") <= fed / RIG_INTERVAL + 3);
    CHECK(qw_store_get_stats(s->rig.store).written_bytes == memory_fs_used(s->fs));
}

static void a_switch_loses_less_than_the_least_gain(void **state) {
    scene *s = *state;
    dialogue *both[] = {&s->a, &s->b};
    for (uint64_t turn = 0; turn < 40; turn++) {
        dialogue *d = both[turn % 2];
        size_t more = 5 + turn * 7 % 90;
        dialogue_add(d, more, turn);
        /* The loss is in sampled tokens, and each is at most two of the prompt's. */
        CHECK(rig_ask(&s->rig, d, 4).computed_tokens < more + RIG_OPENING + RIG_MIN_GAIN + 16);
    }
}

static void a_reply_that_cannot_match_is_not_written(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 100, 1);
    ask a = {.reply_tokens = (size_t)3 * RIG_INTERVAL, .unmatchable = true};
    CHECK(rig_submit(&s->rig, &s->a, &a) == QW_OK);
    rig_finish(&s->rig, &a, NULL);
    rig_restart(&s->rig);
    CHECK(rig_stored_rows(&s->rig) == 100);
}

static void a_discarded_side_request_costs_the_conversation_nothing(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 180, 1);
    rig_ask(&s->rig, &s->a, 5);
    s->b = dialogue_copy(&s->a, s->a.tokens.count);
    dialogue_add_human(&s->b, 10, 2);
    rig_probe(&s->rig, &s->b);
    dialogue_add_human(&s->a, 10, 3);
    CHECK(rig_probe(&s->rig, &s->a).computed_tokens <= 2 + 10 + RIG_OPENING);
}

static void a_cancelled_prefill_is_kept(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 15000, 1);
    ask a = {.reply_tokens = 5};
    submit_and_hold(s, &s->a, &a, 300);
    CHECK(qw_engine_cancel(s->rig.engine, a.id));
    rig_set_gate(&s->rig, OPEN);
    qw_outcome o = rig_finish(&s->rig, &a, NULL);
    CHECK(o.status == QW_CANCELLED && o.cached_tokens == 0 &&
          !qw_engine_cancel(s->rig.engine, a.id));
    qw_engine_drain(s->rig.engine);
    CHECK(rig_stored_rows(&s->rig) + RIG_MIN_GAIN > o.computed_tokens);
    CHECK(rig_probe(&s->rig, &s->a).cached_tokens == o.computed_tokens);
}

static void an_idle_sequence_is_saved(void **state) {
    scene *s = *state;
    s->rig.engine_config.idle_seconds = 0.01;
    rig_restart(&s->rig);
    dialogue_add(&s->a, 10, 1);
    rig_ask(&s->rig, &s->a, 100);
    for (int i = 0; i < 10000 && count_kind(s, QW_SAVE_TIP) == 0; i++) usleep(1000);
    CHECK(count_kind(s, QW_SAVE_TIP) == 1);
    CHECK(rig_probe(&s->rig, &s->a).origin == QW_FROM_TIP);
}

static void a_short_request_passes_a_long_prefill_and_a_long_reply(void **state) {
    scene *s = *state;
    atomic_store(&s->rig.backend->token_us, 200);
    dialogue_add(&s->a, 4000, 1);
    dialogue_add(&s->b, 10, 2);
    ask slow = {.reply_tokens = 2500};
    submit_and_hold(s, &s->a, &slow, 100);
    interpose(s, 3900);
    CHECK(atomic_load(&s->rig.backend->fed) < 4000);
    rig_set_gate(&s->rig, 4200);
    ask_await_tokens(&slow, 100);
    interpose(s, OPEN);
    qw_outcome o = rig_finish(&s->rig, &slow, NULL);
    CHECK(o.status == QW_OK && o.preemptions == 2 && o.computed_tokens == 4000 + RIG_OPENING);
    CHECK(o.decode_steps == 2499 && count_kind(s, QW_SAVE_PARKED) == 0);
}

static void nothing_is_preempted_while_nothing_can_be_written(void **state) {
    scene *s = *state;
    rig_stop(&s->rig);
    s->fs->unplugged = true;
    rig_start(&s->rig);
    atomic_store(&s->rig.backend->token_us, 100);
    dialogue_add(&s->a, 3000, 1);
    dialogue_add(&s->b, 10, 2);
    ask slow = {.reply_tokens = 2};
    submit_and_hold(s, &s->a, &slow, 100);
    interpose(s, OPEN);
    CHECK(rig_finish(&s->rig, &slow, NULL).preemptions == 0);
}

static void agents_launched_together_compute_their_opening_once(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 950, 1); /* With no mark at its end. */
    s->a.tokens.items[949] = HASH_NEWLINE;
    ask asks[3] = {{.reply_tokens = 1}, {.reply_tokens = 1}, {.reply_tokens = 1}};
    for (qw_token i = 0; i < 3; i++) {
        s->b = dialogue_copy(&s->a, 950);
        QW_PUSH(&s->b.tokens, i);
        dialogue_add(&s->b, 60, 2);
        if (i == 0)
            submit_and_hold(s, &s->b, &asks[i], 1);
        else
            submit_and_release(s, &s->b, &asks[i], i == 2 ? OPEN : 1);
        dialogue_free(&s->b);
    }
    for (size_t i = 0; i < 3; i++) CHECK(rig_finish(&s->rig, &asks[i], NULL).status == QW_OK);
    CHECK(atomic_load(&s->rig.backend->fed) == 950 + 3 * (61 + RIG_OPENING));
}

static void work_ahead_yields_and_is_dropped_once_overtaken(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 8000, 1);
    dialogue_add(&s->b, 500, 2);
    ask ahead = {.ahead = true};
    submit_and_hold(s, &s->a, &ahead, 100);
    interpose(s, 1000);
    rig_await_gate(&s->rig);
    ask real = {.reply_tokens = 2};
    submit_and_release(s, &s->a, &real, OPEN);
    qw_outcome warmed = rig_finish(&s->rig, &ahead, NULL);
    CHECK(warmed.status == QW_CANCELLED && warmed.preemptions == 1);
    CHECK(rig_finish(&s->rig, &real, NULL).cached_tokens + RIG_MIN_GAIN > warmed.computed_tokens);
}

static void limits_refuse_at_once(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, RIG_CONTEXT - RIG_OPENING, 1);
    ask refused = {.reply_tokens = 1};
    CHECK(rig_submit(&s->rig, &s->a, &refused) == QW_OVERFLOW);
    s->a.tokens.count -= 3;
    ask clamped = {.reply_tokens = 100};
    CHECK(rig_submit(&s->rig, &s->a, &clamped) == QW_OK);
    CHECK(rig_finish(&s->rig, &clamped, NULL).generated_tokens == 3);

    atomic_store(&s->rig.backend->token_us, 1000);
    dialogue_add(&s->b, 10000, 2);
    ask *asks = qw_alloc(QW_MAX_WAITING + 2, sizeof *asks);
    for (size_t i = 0; i <= QW_MAX_WAITING + 1; i++) {
        asks[i].reply_tokens = 1;
        CHECK(rig_submit(&s->rig, &s->b, &asks[i]) == (i <= QW_MAX_WAITING ? QW_OK : QW_BUSY));
    }
    qw_engine_stop(s->rig.engine);
    for (size_t i = 0; i <= QW_MAX_WAITING; i++)
        CHECK(rig_finish(&s->rig, &asks[i], NULL).status == QW_UNAVAILABLE);
    free(asks);
}

static void another_namespace_shares_nothing(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 300, 1);
    rig_probe(&s->rig, &s->a);
    s->rig.store_config.namespaces[0].id.words[1]++; /* The seed of the hashes stays the same. */
    s->rig.backend_options.salt = 1;
    rig_restart(&s->rig);
    CHECK(rig_probe(&s->rig, &s->a).cached_tokens == 0);
}

/* As when another back end recomputes a segment whose file was lost. */
static void rows_with_other_rounding_never_mix_with_old_state(void **state) {
    scene *s = *state;
    dialogue_add(&s->a, 500, 1);
    rig_probe(&s->rig, &s->a);
    rig_stop(&s->rig);
    char *root = qw_strdup(memory_fs_file(s->fs, ".seg", 0)->path);
    CHECK(s->fs->fs.remove(&s->fs->fs, root) == 0);
    free(root);
    s->rig.backend_options.salt = 1;
    rig_start(&s->rig);
    s->b = dialogue_copy(&s->a, RIG_INTERVAL + 10);
    CHECK(rig_probe(&s->rig, &s->b).cached_tokens == 0);
    rig_restart(&s->rig);
    CHECK(rig_probe(&s->rig, &s->a).cached_tokens == RIG_INTERVAL + 10);
}

static void rounded_rows_are_never_written_again(void **state) {
    scene *s = *state;
    s->rig.engine_config.policy.kv_bits = 4;
    s->rig.unchecked = true;
    rig_restart(&s->rig);
    dialogue_add(&s->a, 500, 1);
    rig_ask(&s->rig, &s->a, 2);
    rig_restart(&s->rig);
    CHECK(memory_fs_used(s->fs) < (size_t)500 * 256 / 2 + 4 * (8 * QW_KIB));
    CHECK(rig_ask(&s->rig, &s->a, 2).cached_tokens >= 500);
    qw_error err;
    CHECK_OK(qw_store_clear(s->rig.store, &err));
    CHECK(rig_ask(&s->rig, &s->a, 2).cached_tokens == 0);
}

#define SCENE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        SCENE(a_follow_up_computes_only_what_is_new),
        SCENE(a_retry_or_a_dropped_reply_resumes_at_the_undo_snapshot),
        SCENE(a_control_token_differs_from_its_spelling),
        SCENE(a_snapshot_must_end_on_a_boundary_of_the_prompt),
        SCENE(conversations_share_their_system_turn),
        SCENE(the_second_prompt_to_diverge_leaves_a_checkpoint_for_the_third),
        SCENE(a_tool_loop_writes_each_row_once),
        SCENE(a_switch_loses_less_than_the_least_gain),
        SCENE(a_reply_that_cannot_match_is_not_written),
        SCENE(a_discarded_side_request_costs_the_conversation_nothing),
        SCENE(a_cancelled_prefill_is_kept),
        SCENE(an_idle_sequence_is_saved),
        SCENE(a_short_request_passes_a_long_prefill_and_a_long_reply),
        SCENE(nothing_is_preempted_while_nothing_can_be_written),
        SCENE(agents_launched_together_compute_their_opening_once),
        SCENE(work_ahead_yields_and_is_dropped_once_overtaken),
        SCENE(limits_refuse_at_once),
        SCENE(another_namespace_shares_nothing),
        SCENE(rows_with_other_rounding_never_mix_with_old_state),
        SCENE(rounded_rows_are_never_written_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
