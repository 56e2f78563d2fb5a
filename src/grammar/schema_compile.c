#include "grammar/schema_compile.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "grammar/intersect.h"
#include "grammar/schema.h"
#include "grammar/schema_subtract.h"

enum {
    MAX_PROBE_DEPTH = 4, /* Of early expansions inside each other. */
    CONTAINS_WITHIN = 8, /* The item that `contains` asks for is among this many first ones. */
    MAX_FREE_NAME = QW_MAX_NAME_BYTES / 4, /* Characters of a parameter's undeclared name. */
    MAX_SHOWN_BYTES = 120,                 /* Of a name or a location in an error. */
};

#define TAG_NAME_PATTERN "(?!\\s)[^<>\\0-\\x1f]*[^<>\\0-\\x1f\\s]"

typedef struct {
    qw_expander expander; /* First, so that its callbacks can cast it back. */
    qw_schema_reader reader;
    qw_grammar *grammar;
    bool strict;
    const qw_json *chain[QW_MAX_SCHEMA_CHAIN]; /* The schemas being read, outermost first. */
    size_t chain_length;
    qw_ids expanding; /* The rules being expanded. */
    size_t probe_depth;
    bool probe_failed; /* Whatever is computed until the probe returns is meaningless. */
    bool too_deep;
    qw_schema_problem over_limit; /* The innermost schema that was being read at that time. */
} compiler;

static qw_range expand(compiler *c, qw_rule_id id);
static qw_range read_schema(compiler *c, qw_range forms, const qw_json *schema);

static qw_range any_value(const compiler *c) {
    return c->grammar->rules.items[QW_RULE_ANY].forms;
}

static qw_range expand_schema(compiler *c, const qw_json *parent, const char *keyword,
                              const qw_json *schema) {
    return expand(c, qw_read_rule(&c->reader, parent, keyword, schema));
}

static void append_forms(compiler *c, qw_ids *to, qw_range forms) {
    if (qw_grammar_spend(c->grammar, 1 + forms.count))
        QW_APPEND(to, c->grammar->ids.items + forms.first, forms.count);
}

/* Takes the forms, which are of one kind, and adds all values of the other kinds. */
static qw_range or_other_kinds(compiler *c, qw_ids *forms, qw_form_kind kind) {
    for (qw_form_kind other = QW_LITERALS; other <= QW_OBJECTS; other++)
        if (other != kind) QW_PUSH(forms, other);
    return qw_grammar_unite(c->grammar, forms);
}

/* --- The expander's callbacks --- */

static bool enter(qw_expander *e, const qw_json *schema) {
    compiler *c = (compiler *)e;
    if (c->chain_length < QW_MAX_SCHEMA_CHAIN && !c->too_deep && !c->probe_failed) {
        c->chain[c->chain_length++] = schema;
        return true;
    }
    *(c->probe_depth > 0 ? &c->probe_failed : &c->too_deep) = true;
    return false;
}

static void leave(qw_expander *e) {
    compiler *c = (compiler *)e;
    const qw_json *schema = c->chain[--c->chain_length];
    if (!c->over_limit.schema && (c->too_deep || !qw_grammar_spend(c->grammar, 0)))
        c->over_limit = (qw_schema_problem){schema, c->reader.property};
}

static bool try_expand(qw_expander *e, qw_rule_id rule, qw_range *out) {
    compiler *c = (compiler *)e;
    if (c->probe_depth == MAX_PROBE_DEPTH || c->probe_failed) return false;
    c->probe_depth++;
    *out = expand(c, rule);
    c->probe_depth--;
    bool failed = c->probe_failed;
    c->probe_failed = false;
    return !failed;
}

static bool subtracts(const compiler *c, const qw_json *schema) {
    return qw_json_get(schema, "if") || qw_json_get(schema, "not") ||
           (c->strict && qw_json_get(schema, "oneOf"));
}

/* Subtracting from the forms at hand gives far fewer alternatives than subtracting from every value
 * and intersecting afterwards. Otherwise the schema's rule is expanded, once for all its uses. */
static qw_range restrict_to(qw_expander *e, qw_range forms, const qw_json *schema) {
    compiler *c = (compiler *)e;
    if (subtracts(c, schema)) return read_schema(c, forms, schema);
    qw_rule_id rule = qw_grammar_rule(c->grammar, QW_FROM_SCHEMA, schema, c->reader.property);
    return qw_intersect(c->grammar, forms, expand(c, rule));
}

/* As restrict_to, for what stands under a keyword of `parent` and may be malformed. */
static qw_range restrict_by(compiler *c, qw_range forms, const qw_json *parent, const char *keyword,
                            const qw_json *schema) {
    if (schema && !qw_json_is_object(schema) && !qw_json_is_bool(schema))
        qw_reader_reject_malformed(&c->reader, parent, keyword);
    return restrict_to(&c->expander, forms, schema);
}

/* --- Keywords that apply other schemas --- */

static bool has_reference(compiler *c, const qw_json *json) {
    if (!qw_grammar_spend(c->grammar, 1) || qw_json_is_string(qw_json_get(json, "$ref")))
        return true;
    for (size_t i = 0; i < qw_json_length(json); i++)
        if (has_reference(c, qw_json_at(json, i))) return true;
    for (qw_json_member m = qw_json_first(json); m.key; m = qw_json_next(m))
        if (has_reference(c, m.value)) return true;
    return false;
}

/* Any keyword that is neither listed here nor read elsewhere is an annotation. */
static void reject_unsupported(compiler *c, const qw_json *schema) {
    static const char *const UNSUPPORTED[] = {"unevaluatedItems", "unevaluatedProperties",
                                              "$dynamicRef", "$recursiveRef", "maxContains"};
    for (size_t i = 0; i < QW_COUNT(UNSUPPORTED); i++) {
        const qw_json *value = qw_json_get(schema, UNSUPPORTED[i]);
        if (value && !qw_json_is_true(value))
            qw_reader_reject(&c->reader, schema, UNSUPPORTED[i], NULL);
    }
    qw_str id = qw_json_get_text(schema, "$id");
    if (c->strict && schema != c->reader.root && id.size > 0 && id.data[0] != '#' &&
        has_reference(c, schema))
        qw_reader_reject(&c->reader, schema, "$id",
                         "below the root it changes what the references inside it mean");
}

static qw_range read_contains(compiler *c, qw_range forms, const qw_json *schema) {
    const qw_json *item = qw_read_subschema(&c->reader, schema, "contains");
    const qw_json *least = qw_json_get(schema, "minContains");
    size_t count = 1;
    if (item && least && !qw_json_as_size(least, 1, &count))
        qw_reader_reject(&c->reader, schema, "minContains", "it must be 0 or 1");
    if (!item || count == 0) return forms;
    qw_rule_id rule = qw_read_rule(&c->reader, schema, "contains", item);
    qw_ids lists = {0};
    for (size_t i = 0; i < CONTAINS_WITHIN; i++) QW_PUSH(&lists, qw_list_with(&c->reader, i, rule));
    return qw_intersect(c->grammar, forms, or_other_kinds(c, &lists, QW_LISTS));
}

static qw_range read_property_names(compiler *c, qw_range forms, const qw_json *schema) {
    qw_grammar *g = c->grammar;
    const qw_json *names = qw_read_subschema(&c->reader, schema, "propertyNames");
    if (!names) return forms;
    qw_range allowed = expand_schema(c, schema, "propertyNames", names);
    qw_wildcards wildcards = {0};
    qw_entries entries = {0};
    for (size_t i = 0; i < allowed.count; i++) {
        qw_form_id id = g->ids.items[allowed.first + i];
        qw_form keys = g->forms.items[id];
        qw_wildcard wildcard = {id, QW_RULE_ANY};
        if (keys.kind == QW_STRINGS && (!keys.pattern || qw_keep_writable_keys(g, &wildcard)))
            QW_PUSH(&wildcards, wildcard);
        for (size_t e = 0; keys.kind == QW_LITERALS && e < keys.entries.count; e++) {
            const qw_json *name = g->entries.items[keys.entries.first + e].value;
            if (qw_is_property_name(name))
                QW_PUSH(&entries,
                        qw_undeclared_property(&c->reader, qw_json_text(name), QW_RULE_ANY, false));
        }
    }
    qw_form object = qw_form_of(QW_OBJECTS);
    object.wildcards = qw_grammar_add_wildcards(g, &wildcards);
    qw_ids objects = {0};
    QW_PUSH(&objects, qw_grammar_add(g, object, &entries));
    return qw_intersect(g, forms, or_other_kinds(c, &objects, QW_OBJECTS));
}

static qw_range require_property(compiler *c, qw_range forms, qw_str name) {
    qw_ids present = {0};
    QW_PUSH(&present, qw_object_with(&c->reader, name, QW_RULE_ANY, true));
    return qw_intersect(c->grammar, forms, qw_grammar_unite(c->grammar, &present));
}

/* Either the property is absent, or the names or the schema that depend on it apply. */
static qw_range read_dependency(compiler *c, qw_range forms, const qw_json *schema,
                                const char *keyword, qw_json_member dependency) {
    qw_range with = require_property(c, forms, qw_str_of(dependency.key));
    if (!qw_json_is_array(dependency.value))
        with = restrict_by(c, with, schema, keyword, dependency.value);
    for (size_t i = 0; i < qw_json_length(dependency.value) && qw_grammar_spend(c->grammar, 1);
         i++) {
        const qw_json *name = qw_json_at(dependency.value, i);
        if (qw_is_property_name(name))
            with = require_property(c, with, qw_json_text(name));
        else
            qw_reader_reject_malformed(&c->reader, schema, keyword);
    }
    qw_ids absent = {0};
    QW_PUSH(&absent, qw_object_with(&c->reader, qw_str_of(dependency.key), QW_RULE_NONE, false));
    qw_ids either = {0};
    append_forms(c, &either,
                 qw_intersect(c->grammar, forms, or_other_kinds(c, &absent, QW_OBJECTS)));
    append_forms(c, &either, with);
    return qw_grammar_unite(c->grammar, &either);
}

static qw_range read_dependencies(compiler *c, qw_range forms, const qw_json *schema) {
    static const char *const KEYWORDS[] = {"dependencies", "dependentRequired", "dependentSchemas"};
    for (size_t i = 0; i < QW_COUNT(KEYWORDS); i++) {
        const qw_json *all = qw_read_typed(&c->reader, schema, KEYWORDS[i], json_type_object);
        for (qw_json_member m = qw_json_first(all); m.key && qw_grammar_spend(c->grammar, 1);
             m = qw_json_next(m))
            forms = read_dependency(c, forms, schema, KEYWORDS[i], m);
    }
    return forms;
}

static qw_range read_union(compiler *c, qw_range forms, const qw_json *schema, const char *keyword,
                           bool is_exclusive) {
    qw_grammar *g = c->grammar;
    const qw_json *branches = qw_read_typed(&c->reader, schema, keyword, json_type_array);
    size_t count = qw_json_length(branches);
    if (count == 0) return forms;
    qw_ids all = {0};
    for (size_t i = 0; i < count && qw_grammar_spend(g, 1); i++) {
        qw_range branch = restrict_by(c, forms, schema, keyword, qw_json_at(branches, i));
        for (size_t j = 0; is_exclusive && j < count && branch.count > 0; j++)
            if (j != i) branch = qw_subtract_schema(&c->expander, branch, qw_json_at(branches, j));
        append_forms(c, &all, branch);
    }
    return qw_grammar_unite(g, &all);
}

/* Splits each form by the condition, unless all of the form fails it. */
static qw_range read_condition(compiler *c, qw_range forms, const qw_json *schema) {
    qw_grammar *g = c->grammar;
    const qw_json *condition = qw_read_subschema(&c->reader, schema, "if");
    const qw_json *then = qw_json_get(schema, "then");
    const qw_json *otherwise = qw_json_get(schema, "else");
    if (!condition || (!then && !otherwise)) return forms;
    qw_ids all = {0};
    for (uint32_t i = 0; i < forms.count; i++) {
        qw_range one = {forms.first + i, 1};
        qw_range unmet = qw_subtract_schema(&c->expander, one, condition);
        append_forms(c, &all, restrict_by(c, unmet, schema, "else", otherwise));
        if (unmet.count == 1 && g->ids.items[unmet.first] == g->ids.items[one.first]) continue;
        qw_range met = restrict_to(&c->expander, one, condition);
        append_forms(c, &all, restrict_by(c, met, schema, "then", then));
    }
    return qw_grammar_unite(g, &all);
}

/* The values of `forms` that fit the schema. Whatever subtracts comes last. */
static qw_range read_schema(compiler *c, qw_range forms, const qw_json *schema) {
    qw_grammar *g = c->grammar;
    qw_schema_reader *r = &c->reader;
    if (!qw_grammar_spend(g, 1) || !enter(&c->expander, schema)) return forms;
    reject_unsupported(c, schema);
    forms = qw_intersect(g, forms, qw_read_type_keywords(r, schema));
    forms = qw_intersect(g, forms, expand_schema(c, schema, "$ref", qw_read_referent(r, schema)));
    qw_json *constant = NULL;
    if (json_object_object_get_ex(schema, "const", &constant))
        forms = qw_intersect(g, forms, qw_read_values(r, NULL, constant));
    const qw_json *choices = qw_read_typed(r, schema, "enum", json_type_array);
    if (choices) forms = qw_intersect(g, forms, qw_read_values(r, choices, NULL));
    forms = read_property_names(c, read_contains(c, forms, schema), schema);
    const qw_json *all = qw_read_typed(r, schema, "allOf", json_type_array);
    for (size_t i = 0; i < 2 * qw_json_length(all) && qw_grammar_spend(g, 1); i++) {
        const qw_json *part = qw_json_at(all, i % qw_json_length(all));
        if (subtracts(c, part) == (i >= qw_json_length(all)))
            forms = restrict_by(c, forms, schema, "allOf", part);
    }
    forms = read_dependencies(c, read_union(c, forms, schema, "anyOf", false), schema);
    forms = read_condition(c, read_union(c, forms, schema, "oneOf", c->strict), schema);
    const qw_json *negated = qw_read_subschema(r, schema, "not");
    if (negated) forms = qw_subtract_schema(&c->expander, forms, negated);
    leave(&c->expander);
    return forms;
}

/* --- Rules --- */

/* The first end tag ends a parameter, so its string cannot hold one. A string with no pattern needs
 * no automaton for that, since it can always go on in another way. */
static qw_range as_parameter(compiler *c, qw_range forms) {
    qw_grammar *g = c->grammar;
    qw_ids kept = {0};
    for (size_t i = 0; i < forms.count && qw_grammar_spend(g, 1); i++) {
        qw_form_id id = g->ids.items[forms.first + i];
        qw_form form = g->forms.items[id];
        qw_entries literals = {0};
        for (size_t e = 0; form.kind == QW_LITERALS && e < form.entries.count; e++) {
            qw_entry literal = g->entries.items[form.entries.first + e];
            if (!qw_str_has(literal.spelling, QW_PARAMETER_END)) QW_PUSH(&literals, literal);
        }
        if (form.pattern && qw_work_spend(&g->patterns.budget, form.pattern->state_count / 8) &&
            qw_dfa_may_hold(form.pattern, '<'))
            form.pattern = qw_patterns_intersect(
                &g->patterns, form.pattern,
                qw_patterns_builtin(&g->patterns, "((?!" QW_PARAMETER_END ")[^])*"));
        QW_PUSH(&kept,
                form.pattern || form.kind == QW_LITERALS ? qw_grammar_add(g, form, &literals) : id);
    }
    return qw_grammar_unite(g, &kept);
}

static qw_range expand_parts(compiler *c, qw_range parts) {
    qw_grammar *g = c->grammar;
    qw_range forms = any_value(c);
    for (size_t i = 0; i < 2 * (size_t)parts.count; i++) {
        qw_rule_id id = g->ids.items[parts.first + (i < parts.count ? i : i - parts.count)];
        qw_rule part = g->rules.items[id];
        if (part.source != QW_FROM_NEGATION && i < parts.count)
            forms = qw_intersect(g, forms, expand(c, id));
        if (part.source == QW_FROM_NEGATION && i >= parts.count)
            forms = qw_subtract_schema(&c->expander, forms, part.json);
    }
    return forms;
}

static qw_range forms_of(compiler *c, qw_rule rule) {
    switch (rule.source) {
    case QW_FROM_SCHEMA: return read_schema(c, any_value(c), rule.json);
    case QW_FROM_NEGATION: return qw_subtract_schema(&c->expander, any_value(c), rule.json);
    case QW_FROM_VALUE: return qw_read_values(&c->reader, NULL, rule.json);
    case QW_FROM_PARAMETER: return as_parameter(c, expand_parts(c, rule.parts));
    default: return expand_parts(c, rule.parts);
    }
}

static qw_range expand(compiler *c, qw_rule_id id) {
    qw_rule rule = c->grammar->rules.items[id];
    if (rule.expanded) return rule.forms;
    for (size_t i = 0; i < c->expanding.count; i++) {
        if (c->expanding.items[i] != id) continue;
        c->probe_failed |= c->probe_depth > 0;
        if (c->probe_depth == 0)
            qw_reader_reject(&c->reader, c->chain[c->chain_length - 1], "$ref",
                             "it leads to itself with no list or object in between");
        return any_value(c);
    }
    QW_PUSH(&c->expanding, id);
    const char *outer = qw_reader_enter(&c->reader, rule.property);
    qw_range forms = forms_of(c, rule);
    qw_reader_enter(&c->reader, outer);
    c->expanding.count--;
    if (!c->probe_failed) qw_grammar_define(c->grammar, id, forms);
    return forms;
}

/* The objects among the forms, with only the properties that tags can hold. Undeclared ones are
 * offered only where the schema asks for them. */
static qw_range as_arguments(compiler *c, qw_range all) {
    qw_grammar *g = c->grammar;
    qw_ids objects = {0};
    for (size_t i = 0; i < all.count && qw_grammar_spend(g, 1); i++) {
        qw_form form = g->forms.items[g->ids.items[all.first + i]];
        if (form.kind != QW_OBJECTS) continue;
        qw_entries entries = {0};
        for (size_t e = 0; e < form.entries.count; e++) {
            qw_entry entry = g->entries.items[form.entries.first + e];
            entry.rule =
                qw_name_fits_tag(entry.name) ? qw_grammar_parameter(g, entry.rule) : QW_RULE_NONE;
            QW_PUSH(&entries, entry);
        }
        form.declares_properties = true;
        qw_wildcards wildcards = {0};
        for (size_t w = 0; w < form.wildcards.count; w++) {
            qw_wildcard wildcard = g->wildcards.items[form.wildcards.first + w];
            if (!qw_wildcard_is_offered(&form, &wildcard)) continue;
            wildcard.rule = qw_grammar_parameter(g, wildcard.rule);
            qw_dfa *names = qw_patterns_builtin(&g->patterns, TAG_NAME_PATTERN);
            if (qw_narrow_wildcard(g, &wildcard, names, MAX_FREE_NAME))
                QW_PUSH(&wildcards, wildcard);
        }
        form.wildcards = qw_grammar_add_wildcards(g, &wildcards);
        QW_PUSH(&objects, qw_grammar_add(g, form, &entries));
    }
    return qw_grammar_unite(g, &objects);
}

/* --- Errors --- */

/* Appends the JSON pointer from `json` to `target`, if that is inside it. */
static bool find_path(const qw_json *json, const qw_json *target, qw_buf *path) {
    if (json == target) return true;
    size_t size = path->size;
    for (size_t i = 0; i < qw_json_length(json); i++) {
        qw_buf_printf(path, "/%zu", i);
        if (find_path(qw_json_at(json, i), target, path)) return true;
        qw_buf_truncate(path, size);
    }
    for (qw_json_member m = qw_json_first(json); m.key; m = qw_json_next(m)) {
        qw_buf_printf(path, "/%s", m.key);
        if (find_path(m.value, target, path)) return true;
        qw_buf_truncate(path, size);
    }
    return false;
}

static qw_str shortened(qw_str text) {
    text.size = qw_min(text.size, MAX_SHOWN_BYTES);
    return qw_str_slice(text, 0, qw_utf8_valid_prefix(text));
}

/* The caller frees the result, such as " in the property 'a' (#/properties/a)". */
static char *describe_place(const compiler *c, qw_schema_problem problem) {
    qw_buf path = {0};
    bool found = problem.schema && find_path(c->reader.root, problem.schema, &path);
    qw_str at = shortened(qw_buf_str(&path));
    qw_str name = shortened(qw_str_of(problem.property ? problem.property : ""));
    char *place = problem.property ? qw_format(" in the property '%.*s' (#%.*s)", (int)name.size,
                                               name.data, (int)at.size, at.data)
                  : found && at.size > 0 ? qw_format(" at #%.*s", (int)at.size, at.data)
                                         : qw_strdup("");
    qw_buf_free(&path);
    return place;
}

static qw_status report_limit(const compiler *c, qw_error *err) {
    char *place = describe_place(c, c->over_limit);
    if (c->too_deep)
        qw_error_set(err, "the schema chains more than the limit of %d references and unions%s",
                     QW_MAX_SCHEMA_CHAIN, place);
    else if (c->grammar->too_wide)
        qw_error_set(err,
                     "the schema has more than the limit of %d alternatives%s; 'anyOf', 'oneOf', "
                     "'not', 'if', 'contains', dependencies and 'patternProperties' each add some",
                     QW_MAX_ALTERNATIVES, place);
    else if (!qw_work_spend(&c->grammar->patterns.budget, 0))
        qw_error_set(err,
                     "qwarm cannot enforce 'pattern'%s: the request's patterns, with their length "
                     "bounds, need too large an automaton",
                     place);
    else
        qw_error_set(err,
                     "the schema is too complex%s: compiling the request's schemas takes more than "
                     "the limit of %d steps",
                     place, QW_MAX_GRAMMAR_WORK);
    free(place);
    return QW_INVALID;
}

static qw_status report_unenforced(const compiler *c, qw_error *err) {
    qw_schema_problem problem = c->reader.unenforced;
    char *place = describe_place(c, problem);
    qw_error_set(err, "the schema is strict, and qwarm cannot enforce '%s'%s%s%s", problem.keyword,
                 place, problem.why ? ": " : "", problem.why ? problem.why : "");
    free(place);
    return QW_UNSUPPORTED;
}

void qw_blame_property(const qw_grammar *g, qw_rule_id rule, qw_buf *out) {
    enum { MAX_LEVELS = 4 };
    for (size_t level = 0; level < MAX_LEVELS && g->rules.items[rule].forms.count > 0; level++) {
        const qw_form *form = &g->forms.items[g->ids.items[g->rules.items[rule].forms.first]];
        const qw_entry *entry = g->entries.items + form->entries.first;
        const qw_entry *end = entry + form->entries.count;
        while (entry < end && !(entry->required && g->rules.items[entry->rule].height == QW_EMPTY))
            entry++;
        if (entry == end) return;
        if (level > 0) qw_buf_putc(out, '.');
        qw_buf_append(out, shortened(entry->name));
        rule = entry->rule;
    }
}

/* --- Entry points --- */

static void begin(compiler *c, qw_grammar *g, const qw_json *schema, qw_enforcement enforcement) {
    *c = (compiler){{&c->reader, restrict_to, try_expand, enter, leave},
                    {g, schema, .basic = enforcement == QW_ENFORCE_BASIC},
                    g,
                    .strict = enforcement == QW_ENFORCE_STRICT};
}

static void reach(qw_list_table *reached, qw_rule_id rule) {
    qw_list_intern(reached, &rule, 1);
}

/* Many rules are only steps on the way to others. Those are left unexpanded, and so empty. */
static void expand_reachable(compiler *c, qw_rule_id root) {
    qw_grammar *g = c->grammar;
    qw_list_table rules = {0};
    qw_list_table forms = {0};
    reach(&rules, root);
    for (uint32_t i = 0; i < rules.ends.count && qw_grammar_spend(g, 1); i++) {
        qw_range range = expand(c, qw_list_at(&rules, i, 0));
        for (size_t f = 0; f < range.count; f++) {
            size_t known = forms.ends.count;
            qw_list_intern(&forms, &g->ids.items[range.first + f], 1);
            if (forms.ends.count == known) continue;
            const qw_form *form = &g->forms.items[g->ids.items[range.first + f]];
            reach(&rules, form->rest);
            for (size_t e = 0; form->kind >= QW_LISTS && e < form->entries.count; e++)
                reach(&rules, g->entries.items[form->entries.first + e].rule);
            for (size_t w = 0; w < form->wildcards.count; w++)
                reach(&rules, g->wildcards.items[form->wildcards.first + w].rule);
        }
    }
    qw_list_table_free(&rules);
    qw_list_table_free(&forms);
}

static qw_status finish(compiler *c, qw_rule_id root, qw_error *err) {
    qw_grammar *g = c->grammar;
    expand_reachable(c, root);
    free(c->expanding.items);
    if (!c->too_deep && qw_grammar_spend(g, 0)) qw_grammar_measure(g);
    if (c->too_deep || !qw_grammar_spend(g, 0)) return report_limit(c, err);
    return c->strict && c->reader.unenforced.keyword ? report_unenforced(c, err) : QW_OK;
}

qw_status qw_compile_schema(qw_grammar *g, const qw_json *schema, qw_enforcement enforcement,
                            qw_rule_id *out, qw_error *err) {
    compiler c;
    begin(&c, g, schema, enforcement);
    *out = qw_read_rule(&c.reader, schema, "schema", schema);
    return finish(&c, *out, err);
}

qw_status qw_compile_arguments(qw_grammar *g, const qw_json *schema, qw_enforcement enforcement,
                               qw_rule_id *out, qw_error *err) {
    compiler c;
    begin(&c, g, schema, enforcement);
    qw_range forms = as_arguments(&c, expand_schema(&c, schema, "parameters", schema));
    *out = qw_grammar_rule_of_forms(g, forms);
    return finish(&c, *out, err);
}

qw_status qw_compile_free_arguments(qw_grammar *g, qw_rule_id *out, qw_error *err) {
    compiler c;
    begin(&c, g, NULL, QW_ENFORCE_BASIC);
    qw_wildcards any_key = {0};
    QW_PUSH(&any_key, (qw_wildcard){QW_STRINGS, QW_RULE_ANY, true});
    qw_form object = qw_form_of(QW_OBJECTS);
    object.wildcards = qw_grammar_add_wildcards(g, &any_key);
    qw_ids objects = {0};
    QW_PUSH(&objects, qw_grammar_add(g, object, NULL));
    *out = qw_grammar_rule_of_forms(g, as_arguments(&c, qw_grammar_unite(g, &objects)));
    return finish(&c, *out, err);
}

qw_status qw_compile_text(qw_grammar *g, qw_str regex, const qw_json *choices,
                          bool trims_line_breaks, qw_rule_id *out, qw_error *err) {
    const char *problem = NULL;
    qw_form form = qw_form_of(QW_STRINGS);
    if (regex.data)
        form.pattern = qw_patterns_compile(&g->patterns, regex, false, QW_NARROW, &problem);
    if (problem)
        return QW_FAIL(err, QW_INVALID, "qwarm cannot enforce the regular expression: %s", problem);
    if (trims_line_breaks)
        form.pattern = qw_patterns_intersect(&g->patterns, form.pattern,
                                             qw_patterns_builtin(&g->patterns, "(?!\\n)[^]*"));
    compiler c;
    begin(&c, g, NULL, QW_ENFORCE_BASIC);
    qw_ids strings = {0};
    QW_PUSH(&strings, qw_grammar_add(g, form, NULL));
    qw_range forms = qw_grammar_unite(g, &strings);
    if (!regex.data) forms = qw_intersect(g, forms, qw_read_values(&c.reader, choices, NULL));
    *out = qw_grammar_rule_of_forms(g, forms);
    return finish(&c, *out, err);
}
