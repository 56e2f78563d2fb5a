/* plain_mask.h: which plain tokens (token_index.h) can go on an open string. It needs only the
 * string's automaton and length bounds, which is much faster than running the matcher. */
#pragma once
#include "grammar/cursor_query.h"
#include "grammar/token_index.h"

enum { QW_CACHED_MASKS = 16 };

/* Starts zeroed but for `index` and `words`. A pattern such as [^/]+ stays in one state for many
 * tokens, so the latest masks of automata are kept. */
typedef struct {
    const qw_token_index *index;
    size_t words; /* Of 64 bits, in a mask. */
    struct {
        qw_open_string key;
        uint64_t *bits;
    } cache[QW_CACHED_MASKS];
    size_t next_victim;
} qw_plain_masks;

/* How many characters of any kind one of the strings has room for. */
size_t qw_open_strings_room(const qw_open_strings *strings);

/* Whether one of them takes ordinary words, and so a large share of a vocabulary. */
bool qw_open_strings_take_words(const qw_open_strings *strings);

/* Sets `bits` to the plain tokens that can go on any of the strings. */
void qw_plain_masks_fill(qw_plain_masks *masks, const qw_open_strings *strings, uint64_t *bits);
void qw_plain_masks_free(qw_plain_masks *masks);
