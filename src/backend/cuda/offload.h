/* offload.h: the CPU's part in decode. It computes the dense FFNs that are in host memory, and most
 * of the experts that the cache lacks. */
#pragma once
#include "backend/cuda/twin.h"

namespace qw {

/* All zeros if the CPU has no part. */
struct Offload {
    const qw_kernels *kernels;
    qw_ffn_mailbox mailbox; /* Pinned. */
    qw_ffn_worker *worker;

    /* In the GPU's scratch. */
    uint32_t *asked;
    Route *routes;
    TwinExperts experts;
    float *shared_output;
};

struct Gpu;
struct Carver;

/* Sets `kernels` from the name of the best set to use, or NULL for any. Experts need integer
 * weights and a set that the GPU has a twin of; without those, all misses cross the bus. */
qw_status choose_cpu_kernels(Gpu &gpu, const char *name, qw_error *err);
void lay_out_offload(Gpu &gpu, Carver &carver);
qw_status open_offload(Gpu &gpu, qw_error *err);
void close_offload(Gpu &gpu);

Handoff handoff_of(const Gpu &gpu, const qw_layer &layer, int tokens);

/* Launches a decode pass and waits for its end. */
cudaError_t run_with_cpu(Gpu &gpu, const struct DecodeShape &shape);

} // namespace qw
