#include "grammar/grammar.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/python_json.h"

enum { RULE_WORK = 8, FORM_WORK = 4, NUMBERS_WORK = 16, BYTES_PER_UNIT = 32 };

bool qw_grammar_spend(qw_grammar *g, size_t units) {
    return qw_work_spend(&g->budget, units) && !g->too_wide &&
           qw_work_spend(&g->patterns.budget, 0);
}

/* --- Rules --- */

/* Frees the key. A new rule is appended. */
static qw_rule_id intern(qw_grammar *g, qw_buf *key, qw_rule rule) {
    const qw_json *known = qw_json_get(g->known, key->data);
    qw_rule_id id = known ? (qw_rule_id)json_object_get_int(known) : QW_RULE_NONE;
    if (qw_grammar_spend(g, key->size / 4 + (known ? 0 : RULE_WORK)) && !known) {
        id = (qw_rule_id)g->rules.count;
        QW_PUSH(&g->rules, rule);
        json_object_object_add(g->known, key->data, json_object_new_int((int32_t)id));
    }
    qw_buf_free(key);
    return id;
}

qw_rule_id qw_grammar_rule(qw_grammar *g, qw_rule_source source, const qw_json *json,
                           const char *property) {
    if (source != QW_FROM_VALUE && !qw_json_is_object(json)) {
        bool takes_all = !qw_json_is_bool(json) || qw_json_is_true(json);
        return takes_all == (source == QW_FROM_SCHEMA) ? QW_RULE_ANY : QW_RULE_NONE;
    }
    qw_buf key = {0};
    qw_buf_printf(&key, "%d:%016" PRIxPTR, (int)source, (uintptr_t)json);
    return intern(g, &key, (qw_rule){source, json, property});
}

qw_rule_id qw_grammar_parameter(qw_grammar *g, qw_rule_id value) {
    if (value == QW_RULE_ANY || value == QW_RULE_NONE) return value;
    qw_buf key = {0};
    qw_buf_printf(&key, "parameter %x", value);
    QW_PUSH(&g->ids, value);
    return intern(g, &key,
                  (qw_rule){QW_FROM_PARAMETER, .property = g->rules.items[value].property,
                            .parts = {(uint32_t)g->ids.count - 1, 1}});
}

qw_rule_id qw_grammar_rule_of_forms(qw_grammar *g, qw_range forms) {
    QW_PUSH(&g->rules, (qw_rule){QW_FROM_FORMS, .forms = forms, .expanded = true});
    return (qw_rule_id)g->rules.count - 1;
}

void qw_grammar_define(qw_grammar *g, qw_rule_id rule, qw_range forms) {
    qw_grammar_spend(g, forms.count);
    g->rules.items[rule].forms = forms;
    g->rules.items[rule].expanded = true;
}

/* The parts of a rule in rising order, and then QW_UNBOUNDED. */
static qw_rule_id part_of(const qw_grammar *g, qw_rule_id id, size_t index) {
    const qw_rule *rule = &g->rules.items[id];
    if (rule->source != QW_FROM_PARTS) return index == 0 ? id : QW_UNBOUNDED;
    return index < rule->parts.count ? g->ids.items[rule->parts.first + index] : QW_UNBOUNDED;
}

/* The parts are kept as a set, so intersecting recursive rules makes finitely many new ones. */
qw_rule_id qw_grammar_both(qw_grammar *g, qw_rule_id a, qw_rule_id b) {
    if (a == QW_RULE_ANY || a == b) return b;
    if (b == QW_RULE_ANY) return a;
    if (a == QW_RULE_NONE || b == QW_RULE_NONE || !qw_grammar_spend(g, 1)) return QW_RULE_NONE;
    qw_buf key = {0};
    qw_range parts = {(uint32_t)g->ids.count, 0};
    for (size_t i = 0, j = 0;; parts.count++) {
        qw_rule_id left = part_of(g, a, i);
        qw_rule_id right = part_of(g, b, j);
        qw_rule_id next = left < right ? left : right;
        if (next == QW_UNBOUNDED) break;
        i += left == next;
        j += right == next;
        QW_PUSH(&g->ids, next);
        qw_buf_printf(&key, "%03x,", next);
    }
    size_t before = g->rules.count;
    const char *property = g->rules.items[g->rules.items[a].property ? a : b].property;
    qw_rule_id id = intern(g, &key, (qw_rule){QW_FROM_PARTS, .property = property, .parts = parts});
    if (g->rules.count == before) g->ids.count = parts.first;
    return id;
}

/* --- Entries --- */

static qw_entry keep_spelling(qw_grammar *g, const qw_buf *spelling, const qw_json *value) {
    QW_PUSH(&g->spellings, spelling->data);
    qw_grammar_spend(g, 1 + spelling->size / BYTES_PER_UNIT);
    return (qw_entry){qw_buf_str(spelling), .value = value};
}

qw_entry qw_grammar_key(qw_grammar *g, qw_str name) {
    qw_buf spelling = {0};
    qw_json_quote(&spelling, name);
    qw_entry entry = keep_spelling(g, &spelling, NULL);
    entry.name = name;
    return entry;
}

qw_entry qw_grammar_literal(qw_grammar *g, const qw_json *value) {
    qw_buf spelling = {0};
    double number =
        json_object_is_type(value, json_type_double) ? json_object_get_double(value) : 0.5;
    /* Equal values have one spelling. */
    if (number == floor(number) && fabs(number) < 0x1p53)
        qw_buf_printf(&spelling, "%" PRId64, (int64_t)number);
    else
        qw_python_dumps(&spelling, value);
    return keep_spelling(g, &spelling, value);
}

static int by_order(const void *a, const void *b) {
    return qw_compare(((const qw_entry *)a)->order, ((const qw_entry *)b)->order);
}

static int by_spelling(const void *a, const void *b) {
    return qw_str_compare(((const qw_entry *)a)->spelling, ((const qw_entry *)b)->spelling);
}

/* The first of the entries whose byte at the offset is at least this. */
static uint32_t lower_bound(const qw_entry *entries, qw_range range, size_t offset, int byte) {
    while (range.count > 0) {
        uint32_t half = range.count / 2;
        qw_str spelling = entries[range.first + half].spelling;
        if (spelling.size > offset && (uint8_t)spelling.data[offset] >= byte)
            range.count = half;
        else
            range = (qw_range){range.first + half + 1, range.count - half - 1};
    }
    return range.first;
}

qw_range qw_entries_narrow(const qw_entry *entries, qw_range range, size_t offset, uint8_t byte) {
    uint32_t first = lower_bound(entries, range, offset, byte);
    return (qw_range){first, lower_bound(entries, range, offset, byte + 1) - first};
}

void qw_entries_sort(qw_entries *entries) {
    qsort(entries->items, entries->count, sizeof *entries->items, by_spelling);
}

static void merge_repeats(qw_entries *entries) {
    qw_entries_sort(entries);
    size_t kept = 1;
    for (size_t i = 1; i < entries->count; i++) {
        qw_entry entry = entries->items[i];
        qw_entry *last = &entries->items[kept - 1];
        if (by_spelling(last, &entry) != 0) {
            entries->items[kept++] = entry;
            continue;
        }
        bool required = last->required || entry.required;
        if (entry.order < last->order) *last = entry;
        last->required = required;
    }
    entries->count = kept;
}

/* Returns how many are required. */
static uint32_t rank_entries(qw_entries *entries) {
    uint32_t required = 0;
    qsort(entries->items, entries->count, sizeof *entries->items, by_order);
    for (size_t i = 0; i < entries->count; i++)
        if (entries->items[i].required) entries->items[i].rank = required++;
    qw_entries_sort(entries);
    return required;
}

/* --- Forms --- */

qw_form qw_form_of(qw_form_kind kind) {
    /* The grammar's first wildcard takes every key. */
    return (qw_form){kind, .wildcards = {0, kind == QW_OBJECTS}, .most = QW_UNBOUNDED,
                     .bounds = {-(double)INFINITY, (double)INFINITY}};
}

qw_range qw_grammar_add_wildcards(qw_grammar *g, qw_wildcards *wildcards) {
    qw_range out = {(uint32_t)g->wildcards.count, 0};
    g->too_wide |= wildcards->count > QW_MAX_ALTERNATIVES;
    for (size_t i = 0; i < wildcards->count && qw_grammar_spend(g, 1); i++)
        if (wildcards->items[i].rule != QW_RULE_NONE) QW_PUSH(&g->wildcards, wildcards->items[i]);
    free(wildcards->items);
    out.count = (uint32_t)g->wildcards.count - out.first;
    return out;
}

static bool scalar_has_values(qw_grammar *g, const qw_form *form) {
    if (form->kind == QW_LITERALS) return form->entries.count > 0;
    if (form->kind == QW_NUMBERS)
        return qw_grammar_spend(g, (size_t)NUMBERS_WORK * (1U + 4 * form->bounds.divisor_count)) &&
               qw_numeral_may_fit(&(qw_numeral){0}, &form->bounds);
    qw_string_set strings = qw_form_strings(form);
    return (!form->pattern ||
            qw_dfa_prepare_min_length(form->pattern, form->least, &g->patterns.budget)) &&
           qw_string_may_fit(&strings, QW_DFA_START, 0);
}

qw_form_id qw_grammar_add(qw_grammar *g, qw_form form, qw_entries *entries) {
    size_t units = FORM_WORK;
    for (size_t i = 0; entries && i < entries->count; i++)
        units += 1 + entries->items[i].spelling.size / BYTES_PER_UNIT;
    form.entries = (qw_range){(uint32_t)g->entries.count, 0};
    form.required = 0;
    if (qw_grammar_spend(g, units) && entries && entries->count > 0) {
        if (form.kind != QW_LISTS) merge_repeats(entries);
        if (form.kind == QW_OBJECTS) form.required = rank_entries(entries);
        form.entries.count = (uint32_t)entries->count;
        QW_APPEND(&g->entries, entries->items, entries->count);
    }
    if (entries) free(entries->items);
    form.height = form.kind < QW_LISTS && scalar_has_values(g, &form) ? 0 : QW_EMPTY;
    QW_PUSH(&g->forms, form);
    return (qw_form_id)g->forms.count - 1;
}

/* All literals become one form, so that a long union of constants is one alternative. */
qw_range qw_grammar_unite(qw_grammar *g, qw_ids *forms) {
    qw_range out = {(uint32_t)g->ids.count, 0};
    qw_entries literals = {0};
    qw_ids_sort_unique(forms, 0);
    for (size_t i = 0; i < forms->count && qw_grammar_spend(g, 1); i++) {
        const qw_form *form = &g->forms.items[forms->items[i]];
        if (form->kind < QW_LISTS && form->height == QW_EMPTY) continue;
        if (form->kind != QW_LITERALS || forms->count == 1)
            QW_PUSH(&g->ids, forms->items[i]);
        else
            for (size_t w = 0; w < form->entries.count && qw_grammar_spend(g, 1); w++)
                QW_PUSH(&literals, g->entries.items[form->entries.first + w]);
    }
    if (literals.items) {
        uint32_t merged = qw_grammar_add(g, qw_form_of(QW_LITERALS), &literals);
        QW_PUSH(&g->ids, merged);
    }
    free(forms->items);
    out.count = (uint32_t)g->ids.count - out.first;
    g->too_wide |= out.count > QW_MAX_ALTERNATIVES;
    return out;
}

const qw_entry *qw_form_find(const qw_grammar *g, const qw_form *form, qw_str spelling) {
    return bsearch(&(qw_entry){spelling}, g->entries.items + form->entries.first,
                   form->entries.count, sizeof(qw_entry), by_spelling);
}

const qw_wildcard *qw_form_wildcard(const qw_grammar *g, const qw_form *object, qw_str name) {
    for (size_t i = 0; i < object->wildcards.count; i++) {
        const qw_wildcard *wildcard = &g->wildcards.items[object->wildcards.first + i];
        qw_string_set keys = qw_form_strings(&g->forms.items[wildcard->keys]);
        if (wildcard->keys == QW_STRINGS || qw_string_set_has(&keys, name)) return wildcard;
    }
    return NULL;
}

/* --- Counting values, for uniqueItems and minProperties --- */

/* All of these return a lower bound, and at most `cap`. `depth` limits how far they look. */
static size_t count_values(qw_grammar *g, qw_rule_id rule, size_t cap, size_t depth);

static size_t count_strings(qw_grammar *g, const qw_form *form, size_t cap) {
    qw_string_set strings = qw_form_strings(form);
    return qw_string_set_count(&strings, cap, &g->patterns.budget);
}

static size_t count_lists(qw_grammar *g, const qw_form *list, size_t cap, size_t depth) {
    size_t count = 1;
    size_t varied = qw_min(list->least, list->unique_items ? 1 : QW_MAX_NESTING);
    for (size_t i = 0; i < varied && count < cap; i++)
        count *= count_values(g, qw_item_rule(g, list, i), cap, depth);
    if (count >= cap || list->most == list->least || (list->unique_items && list->least > 0))
        return qw_min(count, cap);
    size_t more = count_values(g, qw_item_rule(g, list, list->least), cap, depth);
    if (list->least >= list->entries.count && !list->unique_items)
        more = qw_min(more * (list->most - list->least), cap);
    return qw_min(count * (1 + more), cap);
}

static size_t count_objects(qw_grammar *g, const qw_form *object, size_t cap, size_t depth) {
    bool optional_are_free = object->least <= object->required && object->most == QW_UNBOUNDED;
    size_t count = 1;
    for (size_t i = 0; i < object->entries.count && count < cap; i++) {
        qw_entry entry = g->entries.items[object->entries.first + i];
        if (entry.required || optional_are_free)
            count *= count_values(g, entry.rule, cap, depth) + !entry.required;
    }
    for (size_t i = 0; i < object->wildcards.count && object->most > object->required; i++) {
        const qw_wildcard *wildcard = &g->wildcards.items[object->wildcards.first + i];
        size_t enough = cap + object->entries.count + object->least;
        if (qw_wildcard_is_offered(object, wildcard) &&
            g->rules.items[wildcard->rule].height != QW_EMPTY &&
            count_strings(g, &g->forms.items[wildcard->keys], enough) == enough)
            return cap;
    }
    return qw_min(count, cap);
}

static size_t count_in_form(qw_grammar *g, const qw_form *form, size_t cap, size_t depth) {
    if (form->height == QW_EMPTY || !qw_grammar_spend(g, 1)) return 0;
    if (form->kind == QW_LITERALS) return qw_min(form->entries.count, cap);
    if (form->kind == QW_STRINGS) return count_strings(g, form, cap);
    if (form->kind == QW_NUMBERS)
        return qw_grammar_spend(g, 4 * cap) ? qw_bounds_count(&form->bounds, cap) : 0;
    if (depth == 0) return 1;
    return (form->kind == QW_LISTS ? count_lists : count_objects)(g, form, cap, depth - 1);
}

/* Two forms of one kind may hold the same values, and a literal may be a number or a string. */
static size_t count_values(qw_grammar *g, qw_rule_id rule, size_t cap, size_t depth) {
    size_t best[QW_OBJECTS + 1] = {0};
    qw_range forms = g->rules.items[rule].forms;
    for (size_t i = 0; i < forms.count; i++) {
        const qw_form *form = &g->forms.items[g->ids.items[forms.first + i]];
        best[form->kind] = qw_max(best[form->kind], count_in_form(g, form, cap, depth));
    }
    size_t scalars = qw_max(best[QW_LITERALS], best[QW_NUMBERS] + best[QW_STRINGS]);
    return qw_min(scalars + best[QW_LISTS] + best[QW_OBJECTS], cap);
}

/* --- Heights --- */

/* The least height of the items that a list must have. With uniqueItems, the nth of them needs n
 * values to choose from, so that one is left whatever came before. */
static size_t items_height(qw_grammar *g, const qw_form *list) {
    enum { COUNTED_DEPTH = 4 };
    bool needs_count = list->unique_items && list->height == QW_EMPTY;
    size_t height = 0;
    for (size_t i = 0; i < qw_min(list->least, list->entries.count + 1U); i++) {
        qw_rule_id rule = qw_item_rule(g, list, i);
        size_t needed = i < list->entries.count ? i + 1 : list->least;
        height = qw_max(height, g->rules.items[rule].height);
        if (needs_count && needed > 1 && count_values(g, rule, needed, COUNTED_DEPTH) < needed)
            return QW_EMPTY;
    }
    return height;
}

/* The least height at which an object has `needed` properties besides the required ones. */
static size_t optional_height(qw_grammar *g, const qw_form *object, size_t needed) {
    size_t entries[QW_EMPTY + 1] = {0}; /* How many have each height. */
    size_t wildcard_keys[QW_EMPTY + 1] = {0};
    const qw_entry *first = g->entries.items + object->entries.first;
    for (size_t i = 0; i < object->entries.count; i++)
        entries[g->rules.items[first[i].rule].height] += !first[i].required;
    for (size_t i = 0; i < object->wildcards.count; i++) {
        const qw_wildcard *wildcard = &g->wildcards.items[object->wildcards.first + i];
        if (!qw_wildcard_is_offered(object, wildcard)) continue;
        const qw_form *keys = &g->forms.items[wildcard->keys];
        size_t count = count_strings(g, keys, needed + object->entries.count);
        qw_string_set set = qw_form_strings(keys);
        for (size_t e = 0; e < object->entries.count && count > 0 && qw_grammar_spend(g, 1); e++)
            count -= qw_string_set_has(&set, first[e].name);
        size_t *best = &wildcard_keys[g->rules.items[wildcard->rule].height];
        *best = qw_max(*best, count);
    }
    for (size_t height = 0, available = 0; height < QW_EMPTY; height++) {
        available += entries[height] + wildcard_keys[height];
        if (available >= needed) return height;
    }
    return QW_EMPTY;
}

static size_t properties_height(qw_grammar *g, const qw_form *object) {
    size_t height = 0;
    if (object->least > object->required)
        height = optional_height(g, object, object->least - object->required);
    for (size_t i = 0; i < object->entries.count; i++) {
        const qw_entry *entry = &g->entries.items[object->entries.first + i];
        if (entry->required) height = qw_max(height, g->rules.items[entry->rule].height);
    }
    return height;
}

static size_t height_of(qw_grammar *g, const qw_form *form) {
    if (form->kind < QW_LISTS) return form->height;
    if (qw_max(form->least, form->required) > form->most) return QW_EMPTY;
    size_t inner = form->kind == QW_LISTS ? items_height(g, form) : properties_height(g, form);
    return inner < QW_MAX_NESTING ? inner + 1 : QW_EMPTY;
}

static bool lower(uint8_t *height, size_t to) {
    if (to >= *height) return false;
    *height = (uint8_t)to;
    return true;
}

/* Heights only fall, and each round settles one more level of nesting. */
static bool lower_heights(qw_grammar *g) {
    bool changed = false;
    for (size_t i = g->measured_forms; i < g->forms.count; i++)
        if (g->forms.items[i].height > 1)
            changed |= lower(&g->forms.items[i].height, height_of(g, &g->forms.items[i]));
    for (size_t i = g->measured_rules; i < g->rules.count; i++) {
        qw_rule *rule = &g->rules.items[i];
        for (size_t f = 0; f < rule->forms.count; f++)
            changed |=
                lower(&rule->height, g->forms.items[g->ids.items[rule->forms.first + f]].height);
    }
    return changed;
}

void qw_grammar_measure(qw_grammar *g) {
    for (size_t i = g->measured_rules; i < g->rules.count; i++) g->rules.items[i].height = QW_EMPTY;
    while (lower_heights(g) && qw_grammar_spend(g, 0)) continue;
    qw_json_free(g->known);
    g->known = json_object_new_object();
    g->measured_rules = g->rules.count;
    g->measured_forms = g->forms.count;
}

void qw_grammar_init(qw_grammar *g) {
    *g = (qw_grammar){.budget.limit = QW_MAX_GRAMMAR_WORK};
    qw_patterns_init(&g->patterns);
    QW_PUSH(&g->wildcards, (qw_wildcard){QW_STRINGS, QW_RULE_ANY});
    qw_entries constants = {0};
    QW_PUSH(&constants, (qw_entry){QW_STR("false")});
    QW_PUSH(&constants, (qw_entry){QW_STR("null")});
    QW_PUSH(&constants, (qw_entry){QW_STR("true")});
    for (qw_form_kind kind = QW_LITERALS; kind <= QW_OBJECTS; kind++)
        QW_PUSH(&g->ids,
                qw_grammar_add(g, qw_form_of(kind), kind == QW_LITERALS ? &constants : NULL));
    const qw_range forms[] = {[QW_RULE_ANY] = {0, QW_OBJECTS + 1},
                              [QW_RULE_NONE] = {0, 0},
                              [QW_RULE_OBJECT] = {QW_OBJECTS, 1}};
    for (size_t i = 0; i < QW_COUNT(forms); i++) qw_grammar_rule_of_forms(g, forms[i]);
    qw_grammar_measure(g);
}

void qw_grammar_free(qw_grammar *g) {
    qw_strings_free(&g->spellings);
    free(g->rules.items);
    free(g->forms.items);
    free(g->entries.items);
    free(g->wildcards.items);
    free(g->ids.items);
    qw_patterns_free(&g->patterns);
    qw_json_free(g->known);
}
