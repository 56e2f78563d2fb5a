#include "base/python_json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Prints the fewest digits that read back as `value`, as "d.ddde+xx". */
static void print_shortest(char *text, size_t size, double value) {
    for (int decimals = 0; decimals <= 16; decimals++) {
        snprintf(text, size, "%.*e", decimals, value);
        if (strtod(text, NULL) == value) return;
        /* Above a power of two the doubles are twice as far apart as below it, so the digits that
         * round up may read back where the nearest ones do not. */
        char *last = strchr(text, 'e') - 1;
        if (*last == '9') continue;
        ++*last;
        if (strtod(text, NULL) == value) return;
    }
}

static void print_float(qw_buf *out, double value) {
    char text[32];
    if (signbit(value)) qw_buf_putc(out, '-');
    print_shortest(text, sizeof text, fabs(value));
    char *end = strchr(text, 'e');
    int exponent = (int)strtol(end + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) {
        qw_buf_puts(out, text);
        return;
    }
    const char *fraction = text[1] == '.' ? text + 2 : end;
    int last = exponent - (int)(end - fraction); /* The power of ten of the last digit. */
    for (int power = exponent > 0 ? exponent : 0; power >= last || power >= -1; power--) {
        bool known = power <= exponent && power >= last;
        const char *digit = !known              ? "0"
                            : power == exponent ? text
                                                : fraction + (exponent - power - 1);
        qw_buf_putc(out, *digit);
        if (power == 0) qw_buf_putc(out, '.');
    }
}

static void print_number(qw_buf *out, const qw_json *value, const char *infinity, const char *nan) {
    qw_str text = qw_str_of(json_object_get_string((qw_json *)value));
    double number = json_object_get_double(value);
    if (json_object_is_type(value, json_type_int))
        qw_buf_append(out, text);
    else if (qw_str_ends(text, QW_JSON_BIG_INTEGER))
        qw_buf_append(out, qw_str_slice(text, 0, text.size - strlen(QW_JSON_BIG_INTEGER)));
    else if (isfinite(number))
        print_float(out, number);
    else
        qw_buf_printf(out, "%s%s", number < 0 ? "-" : "", isnan(number) ? nan : infinity);
}

void qw_python_dumps(qw_buf *out, const qw_json *value) {
    const char *separator = "";
    switch (json_object_get_type(value)) {
    case json_type_null: qw_buf_puts(out, "null"); break;
    case json_type_boolean: qw_buf_puts(out, qw_json_is_true(value) ? "true" : "false"); break;
    case json_type_string: qw_json_quote(out, qw_json_text(value)); break;
    case json_type_array:
        qw_buf_putc(out, '[');
        for (size_t i = 0; i < qw_json_length(value); i++, separator = ", ") {
            qw_buf_puts(out, separator);
            qw_python_dumps(out, qw_json_at(value, i));
        }
        qw_buf_putc(out, ']');
        break;
    case json_type_object:
        qw_buf_putc(out, '{');
        for (qw_json_member m = qw_json_first(value); m.key;
             m = qw_json_next(m), separator = ", ") {
            qw_buf_puts(out, separator);
            qw_json_quote(out, qw_str_of(m.key));
            qw_buf_puts(out, ": ");
            qw_python_dumps(out, m.value);
        }
        qw_buf_putc(out, '}');
        break;
    default: print_number(out, value, "Infinity", "NaN");
    }
}

void qw_python_str(qw_buf *out, const qw_json *value) {
    if (!value)
        qw_buf_puts(out, "None");
    else if (qw_json_is_bool(value))
        qw_buf_puts(out, qw_json_is_true(value) ? "True" : "False");
    else
        print_number(out, value, "inf", "nan");
}
