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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_live_conversation_wins_among_equals_and_a_much_cheaper_one_over_it),
        cmocka_unit_test(a_reply_is_left_to_finish_beside_an_equal),
        cmocka_unit_test(a_tool_result_is_awaited_briefly_and_never_past_a_deadline),
        cmocka_unit_test(preemption_takes_at_most_a_tenth_and_starves_nobody),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
