/* schema_reader.h: reads the keywords that constrain one type of value into forms, and keeps the
 * first problem that it meets. Private to the schema compiler. */
#pragma once
#include "grammar/grammar.h"

typedef struct {
    const qw_json *schema;
    const char *property;      /* The nearest one above the schema, or NULL. */
    const char *keyword, *why; /* Static. `why` may be NULL. */
} qw_schema_problem;

typedef struct {
    qw_grammar *grammar;
    const qw_json *root;
    bool basic;           /* Only the keywords of QW_ENFORCE_BASIC are read. */
    const char *property; /* The nearest one above the schema that is being read. */
    uint32_t order;       /* Counts properties, in the order of their declaration. */
    qw_schema_problem unenforced;
} qw_schema_reader;

/* Records that a keyword is not enforced, unless another was recorded before. */
void qw_reader_reject(qw_schema_reader *reader, const qw_json *schema, const char *keyword,
                      const char *why);
void qw_reader_reject_malformed(qw_schema_reader *reader, const qw_json *schema,
                                const char *keyword);

/* Sets `property`, and returns what it was. */
const char *qw_reader_enter(qw_schema_reader *reader, const char *property);

/* These give NULL for a keyword that is absent, is left out by `basic`, or has the wrong type. */
const qw_json *qw_read_keyword(const qw_schema_reader *reader, const qw_json *schema,
                               const char *keyword);
const qw_json *qw_read_typed(qw_schema_reader *reader, const qw_json *schema, const char *keyword,
                             json_type type);
const qw_json *qw_read_subschema(qw_schema_reader *reader, const qw_json *schema,
                                 const char *keyword);

/* The rule for a schema that stands under this keyword of `parent`. NULL gives QW_RULE_ANY. */
qw_rule_id qw_read_rule(qw_schema_reader *reader, const qw_json *parent, const char *keyword,
                        const qw_json *schema);

/* NULL if the pattern cannot be compiled. */
qw_dfa *qw_read_pattern(qw_schema_reader *reader, const qw_json *schema, const char *keyword,
                        qw_str pattern, qw_regex_reading reading);

unsigned qw_read_types(qw_schema_reader *reader, const qw_json *schema); /* QW_TYPE bits. */
qw_bounds qw_read_bounds(qw_schema_reader *reader, const qw_json *schema);

/* A form with the bounds on characters, items or properties that the schema gives this kind. */
qw_form qw_read_size(qw_schema_reader *reader, const qw_json *schema, qw_form_kind kind);

/* The schemas of a list's first items and of the others, in the spelling of any draft. */
typedef struct {
    const qw_json *first, *rest;
} qw_item_schemas;
qw_item_schemas qw_read_item_schemas(qw_schema_reader *reader, const qw_json *schema);

/* What the keywords for single types allow together: all but references, unions, conditions,
 * `propertyNames`, `contains` and constants. */
qw_range qw_read_type_keywords(qw_schema_reader *reader, const qw_json *schema);

/* null, true and false, as far as the types have them. */
qw_form_id qw_read_constants(qw_schema_reader *reader, unsigned types);

/* The union of a list of values or, if `list` is NULL, one value. */
qw_range qw_read_values(qw_schema_reader *reader, const qw_json *list, const qw_json *one);

/* A property that comes after the declared ones. */
qw_entry qw_undeclared_property(qw_schema_reader *reader, qw_str name, qw_rule_id rule,
                                bool required);

/* Any object whose property fits the rule. */
qw_form_id qw_object_with(qw_schema_reader *reader, qw_str name, qw_rule_id rule, bool required);

/* Any list that has an item at this index, which fits the rule. */
qw_form_id qw_list_with(qw_schema_reader *reader, size_t index, qw_rule_id rule);

/* An undeclared key may use only the short escapes, so that it has one spelling. This drops the
 * keys that would need others, and returns false if none is left. */
bool qw_keep_writable_keys(qw_grammar *grammar, qw_wildcard *wildcard);

/* Whether the JSON is a string that can be a key. */
bool qw_is_property_name(const qw_json *name);
