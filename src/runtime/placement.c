#include "runtime/placement.h"

#include "base/log.h"
#include "base/units.h"

/* What a dense model is split for, unless a context is configured. Room for more KV would put more
 * layers on the CPU, which slows every token. */
enum { SPLIT_CONTEXT = 32768 };

/* Opening a back end that was left out only reports how to get it. */
qw_status qw_check_backend_is_built(const qw_runtime_config *config, qw_error *err) {
    qw_backend *none = NULL;
    if (config->backend == QW_BACKEND_MLX && !qw_mlx_is_built)
        return qw_mlx_open(NULL, NULL, QW_MLX_GPU, 0, &none, err);
    if (config->backend == QW_BACKEND_CUDA && !qw_cuda_is_built)
        return qw_cuda_open(NULL, NULL, NULL, 0, &none, err);
    return QW_OK;
}

static qw_status choose_bits(qw_engine_setup *setup, size_t backend, qw_fit *fit, qw_error *err) {
    const qw_runtime_config *config = setup->config;
    qw_placement placement = {backend, (qw_quantize)config->quantize};
    qw_status st = qw_engine_setup_plan(setup, placement, fit, err);
    bool may_shrink = placement.quantize == QW_QUANTIZE_AUTO && fit->quantize == QW_QUANTIZE_8;
    size_t needed = qw_min(QW_LONG_CONTEXT, setup->files->shape.context);
    if (config->context) needed = qw_min(needed, config->context);
    bool too_large = st == QW_NO_MEMORY || (st == QW_OK && fit->context < needed);
    if (!may_shrink || !too_large) return st;
    return qw_engine_setup_plan(setup, (qw_placement){backend, QW_QUANTIZE_4}, fit, err);
}

/* With all experts on the host, or with the fewest FFNs that leave room for `context` tokens. */
static qw_status plan_split(qw_engine_setup *setup, qw_placement placement, size_t context,
                            qw_fit *fit, qw_error *err) {
    const qw_shape *shape = &setup->files->shape;
    size_t enough = shape->layers;
    for (size_t too_few = 0; !shape->experts && too_few + 1 < enough;) {
        placement.host_layers = (too_few + enough) / 2;
        qw_status st = qw_engine_setup_plan(setup, placement, fit, err);
        if (st != QW_OK && st != QW_NO_MEMORY) return st;
        *(fit->gpu_context >= context ? &enough : &too_few) = placement.host_layers;
    }
    placement.host_layers = enough;
    return qw_engine_setup_plan(setup, placement, fit, err);
}

qw_status qw_fit_to_backend(qw_engine_setup *setup, size_t backend, qw_fit *fit, qw_error *err) {
    const qw_runtime_config *config = setup->config;
    const qw_shape *shape = &setup->files->shape;
    size_t usual = shape->experts ? QW_LONG_CONTEXT : SPLIT_CONTEXT;
    size_t wanted = qw_min(config->context ? config->context : usual, shape->context);
    qw_status st = choose_bits(setup, backend, fit, err);
    bool too_large = st == QW_NO_MEMORY || (st == QW_OK && fit->context < wanted);
    if (backend != QW_BACKEND_CUDA || !too_large) return st;

    qw_placement whole = setup->placement;
    size_t whole_context = fit->context;
    st = plan_split(setup, whole, wanted, fit, err);
    if (st != QW_OK && whole_context == 0) return st;
    if (st != QW_OK || !fit->room.dedicated || fit->context <= whole_context)
        return qw_engine_setup_plan(setup, whole, fit, err);
    /* Where the CPU would serve instead, it is better than a short context. */
    if (whole_context > 0 || config->backend != QW_BACKEND_AUTO || fit->context >= wanted)
        return QW_OK;
    return QW_FAIL(err, QW_NO_MEMORY,
                   "even with the %s on the host, the GPU's %s hold only %zu tokens of %zu "
                   "(--backend cuda accepts that)",
                   shape->experts ? "experts" : "FFNs", qw_format_bytes(fit->room.bytes).text,
                   fit->context, wanted);
}

qw_status qw_choose_placement(qw_engine_setup *setup, qw_fit *fit, qw_error *err) {
    size_t wanted = setup->config->backend;
    bool tries_gpu = !setup->config->kernels && (qw_cuda_is_built || qw_mlx_is_built);
    if (wanted == QW_BACKEND_AUTO && tries_gpu) {
        size_t gpu = qw_cuda_is_built ? QW_BACKEND_CUDA : QW_BACKEND_MLX;
        qw_status st = qw_fit_to_backend(setup, gpu, fit, err);
        if (st == QW_OK || fit->weight_bytes == 0) return st; /* Bad files fail on the CPU too. */
        (st == QW_NOT_FOUND ? qw_log : qw_warn)("%s; using the CPU", err->message);
    }
    qw_status st =
        qw_fit_to_backend(setup, wanted == QW_BACKEND_AUTO ? QW_BACKEND_CPU : wanted, fit, err);
    if (st != QW_NOT_FOUND || wanted != QW_BACKEND_MLX || fit->weight_bytes == 0) return st;
    qw_warn("%s; its CPU device is much slower than --backend cpu", err->message);
    return qw_fit_to_backend(setup, QW_BACKEND_MLX_CPU, fit, err);
}
