/* engine_setup.h: a model's weights and back end, and the engine that runs on them.
 * Call init, plan (any number of times), load and start, in that order. */
#pragma once
#include "runtime/memory_plan.h"
#include "runtime/model_files.h"

/* Where a model runs, and at what precision. */
typedef struct {
    size_t backend; /* Never QW_BACKEND_AUTO. */
    qw_quantize quantize;
    size_t host_layers; /* See qw_weights_keep_on_host. Only with QW_BACKEND_CUDA. */
} qw_placement;

/* How a model fits with one placement. */
typedef struct {
    size_t weight_bytes;
    qw_quantize quantize; /* What the weights come to: QW_QUANTIZE_NONE if they stay as stored. */
    size_t context;       /* See qw_context_that_fits. */
    qw_room room;
    qw_memory_demand demand;
    size_t host_bytes;  /* Of `weight_bytes`. */
    size_t gpu_context; /* What `context` would be if the host had room for those. */
} qw_fit;

/* What a loaded model holds, besides its sequences. */
typedef struct {
    size_t parameters, weight_bytes;
    size_t gpu_bytes, host_bytes; /* The weights and the back end's buffers. */
} qw_footprint;

typedef struct {
    const qw_runtime_config *config;
    const qw_model_files *files;
    qw_machine_memory host;
    qw_placement placement;              /* A reload uses it again. */
    size_t share_bytes, gpu_share_bytes; /* Of the memory, beside other models; or 0. */
    qw_error mtp_problem;                /* Why the file's MTP layer is not used, or empty. */
    qw_pool *pool;
    /* Once the engine runs, these two belong to its thread, which frees them when idle. */
    qw_weights *weights;
    qw_backend *backend;

    /* Set by load. */
    const char *backend_name, *quantize_name;
    qw_footprint footprint;
    double load_seconds;
    qw_window_rule window;
    qw_save_policy policy;
    qw_budget budget;
    qw_digest namespace_id;
    size_t write_queue_bytes; /* For the store. */

    atomic_bool stopping;
} qw_engine_setup;

/* Borrows `config` and `files` until close. */
void qw_engine_setup_init(qw_engine_setup *setup, const qw_runtime_config *config,
                          const qw_model_files *files, qw_machine_memory host);

/* Plans the weights and opens the back end, in place of any earlier plan. It reads nothing large
 * and logs nothing. If only the back end fails, `fit` still describes the weights. */
QW_MUST_USE qw_status qw_engine_setup_plan(qw_engine_setup *setup, qw_placement placement,
                                           qw_fit *fit, qw_error *err);

/* Plans the same placement again, within a share of the memory that `demand` was for. */
QW_MUST_USE qw_status qw_engine_setup_plan_share(qw_engine_setup *setup, qw_memory_demand demand,
                                                 qw_memory_share share, qw_error *err);

/* Frees the weights and the back end. After a load, the engine then starts without them. */
void qw_engine_setup_unload(qw_engine_setup *setup);

/* Checks that the plan fits and reads the weights. The files' source is not used afterwards. */
QW_MUST_USE qw_status qw_engine_setup_load(qw_engine_setup *setup, qw_progress progress,
                                           qw_error *err);

/* `store` and `group` may be NULL. Close the engine before the setup. */
QW_MUST_USE qw_status qw_engine_setup_start(qw_engine_setup *setup, qw_store *store,
                                            qw_swap_group *group, qw_vision_hooks vision,
                                            qw_engine **out, qw_error *err);

/* Makes a reload give up, now or later. Any thread may call it. */
void qw_engine_setup_cancel(qw_engine_setup *setup);
void qw_engine_setup_close(qw_engine_setup *setup); /* Accepts a zeroed one. */
