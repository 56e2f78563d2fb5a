#include <sched.h>

#include "backend/cuda/gpu.h"

namespace qw {
namespace {

bool has_integer_experts(const qw_weights &w) {
    for (size_t layer = 0; layer < w.host_layers; layer++)
        for (const qw_matrix &m : qw_weights_offloadable(&w, layer).of)
            if (!qw_coding_is_integer(m.layout.coding)) return false;
    return true;
}

void carve_rows(Carver &c, QuantizedRows &rows, size_t values) {
    c.carve(rows.codes, values);
    c.carve(rows.spans, values / 16);
}

size_t routes_of(const qw_shape &s) {
    return DECODE_TOKENS * qw_max(s.active_experts, 1);
}

} // namespace

qw_status choose_cpu_kernels(Gpu &gpu, const char *name, qw_error *err) {
    const qw_weights &w = *gpu.weights;
    const qw_kernels *best = nullptr;
    QW_TRY(qw_cpu_find_kernels(name, &best, err));
    if (!w.host_bytes) return QW_OK;
    if (!w.shape.experts)
        gpu.offload.kernels = best;
    else if (has_integer_experts(w))
        gpu.offload.kernels = qw_kernels_with_chains(best);
    return QW_OK;
}

void lay_out_offload(Gpu &gpu, Carver &c) {
    const qw_shape &s = gpu.weights->shape;
    Offload &o = gpu.offload;
    c.carve(o.asked, 1);
    c.carve(o.routes, routes_of(s));
    carve_rows(c, o.experts.inputs, DECODE_TOKENS * s.hidden);
    if (!s.experts) return;
    carve_rows(c, o.experts.activations, routes_of(s) * s.expert_ffn);
    c.carve(o.experts.expanded, routes_of(s) * 2 * s.expert_ffn);
    c.carve(o.experts.outputs, routes_of(s) * s.hidden);
    c.carve(o.shared_output, DECODE_TOKENS * s.hidden);
}

qw_status open_offload(Gpu &gpu, qw_error *err) {
    const qw_shape &s = gpu.weights->shape;
    Offload &o = gpu.offload;
    CUDA_TRY(pin_zeros(&o.mailbox.request, 1));
    CUDA_TRY(pin_zeros(&o.mailbox.inputs, DECODE_TOKENS * s.hidden));
    CUDA_TRY(pin_zeros(&o.mailbox.outputs, routes_of(s) * s.hidden));
    return qw_ffn_worker_open(gpu.weights, o.kernels, gpu.pool, o.mailbox, &o.worker, err);
}

void close_offload(Gpu &gpu) {
    Offload &o = gpu.offload;
    qw_ffn_worker_close(o.worker);
    cudaFreeHost(o.mailbox.request);
    cudaFreeHost(o.mailbox.inputs);
    cudaFreeHost(o.mailbox.outputs);
}

Handoff handoff_of(const Gpu &gpu, const qw_layer &layer, int tokens) {
    const Offload &o = gpu.offload;
    return {o.mailbox, o.asked,
            o.routes,  int(index_of(*gpu.weights, layer)),
            tokens,    int(qw_max(gpu.base.shape->active_experts, 1))};
}

/* The worker is a thread of its own, because a call of the driver can block until the GPU is idle.
 * This thread yields its core to the worker's; sleeping would cost a slow wake-up each pass. */
cudaError_t run_with_cpu(Gpu &gpu, const DecodeShape &shape) {
    Offload &o = gpu.offload;
    qw_ffn_worker_set_awake(o.worker, true);
    cudaError_t error = launch_decode(gpu, shape);
    if (!error)
        while ((error = cudaStreamQuery(gpu.stream)) == cudaErrorNotReady) sched_yield();
    qw_ffn_worker_set_awake(o.worker, false);
    return error;
}

} // namespace qw
