/* grammar.h: sets of JSON values, and their unions and intersections.
 *
 * A rule is a union of forms, and a form is one kind of value with its bounds. Forms name the rules
 * of their members by id, and a rule gets its forms only when it is expanded (keywords.h), so rules
 * may be recursive. One thread builds a grammar; after that it is read-only. */
#pragma once
#include "base/json.h"
#include "base/memory.h"
#include "grammar/number.h"

enum {
    QW_MAX_NESTING = 64, /* Of lists and objects in the output. */
    QW_MAX_ALTERNATIVES = 256,
    QW_MAX_GRAMMAR_WORK = 1000000, /* A step takes some tens of bytes and nanoseconds. */
    QW_NEVER = 255,                /* The height of what no value fits. */
};

#define QW_UNBOUNDED UINT32_MAX

typedef uint32_t qw_rule_id;
enum { QW_RULE_ANY, QW_RULE_NONE, QW_RULE_OBJECT };

typedef struct {
    uint32_t first, count;
} qw_range;

/* A literal, a property, or an item at the start of a list. */
typedef struct {
    qw_str spelling;      /* As JSON, with its quotes. */
    const qw_json *value; /* Of a literal. */
    qw_rule_id rule;
    bool required;
    bool fits_tag;  /* The property can be a parameter of a call. */
    uint32_t order; /* Properties were declared in this order. */
    uint32_t rank;  /* Among the required ones. */
} qw_word;

typedef QW_ARRAY(qw_word) qw_words;

typedef enum { QW_LITERALS, QW_NUMBERS, QW_STRINGS, QW_LISTS, QW_OBJECTS } qw_form_kind;

typedef struct {
    qw_form_kind kind;
    qw_range words;       /* Sorted by spelling, but for a list's. */
    qw_rule_id rest;      /* For the members that have no word. */
    uint32_t least, most; /* Characters or items. For an object, `least` are required. */
    qw_bounds bounds;
    /* An object that declares properties gets no others, unless its schema invites them. */
    bool declares, invites;
    uint8_t height; /* The least nesting of a value that fits. */
} qw_form;

typedef enum {
    QW_FROM_SCHEMA,
    QW_FROM_VALUE,     /* Only `json` itself fits. */
    QW_FROM_PARTS,     /* What fits all of them. */
    QW_FROM_ARGUMENTS, /* What fits the schema and can be written as a call. */
} qw_rule_source;

typedef struct {
    qw_rule_source source;
    const qw_json *json;
    qw_range parts; /* In `ids`. */
    bool expanding, expanded;
    qw_range forms; /* In `ids`. */
    uint8_t height;
} qw_rule;

typedef QW_ARRAY(uint32_t) qw_ids;

typedef struct {
    QW_ARRAY(qw_rule) rules;
    QW_ARRAY(qw_form) forms;
    qw_words words;
    qw_ids ids;
    qw_strings spellings;
    qw_json *known; /* The ids of rules, by what they were made from. */
    size_t work, measured_rules, measured_forms;
    bool too_wide;
} qw_grammar;

void qw_grammar_init(qw_grammar *grammar);
void qw_grammar_free(qw_grammar *grammar); /* Accepts a zeroed one. */

/* Counts work, and says whether the grammar is still within its limits. Past them every result is
 * well-formed but meaningless, and comes quickly. */
bool qw_grammar_spend(qw_grammar *grammar, size_t steps);

/* These give the same id for the same arguments. The JSON must outlive the grammar. */
qw_rule_id qw_grammar_rule(qw_grammar *grammar, qw_rule_source source, const qw_json *json);
qw_rule_id qw_grammar_both(qw_grammar *grammar, qw_rule_id a, qw_rule_id b);

/* A word for a string, such as a key, and for any value but a list or an object. */
qw_word qw_grammar_key(qw_grammar *grammar, qw_str text);
qw_word qw_grammar_literal(qw_grammar *grammar, const qw_json *value);

/* A form that takes every value of its kind. */
qw_form qw_form_of(qw_form_kind kind);

/* Adds the form with these words, which it frees, and returns its id. `words` may be NULL. Of two
 * words with one spelling, one literal stays, or one property that is required if either is. */
uint32_t qw_grammar_add(qw_grammar *grammar, qw_form form, qw_words *words);

/* Lists of forms: the union of `forms`, which it frees, and an intersection. */
qw_range qw_grammar_unite(qw_grammar *grammar, qw_ids *forms);
qw_range qw_grammar_meet(qw_grammar *grammar, qw_range a, qw_range b);

/* Sets the heights of what is new, once all rules are expanded. */
void qw_grammar_measure(qw_grammar *grammar);

void qw_words_sort(qw_words *words); /* By spelling. There is at least one. */

/* Of sorted words that share `offset` bytes, those whose next byte is this one. */
qw_range qw_words_narrow(const qw_word *words, qw_range range, size_t offset, uint8_t byte);

static inline qw_rule_id qw_item_rule(const qw_grammar *g, const qw_form *list, size_t index) {
    return index < list->words.count ? g->words.items[list->words.first + index].rule : list->rest;
}
