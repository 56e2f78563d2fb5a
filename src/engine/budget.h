/* budget.h: the memory guard. Plain values, so any thread may use a budget. */
#pragma once
#include "model/shape.h"

typedef struct {
    size_t limit_bytes;
    size_t fixed_bytes; /* All that does not grow with the sequence. */
    size_t token_bytes;
    size_t context;    /* The longest sequence that is served. */
    bool memory_bound; /* Memory set `context`, not the model or the user. */
    /* See qw_machine_memory_now. NULL if KV is not in the host's memory. */
    const char *system_root;
} qw_budget;

/* Tokens between checkpoints: as many as take the bytes of one snapshot, and at least 2,048. */
size_t qw_default_interval(const qw_shape *shape);

/* The write queue holds a full checkpoint and one more snapshot. */
size_t qw_queue_bytes(const qw_shape *shape, size_t interval);

/* Sets `context` to `wanted`, or to what fits if that is less. Fails if hardly anything fits. */
QW_MUST_USE qw_status qw_budget_fit(qw_budget *budget, size_t wanted, qw_error *err);

/* QW_OVERFLOW unless a prompt of this length leaves room for a reply, and the memory that is free
 * right now can take the rows beyond `held_tokens`. */
QW_MUST_USE qw_status qw_budget_admit(const qw_budget *budget, size_t tokens, size_t held_tokens,
                                      qw_error *err);
