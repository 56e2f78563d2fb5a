#include "engine/sampler.h"
#include "support/check.h"

enum { SIZE = 6, USABLE = 5, DRAWS = 20000 };
static const qw_steering FREE = {QW_NO_TOKEN};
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
        CHECK_NEAR(counts[i], (double)DRAWS * p, 4.5 * sqrt((double)DRAWS * p * (1 - p)));
    }
    qw_sampler_free(&sampler);
}

static void each_setting_gives_its_distribution(void **state) {
    qw_sampling s = PLAIN;
    check_distribution(s, FREE, (double[]){2, 8, 1, 5, 4});
    check_distribution(s, (qw_steering){QW_NO_TOKEN, .bans = {1, 4}, .ban_count = 2},
                       (double[]){2, 0, 1, 5, 0});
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
        qw_sample sample = next(&sampler, (qw_steering){3});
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

enum { WIDE = 200 };

/* Coarse values, so that there are ties. The list has those above a random level. */
static void draw_row(uint64_t *seed, float *logits, qw_topk *list) {
    float level = 3 * random_unit(seed);
    double total = 0;
    list->count = 0;
    for (size_t i = WIDE; i-- > 0;) {
        logits[i] = roundf(16 * random_unit(seed)) / 4;
        total += exp((double)logits[i]);
        if (logits[i] > level) list->best[list->count++] = (qw_scored){(qw_token)i, logits[i]};
    }
    list->normalizer = (float)log(total);
}

static qw_sampler draw_sampler(uint64_t *seed) {
    static const float PENALTIES[] = {0, 0, 0, 0.4F, 1.5F, 6, -0.5F};
    qw_sampler s = {.settings = {.seed = qw_random_next(seed)}, .logprobs = random_below(seed, 2)};
    s.top_logprobs = random_below(seed, QW_MAX_TOP_LOGPROBS + 1);
    s.settings.repetition_penalty = 1 + PENALTIES[random_below(seed, QW_COUNT(PENALTIES))];
    s.settings.presence_penalty = PENALTIES[random_below(seed, QW_COUNT(PENALTIES))];
    s.settings.frequency_penalty = PENALTIES[random_below(seed, QW_COUNT(PENALTIES))];
    s.settings.temperature = (float)random_below(seed, 4) * 0.6F;
    s.settings.top_k = random_below(seed, 5) * 10;
    s.settings.top_p = random_below(seed, 2) ? 1 : 0.8F;
    s.settings.min_p = random_below(seed, 2) ? 0 : 0.2F;
    return s;
}

static void check_same_sample(const qw_sample *got, const qw_sample *want, bool logprobs) {
    CHECK(got->chosen.token == want->chosen.token && got->top_count == want->top_count);
    if (logprobs) CHECK_NEAR(got->chosen.value, want->chosen.value, 1e-5);
    for (size_t i = 0; i < got->top_count; i++) {
        CHECK(got->top[i].token == want->top[i].token);
        CHECK_NEAR(got->top[i].value, want->top[i].value, 1e-5);
    }
}

static void a_topk_gives_the_rows_own_draw_or_declines(void **state) {
    enum { REPLIES = 300, LENGTH = 60 };
    qw_token holes[] = {7, 90};
    qw_error err;
    uint64_t seed = 1;
    size_t decided = 0;
    for (size_t reply = 0; reply < REPLIES; reply++) {
        qw_sampler whole = draw_sampler(&seed);
        qw_sampler listed = whole;
        for (size_t i = 0; i < LENGTH; i++) {
            float logits[2][WIDE];
            qw_topk list;
            draw_row(&seed, logits[0], &list);
            memcpy(logits[1], logits[0], sizeof logits[0]);
            qw_logit_row row = {logits[0], WIDE, WIDE - 20, {holes, QW_COUNT(holes)}};
            qw_steering steering = FREE;
            if (i % 5 == 0) steering.forced = 10 + (qw_token)random_below(&seed, 70);
            while (steering.ban_count < i % 3 * 2)
                steering.bans[steering.ban_count++] = (qw_token)random_below(&seed, WIDE);
            qw_sample got;
            qw_sample want;
            CHECK_OK(qw_sampler_next(&whole, &row, steering, &want, &err));
            row.values = logits[1];
            if (qw_sampler_next_among(&listed, &row, &list, steering, &got))
                decided++;
            else
                CHECK_OK(qw_sampler_next(&listed, &row, steering, &got, &err));
            check_same_sample(&got, &want, whole.logprobs);
        }
        qw_sampler_free(&whole);
        qw_sampler_free(&listed);
    }
    CHECK(decided > REPLIES * LENGTH / 3 && decided < REPLIES * LENGTH * 3 / 4);
}

static bool is_in_set(void *bits, qw_token token) {
    return ((const uint64_t *)bits)[token / 64] >> token % 64 & 1;
}

static const uint64_t *whole_set(void *bits) {
    return bits;
}

/* Against a row whose masked logits are minus infinity. */
static void a_mask_gives_the_draw_among_its_tokens(void **state) {
    enum { DRAWS_WITH_MASKS = 20000 };
    qw_error err;
    uint64_t seed = 2;
    size_t decided_by_few = 0;
    for (size_t i = 0; i < DRAWS_WITH_MASKS; i++) {
        float logits[2][WIDE];
        qw_topk list;
        draw_row(&seed, logits[0], &list);
        uint64_t bits[(WIDE + 63) / 64] = {0};
        size_t one_in = (size_t)1 << random_below(&seed, 7);
        size_t listed = 0;
        for (size_t t = 0; t < WIDE; t++) {
            bool allowed = t == i % WIDE || random_below(&seed, one_in) == 0;
            bits[t / 64] |= (uint64_t)allowed << t % 64;
            logits[1][t] = allowed ? logits[0][t] : -INFINITY;
        }
        for (size_t t = 0; t < list.count; t++) listed += is_in_set(bits, list.best[t].token);
        qw_mask mask = {is_in_set, whole_set, bits, .is_broad = i % 2};
        qw_steering steering = {QW_NO_TOKEN, &mask};
        qw_sampler plain = draw_sampler(&seed);
        qw_sampler masked = plain;
        qw_sampler few = plain;
        qw_logit_row row = {logits[0], WIDE, WIDE};
        qw_sample want;
        qw_sample got;
        CHECK_OK(
            qw_sampler_next(&plain, &(qw_logit_row){logits[1], WIDE, WIDE}, FREE, &want, &err));
        CHECK_OK(qw_sampler_next(&masked, &row, steering, &got, &err));
        CHECK(got.chosen.token == want.chosen.token);
        if (qw_sampler_next_among(&few, &row, &list, steering, &got)) {
            CHECK(got.chosen.token == want.chosen.token);
            decided_by_few += few.settings.temperature > 0 && listed < few.settings.top_k;
        }
        qw_sampler_free(&plain);
        qw_sampler_free(&masked);
        qw_sampler_free(&few);
    }
    CHECK(decided_by_few > DRAWS_WITH_MASKS / 50);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_setting_gives_its_distribution),
        cmocka_unit_test(penalties_look_back_over_the_reply),
        cmocka_unit_test(logprobs_are_the_models_own),
        cmocka_unit_test(a_topk_gives_the_rows_own_draw_or_declines),
        cmocka_unit_test(a_mask_gives_the_draw_among_its_tokens),
        cmocka_unit_test(logits_that_are_not_finite_are_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
