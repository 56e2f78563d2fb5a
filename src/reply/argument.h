/* argument.h: gives an argument the JSON type that its tool's schema asks for. */
#pragma once
#include "grammar/schema.h"

/* Appends the JSON for the text of the parameter `key`, which may have these `types`: a value of
 * another type than string if the text is one, and otherwise a string. `parameters` is the tool's
 * schema, or NULL. */
void qw_argument_from_text(const qw_json *parameters, const char *key, unsigned types, qw_str text,
                           qw_buf *out);

/* The same for an argument that the model wrote within a JSON object. */
void qw_argument_from_json(const qw_json *parameters, const char *key, qw_json *value, qw_buf *out);

/* Whether every value that starts with this text is a string, so that it can be streamed. */
bool qw_argument_is_surely_string(unsigned types, qw_str start);
