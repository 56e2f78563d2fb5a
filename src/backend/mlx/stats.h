/* stats.h: what tests and benchmarks measure of an MLX back end. Only in builds with MLX. */
#pragma once
#include "backend/backend.h"

typedef struct {
    double idle_seconds; /* An upper estimate of how long the device has waited for the host. */
    size_t lookaheads;   /* Decoded tokens whose first layers ran before the token was known. */
    size_t held_bytes;   /* By all of MLX's arrays in this process. */
    size_t peak_bytes;   /* Likewise, since the last call. */
    double check_error;  /* The largest relative error of the check at the start; 0 without one. */
    bool fuses_attention;
} qw_mlx_stats;

/* Waits for the device. */
qw_mlx_stats qw_mlx_get_stats(qw_backend *backend);
