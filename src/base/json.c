#include "base/json.h"

#include <math.h>
#include <stdlib.h>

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

qw_status qw_json_require_size(const qw_json *object, const char *key, size_t min, size_t max,
                               size_t *out, qw_error *err) {
    if (!qw_json_get(object, key)) return QW_FAIL(err, QW_INVALID, "'%s' is missing", key);
    return qw_json_read_size(object, key, min, max, out, err);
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

qw_json *qw_json_string(qw_str text) {
    return json_object_new_string_len(text.size ? text.data : "", (int)text.size);
}
