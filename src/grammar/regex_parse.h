/* regex_parse.h: ECMA-262 regular expressions to syntax trees.
 *
 * Clients validate with other engines, which disagree on details: \w and \d take non-ASCII
 * characters in Python and Rust, and $ matches before a final line break in Python. So a pattern
 * has two readings. The narrow one matches a text only if all of these engines do, and the wide one
 * matches it if any might. */
#pragma once
#include "grammar/charset.h"

typedef enum { QW_NARROW, QW_WIDE } qw_regex_reading;

enum { QW_MAX_REGEX_NESTING = 64 };

typedef enum {
    QW_REGEX_CHARACTER, /* One of the set `value`. */
    QW_REGEX_SEQUENCE,
    QW_REGEX_CHOICE,
    QW_REGEX_REPEAT,
    QW_REGEX_LOOKAHEAD,
    QW_REGEX_NEGATIVE_LOOKAHEAD,
    QW_REGEX_END,
    QW_REGEX_AFTER, /* Matches no text, where what came before is among the bits of `value`. */
} qw_regex_kind;

enum { QW_AFTER_START = 1, QW_AFTER_WORD = 2, QW_AFTER_OTHER_ASCII = 4, QW_AFTER_NON_ASCII = 8 };

typedef struct {
    qw_regex_kind kind;
    uint32_t value;
    uint32_t least, most;          /* Of a repeat. `most` may be UINT32_MAX. */
    uint32_t last_child, previous; /* Children are linked from last to first. 0 is none. */
} qw_regex_node;

typedef struct {
    QW_ARRAY(qw_regex_node) nodes;
    QW_ARRAY(qw_charset) sets; /* Normalized. */
    uint32_t root;             /* Matches from the start of the text. */
} qw_regex_tree;

/* With `search` the pattern may match anywhere in the text. Returns NULL, or a static message that
 * says what is wrong. Free the tree in both cases. */
const char *qw_regex_parse(qw_str pattern, bool search, qw_regex_reading reading,
                           qw_work_budget *budget, qw_regex_tree *out);
void qw_regex_tree_free(qw_regex_tree *tree);

static inline bool qw_is_word_character(uint32_t code) {
    return code == '_' || code - '0' < 10 || (code | 0x20) - 'a' < 26;
}
