#include "text/nfc.h"

#include <utf8proc.h>

enum {
    MAX_MARKS = 64,
    PIECE_CHARS = 1024,
    MAX_EXPANSION = 4, /* The longest canonical decomposition of one character. */
};

static size_t skip_ascii(qw_str text, size_t at) {
    while (at < text.size && (unsigned char)text.data[at] < 0x80) at++;
    return at;
}

/* Whether the character may compose with, or sort before, the one before it. */
static bool clings(utf8proc_int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    bool hangul_vowel_or_final = code >= 0x1160 && code < 0x1200;
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
           hangul_vowel_or_final;
}

/* The end of the piece that starts at `begin`: it can be normalised on its own. */
static size_t piece_end(qw_str text, size_t begin) {
    size_t at = begin;
    for (size_t chars = 0, marks = 0; at < text.size; chars++) {
        utf8proc_int32_t code = 0;
        ptrdiff_t size = utf8proc_iterate((const utf8proc_uint8_t *)text.data + at,
                                          (ptrdiff_t)(text.size - at), &code);
        marks = clings(code) ? marks + 1 : 0;
        if ((chars > 0 && code < 0x80) || marks > MAX_MARKS || (marks == 0 && chars >= PIECE_CHARS))
            break;
        at += (size_t)size;
    }
    return at;
}

qw_str qw_nfc(qw_str text, qw_buf *scratch) {
    if (skip_ascii(text, 0) == text.size) return text;
    const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;
    utf8proc_int32_t codes[(PIECE_CHARS + MAX_MARKS) * MAX_EXPANSION + 1];
    qw_buf_truncate(scratch, 0);
    for (size_t at = 0; at < text.size;) {
        size_t begin = skip_ascii(text, at);
        if (begin > at && begin < text.size) begin--; /* A mark may follow this letter. */
        qw_buf_append(scratch, qw_str_slice(text, at, begin));
        at = piece_end(text, begin);
        ptrdiff_t count =
            utf8proc_decompose((const utf8proc_uint8_t *)text.data + begin, (ptrdiff_t)(at - begin),
                               codes, QW_COUNT(codes), options);
        ptrdiff_t size = utf8proc_reencode(codes, count, options);
        qw_buf_append(scratch, (qw_str){(const char *)codes, (size_t)size});
    }
    return qw_buf_str(scratch);
}
