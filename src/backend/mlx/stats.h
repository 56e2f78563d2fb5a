/* stats.h: what tests and benchmarks measure of an MLX back end. Only in builds with MLX. */
#pragma once
#include "backend/backend.h"

typedef struct {
    double graph_seconds; /* Spent building the graphs that decode single tokens. */
    double stall_seconds; /* The part of that during which the device was idle. */
    size_t held_bytes;    /* By all of MLX's arrays in this process. */
    size_t peak_bytes;    /* Likewise, since the last call. */
    double check_error;   /* The largest relative error of the check at the start; 0 without one. */
} qw_mlx_stats;

qw_mlx_stats qw_mlx_get_stats(qw_backend *backend);
