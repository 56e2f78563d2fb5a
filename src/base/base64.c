#include "base/base64.h"

enum { SKIPPED = 64, FOREIGN = 128 };

bool qw_base64_decode(qw_str text, qw_buf *out) {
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
