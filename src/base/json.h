/* json.h: parses JSON with json-c, within limits on its depth and size, and writes JSON as text.
 *
 * Accessors accept NULL. json-c also represents null as NULL, so an absent member and a null one
 * are treated alike. */
#pragma once
#include <json.h>

#include "base/buffer.h"
#include "base/error.h"

typedef struct json_object qw_json;

enum { QW_JSON_MAX_DEPTH = 128 };

/* json-c clamps integers to 64 bits but keeps the text of a double. Longer integers therefore get
 * this suffix before parsing, which makes them doubles and preserves their digits. */
#define QW_JSON_BIG_INTEGER "E+000"

/* Accepts a byte order mark. A lone surrogate becomes U+FFFD. Release *out with qw_json_free. */
QW_MUST_USE qw_status qw_json_parse(qw_str text, size_t max_values, qw_json **out, qw_error *err);

/* Reads dir/name, which must hold an object. QW_NOT_FOUND if the file is absent. */
QW_MUST_USE qw_status qw_json_load(const char *dir, const char *name, qw_json **out, qw_error *err);
void qw_json_free(qw_json *json);

/* Lenient accessors: a value of another type gives NULL, 0 or the empty string. */
qw_json *qw_json_get(const qw_json *object, const char *key);
size_t qw_json_length(const qw_json *array);
qw_json *qw_json_at(const qw_json *array, size_t index);
qw_str qw_json_text(const qw_json *string); /* NUL-terminated; lives as long as the tree. */
qw_str qw_json_get_text(const qw_json *object, const char *key);
bool qw_json_is_true(const qw_json *value);

static inline bool qw_json_is_bool(const qw_json *value) {
    return json_object_is_type(value, json_type_boolean);
}

static inline bool qw_json_is_number(const qw_json *value) {
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

static inline bool qw_json_is_string(const qw_json *value) {
    return json_object_is_type(value, json_type_string);
}

static inline bool qw_json_is_array(const qw_json *value) {
    return json_object_is_type(value, json_type_array);
}

static inline bool qw_json_is_object(const qw_json *value) {
    return json_object_is_type(value, json_type_object);
}

/* Whether value is a whole number from 0 to max. 8.0 counts. */
QW_MUST_USE bool qw_json_as_size(const qw_json *value, size_t max, size_t *out);

/* Walks an object in the order of its text:
 *     for (qw_json_member m = qw_json_first(object); m.key; m = qw_json_next(m)) */
typedef struct {
    const char *key;
    qw_json *value;
    const struct lh_entry *entry;
} qw_json_member;
qw_json_member qw_json_first(const qw_json *object);
qw_json_member qw_json_next(qw_json_member member);

/* Checked accessors: an absent member leaves *out alone, and a wrong one is named in the error. */
QW_MUST_USE qw_status qw_json_read_bool(const qw_json *object, const char *key, bool *out,
                                        qw_error *err);
QW_MUST_USE qw_status qw_json_read_size(const qw_json *object, const char *key, size_t min,
                                        size_t max, size_t *out, qw_error *err);
QW_MUST_USE qw_status qw_json_read_float(const qw_json *object, const char *key, double min,
                                         double max, float *out, qw_error *err);
QW_MUST_USE qw_status qw_json_read_text(const qw_json *object, const char *key, qw_str *out,
                                        qw_error *err);

/* Like qw_json_read_size, but an absent member is an error too. */
QW_MUST_USE qw_status qw_json_require_size(const qw_json *object, const char *key, size_t min,
                                           size_t max, size_t *out, qw_error *err);

/* Ignores the order of keys; 1 equals 1.0. */
bool qw_json_equal(const qw_json *a, const qw_json *b);

/* Counts the value and all values nested in it. */
size_t qw_json_count_values(const qw_json *value);

/* About how much memory the tree takes. */
size_t qw_json_tree_bytes(const qw_json *value);

/* An upper estimate of qw_json_tree_bytes for text that is yet to be parsed. It includes the trees
 * of any JSON that is quoted inside the text's strings. */
size_t qw_json_estimate_tree_bytes(qw_str text);

qw_json *qw_json_string(qw_str text);

/* --- Writing (json_write.c) ---
 *
 * The writer appends compact JSON straight to a buffer, so a stream's many small events need no
 * tree. Each call writes a member of the open object, or, with a NULL key, an element of the open
 * array or the top-level value. It adds the comma itself, unless the buffer is empty or ends in an
 * opening bracket, a colon or white space.
 *
 *     qw_json_begin_object(out, NULL);
 *     qw_json_put_size(out, "tokens", 3);
 *     qw_json_end_object(out);                       {"tokens":3} */

void qw_json_begin_object(qw_buf *out, const char *key);
void qw_json_end_object(qw_buf *out);
void qw_json_begin_array(qw_buf *out, const char *key);
void qw_json_end_array(qw_buf *out);

/* Writes only the key of a member. Its value follows, written with a NULL key. */
void qw_json_put_key(qw_buf *out, qw_str key);

void qw_json_put_text(qw_buf *out, const char *key, qw_str text);
void qw_json_put_string(qw_buf *out, const char *key, const char *text); /* NULL gives null. */
void qw_json_put_size(qw_buf *out, const char *key, size_t number);
void qw_json_put_bool(qw_buf *out, const char *key, bool value);
void qw_json_put_null(qw_buf *out, const char *key);
void qw_json_put_bytes(qw_buf *out, const char *key, qw_str bytes); /* As a list of numbers. */

/* Nanoseconds since 1970, as RFC 3339 text in UTC, to the microsecond. */
void qw_json_put_time(qw_buf *out, const char *key, uint64_t wall_ns);

/* Copies text that is already JSON: a value or, with a NULL key, several members or elements. */
void qw_json_put_raw(qw_buf *out, const char *key, qw_str json);

/* These write null for a number that is not finite. */
void qw_json_put_number(qw_buf *out, const char *key, double number); /* Six significant digits. */
void qw_json_put_float(qw_buf *out, const char *key, float number);   /* Reads back exactly. */
void qw_json_put_decimal(qw_buf *out, const char *key, double number, int decimals);

/* Appends a quoted string and no comma. It is escaped as Python does without ensure_ascii, and
 * bytes that are not UTF-8 become U+FFFD. */
void qw_json_quote(qw_buf *out, qw_str text);
void qw_json_escape(qw_buf *out, qw_str text); /* The same without the quotes. */
