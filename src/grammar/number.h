/* number.h: a JSON number as it is being written, and whether it can still end up within bounds. */
#pragma once
#include "base/common.h"

enum { QW_MAX_DIVISORS = 4 };

/* A value of multipleOf: `units` / 10^`decimals`. */
typedef struct {
    uint64_t units;
    uint8_t decimals;
    bool excluded; /* The number must not be a multiple of it. */
} qw_divisor;

/* False unless the value is positive, with at most 15 digits and 14 decimal places. */
bool qw_divisor_of(double value, qw_divisor *out);

typedef struct {
    double low, high; /* Inclusive; infinite if absent. */
    bool whole;
    uint8_t divisor_count;
    qw_divisor divisors[QW_MAX_DIVISORS];
} qw_bounds;

/* Narrows `bounds` to what also fits `other`. False if there are too many divisors. */
bool qw_bounds_intersect(qw_bounds *bounds, const qw_bounds *other);

/* Whether a number that is given, with its JSON spelling, fits. */
bool qw_bounds_hold(const qw_bounds *bounds, double value, qw_str spelling);

/* How many numbers fit at least, or `cap` if more do. Takes time in proportion to `cap`. */
size_t qw_bounds_count(const qw_bounds *bounds, size_t cap);

/* Starts zeroed, but for `is_exact`. */
typedef struct {
    uint64_t mantissa; /* Wraps where no exact number could go. */
    uint8_t phase, digits, decimals, exponent_digits;
    bool negative;
    bool is_exact; /* Its value is needed, so it is spelled like a number with bounds. */
} qw_numeral;

/* False if no number goes on with this byte. The numeral is then of no further use. */
bool qw_numeral_add(qw_numeral *numeral, uint8_t byte);

/* Whether some continuation fits, and whether it fits as it stands. */
bool qw_numeral_may_fit(const qw_numeral *numeral, const qw_bounds *bounds);
bool qw_numeral_fits(const qw_numeral *numeral, const qw_bounds *bounds);

/* Of an exact numeral that fits. */
double qw_numeral_value(const qw_numeral *numeral);
