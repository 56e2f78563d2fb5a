/* vocab.h: the tokens and merges of a byte-level BPE. Read-only, and so thread-safe, once built. */
#pragma once
#include <stdatomic.h>

#include "base/buffer.h"
#include "base/memory.h"

typedef struct {
    uint32_t offset, size; /* In `text`. An id without a token has size 0. */
    bool control;          /* An added token: merges never produce it. */
} qw_piece;

typedef struct {
    qw_token left, right, result; /* `left` is QW_NO_TOKEN in a free slot. */
    uint32_t rank;
} qw_merge;

typedef struct {
    qw_buf text;
    qw_piece *pieces;
    size_t size;
    qw_tokens controls;
    bool starts_control[256];
    qw_token of_byte[256];

    /* Open-addressed tables whose sizes are powers of two. */
    qw_token *by_text;
    size_t by_text_size;
    qw_merge *merges;
    size_t merges_size, merge_count;
    bool takes_whole_words; /* A word that is a token is that token, whatever its merges give. */

    /* Per token, filled in on first use: whether BPE of its own bytes gives just that token. */
    atomic_uchar *reachable;
} qw_vocab;

/* For ids below `size`, and at most `max_merges` merges. */
void qw_vocab_init(qw_vocab *vocab, size_t size, size_t max_merges);
void qw_vocab_free(qw_vocab *vocab);

/* Each id is added once, with at least one byte. */
void qw_vocab_add(qw_vocab *vocab, qw_token id, qw_str bytes);
void qw_vocab_add_control(qw_vocab *vocab, qw_token id, qw_str text);

/* Adds the next merge by rank: bytes[0, split) with the rest. False if a token is unknown. */
QW_MUST_USE bool qw_vocab_add_merge(qw_vocab *vocab, qw_str bytes, size_t split);

/* Sets tiktoken's rule in place of listed merges: any two tokens that spell a third merge, and the
 * lowest id goes first. */
void qw_vocab_merge_by_ids(qw_vocab *vocab);

/* Empty for a token of an image. */
static inline qw_str qw_vocab_piece(const qw_vocab *vocab, qw_token id) {
    if (qw_token_is_image(id)) return QW_STR("");
    return (qw_str){vocab->text.data + vocab->pieces[id].offset, vocab->pieces[id].size};
}

/* These give QW_NO_TOKEN and NULL for what is absent. */
qw_token qw_vocab_find(const qw_vocab *vocab, qw_str bytes);
const qw_merge *qw_vocab_merge(const qw_vocab *vocab, qw_token left, qw_token right);
