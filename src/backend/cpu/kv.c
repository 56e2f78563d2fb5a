#include "backend/cpu/kv.h"

#include <stdlib.h>

/* Blocks of at least this size lie mostly on huge pages, which makes a restore fault far less. */
#define MIN_BLOCK_BYTES (8 * QW_MIB)

size_t qw_kv_block_rows(const qw_shape *shape, size_t layers) {
    size_t row_bytes = qw_max(layers, 1) * qw_shape_layer_row_bytes(shape);
    return qw_round_up(qw_div_up(MIN_BLOCK_BYTES, row_bytes), QW_PAGE_TOKENS);
}

void qw_kv_init(qw_kv *kv, const qw_shape *shape, size_t layers) {
    *kv = (qw_kv){.layers = layers,
                  .heads = shape->kv_heads,
                  .head_dim = shape->head_dim,
                  .cell_halves = qw_shape_cell_halves(shape),
                  .quantized = shape->quantized_kv,
                  .indexed = shape->index_budget > 0,
                  .pages_per_block = qw_kv_block_rows(shape, layers) / QW_PAGE_TOKENS};
    pthread_mutex_init(&kv->lock, NULL);
}

/* A layer's index keys are its blocks' in tiles, and then the raw ones as [block][3][dimension]. */
static size_t index_offset(const qw_kv *kv, size_t layer) {
    return qw_kv_head_offset(kv, kv->layers, 0) +
           kv->indexed * layer * QW_PAGE_TOKENS * QW_INDEX_DIM;
}

static void append_block(qw_kv *kv, qw_pages block) {
    size_t page_halves = index_offset(kv, kv->layers);
    QW_PUSH(&kv->blocks, block);
    pthread_mutex_lock(&kv->lock);
    for (size_t i = 0; i < kv->pages_per_block; i++)
        QW_PUSH(&kv->pages, (qw_half *)block.data + i * page_halves);
    pthread_mutex_unlock(&kv->lock);
}

static qw_status add_block(qw_kv *kv, qw_error *err) {
    size_t halves = kv->pages_per_block * index_offset(kv, kv->layers);
    qw_pages block;
    QW_TRY(qw_pages_alloc(halves * sizeof(qw_half), &block, err));
    append_block(kv, block);
    return QW_OK;
}

void qw_kv_share(qw_kv *to, qw_kv *from, size_t rows) {
    size_t blocks = rows / QW_PAGE_TOKENS / from->pages_per_block;
    qw_page_owners_share(&to->owners, &from->owners, blocks);
    for (size_t i = 0; i < blocks; i++) append_block(to, from->blocks.items[i]);
}

size_t qw_kv_shared_rows(const qw_kv *kv, const qw_kv *other) {
    return qw_page_owners_shared(&kv->owners, other ? &other->owners : NULL) * kv->pages_per_block *
           QW_PAGE_TOKENS;
}

qw_status qw_kv_reserve(qw_kv *kv, size_t length, qw_error *err) {
    size_t before = qw_kv_capacity(kv);
    qw_status st = QW_OK;
    while (st == QW_OK && qw_kv_capacity(kv) < length) st = add_block(kv, err);
    if (st != QW_OK) qw_kv_release(kv, before);
    return st;
}

void qw_kv_release(qw_kv *kv, size_t length) {
    while (kv->blocks.count > qw_div_up(length, kv->pages_per_block * QW_PAGE_TOKENS))
        if (qw_page_owners_drop(&kv->owners, --kv->blocks.count))
            qw_pages_free(&kv->blocks.items[kv->blocks.count]);
    pthread_mutex_lock(&kv->lock);
    kv->pages.count = kv->blocks.count * kv->pages_per_block;
    pthread_mutex_unlock(&kv->lock);
}

void qw_kv_free(qw_kv *kv) {
    qw_kv_release(kv, 0);
    pthread_mutex_destroy(&kv->lock);
    free(kv->blocks.items);
    free((void *)kv->pages.items);
}

/* Where a key and a value of one head start. */
typedef struct {
    qw_half *key, *value;
} pair;

/* A run of tokens within one key tile, and the same run in a plane's layout. */
typedef struct {
    pair paged; /* The tile, and the page's values. */
    pair flat;
    size_t first; /* In the page. */
    size_t count, row_stride, head_dim;
} run;

static pair pair_in(const qw_kv *kv, qw_half *page, size_t row, size_t layer, size_t head) {
    qw_half *keys = page + qw_kv_head_offset(kv, layer, head);
    size_t tile = row % QW_PAGE_TOKENS / QW_TILE_ROWS;
    return (pair){keys + tile * QW_TILE_ROWS * kv->cell_halves,
                  keys + QW_PAGE_TOKENS * kv->cell_halves};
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

typedef uint8_t sixteen __attribute__((vector_size(16), aligned(1), may_alias));

/* Likewise for 16 by 16 bytes, with strides in bytes. */
static inline void transpose_bytes(uint8_t *out, size_t out_stride, const uint8_t *in,
                                   size_t in_stride) {
    sixteen rows[16];
    for (size_t r = 0; r < 16; r++) rows[r] = *(const sixteen *)(in + r * in_stride);
    for (size_t round = 0; round < 4; round++) {
        sixteen next[16];
        for (size_t r = 0; r < 8; r++) {
            next[2 * r] = __builtin_shufflevector(rows[r], rows[r + 8], 0, 16, 1, 17, 2, 18, 3, 19,
                                                  4, 20, 5, 21, 6, 22, 7, 23);
            next[2 * r + 1] = __builtin_shufflevector(rows[r], rows[r + 8], 8, 24, 9, 25, 10, 26,
                                                      11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        memcpy(rows, next, sizeof rows);
    }
    for (size_t r = 0; r < 16; r++) *(sixteen *)(out + r * out_stride) = rows[r];
}

static inline void move(bool importing, qw_half *paged, qw_half *flat, size_t count) {
    memcpy(importing ? paged : flat, importing ? flat : paged, count * sizeof(qw_half));
}

/* Columns `first` to `end` of the keys, in units of two bytes. */
static inline void move_key_halves(bool importing, run r, size_t first, size_t end) {
    qw_half *tile = r.paged.key + r.first % QW_TILE_ROWS;
    size_t t = 0;
    for (; t + 8 <= r.count; t += 8)
        for (size_t d = first; d < end; d += 8) {
            qw_half *paged = tile + d * QW_TILE_ROWS + t;
            qw_half *flat = r.flat.key + t * r.row_stride + d;
            if (importing)
                transpose_block(paged, QW_TILE_ROWS, flat, r.row_stride);
            else
                transpose_block(flat, r.row_stride, paged, QW_TILE_ROWS);
        }
    for (; t < r.count; t++)
        for (size_t d = first; d < end; d++)
            move(importing, tile + d * QW_TILE_ROWS + t, r.flat.key + t * r.row_stride + d, 1);
}

static inline void move_key_codes(bool importing, run r) {
    uint8_t *tile = (uint8_t *)r.paged.key + r.first % QW_TILE_ROWS;
    uint8_t *flat = (uint8_t *)r.flat.key;
    size_t stride = r.row_stride * sizeof(qw_half);
    bool is_whole = r.count == QW_TILE_ROWS;
    for (size_t d = 0; is_whole && d < r.head_dim; d += 16)
        if (importing)
            transpose_bytes(tile + d * QW_TILE_ROWS, QW_TILE_ROWS, flat + d, stride);
        else
            transpose_bytes(flat + d, stride, tile + d * QW_TILE_ROWS, QW_TILE_ROWS);
    for (size_t t = 0; !is_whole && t < r.count; t++, tile++, flat += stride)
        for (size_t d = 0; d < r.head_dim; d++)
            if (importing)
                tile[d * QW_TILE_ROWS] = flat[d];
            else
                flat[d] = tile[d * QW_TILE_ROWS];
}

/* A value lies in pieces of `piece` halves, one in each tile. */
static inline void move_values(bool importing, run r, size_t halves, size_t piece) {
    for (size_t d = 0; d < halves; d += piece)
        for (size_t t = 0; t < r.count; t++)
            move(importing, r.paged.value + d * QW_PAGE_TOKENS + (r.first + t) * piece,
                 r.flat.value + t * r.row_stride + d, piece);
}

/* Each call is inlined with a constant direction. */
static inline void move_run(const qw_kv *kv, bool importing, run r) {
    move_key_halves(importing, r, kv->quantized ? kv->head_dim / 2 : 0, kv->cell_halves);
    if (kv->quantized) {
        move_key_codes(importing, r);
        move_values(importing, r, kv->cell_halves, QW_TILE_ROWS / 2);
    } else {
        move_values(importing, r, kv->cell_halves, QW_TILE_ROWS);
    }
}

static void move_index(const qw_kv *kv, qw_half *page, size_t row, size_t layer, qw_half *flat,
                       bool importing) {
    qw_half *keys = page + index_offset(kv, layer);
    size_t block = row % QW_PAGE_TOKENS / QW_INDEX_BLOCK;
    size_t within = row % QW_INDEX_BLOCK;
    if (within + 1 < QW_INDEX_BLOCK) {
        size_t raw = QW_PAGE_TOKENS / QW_INDEX_BLOCK + block * (QW_INDEX_BLOCK - 1) + within;
        move(importing, keys + raw * QW_INDEX_DIM, flat, QW_INDEX_DIM);
        return;
    }
    size_t lane = block % QW_TILE_ROWS;
    keys += (block - lane) * QW_INDEX_DIM + lane;
    for (size_t d = 0; d < QW_INDEX_DIM; d++) move(importing, keys + d * QW_TILE_ROWS, flat + d, 1);
}

const qw_half *qw_kv_block_keys(const qw_kv *kv, size_t block, size_t layer) {
    size_t page_blocks = QW_PAGE_TOKENS / QW_INDEX_BLOCK;
    return kv->pages.items[block / page_blocks] + index_offset(kv, layer) +
           block % page_blocks * QW_INDEX_DIM;
}

void qw_kv_put_index(qw_kv *kv, size_t row, size_t layer, const qw_half *key) {
    move_index(kv, kv->pages.items[row / QW_PAGE_TOKENS], row, layer, (qw_half *)key, true);
}

void qw_kv_get_index(const qw_kv *kv, size_t row, size_t layer, qw_half *key) {
    move_index(kv, kv->pages.items[row / QW_PAGE_TOKENS], row, layer, key, false);
}

static size_t row_halves(const qw_kv *kv, qw_kv_range range) {
    return range.layers * (range.of_index ? QW_INDEX_DIM : 2 * kv->heads * kv->cell_halves);
}

static void transfer_indexed_page(const qw_kv *kv, qw_half *page, qw_kv_range range, qw_half *flat,
                                  bool importing) {
    size_t dim = kv->cell_halves;
    for (size_t i = 0; i < range.rows * range.layers; i++) {
        size_t row = (range.first_row + i / range.layers) % QW_PAGE_TOKENS;
        size_t layer = range.first_layer + i % range.layers;
        if (range.of_index) move_index(kv, page, row, layer, flat, importing);
        for (size_t head = 0; !range.of_index && head < kv->heads; head++) {
            qw_half *paged = page + qw_kv_head_offset(kv, layer, head) + row * 2 * dim;
            move(importing, paged, flat + head * dim, dim);
            move(importing, paged + dim, flat + (kv->heads + head) * dim, dim);
        }
        flat += row_halves(kv, range) / range.layers;
    }
}

void qw_kv_put(qw_kv *kv, size_t row, size_t layer, size_t head, const qw_half *key,
               const qw_half *value) {
    if (kv->indexed) {
        qw_half *out = qw_kv_row(kv, row, layer, head);
        memcpy(out, key, kv->cell_halves * sizeof *key);
        memcpy(out + kv->cell_halves, value, kv->cell_halves * sizeof *value);
        return;
    }
    pair paged = pair_in(kv, kv->pages.items[row / QW_PAGE_TOKENS], row, layer, head);
    pair flat = {(qw_half *)key, (qw_half *)value};
    move_run(kv, true, (run){paged, flat, row % QW_PAGE_TOKENS, 1, 0, kv->head_dim});
}

/* The range lies within one page. */
static void transfer_page(qw_kv *kv, qw_kv_range range, qw_half *rows, bool importing) {
    pthread_mutex_lock(&kv->lock);
    assert(range.first_row < qw_kv_capacity(kv));
    qw_half *page = kv->pages.items[range.first_row / QW_PAGE_TOKENS];
    pthread_mutex_unlock(&kv->lock);
    if (kv->indexed) {
        transfer_indexed_page(kv, page, range, rows, importing);
        return;
    }
    size_t width = kv->heads * kv->cell_halves;
    run r = {.row_stride = range.layers * 2 * width, .head_dim = kv->head_dim};
    for (size_t i = 0; i < range.layers * kv->heads; i++) {
        size_t layer = i / kv->heads;
        size_t head = i % kv->heads;
        for (size_t done = 0; done < range.rows; done += r.count) {
            size_t row = range.first_row + done;
            r.count = qw_min(range.rows - done, QW_TILE_ROWS - row % QW_TILE_ROWS);
            r.first = row % QW_PAGE_TOKENS;
            r.paged = pair_in(kv, page, row, range.first_layer + layer, head);
            r.flat.key = rows + done * r.row_stride + layer * 2 * width + head * kv->cell_halves;
            r.flat.value = r.flat.key + width;
            if (importing)
                move_run(kv, true, r);
            else
                move_run(kv, false, r);
        }
    }
}

static void transfer(qw_kv *kv, qw_kv_range range, qw_half *rows, bool importing) {
    qw_kv_range part = range;
    for (size_t done = 0; done < range.rows; done += part.rows) {
        part.first_row = range.first_row + done;
        part.rows = qw_min(range.rows - done, QW_PAGE_TOKENS - part.first_row % QW_PAGE_TOKENS);
        transfer_page(kv, part, rows + done * row_halves(kv, range), importing);
    }
}

void qw_kv_export(qw_kv *kv, qw_kv_range range, qw_half *rows) {
    transfer(kv, range, rows, false);
}

void qw_kv_import(qw_kv *kv, qw_kv_range range, const qw_half *rows) {
    transfer(kv, range, (qw_half *)rows, true);
}

typedef struct {
    const qw_kv *to, *from;
} page_copy;

static void copy_page(void *context, size_t page, size_t thread) {
    const page_copy *copy = context;
    if (copy->to->pages.items[page] == copy->from->pages.items[page]) return;
    memcpy(copy->to->pages.items[page], copy->from->pages.items[page],
           index_offset(copy->from, copy->from->layers) * sizeof(qw_half));
}

void qw_kv_copy(qw_pool *pool, qw_kv *to, qw_kv *from, size_t rows) {
    qw_pool_run(pool, rows / QW_PAGE_TOKENS, copy_page, &(page_copy){to, from});
    /* The last page's other rows must stay as they are. */
    qw_kv_range rest = {rows - rows % QW_PAGE_TOKENS, rows % QW_PAGE_TOKENS, 0, 1};
    qw_half *buffer = qw_alloc(rest.rows * 2 * from->heads * from->head_dim, sizeof *buffer);
    for (size_t i = 0; i < from->layers * (1 + from->indexed); i++) {
        rest.first_layer = i % from->layers;
        rest.of_index = i >= from->layers;
        qw_kv_export(from, rest, buffer);
        qw_kv_import(to, rest, buffer);
    }
    free(buffer);
}
