/* lookup.h: guesses how a text goes on from an earlier place where it ended alike. */
#pragma once
#include "base/memory.h"

enum { QW_LONGEST_MATCH = 32, QW_NGRAM_SIZES = 2 };

/* Starts zeroed. */
typedef struct {
    size_t source; /* The token that would come next. */
    size_t length; /* Of the text before it that equals the end; 0 without a match. */
} qw_match;

/* Hash chains over the n-grams of a text that only grows, as in LZ77. Starts zeroed. */
typedef struct {
    uint32_t *latest;           /* [n-gram size][hash]: the source after the latest, or 0. */
    QW_ARRAY(uint32_t) earlier; /* [source][n-gram size]: the one before it with the same hash. */
} qw_ngram_index;

/* Adds the tokens that are new since the last call. */
void qw_ngram_index_update(qw_ngram_index *index, const qw_token *tokens, size_t count);
void qw_ngram_index_free(qw_ngram_index *index);

/* Updates the index, and returns the latest of the longest matches of two tokens or more, unless
 * `known` is as long. It tries a fixed number of places, the latest first, so that its time does
 * not grow with the text. */
qw_match qw_find_match(qw_ngram_index *index, const qw_token *tokens, size_t count, qw_match known);

/* A guess may run into the guess itself, as in a list. */
void qw_match_guess(qw_match match, const qw_token *tokens, size_t count, qw_token *out,
                    size_t wanted);
