#include "grammar/number.h"

#include <math.h>

enum { START, SIGN, ZERO, WHOLE, POINT, FRACTION, MARK, MARK_SIGN, EXPONENT };

enum {
    /* Together these keep every number finite as a double. */
    MAX_DIGITS = 32,
    MAX_EXPONENT_DIGITS = 2,
    /* A number with bounds has no exponent. Its digits fit 64 bits or, with a point, a double, so
     * that one division gives exactly the value that the client will read. */
    BOUNDED_WHOLE_DIGITS = 19,
    BOUNDED_DIGITS = 15,
    /* How many multiples in a row are tried before a range counts as having none that fits. */
    MAX_CANDIDATES = 64,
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

/* --- Multiples --- */

bool qw_divisor_of(double value, qw_divisor *out) {
    for (unsigned decimals = 0; decimals < BOUNDED_DIGITS && value > 0; decimals++) {
        double scale = (double)power_of_ten(decimals);
        double units = round(value * scale);
        if (units >= (double)power_of_ten(BOUNDED_DIGITS)) break;
        *out = (qw_divisor){(uint64_t)units, (uint8_t)decimals};
        if (units / scale == value) return true;
    }
    return false;
}

static uint64_t gcd(uint64_t a, uint64_t b) {
    return b == 0 ? a : gcd(b, a % b);
}

/* Saturates. No mantissa but 0 is a multiple of the saturated value. */
static uint64_t multiply(uint64_t a, uint64_t b) {
    uint64_t product = 0;
    return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

/* A number with this many decimals is a multiple of the divisor if its mantissa is a multiple of
 * the result. */
static uint64_t mantissa_step(qw_divisor d, unsigned decimals) {
    if (decimals >= d.decimals) return multiply(d.units, power_of_ten(decimals - d.decimals));
    return d.units / gcd(d.units, power_of_ten(d.decimals - decimals));
}

/* The standard means decimal arithmetic, but Python's jsonschema and Ajv divide doubles, by which
 * 0.07 is no multiple of 0.01. A number fits only if it does by both methods. */
static bool fits_divisors(const qw_bounds *b, uint64_t mantissa, unsigned decimals) {
    double value = (double)mantissa / (double)power_of_ten(decimals);
    for (const qw_divisor *d = b->divisors; d < b->divisors + b->divisor_count; d++) {
        double quotient = value / ((double)d->units / (double)power_of_ten(d->decimals));
        uint64_t step = mantissa_step(*d, decimals);
        assert(step > 0);
        if ((mantissa % step == 0) == d->excluded) return false;
        if ((quotient == floor(quotient)) == d->excluded) return false;
    }
    return true;
}

/* --- Bounds --- */

bool qw_bounds_intersect(qw_bounds *b, const qw_bounds *other) {
    b->low = fmax(b->low, other->low);
    b->high = fmin(b->high, other->high);
    b->whole |= other->whole;
    for (const qw_divisor *d = other->divisors; d < other->divisors + other->divisor_count; d++) {
        bool is_new = true;
        for (const qw_divisor *had = b->divisors; had < b->divisors + b->divisor_count; had++)
            is_new &= had->units != d->units || had->decimals != d->decimals ||
                      had->excluded != d->excluded;
        if (is_new && b->divisor_count == QW_MAX_DIVISORS) return false;
        if (is_new) b->divisors[b->divisor_count++] = *d;
    }
    return true;
}

/* The numbers of one sign with the mantissas from `first` to `last`. */
typedef struct {
    uint64_t first, last;
    unsigned decimals;
    bool negative;
} span;

/* Moves `first` up to a mantissa that fits, if there is one. */
static bool find_fit(span *s, const qw_bounds *b) {
    double scale = (double)power_of_ten(s->decimals);
    double low = s->negative ? -b->high : b->low;
    double high = s->negative ? -b->low : b->high;
    if ((double)s->last / scale < low) return false;
    for (uint64_t top = s->last; (double)s->first / scale < low;) {
        uint64_t middle = s->first + (top - s->first) / 2;
        if ((double)middle / scale < low)
            s->first = middle + 1;
        else
            top = middle;
    }
    uint64_t step = 1;
    for (size_t i = 0; i < b->divisor_count; i++) {
        uint64_t own = b->divisors[i].excluded ? 1 : mantissa_step(b->divisors[i], s->decimals);
        step = multiply(step / gcd(step, own), own);
    }
    uint64_t gap = (step - s->first % step) % step;
    for (size_t i = 0; i < MAX_CANDIDATES && gap <= s->last - s->first; i++, gap = step) {
        s->first += gap;
        if ((double)s->first / scale > high) return false;
        if (fits_divisors(b, s->first, s->decimals)) return true;
    }
    return false;
}

bool qw_bounds_hold(const qw_bounds *b, double value, qw_str spelling) {
    if (value < b->low || value > b->high || (b->whole && value != floor(value))) return false;
    if (b->divisor_count == 0) return true;
    qw_numeral n = {0};
    for (size_t i = 0; i < spelling.size; i++)
        if (!qw_numeral_add(&n, (uint8_t)spelling.data[i])) return false;
    return n.phase < MARK && n.digits <= BOUNDED_WHOLE_DIGITS &&
           fits_divisors(b, n.mantissa, n.decimals);
}

size_t qw_bounds_count(const qw_bounds *b, size_t cap) {
    size_t best = 0;
    for (unsigned decimals = 0; decimals < (b->whole ? 1 : BOUNDED_DIGITS); decimals++) {
        size_t count = 0;
        for (unsigned negative = 0; negative < 2; negative++) {
            span s = {negative, power_of_ten(BOUNDED_DIGITS) - 1, decimals, negative};
            for (; count < cap && s.first <= s.last && find_fit(&s, b); s.first++) count++;
        }
        if (count == cap) return cap;
        best = qw_max(best, count);
    }
    return best;
}

/* --- Numerals --- */

static bool needs_value(const qw_numeral *n, const qw_bounds *b) {
    return n->is_exact || isfinite(b->low) || isfinite(b->high) || b->divisor_count > 0;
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
    if (!needs_value(n, b)) return true;
    if (n->phase >= MARK || (n->negative && b->low >= 0)) return false;
    if (n->phase <= SIGN) return may_begin(n, b);
    unsigned most = b->whole ? BOUNDED_WHOLE_DIGITS : BOUNDED_DIGITS;
    if (n->digits > most - (n->phase == POINT)) return false;
    unsigned left = most - n->digits;
    /* `more` digits may yet come before the point. */
    for (unsigned more = 0; more <= (n->phase == WHOLE ? left : 0); more++) {
        unsigned decimals = b->whole ? 0 : left - more;
        uint64_t scale = power_of_ten(more + decimals);
        span s = {n->mantissa * scale, n->mantissa * scale + scale - 1, n->decimals + decimals,
                  n->negative};
        if (find_fit(&s, b)) return true;
    }
    return false;
}

bool qw_numeral_fits(const qw_numeral *n, const qw_bounds *b) {
    bool is_complete =
        n->phase == ZERO || n->phase == WHOLE || n->phase == FRACTION || n->phase == EXPONENT;
    if (!is_complete || !qw_numeral_may_fit(n, b)) return false;
    span itself = {n->mantissa, n->mantissa, n->decimals, n->negative};
    return !needs_value(n, b) || find_fit(&itself, b);
}

double qw_numeral_value(const qw_numeral *n) {
    double size = (double)n->mantissa / (double)power_of_ten(n->decimals);
    return n->negative ? -size : size;
}
