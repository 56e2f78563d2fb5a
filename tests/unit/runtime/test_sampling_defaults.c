/* Sampling defaults: the model cards' rows, and what overrides them. */
#include "chat/sampling.h"
#include "model/random.h"
#include "support/check.h"

static qw_sampling stating(float temperature, float top_p, size_t top_k) {
    qw_sampling s = QW_SAMPLING_UNSET;
    s.temperature = temperature;
    s.top_p = top_p;
    s.top_k = top_k;
    return s;
}

static qw_sampling_defaults defaults(const char *model, qw_sampling files, qw_sampling flags) {
    qw_shape shape;
    qw_source *source = NULL;
    qw_error err;
    CHECK_OK(qw_random_model(model, &shape, &source, &err));
    source->close(source);
    return qw_sampling_defaults_of(&shape, files, flags);
}

static bool is(qw_sampling s, float temperature, float top_p, size_t top_k, float presence) {
    return s.temperature == temperature && s.top_p == top_p && s.top_k == top_k &&
           s.presence_penalty == presence && s.min_p == 0 && s.repetition_penalty == 1 &&
           s.frequency_penalty == 0;
}

static void each_size_gets_its_cards_rows(void **state) {
    static const char *const MODELS[] = {"0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B"};
    for (size_t i = 0; i < QW_COUNT(MODELS); i++) {
        qw_sampling_defaults d = defaults(MODELS[i], QW_SAMPLING_UNSET, QW_SAMPLING_UNSET);
        CHECK(is(d.thinking, 0.6F, 0.95F, 20, 0) && is(d.raw, 0.6F, 0.95F, 20, 0));
        CHECK(i < 2 ? is(d.non_thinking, 1, 1, 20, 2) : is(d.non_thinking, 0.7F, 0.8F, 20, 1.5F));
    }
}

static void a_file_that_repeats_a_row_sets_only_that_mode(void **state) {
    qw_sampling_defaults d = defaults("27B", stating(1, 0.95F, 20), QW_SAMPLING_UNSET);
    CHECK(is(d.thinking, 1, 0.95F, 20, 0) && is(d.non_thinking, 0.7F, 0.8F, 20, 1.5F));
    d = defaults("2B", stating(0.7F, 0.8F, 20), QW_SAMPLING_UNSET);
    CHECK(is(d.thinking, 0.6F, 0.95F, 20, 0) && is(d.non_thinking, 0.7F, 0.8F, 20, 2));
}

static void other_files_and_flags_set_both_modes(void **state) {
    qw_sampling_defaults d = defaults("27B", stating(0.3F, NAN, 5), stating(NAN, NAN, 0));
    CHECK(is(d.thinking, 0.3F, 0.95F, 0, 0) && is(d.non_thinking, 0.3F, 0.8F, 0, 1.5F));
}

static void another_family_has_one_mode(void **state) {
    qw_sampling_defaults d = qw_sampling_defaults_of(&(qw_shape){.family = QW_FAMILY_LLAMA},
                                                     QW_SAMPLING_UNSET, QW_SAMPLING_UNSET);
    CHECK(is(d.thinking, 0.6F, 1, 0, 0) && is(d.non_thinking, 0.6F, 1, 0, 0));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_size_gets_its_cards_rows),
        cmocka_unit_test(a_file_that_repeats_a_row_sets_only_that_mode),
        cmocka_unit_test(other_files_and_flags_set_both_modes),
        cmocka_unit_test(another_family_has_one_mode),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
