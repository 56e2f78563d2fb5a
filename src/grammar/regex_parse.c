#include "grammar/regex_parse.h"

#include <stdlib.h>

#include "grammar/string_lexer.h"

enum { NODE_COST = 16, LONGEST_COUNT = 100000000 };

/* Stands for an escape such as \d, where a single code point could be. */
#define CLASS_ESCAPE UINT32_MAX

/* What a group inherits, and gives back unchanged. */
typedef struct {
    bool wide, ignores_case, dot_takes_all;
} mode;

typedef struct {
    qw_str rest;
    qw_regex_tree *tree;
    qw_work_budget *budget;
    mode mode;
    size_t depth;
    const char *error;
} parser;

static uint32_t fail(parser *p, const char *error) {
    if (!p->error) p->error = error;
    p->rest = QW_STR("");
    return 0;
}

static bool accept(parser *p, const char *text) {
    if (!qw_str_starts(p->rest, text)) return false;
    p->rest = qw_str_from(p->rest, strlen(text));
    return true;
}

static uint8_t peek(const parser *p) {
    return p->rest.size > 0 ? (uint8_t)p->rest.data[0] : 0;
}

/* Consumes the text up to and including `end`, and returns what came before it. */
static qw_str take_until(parser *p, const char *end) {
    size_t at = qw_str_find(p->rest, qw_str_of(end));
    if (at == QW_NOWHERE) fail(p, "a name is not closed");
    if (at == QW_NOWHERE) return QW_STR("");
    qw_str taken = qw_str_slice(p->rest, 0, at);
    p->rest = qw_str_from(p->rest, at + 1);
    return taken;
}

/* --- Nodes --- */

static uint32_t add_node(parser *p, qw_regex_node node) {
    if (!qw_work_spend(p->budget, NODE_COST)) fail(p, "it is too long");
    QW_PUSH(&p->tree->nodes, node);
    return (uint32_t)p->tree->nodes.count - 1;
}

static void add_child(parser *p, uint32_t parent, uint32_t child) {
    qw_regex_node *nodes = p->tree->nodes.items;
    if (p->error) return;
    nodes[child].previous = nodes[parent].last_child;
    nodes[parent].last_child = child;
}

static uint32_t add_pair(parser *p, qw_regex_kind kind, uint32_t first, uint32_t second) {
    uint32_t pair = add_node(p, (qw_regex_node){kind, .last_child = first});
    add_child(p, pair, second);
    return pair;
}

static uint32_t add_repeat(parser *p, uint32_t child, uint32_t least, uint32_t most) {
    return add_node(p, (qw_regex_node){QW_REGEX_REPEAT, 0, least, most, child});
}

/* Takes the set. */
static uint32_t add_set(parser *p, qw_charset set) {
    qw_work_spend(p->budget, 4 * set.count);
    qw_charset_normalize(&set);
    QW_PUSH(&p->tree->sets, set);
    return add_node(p, (qw_regex_node){QW_REGEX_CHARACTER, (uint32_t)p->tree->sets.count - 1});
}

static uint32_t add_range(parser *p, uint32_t low, uint32_t high) {
    qw_charset set = {0};
    qw_charset_add(&set, low, high);
    return add_set(p, set);
}

/* --- Sets of characters --- */

static void add_word_characters(qw_charset *set) {
    static const qw_char_range WORD[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    QW_APPEND(set, WORD, QW_COUNT(WORD));
}

static void add_spaces(qw_charset *set, bool wide) {
    static const qw_char_range AGREED[] = {{'\t', '\r'},     {' ', ' '},       {0xa0, 0xa0},
                                           {0x1680, 0x1680}, {0x2000, 0x200a}, {0x2028, 0x2029},
                                           {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}};
    static const qw_char_range DISPUTED[] = {{0x1c, 0x1f}, {0x85, 0x85}, {0xfeff, 0xfeff}};
    QW_APPEND(set, AGREED, QW_COUNT(AGREED));
    if (wide) QW_APPEND(set, DISPUTED, QW_COUNT(DISPUTED));
}

static uint32_t parse_property(parser *p) {
    uint32_t categories = accept(p, "{") ? qw_categories_named(take_until(p, "}")) : 0;
    return categories ? categories
                      : fail(p, "\\p supports only general categories, such as \\p{L}");
}

/* For \d, \s, \w, \p and their capitals. */
static void add_class_escape(parser *p, uint32_t letter, bool wide, qw_charset *out) {
    bool negated = letter < 'a';
    wide ^= negated;
    letter |= 0x20;
    qw_charset set = {0};
    uint32_t categories = letter == 'p' ? parse_property(p) : 0;
    if (letter == 's') add_spaces(&set, wide);
    if (letter == 'd') qw_charset_add(&set, '0', '9');
    if (letter == 'w') add_word_characters(&set);
    if (letter == 'd' && wide) categories = qw_categories_named(QW_STR("Nd"));
    for (const char *name = "L\0M\0N\0Pc\0"; letter == 'w' && wide && *name;
         name += strlen(name) + 1)
        categories |= qw_categories_named(qw_str_of(name));
    /* A later version of Unicode may put an unassigned code point in any category. */
    if (categories && wide) categories |= qw_categories_named(QW_STR("Cn"));
    if (categories) qw_charset_add_categories(&set, categories, p->budget);
    if (negated) qw_charset_invert(&set);
    QW_APPEND(out, set.items, set.count);
    free(set.items);
}

/* Engines agree on the cases of ASCII letters only. */
static void add_other_cases(qw_charset *set, bool wide) {
    qw_charset_normalize(set);
    qw_charset more = {0};
    bool has_non_ascii = set->count > 0 && set->items[set->count - 1].high >= 0x80;
    for (uint32_t lower = 'a'; lower <= 'z'; lower++) {
        bool may_fold = wide && has_non_ascii && strchr("iks", (int)lower);
        if (!may_fold && !qw_charset_has(set, lower) && !qw_charset_has(set, lower - 0x20))
            continue;
        qw_charset_add(&more, lower, lower);
        qw_charset_add(&more, lower - 0x20, lower - 0x20);
    }
    /* The dotted and dotless i, the long s and the Kelvin sign fold to ASCII letters. */
    static const qw_char_range FOLDED[] = {{0x130, 0x131}, {0x17f, 0x17f}, {0x212a, 0x212a}};
    if (wide && more.count > 0) QW_APPEND(&more, FOLDED, QW_COUNT(FOLDED));
    if (wide && has_non_ascii) qw_charset_add(&more, 0x80, QW_LAST_CODE_POINT);
    QW_APPEND(set, more.items, more.count);
    free(more.items);
}

static uint32_t parse_hex(parser *p, size_t least, size_t most) {
    uint32_t code = 0;
    size_t digits = 0;
    for (; digits < most && qw_hex_digit(peek(p)) < 16; digits++)
        code = code << 4 | qw_hex_digit((uint8_t)qw_next_code_point(&p->rest));
    return digits >= least && code <= QW_LAST_CODE_POINT ? code : fail(p, "an escape is malformed");
}

static uint32_t parse_unicode_escape(parser *p) {
    if (accept(p, "{")) {
        uint32_t code = parse_hex(p, 1, 6);
        return accept(p, "}") ? code : fail(p, "an escape is malformed");
    }
    uint32_t high = parse_hex(p, 4, 4);
    qw_str after = p->rest;
    if (high >> 10 != QW_FIRST_SURROGATE >> 10 || !accept(p, "\\u")) return high;
    uint32_t low = parse_hex(p, 4, 4);
    if (low >> 10 == QW_LAST_SURROGATE >> 10) return qw_join_surrogates(high, low);
    if (!p->error) p->rest = after;
    return high;
}

/* Returns a code point, or CLASS_ESCAPE after adding the class to the set. */
static uint32_t parse_character(parser *p, bool wide, qw_charset *set) {
    static const char LETTERS[] = "bfnrtv";
    static const char CONTROLS[] = "\b\f\n\r\t\v";
    uint32_t code = qw_next_code_point(&p->rest);
    if (code != '\\') return code;
    if (p->rest.size == 0) return fail(p, "it ends with a backslash");
    code = qw_next_code_point(&p->rest);
    if (!qw_is_word_character(code) || code == '_') return code;
    if (strchr("dDsSwWpP", (int)code)) {
        add_class_escape(p, code, wide, set);
        return CLASS_ESCAPE;
    }
    const char *control = strchr(LETTERS, (int)code);
    if (control) return (uint32_t)CONTROLS[control - LETTERS];
    if (code == 'x') return parse_hex(p, 2, 2);
    if (code == 'u') return parse_unicode_escape(p);
    if (code == 'c' && (peek(p) | 0x20U) - 'a' < 26) return qw_next_code_point(&p->rest) % 32;
    if (code == '0' && peek(p) - (unsigned)'0' >= 10) return 0;
    return fail(p, code == 'k' || code <= '9' ? "backreferences are not supported"
                                              : "it has an unknown escape");
}

/* Rust and PCRE read [:alpha:] within a class as a set; JavaScript and Python as its characters. */
static bool starts_posix_class(qw_str text) {
    if (!qw_str_starts(text, "[:")) return false;
    size_t end = strlen("[:");
    while (end < text.size && text.data[end] >= 'a' && text.data[end] <= 'z') end++;
    return end > strlen("[:") && qw_str_starts(qw_str_from(text, end), ":]");
}

/* After the '['. */
static uint32_t parse_class(parser *p) {
    bool negated = accept(p, "^");
    bool wide = p->mode.wide != negated;
    qw_charset set = {0};
    while (p->rest.size > 0 && peek(p) != ']' && qw_work_spend(p->budget, 4)) {
        if (starts_posix_class(p->rest)) {
            fail(p, "engines disagree on classes such as [:alpha:]; write [A-Za-z]");
            break;
        }
        uint32_t low = parse_character(p, wide, &set);
        uint32_t high = low;
        if (p->rest.size > 1 && p->rest.data[1] != ']' && low != CLASS_ESCAPE && accept(p, "-"))
            high = parse_character(p, wide, &set);
        if (high == CLASS_ESCAPE && low != CLASS_ESCAPE) {
            qw_charset_add(&set, '-', '-');
            high = low;
        }
        if (high < low) fail(p, "a range is out of order");
        if (low != CLASS_ESCAPE && !p->error) qw_charset_add(&set, low, high);
    }
    if (!accept(p, "]")) fail(p, "a '[' is not closed");
    if (p->mode.ignores_case) add_other_cases(&set, wide);
    if (negated) qw_charset_invert(&set);
    return add_set(p, set);
}

static uint32_t add_dot(parser *p) {
    static const qw_char_range BREAKS[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    qw_charset set = {0};
    if (!p->mode.dot_takes_all) QW_APPEND(&set, BREAKS, p->mode.wide ? 1 : QW_COUNT(BREAKS));
    qw_charset_invert(&set);
    return add_set(p, set);
}

/* --- Assertions --- */

static uint32_t add_dollar(parser *p) {
    uint32_t end = add_node(p, (qw_regex_node){QW_REGEX_END});
    if (!p->mode.wide) return end;
    uint32_t line_break = add_repeat(p, add_range(p, '\n', '\n'), 0, 1);
    uint32_t tail = add_pair(p, QW_REGEX_SEQUENCE, line_break, end);
    return add_node(p, (qw_regex_node){QW_REGEX_LOOKAHEAD, .last_child = tail});
}

/* A position with or without a word character on each side. Engines disagree on whether non-ASCII
 * characters are word characters, so the wide reading takes them for both and the narrow one for
 * neither. */
static uint32_t add_sides(parser *p, bool word_before, bool word_after) {
    uint32_t before = word_before ? QW_AFTER_WORD : QW_AFTER_START | QW_AFTER_OTHER_ASCII;
    if (p->mode.wide) before |= QW_AFTER_NON_ASCII;
    qw_charset word = {0};
    add_word_characters(&word);
    if (p->mode.wide == word_after) qw_charset_add(&word, 0x80, QW_LAST_CODE_POINT);
    qw_regex_kind look = word_after ? QW_REGEX_LOOKAHEAD : QW_REGEX_NEGATIVE_LOOKAHEAD;
    uint32_t after = add_node(p, (qw_regex_node){look, .last_child = add_set(p, word)});
    return add_pair(p, QW_REGEX_SEQUENCE, add_node(p, (qw_regex_node){QW_REGEX_AFTER, before}),
                    after);
}

/* \b if the sides differ, and otherwise \B. */
static uint32_t add_boundary(parser *p, bool sides_differ) {
    uint32_t after_word = add_sides(p, true, !sides_differ);
    return add_pair(p, QW_REGEX_CHOICE, after_word, add_sides(p, false, sides_differ));
}

/* --- Structure --- */

static uint32_t parse_choice(parser *p);

/* After the '('. Flags as in (?i) change the mode, and give an empty node. */
static uint32_t parse_group(parser *p) {
    mode outer = p->mode;
    qw_regex_kind kind = QW_REGEX_SEQUENCE;
    if (accept(p, "?<=") || accept(p, "?<!")) return fail(p, "lookbehind is not supported");
    if (accept(p, "?=")) {
        kind = QW_REGEX_LOOKAHEAD;
    } else if (accept(p, "?!")) {
        kind = QW_REGEX_NEGATIVE_LOOKAHEAD;
        p->mode.wide = !p->mode.wide;
    } else if (accept(p, "?<") || accept(p, "?P<")) {
        take_until(p, ">");
    } else if (accept(p, "?")) {
        while (peek(p) == 'i' || peek(p) == 's')
            *(qw_next_code_point(&p->rest) == 'i' ? &p->mode.ignores_case
                                                  : &p->mode.dot_takes_all) = true;
        if (accept(p, ")")) return add_node(p, (qw_regex_node){kind});
        if (!accept(p, ":")) return fail(p, "it has an unsupported group or flag after '(?'");
    }
    if (++p->depth > QW_MAX_REGEX_NESTING) return fail(p, "its groups nest more than 64 deep");
    uint32_t inner = parse_choice(p);
    p->depth--;
    p->mode = outer;
    if (!accept(p, ")")) return fail(p, "a '(' is not closed");
    return add_node(p, (qw_regex_node){kind, .last_child = inner});
}

static bool parse_count(parser *p, uint32_t *out) {
    size_t before = p->rest.size;
    size_t count = 0;
    while (peek(p) - (unsigned)'0' < 10)
        count = qw_min(count * 10 + qw_next_code_point(&p->rest) - '0', LONGEST_COUNT);
    if (p->rest.size < before) *out = (uint32_t)count;
    return p->rest.size < before;
}

/* Consumes nothing if there is no quantifier. A '{' that begins none is a plain character. */
static bool parse_quantifier(parser *p, uint32_t *least, uint32_t *most) {
    *least = peek(p) == '+';
    *most = peek(p) == '?' ? 1 : UINT32_MAX;
    if (accept(p, "*") || accept(p, "+") || accept(p, "?")) return true;
    qw_str start = p->rest;
    if (!accept(p, "{")) return false;
    bool has_least = parse_count(p, least);
    bool has_comma = accept(p, ",");
    if (has_comma)
        parse_count(p, most);
    else
        *most = *least;
    if (!(has_least || has_comma) || !accept(p, "}")) {
        p->rest = start;
        return false;
    }
    if (!has_least) fail(p, "engines disagree on {,n}; write {0,n}");
    if (*most < *least) fail(p, "a repeat's bounds are out of order");
    return true;
}

static uint32_t parse_atom(parser *p) {
    uint32_t least = 0;
    uint32_t most = 0;
    if (parse_quantifier(p, &least, &most)) return fail(p, "a repeat has nothing to repeat");
    if (accept(p, "(")) return parse_group(p);
    if (accept(p, "[")) return parse_class(p);
    if (accept(p, ".")) return add_dot(p);
    if (accept(p, "$")) return add_dollar(p);
    if (accept(p, "\\b")) return add_boundary(p, true);
    if (accept(p, "\\B")) return add_boundary(p, false);
    if (accept(p, "\\z") || accept(p, "\\Z")) return add_node(p, (qw_regex_node){QW_REGEX_END});
    if (accept(p, "^") || accept(p, "\\A"))
        return add_node(p, (qw_regex_node){QW_REGEX_AFTER, QW_AFTER_START});
    qw_charset set = {0};
    uint32_t code = parse_character(p, p->mode.wide, &set);
    if (code != CLASS_ESCAPE) qw_charset_add(&set, code, code);
    if (p->mode.ignores_case) add_other_cases(&set, p->mode.wide);
    return add_set(p, set);
}

static uint32_t parse_sequence(parser *p) {
    uint32_t sequence = add_node(p, (qw_regex_node){QW_REGEX_SEQUENCE});
    while (p->rest.size > 0 && peek(p) != '|' && peek(p) != ')') {
        uint32_t node = parse_atom(p);
        uint32_t least = 0;
        uint32_t most = 0;
        if (parse_quantifier(p, &least, &most)) {
            node = add_repeat(p, node, least, most);
            accept(p, "?"); /* A lazy repeat matches the same texts. */
        }
        add_child(p, sequence, node);
    }
    return sequence;
}

static uint32_t parse_choice(parser *p) {
    uint32_t choice = add_node(p, (qw_regex_node){QW_REGEX_CHOICE});
    do add_child(p, choice, parse_sequence(p));
    while (accept(p, "|"));
    return choice;
}

const char *qw_regex_parse(qw_str pattern, bool search, qw_regex_reading reading,
                           qw_work_budget *budget, qw_regex_tree *out) {
    *out = (qw_regex_tree){0};
    parser p = {pattern, out, budget, {.wide = reading == QW_WIDE}};
    add_node(&p, (qw_regex_node){QW_REGEX_SEQUENCE}); /* Node 0 stands for none. */
    uint32_t body = parse_choice(&p);
    if (p.rest.size > 0) fail(&p, "a ')' has no '('");
    if (search) {
        uint32_t skipped = add_repeat(&p, add_range(&p, 0, QW_LAST_CODE_POINT), 0, UINT32_MAX);
        out->root = add_pair(&p, QW_REGEX_SEQUENCE, skipped, body);
    } else {
        uint32_t end = add_node(&p, (qw_regex_node){QW_REGEX_END});
        out->root = add_pair(&p, QW_REGEX_SEQUENCE, body, end);
    }
    return p.error;
}

void qw_regex_tree_free(qw_regex_tree *tree) {
    for (size_t i = 0; i < tree->sets.count; i++) free(tree->sets.items[i].items);
    free(tree->sets.items);
    free(tree->nodes.items);
}
