/* schema_subtract.h: the values of a union that do not fit a schema, for `not`, `oneOf` and `if`.
 * Private to the schema compiler.
 *
 * A value fails a schema if it fails any keyword, so the result is a union with a part for each way
 * to fail. Ways that no form can express, such as having two equal items, are left out. */
#pragma once
#include "grammar/schema_reader.h"

/* References and combinators inside each other, with no list or object between them. */
enum { QW_MAX_SCHEMA_CHAIN = 128 };

/* The compiler's services. Rules are expanded on demand, which may itself subtract. */
typedef struct qw_expander {
    qw_schema_reader *reader;
    /* The values of `forms` that fit the schema. */
    qw_range (*restrict_to)(struct qw_expander *expander, qw_range forms, const qw_json *schema);
    /* Expands a member's rule early. False if it depends on one that is being expanded. */
    bool (*try_expand)(struct qw_expander *expander, qw_rule_id rule, qw_range *out);
    /* Bracket each level of a chain. After `enter` has returned false, `leave` is not called. */
    bool (*enter)(struct qw_expander *expander, const qw_json *schema);
    void (*leave)(struct qw_expander *expander);
} qw_expander;

qw_range qw_subtract_schema(qw_expander *expander, qw_range forms, const qw_json *schema);

/* The schema that "$ref" points to. NULL if it has none, or one that is then rejected. */
const qw_json *qw_read_referent(qw_schema_reader *reader, const qw_json *schema);
