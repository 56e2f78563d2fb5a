#include "engine/lookup.h"

#include <stdlib.h>

enum { HASH_BITS = 15, MAX_TRIES = 24 };

/* The longer n-grams find a copy far back although its last pair of tokens is common. */
static const size_t NGRAM_SIZES[QW_NGRAM_SIZES] = {6, 2};

/* The head of the chain for the n-gram that ends before `source`. */
static uint32_t *chain_of(const qw_ngram_index *index, size_t which, const qw_token *tokens,
                          size_t source) {
    static const uint32_t FACTORS[] = {0x9e3779b1, 0x85ebca77, 0xc2b2ae3d,
                                       0x27d4eb2f, 0x165667b1, 0xd3a2646d};
    uint32_t hash = 0;
    for (size_t i = 0; i < NGRAM_SIZES[which]; i++)
        hash += (uint32_t)tokens[source - 1 - i] * FACTORS[i];
    return &index->latest[which << HASH_BITS | hash >> (32 - HASH_BITS)];
}

void qw_ngram_index_update(qw_ngram_index *index, const qw_token *tokens, size_t count) {
    if (!index->latest) index->latest = qw_alloc(QW_NGRAM_SIZES << HASH_BITS, sizeof(uint32_t));
    uint32_t *earlier = QW_RESERVE(&index->earlier, count * QW_NGRAM_SIZES);
    for (size_t which = 0; which < QW_NGRAM_SIZES; which++)
        for (size_t source = qw_max(index->earlier.count / QW_NGRAM_SIZES, NGRAM_SIZES[which]);
             source < count; source++) {
            uint32_t *head = chain_of(index, which, tokens, source);
            earlier[source * QW_NGRAM_SIZES + which] = *head;
            *head = (uint32_t)source;
        }
    index->earlier.count = count * QW_NGRAM_SIZES;
}

void qw_ngram_index_free(qw_ngram_index *index) {
    free(index->latest);
    free(index->earlier.items);
    *index = (qw_ngram_index){0};
}

static size_t common_ending(const qw_token *tokens, size_t source, size_t count) {
    size_t length = 0;
    while (length < qw_min(source, QW_LONGEST_MATCH) &&
           tokens[source - 1 - length] == tokens[count - 1 - length])
        length++;
    return length;
}

qw_match qw_find_match(qw_ngram_index *index, const qw_token *tokens, size_t count,
                       qw_match known) {
    qw_ngram_index_update(index, tokens, count);
    size_t enough = QW_LONGEST_MATCH;
    for (size_t which = 0; which < QW_NGRAM_SIZES; which++) {
        size_t source = count < NGRAM_SIZES[which] ? 0 : *chain_of(index, which, tokens, count);
        for (size_t tries = 0; source && tries < MAX_TRIES && known.length < enough; tries++) {
            size_t length = common_ending(tokens, source, count);
            if (length >= NGRAM_SIZES[which] && length > known.length)
                known = (qw_match){source, length};
            source = index->earlier.items[source * QW_NGRAM_SIZES + which];
        }
        enough = NGRAM_SIZES[which];
    }
    return known;
}

void qw_match_guess(qw_match match, const qw_token *tokens, size_t count, qw_token *out,
                    size_t wanted) {
    for (size_t i = 0, at = match.source; i < wanted; i++, at++) {
        out[i] = at < count ? tokens[at] : out[at - count];
        /* No reply holds an image, so the draft is wrong by here and any other token will do. */
        if (qw_token_is_image(out[i])) out[i] = tokens[count - 1];
    }
}
