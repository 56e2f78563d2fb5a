/* bpe.h: byte-pair merging of one word, with bounded working memory however long the word is. */
#pragma once
#include "text/vocab.h"

/* Working memory for one thread. Set `vocab`, zero the rest. */
typedef struct {
    const qw_vocab *vocab;
    QW_ARRAY(struct qw_symbol) symbols;
    QW_ARRAY(uint64_t) heap;
} qw_bpe;

/* Appends the word's tokens; bytes that have no token are dropped. May stop early once out holds
 * more than max_tokens. */
void qw_bpe_encode(qw_bpe *bpe, qw_str word, size_t max_tokens, qw_tokens *out);
void qw_bpe_free(qw_bpe *bpe);
