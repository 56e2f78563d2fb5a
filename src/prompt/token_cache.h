/* token_cache.h: an LRU cache from text to its tokens. A follow-up repeats its whole conversation,
 * so only its new messages need the tokenizer, however many conversations alternate. A hit gives
 * exactly what the tokenizer would. Thread-safe. */
#pragma once
#include "text/tokenizer.h"

typedef struct qw_token_cache qw_token_cache;

/* Borrows the tokenizer. max_bytes counts texts, tokens and bookkeeping. */
qw_token_cache *qw_token_cache_create(const qw_tokenizer *tokenizer, size_t max_bytes);
void qw_token_cache_free(qw_token_cache *cache);

/* Like qw_tokenizer_encode, without `parse_control`. Text from an earlier epoch than the cache's is
 * not stored. */
QW_MUST_USE qw_status qw_token_cache_encode(qw_token_cache *cache, uint64_t epoch, qw_str text,
                                            qw_encoding how, qw_tokens *out, qw_error *err);

/* Empties the cache if `epoch` is later than its own. */
void qw_token_cache_advance(qw_token_cache *cache, uint64_t epoch);

typedef struct {
    size_t held_bytes;
    size_t encoded_bytes; /* Text that missed the cache, since it was created. */
} qw_token_cache_stats;

qw_token_cache_stats qw_token_cache_get_stats(qw_token_cache *cache);
