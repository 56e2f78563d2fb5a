/* uniqueness.h: notices repeated items in a list with uniqueItems, and repeated keys in an object,
 * while the text is still being written.
 *
 * Each prefix of a string and each finished value leaves a fingerprint: a 64-bit hash of it and of
 * its path from the list. Neither spelling nor the order of keys changes a fingerprint. An item is
 * "in doubt" until it leaves one that no earlier item did, which proves that it is new. A collision
 * can only reject a new item, never accept a repeated one. */
#pragma once
#include "base/memory.h"

/* An open list or object. */
typedef struct {
    uint64_t identity;
    uint64_t member; /* The position of the current item, or the hash of the current key. */
    uint64_t digest; /* Of the finished members. */
    uint32_t outer;  /* In the store's `containers`. */
    uint8_t depth;
    bool is_unique;
    bool in_unique; /* It, or one around it, is a list with uniqueItems. */
} qw_container;

/* Part of a cursor, and copied with it. */
typedef struct {
    qw_container container;
    uint64_t text;   /* The hash of the string or key so far. */
    uint64_t doubts; /* A bit per depth whose current item is in doubt. */
    uint32_t log;    /* Its last fingerprint in the store's log, plus 1; or 0. */
    bool key_in_doubt;
} qw_uniqueness;

typedef struct {
    uint64_t fingerprint;
    uint32_t previous;
} qw_logged_fingerprint;

/* What cursors point into. It starts zeroed. Fingerprints go to the log, which can be rewound after
 * trying a token, and move to the set when they are committed. */
typedef struct {
    QW_ARRAY(qw_container) containers;
    QW_ARRAY(qw_logged_fingerprint) log;
    uint64_t *set; /* Open addressing; 0 is a free slot. */
    size_t set_size, set_capacity;
} qw_uniqueness_store;

typedef struct {
    uint32_t containers, log;
} qw_uniqueness_mark;

/* Documents that share a store need different seeds. */
qw_uniqueness qw_uniqueness_start(uint64_t seed);

void qw_uniqueness_open(qw_uniqueness_store *store, qw_uniqueness *u, bool is_unique);
/* Returns the hash of the list or object, for qw_uniqueness_end_value. */
uint64_t qw_uniqueness_close(const qw_uniqueness_store *store, qw_uniqueness *u, bool is_list);

void qw_uniqueness_begin_item(qw_uniqueness *u);
void qw_uniqueness_begin_string(qw_uniqueness *u);

/* `may_repeat` says that the key may be an undeclared one; the matcher counts the others itself. */
void qw_uniqueness_begin_key(qw_uniqueness *u, bool may_repeat);

/* These take a byte of the decoded text. A key stays in doubt while it `may_be_declared`. */
void qw_uniqueness_add_string_byte(qw_uniqueness_store *store, qw_uniqueness *u, uint8_t byte);
void qw_uniqueness_add_key_byte(qw_uniqueness_store *store, qw_uniqueness *u, uint8_t byte,
                                bool may_repeat, bool may_be_declared);

/* These return whether it repeats an earlier key, or an earlier item of a list with uniqueItems. */
bool qw_uniqueness_end_key(qw_uniqueness_store *store, qw_uniqueness *u, bool may_repeat);
bool qw_uniqueness_end_value(qw_uniqueness_store *store, qw_uniqueness *u, uint64_t hash);

static inline bool qw_uniqueness_in_doubt(const qw_uniqueness *u) {
    return u->doubts != 0 || u->key_in_doubt;
}

static inline qw_uniqueness_mark qw_uniqueness_mark_of(const qw_uniqueness_store *store) {
    return (qw_uniqueness_mark){(uint32_t)store->containers.count, (uint32_t)store->log.count};
}

static inline void qw_uniqueness_rewind(qw_uniqueness_store *store, qw_uniqueness_mark mark) {
    store->containers.count = mark.containers;
    store->log.count = mark.log;
}

/* Moves the fingerprints of these cursors to the set. Any other cursor becomes invalid. */
void qw_uniqueness_commit(qw_uniqueness_store *store, qw_uniqueness *const *all, size_t count);
void qw_uniqueness_store_free(qw_uniqueness_store *store);
