#include "engine/sampler.h"
#include "support/check.h"

enum { SIZE = 6, USABLE = 5, DRAWS = 20000 };
static const qw_steering FREE = {QW_NO_TOKEN, QW_NO_TOKEN};
static const qw_sampling PLAIN = {.repetition_penalty = 1, .temperature = 1, .top_p = 1};

/* The last id is padding, and the likeliest of all. */
static qw_sample next(qw_sampler *sampler, qw_steering steering) {
    static const float WEIGHTS[SIZE] = {2, 8, 1, 5, 4, 20};
    float logits[SIZE];
    for (size_t i = 0; i < SIZE; i++) logits[i] = logf(WEIGHTS[i] / 1.5F);
    qw_sample sample;
    qw_error err;
    CHECK_OK(
        qw_sampler_next(sampler, &(qw_logit_row){logits, SIZE, USABLE}, steering, &sample, &err));
    return sample;
}

static void check_distribution(qw_sampling settings, qw_steering steering,
                               const double weights[USABLE]) {
    qw_sampler sampler = {.settings = settings};
    double counts[SIZE] = {0};
    double total = 0;
    for (size_t i = 0; i < DRAWS; i++) counts[next(&sampler, steering).chosen.token]++;
    for (size_t i = 0; i < USABLE; i++) total += weights[i];
    for (size_t i = 0; i < SIZE; i++) {
        double p = i < USABLE ? weights[i] / total : 0;
        CHECK_NEAR(counts[i], DRAWS * p, 4.5 * sqrt(DRAWS * p * (1 - p)));
    }
    qw_sampler_free(&sampler);
}

static void each_setting_gives_its_distribution(void **state) {
    qw_sampling s = PLAIN;
    check_distribution(s, FREE, (double[]){2, 8, 1, 5, 4});
    check_distribution(s, (qw_steering){QW_NO_TOKEN, 1}, (double[]){2, 0, 1, 5, 4});
    s.temperature = 0.5F;
    check_distribution(s, FREE, (double[]){4, 64, 1, 25, 16});
    s.temperature = 0;
    check_distribution(s, FREE, (double[]){0, 1, 0, 0, 0});
    s = PLAIN, s.top_k = 3;
    check_distribution(s, FREE, (double[]){0, 8, 0, 5, 4});
    s.top_p = 0.7F; /* Of the 17 that top-k left. */
    check_distribution(s, FREE, (double[]){0, 8, 0, 5, 0});
    s.top_k = 0;
    check_distribution(s, FREE, (double[]){0, 8, 0, 5, 4});
    s.top_p = 0;
    check_distribution(s, FREE, (double[]){0, 1, 0, 0, 0});
    s = PLAIN, s.min_p = 0.2F;
    check_distribution(s, FREE, (double[]){2, 8, 0, 5, 4});
}

static void check_greedy(qw_sampling settings, const char *want) {
    settings.temperature = 0;
    qw_sampler sampler = {.settings = settings};
    for (; *want; want++) CHECK(next(&sampler, FREE).chosen.token == *want - '0');
    qw_sampler_free(&sampler);
}

/* The logits of ids 1, 3, 4 and 0 are 1.67, 1.20, 0.98 and 0.29. */
static void penalties_look_back_over_the_reply(void **state) {
    qw_sampling s = PLAIN;
    s.presence_penalty = 0.6F;
    check_greedy(s, "13111");
    s = PLAIN, s.frequency_penalty = 0.4F;
    check_greedy(s, "113413");
    s = PLAIN, s.repetition_penalty = 2;
    check_greedy(s, "13411");
}

static void logprobs_are_the_models_own(void **state) {
    qw_sampler sampler = {
        .settings = {2, 1, 1, 0.3F, 1, 0.5F, 0.1F, 9}, .logprobs = true, .top_logprobs = 20};
    for (int round = 0; round < 2; round++) {
        qw_sample sample = next(&sampler, (qw_steering){3, QW_NO_TOKEN});
        CHECK(sample.chosen.token == 3 && sample.top_count == USABLE && sample.top[0].token == 1);
        CHECK_NEAR(sample.chosen.value, log(5.0 / 40), 1e-6);
        CHECK_NEAR(sample.top[0].value, log(8.0 / 40), 1e-6);
        CHECK(sample.top[1].value == sample.chosen.value);
    }
    qw_sampler_free(&sampler);
}

static void logits_that_are_not_finite_are_an_error(void **state) {
    for (size_t top_k = 0; top_k < 3; top_k++) {
        qw_sampler sampler = {.settings = PLAIN};
        sampler.settings.top_k = top_k;
        float logits[] = {1, 3, 2, top_k == 1 ? INFINITY : NAN};
        qw_sample sample;
        qw_error err;
        CHECK(qw_sampler_next(&sampler, &(qw_logit_row){logits, 4, 4}, FREE, &sample, &err) ==
              QW_CORRUPT);
        qw_sampler_free(&sampler);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_setting_gives_its_distribution),
        cmocka_unit_test(penalties_look_back_over_the_reply),
        cmocka_unit_test(logprobs_are_the_models_own),
        cmocka_unit_test(logits_that_are_not_finite_are_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
