#include "grammar/dfa.h"

#include <stdlib.h>

/* --- Alphabets --- */

size_t qw_alphabet_interval(const qw_alphabet *a, uint32_t code) {
    size_t first = 0;
    for (size_t end = a->starts.count; end - first > 1;) {
        size_t middle = (first + end) / 2;
        if (a->starts.items[middle] <= code)
            first = middle;
        else
            end = middle;
    }
    return first;
}

static uint32_t interval_last(const qw_alphabet *a, size_t interval) {
    return interval + 1 < a->starts.count ? a->starts.items[interval + 1] - 1 : QW_LAST_CODE_POINT;
}

/* Takes the starts of intervals in any order, and puts all intervals in one class. */
static qw_alphabet split_at(qw_ids starts) {
    const uint32_t fixed[] = {0, QW_FIRST_SURROGATE, QW_LAST_SURROGATE + 1, QW_LAST_CODE_POINT + 1};
    QW_APPEND(&starts, fixed, QW_COUNT(fixed));
    qw_ids_sort_unique(&starts, 0);
    starts.count--;
    qw_alphabet a = {starts};
    for (size_t i = 0; i < starts.count; i++) QW_PUSH(&a.classes, 0);
    return a;
}

/* Turns arbitrary labels in `classes` into classes that count up from 1, and picks the samples. */
static void number_classes(qw_alphabet *a) {
    qw_list_table labels = {0};
    QW_PUSH(&a->samples, QW_FIRST_SURROGATE);
    for (size_t i = 0; i < a->starts.count; i++) {
        uint32_t start = a->starts.items[i];
        uint32_t *class = &a->classes.items[i];
        bool is_surrogate = start >= QW_FIRST_SURROGATE && start <= QW_LAST_SURROGATE;
        *class = is_surrogate ? 0 : 1 + qw_list_intern(&labels, class, 1);
        if (*class == a->samples.count) QW_PUSH(&a->samples, start);
    }
    qw_list_table_free(&labels);
}

qw_alphabet qw_alphabet_of(const qw_charset *sets, size_t count, qw_work_budget *budget) {
    qw_ids starts = {0};
    for (size_t s = 0; s < count && qw_work_spend(budget, 4 * sets[s].count); s++) {
        for (size_t r = 0; r < sets[s].count; r++) {
            QW_PUSH(&starts, sets[s].items[r].low);
            QW_PUSH(&starts, sets[s].items[r].high + 1);
        }
    }
    qw_alphabet a = split_at(starts);
    /* An interval's label stands for the list of sets that hold it. */
    qw_list_table labels = {0};
    qw_list_intern(&labels, NULL, 0);
    for (uint32_t s = 0; s < count; s++) {
        for (size_t r = 0; r < sets[s].count; r++) {
            qw_char_range range = sets[s].items[r];
            for (size_t i = qw_alphabet_interval(&a, range.low);
                 i < a.starts.count && a.starts.items[i] <= range.high && qw_work_spend(budget, 4);
                 i++)
                a.classes.items[i] =
                    qw_list_intern(&labels, (uint32_t[]){a.classes.items[i], s}, 2);
        }
    }
    qw_list_table_free(&labels);
    number_classes(&a);
    return a;
}

/* Tells apart the code points that either alphabet does. */
static qw_alphabet merge_alphabets(const qw_alphabet *x, const qw_alphabet *y,
                                   qw_work_budget *budget) {
    qw_ids starts = {0};
    if (qw_work_spend(budget, 8 * (x->starts.count + y->starts.count))) {
        QW_APPEND(&starts, x->starts.items, x->starts.count);
        QW_APPEND(&starts, y->starts.items, y->starts.count);
    }
    qw_alphabet a = split_at(starts);
    qw_list_table labels = {0};
    for (size_t i = 0; i < a.starts.count; i++) {
        uint32_t pair[] = {x->classes.items[qw_alphabet_interval(x, a.starts.items[i])],
                           y->classes.items[qw_alphabet_interval(y, a.starts.items[i])]};
        a.classes.items[i] = qw_list_intern(&labels, pair, 2);
    }
    qw_list_table_free(&labels);
    number_classes(&a);
    return a;
}

/* --- Distances --- */

/* Fills row 0 of `distances` by a breadth-first search back from the accepting states. */
static void find_distances(qw_dfa *d) {
    size_t moves = d->next.count;
    /* Linked lists of the moves into each state. Index 0 is a move of the dead state. */
    uint32_t *first_move = qw_alloc(d->state_count, sizeof *first_move);
    uint32_t *next_move = qw_alloc(moves, sizeof *next_move);
    for (uint32_t move = 1; move < moves; move++) {
        next_move[move] = first_move[d->next.items[move]];
        first_move[d->next.items[move]] = move;
    }
    qw_ids queue = {0};
    for (uint32_t state = 0; state < d->state_count; state++) {
        QW_PUSH(&d->distances, d->accepts.items[state] ? 0 : QW_UNBOUNDED);
        if (d->accepts.items[state]) QW_PUSH(&queue, state);
    }
    for (size_t i = 0; i < queue.count; i++) {
        d->longest_distance = d->distances.items[queue.items[i]];
        for (uint32_t move = first_move[queue.items[i]]; move; move = next_move[move]) {
            uint32_t from = (uint32_t)(move / d->class_count);
            if (d->distances.items[from] != QW_UNBOUNDED) continue;
            d->distances.items[from] = d->longest_distance + 1;
            QW_PUSH(&queue, from);
        }
    }
    for (size_t move = 0; move < moves; move++)
        if (d->distances.items[d->next.items[move]] == QW_UNBOUNDED)
            d->next.items[move] = QW_DFA_DEAD;
    free(queue.items);
    free(next_move);
    free(first_move);
}

bool qw_dfa_prepare_min_length(qw_dfa *d, uint32_t n, qw_work_budget *budget) {
    while (d->distances.count / d->state_count <= n) {
        if (!qw_work_spend(budget, d->state_count + d->next.count / 8)) return false;
        size_t last_row = d->distances.count - d->state_count;
        for (size_t state = 0; state < d->state_count; state++) {
            const qw_dfa_state *next = d->next.items + state * d->class_count;
            size_t best = QW_UNBOUNDED;
            for (size_t class = 0; class < d->class_count; class ++)
                best = qw_min(best, (size_t)d->distances.items[last_row + next[class]] + 1);
            QW_PUSH(&d->distances, (uint32_t)best);
        }
    }
    return true;
}

/* --- Building --- */

qw_dfa *qw_dfa_build(qw_alphabet alphabet, qw_dfa_source source, qw_work_budget *budget) {
    enum { FIXED_COST = 256, STATE_COST = 8 };
    qw_dfa *d = qw_alloc(1, sizeof *d);
    d->alphabet = alphabet;
    d->class_count = alphabet.samples.count;
    for (uint32_t code = 0; code < QW_COUNT(d->ascii_classes); code++)
        d->ascii_classes[code] = alphabet.classes.items[qw_alphabet_interval(&alphabet, code)];
    qw_list_table nodes = {0}; /* A state's id gives its node. The dead state has none. */
    qw_list_intern(&nodes, NULL, 0);
    qw_list_intern(&nodes, &source.start, 1);
    qw_work_spend(budget, FIXED_COST + 2 * d->class_count);
    for (uint32_t state = 0; state < nodes.ends.count; state++) {
        uint32_t node = state == QW_DFA_DEAD ? 0 : qw_list_at(&nodes, state, 0);
        QW_PUSH(&d->accepts, state != QW_DFA_DEAD && source.accepts(source.context, node));
        for (size_t class = 0; class < d->class_count; class ++) {
            if (nodes.ends.count == QW_DFA_MAX_STATES) qw_work_spend(budget, budget->limit);
            size_t known = nodes.ends.count;
            uint32_t next = QW_DFA_DEAD;
            if (state != QW_DFA_DEAD && class != 0 && qw_work_spend(budget, 0)) {
                uint32_t target = source.next(source.context, node, alphabet.samples.items[class]);
                next = qw_list_intern(&nodes, &target, 1);
            }
            if (nodes.ends.count > known) qw_work_spend(budget, STATE_COST + d->class_count);
            QW_PUSH(&d->next, (qw_dfa_state)next);
        }
    }
    d->state_count = nodes.ends.count;
    qw_list_table_free(&nodes);
    find_distances(d);
    return d;
}

void qw_dfa_free(qw_dfa *d) {
    if (!d) return;
    free(d->alphabet.starts.items);
    free(d->alphabet.classes.items);
    free(d->alphabet.samples.items);
    free(d->next.items);
    free(d->accepts.items);
    free(d->distances.items);
    free(d);
}

/* A node of a product is two states, with the first in the upper half. */
static uint32_t product_next(void *context, uint32_t node, uint32_t code) {
    const qw_dfa *const *pair = context;
    uint32_t a = qw_dfa_next(pair[0], (qw_dfa_state)(node >> 16), code);
    uint32_t b = qw_dfa_next(pair[1], (qw_dfa_state)node, code);
    return a == QW_DFA_DEAD || b == QW_DFA_DEAD ? 0 : a << 16 | b;
}

static bool product_accepts(void *context, uint32_t node) {
    const qw_dfa *const *pair = context;
    return pair[0]->accepts.items[node >> 16] && pair[1]->accepts.items[node & UINT16_MAX];
}

qw_dfa *qw_dfa_intersect(const qw_dfa *a, const qw_dfa *b, qw_work_budget *budget) {
    const qw_dfa *pair[] = {a, b};
    qw_dfa_source source = {product_next, product_accepts, pair, QW_DFA_START << 16 | QW_DFA_START};
    return qw_dfa_build(merge_alphabets(&a->alphabet, &b->alphabet, budget), source, budget);
}

static uint32_t complement_next(void *context, uint32_t node, uint32_t code) {
    return qw_dfa_next(context, (qw_dfa_state)node, code);
}

static bool complement_accepts(void *context, uint32_t node) {
    return !((const qw_dfa *)context)->accepts.items[node];
}

qw_dfa *qw_dfa_complement(const qw_dfa *dfa, qw_work_budget *budget) {
    qw_dfa_source source = {complement_next, complement_accepts, (void *)dfa, QW_DFA_START};
    return qw_dfa_build(merge_alphabets(&dfa->alphabet, &dfa->alphabet, budget), source, budget);
}

/* A node is the id of the pair (parent, code point). Node 0 is dead, and node 1 is the root. */
typedef struct {
    qw_list_table edges;
    QW_ARRAY(bool) ends_text;
} trie;

static uint32_t trie_next(void *context, uint32_t node, uint32_t code) {
    trie *t = context;
    uint32_t child = qw_list_intern(&t->edges, (uint32_t[]){node, code}, 2);
    return child < t->ends_text.count ? child : 0;
}

static bool trie_accepts(void *context, uint32_t node) {
    return ((const trie *)context)->ends_text.items[node];
}

qw_dfa *qw_dfa_of_texts(const qw_str *texts, size_t count, qw_work_budget *budget) {
    trie t = {0};
    for (uint32_t node = 0; node < 2; node++) {
        qw_list_intern(&t.edges, &node, 1);
        QW_PUSH(&t.ends_text, false);
    }
    qw_ids starts = {0};
    for (size_t i = 0; i < count && qw_work_spend(budget, 8 * (texts[i].size + 1)); i++) {
        uint32_t node = 1;
        for (qw_str rest = texts[i]; rest.size > 0;) {
            uint32_t code = qw_next_code_point(&rest);
            node = qw_list_intern(&t.edges, (uint32_t[]){node, code}, 2);
            if (node == t.ends_text.count) QW_PUSH(&t.ends_text, false);
            QW_PUSH(&starts, code);
            QW_PUSH(&starts, code + 1);
        }
        t.ends_text.items[node] = true;
    }
    qw_alphabet a = split_at(starts);
    for (size_t i = 0; i < a.starts.count; i++)
        if (a.starts.items[i] == interval_last(&a, i)) a.classes.items[i] = (uint32_t)i + 1;
    number_classes(&a);
    qw_dfa *dfa = qw_dfa_build(a, (qw_dfa_source){trie_next, trie_accepts, &t, 1}, budget);
    qw_list_table_free(&t.edges);
    free(t.ends_text.items);
    return dfa;
}

bool qw_dfa_may_hold(const qw_dfa *dfa, uint32_t code) {
    for (size_t state = 0; state < dfa->state_count; state++)
        if (qw_dfa_next(dfa, (qw_dfa_state)state, code) != QW_DFA_DEAD) return true;
    return false;
}

/* --- Sets of strings --- */

bool qw_string_may_take(const qw_string_set *set, qw_dfa_state state, size_t length,
                        qw_char_range range) {
    if (!set->dfa) return qw_string_may_fit(set, state, length + 1);
    const qw_alphabet *a = &set->dfa->alphabet;
    const qw_dfa_state *next = set->dfa->next.items + state * set->dfa->class_count;
    for (size_t i = qw_alphabet_interval(a, range.low);
         i < a->starts.count && a->starts.items[i] <= range.high; i++)
        if (qw_string_may_fit(set, next[a->classes.items[i]], length + 1)) return true;
    return false;
}

bool qw_string_set_has(const qw_string_set *set, qw_str text) {
    qw_dfa_state state = QW_DFA_START;
    size_t length = 0;
    for (; text.size > 0; length++) {
        uint32_t code = qw_next_code_point(&text);
        if (set->dfa) state = qw_dfa_next(set->dfa, state, code);
    }
    return qw_string_fits(set, state, length);
}

/* Counts prefixes by length. Each prefix that may fit begins a string of its own, so the count can
 * stop as soon as the whole strings and those prefixes together reach the cap. */
size_t qw_string_set_count(const qw_string_set *set, size_t cap, qw_work_budget *budget) {
    const qw_dfa *d = set->dfa;
    if (!qw_string_may_fit(set, QW_DFA_START, 0)) return 0;
    if (!d) return qw_min(cap, set->most > 0 ? QW_LAST_CODE_POINT / 2 : 1);
    const qw_alphabet *a = &d->alphabet;
    size_t *prefixes = qw_alloc(d->state_count, sizeof *prefixes);
    prefixes[QW_DFA_START] = 1;
    size_t whole = 0;
    size_t open = 1;
    for (size_t length = 0; open > 0 && whole + open < cap; length++) {
        if (!qw_work_spend(budget, 4 + d->state_count / 4)) break;
        size_t *longer = qw_alloc(d->state_count, sizeof *longer);
        open = 0;
        for (size_t state = 0; state < d->state_count; state++) {
            if (prefixes[state] == 0 || !qw_work_spend(budget, a->starts.count)) continue;
            if (qw_string_fits(set, (qw_dfa_state)state, length)) whole += prefixes[state];
            for (size_t i = 0; i < a->starts.count; i++) {
                qw_dfa_state next = d->next.items[state * d->class_count + a->classes.items[i]];
                if (!qw_string_may_fit(set, next, length + 1)) continue;
                size_t added = prefixes[state] * (interval_last(a, i) - a->starts.items[i] + 1);
                longer[next] += added;
                open += added;
            }
        }
        free(prefixes);
        prefixes = longer;
    }
    free(prefixes);
    return qw_min(cap, whole + open);
}
