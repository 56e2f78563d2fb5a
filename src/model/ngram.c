#include "model/ngram.h"

#include <stdatomic.h>

enum { TASK_HEADS = 4, TOKEN_TASKS = QW_NGRAM_HEADS / TASK_HEADS };

static bool is_prime(uint64_t n) {
    for (uint64_t divisor = 2; divisor * divisor <= n; divisor++)
        if (n % divisor == 0) return false;
    return n >= 2;
}

qw_ngram_hash qw_ngram_hash_of(size_t vocab, size_t base, uint64_t seed) {
    qw_ngram_hash hash = {0};
    /* Odd, and so small that no product with a token reaches 2^63. */
    uint64_t choices = qw_max((uint64_t)INT64_MAX / vocab / 2, 1);
    qw_random_next(&seed);
    for (size_t i = 0; i < QW_NGRAM_ORDER; i++)
        hash.multipliers[i] = 2 * (qw_random_next(&seed) % choices) + 1;
    uint64_t offset = 0;
    for (size_t head = 0; head < QW_NGRAM_HEADS; head++, base++) {
        while (!is_prime(base)) base++;
        hash.sizes[head] = base;
        hash.offsets[head] = offset;
        offset += base;
    }
    return hash;
}

bool qw_ngram_hash_fits(const qw_ngram_hash *hash, uint64_t rows) {
    for (size_t head = 0; head < QW_NGRAM_HEADS; head++) {
        uint64_t size = hash->sizes[head];
        if (size == 0 || size > rows || hash->offsets[head] > rows - size) return false;
    }
    return true;
}

qw_ngram_rows qw_ngram_rows_of(const qw_ngram_hash *hash, qw_token end_token,
                               const qw_token tokens[QW_NGRAM_ORDER]) {
    const uint64_t *factor = hash->multipliers;
    qw_token oldest = tokens[1] == end_token ? end_token : tokens[2];
    uint64_t of_two = (uint64_t)tokens[0] * factor[0] ^ (uint64_t)tokens[1] * factor[1];
    uint64_t of_three = of_two ^ (uint64_t)oldest * factor[2];
    qw_ngram_rows rows;
    for (size_t head = 0; head < QW_NGRAM_HEADS; head++)
        rows.of_head[head] = hash->offsets[head] +
                             (head < QW_NGRAM_HEADS / 2 ? of_two : of_three) % hash->sizes[head];
    return rows;
}

typedef struct {
    const qw_table *table;
    const qw_ngram_rows *rows;
    float *out; /* NULL to prefetch. */
    size_t stride;
    atomic_bool failed;
    qw_status status; /* With err, written by the first task that fails. */
    qw_error *err;
} gathering;

static void gather_heads(void *context, size_t task, size_t thread) {
    gathering *g = context;
    const qw_table *table = g->table;
    size_t token = task / TOKEN_TASKS;
    size_t first = task % TOKEN_TASKS * TASK_HEADS;
    for (size_t head = first; head < first + TASK_HEADS; head++) {
        uint64_t row = g->rows[token].of_head[head];
        if (!g->out) {
            table->prefetch(table, row);
            continue;
        }
        qw_error err;
        qw_status st =
            table->read(table, row, g->out + token * g->stride + head * table->width, &err);
        if (st == QW_OK || atomic_exchange(&g->failed, true)) continue;
        g->status = st;
        *g->err = err;
    }
}

void qw_table_prefetch(const qw_table *table, qw_pool *pool, const qw_ngram_rows *rows,
                       size_t tokens) {
    if (table->prefetch)
        qw_pool_run(pool, tokens * TOKEN_TASKS, gather_heads, &(gathering){table, rows});
}

qw_status qw_table_gather(const qw_table *table, qw_pool *pool, const qw_ngram_rows *rows,
                          size_t tokens, float *out, size_t stride, qw_error *err) {
    gathering g = {table, rows, .stride = stride, .err = err};
    g.out = out;
    qw_pool_run(pool, tokens * TOKEN_TASKS, gather_heads, &g);
    if (g.status != QW_OK || !table->check) return g.status;
    return table->check(table, err);
}
