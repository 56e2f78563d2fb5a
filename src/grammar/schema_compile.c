#include "grammar/schema_compile.h"

#include <math.h>
#include <stdlib.h>

#include "grammar/schema.h"

/* References and unions within each other, with no list or object between them. */
enum { MAX_CHAIN = 128 };

/* A property that is only required comes after the declared ones. */
#define UNDECLARED ((uint32_t)1 << 31)

typedef struct {
    qw_grammar *grammar;
    const qw_json *root;
    bool strict, too_deep;
    size_t chain;
    uint32_t order;
    const char *keyword, *why; /* The first that cannot be enforced. */
    qw_ids overlaps;           /* Rules that must be empty for each oneOf to be a plain union. */
} compiler;

static qw_range expand(compiler *c, qw_rule_id id);

static void skip(compiler *c, const char *keyword, const char *why) {
    if (c->keyword) return;
    c->keyword = keyword;
    c->why = why;
}

static void skip_malformed(compiler *c, const char *keyword) {
    skip(c, keyword, ": its value is malformed");
}

static bool is_schema(const qw_json *json) {
    return qw_json_is_object(json) || qw_json_is_bool(json);
}

static qw_rule_id rule_of(compiler *c, const char *keyword, const qw_json *schema) {
    if (is_schema(schema)) return qw_grammar_rule(c->grammar, QW_FROM_SCHEMA, schema);
    if (schema) skip_malformed(c, keyword);
    return QW_RULE_ANY;
}

/* The keyword's value, if it has this type. */
static const qw_json *get(compiler *c, const qw_json *schema, const char *keyword, json_type type) {
    const qw_json *value = qw_json_get(schema, keyword);
    if (json_object_is_type(value, type)) return value;
    if (value) skip_malformed(c, keyword);
    return NULL;
}

/* Any keyword that is not listed here or read below is an annotation. */
static void skip_unenforced(compiler *c, const qw_json *schema) {
    static const char *const UNENFORCED[] = {"pattern",
                                             "format",
                                             "multipleOf",
                                             "not",
                                             "if",
                                             "contains",
                                             "patternProperties",
                                             "minProperties",
                                             "maxProperties",
                                             "dependencies",
                                             "dependentRequired",
                                             "dependentSchemas",
                                             "unevaluatedItems",
                                             "unevaluatedProperties",
                                             "$dynamicRef",
                                             "$recursiveRef"};
    for (size_t i = 0; i < QW_COUNT(UNENFORCED); i++)
        if (qw_json_get(schema, UNENFORCED[i])) skip(c, UNENFORCED[i], "");
    if (qw_json_is_true(qw_json_get(schema, "uniqueItems"))) skip(c, "uniqueItems", "");
    if (schema != c->root && qw_json_get(schema, "$id")) skip(c, "$id", " below the root");
    /* Zod writes this for every record. */
    const qw_json *names = qw_json_get(schema, "propertyNames");
    if (names && !(qw_str_is(qw_json_get_text(names, "type"), "string") &&
                   json_object_object_length(names) == 1))
        skip(c, "propertyNames", "");
}

static unsigned read_types(compiler *c, const qw_json *schema) {
    const qw_json *type = qw_json_get(schema, "type");
    if (!type) return QW_TYPE_ANY;
    unsigned types = 0;
    for (size_t i = 0; i < qw_max(qw_json_length(type), 1); i++) {
        const qw_json *name = qw_json_is_array(type) ? qw_json_at(type, i) : type;
        unsigned named = qw_schema_type_named(qw_json_text(name));
        if (named == QW_TYPE_ANY) skip_malformed(c, "type");
        types |= named;
    }
    return types;
}

static void read_count(compiler *c, const qw_json *schema, const char *keyword, uint32_t *out) {
    const qw_json *value = qw_json_get(schema, keyword);
    size_t count = 0;
    if (qw_json_as_size(value, SIZE_MAX, &count))
        *out = (uint32_t)qw_min(count, QW_UNBOUNDED);
    else if (value)
        skip_malformed(c, keyword);
}

static bool is_finite_number(const qw_json *value) {
    return qw_json_is_number(value) && isfinite(json_object_get_double(value));
}

/* The inclusive bound from one side. `sign` is 1 for the lower one, and -1 for the upper. */
static double read_bound(compiler *c, const qw_json *schema, const char *inclusive,
                         const char *exclusive, double sign) {
    const char *keywords[] = {inclusive, exclusive};
    const qw_json *draft4_switch = qw_json_get(schema, exclusive);
    double bound = -(double)INFINITY;
    for (size_t i = 0; i < QW_COUNT(keywords); i++) {
        const qw_json *value = qw_json_get(schema, keywords[i]);
        if (!value || (i == 1 && qw_json_is_bool(value))) continue;
        if (!is_finite_number(value)) {
            skip_malformed(c, keywords[i]);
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

/* Forms without bounds are shared, which keeps unions narrow. The first ids are their kinds. */
static uint32_t add_form(compiler *c, qw_form form, qw_words *words) {
    bool plain = (!words || words->count == 0) && form.rest == QW_RULE_ANY && form.least == 0 &&
                 form.most == QW_UNBOUNDED && !form.invites && !form.bounds.whole &&
                 isinf(form.bounds.low) && isinf(form.bounds.high);
    return plain ? form.kind : qw_grammar_add(c->grammar, form, words);
}

static uint32_t read_constants(compiler *c, unsigned types) {
    if ((types & QW_TYPE_NULL) && (types & QW_TYPE_BOOLEAN)) return QW_LITERALS;
    qw_words words = {0};
    QW_PUSH(&words, (qw_word){types & QW_TYPE_NULL ? QW_STR("null") : QW_STR("true")});
    if (types & QW_TYPE_BOOLEAN) QW_PUSH(&words, (qw_word){QW_STR("false")});
    return qw_grammar_add(c->grammar, qw_form_of(QW_LITERALS), &words);
}

static uint32_t read_numbers(compiler *c, const qw_json *schema, bool whole) {
    qw_form form = qw_form_of(QW_NUMBERS);
    form.bounds = (qw_bounds){read_bound(c, schema, "minimum", "exclusiveMinimum", 1),
                              read_bound(c, schema, "maximum", "exclusiveMaximum", -1), whole};
    return add_form(c, form, NULL);
}

static uint32_t read_strings(compiler *c, const qw_json *schema) {
    qw_form form = qw_form_of(QW_STRINGS);
    read_count(c, schema, "minLength", &form.least);
    read_count(c, schema, "maxLength", &form.most);
    return add_form(c, form, NULL);
}

static uint32_t read_lists(compiler *c, const qw_json *schema) {
    qw_form form = qw_form_of(QW_LISTS);
    read_count(c, schema, "minItems", &form.least);
    read_count(c, schema, "maxItems", &form.most);
    bool is_draft7 = qw_json_is_array(qw_json_get(schema, "items"));
    const char *first = is_draft7 ? "items" : "prefixItems";
    const char *rest = is_draft7 ? "additionalItems" : "items";
    const qw_json *items = get(c, schema, first, json_type_array);
    qw_words words = {0};
    for (size_t i = 0; i < qw_json_length(items) && qw_grammar_spend(c->grammar, 1); i++)
        QW_PUSH(&words, (qw_word){.rule = rule_of(c, first, qw_json_at(items, i))});
    form.rest = rule_of(c, rest, qw_json_get(schema, rest));
    return add_form(c, form, &words);
}

static void add_property(compiler *c, qw_words *words, qw_str name, qw_rule_id rule, bool required,
                         bool declared) {
    qw_word word = qw_grammar_key(c->grammar, name);
    word.rule = rule;
    word.required = required;
    word.order = c->order++ | (declared ? 0 : UNDECLARED);
    word.fits_tag = qw_name_fits_tag(name);
    QW_PUSH(words, word);
}

static uint32_t read_objects(compiler *c, const qw_json *schema) {
    qw_form form = qw_form_of(QW_OBJECTS);
    /* Ignoring patterns means letting through the keys that they would have. */
    bool has_patterns = qw_json_get(schema, "patternProperties") != NULL;
    const qw_json *others = qw_json_get(schema, "additionalProperties");
    form.rest = has_patterns ? QW_RULE_ANY : rule_of(c, "additionalProperties", others);
    form.invites = has_patterns || is_schema(others);
    qw_words words = {0};
    for (qw_json_member m = qw_json_first(get(c, schema, "properties", json_type_object));
         m.key && qw_grammar_spend(c->grammar, 1); m = qw_json_next(m))
        add_property(c, &words, qw_str_of(m.key), rule_of(c, "properties", m.value), false, true);
    form.declares = words.count > 0;
    const qw_json *required = get(c, schema, "required", json_type_array);
    for (size_t i = 0; i < qw_json_length(required) && qw_grammar_spend(c->grammar, 1); i++) {
        qw_str name = qw_json_text(qw_json_at(required, i));
        if (qw_json_is_string(qw_json_at(required, i)) && strlen(name.data) == name.size)
            add_property(c, &words, name, form.rest, true, false);
        else
            skip_malformed(c, "required");
    }
    return add_form(c, form, &words);
}

/* What the schema says of each type, before its references, unions and constants. */
static qw_range read_own(compiler *c, const qw_json *schema) {
    unsigned types = read_types(c, schema);
    qw_ids forms = {0};
    if (types & (QW_TYPE_NULL | QW_TYPE_BOOLEAN)) QW_PUSH(&forms, read_constants(c, types));
    if (types & QW_TYPE_INTEGER)
        QW_PUSH(&forms, read_numbers(c, schema, !(types & QW_TYPE_FRACTION)));
    if (types & QW_TYPE_STRING) QW_PUSH(&forms, read_strings(c, schema));
    if (types & QW_TYPE_ARRAY) QW_PUSH(&forms, read_lists(c, schema));
    if (types & QW_TYPE_OBJECT) QW_PUSH(&forms, read_objects(c, schema));
    bool any = types == QW_TYPE_ANY;
    for (size_t i = 0; i < forms.count; i++) any &= forms.items[i] == i;
    if (!any) return qw_grammar_unite(c->grammar, &forms);
    free(forms.items);
    return expand(c, QW_RULE_ANY);
}

/* The form of one list or object. */
static uint32_t read_compound(compiler *c, const qw_json *value) {
    qw_grammar *g = c->grammar;
    qw_form form = qw_form_of(qw_json_is_array(value) ? QW_LISTS : QW_OBJECTS);
    form.rest = QW_RULE_NONE;
    form.least = (uint32_t)qw_json_length(value);
    qw_words words = {0};
    for (size_t i = 0; i < form.least && qw_grammar_spend(g, 1); i++)
        QW_PUSH(&words, (qw_word){.rule = qw_grammar_rule(g, QW_FROM_VALUE, qw_json_at(value, i))});
    for (qw_json_member m = qw_json_first(value); m.key && qw_grammar_spend(g, 1);
         m = qw_json_next(m))
        add_property(c, &words, qw_str_of(m.key), qw_grammar_rule(g, QW_FROM_VALUE, m.value), true,
                     true);
    return qw_grammar_add(g, form, &words);
}

/* The union of a list of values or, if `list` is NULL, one value. */
static qw_range read_values(compiler *c, const qw_json *list, const qw_json *one) {
    qw_grammar *g = c->grammar;
    qw_ids forms = {0};
    qw_words literals = {0};
    for (size_t i = 0; i < (list ? qw_json_length(list) : 1) && qw_grammar_spend(g, 1); i++) {
        const qw_json *value = list ? qw_json_at(list, i) : one;
        if (qw_json_is_array(value) || qw_json_is_object(value))
            QW_PUSH(&forms, read_compound(c, value));
        else if (!json_object_is_type(value, json_type_double) || is_finite_number(value))
            QW_PUSH(&literals, qw_grammar_literal(g, value));
    }
    if (literals.items) QW_PUSH(&forms, qw_grammar_add(g, qw_form_of(QW_LITERALS), &literals));
    return qw_grammar_unite(g, &forms);
}

static qw_range read_union(compiler *c, const qw_json *schema, const char *keyword) {
    qw_grammar *g = c->grammar;
    const qw_json *branches = get(c, schema, keyword, json_type_array);
    if (qw_json_length(branches) == 0) return expand(c, QW_RULE_ANY);
    qw_ids forms = {0};
    for (size_t i = 0; i < qw_json_length(branches); i++) {
        qw_range branch = expand(c, rule_of(c, keyword, qw_json_at(branches, i)));
        if (!qw_grammar_spend(g, 1 + branch.count)) break;
        QW_APPEND(&forms, g->ids.items + branch.first, branch.count);
    }
    return qw_grammar_unite(g, &forms);
}

/* `beside` is what the schema's other keywords allow, which may be what keeps the branches apart.
 */
static void note_overlaps(compiler *c, qw_range beside, const qw_json *branches) {
    qw_grammar *g = c->grammar;
    if (qw_json_length(branches) == 0) return;
    qw_rule_id rest = (qw_rule_id)g->rules.count;
    QW_PUSH(&g->rules, (qw_rule){.expanded = true, .forms = beside});
    for (size_t i = 0; i < qw_json_length(branches) && qw_grammar_spend(g, 1); i++) {
        qw_rule_id one = qw_grammar_both(g, rest, rule_of(c, "oneOf", qw_json_at(branches, i)));
        for (size_t j = 0; j < i && qw_grammar_spend(g, 1); j++)
            QW_PUSH(&c->overlaps,
                    qw_grammar_both(g, one, rule_of(c, "oneOf", qw_json_at(branches, j))));
    }
}

static qw_range read_reference(compiler *c, const qw_json *schema) {
    if (!qw_json_get(schema, "$ref")) return expand(c, QW_RULE_ANY);
    const qw_json *target = qw_schema_referent(c->root, schema);
    if (!target) skip(c, "$ref", ": it must point into the same schema, as #/$defs/name does");
    return expand(c, rule_of(c, "$ref", target));
}

static qw_range read_schema(compiler *c, const qw_json *schema) {
    qw_grammar *g = c->grammar;
    skip_unenforced(c, schema);
    qw_range forms = read_own(c, schema);
    forms = qw_grammar_meet(g, forms, read_reference(c, schema));
    qw_json *constant = NULL;
    if (json_object_object_get_ex(schema, "const", &constant))
        forms = qw_grammar_meet(g, forms, read_values(c, NULL, constant));
    const qw_json *choices = get(c, schema, "enum", json_type_array);
    if (choices) forms = qw_grammar_meet(g, forms, read_values(c, choices, NULL));
    const qw_json *all = get(c, schema, "allOf", json_type_array);
    for (size_t i = 0; i < qw_json_length(all) && qw_grammar_spend(g, 1); i++)
        forms = qw_grammar_meet(g, forms, expand(c, rule_of(c, "allOf", qw_json_at(all, i))));
    forms = qw_grammar_meet(g, forms, read_union(c, schema, "anyOf"));
    if (c->strict) note_overlaps(c, forms, qw_json_get(schema, "oneOf"));
    return qw_grammar_meet(g, forms, read_union(c, schema, "oneOf"));
}

/* The schema's objects, with only the properties that they name and that a tag can hold. */
static qw_range read_arguments(compiler *c, const qw_json *schema) {
    qw_grammar *g = c->grammar;
    qw_range all = expand(c, rule_of(c, "parameters", schema));
    qw_ids forms = {0};
    for (size_t i = 0; i < all.count && qw_grammar_spend(g, 1); i++) {
        qw_form form = g->forms.items[g->ids.items[all.first + i]];
        if (form.kind != QW_OBJECTS) continue;
        qw_words words = {0};
        for (size_t w = 0; w < form.words.count; w++) {
            qw_word word = g->words.items[form.words.first + w];
            if (!word.fits_tag) word.rule = QW_RULE_NONE;
            QW_PUSH(&words, word);
        }
        form.rest = QW_RULE_NONE;
        QW_PUSH(&forms, qw_grammar_add(g, form, &words));
    }
    return qw_grammar_unite(g, &forms);
}

static qw_range expand(compiler *c, qw_rule_id id) {
    qw_grammar *g = c->grammar;
    qw_rule rule = g->rules.items[id];
    qw_range forms = g->rules.items[QW_RULE_ANY].forms;
    if (rule.expanded) return rule.forms;
    if (rule.expanding) skip(c, "$ref", ": it leads to itself with no list or object in between");
    c->too_deep |= c->chain == MAX_CHAIN;
    if (rule.expanding || c->too_deep) return forms;
    g->rules.items[id].expanding = true;
    c->chain++;
    if (rule.source == QW_FROM_SCHEMA) forms = read_schema(c, rule.json);
    if (rule.source == QW_FROM_VALUE) forms = read_values(c, NULL, rule.json);
    if (rule.source == QW_FROM_ARGUMENTS) forms = read_arguments(c, rule.json);
    for (size_t i = 0; i < rule.parts.count; i++)
        forms = qw_grammar_meet(g, forms, expand(c, g->ids.items[rule.parts.first + i]));
    c->chain--;
    qw_grammar_spend(g, forms.count);
    g->rules.items[id].forms = forms;
    g->rules.items[id].expanded = true;
    return forms;
}

static qw_status judge(compiler *c, qw_error *err) {
    qw_grammar *g = c->grammar;
    if (c->too_deep)
        return QW_FAIL(err, QW_INVALID,
                       "the schema chains more than the limit of %d references and unions",
                       MAX_CHAIN);
    if (g->too_wide)
        return QW_FAIL(err, QW_INVALID,
                       "a union in the schema has more than the limit of %d alternatives",
                       QW_MAX_ALTERNATIVES);
    if (!qw_grammar_spend(g, 0))
        return QW_FAIL(err, QW_INVALID,
                       "the schema is too complex: compiling the request's schemas takes more than "
                       "the limit of %d steps",
                       QW_MAX_GRAMMAR_WORK);
    qw_grammar_measure(g);
    for (size_t i = 0; i < c->overlaps.count; i++)
        if (g->rules.items[c->overlaps.items[i]].height != QW_NEVER)
            skip(c, "oneOf", " where a value can fit two branches; 'anyOf' allows that");
    if (!c->strict || !c->keyword) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "the schema is strict, and qwarm cannot enforce '%s'%s",
                   c->keyword, c->why);
}

qw_status qw_compile_schema(qw_grammar *g, qw_rule_source source, const qw_json *schema,
                            bool strict, qw_rule_id *out, qw_error *err) {
    compiler c = {.grammar = g, .root = schema, .strict = strict};
    size_t next = g->rules.count;
    *out = qw_grammar_rule(g, source, schema);
    for (; next < g->rules.count && qw_grammar_spend(g, 0); next++) expand(&c, (qw_rule_id)next);
    qw_status st = judge(&c, err);
    free(c.overlaps.items);
    return st;
}
