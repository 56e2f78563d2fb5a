/* token_index.h: a vocabulary, arranged for finding every token that a matcher takes. It is
 * read-only once built, and so thread-safe.
 *
 * Nearly all tokens are plain: whole characters, none of which can end a string or a tag. Inside a
 * string, plain_mask.h decides on those without the matcher, which then tries only the others. */
#pragma once
#include "text/vocab.h"

/* A trie in depth-first order. */
typedef struct {
    uint32_t next;  /* The first node that is not below this one. */
    qw_token token; /* The one that ends here, or QW_NO_TOKEN. */
    uint16_t depth; /* Bytes before this one. */
    uint8_t byte;
} qw_trie_node;

typedef QW_ARRAY(qw_trie_node) qw_trie;

enum { QW_MAX_TOKEN_BYTES = 255 }; /* A longer token is in neither trie. */

typedef struct {
    qw_trie plain, others; /* Control tokens are in neither. */
    uint8_t *lengths;      /* Per token: its characters if it is plain, or else 0. */
    uint64_t *plain_bits;  /* A bit per token. */
    size_t longest_plain;
} qw_token_index;

qw_token_index *qw_token_index_create(const qw_vocab *vocab);
void qw_token_index_free(qw_token_index *index); /* Accepts NULL. */
