/* kv.h: the CPU's keys and values, in pages that are added as the sequence grows.
 *
 * Within a page each head's keys and values are binary16 matrices in matrix.h's float layout, so
 * attention runs on the same kernel as the weights: the keys have a row per position, and the
 * values a row per dimension. */
#pragma once
#include "base/memory.h"
#include "base/pool.h"
#include "model/matrix.h"
#include "model/shape.h"

enum { QW_PAGE_TOKENS = 256 };

typedef struct {
    size_t layers, heads, head_dim;
    QW_ARRAY(qw_half *) pages;
    QW_ARRAY(qw_pages) blocks; /* Each holds pages_per_block of them. */
    size_t pages_per_block;
} qw_kv;

qw_kv qw_kv_make(const qw_shape *shape, size_t layers);
QW_MUST_USE qw_status qw_kv_reserve(qw_kv *kv, size_t length, qw_error *err);
void qw_kv_release(qw_kv *kv, size_t length);
void qw_kv_free(qw_kv *kv);

static inline size_t qw_kv_capacity(const qw_kv *kv) {
    return kv->pages.count * QW_PAGE_TOKENS;
}

/* [position / 16][dimension][position % 16] */
static inline qw_half *qw_kv_keys(const qw_kv *kv, size_t page, size_t layer, size_t head) {
    return kv->pages.items[page] + (layer * kv->heads + head) * 2 * QW_PAGE_TOKENS * kv->head_dim;
}

/* [dimension / 16][position][dimension % 16] */
static inline qw_half *qw_kv_values(const qw_kv *kv, size_t page, size_t layer, size_t head) {
    return qw_kv_keys(kv, page, layer, head) + QW_PAGE_TOKENS * kv->head_dim;
}

void qw_kv_put(qw_kv *kv, size_t position, size_t layer, size_t head, const qw_half *key,
               const qw_half *value);

/* Rows in backend.h's layout. */
void qw_kv_export(qw_kv *kv, qw_pool *pool, size_t first, size_t count, qw_half *rows);
void qw_kv_import(qw_kv *kv, size_t first, size_t count, const qw_half *rows);
