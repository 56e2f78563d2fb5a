#include "base/utf8.h"

#include <utf8proc.h>

/* The length of the character that text starts with, or a negative number if it is ill-formed. */
static ptrdiff_t decode(qw_str text, utf8proc_int32_t *code) {
    return utf8proc_iterate((const utf8proc_uint8_t *)text.data, (ptrdiff_t)text.size, code);
}

static bool is_beyond_ascii(char c) {
    return (unsigned char)c >= 0x80;
}

size_t qw_utf8_valid_prefix(qw_str text) {
    size_t at = 0;
    while ((at += qw_str_span_until(qw_str_from(text, at), is_beyond_ascii)) < text.size) {
        utf8proc_int32_t code = 0;
        ptrdiff_t size = decode(qw_str_from(text, at), &code);
        if (size < 0) break;
        at += (size_t)size;
    }
    return at;
}

size_t qw_utf8_length(qw_str text) {
    size_t length = 0;
    for (size_t i = 0; i < text.size; i++) length += (text.data[i] & 0xc0) != 0x80;
    return length;
}

/* How many leading bytes of an ill-formed text could still begin a character. */
static size_t viable_prefix(qw_str text) {
    for (size_t size = qw_min(text.size, 3); size > 0; size--) {
        /* Every lead byte accepts one of these two as its second byte, and both later on. */
        char low[4] = {'\x80', '\x80', '\x80', '\x80'};
        char high[4] = {'\xbf', '\xbf', '\xbf', '\xbf'};
        memcpy(low, text.data, size);
        memcpy(high, text.data, size);
        utf8proc_int32_t code = 0;
        if (decode((qw_str){low, 4}, &code) > 0 || decode((qw_str){high, 4}, &code) > 0)
            return size;
    }
    return 0;
}

size_t qw_utf8_append_repaired(qw_buf *out, qw_str text, bool last) {
    qw_str rest = text;
    for (;;) {
        size_t valid = qw_utf8_valid_prefix(rest);
        qw_buf_append(out, qw_str_slice(rest, 0, valid));
        rest = qw_str_from(rest, valid);
        size_t viable = viable_prefix(rest);
        if (rest.size == 0 || (viable == rest.size && !last)) return text.size - rest.size;
        qw_buf_puts(out, "\xef\xbf\xbd");
        rest = qw_str_from(rest, qw_max(viable, 1));
    }
}

/* The length of the space character that text starts with, or 0. */
static size_t space_size(qw_str text) {
    utf8proc_int32_t code = 0;
    ptrdiff_t size = decode(text, &code);
    if (size <= 0) return 0;
    const utf8proc_property_t *property = utf8proc_get_property(code);
    bool space = property->category == UTF8PROC_CATEGORY_ZS ||
                 property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
                 property->bidi_class == UTF8PROC_BIDI_CLASS_B ||
                 property->bidi_class == UTF8PROC_BIDI_CLASS_S;
    return space ? (size_t)size : 0;
}

static qw_str trim_start(qw_str text) {
    for (size_t size = space_size(text); size > 0; size = space_size(text))
        text = qw_str_from(text, size);
    return text;
}

qw_str qw_utf8_trim_end(qw_str text) {
    while (text.size > 0) {
        size_t begin = text.size - 1;
        while (begin > 0 && (text.data[begin] & 0xc0) == 0x80) begin--;
        if (space_size(qw_str_from(text, begin)) == 0) break;
        text.size = begin;
    }
    return text;
}

qw_str qw_utf8_trim(qw_str text) {
    return qw_utf8_trim_end(trim_start(text));
}

qw_str qw_utf8_skip_bom(qw_str text) {
    return qw_str_starts(text, "\xef\xbb\xbf") ? qw_str_from(text, 3) : text;
}
