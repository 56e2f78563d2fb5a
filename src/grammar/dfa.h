/* dfa.h: deterministic automata over code points, which know how far each state is from a match.
 * That distance is what lets a string be held to a pattern and to length bounds at once. */
#pragma once
#include "grammar/charset.h"
#include "grammar/list_table.h"

enum { QW_DFA_DEAD, QW_DFA_START, QW_DFA_MAX_STATES = UINT16_MAX };

#define QW_UNBOUNDED UINT32_MAX

typedef uint16_t qw_dfa_state;

/* Groups the code points that an automaton treats alike. Class 0 is the surrogates. */
typedef struct {
    qw_ids starts;  /* Of intervals that cover all code points, in rising order. */
    qw_ids classes; /* Per interval. */
    qw_ids samples; /* Per class: one of its code points. */
} qw_alphabet;

qw_alphabet qw_alphabet_of(const qw_charset *sets, size_t count, qw_work_budget *budget);

typedef struct {
    qw_alphabet alphabet;
    uint32_t ascii_classes[128];
    size_t state_count, class_count;
    QW_ARRAY(qw_dfa_state) next; /* [state][class]. A state that cannot match is QW_DFA_DEAD. */
    QW_ARRAY(bool) accepts;      /* [state] */
    /* [n][state]: the fewest characters, but at least n, that lead to a match; or QW_UNBOUNDED. */
    qw_ids distances;
    uint32_t longest_distance; /* Among the finite ones for n = 0. */
} qw_dfa;

/* Describes an automaton by its moves between nodes, which are any integers. */
typedef struct {
    uint32_t (*next)(void *context, uint32_t node, uint32_t code_point);
    bool (*accepts)(void *context, uint32_t node);
    void *context;
    uint32_t start;
} qw_dfa_source;

/* These never return NULL. Too many states exhaust the budget. */
qw_dfa *qw_dfa_build(qw_alphabet alphabet, qw_dfa_source source,
                     qw_work_budget *budget); /* Takes it. */
qw_dfa *qw_dfa_intersect(const qw_dfa *a, const qw_dfa *b, qw_work_budget *budget);
qw_dfa *qw_dfa_complement(const qw_dfa *dfa, qw_work_budget *budget);
qw_dfa *qw_dfa_of_texts(const qw_str *texts, size_t count, qw_work_budget *budget);
void qw_dfa_free(qw_dfa *dfa); /* Accepts NULL. */

/* Extends `distances` up to this n. Returns false if the budget runs out first. */
bool qw_dfa_prepare_min_length(qw_dfa *dfa, uint32_t n, qw_work_budget *budget);

size_t qw_alphabet_interval(const qw_alphabet *alphabet, uint32_t code);

static inline qw_dfa_state qw_dfa_next(const qw_dfa *dfa, qw_dfa_state state, uint32_t code) {
    const qw_alphabet *a = &dfa->alphabet;
    size_t class =
        code < 128 ? dfa->ascii_classes[code] : a->classes.items[qw_alphabet_interval(a, code)];
    return dfa->next.items[state * dfa->class_count + class];
}

/* False only if no match has this character. */
bool qw_dfa_may_hold(const qw_dfa *dfa, uint32_t code);

/* The strings that an automaton matches, within bounds on their length in code points. */
typedef struct {
    const qw_dfa *dfa; /* NULL for any string. It is prepared for `least`. */
    uint32_t least, most;
} qw_string_set;

/* Whether a string of the set begins with the `length` characters that led to this state. */
static inline bool qw_string_may_fit(const qw_string_set *set, qw_dfa_state state, size_t length) {
    if (!set->dfa) return length <= set->most && set->least <= set->most;
    size_t missing = set->least > length ? set->least - length : 0;
    uint32_t distance = set->dfa->distances.items[missing * set->dfa->state_count + state];
    return distance != QW_UNBOUNDED && length + distance <= set->most;
}

/* The same, with one more character from the range. */
bool qw_string_may_take(const qw_string_set *set, qw_dfa_state state, size_t length,
                        qw_char_range range);

static inline bool qw_string_fits(const qw_string_set *set, qw_dfa_state state, size_t length) {
    return length >= set->least && length <= set->most &&
           (!set->dfa || set->dfa->accepts.items[state]);
}

bool qw_string_set_has(const qw_string_set *set, qw_str text);

/* How many strings the set has, or `cap` if it has more. */
size_t qw_string_set_count(const qw_string_set *set, size_t cap, qw_work_budget *budget);
