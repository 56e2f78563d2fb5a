/* lookup.h: guesses how a text goes on from an earlier place where it ended alike. */
#pragma once
#include "base/common.h"

enum { QW_LONGEST_MATCH = 32 };

/* Starts zeroed. */
typedef struct {
    size_t source; /* The token that would come next. */
    size_t length; /* Of the text before it that equals the end; 0 without a match. */
} qw_match;

/* The latest of the longest matches of two tokens or more, unless `known` is as long. */
qw_match qw_find_match(const qw_token *tokens, size_t count, qw_match known);

/* A guess may run into the guess itself, as in a list. */
void qw_match_guess(qw_match match, const qw_token *tokens, size_t count, qw_token *out,
                    size_t wanted);
