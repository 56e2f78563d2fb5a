#include "backend/cpu/kv.h"

#include <stdlib.h>

/* Blocks of at least this size lie mostly on huge pages, which makes a restore fault far less. */
#define MIN_BLOCK_BYTES (8 * QW_MIB)

static size_t page_halves(const qw_kv *kv) {
    return kv->layers * kv->heads * 2 * QW_PAGE_TOKENS * kv->head_dim;
}

qw_kv qw_kv_make(const qw_shape *shape, size_t layers) {
    qw_kv kv = {.layers = layers, .heads = shape->kv_heads, .head_dim = shape->head_dim};
    kv.pages_per_block =
        kv.layers ? qw_div_up(MIN_BLOCK_BYTES, page_halves(&kv) * sizeof(qw_half)) : 64;
    return kv;
}

qw_status qw_kv_reserve(qw_kv *kv, size_t length, qw_error *err) {
    while (qw_kv_capacity(kv) < length) {
        qw_pages block;
        QW_TRY(
            qw_pages_alloc(kv->pages_per_block * page_halves(kv) * sizeof(qw_half), &block, err));
        QW_PUSH(&kv->blocks, block);
        for (size_t i = 0; i < kv->pages_per_block; i++)
            QW_PUSH(&kv->pages, (qw_half *)block.data + i * page_halves(kv));
    }
    return QW_OK;
}

void qw_kv_release(qw_kv *kv, size_t length) {
    while (kv->blocks.count > qw_div_up(length, kv->pages_per_block * QW_PAGE_TOKENS))
        qw_pages_free(&kv->blocks.items[--kv->blocks.count]);
    kv->pages.count = kv->blocks.count * kv->pages_per_block;
}

void qw_kv_free(qw_kv *kv) {
    qw_kv_release(kv, 0);
    free(kv->blocks.items);
    free(kv->pages.items);
}

/* Where one position of one head lies. */
typedef struct {
    qw_half *key, *value;
} cell;

static cell cell_at(const qw_kv *kv, size_t position, size_t layer, size_t head) {
    size_t page = position / QW_PAGE_TOKENS;
    size_t at = position % QW_PAGE_TOKENS;
    size_t lane = at % QW_TILE_ROWS;
    return (cell){qw_kv_keys(kv, page, layer, head) + (at - lane) * kv->head_dim + lane,
                  qw_kv_values(kv, page, layer, head) + at * QW_TILE_ROWS};
}

typedef uint16_t eight __attribute__((vector_size(16), aligned(2), may_alias));

/* out[c][r] = in[r][c] for an 8 by 8 block. Three perfect shuffles transpose it. */
static inline void transpose_block(qw_half *out, size_t out_stride, const qw_half *in,
                                   size_t in_stride) {
    eight rows[8];
    for (size_t r = 0; r < 8; r++) rows[r] = *(const eight *)(in + r * in_stride);
    for (size_t round = 0; round < 3; round++) {
        eight next[8];
        for (size_t r = 0; r < 4; r++) {
            next[2 * r] = __builtin_shufflevector(rows[r], rows[r + 4], 0, 8, 1, 9, 2, 10, 3, 11);
            next[2 * r + 1] =
                __builtin_shufflevector(rows[r], rows[r + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        memcpy(rows, next, sizeof rows);
    }
    for (size_t r = 0; r < 8; r++) *(eight *)(out + r * out_stride) = rows[r];
}

/* A run of positions within one key tile, and the same run as exported rows. */
typedef struct {
    cell paged, flat;
    size_t count, row_stride, head_dim;
} run;

static inline void move(bool importing, qw_half *paged, qw_half *flat, size_t count) {
    memcpy(importing ? paged : flat, importing ? flat : paged, count * sizeof(qw_half));
}

static inline void move_run(bool importing, run r) {
    size_t t = 0;
    for (; t + 8 <= r.count; t += 8)
        for (size_t d = 0; d < r.head_dim; d += 8) {
            qw_half *paged = r.paged.key + d * QW_TILE_ROWS + t;
            qw_half *flat = r.flat.key + t * r.row_stride + d;
            if (importing)
                transpose_block(paged, QW_TILE_ROWS, flat, r.row_stride);
            else
                transpose_block(flat, r.row_stride, paged, QW_TILE_ROWS);
        }
    for (; t < r.count; t++)
        for (size_t d = 0; d < r.head_dim; d++)
            move(importing, r.paged.key + d * QW_TILE_ROWS + t, r.flat.key + t * r.row_stride + d,
                 1);
    for (size_t d = 0; d < r.head_dim; d += QW_TILE_ROWS)
        for (t = 0; t < r.count; t++)
            move(importing, r.paged.value + d * QW_PAGE_TOKENS + t * QW_TILE_ROWS,
                 r.flat.value + t * r.row_stride + d, QW_TILE_ROWS);
}

void qw_kv_put(qw_kv *kv, size_t position, size_t layer, size_t head, const qw_half *key,
               const qw_half *value) {
    cell flat = {(qw_half *)key, (qw_half *)value};
    move_run(true, (run){cell_at(kv, position, layer, head), flat, 1, 0, kv->head_dim});
}

typedef struct {
    qw_kv *kv;
    size_t first, count;
    qw_half *rows;
    bool importing;
} transfer;

static void transfer_head(void *context, size_t task, size_t thread) {
    const transfer *x = context;
    const qw_kv *kv = x->kv;
    size_t layer = task / kv->heads;
    size_t head = task % kv->heads;
    size_t width = kv->heads * kv->head_dim;
    run r = {.row_stride = kv->layers * 2 * width, .head_dim = kv->head_dim};
    for (size_t done = 0; done < x->count; done += r.count) {
        size_t position = x->first + done;
        r.count = qw_min(x->count - done, QW_TILE_ROWS - position % QW_TILE_ROWS);
        r.paged = cell_at(kv, position, layer, head);
        r.flat.key = x->rows + done * r.row_stride + layer * 2 * width + head * kv->head_dim;
        r.flat.value = r.flat.key + width;
        if (x->importing)
            move_run(true, r);
        else
            move_run(false, r);
    }
}

void qw_kv_export(qw_kv *kv, qw_pool *pool, size_t first, size_t count, qw_half *rows) {
    qw_pool_run(pool, kv->layers * kv->heads, transfer_head,
                &(transfer){kv, first, count, rows, false});
}

/* On one thread: a restore's reader needs a core of its own, and threads that fault on the same
 * huge page each clear a copy of it. */
void qw_kv_import(qw_kv *kv, size_t first, size_t count, const qw_half *rows) {
    for (size_t task = 0; task < kv->layers * kv->heads; task++)
        transfer_head(&(transfer){kv, first, count, (qw_half *)rows, true}, task, 0);
}
