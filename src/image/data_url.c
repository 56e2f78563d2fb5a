/* The bytes of an image that is given as text. */
#include <strings.h>

#include "image/image.h"

enum { SKIPPED = 64, FOREIGN = 128 };

static bool starts_in_any_case(qw_str text, const char *prefix) {
    return text.size >= strlen(prefix) && strncasecmp(text.data, prefix, strlen(prefix)) == 0;
}

/* It takes both alphabets, line breaks, and any padding or none. */
static bool decode_base64(qw_str text, qw_buf *out) {
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    uint8_t values[256];
    memset(values, FOREIGN, sizeof values);
    for (size_t i = 0; DIGITS[i]; i++) values[(uint8_t)DIGITS[i]] = (uint8_t)i;
    for (const char *c = QW_SPACE "="; *c; c++) values[(uint8_t)*c] = SKIPPED;
    values['-'] = values['+'];
    values['_'] = values['/'];
    char *to = qw_buf_extend(out, text.size / 4 * 3 + 3);
    uint32_t bits = 0;
    size_t digits = 0;
    for (size_t i = 0; i < text.size; i++) {
        uint8_t value = values[(uint8_t)text.data[i]];
        if (value == FOREIGN) return false;
        if (value == SKIPPED) continue;
        bits = bits << 6 | value;
        if (digits++ % 4 > 0) *to++ = (char)(bits >> (4 - digits % 4) % 4 * 2);
    }
    qw_buf_truncate(out, (size_t)(to - out->data));
    return true;
}

qw_status qw_image_from_text(qw_str text, qw_buf *out, qw_error *err) {
    while (text.size > 0 && text.data[0] && strchr(QW_SPACE, text.data[0]))
        text = qw_str_from(text, 1);
    if (text.size == 0)
        return QW_FAIL(err, QW_INVALID, "has no inline data; send it as base64 or as a data: URL");
    if (!starts_in_any_case(text, "data:")) {
        if (decode_base64(text, out)) return QW_OK;
        return QW_FAIL(err, QW_INVALID,
                       "is neither base64 nor a data: URL; the server fetches no URL and opens no "
                       "file for a client");
    }
    size_t comma = qw_str_find(text, QW_STR(","));
    if (comma != QW_NOWHERE && decode_base64(qw_str_from(text, comma + 1), out)) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "is a data: URL that does not hold valid base64");
}
