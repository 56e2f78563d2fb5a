/* Times how long MLX's graph for decoding takes to build. That depends on the number of operations,
 * not on their size, so the model has the 122B model's layers and active experts, but is narrow. */
#include <stdio.h>

#include "backend/mlx/stats.h"
#include "model/random.h"

enum { WARM_TOKENS = 4, TOKENS = 12, MAX_BATCH = 4 };

/* Decodes `count` tokens of each of the first `batch` sequences. */
static qw_status decode(qw_backend *backend, qw_seq **seqs, size_t batch, size_t count,
                        qw_error *err) {
    qw_span spans[MAX_BATCH];
    for (qw_token token = 0; (size_t)token < count; token++) {
        for (size_t i = 0; i < batch; i++)
            spans[i] = (qw_span){seqs[i], QW_DECODE, &token, 1, seqs[i]->length};
        QW_TRY(backend->ops->run(backend, spans, batch, err));
    }
    return QW_OK;
}

static qw_status time_batch(qw_backend *backend, qw_seq **seqs, size_t batch, const char *label,
                            qw_error *err) {
    for (size_t i = 0; i < batch; i++)
        QW_TRY(backend->ops->reserve(backend, seqs[i], seqs[i]->length + WARM_TOKENS + TOKENS + 1,
                                     err));
    QW_TRY(decode(backend, seqs, batch, WARM_TOKENS, err));
    qw_mlx_stats before = qw_mlx_get_stats(backend);
    QW_TRY(decode(backend, seqs, batch, TOKENS, err));
    qw_mlx_stats after = qw_mlx_get_stats(backend);
    printf("%s, %zu layers, a batch of %zu: %.2f ms to build the graph, %.2f ms of it before the "
           "device has work\n",
           label, backend->shape->layers, batch,
           (after.graph_seconds - before.graph_seconds) / TOKENS * 1e3,
           (after.stall_seconds - before.stall_seconds) / TOKENS * 1e3);
    return QW_OK;
}

static qw_status measure(qw_backend *backend, const char *label, qw_error *err) {
    qw_seq *seqs[MAX_BATCH] = {0};
    qw_status st = QW_OK;
    for (size_t i = 0; i < MAX_BATCH && st == QW_OK; i++)
        st = backend->ops->open_seq(backend, &seqs[i], err);
    if (st == QW_OK) st = time_batch(backend, seqs, 1, label, err);
    if (st == QW_OK) st = time_batch(backend, seqs, MAX_BATCH, label, err);
    for (size_t i = 0; i < MAX_BATCH && seqs[i]; i++) backend->ops->close_seq(backend, seqs[i]);
    return st;
}

static qw_status run_on(qw_mlx_device device, const char *label, qw_pool *pool, qw_error *err) {
    qw_shape shape;
    qw_source *source = NULL;
    qw_weights *weights = NULL;
    qw_backend *backend = NULL;
    QW_TRY(qw_random_model("122B-A10B", &shape, &source, err));
    shape.hidden = shape.ffn = shape.expert_ffn = shape.vocab = 64;
    shape.experts = 2 * shape.active_experts;
    if (device != QW_MLX_GPU) { /* Metal's DeltaNet kernels need the released head counts. */
        shape.key_heads = 1;
        shape.value_heads = 4;
    }
    qw_status st = qw_weights_plan(&shape, source, QW_QUANTIZE_NONE, &weights, err);
    if (st == QW_OK) st = qw_mlx_open(weights, pool, device, 0, &backend, err);
    if (st == QW_OK)
        st = qw_weights_load(weights, source, backend->arena, pool, (qw_progress){0}, err);
    if (st == QW_OK) st = measure(backend, label, err);
    if (backend) backend->ops->close(backend);
    qw_weights_free(weights);
    source->close(source);
    return st;
}

int main(void) {
    qw_error err;
    qw_pool *pool = NULL;
    qw_status st = qw_pool_create(1, &pool, &err);
    if (st == QW_OK) st = run_on(QW_MLX_CPU, "CPU device", pool, &err);
    if (st == QW_OK) st = run_on(QW_MLX_REHEARSAL, "CPU device, fused as on a GPU", pool, &err);
    if (st == QW_OK) st = run_on(QW_MLX_GPU, "GPU", pool, &err);
    if (st != QW_OK) fprintf(stderr, "%s\n", err.message);
    qw_pool_destroy(pool);
    return st != QW_OK && st != QW_NOT_FOUND;
}
