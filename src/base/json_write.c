/* The JSON writer; json.h describes it. */
#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/utf8.h"

void qw_json_escape(qw_buf *out, qw_str text) {
    static const char SHORT_ESCAPED[] = "\"\\\b\f\n\r\t";
    static const char SHORT_ESCAPES[] = "\"\\bfnrt";
    size_t plain = 0;
    for (size_t i = 0; i < text.size; i++) {
        unsigned char c = (unsigned char)text.data[i];
        if (c >= 0x20 && c != '"' && c != '\\') continue;
        qw_utf8_append_repaired(out, qw_str_slice(text, plain, i), true);
        plain = i + 1;
        const char *known = c ? strchr(SHORT_ESCAPED, c) : NULL;
        if (known)
            qw_buf_append(out, (qw_str){(char[]){'\\', SHORT_ESCAPES[known - SHORT_ESCAPED]}, 2});
        else
            qw_buf_printf(out, "\\u%04x", c);
    }
    qw_utf8_append_repaired(out, qw_str_from(text, plain), true);
}

void qw_json_quote(qw_buf *out, qw_str text) {
    qw_buf_putc(out, '"');
    qw_json_escape(out, text);
    qw_buf_putc(out, '"');
}

static void separate(qw_buf *out) {
    if (out->size > 0 && !strchr("{[:" QW_SPACE, out->data[out->size - 1])) qw_buf_putc(out, ',');
}

void qw_json_put_key(qw_buf *out, qw_str key) {
    separate(out);
    qw_json_quote(out, key);
    qw_buf_putc(out, ':');
}

static void begin_value(qw_buf *out, const char *key) {
    if (key)
        qw_json_put_key(out, qw_str_of(key));
    else
        separate(out);
}

void qw_json_put_time(qw_buf *out, const char *key, uint64_t wall_ns) {
    struct timespec time = qw_timespec_from_ns(wall_ns);
    struct tm utc;
    char text[48];
    size_t size = strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%S", gmtime_r(&time.tv_sec, &utc));
    snprintf(text + size, sizeof text - size, ".%06ldZ", time.tv_nsec / 1000);
    qw_json_put_string(out, key, text);
}

void qw_json_put_raw(qw_buf *out, const char *key, qw_str json) {
    begin_value(out, key);
    while (json.size > 0 && strchr(QW_SPACE, json.data[json.size - 1])) json.size--;
    qw_buf_append(out, json);
}

void qw_json_begin_object(qw_buf *out, const char *key) {
    begin_value(out, key);
    qw_buf_putc(out, '{');
}

void qw_json_end_object(qw_buf *out) {
    qw_buf_putc(out, '}');
}

void qw_json_begin_array(qw_buf *out, const char *key) {
    begin_value(out, key);
    qw_buf_putc(out, '[');
}

void qw_json_end_array(qw_buf *out) {
    qw_buf_putc(out, ']');
}

void qw_json_put_text(qw_buf *out, const char *key, qw_str text) {
    begin_value(out, key);
    qw_json_quote(out, text);
}

void qw_json_put_null(qw_buf *out, const char *key) {
    qw_json_put_raw(out, key, QW_STR("null"));
}

void qw_json_put_string(qw_buf *out, const char *key, const char *text) {
    if (text)
        qw_json_put_text(out, key, qw_str_of(text));
    else
        qw_json_put_null(out, key);
}

void qw_json_put_bool(qw_buf *out, const char *key, bool value) {
    qw_json_put_raw(out, key, value ? QW_STR("true") : QW_STR("false"));
}

void qw_json_put_size(qw_buf *out, const char *key, size_t number) {
    begin_value(out, key);
    qw_buf_printf(out, "%zu", number);
}

void qw_json_put_bytes(qw_buf *out, const char *key, qw_str bytes) {
    qw_json_begin_array(out, key);
    for (size_t i = 0; i < bytes.size; i++) qw_json_put_size(out, NULL, (uint8_t)bytes.data[i]);
    qw_json_end_array(out);
}

static void put_real(qw_buf *out, const char *key, const char *format, int digits, double number) {
    begin_value(out, key);
    if (isfinite(number))
        qw_buf_printf(out, format, digits, number);
    else
        qw_buf_puts(out, "null");
}

void qw_json_put_number(qw_buf *out, const char *key, double number) {
    put_real(out, key, "%.*g", 6, number);
}

void qw_json_put_float(qw_buf *out, const char *key, float number) {
    put_real(out, key, "%.*g", 9, (double)number);
}

void qw_json_put_decimal(qw_buf *out, const char *key, double number, int decimals) {
    put_real(out, key, "%.*f", decimals, number);
}
