/* A literal is rewritten as JSON token by token, and the JSON parser then checks its structure. */
#include "reply/python_literal.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#define MAX_VALUES ((size_t)1000000)

typedef struct {
    qw_str text;
    size_t at;
    qw_buf json;
    /* For each open bracket: whether it is a '(' with no comma yet, which is no tuple. */
    bool needs_comma[QW_JSON_MAX_DEPTH];
    size_t depth;
} rewriter;

/* NUL past the end. */
static char peek(const rewriter *r, size_t distance) {
    return (char)(r->at + distance < r->text.size ? r->text.data[r->at + distance] : '\0');
}

static void skip_space(rewriter *r) {
    while (peek(r, 0) && strchr(QW_SPACE, peek(r, 0))) r->at++;
}

/* Reads from `least` to `most` digits. Returns -1 if there are too few. */
static long read_digits(rewriter *r, int base, size_t least, size_t most) {
    char digits[9] = {0};
    const char *valid = base == 8 ? "01234567" : "0123456789abcdefABCDEF";
    size_t count = 0;
    for (; count < most && peek(r, 0) && strchr(valid, peek(r, 0)); r->at++)
        digits[count++] = peek(r, 0);
    return count >= least ? strtol(digits, NULL, base) : -1;
}

static bool put_code_point(rewriter *r, long code) {
    if (code < 0 || code > 0x10ffff) return false;
    if (code < 0x10000)
        qw_buf_printf(&r->json, "\\u%04lx", code);
    else
        qw_buf_printf(&r->json, "\\u%04lx\\u%04lx", 0xd800 + ((code - 0x10000) >> 10),
                      0xdc00 + (code & 0x3ff));
    return true;
}

/* After the backslash. An unknown escape keeps its backslash, as in Python. */
static bool rewrite_escape(rewriter *r) {
    static const char NAMES[] = "abfnrtv\\'\"";
    static const char VALUES[] = "\a\b\f\n\r\t\v\\'\"";
    char c = peek(r, 0);
    if (c >= '0' && c <= '7') return put_code_point(r, read_digits(r, 8, 1, 3));
    if (c == '\0' || c == 'N') return false; /* \N{...} needs the Unicode names. */
    size_t digits = c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
    const char *name = strchr(NAMES, c);
    if (!name && digits == 0 && c != '\n') return put_code_point(r, '\\');
    r->at++;
    if (digits > 0) return put_code_point(r, read_digits(r, 16, digits, digits));
    return c == '\n' || put_code_point(r, VALUES[name - NAMES]);
}

static bool is_at_quotes(const rewriter *r, char quote, size_t count) {
    return peek(r, 0) == quote && (count == 1 || (peek(r, 1) == quote && peek(r, 2) == quote));
}

static bool rewrite_string(rewriter *r, bool raw) {
    char quote = peek(r, 0);
    size_t quotes = is_at_quotes(r, quote, 3) ? 3 : 1;
    bool escaped = false; /* In a raw string, a quote after a backslash does not end it. */
    r->at += quotes;
    qw_buf_putc(&r->json, '"');
    while (escaped || !is_at_quotes(r, quote, quotes)) {
        if (r->at == r->text.size) return false;
        char c = r->text.data[r->at++];
        escaped = raw && !escaped && c == '\\';
        if (c == '\\' && !raw) {
            if (!rewrite_escape(r)) return false;
        } else if (c == '"' || c == '\\' || (unsigned char)c < ' ') {
            put_code_point(r, c);
        } else {
            qw_buf_putc(&r->json, c);
        }
    }
    r->at += quotes;
    qw_buf_putc(&r->json, '"');
    return true;
}

static bool is_word_byte(char c) {
    return isalnum((unsigned char)c) || (c && strchr("_.+-", c));
}

static void put_number(rewriter *r, qw_str word) {
    for (size_t i = word.data[0] == '+'; i < word.size; i++) {
        char c = word.data[i];
        if (c == '.' && (i == 0 || !isdigit((unsigned char)word.data[i - 1])))
            qw_buf_putc(&r->json, '0');
        if (c != '_') qw_buf_putc(&r->json, c);
        if (c == '.' && (i + 1 == word.size || !isdigit((unsigned char)word.data[i + 1])))
            qw_buf_putc(&r->json, '0');
    }
}

/* A number, a constant, an unquoted key, or the prefix of a string. */
static bool rewrite_word(rewriter *r) {
    static const char *const CONSTANTS[][2] = {
        {"True", "true"},   {"False", "false"}, {"None", "null"}, {"TRUE", "true"},
        {"FALSE", "false"}, {"NULL", "null"},   {"Null", "null"}};
    size_t begin = r->at;
    while (is_word_byte(peek(r, 0))) r->at++;
    qw_str word = qw_str_slice(r->text, begin, r->at);
    if (peek(r, 0) == '\'' || peek(r, 0) == '"')
        return word.size == 1 && strchr("rRuU", word.data[0]) &&
               rewrite_string(r, strchr("rR", word.data[0]));
    for (size_t i = 0; i < QW_COUNT(CONSTANTS); i++)
        if (qw_str_is(word, CONSTANTS[i][0])) word = qw_str_of(CONSTANTS[i][1]);
    skip_space(r);
    if (peek(r, 0) == ':')
        qw_json_quote(&r->json, word);
    else if (isalpha((unsigned char)word.data[0]) || word.data[0] == '_')
        qw_buf_append(&r->json, word);
    else
        put_number(r, word);
    qw_buf_putc(&r->json, ' ');
    return true;
}

static bool rewrite_punctuation(rewriter *r) {
    char c = r->text.data[r->at++];
    skip_space(r);
    bool opens = c == '(' || c == '[' || c == '{';
    if (!opens && r->depth == 0) return false;
    if (opens) {
        if (r->depth == QW_JSON_MAX_DEPTH || peek(r, 0) == ',') return false;
        r->needs_comma[r->depth++] = c == '(' && peek(r, 0) != ')';
    } else if (c == ')' || c == ']' || c == '}') {
        if (r->needs_comma[--r->depth]) return false;
    } else if (c == ',') {
        r->needs_comma[r->depth - 1] = false;
        if (peek(r, 0) && strchr(")]}", peek(r, 0))) return true; /* A trailing comma. */
    } else if (c != ':') {
        return false;
    }
    qw_buf_putc(&r->json, (char)(c == '(' ? '[' : c == ')' ? ']' : c));
    return true;
}

static bool rewrite(rewriter *r) {
    for (skip_space(r); r->at < r->text.size; skip_space(r)) {
        char c = peek(r, 0);
        bool valid = c == '\'' || c == '"' ? rewrite_string(r, false)
                     : is_word_byte(c)     ? rewrite_word(r)
                                           : rewrite_punctuation(r);
        if (!valid) return false;
    }
    return true;
}

static bool is_finite(const qw_json *value) {
    bool finite =
        !json_object_is_type(value, json_type_double) || isfinite(json_object_get_double(value));
    for (size_t i = 0; i < qw_json_length(value); i++) finite &= is_finite(qw_json_at(value, i));
    for (qw_json_member m = qw_json_first(value); m.key; m = qw_json_next(m))
        finite &= is_finite(m.value);
    return finite;
}

bool qw_parse_finite_json(qw_str text, qw_json **out) {
    qw_error ignored;
    if (qw_json_parse(text, MAX_VALUES, out, &ignored) == QW_OK && is_finite(*out)) return true;
    qw_json_free(*out);
    *out = NULL;
    return false;
}

bool qw_parse_json_or_python(qw_str text, qw_json **out) {
    if (qw_parse_finite_json(text, out)) return true;
    rewriter r = {.text = text};
    bool valid = rewrite(&r) && qw_parse_finite_json(qw_buf_str(&r.json), out);
    qw_buf_free(&r.json);
    return valid;
}
