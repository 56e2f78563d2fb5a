/* hash_backend.h: a back end whose logits hash every byte of a sequence's KV and state. It takes
 * microseconds, and one wrong byte in a restore changes its answer. It asserts that its callers
 * keep to backend.h. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "backend/backend.h"
#include "store/store.h"

/* Ids 0 to 3 are "a", "b", "c" and a newline; the next 16 are all pairs of those, so most texts
 * have many tokenizations; the last is a control token that is spelled "a". */
enum { HASH_NEWLINE = 3, HASH_FIRST_PAIR = 4, HASH_CONTROL = 20, HASH_VOCAB = 21 };
enum { HASH_ROW_BYTES = 256, HASH_PAGE_ROWS = 64, HASH_MAX_ROWS = 32768 };

/* All zero is a back end with every ability but drafts. */
typedef struct {
    uint64_t salt;       /* Stands for rounding: another salt writes other bits. */
    size_t state_layers; /* Of 3 KiB, which is 12 rows; 0 for two. */
    size_t best_prefill; /* 0 for 32. */
    bool drafts, mtp;    /* The MTP layer is right three times in four. */
    bool phases_differ, no_chains, no_topk, no_concurrent_copies, no_sharing;
} hash_options;

typedef struct {
    qw_backend base;
    qw_backend_ops ops;
    qw_shape shape;
    hash_options options;
    pthread_t owner; /* The thread that opened the last sequence. */
    size_t calls;    /* Of `run` and `guess`, each of which drops all drafts. */

    /* For a test to set. */
    atomic_uint token_us;      /* How long a token takes. */
    atomic_size_t gate;        /* Unless it is 0, a run waits while `fed` is at least this. */
    atomic_size_t failing_row; /* Unless it is 0, a run fails if a sequence gets this long. */
    atomic_bool is_lost;       /* Every call fails with QW_DEVICE_LOST. */

    /* For a test to read. */
    atomic_size_t fed;               /* Tokens appended so far. */
    atomic_size_t prefill_runs;      /* Runs with a prefill span. */
    atomic_size_t most_replies;      /* The most decode spans in one run. */
    atomic_size_t loaded_bytes;      /* By `load`. */
    atomic_size_t bytes, most_bytes; /* That sequences take now, and took at most. */
    atomic_bool is_at_gate;
} hash_backend;

hash_backend *hash_backend_open(hash_options options);
qw_spelling hash_spelling(void);
