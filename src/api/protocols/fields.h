/* fields.h: reads the request fields that several protocols have. Unknown fields are ignored. */
#pragma once
#include "api/generation_request.h"

/* Calls `read` on each element of the array object[key], which must be an object. An error is
 * prefixed with the element's position. */
typedef qw_status qw_element_fn(void *context, const qw_json *element, size_t index, qw_error *err);
QW_MUST_USE qw_status qw_read_each(const qw_json *object, const char *key, qw_element_fn *read,
                                   void *context, qw_error *err);

/* The value at a path such as "reasoning.effort", or NULL. */
const qw_json *qw_field_at(const qw_json *body, const char *path);

/* Whether a value asks for anything: it is not null, false, or an empty string, list or object. */
bool qw_field_is_set(const qw_json *value);

/* Whether `text` is one of the space-separated words, in any case. */
bool qw_is_one_of(qw_str text, const char *words);

/* Keeps a copy of object[key], or of "" if that is not a string. */
qw_str qw_keep_member(qw_generation_request *request, const qw_json *object, const char *key);

/* Keeps a copy of object["name"], which must be a string. */
QW_MUST_USE qw_status qw_read_name(qw_generation_request *request, const qw_json *object,
                                   qw_str *out, qw_error *err);

QW_MUST_USE qw_status qw_read_token_ids(const qw_tokenizer *tokenizer, const qw_json *array,
                                        qw_tokens *out, qw_error *err);

/* A client's `type` is quoted to the model in a placeholder. This is its plain start, as a size. */
int qw_plain_type_size(qw_str type);
