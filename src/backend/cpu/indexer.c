/* Qwen4's indexer: it keeps a key for each block of tokens, and picks the rows that a token attends
 * to. */
#include <math.h>

#include "backend/cpu/cpu.h"

enum {
    TASK_TILES = 32, /* Of 16 blocks each. */
    DIGIT_BITS = 11,
};

size_t qw_cpu_index_scratch(void) {
    return (size_t)QW_CPU_INDEX_TOKENS * QW_INDEX_HEADS * QW_TILE_ROWS;
}

/* The block's last raw key is rounded like the three before it, which come from their rows. */
static void finish_block(const qw_indexing *x, size_t block, const qw_half *last) {
    const qw_shape *s = x->cpu->base.shape;
    size_t first = block * QW_INDEX_BLOCK;
    float key[QW_INDEX_DIM] = {0};
    for (size_t t = 0; t < QW_INDEX_BLOCK; t++) {
        qw_half earlier[QW_INDEX_DIM];
        bool is_last = t + 1 == QW_INDEX_BLOCK;
        if (!is_last) qw_kv_get_index(&x->seq->kv, first + t, x->index, earlier);
        for (size_t i = 0; i < QW_INDEX_DIM; i++)
            key[i] += qw_half_to_float(is_last ? last[i] : earlier[i]) / (float)QW_INDEX_BLOCK;
    }
    x->cpu->kernels->normalize(key, key, x->weights->index_key_norm, QW_INDEX_DIM, QW_INDEX_DIM,
                               s->norm_eps, 1);
    size_t pairs = s->rotary_dim / 2;
    float rotation[QW_INDEX_DIM];
    for (size_t j = 0; j < pairs; j++) {
        double angle = qw_logged_position(&x->seq->log.rows[first], j) * qw_shape_rope_freq(s, j);
        rotation[j] = (float)cos(angle);
        rotation[pairs + j] = (float)sin(angle);
    }
    qw_rotate(key, rotation, pairs);
    qw_half narrow[QW_INDEX_DIM];
    for (size_t i = 0; i < QW_INDEX_DIM; i++) narrow[i] = qw_half_from_float(key[i]);
    qw_kv_put_index(&x->seq->kv, first + QW_INDEX_BLOCK - 1, x->index, narrow);
}

static void store_block(void *context, size_t task, size_t thread) {
    const qw_indexing *x = context;
    size_t block = x->kv_row / QW_INDEX_BLOCK + task;
    size_t end = qw_min((block + 1) * QW_INDEX_BLOCK, x->kv_row + x->tokens);
    for (size_t row = qw_max(block * QW_INDEX_BLOCK, x->kv_row); row < end; row++) {
        const float *key = qw_row(x->cpu->projected, x->pass_token + row - x->kv_row) + x->key_col;
        qw_half narrow[QW_INDEX_DIM];
        for (size_t i = 0; i < QW_INDEX_DIM; i++) narrow[i] = qw_half_from_float(key[i]);
        if ((row + 1) % QW_INDEX_BLOCK == 0)
            finish_block(x, block, narrow);
        else
            qw_kv_put_index(&x->seq->kv, row, x->index, narrow);
    }
}

void qw_cpu_store_index_keys(qw_indexing x) {
    qw_pool_run(x.cpu->pool, qw_div_up(x.kv_row % QW_INDEX_BLOCK + x.tokens, QW_INDEX_BLOCK),
                store_block, &x);
}

static size_t whole_blocks(const qw_indexing *x, size_t token) {
    return (x->kv_row + token + 1) / QW_INDEX_BLOCK;
}

static uint32_t *ranks_of(const qw_indexing *x, size_t token) {
    return x->cpu->choices.ranks + token * x->cpu->choices.rank_stride;
}

static void prepare_queries(const qw_indexing *x) {
    const qw_cpu *cpu = x->cpu;
    for (size_t i = 0; i < x->tokens * QW_INDEX_HEADS; i++) {
        size_t token = x->pass_token + i / QW_INDEX_HEADS;
        float *query = cpu->choices.queries + i * QW_INDEX_DIM;
        const float *raw = qw_row(cpu->projected, token) + x->key_col + QW_INDEX_DIM +
                           i % QW_INDEX_HEADS * QW_INDEX_DIM;
        cpu->kernels->normalize(query, raw, x->weights->index_query_norm, QW_INDEX_DIM,
                                QW_INDEX_DIM, cpu->base.shape->norm_eps, 1);
        qw_rotate(query, qw_row(cpu->rotation, token), cpu->base.shape->rotary_dim / 2);
    }
}

/* No score is negative, so their bits are in order. A rank is those plus 1, which leaves 0 for the
 * blocks that a window hides. */
static void rank_tiles(void *context, size_t task, size_t thread) {
    const qw_indexing *x = context;
    const qw_cpu *cpu = x->cpu;
    float *products = qw_row(cpu->thread_scratch, thread);
    size_t end = qw_min((task + 1) * TASK_TILES * QW_TILE_ROWS, whole_blocks(x, x->tokens - 1));
    for (size_t block = task * TASK_TILES * QW_TILE_ROWS; block < end; block += QW_TILE_ROWS) {
        cpu->kernels->float_product(
            &(qw_product){qw_plain_layout(QW_F16), qw_kv_block_keys(&x->seq->kv, block, x->index),
                          QW_INDEX_DIM, cpu->choices.queries, QW_INDEX_DIM,
                          x->tokens * QW_INDEX_HEADS, products, QW_TILE_ROWS});
        for (size_t t = 0; t < x->tokens; t++) {
            float scores[QW_TILE_ROWS] = {0};
            const float *product = products + t * QW_INDEX_HEADS * QW_TILE_ROWS;
            for (size_t h = 0; h < QW_INDEX_HEADS; h++, product += QW_TILE_ROWS)
                for (size_t i = 0; i < QW_TILE_ROWS; i++)
                    scores[i] += product[i] > 0 ? product[i] : 0;
            uint32_t *ranks = ranks_of(x, t) + block;
            for (size_t i = 0; i < QW_TILE_ROWS; i++) ranks[i] = qw_float_bits(scores[i]) + 1;
        }
    }
}

/* The lowest rank among the `wanted` highest, and how many blocks of just that rank they include.
 */
typedef struct {
    uint32_t rank;
    size_t ties;
} threshold;

/* A radix selection, from the top digit down. */
static threshold find_threshold(const uint32_t *ranks, size_t count, size_t wanted) {
    enum { DIGITS = 1 << DIGIT_BITS };
    uint64_t prefix = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        uint32_t counts[DIGITS] = {0};
        for (size_t i = 0; i < count; i++)
            if ((uint64_t)ranks[i] >> (shift + DIGIT_BITS) == prefix)
                counts[ranks[i] >> shift & (DIGITS - 1)]++;
        size_t digit = DIGITS - 1;
        for (; counts[digit] < wanted; digit--) wanted -= counts[digit];
        prefix = prefix << DIGIT_BITS | digit;
    }
    return (threshold){(uint32_t)prefix, wanted};
}

/* Lists the rows in ascending order. The lower block wins a tie. */
static void choose_rows(void *context, size_t token, size_t thread) {
    const qw_indexing *x = context;
    const qw_shape *s = x->cpu->base.shape;
    size_t end = x->kv_row + token + 1;
    size_t blocks = whole_blocks(x, token);
    size_t resume = qw_window_start(x->window, end - 1);
    uint32_t *ranks = ranks_of(x, token);
    bool drops = blocks > s->index_budget;
    threshold least = {0};
    if (drops) {
        size_t first_hidden = qw_div_up(qw_min(x->window.opening, end), QW_INDEX_BLOCK);
        for (size_t b = first_hidden; b < resume / QW_INDEX_BLOCK; b++) ranks[b] = 0;
        least = find_threshold(ranks, blocks, s->index_budget);
    }
    uint32_t *rows = qw_cpu_chosen_rows(x->cpu, token);
    size_t count = 0;
    for (size_t b = 0; b <= blocks; b++) {
        if (drops && b < blocks && ranks[b] <= least.rank) {
            if (ranks[b] < least.rank || least.ties == 0) continue;
            least.ties--;
        }
        for (size_t row = b * QW_INDEX_BLOCK; row < qw_min((b + 1) * QW_INDEX_BLOCK, end); row++)
            if (row < x->window.opening || row >= resume) rows[count++] = (uint32_t)row;
    }
    x->cpu->choices.counts[token] = count;
}

void qw_cpu_choose_rows(qw_indexing x) {
    assert(x.tokens <= QW_CPU_INDEX_TOKENS);
    size_t blocks = whole_blocks(&x, x.tokens - 1);
    if (blocks > x.cpu->base.shape->index_budget) {
        prepare_queries(&x);
        qw_pool_run(x.cpu->pool, qw_div_up(blocks, (size_t)TASK_TILES * QW_TILE_ROWS), rank_tiles,
                    &x);
    }
    qw_pool_run(x.cpu->pool, x.tokens, choose_rows, &x);
}
