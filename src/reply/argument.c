#include "reply/argument.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/python_json.h"
#include "base/utf8.h"
#include "reply/python_literal.h"

enum { LONGEST_SCALAR = 64 }; /* In bytes. Where a string is allowed, longer text is no number. */

/* The digits of a JSON number such as 60.0 or 1e3, if it is whole. They are shifted as text, since
 * a double would round those beyond 2^53. */
static bool write_as_integer(const char *number, qw_buf *out) {
    if (*number == '-') qw_buf_putc(out, *number++);
    size_t size = strcspn(number, "eE");
    long exponent = number[size] ? strtol(number + size + 1, NULL, 10) : 0;
    if (exponent < -LONGEST_SCALAR || exponent > LONGEST_SCALAR) return false;
    long whole_digits = (long)strcspn(number, ".eE") + exponent;
    size_t sign = out->size;
    for (size_t i = 0; i < size || whole_digits > 0; i++) {
        char digit = (char)(i < size ? number[i] : '0');
        if (digit == '.') continue;
        bool is_whole = whole_digits-- > 0;
        if (!is_whole && digit != '0') return false;
        if (is_whole && (digit != '0' || out->size > sign)) qw_buf_putc(out, digit);
    }
    if (out->size == sign) qw_buf_putc(out, '0');
    return true;
}

typedef struct {
    const qw_json *parameters;
    qw_path_part parts[QW_JSON_MAX_DEPTH + 1];
    size_t depth;
} value_path;

/* A new integer equal to the number, or NULL if it is not whole or may have a fraction. */
static qw_json *as_integer(const value_path *path, qw_json *number) {
    if (qw_schema_type_of(number) != QW_TYPE_INTEGER) return NULL;
    unsigned types = qw_schema_types_at(path->parameters, path->parts, path->depth);
    if ((types & (QW_TYPE_INTEGER | QW_TYPE_FRACTION)) != QW_TYPE_INTEGER) return NULL;
    qw_buf digits = {0};
    qw_json *integer = NULL;
    bool is_whole = write_as_integer(json_object_get_string(number), &digits) &&
                    qw_parse_finite_json(qw_buf_str(&digits), &integer);
    qw_buf_free(&digits);
    return is_whole ? integer : NULL;
}

/* Turns 60.0 into 60 wherever the schema asks for an integer. A list or an object is changed in
 * place; for a number, the replacement is returned, or NULL. */
static qw_json *fix_integers(value_path *path, qw_json *value) {
    if (json_object_is_type(value, json_type_double)) return as_integer(path, value);
    if (path->depth == QW_COUNT(path->parts)) return NULL;
    qw_path_part *part = &path->parts[path->depth++];
    for (size_t i = 0; i < qw_json_length(value); i++) {
        *part = (qw_path_part){.index = i};
        qw_json *integer = fix_integers(path, qw_json_at(value, i));
        if (integer) json_object_array_put_idx(value, i, integer);
    }
    for (qw_json_member m = qw_json_first(value); m.key; m = qw_json_next(m)) {
        *part = (qw_path_part){.key = m.key};
        qw_json *integer = fix_integers(path, m.value);
        if (integer) json_object_object_add(value, m.key, integer);
    }
    path->depth--;
    return NULL;
}

static void write_value(const qw_json *parameters, const char *key, qw_json *value, qw_buf *out) {
    qw_json *integer = fix_integers(&(value_path){parameters, {{key}}, 1}, value);
    qw_python_dumps(out, integer ? integer : value);
    qw_json_free(integer);
}

/* Qwen3.5's template shows the model Python's spellings, so it writes them too. */
static qw_str json_spelling(qw_str text) {
    if (qw_str_is(text, "True")) return QW_STR("true");
    if (qw_str_is(text, "False")) return QW_STR("false");
    return qw_str_is(text, "None") ? QW_STR("null") : text;
}

/* json-c reads 007 and 1. as numbers, although JSON has neither. */
static bool is_loose_number(qw_str text) {
    if (qw_str_starts(text, "-")) text = qw_str_from(text, 1);
    bool padded = text.size > 1 && text.data[0] == '0' && isdigit((unsigned char)text.data[1]);
    return padded || qw_str_ends(text, ".");
}

/* Where a string is allowed too, only plain JSON of another allowed type is taken for that type. */
static bool parse_beside_string(unsigned types, qw_str text, qw_json **out) {
    if (qw_argument_is_surely_string(types, text)) return false;
    qw_str bare = json_spelling(qw_utf8_trim(text));
    return !is_loose_number(bare) && qw_parse_finite_json(bare, out) &&
           (qw_schema_type_of(*out) & types & ~(unsigned)QW_TYPE_STRING);
}

/* Writes the value that a string spells, as in "20" or "[1, 2]", if it has one of the types. */
static bool write_unquoted(const qw_json *parameters, const char *key, unsigned types,
                           const qw_json *string, qw_buf *out) {
    qw_json *value = NULL;
    bool fits =
        qw_parse_json_or_python(qw_json_text(string), &value) && (qw_schema_type_of(value) & types);
    if (fits) write_value(parameters, key, value, out);
    qw_json_free(value);
    return fits;
}

static void write_typed(const qw_json *parameters, const char *key, unsigned types, qw_json *value,
                        qw_buf *out) {
    bool is_quoted = qw_json_is_string(value) && !(types & QW_TYPE_STRING);
    if (!is_quoted || !write_unquoted(parameters, key, types, value, out))
        write_value(parameters, key, value, out);
}

void qw_argument_from_json(const qw_json *parameters, const char *key, qw_json *value,
                           qw_buf *out) {
    write_typed(parameters, key, qw_schema_types(parameters, key), value, out);
}

void qw_argument_from_text(const qw_json *parameters, const char *key, unsigned types, qw_str text,
                           qw_buf *out) {
    qw_json *value = NULL;
    /* Where a string is ruled out, a value of the wrong type at least says what was meant. */
    bool is_typed = types & QW_TYPE_STRING ? parse_beside_string(types, text, &value)
                                           : qw_parse_json_or_python(qw_utf8_trim(text), &value);
    if (is_typed)
        write_typed(parameters, key, types, value, out);
    else
        qw_json_quote(out, text);
    qw_json_free(value);
}

bool qw_argument_is_surely_string(unsigned types, qw_str start) {
    if (types == QW_TYPE_STRING) return true;
    if (!(types & QW_TYPE_STRING) || start.size <= LONGEST_SCALAR) return false;
    for (size_t i = 0; i < LONGEST_SCALAR; i++) {
        char c = start.data[i];
        if (c && strchr(QW_SPACE, c)) continue;
        return !(c == '[' && (types & QW_TYPE_ARRAY)) && !(c == '{' && (types & QW_TYPE_OBJECT));
    }
    return false;
}
