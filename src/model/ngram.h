/* ngram.h: Qwen4's n-gram embedding. A token and the two before it are hashed to one row of a
 * table for each head. The table is far larger than any other tensor, so it stays in its file. */
#pragma once
#include "base/error.h"
#include "base/hash.h"
#include "base/pool.h"

enum {
    QW_NGRAM_ORDER = 3,
    QW_NGRAM_HEADS = 16, /* Half hash two tokens, and half three. */
    QW_MAX_NGRAM_WIDTH = 512,
    /* The layer's convolution has 4 taps that lie QW_NGRAM_ORDER tokens apart. */
    QW_NGRAM_HISTORY = 3 * QW_NGRAM_ORDER,
};

#define QW_DEFAULT_IMAGE_TOKEN 248056 /* For files that name none. */
#define QW_MAX_NGRAM_BASE ((size_t)1 << 32)

/* Head n reads row offsets[n] + hash % sizes[n]. */
typedef struct {
    uint64_t multipliers[QW_NGRAM_ORDER];
    uint64_t sizes[QW_NGRAM_HEADS], offsets[QW_NGRAM_HEADS];
} qw_ngram_hash;

typedef struct {
    size_t width;         /* Of a row; 0 if the model has no table. */
    size_t layer;         /* The embedding is added before this one. */
    qw_token end_token;   /* No n-gram reaches back past it. */
    qw_token image_token; /* Stands for every token of an image. */
    qw_ngram_hash hash;   /* Constants among the tensors take its place: see qw_table. */
} qw_ngram_shape;

/* The constants that config.json implies: heads of prime sizes from `base` on. */
qw_ngram_hash qw_ngram_hash_of(size_t vocab, size_t base, uint64_t seed);

/* Whether every head has a size and lies within a table of this many rows. */
bool qw_ngram_hash_fits(const qw_ngram_hash *hash, uint64_t rows);

/* One token's rows of the table. */
typedef struct {
    uint64_t of_head[QW_NGRAM_HEADS];
} qw_ngram_rows;

/* `tokens` has the token itself first, and then the one before it. */
qw_ngram_rows qw_ngram_rows_of(const qw_ngram_hash *hash, qw_token end_token,
                               const qw_token tokens[QW_NGRAM_ORDER]);

/* The table itself. It outlives the source that opened it. */
typedef struct qw_table qw_table;
struct qw_table {
    /* Starts to fetch a row from the disk, and does not wait. Thread-safe. May be NULL. */
    void (*prefetch)(const qw_table *table, uint64_t row);
    /* Fills out[width] with finite values. Thread-safe. */
    qw_status (*read)(const qw_table *table, uint64_t row, float *out, qw_error *err);
    /* Fails if a file has changed since `open`. May be NULL. */
    qw_status (*check)(const qw_table *table, qw_error *err);
    /* Sets `digest`, which may take a read of the whole table. May be NULL. */
    qw_status (*find_digest)(qw_table *table, qw_pool *pool, qw_progress progress, qw_error *err);
    void (*close)(qw_table *table);

    size_t width;
    size_t file_bytes;
    qw_ngram_hash hash;
    qw_digest digest; /* Of the rows. */
};

void qw_table_prefetch(const qw_table *table, qw_pool *pool, const qw_ngram_rows *rows,
                       size_t tokens);

/* Fills out[token][head][width], with tokens `stride` floats apart. */
QW_MUST_USE qw_status qw_table_gather(const qw_table *table, qw_pool *pool,
                                      const qw_ngram_rows *rows, size_t tokens, float *out,
                                      size_t stride, qw_error *err);
