/* key.h: a run of tokens as the bytes that checkpoints are matched by.
 *
 * Sampled tokens need not be the canonical ones for their text, so ids cannot be compared. A key
 * holds ordinary tokens as their bytes, and control tokens as an escape that no text produces. */
#pragma once
#include "base/buffer.h"
#include "base/memory.h"

typedef struct {
    /* The bytes of a token; *control says whether it is a control token. */
    qw_str (*piece)(const void *context, qw_token token, bool *control);
    const void *context;
    size_t vocab; /* Tokens are below this. */
} qw_spelling;

/* A place in a key, and the hash of all bytes before it. */
typedef struct {
    uint64_t offset, hash;
} qw_point;

typedef struct {
    qw_spelling spelling;
    qw_tokens tokens;
    qw_buf bytes;
    QW_ARRAY(qw_point) points; /* Before each token, and after the last. */
} qw_key;

/* The seed starts the hash, so that keys of different namespaces do not match. */
qw_key qw_key_make(qw_spelling spelling, uint64_t seed);
void qw_key_free(qw_key *key);
void qw_key_append(qw_key *key, const qw_token *tokens, size_t count);
void qw_key_truncate(qw_key *key, size_t tokens);

/* The number of whole tokens in the first `offset` bytes. */
size_t qw_key_tokens_within(const qw_key *key, size_t offset);
qw_point qw_key_point_at(const qw_key *key, size_t offset);
/* Whether the key starts with the bytes before the point, as far as their hash tells. */
bool qw_key_passes(const qw_key *key, qw_point point);

/* How many bytes agree between `other` and the key from `offset` on. */
size_t qw_key_agreement(const qw_key *key, size_t offset, const qw_key *other);
bool qw_key_starts_with(const qw_key *key, const qw_key *prefix);

/* Anchors are fixed offsets at which every checkpoint records its hash, so that the text nearest to
 * a prompt can be found without reading any. This gives the first one after `offset`. */
size_t qw_next_anchor(size_t offset);
size_t qw_anchors_between(size_t after, size_t up_to);
