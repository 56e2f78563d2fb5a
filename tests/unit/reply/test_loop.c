/* The detection of a reply that repeats itself. */
#include "reply/loop.h"
#include "support/check.h"

/* How many tokens pass before the loop is noticed. Every `flaw`th token is new. */
static size_t tokens_until_noticed(size_t opening, size_t period, size_t flaw) {
    enum { LONGEST = 10000 };
    qw_loop_watch watch = {0};
    qw_tokens tokens = {0};
    size_t found = 0;
    for (size_t i = 0; i < LONGEST && !found; i++) {
        QW_PUSH(&tokens, (qw_token)(i < opening || (i + 1) % flaw == 0 ? LONGEST + i : i % period));
        found = qw_loop_watch_step(&watch, &tokens);
    }
    CHECK(found == 0 || found == period);
    free(tokens.items);
    return found ? tokens.count : 0;
}

static void only_exact_and_long_loops_are_noticed(void **state) {
    CHECK(tokens_until_noticed(0, 1, SIZE_MAX) == 2048);
    CHECK(tokens_until_noticed(100, 37, SIZE_MAX) == 2148);
    CHECK(tokens_until_noticed(5, 1024, SIZE_MAX) == 5 + 8 * 1024);
    CHECK(tokens_until_noticed(0, 1025, SIZE_MAX) == 0);
    CHECK(tokens_until_noticed(0, 3, 2048) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(only_exact_and_long_loops_are_noticed)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
