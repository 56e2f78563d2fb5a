/* The tree becomes an NFA, and the NFA a DFA by the subset construction. A lookahead adds a second
 * condition on the rest of the text, so a DFA state is not just a set of NFA nodes but a formula in
 * disjunctive normal form:
 *     formula = a set of clauses, one of which must hold
 *     clause  = a set of terms, all of which must hold
 *     term    = 2 * node: the rest of the text matches from this CHARACTER or END node
 *               2 * formula + 1: this formula does not hold
 * Clauses and formulas are interned, so equal ones have equal ids. */
#include "grammar/regex.h"

#include <stdlib.h>

typedef enum { MATCH, CHARACTER, END, SPLIT, AFTER, LOOK, LOOK_NOT } node_kind;

typedef struct {
    node_kind kind;
    uint32_t next;
    uint32_t value;       /* A set, the other branch, QW_AFTER bits, or a lookahead's start. */
    uint32_t visit;       /* The last closure that reached it. */
    uint32_t closures[4]; /* Per QW_AFTER bit: the formula plus 1, or 0 if not yet known. */
    bool is_open;         /* A lookahead whose closure is being computed. */
} nfa_node;

enum { FALSE_FORMULA, TRUE_FORMULA };
enum { EMPTY_CLAUSE, NODE_COST = 8, MAX_LOOKAHEADS_IN_A_ROW = 256 };

typedef struct {
    const qw_regex_tree *tree;
    qw_work_budget *budget;
    QW_ARRAY(nfa_node) nodes; /* Node 0 is the MATCH. */
    qw_list_table clauses, formulas;
    qw_ids stack;   /* Lists under construction, the innermost last. */
    qw_ids pending; /* Nodes that closures have yet to visit. */
    uint32_t visits;
    size_t open_lookaheads;
    bool has_word_boundary;
} compiler;

/* --- The NFA --- */

static uint32_t add_node(compiler *c, node_kind kind, uint32_t next, uint32_t value) {
    qw_work_spend(c->budget, NODE_COST);
    QW_PUSH(&c->nodes, (nfa_node){kind, next, value});
    return (uint32_t)c->nodes.count - 1;
}

static uint32_t emit(compiler *c, uint32_t id, uint32_t next);

static uint32_t emit_repeat(compiler *c, qw_regex_node repeat, uint32_t next) {
    uint32_t start = next;
    if (repeat.most == UINT32_MAX) {
        start = add_node(c, SPLIT, next, 0);
        uint32_t body = emit(c, repeat.last_child, start);
        c->nodes.items[start].value = body;
    } else {
        for (size_t i = repeat.least; i < repeat.most && qw_work_spend(c->budget, 1); i++)
            start = add_node(c, SPLIT, next, emit(c, repeat.last_child, start));
    }
    for (size_t i = 0; i < repeat.least && qw_work_spend(c->budget, 1); i++)
        start = emit(c, repeat.last_child, start);
    return start;
}

/* Returns a node that matches the subtree and then goes on to `next`. */
static uint32_t emit(compiler *c, uint32_t id, uint32_t next) {
    const qw_regex_node *tree = c->tree->nodes.items;
    qw_regex_node node = tree[id];
    if (!qw_work_spend(c->budget, 1)) return next;
    switch (node.kind) {
    case QW_REGEX_CHARACTER: return add_node(c, CHARACTER, next, node.value);
    case QW_REGEX_REPEAT: return emit_repeat(c, node, next);
    case QW_REGEX_LOOKAHEAD: return add_node(c, LOOK, next, emit(c, node.last_child, 0));
    case QW_REGEX_NEGATIVE_LOOKAHEAD:
        return add_node(c, LOOK_NOT, next, emit(c, node.last_child, 0));
    case QW_REGEX_END: {
        uint32_t end = add_node(c, END, 0, 0);
        return next == 0 ? end : add_node(c, LOOK, next, end);
    }
    case QW_REGEX_AFTER:
        c->has_word_boundary |= node.value != QW_AFTER_START;
        return add_node(c, AFTER, next, node.value);
    default: break;
    }
    uint32_t start = next;
    for (uint32_t child = node.last_child; child; child = tree[child].previous) {
        bool is_branch = node.kind == QW_REGEX_CHOICE && child != node.last_child;
        start = is_branch ? add_node(c, SPLIT, start, emit(c, child, next)) : emit(c, child, start);
    }
    return start;
}

/* --- Formulas --- */

/* Interns the list that begins at `base` of the stack, and pops it. */
static uint32_t pop_list(compiler *c, qw_list_table *table, size_t base) {
    if (!qw_work_spend(c->budget, 1 + 2 * (c->stack.count - base))) c->stack.count = base;
    qw_ids_sort_unique(&c->stack, base);
    size_t count = c->stack.count - base;
    if (table == &c->formulas && count > 0 && c->stack.items[base] == EMPTY_CLAUSE) count = 1;
    c->stack.count = base;
    return qw_list_intern(table, c->stack.items + base, count);
}

static void push_list(compiler *c, const qw_list_table *table, uint32_t id) {
    size_t size = qw_list_size(table, id);
    if (qw_work_spend(c->budget, size))
        QW_APPEND(&c->stack, table->values.items + qw_list_start(table, id), size);
}

static void push_clause_of(compiler *c, uint32_t term) {
    QW_PUSH(&c->stack, qw_list_intern(&c->clauses, &term, 1));
}

static uint32_t negate(compiler *c, uint32_t formula) {
    if (formula <= TRUE_FORMULA) return formula == FALSE_FORMULA ? TRUE_FORMULA : FALSE_FORMULA;
    push_clause_of(c, 2 * formula + 1);
    return pop_list(c, &c->formulas, c->stack.count - 1);
}

static uint32_t conjoin(compiler *c, uint32_t a, uint32_t b) {
    if (a == TRUE_FORMULA || b == TRUE_FORMULA) return a == TRUE_FORMULA ? b : a;
    size_t base = c->stack.count;
    size_t b_size = qw_list_size(&c->formulas, b);
    size_t pairs = qw_list_size(&c->formulas, a) * b_size;
    for (size_t i = 0; i < pairs && qw_work_spend(c->budget, 1); i++) {
        size_t clause_base = c->stack.count;
        push_list(c, &c->clauses, qw_list_at(&c->formulas, a, i / b_size));
        push_list(c, &c->clauses, qw_list_at(&c->formulas, b, i % b_size));
        uint32_t clause = pop_list(c, &c->clauses, clause_base);
        QW_PUSH(&c->stack, clause);
    }
    return pop_list(c, &c->formulas, base);
}

static uint32_t closure(compiler *c, uint32_t start, unsigned after);

/* Coming back to an open lookahead without a character in between adds no new way to match. */
static uint32_t close_lookahead(compiler *c, uint32_t id, unsigned after) {
    nfa_node *node = &c->nodes.items[id];
    if (node->is_open) return FALSE_FORMULA;
    if (c->open_lookaheads == MAX_LOOKAHEADS_IN_A_ROW) {
        qw_work_spend(c->budget, c->budget->limit);
        return FALSE_FORMULA;
    }
    node->is_open = true;
    c->open_lookaheads++;
    uint32_t condition = closure(c, node->value, after);
    if (node->kind == LOOK_NOT) condition = negate(c, condition);
    uint32_t formula = conjoin(c, condition, closure(c, node->next, after));
    c->open_lookaheads--;
    node->is_open = false;
    return formula;
}

/* The formula for matching from a node. `after` is the QW_AFTER bit for the previous character. */
static uint32_t closure(compiler *c, uint32_t start, unsigned after) {
    uint32_t *known = &c->nodes.items[start].closures[__builtin_ctz(after)];
    if (*known) return *known - 1;
    size_t base = c->stack.count;
    size_t pending_base = c->pending.count;
    qw_ids lookaheads = {0}; /* They come last, since their own closures overwrite `visit`. */
    uint32_t visit = ++c->visits;
    QW_PUSH(&c->pending, start);
    while (c->pending.count > pending_base) {
        uint32_t id = c->pending.items[--c->pending.count];
        nfa_node *node = &c->nodes.items[id];
        if (node->visit == visit || !qw_work_spend(c->budget, 1)) continue;
        node->visit = visit;
        if (node->kind == MATCH) QW_PUSH(&c->stack, EMPTY_CLAUSE);
        if (node->kind == CHARACTER || node->kind == END) push_clause_of(c, 2 * id);
        if (node->kind == LOOK || node->kind == LOOK_NOT) QW_PUSH(&lookaheads, id);
        if (node->kind == SPLIT) QW_PUSH(&c->pending, node->value);
        if (node->kind == SPLIT || (node->kind == AFTER && (node->value & after)))
            QW_PUSH(&c->pending, node->next);
    }
    for (size_t i = 0; i < lookaheads.count; i++)
        push_list(c, &c->formulas, close_lookahead(c, lookaheads.items[i], after));
    free(lookaheads.items);
    uint32_t formula = pop_list(c, &c->formulas, base);
    if (c->open_lookaheads == 0) *known = formula + 1;
    return formula;
}

/* --- The DFA --- */

static unsigned after_bit(const compiler *c, uint32_t code) {
    if (!c->has_word_boundary || code >= 0x80) return QW_AFTER_NON_ASCII;
    return qw_is_word_character(code) ? QW_AFTER_WORD : QW_AFTER_OTHER_ASCII;
}

static uint32_t advance(void *context, uint32_t formula, uint32_t code);

static uint32_t advance_term(compiler *c, uint32_t term, uint32_t code) {
    if (term % 2) return negate(c, advance(c, term / 2, code));
    const nfa_node *node = &c->nodes.items[term / 2];
    if (node->kind == END || !qw_charset_has(&c->tree->sets.items[node->value], code))
        return FALSE_FORMULA;
    return closure(c, node->next, after_bit(c, code));
}

/* What the text after this character must satisfy. */
static uint32_t advance(void *context, uint32_t formula, uint32_t code) {
    compiler *c = context;
    size_t base = c->stack.count;
    for (size_t i = 0; i < qw_list_size(&c->formulas, formula); i++) {
        uint32_t clause = qw_list_at(&c->formulas, formula, i);
        uint32_t all = TRUE_FORMULA;
        for (size_t t = 0; t < qw_list_size(&c->clauses, clause) && all != FALSE_FORMULA; t++)
            all = qw_work_spend(c->budget, 1)
                      ? conjoin(c, all, advance_term(c, qw_list_at(&c->clauses, clause, t), code))
                      : FALSE_FORMULA;
        push_list(c, &c->formulas, all);
    }
    return pop_list(c, &c->formulas, base);
}

static bool holds_at_end(void *context, uint32_t formula) {
    compiler *c = context;
    for (size_t i = 0; i < qw_list_size(&c->formulas, formula); i++) {
        uint32_t clause = qw_list_at(&c->formulas, formula, i);
        bool holds = qw_work_spend(c->budget, 1);
        for (size_t t = 0; t < qw_list_size(&c->clauses, clause) && holds; t++) {
            uint32_t term = qw_list_at(&c->clauses, clause, t);
            holds = term % 2 ? !holds_at_end(c, term / 2) : c->nodes.items[term / 2].kind == END;
        }
        if (holds) return true;
    }
    return false;
}

static qw_dfa *determinize(const qw_regex_tree *tree, qw_work_budget *budget) {
    compiler c = {tree, budget};
    QW_RESERVE(&c.stack, 1);
    qw_list_intern(&c.clauses, NULL, 0);
    qw_list_intern(&c.formulas, NULL, 0);
    qw_list_intern(&c.formulas, (uint32_t[]){EMPTY_CLAUSE}, 1);
    add_node(&c, MATCH, 0, 0);
    uint32_t start = closure(&c, emit(&c, tree->root, 0), QW_AFTER_START);
    qw_dfa *dfa = qw_dfa_build(qw_alphabet_of(tree->sets.items, tree->sets.count, budget),
                               (qw_dfa_source){advance, holds_at_end, &c, start}, budget);
    free(c.nodes.items);
    free(c.stack.items);
    free(c.pending.items);
    qw_list_table_free(&c.clauses);
    qw_list_table_free(&c.formulas);
    return dfa;
}

qw_dfa *qw_regex_compile(qw_str pattern, bool search, qw_regex_reading reading,
                         qw_work_budget *budget, const char **error) {
    qw_regex_tree tree;
    *error = qw_regex_parse(pattern, search, reading, budget, &tree);
    qw_dfa *dfa = *error ? NULL : determinize(&tree, budget);
    qw_regex_tree_free(&tree);
    if (qw_work_spend(budget, 0)) return dfa;
    *error = "the request's patterns need too large an automaton";
    qw_dfa_free(dfa);
    return NULL;
}
