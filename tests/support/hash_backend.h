/* hash_backend.h: a back end whose logits hash every byte of its KV and state. It takes
 * microseconds, and one wrong byte in a restore changes its answer. */
#pragma once
#include <stdatomic.h>

#include "backend/backend.h"
#include "store/key.h"

/* Ids 0 to 3 are "a", "b", "c" and a newline; the next 16 are all pairs of those, so most texts
 * have many tokenizations; the last is a control token that is spelled "a". */
enum { HASH_NEWLINE = 3, HASH_FIRST_PAIR = 4, HASH_CONTROL = 20, HASH_VOCAB = 21 };
enum { HASH_HIDDEN = 4 };

typedef struct {
    qw_backend base;
    qw_shape shape;
    uint64_t *rows, *state;
    uint64_t salt;        /* Stands for rounding: other salts write other bits. */
    atomic_uint token_us; /* How long a token takes. */
    atomic_size_t fed;    /* Tokens so far. */
    float rows_of_logits[QW_MAX_DRAFT][HASH_VOCAB];
    size_t listed_row;

    /* The MTP layer's rows and output are those of the model again, so a guess can check them. */
    uint64_t *mtp_rows, mtp_output[HASH_HIDDEN / 2];
    qw_token draft[QW_MAX_DRAFT];
    size_t draft_count;
} hash_backend;

hash_backend *hash_backend_open(void);
/* Allows drafts. The MTP layer is right three times in four. */
void hash_backend_add_drafts(hash_backend *backend, bool with_mtp);
qw_spelling hash_spelling(void);
