/* memory_plan.h: how much of a conversation fits beside a model. */
#pragma once
#include "cli/runtime.h"

size_t qw_memory_limit(const qw_options *options);
size_t qw_write_queue_bytes(const qw_shape *shape, size_t interval);

/* For a runtime whose weights are planned and whose back end is open. */
QW_MUST_USE qw_status qw_plan_memory(const qw_runtime *runtime, size_t interval, qw_budget *budget,
                                     qw_error *err);
qw_room qw_room_of(const qw_backend *backend, size_t host_bytes);
