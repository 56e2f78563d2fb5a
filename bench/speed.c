/* Times a back end alone, beside this machine's memory bandwidth. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "depth.h"
#include "tool.h"

#define READ_BYTES (1024 * QW_MIB) /* Well beyond the last-level cache. */
#define READ_TASK_BYTES QW_MIB

typedef struct {
    size_t depth, prefill, decode;
} counts;

static const char USAGE[] = "Usage: bench_speed MODEL [FLAGS]\n\n"
                            "Prints tokens a second, and sizes in bytes, as one JSON object.\n";

static const qw_flag FLAGS[] = {
    {"depth", QW_FLAG_COUNT, offsetof(counts, depth), "TOKENS", "before those timed (0)", 0, 1e7},
    {"prefill", QW_FLAG_COUNT, offsetof(counts, prefill), "TOKENS", "in one call (512)", 1, 1e6},
    {"decode", QW_FLAG_COUNT, offsetof(counts, decode), "TOKENS", "one at a time (64)", 1, 1e6},
    {0},
};

typedef struct {
    const uint8_t *data;
    volatile uint64_t sink[1024];
} reading;

/* One load per cache line, so that only memory limits it. */
static void read_part(void *context, size_t task, size_t thread) {
    reading *r = context;
    const uint8_t *part = r->data + task * READ_TASK_BYTES;
    uint64_t sum = 0;
    for (size_t at = 0; at < READ_TASK_BYTES; at += 64) {
        __builtin_prefetch(part + at + 2048);
        sum += part[at];
    }
    r->sink[thread % QW_COUNT(r->sink)] = sum;
}

static qw_status best_read_rate(qw_pool *pool, double *bytes_per_second, qw_error *err) {
    qw_pages pages;
    QW_TRY(qw_pages_alloc(READ_BYTES, &pages, err));
    memset(pages.data, 1, READ_BYTES); /* Untouched pages would all be one page of zeros. */
    reading r = {.data = pages.data};
    *bytes_per_second = 0;
    for (int round = 0; round < 6; round++) {
        double start = qw_now();
        qw_pool_run(pool, READ_BYTES / READ_TASK_BYTES, read_part, &r);
        double rate = (double)READ_BYTES / (qw_now() - start);
        if (rate > *bytes_per_second) *bytes_per_second = rate;
    }
    qw_pages_free(&pages);
    return QW_OK;
}

/* Feeds `count` tokens, `batch` at a time, from position `depth`. */
static qw_status time_tokens(qw_backend *backend, size_t depth, size_t count, size_t batch,
                             double *per_second, qw_error *err) {
    qw_token *tokens = qw_alloc(count, sizeof *tokens);
    uint64_t seed = batch;
    for (size_t i = 0; i < count; i++)
        tokens[i] = (qw_token)(qw_random_next(&seed) % backend->shape->vocab);
    float *logits = qw_alloc(backend->shape->vocab, sizeof *logits);
    backend->ops->cut(backend, depth);
    qw_status st = QW_OK;
    double start = qw_now();
    for (size_t i = 0; i < count && st == QW_OK; i += batch)
        st = backend->ops->forward(backend, tokens + i, batch, QW_LOGITS_LAST, logits, err);
    *per_second = (double)count / (qw_now() - start);
    for (size_t i = 0; i < backend->shape->vocab && st == QW_OK; i++)
        if (!isfinite(logits[i])) st = QW_FAIL(err, QW_INVALID, "the logits are not finite");
    free(logits);
    free(tokens);
    return st;
}

static qw_status measure(qw_runtime *runtime, const void *fields, qw_error *err) {
    const counts *n = fields;
    qw_backend *backend = runtime->setup.backend;
    double prefill = 0;
    double decode = 0;
    double bandwidth = 0;
    if (runtime->setup.window.recent)
        backend->ops->set_window(backend, (qw_window){4, runtime->setup.window.recent});
    QW_TRY(backend->ops->reserve(backend, n->depth + qw_max(n->prefill, n->decode), err));
    QW_TRY(time_tokens(backend, 0, n->prefill, n->prefill, &prefill, err)); /* The warm-up. */
    qw_fill_to_depth(backend, n->depth);
    QW_TRY(time_tokens(backend, n->depth, n->prefill, n->prefill, &prefill, err));
    QW_TRY(time_tokens(backend, n->depth, n->decode, 1, &decode, err));
    QW_TRY(best_read_rate(runtime->setup.pool, &bandwidth, err));
    size_t row_bytes = qw_shape_kv_row_bytes(backend->shape);
    size_t state_bytes = qw_shape_state_bytes(backend->shape);
    size_t rows =
        runtime->setup.window.recent ? qw_min(n->depth, runtime->setup.window.recent) : n->depth;
    printf("{\"kernels\": \"%s\", \"threads\": %zu, \"prefill\": %.1f, \"decode\": %.2f, "
           "\"weight_bytes\": %zu, \"kv_row_bytes\": %zu, \"state_bytes\": %zu, "
           "\"decode_bytes\": %zu, \"read_bytes_per_second\": %.0f}\n",
           backend->name, qw_pool_threads(runtime->setup.pool), prefill, decode,
           runtime->setup.weights->bytes, row_bytes, state_bytes,
           runtime->setup.weights->decode_bytes + rows * row_bytes + state_bytes, bandwidth);
    return QW_OK;
}

int main(int argc, char **argv) {
    return qw_tool_main(USAGE, FLAGS, &(counts){.prefill = 512, .decode = 64}, measure, argv);
}
