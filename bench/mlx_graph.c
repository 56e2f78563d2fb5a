/* Times the building of a step's graph for MLX. That depends on the number of operations and not on
 * their size, so the model has the 122B model's layers and active experts at the least widths. */
#include <stdio.h>

#include "backend/mlx/stats.h"
#include "model/random.h"

enum { WARM_STEPS = 4, STEPS = 40 };

static qw_status take_steps(qw_backend *backend, size_t count, qw_error *err) {
    qw_topk list;
    for (size_t i = 0; i < count; i++) QW_TRY(backend->ops->step(backend, (qw_token)i, &list, err));
    return QW_OK;
}

static qw_status measure(qw_backend *backend, const char *label, qw_error *err) {
    QW_TRY(backend->ops->reserve(backend, WARM_STEPS + STEPS + 1, err));
    QW_TRY(take_steps(backend, WARM_STEPS, err));
    qw_mlx_stats before = qw_mlx_get_stats(backend);
    QW_TRY(take_steps(backend, STEPS, err));
    qw_mlx_stats after = qw_mlx_get_stats(backend);
    printf(
        "%s, %zu layers: %.2f ms a token to build the graph, %.2f ms of it before the device has "
        "work\n",
        label, backend->shape->layers, (after.graph_seconds - before.graph_seconds) / STEPS * 1e3,
        (after.stall_seconds - before.stall_seconds) / STEPS * 1e3);
    return QW_OK;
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
