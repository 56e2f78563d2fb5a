/* grammar.h: sets of JSON values.
 *
 * A rule is a union of forms, and a form is one kind of value with its constraints. Forms name the
 * rules of their members by id, and a rule gets its forms only when schema_compile.c expands it, so
 * rules may be recursive. One thread builds a grammar; after that it is read-only.
 *
 * A grammar may leave out values that its schema allows, but never has one that the schema forbids.
 */
#pragma once
#include "grammar/number.h"
#include "grammar/patterns.h"

enum {
    QW_MAX_NESTING = 64, /* Of lists and objects in the output. */
    QW_MAX_ALTERNATIVES = 256,
    QW_MAX_GRAMMAR_WORK = 1000000, /* A unit takes some tens of bytes and nanoseconds. */
    QW_EMPTY = 255,                /* The height of a rule or form that no value fits. */
};

typedef uint32_t qw_rule_id;
enum { QW_RULE_ANY, QW_RULE_NONE, QW_RULE_OBJECT };

/* The form that takes every value of a kind has that kind as its id. */
typedef uint32_t qw_form_id;

typedef struct {
    uint32_t first, count;
} qw_range;

/* What a form spells out: a literal, a property, or one of the first items of a list. */
typedef struct {
    qw_str spelling;      /* As JSON, with its quotes. */
    qw_str name;          /* Of a property. */
    const qw_json *value; /* Of a literal string or number. */
    qw_rule_id rule;
    bool required;
    uint32_t order; /* Properties were declared in this order. */
    uint32_t rank;  /* Among the required ones. */
} qw_entry;

typedef QW_ARRAY(qw_entry) qw_entries;

/* Keys that an object may have besides its entries, and the rule for their values. */
typedef struct {
    qw_form_id keys; /* A form of strings. */
    qw_rule_id rule;
    bool is_explicit; /* The schema asks for such keys, and does not just tolerate them. */
} qw_wildcard;

typedef QW_ARRAY(qw_wildcard) qw_wildcards;

typedef enum { QW_LITERALS, QW_NUMBERS, QW_STRINGS, QW_LISTS, QW_OBJECTS } qw_form_kind;

typedef struct {
    qw_form_kind kind;
    qw_range entries;     /* Sorted by spelling, except a list's. */
    qw_range wildcards;   /* Where two have a key in common, they have the same rule. */
    qw_rule_id rest;      /* For the items that have no entry. */
    uint32_t least, most; /* Characters, items or properties. */
    uint32_t required;    /* How many of the properties are. */
    qw_dfa *pattern;      /* Or NULL. */
    qw_bounds bounds;
    bool declares_properties, unique_items;
    uint8_t height; /* The least nesting of a value that fits. */
} qw_form;

typedef enum {
    QW_FROM_SCHEMA,
    QW_FROM_NEGATION,  /* What does not fit the schema. */
    QW_FROM_VALUE,     /* Only `json` itself fits. */
    QW_FROM_PARTS,     /* What fits all of the parts. */
    QW_FROM_PARAMETER, /* What fits the one part and can stand between a parameter's tags. */
    QW_FROM_FORMS,     /* The forms were given. */
} qw_rule_source;

typedef struct {
    qw_rule_source source;
    const qw_json *json;
    const char *property; /* The nearest one above it, for errors; or NULL. */
    qw_range parts;       /* In `ids`. */
    qw_range forms;       /* In `ids`, once it is expanded. */
    bool expanded;
    uint8_t height;
} qw_rule;

typedef struct {
    QW_ARRAY(qw_rule) rules;
    QW_ARRAY(qw_form) forms;
    qw_entries entries;
    qw_wildcards wildcards;
    qw_ids ids;
    qw_strings spellings;
    qw_patterns patterns;
    qw_json *known; /* The ids of rules, by a description of what they were made from. */
    qw_work_budget budget;
    size_t measured_rules, measured_forms;
    bool too_wide; /* A union or an object's wildcards passed QW_MAX_ALTERNATIVES. */
} qw_grammar;

void qw_grammar_init(qw_grammar *grammar);
void qw_grammar_free(qw_grammar *grammar); /* Accepts a zeroed one. */

/* Counts work, and says whether the grammar is still within all its limits. Past them every result
 * is well-formed but meaningless, and comes quickly. */
bool qw_grammar_spend(qw_grammar *grammar, size_t units);

/* These give the same id for the same rule. The JSON and the name must outlive the grammar. */
qw_rule_id qw_grammar_rule(qw_grammar *grammar, qw_rule_source source, const qw_json *json,
                           const char *property);
qw_rule_id qw_grammar_both(qw_grammar *grammar, qw_rule_id a, qw_rule_id b);
qw_rule_id qw_grammar_parameter(qw_grammar *grammar, qw_rule_id value);

qw_rule_id qw_grammar_rule_of_forms(qw_grammar *grammar, qw_range forms);
void qw_grammar_define(qw_grammar *grammar, qw_rule_id rule, qw_range forms);

/* An entry for a property, and one for any value but a list or an object. Both borrow. */
qw_entry qw_grammar_key(qw_grammar *grammar, qw_str name);
qw_entry qw_grammar_literal(qw_grammar *grammar, const qw_json *value);

/* A form that takes every value of its kind, to be narrowed and added. */
qw_form qw_form_of(qw_form_kind kind);

/* Copies the wildcards into the grammar, for a form's field, and frees them. */
qw_range qw_grammar_add_wildcards(qw_grammar *grammar, qw_wildcards *wildcards);

/* Adds the form with these entries, which it frees. `entries` may be NULL. Of two with one spelling
 * the earlier stays, and is required if either is. The height of a scalar is set at once. */
qw_form_id qw_grammar_add(qw_grammar *grammar, qw_form form, qw_entries *entries);

/* The union of the forms, which it frees, as a range of `ids`. */
qw_range qw_grammar_unite(qw_grammar *grammar, qw_ids *forms);

/* Ends one schema: sets the height of each new list, object and rule. A rule that is not expanded
 * by then is empty, and the next schema shares no rule with this one. */
void qw_grammar_measure(qw_grammar *grammar);

static inline qw_string_set qw_form_strings(const qw_form *form) {
    return (qw_string_set){form->pattern, form->least, form->most};
}

static inline qw_rule_id qw_item_rule(const qw_grammar *g, const qw_form *list, size_t index) {
    return index < list->entries.count ? g->entries.items[list->entries.first + index].rule
                                       : list->rest;
}

/* Whether the model may write these keys. Left free, it would invent properties beside the declared
 * ones, so it may only where the schema asks for them or needs them. */
static inline bool qw_wildcard_is_offered(const qw_form *object, const qw_wildcard *wildcard) {
    return wildcard->is_explicit || !object->declares_properties ||
           object->least > object->entries.count;
}

/* These return NULL if there is none. */
const qw_entry *qw_form_find(const qw_grammar *grammar, const qw_form *form, qw_str spelling);
const qw_wildcard *qw_form_wildcard(const qw_grammar *grammar, const qw_form *object, qw_str name);

void qw_entries_sort(qw_entries *entries); /* By spelling. There is at least one. */

/* Of sorted entries that share `offset` bytes, those whose next byte is this one. */
qw_range qw_entries_narrow(const qw_entry *entries, qw_range range, size_t offset, uint8_t byte);
