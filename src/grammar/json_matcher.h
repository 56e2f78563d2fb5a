/* json_matcher.h: follows JSON text through a grammar, a byte at a time. It takes a byte only if a
 * value that fits can still be completed.
 *
 * The text has one lexical reading, whatever the unions. So each open value has one list of frames,
 * one for every form that it may still fit, and nested unions add up rather than multiply.
 * Frames never change, so a cursor is copied to try a byte. */
#pragma once
#include "grammar/grammar.h"

enum { QW_MAX_SPACE = 64 }; /* Bytes in a row between tokens, with one line break at most. */

typedef struct {
    uint32_t form;
    uint32_t count;     /* Items, or required properties, so far. */
    uint32_t seen;      /* Where its bit per property starts in `bits`; 0 before the first. */
    qw_range words;     /* Those that the key or the literal may still become. */
    qw_rule_id awaited; /* For the member that comes next. */
} qw_frame;

/* A value that is waiting for one of its members to end. */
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
    uint64_t *stamps; /* Per form: whether it is in the set that `stamp` stands for. */
    uint64_t stamp;
    qw_buf escaped;
    size_t compacted; /* Its size after the last compaction. */
} qw_json_matcher;

/* A zeroed cursor is dead: it takes nothing. */
typedef struct {
    qw_numeral numeral;
    qw_range frames;
    uint32_t outer;        /* The level around this value. */
    uint32_t offset;       /* Bytes of this key or scalar so far. */
    uint32_t length, room; /* Characters of this string so far, and the most that any form takes. */
    uint16_t unit;         /* Of a \u escape. */
    uint8_t phase, depth, space;
    uint8_t lexer;
    uint8_t missing, low, high; /* Within a character: the bytes to come, the next's range. */
    bool broke_line;
    bool ordered;   /* Required properties come in the order of their declaration. */
    bool is_free;   /* The text may be one that the schema does not spell out. */
    bool is_listed; /* It may be one that the schema does. */
} qw_cursor;

/* Borrows the grammar, which is complete. */
void qw_json_matcher_init(qw_json_matcher *matcher, const qw_grammar *grammar);

qw_cursor qw_cursor_start(qw_json_matcher *matcher, qw_rule_id rule, bool ordered);

static inline bool qw_cursor_is_alive(const qw_cursor *cursor) {
    return cursor->phase != 0;
}

/* These return false, and leave the cursor dead, if the text cannot go on so. */
bool qw_cursor_take(qw_json_matcher *matcher, qw_cursor *cursor, uint8_t byte);
bool qw_cursor_take_text(qw_json_matcher *matcher, qw_cursor *cursor, const char *text);
/* Takes a byte of a string's content, escaping it if need be. */
bool qw_cursor_take_content(qw_json_matcher *matcher, qw_cursor *cursor, uint8_t byte);
/* Ends a number or a keyword, and succeeds if a value has then just ended at this depth. */
bool qw_cursor_end_value(qw_json_matcher *matcher, qw_cursor *cursor, size_t depth);

/* How many characters of any kind a string can take now. */
uint32_t qw_cursor_room(const qw_cursor *cursor);
/* From here on the string may only be one that the schema spells out. */
void qw_cursor_drop_room(qw_cursor *cursor);

/* Rewinding frees what was made since the mark. Cursors that moved since are then invalid. */
typedef struct {
    size_t frames, levels, bits;
} qw_matcher_mark;

static inline qw_matcher_mark qw_json_matcher_mark(const qw_json_matcher *m) {
    return (qw_matcher_mark){m->frames.count, m->levels.count, m->bits.count};
}

static inline void qw_json_matcher_rewind(qw_json_matcher *m, qw_matcher_mark mark) {
    m->frames.count = mark.frames;
    m->levels.count = mark.levels;
    m->bits.count = mark.bits;
}

/* Now and then frees all that these cursors do not need. Any others become invalid. */
void qw_json_matcher_compact(qw_json_matcher *matcher, qw_cursor *const *cursors, size_t count);
void qw_json_matcher_free(qw_json_matcher *matcher);
