/* check.h: cmocka, and the helpers that every unit test shares. */
#pragma once
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/memory.h"

/* cmocka's failures jump away, but it does not say so to the analyser. */
#define FAIL(...) (fail_msg_and_return(__VA_ARGS__), abort())
#define fail_msg_and_return(...)                                                                   \
    (print_error(__VA_ARGS__), print_error("\n"), _fail(__FILE__, __LINE__))

#define CHECK(condition) ((condition) ? (void)0 : FAIL("failed: %s", #condition))

/* Needs a qw_error called err. */
#define CHECK_OK(call) ((call) == QW_OK ? (void)0 : FAIL("%s: %s", #call, err.message))

/* Unlike assert_float_equal, this fails on NaN. */
#define CHECK_NEAR(got, want, tolerance)                                                           \
    (fabs((double)(got) - (double)(want)) <= (double)(tolerance)                                   \
         ? (void)0                                                                                 \
         : FAIL("%s is %.9g, not %.9g within %g", #got, (double)(got), (double)(want),             \
                (double)(tolerance)))

static inline size_t random_below(uint64_t *seed, size_t bound) {
    return qw_random_next(seed) % bound;
}

/* From -1 to 1. */
static inline float random_unit(uint64_t *seed) {
    return (float)(qw_random_next(seed) >> 40) * 0x1p-23F - 1;
}

/* The caller frees the result. */
static inline float *random_floats(size_t count, uint64_t seed) {
    float *values = qw_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = random_unit(&seed);
    return values;
}
