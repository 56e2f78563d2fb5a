#include "base/buffer.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

bool qw_str_equal(qw_str a, qw_str b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

int qw_str_compare(qw_str a, qw_str b) {
    size_t shared = qw_min(a.size, b.size);
    int order = shared > 0 ? memcmp(a.data, b.data, shared) : 0;
    return order ? order : qw_compare(a.size, b.size);
}

bool qw_str_is(qw_str text, const char *other) {
    return qw_str_equal(text, qw_str_of(other));
}

bool qw_str_starts(qw_str text, const char *prefix) {
    size_t size = strlen(prefix);
    return size <= text.size && qw_str_is(qw_str_slice(text, 0, size), prefix);
}

bool qw_str_ends(qw_str text, const char *suffix) {
    size_t size = strlen(suffix);
    return size <= text.size && qw_str_is(qw_str_from(text, text.size - size), suffix);
}

size_t qw_str_find(qw_str text, qw_str needle) {
    if (needle.size > text.size) return QW_NOWHERE;
    const char *at = memmem(text.data, text.size, needle.data, needle.size);
    return at ? (size_t)(at - text.data) : QW_NOWHERE;
}

size_t qw_str_find_last(qw_str text, qw_str needle) {
    for (size_t end = text.size; end >= needle.size && end > 0; end--) {
        size_t begin = end - needle.size;
        if (text.data[begin] == needle.data[0] &&
            qw_str_equal(qw_str_slice(text, begin, end), needle))
            return begin;
    }
    return QW_NOWHERE;
}

bool qw_str_has(qw_str text, const char *needle) {
    return qw_str_find(text, qw_str_of(needle)) != QW_NOWHERE;
}

char *qw_buf_extend(qw_buf *buf, size_t size) {
    buf->data = qw_grow(buf->data, &buf->capacity, buf->size + size + 1, 1);
    buf->size += size;
    buf->data[buf->size] = '\0';
    return buf->data + buf->size - size;
}

void qw_buf_append(qw_buf *buf, qw_str text) {
    char *room = qw_buf_extend(buf, text.size);
    if (text.size > 0) memcpy(room, text.data, text.size);
}

void qw_buf_puts(qw_buf *buf, const char *text) {
    qw_buf_append(buf, qw_str_of(text));
}

void qw_buf_putc(qw_buf *buf, char c) {
    *qw_buf_extend(buf, 1) = c;
}

void qw_buf_vprintf(qw_buf *buf, const char *format, va_list args) {
    va_list again;
    va_copy(again, args);
    int size = vsnprintf(NULL, 0, format, again);
    va_end(again);
    if (size >= 0) vsnprintf(qw_buf_extend(buf, (size_t)size), (size_t)size + 1, format, args);
}

void qw_buf_printf(qw_buf *buf, const char *format, ...) {
    va_list args;
    va_start(args, format);
    qw_buf_vprintf(buf, format, args);
    va_end(args);
}

void qw_buf_truncate(qw_buf *buf, size_t size) {
    if (size >= buf->size) return;
    buf->size = size;
    buf->data[size] = '\0';
}

void qw_buf_drop_front(qw_buf *buf, size_t size) {
    if (size == 0) return;
    memmove(buf->data, buf->data + size, buf->size - size);
    qw_buf_truncate(buf, buf->size - size);
}

void qw_buf_free(qw_buf *buf) {
    free(buf->data);
    *buf = (qw_buf){0};
}

char *qw_format(const char *format, ...) {
    qw_buf buf = {0};
    qw_buf_extend(&buf, 0);
    va_list args;
    va_start(args, format);
    qw_buf_vprintf(&buf, format, args);
    va_end(args);
    return buf.data;
}
