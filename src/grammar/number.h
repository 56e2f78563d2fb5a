/* number.h: a JSON number as it is written, and whether it can still end up within bounds. */
#pragma once
#include "base/common.h"

typedef struct {
    double low, high; /* Inclusive; infinite if absent. */
    bool whole;
} qw_bounds;

/* Starts zeroed. */
typedef struct {
    uint64_t mantissa; /* Wraps where no bounded number could go. */
    uint8_t phase, digits, decimals, exponent_digits;
    bool negative;
} qw_numeral;

/* False if no number goes on with this byte. The numeral is then of no further use. */
bool qw_numeral_add(qw_numeral *numeral, uint8_t byte);

/* Whether some continuation fits, and whether it fits as it stands. */
bool qw_numeral_may_fit(const qw_numeral *numeral, const qw_bounds *bounds);
bool qw_numeral_fits(const qw_numeral *numeral, const qw_bounds *bounds);
