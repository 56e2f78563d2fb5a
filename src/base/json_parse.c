/* Parses JSON with json-c, after a scan that enforces the limits. */
#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/utf8.h"

/* The largest file that we read is a tokenizer of 20 MB and a million values. */
#define MAX_FILE_BYTES (128 * QW_MIB)
#define MAX_FILE_VALUES ((size_t)4000000)

/* json-c takes a string byte by byte, which is most of the time of a request with images. So a long
 * value without escapes is lifted out of the text, and put into the tree afterwards. Its place is
 * held by this byte, which UTF-8 never has, and its number. */
#define LIFTED_MARK "\xff"
enum { MIN_LIFTED_BYTES = 4096 };

typedef struct {
    qw_str value;
    size_t end; /* Of its placeholder, in the rewritten text. */
    size_t removed_bytes;
} lifted_string;

/* A scan of the text before json-c parses it. It limits the nesting and the number of values, since
 * a tree can take hundreds of times the memory of its text. It also decodes surrogate escapes, some
 * of which json-c gets wrong. */
typedef struct {
    qw_str text;
    size_t at;
    qw_buf rewritten; /* Holds text up to `copied`, once something had to be replaced. */
    size_t copied;
    QW_ARRAY(lifted_string) lifted;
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

static bool ends_plain_text(char c) {
    return (c == '"') | (c == '\\') | ((unsigned char)c < ' ');
}

static bool is_key(qw_str after_quote) {
    size_t at = 0;
    while (at < after_quote.size && isspace((unsigned char)after_quote.data[at])) at++;
    return at < after_quote.size && after_quote.data[at] == ':';
}

/* Moves over the start of a string, and lifts the string if that was all of it. */
static void skip_plain_text(prescan *scan) {
    qw_str rest = qw_str_from(scan->text, scan->at);
    size_t size = qw_str_span_until(rest, ends_plain_text);
    if (size >= MIN_LIFTED_BYTES && size < rest.size && rest.data[size] == '"' &&
        !is_key(qw_str_from(rest, size + 1))) {
        qw_buf *out = &scan->rewritten;
        qw_buf_append(out, qw_str_slice(scan->text, scan->copied, scan->at));
        size_t start = out->size;
        qw_buf_printf(out, LIFTED_MARK "%zu", scan->lifted.count);
        QW_PUSH(&scan->lifted,
                (lifted_string){{rest.data, size}, out->size, size - (out->size - start)});
        scan->copied = scan->at + size;
    }
    scan->at += size;
}

/* Moves past a string whose opening quote has been read. Returns whether it holds a NUL. */
static bool skip_string(prescan *scan) {
    bool has_nul = false;
    skip_plain_text(scan);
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

static bool restore_lifted(const prescan *scan, qw_json *value) {
    qw_str text = qw_json_text(value);
    if (qw_str_starts(text, LIFTED_MARK)) {
        qw_str lifted = scan->lifted.items[strtoul(text.data + 1, NULL, 10)].value;
        return json_object_set_string_len(value, lifted.data, (int)lifted.size);
    }
    for (size_t i = 0; i < qw_json_length(value); i++)
        if (!restore_lifted(scan, qw_json_at(value, i))) return false;
    for (qw_json_member m = qw_json_first(value); m.key; m = qw_json_next(m))
        if (!restore_lifted(scan, (qw_json *)m.value)) return false;
    return true;
}

/* An offset in the rewritten text, with the lifted strings counted. */
static size_t offset_with_lifted(const prescan *scan, size_t offset) {
    size_t removed = 0;
    for (size_t i = 0; i < scan->lifted.count && scan->lifted.items[i].end <= offset; i++)
        removed += scan->lifted.items[i].removed_bytes;
    return offset + removed;
}

static qw_status run_parser(const prescan *scan, qw_str text, qw_json **out, qw_error *err) {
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
    if (failure != json_tokener_success)
        return QW_FAIL(err, QW_INVALID, "invalid JSON at byte %zu: %s",
                       offset_with_lifted(scan, end), json_tokener_error_desc(failure));
    if (scan->lifted.count == 0 || restore_lifted(scan, *out)) return QW_OK;
    qw_json_free(*out);
    *out = NULL;
    return QW_FAIL(err, QW_NO_MEMORY, "no memory to parse JSON");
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
    if (st == QW_OK) st = run_parser(&scan, text, out, err);
    qw_buf_free(&scan.rewritten);
    free(scan.lifted.items);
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

/* --- The memory of a tree --- */

/* The heap that json-c 0.16 takes for each kind of value, with the allocator's overhead. An object
 * starts with a hash table of 16 entries, and an array with room for 32. */
enum { OBJECT_BYTES = 880, ARRAY_BYTES = 400, SCALAR_BYTES = 96, MEMBER_BYTES = 128 };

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

/* A sum, since GCC makes branches of so many alternatives. */
static bool may_add_to_tree(char c) {
    return (uint8_t)((c == '{') + (c == '[') + (c == ':') + (c == ',') + (c == '\\'));
}

size_t qw_json_estimate_tree_bytes(qw_str text) {
    static const uint16_t BYTES[256] = {['{'] = OBJECT_BYTES + SCALAR_BYTES,
                                        ['['] = ARRAY_BYTES + SCALAR_BYTES,
                                        [':'] = MEMBER_BYTES,
                                        [','] = SCALAR_BYTES};
    size_t bytes = SCALAR_BYTES + text.size;
    for (size_t i = 0; (i += qw_str_span_until(qw_str_from(text, i), may_add_to_tree)) < text.size;
         i++) {
        long escaped = escape_at(text, i);
        bytes += BYTES[escaped >= 0 && escaped < 0x80 ? escaped : (uint8_t)text.data[i]];
    }
    return bytes;
}
