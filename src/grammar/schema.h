/* schema.h: what a tool's JSON Schema says about one parameter. The model writes every value as
 * bare text, so only the schema tells 3.10 from "3.10". */
#pragma once
#include "base/json.h"

enum {
    QW_TYPE_STRING = 1,
    QW_TYPE_NULL = 2,
    QW_TYPE_BOOLEAN = 4,
    QW_TYPE_INTEGER = 8,
    QW_TYPE_FRACTION = 16, /* "number" is this and QW_TYPE_INTEGER. */
    QW_TYPE_ARRAY = 32,
    QW_TYPE_OBJECT = 64,
    QW_TYPE_ANY = 127,
};

enum { QW_MAX_NAME_BYTES = 256 }; /* Of a tool or a parameter. */

/* Whether the reply parser would read this name back from within a tag. */
bool qw_name_fits_tag(qw_str name);

/* For a value of "type". QW_TYPE_ANY if it is unknown. */
unsigned qw_schema_type_named(qw_str name);

/* The schema within `root` that this one refers to, or NULL. */
const qw_json *qw_schema_referent(const qw_json *root, const qw_json *schema);

/* The types that the parameter may have. `parameters` may be NULL. */
unsigned qw_schema_types(const qw_json *parameters, const char *name);

/* Whether leaving the parameter out means the same as `value`. */
bool qw_schema_is_default(const qw_json *parameters, const char *name, const qw_json *value);

/* Appends the JSON for a parameter's text: a value of one of the other types if the text is one,
 * and otherwise a string. */
void qw_schema_convert(unsigned types, qw_str text, qw_buf *out);
