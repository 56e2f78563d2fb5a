/* intersect.h: the values that two forms, or two unions of forms, have in common. */
#pragma once
#include "grammar/grammar.h"

/* Appends the intersection, unless it is plainly empty. If it is plainly all of `a`, that is what
 * is appended. */
void qw_intersect_forms(qw_grammar *grammar, qw_form_id a, qw_form_id b, qw_ids *out);

/* Unions are ranges of the grammar's `ids`. */
qw_range qw_intersect(qw_grammar *grammar, qw_range a, qw_range b);

/* The keys of the wildcard that the pattern matches. False if there are none. */
bool qw_narrow_wildcard(qw_grammar *grammar, qw_wildcard *wildcard, qw_dfa *pattern, uint32_t most);

/* The rule for an object's property, which need not be among its entries. */
qw_rule_id qw_property_rule(qw_grammar *grammar, const qw_form *object, const qw_entry *key);
