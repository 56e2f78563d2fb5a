#include "grammar/schema_reader.h"

#include <math.h>
#include <stdlib.h>

#include "grammar/intersect.h"
#include "grammar/schema.h"
#include "grammar/string_formats.h"

/* Added to the order of a property that is not declared. */
#define UNDECLARED ((uint32_t)1 << 31)

void qw_reader_reject(qw_schema_reader *r, const qw_json *schema, const char *keyword,
                      const char *why) {
    if (!r->unenforced.keyword)
        r->unenforced = (qw_schema_problem){schema, r->property, keyword, why};
}

void qw_reader_reject_malformed(qw_schema_reader *r, const qw_json *schema, const char *keyword) {
    qw_reader_reject(r, schema, keyword, "its value is malformed");
}

const char *qw_reader_enter(qw_schema_reader *r, const char *property) {
    const char *outer = r->property;
    r->property = property;
    return outer;
}

/* --- Keywords --- */

const qw_json *qw_read_keyword(const qw_schema_reader *r, const qw_json *schema,
                               const char *keyword) {
    static const char *const NOT_BASIC[] = {
        "pattern",       "format",       "multipleOf",        "uniqueItems",     "contains",
        "not",           "if",           "patternProperties", "propertyNames",   "minProperties",
        "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"};
    for (size_t i = 0; r->basic && i < QW_COUNT(NOT_BASIC); i++)
        if (qw_str_is(qw_str_of(keyword), NOT_BASIC[i])) return NULL;
    return qw_json_get(schema, keyword);
}

const qw_json *qw_read_typed(qw_schema_reader *r, const qw_json *schema, const char *keyword,
                             json_type type) {
    const qw_json *value = qw_read_keyword(r, schema, keyword);
    if (json_object_is_type(value, type)) return value;
    if (value) qw_reader_reject_malformed(r, schema, keyword);
    return NULL;
}

const qw_json *qw_read_subschema(qw_schema_reader *r, const qw_json *schema, const char *keyword) {
    const qw_json *value = qw_read_keyword(r, schema, keyword);
    return qw_json_is_bool(value) ? value : qw_read_typed(r, schema, keyword, json_type_object);
}

qw_rule_id qw_read_rule(qw_schema_reader *r, const qw_json *parent, const char *keyword,
                        const qw_json *schema) {
    if (schema && !qw_json_is_object(schema) && !qw_json_is_bool(schema))
        qw_reader_reject_malformed(r, parent, keyword);
    return qw_grammar_rule(r->grammar, QW_FROM_SCHEMA, schema, r->property);
}

qw_dfa *qw_read_pattern(qw_schema_reader *r, const qw_json *schema, const char *keyword,
                        qw_str pattern, qw_regex_reading reading) {
    const char *error = NULL;
    qw_dfa *dfa = qw_patterns_compile(&r->grammar->patterns, pattern, true, reading, &error);
    if (!dfa) qw_reader_reject(r, schema, keyword, error);
    return dfa;
}

unsigned qw_read_types(qw_schema_reader *r, const qw_json *schema) {
    const qw_json *type = qw_json_get(schema, "type");
    if (!type) return QW_TYPE_ANY;
    unsigned types = 0;
    for (size_t i = 0; i < qw_max(qw_json_length(type), 1) && qw_grammar_spend(r->grammar, 1);
         i++) {
        const qw_json *name = qw_json_is_array(type) ? qw_json_at(type, i) : type;
        unsigned named = qw_schema_type_named(qw_json_text(name));
        if (named == QW_TYPE_ANY) qw_reader_reject_malformed(r, schema, "type");
        types |= named;
    }
    return types;
}

static void read_count(qw_schema_reader *r, const qw_json *schema, const char *keyword,
                       uint32_t *out) {
    const qw_json *value = qw_read_keyword(r, schema, keyword);
    size_t count = 0;
    if (qw_json_as_size(value, SIZE_MAX, &count))
        *out = (uint32_t)qw_min(count, QW_UNBOUNDED);
    else if (value)
        qw_reader_reject_malformed(r, schema, keyword);
}

qw_form qw_read_size(qw_schema_reader *r, const qw_json *schema, qw_form_kind kind) {
    static const char *const KEYWORDS[][2] = {[QW_STRINGS] = {"minLength", "maxLength"},
                                              [QW_LISTS] = {"minItems", "maxItems"},
                                              [QW_OBJECTS] = {"minProperties", "maxProperties"}};
    qw_form form = qw_form_of(kind);
    read_count(r, schema, KEYWORDS[kind][0], &form.least);
    read_count(r, schema, KEYWORDS[kind][1], &form.most);
    return form;
}

/* Forms without constraints are shared, which keeps unions narrow. */
static qw_form_id add_form(qw_schema_reader *r, qw_form form, qw_entries *entries) {
    bool is_plain = (!entries || entries->count == 0) && form.rest == QW_RULE_ANY &&
                    form.least == 0 && form.most == QW_UNBOUNDED && !form.pattern &&
                    !form.unique_items && form.wildcards.first == 0 && !form.bounds.whole &&
                    isinf(form.bounds.low) && isinf(form.bounds.high) &&
                    form.bounds.divisor_count == 0;
    return is_plain ? form.kind : qw_grammar_add(r->grammar, form, entries);
}

/* --- Scalars --- */

qw_form_id qw_read_constants(qw_schema_reader *r, unsigned types) {
    if ((types & QW_TYPE_NULL) && (types & QW_TYPE_BOOLEAN)) return QW_LITERALS;
    qw_entries entries = {0};
    if (types & QW_TYPE_NULL) QW_PUSH(&entries, (qw_entry){QW_STR("null")});
    if (types & QW_TYPE_BOOLEAN) QW_PUSH(&entries, (qw_entry){QW_STR("true")});
    if (types & QW_TYPE_BOOLEAN) QW_PUSH(&entries, (qw_entry){QW_STR("false")});
    return qw_grammar_add(r->grammar, qw_form_of(QW_LITERALS), &entries);
}

static bool is_finite_number(const qw_json *value) {
    return qw_json_is_number(value) && isfinite(json_object_get_double(value));
}

/* The inclusive bound from one side. `sign` is 1 for the lower one, and -1 for the upper. */
static double read_bound(qw_schema_reader *r, const qw_json *schema, const char *inclusive,
                         const char *exclusive, double sign) {
    const char *keywords[] = {inclusive, exclusive};
    const qw_json *draft4_switch = qw_json_get(schema, exclusive);
    double bound = -(double)INFINITY;
    for (size_t i = 0; i < QW_COUNT(keywords); i++) {
        const qw_json *value = qw_json_get(schema, keywords[i]);
        if (!value || (i == 1 && qw_json_is_bool(value))) continue;
        if (!is_finite_number(value)) {
            qw_reader_reject_malformed(r, schema, keywords[i]);
            continue;
        }
        double number = sign * json_object_get_double(value);
        /* A large integer may have been rounded outward. */
        if (i == 1 || qw_json_is_true(draft4_switch) || fabs(number) >= 0x1p53)
            number = nextafter(number, (double)INFINITY);
        bound = fmax(bound, number);
    }
    return sign * bound;
}

qw_bounds qw_read_bounds(qw_schema_reader *r, const qw_json *schema) {
    qw_bounds bounds = {read_bound(r, schema, "minimum", "exclusiveMinimum", 1),
                        read_bound(r, schema, "maximum", "exclusiveMaximum", -1)};
    const qw_json *divisor = qw_read_keyword(r, schema, "multipleOf");
    if (is_finite_number(divisor) &&
        qw_divisor_of(json_object_get_double(divisor), bounds.divisors))
        bounds.divisor_count = 1;
    else if (divisor)
        qw_reader_reject(r, schema, "multipleOf",
                         "it must be a positive number of at most 15 digits");
    return bounds;
}

static qw_form_id read_numbers(qw_schema_reader *r, const qw_json *schema, bool whole) {
    qw_form form = qw_form_of(QW_NUMBERS);
    form.bounds = qw_read_bounds(r, schema);
    form.bounds.whole = whole;
    return add_form(r, form, NULL);
}

static qw_form_id read_strings(qw_schema_reader *r, const qw_json *schema) {
    qw_form form = qw_read_size(r, schema, QW_STRINGS);
    const qw_json *pattern = qw_read_typed(r, schema, "pattern", json_type_string);
    if (pattern)
        form.pattern = qw_read_pattern(r, schema, "pattern", qw_json_text(pattern), QW_NARROW);
    const qw_string_format *format =
        qw_string_format_named(qw_json_text(qw_read_typed(r, schema, "format", json_type_string)));
    if (format) {
        qw_dfa *valid = qw_read_pattern(r, schema, "format", qw_str_of(format->valid), QW_NARROW);
        form.pattern = qw_patterns_intersect(&r->grammar->patterns, form.pattern, valid);
        if (format->max_length) form.most = (uint32_t)qw_min(form.most, format->max_length);
    }
    return add_form(r, form, NULL);
}

/* --- Lists --- */

qw_item_schemas qw_read_item_schemas(qw_schema_reader *r, const qw_json *schema) {
    bool is_draft7 = qw_json_is_array(qw_json_get(schema, "items"));
    const qw_json *first =
        qw_read_typed(r, schema, is_draft7 ? "items" : "prefixItems", json_type_array);
    return (qw_item_schemas){first,
                             qw_read_subschema(r, schema, is_draft7 ? "additionalItems" : "items")};
}

static qw_form_id read_lists(qw_schema_reader *r, const qw_json *schema) {
    qw_form form = qw_read_size(r, schema, QW_LISTS);
    form.unique_items = qw_json_is_true(qw_read_typed(r, schema, "uniqueItems", json_type_boolean));
    qw_item_schemas items = qw_read_item_schemas(r, schema);
    qw_entries entries = {0};
    for (size_t i = 0; i < qw_json_length(items.first) && qw_grammar_spend(r->grammar, 1); i++) {
        qw_rule_id rule = qw_read_rule(r, schema, "prefixItems", qw_json_at(items.first, i));
        QW_PUSH(&entries, (qw_entry){.rule = rule});
    }
    form.rest = qw_read_rule(r, schema, "items", items.rest);
    return add_form(r, form, &entries);
}

qw_form_id qw_list_with(qw_schema_reader *r, size_t index, qw_rule_id rule) {
    qw_form form = qw_form_of(QW_LISTS);
    form.least = (uint32_t)index + 1;
    qw_entries entries = {0};
    for (size_t i = 0; i <= index && qw_grammar_spend(r->grammar, 1); i++)
        QW_PUSH(&entries, (qw_entry){.rule = i == index ? rule : QW_RULE_ANY});
    return qw_grammar_add(r->grammar, form, &entries);
}

/* --- Objects --- */

bool qw_is_property_name(const qw_json *name) {
    return qw_json_is_string(name) && strlen(qw_json_text(name).data) == qw_json_text(name).size;
}

qw_entry qw_undeclared_property(qw_schema_reader *r, qw_str name, qw_rule_id rule, bool required) {
    qw_entry entry = qw_grammar_key(r->grammar, name);
    entry.rule = rule;
    entry.required = required;
    entry.order = r->order++ | UNDECLARED;
    return entry;
}

static qw_entry declared_property(qw_schema_reader *r, qw_str name, qw_rule_id rule,
                                  bool required) {
    qw_entry entry = qw_undeclared_property(r, name, rule, required);
    entry.order &= ~UNDECLARED;
    return entry;
}

qw_form_id qw_object_with(qw_schema_reader *r, qw_str name, qw_rule_id rule, bool required) {
    qw_entries entries = {0};
    QW_PUSH(&entries, qw_undeclared_property(r, name, rule, required));
    return qw_grammar_add(r->grammar, qw_form_of(QW_OBJECTS), &entries);
}

bool qw_keep_writable_keys(qw_grammar *g, qw_wildcard *wildcard) {
    qw_dfa *writable = qw_patterns_builtin(&g->patterns, "[^\\0-\\x07\\x0b\\x0e-\\x1f]*");
    return qw_narrow_wildcard(g, wildcard, writable, QW_UNBOUNDED);
}

/* One member of patternProperties. */
typedef struct {
    qw_dfa *narrow, *wide;
    qw_rule_id rule;
} key_pattern;

typedef struct {
    QW_ARRAY(key_pattern) patterns;
    qw_rule_id additional; /* For a key that is not declared and that no pattern matches. */
    bool additional_is_explicit;
} key_rules;

static key_rules read_key_rules(qw_schema_reader *r, const qw_json *schema) {
    const qw_json *additional = qw_read_subschema(r, schema, "additionalProperties");
    key_rules rules = {.additional = qw_read_rule(r, schema, "additionalProperties", additional),
                       .additional_is_explicit = additional != NULL};
    const char *keyword = "patternProperties";
    const qw_json *patterns = qw_read_typed(r, schema, keyword, json_type_object);
    bool ignores_some = !patterns && qw_json_get(schema, keyword);
    for (qw_json_member m = qw_json_first(patterns); m.key && qw_grammar_spend(r->grammar, 1);
         m = qw_json_next(m)) {
        key_pattern p = {qw_read_pattern(r, schema, keyword, qw_str_of(m.key), QW_NARROW)};
        if (p.narrow) p.wide = qw_read_pattern(r, schema, keyword, qw_str_of(m.key), QW_WIDE);
        p.rule = qw_read_rule(r, schema, keyword, m.value);
        if (p.wide) QW_PUSH(&rules.patterns, p);
        ignores_some |= !p.wide;
    }
    /* Ignoring a pattern must not shut out the keys that it allows. */
    if (ignores_some) rules.additional = QW_RULE_ANY;
    rules.additional_is_explicit |= ignores_some;
    return rules;
}

/* Narrows a property's own rule by those of the patterns that may match its name. */
static qw_rule_id apply_key_rules(qw_grammar *g, const key_rules *rules, qw_str name,
                                  qw_rule_id rule, bool is_declared) {
    bool is_additional = !is_declared;
    for (size_t i = 0; i < rules->patterns.count && qw_grammar_spend(g, 1 + name.size / 8); i++) {
        key_pattern p = rules->patterns.items[i];
        if (qw_string_set_has(&(qw_string_set){p.wide, 0, QW_UNBOUNDED}, name))
            rule = qw_grammar_both(g, rule, p.rule);
        is_additional &= !qw_string_set_has(&(qw_string_set){p.narrow, 0, QW_UNBOUNDED}, name);
    }
    return is_additional ? qw_grammar_both(g, rule, rules->additional) : rule;
}

/* Splits the keys by which patterns match them. A key on which engines disagree is left out. */
static qw_range read_wildcards(qw_grammar *g, const key_rules *rules) {
    qw_wildcards all = {0};
    QW_PUSH(&all, (qw_wildcard){QW_STRINGS, QW_RULE_ANY});
    if (rules->patterns.count > 0) qw_keep_writable_keys(g, all.items);
    for (size_t p = 0; p < rules->patterns.count && all.count <= QW_MAX_ALTERNATIVES; p++) {
        key_pattern pattern = rules->patterns.items[p];
        qw_dfa *unmatched = qw_patterns_complement(&g->patterns, pattern.wide);
        qw_wildcards split = {0};
        for (size_t i = 0; i < all.count; i++) {
            qw_wildcard outside = all.items[i];
            qw_wildcard inside = {outside.keys, qw_grammar_both(g, outside.rule, pattern.rule),
                                  true};
            if (qw_narrow_wildcard(g, &inside, pattern.narrow, QW_UNBOUNDED))
                QW_PUSH(&split, inside);
            if (qw_narrow_wildcard(g, &outside, unmatched, QW_UNBOUNDED)) QW_PUSH(&split, outside);
        }
        free(all.items);
        all = split;
    }
    for (size_t i = 0; i < all.count; i++)
        if (!all.items[i].is_explicit)
            all.items[i] =
                (qw_wildcard){all.items[i].keys, rules->additional, rules->additional_is_explicit};
    return qw_grammar_add_wildcards(g, &all);
}

static qw_form_id read_objects(qw_schema_reader *r, const qw_json *schema) {
    qw_grammar *g = r->grammar;
    qw_form form = qw_read_size(r, schema, QW_OBJECTS);
    key_rules rules = read_key_rules(r, schema);
    if (rules.patterns.count > 0 || rules.additional_is_explicit)
        form.wildcards = read_wildcards(g, &rules);
    qw_entries entries = {0};
    const qw_json *properties = qw_read_typed(r, schema, "properties", json_type_object);
    for (qw_json_member m = qw_json_first(properties); m.key && qw_grammar_spend(g, 1);
         m = qw_json_next(m)) {
        const char *outer = qw_reader_enter(r, m.key);
        qw_rule_id rule = qw_read_rule(r, schema, "properties", m.value);
        qw_reader_enter(r, outer);
        rule = apply_key_rules(g, &rules, qw_str_of(m.key), rule, true);
        QW_PUSH(&entries, declared_property(r, qw_str_of(m.key), rule, false));
    }
    form.declares_properties = entries.count > 0;
    const qw_json *required = qw_read_typed(r, schema, "required", json_type_array);
    for (size_t i = 0; i < qw_json_length(required) && qw_grammar_spend(g, 1); i++) {
        qw_str name = qw_json_text(qw_json_at(required, i));
        /* If it is declared too, qw_grammar_add keeps the declared rule. */
        qw_rule_id rule = apply_key_rules(g, &rules, name, QW_RULE_ANY, false);
        if (qw_is_property_name(qw_json_at(required, i)))
            QW_PUSH(&entries, qw_undeclared_property(r, name, rule, true));
        else
            qw_reader_reject_malformed(r, schema, "required");
    }
    free(rules.patterns.items);
    return add_form(r, form, &entries);
}

qw_range qw_read_type_keywords(qw_schema_reader *r, const qw_json *schema) {
    unsigned types = qw_read_types(r, schema);
    qw_ids forms = {0};
    if (types & (QW_TYPE_NULL | QW_TYPE_BOOLEAN)) QW_PUSH(&forms, qw_read_constants(r, types));
    if (types & QW_TYPE_INTEGER)
        QW_PUSH(&forms, read_numbers(r, schema, !(types & QW_TYPE_FRACTION)));
    if (types & QW_TYPE_STRING) QW_PUSH(&forms, read_strings(r, schema));
    if (types & QW_TYPE_ARRAY) QW_PUSH(&forms, read_lists(r, schema));
    if (types & QW_TYPE_OBJECT) QW_PUSH(&forms, read_objects(r, schema));
    bool takes_all = types == QW_TYPE_ANY;
    for (size_t i = 0; i < forms.count; i++) takes_all &= forms.items[i] == i;
    if (!takes_all) return qw_grammar_unite(r->grammar, &forms);
    free(forms.items);
    return r->grammar->rules.items[QW_RULE_ANY].forms;
}

/* --- Constants --- */

/* The form of one list or object. */
static qw_form_id read_compound(qw_schema_reader *r, const qw_json *value) {
    qw_grammar *g = r->grammar;
    qw_form form = qw_form_of(qw_json_is_array(value) ? QW_LISTS : QW_OBJECTS);
    form.rest = QW_RULE_NONE;
    form.wildcards.count = 0;
    form.least = (uint32_t)qw_json_length(value);
    qw_entries entries = {0};
    for (size_t i = 0; i < form.least && qw_grammar_spend(g, 1); i++) {
        qw_rule_id rule = qw_grammar_rule(g, QW_FROM_VALUE, qw_json_at(value, i), r->property);
        QW_PUSH(&entries, (qw_entry){.rule = rule});
    }
    for (qw_json_member m = qw_json_first(value); m.key && qw_grammar_spend(g, 1);
         m = qw_json_next(m)) {
        qw_rule_id rule = qw_grammar_rule(g, QW_FROM_VALUE, m.value, r->property);
        QW_PUSH(&entries, declared_property(r, qw_str_of(m.key), rule, true));
    }
    return qw_grammar_add(g, form, &entries);
}

qw_range qw_read_values(qw_schema_reader *r, const qw_json *list, const qw_json *one) {
    qw_grammar *g = r->grammar;
    qw_ids forms = {0};
    qw_entries literals = {0};
    for (size_t i = 0; i < (list ? qw_json_length(list) : 1) && qw_grammar_spend(g, 1); i++) {
        const qw_json *value = list ? qw_json_at(list, i) : one;
        if (qw_json_is_array(value) || qw_json_is_object(value))
            QW_PUSH(&forms, read_compound(r, value));
        else if (!json_object_is_type(value, json_type_double) || is_finite_number(value))
            QW_PUSH(&literals, qw_grammar_literal(g, value));
    }
    if (literals.items) QW_PUSH(&forms, qw_grammar_add(g, qw_form_of(QW_LITERALS), &literals));
    return qw_grammar_unite(g, &forms);
}
