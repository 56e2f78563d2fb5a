/* Lookup against a plain search, and the drafter's policy under given costs. */
#include <stdlib.h>

#include "engine/drafter.h"
#include "support/check.h"

enum { TEXT = 2000, MOST = 15 };

static qw_match search_plainly(const qw_token *tokens, size_t count) {
    qw_match best = {0};
    for (size_t source = 2; source < count; source++) {
        size_t length = 0;
        while (length < source && length < QW_LONGEST_MATCH &&
               tokens[source - 1 - length] == tokens[count - 1 - length])
            length++;
        if (length >= 2 && length >= best.length) best = (qw_match){source, length};
    }
    return best;
}

static size_t count_last_pair(const qw_token *tokens, size_t count) {
    size_t found = 0;
    for (size_t i = 2; i < count; i++)
        found += tokens[i - 2] == tokens[count - 2] && tokens[i - 1] == tokens[count - 1];
    return found;
}

static void lookup_finds_a_copy_far_back_among_common_pairs(void **state) {
    enum { DEPTH = 200000, ORIGIN = 1000 };
    uint64_t seed = 1;
    qw_token *tokens = qw_alloc(DEPTH, sizeof *tokens);
    for (size_t i = 0; i < DEPTH; i++) tokens[i] = (qw_token)random_below(&seed, 20);
    memcpy(tokens + DEPTH - 10, tokens + ORIGIN - 10, 10 * sizeof *tokens);
    qw_ngram_index index = {0};
    qw_match match = qw_find_match(&index, tokens, DEPTH, (qw_match){0});
    CHECK(count_last_pair(tokens, DEPTH) > 100 && match.source == ORIGIN && match.length >= 10);
    qw_ngram_index_free(&index);
    free(tokens);
}

static void lookup_finds_the_latest_longest_match(void **state) {
    for (uint64_t seed = 0; seed < 40; seed++) {
        uint64_t random = seed;
        qw_token tokens[400];
        qw_ngram_index index = {0};
        for (size_t count = 0; count < QW_COUNT(tokens); count++) {
            qw_match want = search_plainly(tokens, count);
            qw_match got = qw_find_match(&index, tokens, count, (qw_match){0});
            CHECK((got.length == want.length && got.source == want.source) ||
                  (count_last_pair(tokens, count) > 20 && got.length >= 2));
            CHECK(!memcmp(tokens + got.source - got.length, tokens + count - got.length,
                          got.length * sizeof *tokens));
            tokens[count] = (qw_token)random_below(&random, 1 + seed);
        }
        qw_ngram_index_free(&index);
    }
    qw_token guess[5];
    qw_match_guess((qw_match){2, 2}, (qw_token[]){1, 2, 1, 2}, 4, guess, 5);
    CHECK(guess[0] == 1 && guess[3] == 2 && guess[4] == 1);
}

typedef struct {
    double verify_cost, mtp_cost; /* In steps, for each token. */
    size_t mtp_percent;           /* Of its guesses that are right. */
} machine;

/* Writes the second half of the text, and returns the tokens for each step's worth of time. */
static double speed_of(qw_drafter *d, qw_token *text, machine m) {
    double seconds = 0;
    uint64_t seed = 1;
    qw_lookup_state lookup = qw_lookup_state_make();
    qw_drafter_forget_times(d);
    for (size_t count = TEXT / 2; count < TEXT;) {
        qw_draft_plan plan = qw_drafter_plan(d, &lookup, &(qw_tokens){text, count}, 1,
                                             qw_min(MOST, TEXT - 1 - count));
        bool mtp = plan.source == QW_BY_MTP;
        qw_token guess[MOST];
        if (!mtp) qw_match_guess(lookup.match, text, count, guess, plan.tokens);
        size_t right = 0;
        while (right < plan.tokens && (mtp ? random_below(&seed, 100) < m.mtp_percent
                                           : guess[right] == text[count + right]))
            right++;
        for (size_t i = 0; i <= right; i++) qw_lookup_note_token(&lookup, text, ++count);
        double guessing = mtp ? (double)plan.tokens * m.mtp_cost : 0;
        double pass = 1 + (double)plan.tokens * m.verify_cost;
        qw_drafter_note_accepted(d, plan, right);
        qw_drafter_note_timing(
            d, (qw_decode_timing){1, plan.tokens, mtp ? plan.tokens : 0, guessing, pass});
        seconds += guessing + pass;
    }
    qw_lookup_state_free(&lookup);
    return (double)TEXT / 2.0 / seconds;
}

static void write_text(qw_token *text, size_t words, size_t copied_percent) {
    uint64_t seed = 3;
    for (size_t i = 0; i < TEXT; i++)
        text[i] = i >= TEXT / 2 && random_below(&seed, 100) < copied_percent
                      ? text[i - TEXT / 2]
                      : (qw_token)random_below(&seed, words);
}

static void lookup_gains_on_copies_and_backs_off_elsewhere(void **state) {
    qw_token text[TEXT];
    qw_drafter d = qw_drafter_make((qw_drafting){.lookup = true});
    write_text(text, 1000, 98);
    CHECK(speed_of(&d, text, (machine){0.1}) > 4);
    CHECK(speed_of(&d, text, (machine){1.2}) > 0.95); /* A pass costs more than its steps. */
    CHECK(speed_of(&d, text, (machine){0.1}) > 1);
    CHECK(speed_of(&d, text, (machine){0.1}) > 4);
    write_text(text, 4, 0); /* Matches everywhere, and they mean nothing. */
    CHECK(speed_of(&d, text, (machine){0.25}) > 0.97);
}

static void mtp_gains_while_it_is_right(void **state) {
    qw_token text[TEXT];
    qw_drafter d = qw_drafter_make((qw_drafting){.lookup = true, .mtp = true});
    write_text(text, 1000, 0);
    CHECK(speed_of(&d, text, (machine){0.1, 0.1, 80}) > 1.7);
    CHECK(speed_of(&d, text, (machine){0.2, 0.4, 0}) > 0.97);
    CHECK(speed_of(&d, text, (machine){0.1, 0.1, 80}) > 1.5);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lookup_finds_the_latest_longest_match),
        cmocka_unit_test(lookup_finds_a_copy_far_back_among_common_pairs),
        cmocka_unit_test(lookup_gains_on_copies_and_backs_off_elsewhere),
        cmocka_unit_test(mtp_gains_while_it_is_right),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
