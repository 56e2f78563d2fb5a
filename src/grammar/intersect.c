#include "grammar/intersect.h"

#include <stdlib.h>

enum { BYTES_PER_UNIT = 16 };

static bool takes_literal(const qw_grammar *g, const qw_form *form, const qw_entry *literal) {
    if (form->kind == QW_LITERALS) return qw_form_find(g, form, literal->spelling) != NULL;
    if (form->kind == QW_STRINGS && qw_json_is_string(literal->value)) {
        qw_string_set strings = qw_form_strings(form);
        return qw_string_set_has(&strings, qw_json_text(literal->value));
    }
    return form->kind == QW_NUMBERS && qw_json_is_number(literal->value) &&
           qw_bounds_hold(&form->bounds, json_object_get_double(literal->value), literal->spelling);
}

static void filter_literals(qw_grammar *g, qw_form_id literals, qw_form_id by, qw_ids *out) {
    qw_range all = g->forms.items[literals].entries;
    qw_entries kept = {0};
    for (size_t i = 0; i < all.count; i++) {
        const qw_entry *literal = &g->entries.items[all.first + i];
        if (!qw_grammar_spend(g, 1 + literal->spelling.size / BYTES_PER_UNIT)) break;
        if (takes_literal(g, &g->forms.items[by], literal)) QW_PUSH(&kept, *literal);
    }
    if (kept.count == all.count) {
        free(kept.items);
        QW_PUSH(out, literals);
    } else if (kept.count > 0) {
        QW_PUSH(out, qw_grammar_add(g, qw_form_of(QW_LITERALS), &kept));
    }
}

qw_rule_id qw_property_rule(qw_grammar *g, const qw_form *object, const qw_entry *key) {
    const qw_entry *entry = qw_form_find(g, object, key->spelling);
    if (entry) return entry->rule;
    if (!qw_grammar_spend(g, object->wildcards.count * (1 + key->name.size / BYTES_PER_UNIT)))
        return QW_RULE_NONE;
    const qw_wildcard *wildcard = qw_form_wildcard(g, object, key->name);
    return wildcard ? wildcard->rule : QW_RULE_NONE;
}

/* Appends the properties of `a`, as `b` narrows them. False if it forbids a required one. */
static bool narrow_properties(qw_grammar *g, const qw_form *a, const qw_form *b, qw_entries *out) {
    for (size_t i = 0; i < a->entries.count; i++) {
        qw_entry entry = g->entries.items[a->entries.first + i];
        entry.rule = qw_grammar_both(g, entry.rule, qw_property_rule(g, b, &entry));
        if (!qw_grammar_spend(g, 1) || (entry.required && entry.rule == QW_RULE_NONE)) return false;
        QW_PUSH(out, entry);
    }
    return true;
}

static bool narrow_keys(qw_grammar *g, qw_wildcard *wildcard, qw_form_id keys) {
    qw_ids both = {0};
    qw_intersect_forms(g, wildcard->keys, keys, &both);
    if (both.count > 0) wildcard->keys = both.items[0];
    free(both.items);
    return both.count > 0;
}

bool qw_narrow_wildcard(qw_grammar *g, qw_wildcard *wildcard, qw_dfa *pattern, uint32_t most) {
    qw_form keys = qw_form_of(QW_STRINGS);
    keys.pattern = pattern;
    keys.most = most;
    return narrow_keys(g, wildcard, qw_grammar_add(g, keys, NULL));
}

static qw_range intersect_wildcards(qw_grammar *g, qw_range a, qw_range b) {
    qw_wildcards both = {0};
    for (size_t i = 0; i < (size_t)a.count * b.count && qw_grammar_spend(g, 1); i++) {
        qw_wildcard left = g->wildcards.items[a.first + i / b.count];
        qw_wildcard right = g->wildcards.items[b.first + i % b.count];
        if (!narrow_keys(g, &left, right.keys)) continue;
        left.rule = qw_grammar_both(g, left.rule, right.rule);
        left.is_explicit |= right.is_explicit;
        QW_PUSH(&both, left);
    }
    return qw_grammar_add_wildcards(g, &both);
}

/* False if no value fits both. */
static bool intersect_entries(qw_grammar *g, const qw_form *a, const qw_form *b, qw_entries *out) {
    if (a->kind == QW_OBJECTS)
        return narrow_properties(g, a, b, out) && narrow_properties(g, b, a, out);
    for (size_t i = 0; i < qw_max(a->entries.count, b->entries.count); i++) {
        qw_rule_id item = qw_grammar_both(g, qw_item_rule(g, a, i), qw_item_rule(g, b, i));
        QW_PUSH(out, (qw_entry){.rule = item});
    }
    return true;
}

static void intersect_same_kind(qw_grammar *g, qw_form a, qw_form b, qw_ids *out) {
    qw_form both = a;
    both.least = (uint32_t)qw_max(a.least, b.least);
    both.most = (uint32_t)qw_min(a.most, b.most);
    qw_entries entries = {0};
    if (both.least > both.most || !qw_bounds_intersect(&both.bounds, &b.bounds) ||
        !intersect_entries(g, &a, &b, &entries)) {
        free(entries.items);
        return;
    }
    both.wildcards = intersect_wildcards(g, a.wildcards, b.wildcards);
    both.rest = qw_grammar_both(g, a.rest, b.rest);
    both.pattern = qw_patterns_intersect(&g->patterns, a.pattern, b.pattern);
    both.declares_properties |= b.declares_properties;
    both.unique_items |= b.unique_items;
    qw_form_id id = qw_grammar_add(g, both, &entries);
    if (both.kind >= QW_LISTS || g->forms.items[id].height != QW_EMPTY) QW_PUSH(out, id);
}

void qw_intersect_forms(qw_grammar *g, qw_form_id a, qw_form_id b, qw_ids *out) {
    qw_form left = g->forms.items[a];
    qw_form right = g->forms.items[b];
    if (!qw_grammar_spend(g, 1) || (right.kind < QW_LISTS && right.height == QW_EMPTY)) return;
    if (left.kind == QW_LITERALS)
        filter_literals(g, a, b, out);
    else if (right.kind == QW_LITERALS)
        filter_literals(g, b, a, out);
    else if (left.kind != right.kind)
        return;
    else if (a == b || b == right.kind)
        QW_PUSH(out, a);
    else if (a == left.kind)
        QW_PUSH(out, b);
    else
        intersect_same_kind(g, left, right, out);
}

static bool is_any(const qw_grammar *g, qw_range forms) {
    qw_range any = g->rules.items[QW_RULE_ANY].forms;
    return forms.first == any.first && forms.count == any.count;
}

qw_range qw_intersect(qw_grammar *g, qw_range a, qw_range b) {
    if (is_any(g, a)) return b;
    if (is_any(g, b)) return a;
    qw_ids forms = {0};
    for (size_t i = 0; i < (size_t)a.count * b.count && qw_grammar_spend(g, 0); i++)
        qw_intersect_forms(g, g->ids.items[a.first + i / b.count],
                           g->ids.items[b.first + i % b.count], &forms);
    return qw_grammar_unite(g, &forms);
}
