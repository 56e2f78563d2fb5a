/* python_literal.h: reads a list or an object that the model wrote in Python's notation. */
#pragma once
#include "base/json.h"

/* Parses JSON or, failing that, a Python literal. Unquoted keys, as in JavaScript, are accepted
 * too. NaN and infinity are not. On success the caller frees *out, which is NULL for null. */
QW_MUST_USE bool qw_parse_json_or_python(qw_str text, qw_json **out);

/* The same for JSON alone. */
QW_MUST_USE bool qw_parse_finite_json(qw_str text, qw_json **out);
