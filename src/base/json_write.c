/* Answers are appended as text: a stream sends many small ones, and none needs a tree. */
#include <math.h>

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

void qw_json_list_bytes(qw_buf *out, qw_str bytes) {
    qw_buf_putc(out, '[');
    for (size_t i = 0; i < bytes.size; i++)
        qw_buf_printf(out, "%s%u", i ? "," : "", (unsigned char)bytes.data[i]);
    qw_buf_putc(out, ']');
}

void qw_json_put_text(qw_buf *out, const char *key, qw_str text) {
    qw_buf_printf(out, ",\"%s\":", key);
    qw_json_quote(out, text);
}

void qw_json_put_number(qw_buf *out, const char *key, double number) {
    qw_buf_printf(out, isfinite(number) ? ",\"%s\":%.6g" : ",\"%s\":null", key, number);
}
