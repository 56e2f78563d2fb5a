#include "api/protocols/fields.h"

#include <stdio.h>
#include <strings.h>

qw_status qw_read_each(const qw_json *object, const char *key, qw_element_fn *read, void *context,
                       qw_error *err) {
    const qw_json *array = qw_json_get(object, key);
    if (array && !qw_json_is_array(array))
        return QW_FAIL(err, QW_INVALID, "'%s' must be a list", key);
    for (size_t i = 0; i < qw_json_length(array); i++) {
        const qw_json *element = qw_json_at(array, i);
        qw_status st = qw_json_is_object(element) ? read(context, element, i, err)
                                                  : QW_FAIL(err, QW_INVALID, "must be an object");
        if (st == QW_OK) continue;
        qw_error_prefix(err, "%s[%zu]", key, i);
        return st;
    }
    return QW_OK;
}

const qw_json *qw_field_at(const qw_json *body, const char *path) {
    char key[64];
    size_t size = strcspn(path, ".");
    snprintf(key, sizeof key, "%.*s", (int)size, path);
    const qw_json *value = qw_json_get(body, key);
    return path[size] ? qw_field_at(value, path + size + 1) : value;
}

bool qw_field_is_set(const qw_json *value) {
    return qw_json_is_true(value) || qw_json_is_number(value) || qw_json_text(value).size > 0 ||
           qw_json_length(value) > 0 || qw_json_first(value).key;
}

bool qw_is_one_of(qw_str text, const char *words) {
    for (size_t size = 0; *words; words += size + (words[size] == ' ')) {
        size = strcspn(words, " ");
        if (size == text.size && strncasecmp(words, text.data, size) == 0) return true;
    }
    return false;
}

qw_str qw_keep_member(qw_generation_request *request, const qw_json *object, const char *key) {
    return qw_keep_text(request, qw_json_get_text(object, key));
}

qw_status qw_read_name(qw_generation_request *request, const qw_json *object, qw_str *out,
                       qw_error *err) {
    *out = qw_keep_member(request, object, "name");
    if (qw_json_is_string(qw_json_get(object, "name"))) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "'name' is missing");
}

qw_status qw_read_token_ids(const qw_tokenizer *tokenizer, const qw_json *array, qw_tokens *out,
                            qw_error *err) {
    for (size_t i = 0; i < qw_json_length(array); i++) {
        size_t id = 0;
        if (!qw_json_as_size(qw_json_at(array, i), INT32_MAX, &id) ||
            !qw_tokenizer_knows(tokenizer, id))
            return QW_FAIL(err, QW_INVALID,
                           "element %zu is not a token id of this model, which has %zu tokens", i,
                           tokenizer->vocab.size);
        QW_PUSH(out, (qw_token)id);
    }
    return QW_OK;
}

int qw_plain_type_size(qw_str type) {
    return (int)qw_min(strspn(type.data, "abcdefghijklmnopqrstuvwxyz0123456789_"), 40);
}
