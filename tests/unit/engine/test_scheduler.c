/* The scheduling policy, in simulated time. */
#include "engine/scheduler.h"
#include "support/check.h"

#define DEADLINE 30.0
#define STEP 0.1

static void the_live_conversation_wins_among_equals_and_a_much_cheaper_one_over_it(void **state) {
    qw_schedule s = {.deadline = DEADLINE};
    qw_candidate waiting[] = {{0, 2, false}, {1, 1.5, false}, {2, 3, true}, {3, 0.1, false}};
    CHECK(qw_schedule_pick(&s, (qw_candidates){waiting, 2}, 5) == 0);
    CHECK(qw_schedule_pick(&s, (qw_candidates){waiting, 3}, 5) == 2);
    CHECK(qw_schedule_pick(&s, (qw_candidates){waiting, 4}, 5) == 3);
    CHECK(qw_schedule_pick(&s, (qw_candidates){waiting, 4}, DEADLINE) == 0);
}

static void a_reply_is_left_to_finish_beside_an_equal(void **state) {
    qw_schedule s = {.deadline = DEADLINE};
    qw_candidate equal = {0, 10, false};
    for (int step = 0; step < 290; step++)
        CHECK(!qw_schedule_preempts(&s, (qw_candidates){&equal, 1}, STEP, 20, 0.1, step * STEP));
    CHECK(qw_schedule_preempts(&s, (qw_candidates){&equal, 1}, STEP, 20, 0.1, DEADLINE));
}

static void a_tool_result_is_awaited_briefly_and_never_past_a_deadline(void **state) {
    qw_schedule s = {.deadline = DEADLINE};
    qw_candidate waiting[] = {{0, 1, false}, {5, 1, true}};
    CHECK_NEAR(qw_schedule_linger_until(&s, (qw_candidates){waiting, 1}, 5, 1), 6, 0.1);
    CHECK_NEAR(qw_schedule_linger_until(&s, (qw_candidates){waiting, 1}, 5, 100), 7, 0);
    CHECK_NEAR(qw_schedule_linger_until(&s, (qw_candidates){waiting, 1}, 29.5, 100), DEADLINE, 0);
    CHECK_NEAR(qw_schedule_linger_until(&s, (qw_candidates){0}, 5, 1), 5 + DEADLINE, 0);
    CHECK(qw_schedule_linger_until(&s, (qw_candidates){waiting, 2}, 5, 1) <= 5);
}

typedef struct {
    double longs_done_at, switching, worst_short_wait;
} history;

/* Three long requests, and a short one that comes again `gap` seconds after each answer. */
static history simulate(double switch_cost, double gap) {
    enum { SHORT = 3, JOBS = 4 };
    qw_schedule s = {.deadline = DEADLINE};
    qw_candidate jobs[JOBS] = {{0, 100, false}, {0, 100, false}, {0, 100, false}, {1, 0.5, false}};
    history h = {0};
    size_t running = JOBS;
    double now = 0;
    while (jobs[0].cost > 0 || jobs[1].cost > 0 || jobs[2].cost > 0) {
        qw_candidate waiting[JOBS];
        size_t ids[JOBS];
        size_t count = 0;
        for (size_t i = 0; i < JOBS; i++)
            if (i != running && jobs[i].cost > 0 && jobs[i].waiting_since <= now)
                waiting[count] = jobs[ids[count] = i], count++;
        qw_candidates others = {waiting, count};
        if (running == JOBS ||
            qw_schedule_preempts(&s, others, STEP, jobs[running].cost, switch_cost, now)) {
            if (running < JOBS) {
                h.switching += switch_cost;
                jobs[running].waiting_since = now += switch_cost;
            }
            running = ids[qw_schedule_pick(&s, others, now)];
            if (running == SHORT)
                h.worst_short_wait = fmax(h.worst_short_wait, now - jobs[SHORT].waiting_since);
        }
        now += STEP;
        CHECK(now < 10000);
        if ((jobs[running].cost -= STEP) > 0) continue;
        if (running == SHORT) jobs[SHORT] = (qw_candidate){now + gap, 0.5, false};
        running = JOBS;
    }
    h.longs_done_at = now;
    return h;
}

static void preemption_takes_at_most_a_tenth_and_starves_nobody(void **state) {
    static const double COSTS[] = {0.01, 0.5, 4};
    for (size_t i = 0; i < QW_COUNT(COSTS); i++) {
        history busy = simulate(COSTS[i], 0);
        history calm = simulate(COSTS[i], 10);
        CHECK(busy.switching <= 0.1 * busy.longs_done_at &&
              calm.switching <= 0.1 * calm.longs_done_at);
        CHECK(busy.longs_done_at < 600 && calm.longs_done_at < 360);
        CHECK(calm.worst_short_wait < DEADLINE / 2 + 25 * COSTS[i]);
    }
}

/* A pass reads the weights once, and then pays for each token and for its attention. */
typedef struct {
    double read_seconds, token_seconds, decode_seconds;
    qw_batch_limits limits;
    qw_batch_costs costs;
} device;

static const device H100_35B = {0.012, 16e-6, 0.0011, {512, 8192, 8, 16}};
static const device H100_122B = {0.030, 40e-6, 0.0024, {512, 8192, 8, 16}};

/* Returns the seconds that the next batch took. */
static double run_batch(device *d, qw_runnable *jobs, size_t count, double now) {
    size_t tokens[9];
    qw_plan_batch(jobs, count, d->limits, d->costs, false, now, tokens);
    qw_batch_timing t = {0};
    for (size_t i = 0; i < count; i++) {
        qw_runnable *job = &jobs[i];
        if (tokens[i] == 0) continue;
        job->served_at = now;
        t.replies += job->prompt_left == 0;
        job->has_just_begun = job->prompt_left == tokens[i];
        if (job->prompt_left == 0) continue;
        t.seconds += (double)tokens[i] * d->token_seconds * (1 + (double)job->depth / 50000);
        t.prompt_tokens += tokens[i];
        t.depth = job->depth;
        job->depth += tokens[i];
        job->most_tokens = job->prompt_left -= tokens[i];
    }
    t.seconds += (t.prompt_tokens ? d->read_seconds : 0) + (t.replies ? d->decode_seconds : 0);
    d->costs = qw_update_batch_costs(d->costs, d->limits, t);
    return t.seconds;
}

static size_t passes_alone(device *d, size_t prompt) {
    qw_runnable job = {prompt, prompt};
    size_t passes = 0;
    for (; job.prompt_left > 0; passes++) run_batch(d, &job, 1, 0);
    return passes;
}

static void a_prompt_alone_runs_in_whole_passes_and_beside_a_reply_in_short_ones(void **state) {
    for (int large = 0; large < 2; large++) {
        device d = large ? H100_122B : H100_35B;
        passes_alone(&d, 8000);
        for (int follow_up = 0; follow_up < 5; follow_up++) passes_alone(&d, 60);
        CHECK(passes_alone(&d, 8000) == 1);
        qw_runnable jobs[] = {{0}, {100000, 100000}};
        double now = 0;
        while (jobs[1].prompt_left > 0) {
            double seconds = run_batch(&d, jobs, 2, now);
            CHECK(jobs[0].served_at == now && seconds < 0.12);
            now += seconds;
        }
        double alone = 100000 * 2 * d.token_seconds;
        CHECK(now < (large ? 2 : 1.45) * alone);
    }
}

/* A desktop's bus takes 2.5 s for the experts, however few tokens a pass has. */
static void passes_stay_long_while_weights_stream(void **state) {
    device d = {2.5, 150e-6, 0.03, {4096, 8192, 8, 16, 2.5}};
    CHECK(passes_alone(&d, 40000) <= 7);
    for (int follow_up = 0; follow_up < 5; follow_up++) passes_alone(&d, 60);
    CHECK(passes_alone(&d, 8000) == 1);
}

static void the_follow_ups_of_eight_agents_take_two_passes(void **state) {
    device d = H100_35B;
    passes_alone(&d, 16000);
    qw_runnable jobs[8];
    for (size_t i = 0; i < 8; i++) jobs[i] = (qw_runnable){900, 900, 16000};
    run_batch(&d, jobs, 1, 0);
    run_batch(&d, jobs, 8, 0);
    for (size_t i = 0; i < 8; i++) CHECK(jobs[i].prompt_left == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_alone_runs_in_whole_passes_and_beside_a_reply_in_short_ones),
        cmocka_unit_test(passes_stay_long_while_weights_stream),
        cmocka_unit_test(the_follow_ups_of_eight_agents_take_two_passes),
        cmocka_unit_test(the_live_conversation_wins_among_equals_and_a_much_cheaper_one_over_it),
        cmocka_unit_test(a_reply_is_left_to_finish_beside_an_equal),
        cmocka_unit_test(a_tool_result_is_awaited_briefly_and_never_past_a_deadline),
        cmocka_unit_test(preemption_takes_at_most_a_tenth_and_starves_nobody),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
