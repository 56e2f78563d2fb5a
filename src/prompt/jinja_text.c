#include "prompt/jinja_text.h"

#include "base/utf8.h"

/* Unescapes the string literal whose opening quote is at *at, and moves past it. */
static qw_buf read_literal(qw_str source, size_t *at) {
    qw_buf text = {0};
    char quote = source.data[(*at)++];
    for (; *at < source.size && source.data[*at] != quote; ++*at) {
        char c = source.data[*at];
        if (c == '\\' && *at + 1 < source.size) {
            c = source.data[++*at];
            if (c == 'n') c = '\n';
            if (c == 't') c = '\t';
        }
        qw_buf_putc(&text, c);
    }
    ++*at;
    return text;
}

static bool opens_tag(qw_str text) {
    return qw_str_starts(text, "{{") || qw_str_starts(text, "{%") || qw_str_starts(text, "{#");
}

/* Returns the text after the tag that `source` starts with, less the white space that Jinja strips
 * there with trim_blocks on. */
static qw_str read_tag(qw_str source, qw_strings *pieces) {
    char kind = source.data[1];
    const char *close = kind == '{' ? "}}" : kind == '%' ? "%}" : "#}";
    size_t at = 2;
    while (at < source.size && strchr("-+" QW_SPACE, source.data[at])) at++;
    bool prints = kind == '{' || qw_str_starts(qw_str_from(source, at), "set ");
    while (at < source.size && !qw_str_starts(qw_str_from(source, at), close)) {
        if (kind == '#' || (source.data[at] != '"' && source.data[at] != '\'')) {
            at++;
            continue;
        }
        qw_buf literal = read_literal(source, &at);
        if (prints && literal.size > 0)
            QW_PUSH(pieces, literal.data);
        else
            qw_buf_free(&literal);
    }
    if (at >= source.size) return QW_STR("");
    size_t end = at + 2;
    if (source.data[at - 1] == '-')
        while (end < source.size && strchr(QW_SPACE, source.data[end])) end++;
    else if (kind != '{' && end < source.size && source.data[end] == '\n')
        end++;
    return qw_str_from(source, end);
}

/* Removes the white space that Jinja strips before `tag`, with lstrip_blocks on. */
static qw_str strip_before(qw_str text, qw_str tag) {
    if (tag.size < 3) return text;
    if (tag.data[2] == '-') return qw_utf8_trim_end(text);
    size_t end = text.size;
    while (end > 0 && (text.data[end - 1] == ' ' || text.data[end - 1] == '\t')) end--;
    bool is_indent = end == 0 || text.data[end - 1] == '\n';
    return tag.data[1] != '{' && is_indent ? qw_str_slice(text, 0, end) : text;
}

qw_strings qw_jinja_text(qw_str source) {
    qw_strings pieces = {0};
    while (source.size > 0) {
        size_t size = 0;
        while (size < source.size && !opens_tag(qw_str_from(source, size))) size++;
        qw_str tag = qw_str_from(source, size);
        qw_str text = strip_before(qw_str_slice(source, 0, size), tag);
        if (text.size > 0) QW_PUSH(&pieces, qw_format("%.*s", (int)text.size, text.data));
        source = tag.size > 0 ? read_tag(tag, &pieces) : tag;
    }
    return pieces;
}
