/* Times the CPU back end alone, on random weights, beside this machine's memory bandwidth.
 * Usage: bench_speed SHAPE none|8|4 [DEPTH [THREADS [KERNELS]]]. Prints one JSON object. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/backend.h"
#include "base/clock.h"
#include "base/machine.h"
#include "model/random.h"

enum { PREFILL_TOKENS = 512, DECODE_TOKENS = 64, READ_TASK_BYTES = 1 << 20 };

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

static double best_read_rate(const qw_weights *weights, qw_pool *pool) {
    reading r = {.data = weights->block.data};
    size_t tasks = weights->bytes / READ_TASK_BYTES;
    double best = 0;
    for (int round = 0; round < 8; round++) {
        double start = qw_now();
        qw_pool_run(pool, tasks, read_part, &r);
        double rate = (double)(tasks * READ_TASK_BYTES) / (qw_now() - start);
        if (rate > best) best = rate;
    }
    return best;
}

/* Feeds `count` tokens, `batch` at a time, from position `depth`. */
static qw_status time_tokens(qw_backend *backend, size_t depth, size_t count, size_t batch,
                             double *per_second, qw_error *err) {
    qw_token tokens[PREFILL_TOKENS];
    uint64_t seed = 1;
    for (size_t i = 0; i < count; i++)
        tokens[i] = (qw_token)(qw_random_next(&seed) % backend->shape->vocab);
    float *logits = qw_alloc(backend->shape->vocab, sizeof *logits);
    backend->ops->cut(backend, depth);
    qw_status st = QW_OK;
    double start = qw_now();
    for (size_t i = 0; i < count && st == QW_OK; i += batch)
        st = backend->ops->forward(backend, tokens + i, batch, QW_LOGITS_LAST, logits, err);
    *per_second = (double)count / (qw_now() - start);
    free(logits);
    return st;
}

static qw_status measure(const qw_weights *weights, qw_pool *pool, qw_backend *backend,
                         size_t depth, qw_error *err) {
    double prefill = 0;
    double decode = 0;
    QW_TRY(backend->ops->reserve(backend, depth + PREFILL_TOKENS, err));
    QW_TRY(time_tokens(backend, 0, PREFILL_TOKENS, PREFILL_TOKENS, &prefill, err));
    /* Depth is built from copies of real rows, which takes no time and attends the same. */
    size_t row_bytes = qw_shape_kv_row_bytes(backend->shape);
    void *rows = qw_alloc(PREFILL_TOKENS, row_bytes);
    backend->ops->export_kv(backend, 0, PREFILL_TOKENS, rows);
    while (backend->length < depth) backend->ops->import_kv(backend, PREFILL_TOKENS, rows);
    free(rows);
    QW_TRY(time_tokens(backend, depth, PREFILL_TOKENS, PREFILL_TOKENS, &prefill, err));
    QW_TRY(time_tokens(backend, depth, DECODE_TOKENS, 1, &decode, err));
    printf("{\"kernels\": \"%s\", \"threads\": %zu, \"prefill\": %.1f, \"decode\": %.2f, "
           "\"weight_bytes\": %zu, \"decode_bytes\": %zu, \"read_bytes_per_second\": %.0f}\n",
           backend->name, qw_pool_threads(pool), prefill, decode, weights->bytes,
           weights->decode_bytes + depth * row_bytes + qw_shape_state_bytes(backend->shape),
           best_read_rate(weights, pool));
    return QW_OK;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: bench_speed SHAPE none|8|4 [DEPTH [THREADS [KERNELS]]]\n", stderr);
        return 2;
    }
    qw_quantize quantize = QW_QUANTIZE_4;
    while (quantize > QW_QUANTIZE_NONE && strcmp(argv[2], qw_quantize_name(quantize)) != 0)
        quantize--;
    size_t depth = argc > 3 ? strtoul(argv[3], NULL, 10) : 0;
    size_t threads = argc > 4 ? strtoul(argv[4], NULL, 10) : qw_machine_cores();
    qw_source *source = NULL;
    qw_weights *weights = NULL;
    qw_pool *pool = NULL;
    qw_backend *backend = NULL;
    qw_shape shape;
    qw_error err;
    qw_status st = qw_random_model(argv[1], &shape, &source, &err);
    if (st == QW_OK) st = qw_pool_create(threads, &pool, &err);
    if (st == QW_OK) st = qw_weights_plan(&shape, source, quantize, &weights, &err);
    if (st == QW_OK) st = qw_weights_load(weights, source, NULL, pool, (qw_progress){0}, &err);
    if (st == QW_OK) st = qw_cpu_open(weights, pool, argc > 5 ? argv[5] : NULL, &backend, &err);
    if (st == QW_OK) st = measure(weights, pool, backend, depth, &err);
    if (st != QW_OK) fprintf(stderr, "bench_speed: %s\n", err.message);
    if (backend) backend->ops->close(backend);
    qw_weights_free(weights);
    qw_pool_destroy(pool);
    if (source) source->close(source);
    return st == QW_OK ? 0 : 1;
}
