/* tower_setup.h: finds a model's vision tower when the server starts, and loads it when the engine
 * meets the first image. */
#pragma once
#include "chat/vision.h"
#include "runtime/config.h"
#include "runtime/model_files.h"

typedef struct {
    const qw_runtime_config *config;
    qw_vision *vision;
    qw_pool *pool;
    bool may_round;      /* The language model rounds its activations anyway. */
    bool fits_in_budget; /* Otherwise it runs on the CPU, beside a GPU that is full. */
} qw_tower_setup;

/* Reads only headers. Without a usable tower the model serves text, so this fails only for a file
 * that the user named. Close `out` even then. */
QW_MUST_USE qw_status qw_tower_setup_open(const qw_runtime_config *config,
                                          const qw_model_files *files, qw_tower_setup *out,
                                          qw_error *err);

/* Call once the model is loaded. It borrows the pool. */
void qw_tower_setup_place(qw_tower_setup *setup, const qw_weights *weights,
                          const qw_backend *backend, const qw_budget *budget, qw_pool *pool);

qw_vision_hooks qw_tower_setup_hooks(qw_tower_setup *setup);
void qw_tower_setup_close(qw_tower_setup *setup); /* After the engine. Accepts a zeroed one. */
