/* buffer.h: growable text, and helpers for borrowed text. */
#pragma once
#include <stdarg.h>
#include <string.h>

#include "base/common.h"

#define QW_STR(literal) ((qw_str){"" literal, sizeof(literal) - 1})
#define QW_NOWHERE SIZE_MAX
#define QW_SPACE " \t\r\n"

static inline qw_str qw_str_of(const char *text) {
    return (qw_str){text, strlen(text)};
}

static inline qw_str qw_str_slice(qw_str text, size_t begin, size_t end) {
    return begin == end ? QW_STR("") : (qw_str){text.data + begin, end - begin};
}

static inline qw_str qw_str_from(qw_str text, size_t begin) {
    return qw_str_slice(text, begin, text.size);
}

bool qw_str_equal(qw_str a, qw_str b);
int qw_str_compare(qw_str a, qw_str b); /* By bytes, as memcmp does; a prefix comes first. */
bool qw_str_is(qw_str text, const char *other);
bool qw_str_starts(qw_str text, const char *prefix);
bool qw_str_ends(qw_str text, const char *suffix);

/* The offset of the first or last occurrence, or QW_NOWHERE. */
size_t qw_str_find(qw_str text, qw_str needle);
size_t qw_str_find_last(qw_str text, qw_str needle);
bool qw_str_has(qw_str text, const char *needle);

/* The number of bytes before the first that `stops`. A predicate without branches is vectorised. */
static inline size_t qw_str_span_until(qw_str text, bool (*stops)(char c)) {
    enum { BLOCK = 32 };
    size_t at = 0;
    for (; at + BLOCK <= text.size && !stops(text.data[at]); at += BLOCK) {
        uint8_t found = 0;
        for (size_t i = 0; i < BLOCK; i++) found |= stops(text.data[at + i]);
        if (found) break;
    }
    while (at < text.size && !stops(text.data[at])) at++;
    return at;
}

/* Starts zeroed. Once anything was appended, data is NUL-terminated. */
typedef struct {
    char *data;
    size_t size, capacity;
} qw_buf;

/* Makes the buffer `size` bytes longer and returns the new bytes, for the caller to fill. */
char *qw_buf_extend(qw_buf *buf, size_t size);
void qw_buf_append(qw_buf *buf, qw_str text);
void qw_buf_puts(qw_buf *buf, const char *text);
void qw_buf_putc(qw_buf *buf, char c);
void qw_buf_printf(qw_buf *buf, const char *format, ...) QW_PRINTF(2);
void qw_buf_vprintf(qw_buf *buf, const char *format, va_list args);
void qw_buf_truncate(qw_buf *buf, size_t size);
void qw_buf_drop_front(qw_buf *buf, size_t size);
void qw_buf_free(qw_buf *buf); /* Leaves it empty and usable. */

/* Valid until the next change. Its data is NUL-terminated, never NULL. */
static inline qw_str qw_buf_str(const qw_buf *buf) {
    return (qw_str){buf->data ? buf->data : "", buf->size};
}

/* The caller frees the result. */
char *qw_format(const char *format, ...) QW_PRINTF(1) __attribute__((returns_nonnull));
