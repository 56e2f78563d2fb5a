/* memory_plan.h: how much of a conversation fits beside a model. */
#pragma once
#include "cli/known_models.h"
#include "cli/options.h"

size_t qw_memory_limit(const qw_options *options);
size_t qw_write_queue_bytes(const qw_shape *shape, size_t interval);

/* The weights need only be planned. `name` is the model's, for the error. */
QW_MUST_USE qw_status qw_plan_memory(const qw_options *options, const char *name,
                                     const qw_weights *weights, const qw_backend *backend,
                                     size_t interval, qw_budget *budget, qw_error *err);
qw_room qw_room_of(const qw_backend *backend, size_t host_bytes);
