/* Stands in for cmocka where there is only libc, as under an emulator. It has what check.h and the
 * core's tests use. The first failure ends the program. */
#pragma once
#include <stdio.h>
#include <stdlib.h>

struct CMUnitTest {
    const char *name;
    void (*run)(void **state);
    void *state;
};

#define cmocka_unit_test_prestate(function, state)                                                 \
    { #function, function, state }
#define cmocka_unit_test(function) cmocka_unit_test_prestate(function, NULL)

#define print_message(...) printf(__VA_ARGS__)
#define print_error(...) fprintf(stderr, __VA_ARGS__)
#define cmocka_set_test_filter(pattern) ((void)(pattern)) /* Every test runs. */
#define _fail(file, line) (print_error("%s:%d: failed\n", file, line), exit(1))

static inline int run_each_test(const struct CMUnitTest *tests, size_t count) {
    for (size_t i = 0; i < count; i++) {
        void *state = tests[i].state;
        printf("%s\n", tests[i].name);
        fflush(stdout);
        tests[i].run(&state);
    }
    return 0;
}

/* There are no group fixtures: both must be NULL. */
#define cmocka_run_group_tests(tests, setup, teardown)                                             \
    run_each_test(tests, sizeof(tests) / sizeof *(tests))
