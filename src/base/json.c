#include "base/json.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/file.h"
#include "base/utf8.h"

/* The largest file that we read is a tokenizer of 20 MB and a million values. */
#define MAX_FILE_BYTES (128 * QW_MIB)
#define MAX_FILE_VALUES ((size_t)4000000)

/* The heap that json-c 0.16 takes for each kind of value, with the allocator's overhead. An object
 * starts with a hash table of 16 entries, and an array with room for 32. */
enum { OBJECT_BYTES = 880, ARRAY_BYTES = 400, SCALAR_BYTES = 96, MEMBER_BYTES = 128 };

/* A scan of the text before json-c parses it. It limits the nesting and the number of values, since
 * a tree can take hundreds of times the memory of its text. It also decodes surrogate escapes, some
 * of which json-c gets wrong. */
typedef struct {
    qw_str text;
    size_t at;
    qw_buf rewritten; /* Holds text up to `copied`, once something had to be replaced. */
    size_t copied;
} prescan;

/* The code unit of a \uXXXX escape at `at`, or -1. */
static long escape_at(qw_str text, size_t at) {
    char digits[5] = {0};
    if (at + 6 > text.size || text.data[at] != '\\' || text.data[at + 1] != 'u') return -1;
    memcpy(digits, text.data + at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

static void replace_surrogate(prescan *scan, long unit) {
    long low = escape_at(scan->text, scan->at + 6);
    bool pair = unit < 0xdc00 && low >= 0xdc00 && low < 0xe000;
    long code = pair ? 0x10000 + ((unit - 0xd800) << 10) + (low - 0xdc00) : 0xfffd;
    utf8proc_uint8_t bytes[4];
    size_t size = (size_t)utf8proc_encode_char((utf8proc_int32_t)code, bytes);
    qw_buf_append(&scan->rewritten, qw_str_slice(scan->text, scan->copied, scan->at));
    qw_buf_append(&scan->rewritten, (qw_str){(const char *)bytes, size});
    scan->at += pair ? 12 : 6;
    scan->copied = scan->at;
}

/* Moves past a string whose opening quote has been read. Returns whether it holds a NUL. */
static bool skip_string(prescan *scan) {
    bool has_nul = false;
    while (scan->at < scan->text.size && scan->text.data[scan->at] != '"') {
        if (scan->text.data[scan->at] != '\\') {
            scan->at++;
            continue;
        }
        long unit = escape_at(scan->text, scan->at);
        has_nul |= unit == 0;
        if (unit >= 0xd800 && unit < 0xe000)
            replace_surrogate(scan, unit);
        else
            scan->at += 2;
    }
    scan->at++;
    return has_nul;
}

/* Moves past a number whose first digit has been read. */
static void skip_number(prescan *scan) {
    enum { SAFE_DIGITS = 18 };
    size_t first = scan->at - 1;
    bool whole = true;
    for (; scan->at < scan->text.size && scan->text.data[scan->at] &&
           strchr("0123456789.eE+-", scan->text.data[scan->at]);
         scan->at++)
        whole &= isdigit((unsigned char)scan->text.data[scan->at]) != 0;
    if (!whole || scan->at - first <= SAFE_DIGITS) return;
    qw_buf_append(&scan->rewritten, qw_str_slice(scan->text, scan->copied, scan->at));
    qw_buf_puts(&scan->rewritten, QW_JSON_BIG_INTEGER);
    scan->copied = scan->at;
}

static qw_status run_prescan(prescan *scan, size_t max_values, qw_error *err) {
    size_t depth = 0;
    size_t values = 1;
    bool last_string_has_nul = false;
    while (scan->at < scan->text.size) {
        char c = scan->text.data[scan->at++];
        if (c == '"') last_string_has_nul = skip_string(scan);
        if (c >= '0' && c <= '9') skip_number(scan);
        if (c == '\'' || c == '\0')
            return QW_FAIL(err, QW_INVALID, "invalid JSON at byte %zu: unexpected character",
                           scan->at - 1);
        if (c == ':' && last_string_has_nul)
            return QW_FAIL(err, QW_INVALID, "the JSON key before byte %zu holds a NUL", scan->at);
        if ((c == '}' || c == ']') && depth > 0) depth--;
        if ((c == '{' || c == '[') && ++depth > QW_JSON_MAX_DEPTH)
            return QW_FAIL(err, QW_INVALID, "the JSON is nested deeper than the limit of %d levels",
                           QW_JSON_MAX_DEPTH);
        if ((c == ',' || c == '{' || c == '[') && ++values > max_values)
            return QW_FAIL(err, QW_INVALID, "the JSON holds more than the limit of %zu values",
                           max_values);
    }
    return QW_OK;
}

static qw_status run_parser(qw_str text, qw_json **out, qw_error *err) {
    struct json_tokener *parser = json_tokener_new_ex(QW_JSON_MAX_DEPTH + 1);
    if (!parser) return QW_FAIL(err, QW_NO_MEMORY, "no memory to parse JSON");
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    *out = json_tokener_parse_ex(parser, text.data, (int)text.size);
    size_t end = json_tokener_get_parse_end(parser);
    /* A NUL tells the parser that no more text follows. */
    if (json_tokener_get_error(parser) == json_tokener_continue)
        *out = json_tokener_parse_ex(parser, "", 1);
    enum json_tokener_error failure = json_tokener_get_error(parser);
    json_tokener_free(parser);
    if (failure == json_tokener_success) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "invalid JSON at byte %zu: %s", end,
                   json_tokener_error_desc(failure));
}

qw_status qw_json_parse(qw_str text, size_t max_values, qw_json **out, qw_error *err) {
    *out = NULL;
    text = qw_utf8_skip_bom(text);
    if (text.size > INT_MAX) return QW_FAIL(err, QW_INVALID, "the JSON is larger than 2 GiB");
    size_t valid = qw_utf8_valid_prefix(text);
    if (valid < text.size)
        return QW_FAIL(err, QW_INVALID, "invalid JSON at byte %zu: not UTF-8", valid);
    prescan scan = {.text = text};
    qw_status st = run_prescan(&scan, max_values, err);
    if (st == QW_OK && scan.copied > 0) {
        qw_buf_append(&scan.rewritten, qw_str_from(text, scan.copied));
        text = qw_buf_str(&scan.rewritten);
    }
    if (st == QW_OK) st = run_parser(text, out, err);
    qw_buf_free(&scan.rewritten);
    return st;
}

qw_status qw_json_load(const char *dir, const char *name, qw_json **out, qw_error *err) {
    *out = NULL;
    char *path = qw_format("%s/%s", dir, name);
    qw_buf text = {0};
    qw_status st = qw_file_read(path, MAX_FILE_BYTES, &text, err);
    if (st != QW_OK) goto done;
    st = qw_json_parse(qw_buf_str(&text), MAX_FILE_VALUES, out, err);
    if (st == QW_OK && !qw_json_is_object(*out)) {
        qw_json_free(*out);
        *out = NULL;
        st = QW_FAIL(err, QW_INVALID, "expected a JSON object");
    }
    if (st != QW_OK) qw_error_prefix(err, "%s", path);
done:
    qw_buf_free(&text);
    free(path);
    return st;
}

void qw_json_free(qw_json *json) {
    json_object_put(json);
}

qw_json *qw_json_get(const qw_json *object, const char *key) {
    return qw_json_is_object(object) ? json_object_object_get(object, key) : NULL;
}

size_t qw_json_length(const qw_json *array) {
    return qw_json_is_array(array) ? json_object_array_length(array) : 0;
}

qw_json *qw_json_at(const qw_json *array, size_t index) {
    return index < qw_json_length(array) ? json_object_array_get_idx(array, index) : NULL;
}

qw_str qw_json_text(const qw_json *string) {
    if (!qw_json_is_string(string)) return QW_STR("");
    return (qw_str){json_object_get_string((qw_json *)string),
                    (size_t)json_object_get_string_len(string)};
}

qw_str qw_json_get_text(const qw_json *object, const char *key) {
    return qw_json_text(qw_json_get(object, key));
}

bool qw_json_is_true(const qw_json *value) {
    return qw_json_is_bool(value) && json_object_get_boolean(value);
}

/* NaN unless value is a number. */
static double number_of(const qw_json *value) {
    return qw_json_is_number(value) ? json_object_get_double(value) : (double)NAN;
}

bool qw_json_as_size(const qw_json *value, size_t max, size_t *out) {
    double number = number_of(value);
    if (!(number >= 0 && number == floor(number))) return false;
    size_t whole = number >= 0x1p64 ? SIZE_MAX : (size_t)number;
    if (whole > max) return false;
    *out = whole;
    return true;
}

static qw_json_member member_at(const struct lh_entry *entry) {
    if (!entry) return (qw_json_member){0};
    return (qw_json_member){entry->k, (qw_json *)entry->v, entry};
}

qw_json_member qw_json_first(const qw_json *object) {
    return member_at(qw_json_is_object(object) ? json_object_get_object(object)->head : NULL);
}

qw_json_member qw_json_next(qw_json_member member) {
    return member_at(member.entry->next);
}

qw_status qw_json_read_bool(const qw_json *object, const char *key, bool *out, qw_error *err) {
    const qw_json *value = qw_json_get(object, key);
    if (!value) return QW_OK;
    if (!qw_json_is_bool(value)) return QW_FAIL(err, QW_INVALID, "'%s' must be true or false", key);
    *out = qw_json_is_true(value);
    return QW_OK;
}

qw_status qw_json_read_size(const qw_json *object, const char *key, size_t min, size_t max,
                            size_t *out, qw_error *err) {
    const qw_json *value = qw_json_get(object, key);
    if (!value) return QW_OK;
    size_t whole = 0;
    if (qw_json_as_size(value, max, &whole) && whole >= min) {
        *out = whole;
        return QW_OK;
    }
    if (max == SIZE_MAX)
        return QW_FAIL(err, QW_INVALID, "'%s' must be a whole number of at least %zu", key, min);
    return QW_FAIL(err, QW_INVALID, "'%s' must be a whole number from %zu to %zu", key, min, max);
}

qw_status qw_json_read_float(const qw_json *object, const char *key, double min, double max,
                             float *out, qw_error *err) {
    const qw_json *value = qw_json_get(object, key);
    if (!value) return QW_OK;
    double number = number_of(value);
    if (!(number >= min && number <= max))
        return QW_FAIL(err, QW_INVALID, "'%s' must be a number from %g to %g", key, min, max);
    *out = (float)number;
    return QW_OK;
}

qw_status qw_json_read_text(const qw_json *object, const char *key, qw_str *out, qw_error *err) {
    const qw_json *value = qw_json_get(object, key);
    if (!value) return QW_OK;
    if (!qw_json_is_string(value)) return QW_FAIL(err, QW_INVALID, "'%s' must be a string", key);
    *out = qw_json_text(value);
    return QW_OK;
}

bool qw_json_equal(const qw_json *a, const qw_json *b) {
    if (json_object_get_type(a) != json_object_get_type(b)) return number_of(a) == number_of(b);
    if (qw_json_is_array(a)) {
        bool equal = qw_json_length(a) == qw_json_length(b);
        for (size_t i = 0; i < qw_json_length(a) && equal; i++)
            equal = qw_json_equal(qw_json_at(a, i), qw_json_at(b, i));
        return equal;
    }
    if (!qw_json_is_object(a)) return json_object_equal((qw_json *)a, (qw_json *)b);
    bool equal = json_object_object_length(a) == json_object_object_length(b);
    for (qw_json_member m = qw_json_first(a); m.key && equal; m = qw_json_next(m)) {
        qw_json *other = NULL;
        equal = json_object_object_get_ex(b, m.key, &other) && qw_json_equal(m.value, other);
    }
    return equal;
}

size_t qw_json_count_values(const qw_json *value) {
    size_t count = 1;
    for (size_t i = 0; i < qw_json_length(value); i++)
        count += qw_json_count_values(qw_json_at(value, i));
    for (qw_json_member m = qw_json_first(value); m.key; m = qw_json_next(m))
        count += qw_json_count_values(m.value);
    return count;
}

size_t qw_json_tree_bytes(const qw_json *value) {
    size_t bytes = qw_json_is_object(value)  ? OBJECT_BYTES
                   : qw_json_is_array(value) ? ARRAY_BYTES
                                             : SCALAR_BYTES + qw_json_text(value).size;
    for (size_t i = 0; i < qw_json_length(value); i++)
        bytes += qw_json_tree_bytes(qw_json_at(value, i));
    for (qw_json_member m = qw_json_first(value); m.key; m = qw_json_next(m))
        bytes += MEMBER_BYTES + strlen(m.key) + qw_json_tree_bytes(m.value);
    return bytes;
}

size_t qw_json_estimate_tree_bytes(qw_str text) {
    static const uint16_t BYTES[256] = {['{'] = OBJECT_BYTES + SCALAR_BYTES,
                                        ['['] = ARRAY_BYTES + SCALAR_BYTES,
                                        [':'] = MEMBER_BYTES,
                                        [','] = SCALAR_BYTES};
    size_t bytes = SCALAR_BYTES + text.size;
    for (size_t i = 0; i < text.size; i++) {
        long escaped = text.data[i] == '\\' ? escape_at(text, i) : -1;
        bytes += BYTES[escaped >= 0 && escaped < 0x80 ? escaped : (uint8_t)text.data[i]];
    }
    return bytes;
}

qw_json *qw_json_string(qw_str text) {
    return json_object_new_string_len(text.size ? text.data : "", (int)text.size);
}
