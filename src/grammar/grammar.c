#include "grammar/grammar.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/python_json.h"
#include "base/utf8.h"

enum { RULE_WORK = 8, FORM_WORK = 2, NUMBERS_WORK = 16, BYTES_PER_STEP = 32 };

bool qw_grammar_spend(qw_grammar *g, size_t steps) {
    g->work += steps;
    return g->work <= QW_MAX_GRAMMAR_WORK && !g->too_wide;
}

/* --- Rules --- */

/* Frees the key. A rule that is new has the last id. */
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

qw_rule_id qw_grammar_rule(qw_grammar *g, qw_rule_source source, const qw_json *json) {
    if (source == QW_FROM_SCHEMA && qw_json_is_bool(json))
        return qw_json_is_true(json) ? QW_RULE_ANY : QW_RULE_NONE;
    if (source == QW_FROM_SCHEMA && !json) return QW_RULE_ANY;
    qw_buf key = {0};
    qw_buf_printf(&key, "%d:%016" PRIxPTR, (int)source, (uintptr_t)json);
    return intern(g, &key, (qw_rule){source, json});
}

/* The parts of a rule in rising order, and then QW_UNBOUNDED. */
static qw_rule_id part_of(const qw_grammar *g, qw_rule_id id, size_t index) {
    const qw_rule *rule = &g->rules.items[id];
    if (rule->source != QW_FROM_PARTS) return index == 0 ? id : QW_UNBOUNDED;
    return index < rule->parts.count ? g->ids.items[rule->parts.first + index] : QW_UNBOUNDED;
}

/* Parts are a set, so that intersecting recursive rules comes to an end. */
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
    qw_rule_id id = intern(g, &key, (qw_rule){QW_FROM_PARTS, .parts = parts});
    if (g->rules.count == before) g->ids.count = parts.first;
    return id;
}

/* --- Words --- */

static qw_word keep_spelling(qw_grammar *g, const qw_buf *spelling, const qw_json *value) {
    QW_PUSH(&g->spellings, spelling->data);
    qw_grammar_spend(g, 1 + spelling->size / BYTES_PER_STEP);
    return (qw_word){qw_buf_str(spelling), value};
}

qw_word qw_grammar_key(qw_grammar *g, qw_str text) {
    qw_buf spelling = {0};
    qw_json_quote(&spelling, text);
    return keep_spelling(g, &spelling, NULL);
}

qw_word qw_grammar_literal(qw_grammar *g, const qw_json *value) {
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
    return qw_compare(((const qw_word *)a)->order, ((const qw_word *)b)->order);
}

static int by_spelling(const void *a, const void *b) {
    return qw_str_compare(((const qw_word *)a)->spelling, ((const qw_word *)b)->spelling);
}

/* The first of the words whose byte at the offset is at least this. */
static uint32_t lower_bound(const qw_word *words, qw_range range, size_t offset, int byte) {
    while (range.count > 0) {
        uint32_t half = range.count / 2;
        qw_str spelling = words[range.first + half].spelling;
        if (spelling.size > offset && (uint8_t)spelling.data[offset] >= byte)
            range.count = half;
        else
            range = (qw_range){range.first + half + 1, range.count - half - 1};
    }
    return range.first;
}

qw_range qw_words_narrow(const qw_word *words, qw_range range, size_t offset, uint8_t byte) {
    uint32_t first = lower_bound(words, range, offset, byte);
    return (qw_range){first, lower_bound(words, range, offset, byte + 1) - first};
}

void qw_words_sort(qw_words *words) {
    qsort(words->items, words->count, sizeof *words->items, by_spelling);
}

static void drop_twins(qw_words *words) {
    qw_words_sort(words);
    size_t kept = 1;
    for (size_t i = 1; i < words->count; i++) {
        qw_word word = words->items[i];
        qw_word *last = &words->items[kept - 1];
        if (by_spelling(last, &word) != 0) {
            words->items[kept++] = word;
            continue;
        }
        bool required = last->required || word.required;
        if (word.order < last->order) *last = word;
        last->required = required;
    }
    words->count = kept;
}

/* Returns how many are required. */
static uint32_t rank_words(qw_words *words) {
    uint32_t required = 0;
    qsort(words->items, words->count, sizeof *words->items, by_order);
    for (size_t i = 0; i < words->count; i++)
        if (words->items[i].required) words->items[i].rank = required++;
    qw_words_sort(words);
    return required;
}

/* --- Forms --- */

qw_form qw_form_of(qw_form_kind kind) {
    return (qw_form){kind, .most = QW_UNBOUNDED, .bounds = {-(double)INFINITY, (double)INFINITY}};
}

uint32_t qw_grammar_add(qw_grammar *g, qw_form form, qw_words *words) {
    size_t steps = form.kind == QW_NUMBERS ? NUMBERS_WORK : FORM_WORK;
    for (size_t i = 0; words && i < words->count; i++)
        steps += 1 + words->items[i].spelling.size / BYTES_PER_STEP;
    form.words = (qw_range){(uint32_t)g->words.count, 0};
    if (qw_grammar_spend(g, steps) && words && words->count > 0) {
        if (form.kind != QW_LISTS) drop_twins(words);
        if (form.kind == QW_OBJECTS) form.least = rank_words(words);
        for (; form.words.count < words->count; form.words.count++)
            QW_PUSH(&g->words, words->items[form.words.count]);
    }
    if (words) free(words->items);
    form.height = QW_NEVER;
    QW_PUSH(&g->forms, form);
    return (uint32_t)g->forms.count - 1;
}

static int by_id(const void *a, const void *b) {
    return qw_compare(*(const uint32_t *)a, *(const uint32_t *)b);
}

/* All literals become one form, so that a long union of constants is one alternative. */
qw_range qw_grammar_unite(qw_grammar *g, qw_ids *forms) {
    qw_range out = {(uint32_t)g->ids.count, 0};
    qw_words literals = {0};
    if (forms->count > 1) qsort(forms->items, forms->count, sizeof *forms->items, by_id);
    for (size_t i = 0; i < forms->count && qw_grammar_spend(g, 1); i++) {
        const qw_form *form = &g->forms.items[forms->items[i]];
        if (i > 0 && forms->items[i] == forms->items[i - 1]) continue;
        if (form->kind != QW_LITERALS || forms->count == 1)
            QW_PUSH(&g->ids, forms->items[i]);
        else
            for (size_t w = 0; w < form->words.count && qw_grammar_spend(g, 1); w++)
                QW_PUSH(&literals, g->words.items[form->words.first + w]);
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

static const qw_word *find_word(const qw_grammar *g, const qw_form *form, const qw_word *word) {
    return bsearch(word, g->words.items + form->words.first, form->words.count, sizeof *word,
                   by_spelling);
}

static bool takes_literal(const qw_grammar *g, const qw_form *form, const qw_word *word) {
    if (form->kind == QW_LITERALS) return find_word(g, form, word) != NULL;
    if (form->kind == QW_STRINGS && qw_json_is_string(word->value)) {
        size_t length = qw_utf8_length(qw_json_text(word->value));
        return length >= form->least && length <= form->most;
    }
    if (form->kind != QW_NUMBERS || !qw_json_is_number(word->value)) return false;
    double number = json_object_get_double(word->value);
    return number >= form->bounds.low && number <= form->bounds.high &&
           (!form->bounds.whole || number == floor(number));
}

/* Appends the properties of `a`, as `b` narrows them. */
static void meet_properties(qw_grammar *g, const qw_form *a, const qw_form *b, qw_words *out) {
    for (size_t i = 0; i < a->words.count; i++) {
        qw_word word = g->words.items[a->words.first + i];
        const qw_word *other = find_word(g, b, &word);
        word.rule = qw_grammar_both(g, word.rule, other ? other->rule : b->rest);
        QW_PUSH(out, word);
    }
}

static void meet_forms(qw_grammar *g, qw_form a, qw_form b, qw_ids *out) {
    qw_words words = {0};
    if (a.kind == QW_LITERALS) {
        for (size_t i = 0; i < a.words.count; i++) {
            const qw_word *word = &g->words.items[a.words.first + i];
            if (!qw_grammar_spend(g, 1 + word->spelling.size / BYTES_PER_STEP)) break;
            if (takes_literal(g, &b, word)) QW_PUSH(&words, *word);
        }
        if (words.items) QW_PUSH(out, qw_grammar_add(g, a, &words));
        return;
    }
    if (a.kind != b.kind) return;
    if (a.kind == QW_OBJECTS) {
        meet_properties(g, &a, &b, &words);
        meet_properties(g, &b, &a, &words);
    }
    for (size_t i = 0; a.kind == QW_LISTS && i < qw_max(a.words.count, b.words.count); i++) {
        qw_rule_id item = qw_grammar_both(g, qw_item_rule(g, &a, i), qw_item_rule(g, &b, i));
        QW_PUSH(&words, (qw_word){.rule = item});
    }
    qw_form both = {
        .kind = a.kind,
        .rest = qw_grammar_both(g, a.rest, b.rest),
        .least = (uint32_t)qw_max(a.least, b.least),
        .most = (uint32_t)qw_min(a.most, b.most),
        .bounds = {fmax(a.bounds.low, b.bounds.low), fmin(a.bounds.high, b.bounds.high),
                   a.bounds.whole || b.bounds.whole},
        .declares = a.declares || b.declares,
        .invites = a.invites || b.invites,
    };
    if (both.least <= both.most && both.bounds.low <= both.bounds.high)
        QW_PUSH(out, qw_grammar_add(g, both, &words));
    else
        free(words.items);
}

static bool is_any(const qw_grammar *g, qw_range forms) {
    qw_range any = g->rules.items[QW_RULE_ANY].forms;
    return forms.first == any.first && forms.count == any.count;
}

qw_range qw_grammar_meet(qw_grammar *g, qw_range a, qw_range b) {
    if (is_any(g, a)) return b;
    if (is_any(g, b)) return a;
    qw_ids forms = {0};
    for (size_t i = 0; i < (size_t)a.count * b.count && qw_grammar_spend(g, 1); i++) {
        qw_form left = g->forms.items[g->ids.items[a.first + i / b.count]];
        qw_form right = g->forms.items[g->ids.items[b.first + i % b.count]];
        if (right.kind == QW_LITERALS)
            meet_forms(g, right, left, &forms);
        else
            meet_forms(g, left, right, &forms);
    }
    return qw_grammar_unite(g, &forms);
}

/* --- Heights --- */

static size_t height_of(const qw_grammar *g, const qw_form *form) {
    if (form->least > form->most) return QW_NEVER;
    if (form->kind == QW_NUMBERS)
        return qw_numeral_may_fit(&(qw_numeral){0}, &form->bounds) ? 0 : QW_NEVER;
    if (form->kind < QW_LISTS) return 0;
    bool is_list = form->kind == QW_LISTS;
    size_t inner =
        is_list && form->least > form->words.count ? g->rules.items[form->rest].height : 0;
    for (size_t i = 0; i < form->words.count; i++) {
        const qw_word *word = &g->words.items[form->words.first + i];
        if (is_list ? i < form->least : word->required)
            inner = qw_max(inner, g->rules.items[word->rule].height);
    }
    return inner < QW_MAX_NESTING ? inner + 1 : QW_NEVER;
}

/* Heights only fall, and round n settles those below n. */
static bool lower_heights(qw_grammar *g, size_t first_rule, size_t first_form, bool first_round) {
    bool changed = false;
    for (qw_form *form = g->forms.items + first_form; form < g->forms.items + g->forms.count;
         form++)
        if (first_round || form->kind >= QW_LISTS) form->height = (uint8_t)height_of(g, form);
    for (qw_rule *rule = g->rules.items + first_rule; rule < g->rules.items + g->rules.count;
         rule++) {
        for (size_t i = 0; i < rule->forms.count; i++) {
            uint8_t height = g->forms.items[g->ids.items[rule->forms.first + i]].height;
            changed |= height < rule->height;
            if (height < rule->height) rule->height = height;
        }
    }
    return changed;
}

void qw_grammar_measure(qw_grammar *g) {
    for (size_t i = g->measured_rules; i < g->rules.count; i++) g->rules.items[i].height = QW_NEVER;
    for (bool first = true; lower_heights(g, g->measured_rules, g->measured_forms, first);)
        first = false;
    g->measured_rules = g->rules.count;
    g->measured_forms = g->forms.count;
}

void qw_grammar_init(qw_grammar *g) {
    *g = (qw_grammar){.known = json_object_new_object()};
    qw_words words = {0};
    QW_PUSH(&words, (qw_word){QW_STR("false")});
    QW_PUSH(&words, (qw_word){QW_STR("null")});
    QW_PUSH(&words, (qw_word){QW_STR("true")});
    for (qw_form_kind kind = QW_LITERALS; kind <= QW_OBJECTS; kind++)
        QW_PUSH(&g->ids, qw_grammar_add(g, qw_form_of(kind), kind == QW_LITERALS ? &words : NULL));
    const qw_range forms[] = {[QW_RULE_ANY] = {0, QW_OBJECTS + 1},
                              [QW_RULE_NONE] = {0, 0},
                              [QW_RULE_OBJECT] = {QW_OBJECTS, 1}};
    for (size_t i = 0; i < QW_COUNT(forms); i++)
        QW_PUSH(&g->rules, (qw_rule){.expanded = true, .forms = forms[i]});
    qw_grammar_measure(g);
}

void qw_grammar_free(qw_grammar *g) {
    qw_strings_free(&g->spellings);
    free(g->rules.items);
    free(g->forms.items);
    free(g->words.items);
    free(g->ids.items);
    qw_json_free(g->known);
}
