/* json_matcher.h: follows JSON text through a grammar, a byte at a time. It takes a byte only if a
 * value that fits can still be completed.
 *
 * The text has one lexical reading, whatever the unions. So each open value has one list of frames,
 * one for every form that it may still fit, and nested unions add up rather than multiply.
 * Frames never change, so a cursor is copied to try a byte. */
#pragma once
#include "grammar/grammar.h"
#include "grammar/string_lexer.h"
#include "grammar/uniqueness.h"

enum { QW_MAX_SPACE = 64 }; /* Bytes in a row between tokens, with one line break at most. */

typedef struct {
    qw_form_id form;
    uint32_t count;     /* Items or properties so far. */
    uint32_t required;  /* Required properties so far. */
    uint32_t seen;      /* Where its bit per entry starts in `bits`; 0 before the first. */
    qw_range entries;   /* Those that the key or the literal may still become. */
    qw_rule_id awaited; /* For the member that comes next. */
    /* The form of strings that the string or the undeclared key must fit, and its automaton's
     * state. QW_LITERALS if the frame follows `entries`. */
    qw_form_id strings;
    qw_dfa_state state;
} qw_frame;

/* A list or an object that is waiting for one of its members to end. */
typedef struct {
    qw_range frames;
    uint32_t outer;
} qw_level;

/* What cursors point into. */
typedef struct {
    const qw_grammar *grammar;
    QW_ARRAY(qw_frame) frames;
    QW_ARRAY(qw_level) levels;
    QW_ARRAY(uint64_t) bits;
    qw_uniqueness_store fingerprints;
    uint64_t *stamps; /* A scratch set of forms: those whose stamp equals `stamp`. */
    uint64_t stamp;
    qw_buf escaped;
    size_t compacted; /* Its size after the last compaction. */
} qw_json_matcher;

/* Space may come in the phases up to QW_AFTER_VALUE. */
enum {
    QW_DEAD,
    QW_AT_VALUE,
    QW_AT_FIRST_ITEM,
    QW_AT_FIRST_KEY,
    QW_AT_NEXT_KEY,
    QW_AT_COLON,
    QW_AFTER_VALUE,
    QW_IN_JSON_KEY,
    QW_IN_JSON_STRING,
    QW_IN_JSON_SCALAR,
};

/* A position in the text. A zeroed cursor is dead: it takes nothing. */
typedef struct {
    qw_uniqueness uniqueness;
    qw_numeral numeral;
    qw_string_lexer lexer;
    qw_range frames;
    uint32_t outer;  /* The level around this value. */
    uint32_t offset; /* Bytes of this key or scalar so far. */
    uint32_t length; /* Whole characters of this key or string so far. */
    uint8_t phase, depth, space;
    bool broke_line;
    bool ordered;   /* Required properties come in the order of their declaration. */
    bool is_free;   /* The text may be one that the schema does not spell out. */
    bool is_listed; /* It may be one that the schema does. */
} qw_cursor;

/* Borrows the grammar, which is complete. */
void qw_json_matcher_init(qw_json_matcher *matcher, const qw_grammar *grammar);

/* `document` tells apart the documents that follow each other in one matcher. */
qw_cursor qw_cursor_start(qw_json_matcher *matcher, qw_rule_id rule, bool ordered, size_t document);

static inline bool qw_cursor_is_alive(const qw_cursor *cursor) {
    return cursor->phase != QW_DEAD;
}

/* These return false, and leave the cursor dead, if the text cannot go on so. */
bool qw_cursor_take(qw_json_matcher *matcher, qw_cursor *cursor, uint8_t byte);
bool qw_cursor_take_text(qw_json_matcher *matcher, qw_cursor *cursor, const char *text);
/* Takes a byte of a string's content, escaping it if need be. */
bool qw_cursor_take_content(qw_json_matcher *matcher, qw_cursor *cursor, uint8_t byte);
/* Ends a number or a keyword, and succeeds if a value has then just ended at this depth. */
bool qw_cursor_end_value(qw_json_matcher *matcher, qw_cursor *cursor, size_t depth);

/* Rewinding frees what was made since the mark. Cursors that moved since are then invalid. */
typedef struct {
    uint32_t frames, levels, bits;
    qw_uniqueness_mark fingerprints;
} qw_matcher_mark;

static inline qw_matcher_mark qw_json_matcher_mark(const qw_json_matcher *m) {
    return (qw_matcher_mark){(uint32_t)m->frames.count, (uint32_t)m->levels.count,
                             (uint32_t)m->bits.count, qw_uniqueness_mark_of(&m->fingerprints)};
}

static inline void qw_json_matcher_rewind(qw_json_matcher *m, qw_matcher_mark mark) {
    m->frames.count = mark.frames;
    m->levels.count = mark.levels;
    m->bits.count = mark.bits;
    qw_uniqueness_rewind(&m->fingerprints, mark.fingerprints);
}

enum { QW_MAX_KEPT_CURSORS = 3 };

/* Makes what these cursors took final, and now and then frees all that they do not need. Any other
 * cursor becomes invalid. */
void qw_json_matcher_commit(qw_json_matcher *matcher, qw_cursor *const *cursors, size_t count);
void qw_json_matcher_free(qw_json_matcher *matcher);
