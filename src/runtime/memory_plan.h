/* memory_plan.h: how much of a conversation fits in memory beside a model. */
#pragma once
#include "backend/backend.h"
#include "base/machine.h"
#include "engine/engine.h"
#include "runtime/config.h"
#include "runtime/memory_shares.h"

/* The context that is worth lower precision for `--quantize auto`, and worth swapping models. */
enum { QW_LONG_CONTEXT = 65536 };

/* The memory that a model is loaded into. */
typedef struct {
    size_t bytes;
    bool dedicated; /* A GPU's own, which no other program is expected to want. */
} qw_room;

typedef struct {
    const qw_runtime_config *config;
    qw_machine_memory host;    /* Within --memory-limit, before the back end took any. */
    const qw_weights *weights; /* They need only be planned. */
    const qw_backend *backend;
    size_t interval;    /* Tokens between checkpoints. */
    size_t share_bytes; /* The limit that other models leave; 0 if there are none. */
} qw_memory_inputs;

/* The host's memory now, capped by --memory-limit. */
qw_machine_memory qw_host_memory(const qw_runtime_config *config);

size_t qw_write_queue_bytes(const qw_shape *shape, size_t interval);
qw_room qw_room_of(const qw_memory_inputs *inputs);
qw_memory_demand qw_demand_of(const qw_memory_inputs *inputs);

/* Fails, with the figures, if the host has no room for the weights that it is to keep. */
QW_MUST_USE qw_status qw_check_host_weights(const qw_memory_inputs *inputs, qw_error *err);

/* The longest single conversation that would be served; 0 if the model does not fit. */
size_t qw_context_that_fits(const qw_memory_inputs *inputs);

/* Makes the engine's budget, and warns if memory shortens the context. `name` is the model's. */
QW_MUST_USE qw_status qw_plan_memory(const qw_memory_inputs *inputs, const char *name,
                                     qw_budget *budget, qw_error *err);
