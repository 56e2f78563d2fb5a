/* json.h: reading JSON with json-c, behind a guard that bounds its cost, and writing it as text.
 *
 * Accessors take NULL, which is also how json-c spells null: an absent member and a null one are
 * the same thing here. */
#pragma once
#include <json.h>

#include "base/buffer.h"
#include "base/error.h"

typedef struct json_object qw_json;

enum { QW_JSON_MAX_DEPTH = 128 };

/* json-c clamps integers to 64 bits but keeps the text of a double, so the guard turns longer ones
 * into doubles with this ending. */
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

/* Key order aside, and 1 equals 1.0. */
bool qw_json_equal(const qw_json *a, const qw_json *b);

/* With everything inside it. */
size_t qw_json_count_values(const qw_json *value);

qw_json *qw_json_string(qw_str text);

/* --- json_write.c --- */

/* Appends a quoted string, escaped as Python does without ensure_ascii. Bytes that are not UTF-8
 * become U+FFFD. */
void qw_json_quote(qw_buf *out, qw_str text);
void qw_json_escape(qw_buf *out, qw_str text); /* The same without the quotes. */

/* Appends the bytes as a list of numbers. */
void qw_json_list_bytes(qw_buf *out, qw_str bytes);

/* These append a further member of an object: `,"key":value`. The key needs no escaping.
 * A number has six digits, and is null unless it is finite. */
void qw_json_put_text(qw_buf *out, const char *key, qw_str text);
void qw_json_put_number(qw_buf *out, const char *key, double number);
