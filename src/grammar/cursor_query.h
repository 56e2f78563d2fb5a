/* cursor_query.h: what may come next at a cursor, answered without moving it. */
#pragma once
#include "grammar/json_matcher.h"

static inline bool qw_cursor_is_in_text(const qw_cursor *cursor) {
    return cursor->phase == QW_IN_JSON_STRING || cursor->phase == QW_IN_JSON_KEY;
}

static inline qw_string_set qw_frame_strings(const qw_json_matcher *matcher,
                                             const qw_frame *frame) {
    return qw_form_strings(&matcher->grammar->forms.items[frame->strings]);
}

/* Writes up to 256 candidates for the next byte, and returns how many there are. Every value that
 * can follow has a spelling that starts with one of them. The cursor may refuse some. */
size_t qw_cursor_candidates(const qw_json_matcher *matcher, const qw_cursor *cursor, uint8_t *out);

/* A string or a key that has begun, and that the schema does not spell out. */
typedef struct {
    qw_string_set set;
    qw_dfa_state state;
    uint32_t length;
} qw_open_string;

typedef QW_ARRAY(qw_open_string) qw_open_strings;

/* Appends each way in which the cursor is inside such a string. Returns false, and appends nothing,
 * in the middle of a character or an escape. */
bool qw_cursor_open_strings(const qw_json_matcher *matcher, const qw_cursor *cursor,
                            qw_open_strings *out);

/* Whether its open strings alone decide which characters it takes. True if it is dead. */
bool qw_cursor_follows_open_strings(const qw_cursor *cursor);
