#include "grammar/number.h"

#include <math.h>

enum { START, SIGN, ZERO, WHOLE, POINT, FRACTION, MARK, MARK_SIGN, EXPONENT };

enum {
    /* Together these keep every number finite as a double. */
    MAX_DIGITS = 32,
    MAX_EXPONENT_DIGITS = 2,
    /* A bounded number has no exponent. Its digits fit 64 bits or, with a point, a double, so that
     * one division gives the very value that the client will read. */
    BOUNDED_WHOLE_DIGITS = 19,
    BOUNDED_DIGITS = 15,
};

static bool add_digit(qw_numeral *n, unsigned digit) {
    if (n->phase >= MARK) {
        n->phase = EXPONENT;
        return ++n->exponent_digits <= MAX_EXPONENT_DIGITS;
    }
    if (n->phase == ZERO) return false;
    n->phase = n->phase >= POINT ? FRACTION : n->phase == WHOLE || digit > 0 ? WHOLE : ZERO;
    n->decimals = (uint8_t)(n->decimals + (n->phase == FRACTION));
    n->mantissa = n->mantissa * 10 + digit;
    return ++n->digits <= MAX_DIGITS;
}

bool qw_numeral_add(qw_numeral *n, uint8_t byte) {
    if (byte >= '0' && byte <= '9') return add_digit(n, byte - (unsigned)'0');
    bool is_whole = n->phase == ZERO || n->phase == WHOLE;
    if (byte == '-' && n->phase == START) {
        n->phase = SIGN;
        n->negative = true;
    } else if (byte == '.' && is_whole && n->digits < MAX_DIGITS) {
        n->phase = POINT;
    } else if ((byte == 'e' || byte == 'E') && (is_whole || n->phase == FRACTION)) {
        n->phase = MARK;
    } else if ((byte == '-' || byte == '+') && n->phase == MARK) {
        n->phase = MARK_SIGN;
    } else {
        return false;
    }
    return true;
}

static uint64_t power_of_ten(unsigned exponent) {
    static const double POWERS[BOUNDED_WHOLE_DIGITS] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,
                                                        1e7,  1e8,  1e9,  1e10, 1e11, 1e12, 1e13,
                                                        1e14, 1e15, 1e16, 1e17, 1e18};
    return (uint64_t)POWERS[exponent];
}

/* Whether one of first / scale, (first + 1) / scale, ..., last / scale lies in [low, high]. */
static bool hits(uint64_t first, uint64_t last, double scale, double low, double high) {
    if ((double)last / scale < low) return false;
    while ((double)first / scale < low) {
        uint64_t middle = first + (last - first) / 2;
        if ((double)middle / scale < low)
            first = middle + 1;
        else
            last = middle;
    }
    return (double)first / scale <= high;
}

static bool is_bounded(const qw_bounds *b) {
    return isfinite(b->low) || isfinite(b->high);
}

static bool may_begin(const qw_numeral *n, const qw_bounds *b) {
    for (const char *byte = "0123456789-"; *byte; byte++) {
        qw_numeral next = *n;
        if (qw_numeral_add(&next, (uint8_t)*byte) && qw_numeral_may_fit(&next, b)) return true;
    }
    return false;
}

bool qw_numeral_may_fit(const qw_numeral *n, const qw_bounds *b) {
    if (b->whole && n->phase > WHOLE) return false;
    if (!is_bounded(b)) return true;
    if (n->phase >= MARK || (n->negative && b->low >= 0)) return false;
    if (n->phase <= SIGN) return may_begin(n, b);
    unsigned most = b->whole ? BOUNDED_WHOLE_DIGITS : BOUNDED_DIGITS;
    if (n->digits > most - (n->phase == POINT)) return false;
    unsigned left = most - n->digits;
    double low = n->negative ? -b->high : b->low;
    double high = n->negative ? -b->low : b->high;
    /* `more` digits may yet come before the point. */
    for (unsigned more = 0; more <= (n->phase == WHOLE ? left : 0); more++) {
        unsigned decimals = b->whole ? 0 : left - more;
        uint64_t step = power_of_ten(more + decimals);
        if (hits(n->mantissa * step, n->mantissa * step + step - 1,
                 (double)power_of_ten(n->decimals + decimals), low, high))
            return true;
    }
    return false;
}

bool qw_numeral_fits(const qw_numeral *n, const qw_bounds *b) {
    bool ends =
        n->phase == ZERO || n->phase == WHOLE || n->phase == FRACTION || n->phase == EXPONENT;
    if (!ends || !qw_numeral_may_fit(n, b)) return false;
    if (!is_bounded(b)) return true;
    double size = (double)n->mantissa / (double)power_of_ten(n->decimals);
    double value = n->negative ? -size : size;
    return value >= b->low && value <= b->high;
}
