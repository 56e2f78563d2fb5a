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

/* The one type of a value. 3.0 is an integer, as JSON Schema has it. */
unsigned qw_schema_type_of(const qw_json *value);

/* One level of a path into the arguments: a member's key or, if that is NULL, an item's index. */
typedef struct {
    const char *key;
    size_t index;
} qw_path_part;

/* In all of these, `parameters` is a tool's schema or NULL. */

/* The types that a parameter, or a value within one, may have. QW_TYPE_ANY if it is undeclared. */
unsigned qw_schema_types(const qw_json *parameters, const char *name);
unsigned qw_schema_types_at(const qw_json *parameters, const qw_path_part *path, size_t depth);

bool qw_schema_declares(const qw_json *parameters, const char *name);

/* Whether a required parameter is missing from the object `given`, or null in it. */
bool qw_schema_lacks_required(const qw_json *parameters, const qw_json *given);

/* Whether the parameter has a declared default that equals `value`. */
bool qw_schema_is_default(const qw_json *parameters, const char *name, const qw_json *value);
