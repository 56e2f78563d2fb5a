/* Times a back end alone, beside this machine's memory bandwidth. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "depth.h"
#include "tool.h"

#define READ_BYTES (1024 * QW_MIB) /* Well beyond the last-level cache. */
#define READ_TASK_BYTES QW_MIB

enum { MAX_BATCH = 64 };

typedef struct {
    size_t depth, prefill, decode, batch;
} counts;

static const char USAGE[] = "Usage: bench_speed MODEL [FLAGS]\n\n"
                            "Prints tokens a second, and sizes in bytes, as one JSON object.\n";

static const qw_flag FLAGS[] = {
    {"depth", QW_FLAG_COUNT, offsetof(counts, depth), "TOKENS", "before those timed (0)", 0, 1e7},
    {"prefill", QW_FLAG_COUNT, offsetof(counts, prefill), "TOKENS", "in one call (512)", 1, 1e6},
    {"decode", QW_FLAG_COUNT, offsetof(counts, decode), "TOKENS", "one at a time (64)", 1, 1e6},
    {"batch", QW_FLAG_COUNT, offsetof(counts, batch), "COUNT",
     "of sequences that decode together; above 1, adds their total as batch_decode (1)", 1,
     MAX_BATCH},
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

typedef struct {
    qw_backend *backend;
    qw_window window;
    qw_seq *seqs[MAX_BATCH];
    qw_token *tokens; /* Random ones, enough for any run. */
    float *logits;    /* [sequence][vocab] */
} bench;

/* Tokens a second while the first `seqs` sequences each take `count` tokens after row `depth`.
 * Prefill takes them in one call, and decode one at a time. */
static qw_status time_tokens(bench *b, qw_phase phase, size_t seqs, size_t depth, size_t count,
                             double *per_second, qw_error *err) {
    qw_backend *backend = b->backend;
    size_t vocab = backend->shape->vocab;
    size_t per_call = phase == QW_PREFILL ? count : 1;
    for (size_t s = 0; s < seqs; s++) {
        QW_TRY(backend->ops->reserve(backend, b->seqs[s], depth + count, err));
        backend->ops->set_length(backend, b->seqs[s], depth);
    }
    qw_span spans[MAX_BATCH];
    double start = qw_now();
    for (size_t i = 0; i < count; i += per_call) {
        for (size_t s = 0; s < seqs; s++)
            spans[s] = (qw_span){
                b->seqs[s], phase,          b->tokens + s * count + i, per_call, depth + i,
                b->window,  QW_LOGITS_LAST, b->logits + s * vocab};
        QW_TRY(backend->ops->run(backend, spans, seqs, err));
    }
    *per_second = (double)(seqs * count) / (qw_now() - start);
    for (size_t i = 0; i < seqs * vocab; i++)
        if (!isfinite(b->logits[i])) return QW_FAIL(err, QW_INVALID, "the logits are not finite");
    return QW_OK;
}

typedef struct {
    double prefill, decode, batch_decode;
} speeds;

static qw_status time_all(bench *b, const counts *n, speeds *out, qw_error *err) {
    qw_backend *backend = b->backend;
    assert(n->batch > 0);
    for (size_t s = 0; s < n->batch; s++) QW_TRY(backend->ops->open_seq(backend, &b->seqs[s], err));
    QW_TRY(time_tokens(b, QW_PREFILL, 1, 0, n->prefill, &out->prefill, err)); /* The warm-up. */
    QW_TRY(qw_fill_to_depth(backend, b->seqs[0], n->depth, err));
    QW_TRY(time_tokens(b, QW_PREFILL, 1, n->depth, n->prefill, &out->prefill, err));
    QW_TRY(time_tokens(b, QW_DECODE, 1, n->depth, n->decode, &out->decode, err));
    if (n->batch == 1) return QW_OK;
    for (size_t s = 1; s < n->batch; s++) {
        QW_TRY(backend->ops->reserve(backend, b->seqs[s], n->depth, err));
        QW_TRY(backend->ops->copy_rows(backend, b->seqs[s], b->seqs[0], n->depth, err));
        QW_TRY(backend->ops->copy_state(backend, b->seqs[s], b->seqs[0], err));
    }
    /* The first token makes the new sequences' pages resident. */
    QW_TRY(time_tokens(b, QW_DECODE, n->batch, n->depth, 1, &out->batch_decode, err));
    return time_tokens(b, QW_DECODE, n->batch, n->depth, n->decode, &out->batch_decode, err);
}

static qw_status time_backend(qw_backend *backend, qw_window window, const counts *n, speeds *out,
                              qw_error *err) {
    if (n->batch > backend->max_decode_tokens)
        return QW_FAIL(err, QW_INVALID, "--batch is at most %zu on this back end",
                       backend->max_decode_tokens);
    size_t token_count = qw_max(n->prefill, n->batch * n->decode);
    bench b = {backend, window, .tokens = qw_alloc(token_count, sizeof *b.tokens),
               .logits = qw_alloc(n->batch * backend->shape->vocab, sizeof *b.logits)};
    uint64_t seed = 1;
    for (size_t i = 0; i < token_count; i++)
        b.tokens[i] = (qw_token)(qw_random_next(&seed) % backend->shape->vocab);
    qw_status st = time_all(&b, n, out, err);
    for (size_t s = 0; s < n->batch && b.seqs[s]; s++) backend->ops->close_seq(backend, b.seqs[s]);
    free(b.logits);
    free(b.tokens);
    return st;
}

static qw_status measure(qw_runtime *runtime, const void *fields, qw_error *err) {
    const counts *n = fields;
    const qw_engine_setup *setup = &runtime->setup;
    qw_backend *backend = setup->backend;
    qw_window window = {4, setup->window.recent};
    speeds speed = {0};
    double bandwidth = 0;
    QW_TRY(time_backend(backend, window, n, &speed, err));
    QW_TRY(best_read_rate(setup->pool, &bandwidth, err));
    size_t row_bytes =
        qw_shape_kv_row_bytes(backend->shape) + qw_shape_index_row_bytes(backend->shape);
    size_t state_bytes = qw_shape_state_bytes(backend->shape);
    size_t rows = window.recent ? qw_min(n->depth, window.recent) : n->depth;
    printf("{\"kernels\": \"%s\", \"threads\": %zu, \"prefill\": %.1f, \"decode\": %.2f, ",
           backend->name, qw_pool_threads(setup->pool), speed.prefill, speed.decode);
    if (n->batch > 1)
        printf("\"batch\": %zu, \"batch_decode\": %.2f, ", n->batch, speed.batch_decode);
    printf("\"weight_bytes\": %zu, \"kv_row_bytes\": %zu, \"state_bytes\": %zu, "
           "\"decode_bytes\": %zu, \"read_bytes_per_second\": %.0f}\n",
           setup->weights->bytes, row_bytes, state_bytes,
           setup->weights->decode_bytes + qw_shape_attended_bytes(backend->shape, rows) +
               state_bytes,
           bandwidth);
    return QW_OK;
}

int main(int argc, char **argv) {
    return qw_tool_main(USAGE, FLAGS, &(counts){.prefill = 512, .decode = 64, .batch = 1}, measure,
                        argv);
}
