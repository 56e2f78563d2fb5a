/* schema_compile.h: compiles JSON Schema into a grammar. */
#pragma once
#include "grammar/grammar.h"

typedef enum {
    /* Types, constants, bounds, properties, items, references, allOf, and anyOf and oneOf as plain
     * unions. Other keywords are ignored. */
    QW_ENFORCE_BASIC,
    QW_ENFORCE_POSSIBLE, /* Also every other keyword that can be enforced. */
    QW_ENFORCE_STRICT,   /* Also oneOf's exclusiveness. A keyword that cannot be is an error. */
} qw_enforcement;

#define QW_PARAMETER_END "</parameter>"

/* These borrow the JSON for the grammar's lifetime. The rule's height says whether any value fits.
 * A NULL schema takes every value. */
QW_MUST_USE qw_status qw_compile_schema(qw_grammar *grammar, const qw_json *schema,
                                        qw_enforcement enforcement, qw_rule_id *out, qw_error *err);

/* Only the objects that can be written as a call's parameters. */
QW_MUST_USE qw_status qw_compile_arguments(qw_grammar *grammar, const qw_json *schema,
                                           qw_enforcement enforcement, qw_rule_id *out,
                                           qw_error *err);

/* Any parameters, under any names that a tag can hold. */
QW_MUST_USE qw_status qw_compile_free_arguments(qw_grammar *grammar, qw_rule_id *out,
                                                qw_error *err);

/* The strings that the regular expression matches in full or, if its data is NULL, those of the
 * array `choices`. None begins with a line break if `trims_line_breaks`. */
QW_MUST_USE qw_status qw_compile_text(qw_grammar *grammar, qw_str regex, const qw_json *choices,
                                      bool trims_line_breaks, qw_rule_id *out, qw_error *err);

/* For a rule that no value fits: appends the path of a required property that is to blame, as in
 * "a.b", if there is one. */
void qw_blame_property(const qw_grammar *grammar, qw_rule_id rule, qw_buf *out);
