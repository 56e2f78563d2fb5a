/* kv.h: one sequence's keys and values, in pages that are added as it grows. One thread owns them,
 * but any thread may export rows that the owner does not write or release meanwhile.
 *
 * Within a page each head's keys and values are binary16 matrices in matrix.h's float layout, so
 * attention runs on the same kernel as the weights. The keys' matrix has a row per token, and the
 * values' a row per dimension.
 *
 * At 8 bits a tile of keys is its codes, [dimension][token], and then its scales, [8][token]. The
 * values' codes lie as their 16-bit form does, and their scales follow as [token][8].
 *
 * With an indexer, a token reads few rows of a page, so a head is [token][key, value] instead. The
 * indexer's keys follow the last head. */
#pragma once
#include <pthread.h>

#include "backend/page_owners.h"
#include "base/memory.h"
#include "base/pool.h"
#include "model/matrix.h"
#include "model/shape.h"

enum { QW_PAGE_TOKENS = 256 };

typedef struct {
    size_t layers, heads, head_dim;
    size_t cell_halves;
    bool indexed, quantized;
    size_t pages_per_block;
    QW_ARRAY(qw_pages) blocks;
    qw_page_owners owners;     /* Of the blocks. */
    QW_ARRAY(qw_half *) pages; /* Pointers into the blocks. */
    pthread_mutex_t lock;      /* Held to change `pages`, and by other threads to read it. */
} qw_kv;

/* Memory is taken and returned in blocks of this many rows. */
size_t qw_kv_block_rows(const qw_shape *shape, size_t layers);

void qw_kv_init(qw_kv *kv, const qw_shape *shape, size_t layers);
QW_MUST_USE qw_status qw_kv_reserve(qw_kv *kv, size_t length, qw_error *err); /* All or nothing. */
void qw_kv_release(qw_kv *kv, size_t length);
void qw_kv_free(qw_kv *kv);

static inline size_t qw_kv_capacity(const qw_kv *kv) {
    return kv->pages.count * QW_PAGE_TOKENS;
}

static inline size_t qw_kv_head_offset(const qw_kv *kv, size_t layer, size_t head) {
    return (layer * kv->heads + head) * 2 * QW_PAGE_TOKENS * kv->cell_halves;
}

/* [token / 16][dimension][token % 16] */
static inline qw_half *qw_kv_keys(const qw_kv *kv, size_t page, size_t layer, size_t head) {
    return kv->pages.items[page] + qw_kv_head_offset(kv, layer, head);
}

/* [dimension / 16][token][dimension % 16] */
static inline qw_half *qw_kv_values(const qw_kv *kv, size_t page, size_t layer, size_t head) {
    return qw_kv_keys(kv, page, layer, head) + QW_PAGE_TOKENS * kv->cell_halves;
}

/* With an indexer: the row's key, and then its value. */
static inline qw_half *qw_kv_row(const qw_kv *kv, size_t row, size_t layer, size_t head) {
    return qw_kv_keys(kv, row / QW_PAGE_TOKENS, layer, head) +
           row % QW_PAGE_TOKENS * 2 * kv->cell_halves;
}

/* The tile of keys that begins with this block: [dimension][16 blocks]. */
const qw_half *qw_kv_block_keys(const qw_kv *kv, size_t block, size_t layer);

/* One layer's part of a row of the INDX plane. */
void qw_kv_put_index(qw_kv *kv, size_t row, size_t layer, const qw_half *key);
void qw_kv_get_index(const qw_kv *kv, size_t row, size_t layer, qw_half *key);

/* Takes the cells of kv_cell.h. */
void qw_kv_put(qw_kv *kv, size_t row, size_t layer, size_t head, const qw_half *key,
               const qw_half *value);

typedef struct {
    size_t first_row, rows;
    size_t first_layer, layers;
    bool of_index; /* The indexer's keys, and not attention's keys and values. */
} qw_kv_range;

/* `rows` has the layout of backend.h's planes. */
void qw_kv_export(qw_kv *kv, qw_kv_range range, qw_half *rows);
void qw_kv_import(qw_kv *kv, qw_kv_range range, const qw_half *rows);

/* These three are backend.h's share_rows, shared_rows and copy_rows. */
void qw_kv_share(qw_kv *to, qw_kv *from, size_t rows);
size_t qw_kv_shared_rows(const qw_kv *kv, const qw_kv *other);
void qw_kv_copy(qw_pool *pool, qw_kv *to, qw_kv *from, size_t rows);
