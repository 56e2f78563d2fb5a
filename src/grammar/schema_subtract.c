#include "grammar/schema_subtract.h"

#include <math.h>
#include <stdlib.h>

#include "grammar/intersect.h"
#include "grammar/schema.h"
#include "grammar/string_formats.h"

/* A value also fails oneOf by fitting two branches. Pairs are tried for this many at most. */
enum { MAX_PAIRED_BRANCHES = 8 };

/* The parts of one form that fail a schema. */
typedef struct {
    qw_expander *expander;
    qw_schema_reader *reader;
    qw_grammar *grammar;
    qw_form_id id;
    qw_form form;
    qw_ids parts;
    bool is_complete; /* The parts hold all that the model could write, so no more are needed. */
} failures;

const qw_json *qw_read_referent(qw_schema_reader *r, const qw_json *schema) {
    if (!qw_json_get(schema, "$ref")) return NULL;
    const qw_json *target = qw_schema_referent(r->root, schema);
    if (qw_json_is_object(target) || qw_json_is_bool(target)) return target;
    qw_reader_reject(r, schema, "$ref", "it must point into the same schema, as #/$defs/name does");
    return NULL;
}

static bool goes_on(failures *f) {
    return !f->is_complete && qw_grammar_spend(f->grammar, 1);
}

static void fail_entirely(failures *f) {
    f->parts.count = 0;
    QW_PUSH(&f->parts, f->id);
    f->is_complete = true;
}

static void fail_within(failures *f, qw_form_id other) {
    if (!goes_on(f)) return;
    size_t before = f->parts.count;
    qw_intersect_forms(f->grammar, f->id, other, &f->parts);
    if (f->parts.count > before && f->parts.items[before] == f->id) fail_entirely(f);
}

static void fail_within_new(failures *f, qw_form other) {
    if (goes_on(f)) fail_within(f, qw_grammar_add(f->grammar, other, NULL));
}

/* The forms are subsets of the one that is being subtracted from. */
static void fail_in_parts(failures *f, qw_range forms) {
    for (size_t i = 0; i < forms.count && goes_on(f); i++) {
        qw_form_id id = f->grammar->ids.items[forms.first + i];
        if (id == f->id)
            fail_entirely(f);
        else
            QW_PUSH(&f->parts, id);
    }
}

static qw_range union_of(qw_grammar *g, qw_form_id form) {
    qw_ids one = {0};
    QW_PUSH(&one, form);
    return qw_grammar_unite(g, &one);
}

static bool may_hold(const failures *f, qw_form_kind kind) {
    return f->form.kind == kind || (f->form.kind == QW_LITERALS && kind < QW_LISTS);
}

/* --- Types and scalars --- */

static void fail_type(failures *f, unsigned types) {
    static const unsigned TYPE_OF_KIND[] = {[QW_NUMBERS] = QW_TYPE_INTEGER,
                                            [QW_STRINGS] = QW_TYPE_STRING,
                                            [QW_LISTS] = QW_TYPE_ARRAY,
                                            [QW_OBJECTS] = QW_TYPE_OBJECT};
    if (types == QW_TYPE_ANY) return;
    for (qw_form_kind kind = QW_NUMBERS; kind <= QW_OBJECTS; kind++)
        if (may_hold(f, kind) && !(types & TYPE_OF_KIND[kind])) fail_within(f, kind);
    if (f->form.kind == QW_LITERALS) fail_within(f, qw_read_constants(f->reader, ~types));
    if (!may_hold(f, QW_NUMBERS) || !(types & QW_TYPE_INTEGER) || (types & QW_TYPE_FRACTION))
        return;
    qw_form fractions = qw_form_of(QW_NUMBERS);
    fractions.bounds.divisors[fractions.bounds.divisor_count++] = (qw_divisor){1, 0, true};
    fail_within_new(f, fractions);
}

/* The next number past `edge` that cannot have been rounded from it. */
static double beyond(double edge, double direction) {
    double next = nextafter(edge, direction);
    return fabs(edge) < 0x1p53 ? next : nextafter(nextafter(next, direction), direction);
}

/* The ends are left out, and may be infinite. */
static void fail_between(failures *f, double low, double high) {
    qw_form numbers = qw_form_of(QW_NUMBERS);
    if (isfinite(low)) numbers.bounds.low = beyond(low, (double)INFINITY);
    if (isfinite(high)) numbers.bounds.high = beyond(high, -(double)INFINITY);
    const qw_bounds *own = &f->form.bounds;
    if (f->form.kind == QW_NUMBERS && own->low >= numbers.bounds.low &&
        own->high <= numbers.bounds.high)
        fail_entirely(f);
    fail_within_new(f, numbers);
}

static void fail_number_keywords(failures *f, const qw_json *schema) {
    qw_bounds bounds = qw_read_bounds(f->reader, schema);
    if (isfinite(bounds.low)) fail_between(f, -(double)INFINITY, bounds.low);
    if (isfinite(bounds.high)) fail_between(f, bounds.high, (double)INFINITY);
    if (bounds.divisor_count == 0) return;
    qw_form others = qw_form_of(QW_NUMBERS);
    bounds.divisors[0].excluded = true;
    others.bounds.divisors[others.bounds.divisor_count++] = bounds.divisors[0];
    fail_within_new(f, others);
}

static void fail_size(failures *f, qw_form allowed) {
    bool is_apart = f->form.kind == allowed.kind &&
                    (f->form.most < allowed.least || f->form.least > allowed.most);
    if (is_apart) fail_entirely(f);
    qw_form smaller = qw_form_of(allowed.kind);
    qw_form larger = smaller;
    smaller.most = allowed.least - 1;
    larger.least = allowed.most + 1;
    if (allowed.least > 0) fail_within_new(f, smaller);
    if (allowed.most != QW_UNBOUNDED) fail_within_new(f, larger);
}

static void fail_pattern(failures *f, const qw_json *schema, const char *keyword, qw_str pattern) {
    const qw_dfa *possible = qw_read_pattern(f->reader, schema, keyword, pattern, QW_WIDE);
    if (!possible) return;
    qw_form strings = qw_form_of(QW_STRINGS);
    strings.pattern = qw_patterns_complement(&f->grammar->patterns, possible);
    fail_within_new(f, strings);
}

static void fail_string_keywords(failures *f, const qw_json *schema) {
    fail_size(f, qw_read_size(f->reader, schema, QW_STRINGS));
    const qw_json *pattern = qw_read_typed(f->reader, schema, "pattern", json_type_string);
    if (pattern) fail_pattern(f, schema, "pattern", qw_json_text(pattern));
    const qw_string_format *format = qw_string_format_named(qw_json_get_text(schema, "format"));
    if (format) fail_pattern(f, schema, "format", qw_str_of(format->possible));
}

/* --- enum and const --- */

static void fail_unlisted_literals(failures *f, const qw_form *listed) {
    qw_grammar *g = f->grammar;
    qw_entries others = {0};
    for (size_t i = 0; i < f->form.entries.count && qw_grammar_spend(g, 1); i++) {
        qw_entry literal = g->entries.items[f->form.entries.first + i];
        if (!qw_form_find(g, listed, literal.spelling)) QW_PUSH(&others, literal);
    }
    if (others.count == f->form.entries.count) {
        free(others.items);
        fail_entirely(f);
    } else if (others.count > 0) {
        QW_PUSH(&f->parts, qw_grammar_add(g, f->form, &others));
    }
}

static int by_number(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void fail_unlisted_numbers(failures *f, qw_range listed) {
    QW_ARRAY(double) edges = {0};
    QW_PUSH(&edges, -(double)INFINITY);
    QW_PUSH(&edges, (double)INFINITY);
    for (size_t i = 0; i < listed.count; i++) {
        const qw_json *value = f->grammar->entries.items[listed.first + i].value;
        if (qw_json_is_number(value)) QW_PUSH(&edges, json_object_get_double(value));
    }
    qsort(edges.items, edges.count, sizeof *edges.items, by_number);
    for (size_t i = 1; i < edges.count && goes_on(f); i++)
        fail_between(f, edges.items[i - 1], edges.items[i]);
    free(edges.items);
}

static void fail_unlisted_strings(failures *f, qw_range listed) {
    QW_ARRAY(qw_str) texts = {0};
    for (size_t i = 0; i < listed.count; i++) {
        const qw_json *value = f->grammar->entries.items[listed.first + i].value;
        if (qw_json_is_string(value)) QW_PUSH(&texts, qw_json_text(value));
    }
    qw_form strings = qw_form_of(QW_STRINGS);
    strings.pattern = qw_patterns_except(&f->grammar->patterns, texts.items, texts.count);
    if (texts.count == 0) fail_entirely(f);
    fail_within_new(f, strings);
    free(texts.items);
}

/* A list or an object is told from the listed ones only by being larger or smaller than all. */
static void fail_unlisted(failures *f, const qw_json *list, const qw_json *one) {
    if (!goes_on(f)) return;
    qw_grammar *g = f->grammar;
    qw_range values = qw_read_values(f->reader, list, one);
    qw_form literals = qw_form_of(QW_LITERALS);
    qw_form sizes = {f->form.kind, .least = QW_UNBOUNDED};
    for (size_t i = 0; i < values.count; i++) {
        const qw_form *form = &g->forms.items[g->ids.items[values.first + i]];
        if (form->kind == QW_LITERALS) literals = *form;
        if (form->kind != sizes.kind) continue;
        sizes.least = (uint32_t)qw_min(sizes.least, form->entries.count);
        sizes.most = (uint32_t)qw_max(sizes.most, form->entries.count);
    }
    if (f->form.kind == QW_LITERALS)
        fail_unlisted_literals(f, &literals);
    else if (f->form.kind == QW_NUMBERS)
        fail_unlisted_numbers(f, literals.entries);
    else if (f->form.kind == QW_STRINGS)
        fail_unlisted_strings(f, literals.entries);
    else if (sizes.least == QW_UNBOUNDED)
        fail_entirely(f);
    else
        fail_size(f, sizes);
}

/* --- Members --- */

typedef enum { NEVER_FAILS, MAY_FAIL, ALWAYS_FAILS } verdict;

/* Whether a subtraction left every form whole. A union makes a new form of its literals, so those
 * are compared by their number. */
static bool keeps_all(const qw_grammar *g, qw_range before, qw_range after) {
    for (size_t i = 0; i < before.count; i++) {
        qw_form_id id = g->ids.items[before.first + i];
        bool is_kept = false;
        for (size_t j = 0; j < after.count && !is_kept; j++) {
            const qw_form *was = &g->forms.items[id];
            const qw_form *is = &g->forms.items[g->ids.items[after.first + j]];
            is_kept = was == is || (was->kind == QW_LITERALS && is->kind == QW_LITERALS &&
                                    was->entries.count == is->entries.count);
        }
        if (!is_kept) return false;
    }
    return true;
}

static qw_rule_id negation_of(failures *f, const qw_json *schema) {
    return qw_grammar_rule(f->grammar, QW_FROM_NEGATION, schema, f->reader->property);
}

/* Whether the values of a member's rule fail the schema. MAY_FAIL is always correct, but the other
 * answers keep a oneOf's unions from growing exponentially. */
static verdict probe(failures *f, qw_rule_id rule, const qw_json *schema) {
    qw_grammar *g = f->grammar;
    if (rule == QW_RULE_NONE || !schema || qw_json_is_true(schema)) return NEVER_FAILS;
    if (qw_json_is_bool(schema)) return ALWAYS_FAILS;
    if (g->rules.items[rule].source == QW_FROM_SCHEMA && g->rules.items[rule].json == schema)
        return NEVER_FAILS;
    qw_expander *e = f->expander;
    qw_range forms;
    qw_range rest;
    if (!e->try_expand(e, rule, &forms) ||
        !e->try_expand(e, qw_grammar_both(g, rule, negation_of(f, schema)), &rest))
        return MAY_FAIL;
    return rest.count == 0 ? NEVER_FAILS : keeps_all(g, forms, rest) ? ALWAYS_FAILS : MAY_FAIL;
}

static void fail_item(failures *f, size_t index, const qw_json *schema) {
    if (!goes_on(f) || index >= f->form.most) return;
    verdict v = probe(f, qw_item_rule(f->grammar, &f->form, index), schema);
    if (v == ALWAYS_FAILS && index < f->form.least) fail_entirely(f);
    if (v != NEVER_FAILS) fail_within(f, qw_list_with(f->reader, index, negation_of(f, schema)));
}

static void fail_list_keywords(failures *f, const qw_json *schema) {
    fail_size(f, qw_read_size(f->reader, schema, QW_LISTS));
    qw_item_schemas items = qw_read_item_schemas(f->reader, schema);
    for (size_t i = 0; i < qw_json_length(items.first) && goes_on(f); i++)
        fail_item(f, i, qw_json_at(items.first, i));
    fail_item(f, qw_json_length(items.first), items.rest);
    const qw_json *contained = qw_read_subschema(f->reader, schema, "contains");
    if (!contained || qw_json_get(schema, "minContains")) return;
    qw_form without = qw_form_of(QW_LISTS);
    without.rest = negation_of(f, contained);
    fail_within_new(f, without);
}

static void fail_property(failures *f, qw_str name, const qw_json *schema) {
    if (!goes_on(f)) return;
    qw_entry key = qw_grammar_key(f->grammar, name);
    const qw_entry *entry = qw_form_find(f->grammar, &f->form, key.spelling);
    bool required = entry && entry->required;
    const char *outer = qw_reader_enter(f->reader, name.data);
    verdict v = probe(f, qw_property_rule(f->grammar, &f->form, &key), schema);
    if (v == ALWAYS_FAILS && required) fail_entirely(f);
    if (v != NEVER_FAILS && goes_on(f))
        fail_within(f, qw_object_with(f->reader, name, negation_of(f, schema), true));
    qw_reader_enter(f->reader, outer);
}

static void fail_required(failures *f, qw_str name) {
    qw_grammar *g = f->grammar;
    qw_entry key = qw_grammar_key(g, name);
    const qw_entry *entry = qw_form_find(g, &f->form, key.spelling);
    if (entry && entry->required) return;
    if (qw_property_rule(g, &f->form, &key) == QW_RULE_NONE) fail_entirely(f);
    const qw_wildcard *wildcard = entry ? NULL : qw_form_wildcard(g, &f->form, name);
    /* If the model would not be offered this key anyway, leaving it out costs nothing. */
    bool is_free = wildcard && !qw_wildcard_is_offered(&f->form, wildcard);
    if (!goes_on(f)) return;
    if (is_free) f->parts.count = 0;
    fail_within(f, qw_object_with(f->reader, name, QW_RULE_NONE, false));
    f->is_complete |= is_free;
}

/* Tries patternProperties and additionalProperties on one of the form's own properties. */
static void fail_by_name(failures *f, const qw_json *schema, qw_str name) {
    const char *keyword = "patternProperties";
    bool is_additional =
        !json_object_object_get_ex(qw_json_get(schema, "properties"), name.data, NULL);
    for (qw_json_member m = qw_json_first(qw_json_get(schema, keyword)); m.key && goes_on(f);
         m = qw_json_next(m)) {
        qw_string_set keys = {.most = QW_UNBOUNDED};
        keys.dfa = qw_read_pattern(f->reader, schema, keyword, qw_str_of(m.key), QW_WIDE);
        is_additional &= !qw_string_set_has(&keys, name);
        keys.dfa = qw_read_pattern(f->reader, schema, keyword, qw_str_of(m.key), QW_NARROW);
        if (keys.dfa && qw_string_set_has(&keys, name)) fail_property(f, name, m.value);
    }
    const qw_json *additional = qw_read_subschema(f->reader, schema, "additionalProperties");
    if (is_additional && additional) fail_property(f, name, additional);
}

static void fail_object_keywords(failures *f, const qw_json *schema) {
    qw_schema_reader *r = f->reader;
    const qw_json *properties = qw_read_typed(r, schema, "properties", json_type_object);
    const qw_json *required = qw_read_typed(r, schema, "required", json_type_array);
    for (size_t i = 0; i < qw_json_length(required) && goes_on(f); i++)
        if (qw_is_property_name(qw_json_at(required, i)))
            fail_required(f, qw_json_text(qw_json_at(required, i)));
    for (qw_json_member m = qw_json_first(properties); m.key && goes_on(f); m = qw_json_next(m))
        fail_property(f, qw_str_of(m.key), m.value);
    bool has_rules_by_name =
        qw_json_get(schema, "additionalProperties") || qw_json_get(schema, "patternProperties");
    for (size_t i = 0; has_rules_by_name && i < f->form.entries.count && goes_on(f); i++)
        fail_by_name(f, schema, f->grammar->entries.items[f->form.entries.first + i].name);
    fail_size(f, qw_read_size(r, schema, QW_OBJECTS));
}

/* --- Combinators --- */

static void collect(failures *f, const qw_json *schema);

static void fail_every_branch(failures *f, const qw_json *branches) {
    if (qw_json_length(branches) == 0 || !goes_on(f)) return;
    qw_range rest = union_of(f->grammar, f->id);
    for (size_t i = 0; i < qw_json_length(branches) && rest.count > 0 && goes_on(f); i++)
        rest = qw_subtract_schema(f->expander, rest, qw_json_at(branches, i));
    fail_in_parts(f, rest);
}

static void fail_one_of(failures *f, const qw_json *branches) {
    qw_expander *e = f->expander;
    fail_every_branch(f, branches);
    size_t count = qw_json_length(branches);
    for (size_t i = 1; i < count && count <= MAX_PAIRED_BRANCHES && goes_on(f); i++) {
        qw_range one = e->restrict_to(e, union_of(f->grammar, f->id), qw_json_at(branches, i));
        for (size_t j = 0; j < i; j++)
            fail_in_parts(f, e->restrict_to(e, one, qw_json_at(branches, j)));
    }
}

static void fail_condition(failures *f, const qw_json *schema) {
    qw_expander *e = f->expander;
    const qw_json *condition = qw_read_subschema(f->reader, schema, "if");
    if (!condition || !goes_on(f)) return;
    qw_range all = union_of(f->grammar, f->id);
    qw_range met = e->restrict_to(e, all, condition);
    qw_range unmet = qw_subtract_schema(e, all, condition);
    fail_in_parts(f, qw_subtract_schema(e, met, qw_json_get(schema, "then")));
    fail_in_parts(f, qw_subtract_schema(e, unmet, qw_json_get(schema, "else")));
}

static void fail_combinators(failures *f, const qw_json *schema) {
    qw_schema_reader *r = f->reader;
    const qw_json *all = qw_read_typed(r, schema, "allOf", json_type_array);
    for (size_t i = 0; i < qw_json_length(all) && goes_on(f); i++) collect(f, qw_json_at(all, i));
    fail_every_branch(f, qw_read_typed(r, schema, "anyOf", json_type_array));
    fail_one_of(f, qw_read_typed(r, schema, "oneOf", json_type_array));
    const qw_json *negated = qw_read_subschema(r, schema, "not");
    if (negated && goes_on(f))
        fail_in_parts(f,
                      f->expander->restrict_to(f->expander, union_of(f->grammar, f->id), negated));
    fail_condition(f, schema);
}

static void fail_keywords(failures *f, const qw_json *schema) {
    fail_type(f, qw_read_types(f->reader, schema));
    qw_json *constant = NULL;
    if (json_object_object_get_ex(schema, "const", &constant)) fail_unlisted(f, NULL, constant);
    const qw_json *choices = qw_read_typed(f->reader, schema, "enum", json_type_array);
    if (choices) fail_unlisted(f, choices, NULL);
    if (may_hold(f, QW_NUMBERS) && goes_on(f)) fail_number_keywords(f, schema);
    if (may_hold(f, QW_STRINGS) && goes_on(f)) fail_string_keywords(f, schema);
    if (may_hold(f, QW_LISTS) && goes_on(f)) fail_list_keywords(f, schema);
    if (may_hold(f, QW_OBJECTS) && goes_on(f)) fail_object_keywords(f, schema);
    fail_combinators(f, schema);
}

static void collect(failures *f, const qw_json *schema) {
    if (qw_json_is_bool(schema) && !qw_json_is_true(schema)) fail_entirely(f);
    if (!qw_json_is_object(schema) || !goes_on(f) || !f->expander->enter(f->expander, schema))
        return;
    const qw_json *referent = qw_read_referent(f->reader, schema);
    collect(f, referent);
    /* Up to draft 7, the keywords beside a reference are ignored, so no value fails them. */
    if (!referent || !qw_str_has(qw_json_get_text(f->reader->root, "$schema"), "/draft-0"))
        fail_keywords(f, schema);
    f->expander->leave(f->expander);
}

qw_range qw_subtract_schema(qw_expander *e, qw_range forms, const qw_json *schema) {
    qw_grammar *g = e->reader->grammar;
    qw_ids all = {0};
    for (size_t i = 0; i < forms.count; i++) {
        qw_form_id id = g->ids.items[forms.first + i];
        failures f = {e, e->reader, g, id, g->forms.items[id]};
        collect(&f, schema);
        QW_APPEND(&all, f.parts.items, f.parts.count);
        free(f.parts.items);
    }
    return qw_grammar_unite(g, &all);
}
