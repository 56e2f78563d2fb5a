/* stats.h: what tests and benchmarks can ask of the CUDA back end. */
#pragma once
#include "backend/backend.h"

/* All zeros for a model that lies wholly on the GPU. */
typedef struct {
    size_t cached; /* Experts of each layer that are on the GPU now. */
    /* The different experts of each layer of each decode pass so far; those of them that were
     * not cached; and those of these that crossed the bus. */
    uint64_t used, missed, fetched;
} qw_expert_stats;

qw_expert_stats qw_cuda_expert_stats(qw_backend *backend);

/* Overrides the measured share of misses that cross the bus, where the CPU can take the rest. */
void qw_cuda_set_bus_share(qw_backend *backend, float share);
