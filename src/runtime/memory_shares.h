/* memory_shares.h: divides memory among several models. Those that fit stay loaded together, the
 * smallest first, and the rest take turns in what is left. */
#pragma once
#include "base/common.h"

/* What one model would take if it were alone. */
typedef struct {
    size_t limit_bytes;
    size_t least_bytes; /* With the shortest context that is worth avoiding swaps for. */
    size_t full_bytes;  /* With its whole context. */
    size_t kept_bytes;  /* The part of those two that it holds even while it is unloaded. */
    bool dedicated;     /* In a GPU's own memory, and not in the host's. */
} qw_memory_demand;

typedef struct {
    size_t limit_bytes; /* What is left of its demand's limit. */
    bool swaps;         /* It takes turns with the others that swap in the same memory. */
} qw_memory_share;

/* Fills in a share for each demand. With `always_swap`, no two models are loaded together. */
void qw_share_memory(const qw_memory_demand *demands, size_t count, bool always_swap,
                     qw_memory_share *shares);
