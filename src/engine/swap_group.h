/* swap_group.h: engines whose models take turns in the same memory, in the order in which they
 * asked for it. An engine is known by its inbox, through which it is woken. Thread-safe. */
#pragma once
#include "engine/engine.h"
#include "engine/workers.h"

/* For the one engine that starts with its model loaded. */
void qw_swap_group_set_holder(qw_swap_group *group, qw_inbox *engine);

/* Returns whether the engine now holds the memory. If not, it is queued and woken in its turn. */
QW_MUST_USE bool qw_swap_group_acquire(qw_swap_group *group, qw_inbox *engine);

/* Gives up the memory, or the place in the queue, if the engine has either. */
void qw_swap_group_release(qw_swap_group *group, qw_inbox *engine);

/* The holder calls it after each batch. The first one after a load ends the swap. */
void qw_swap_group_note_batch(qw_swap_group *group);

typedef struct {
    bool is_busy;
    double called_tool_at; /* When a reply last ended in a tool call that is unanswered; or 0. */
} qw_swap_holder;

/* When the holder must make way: HUGE_VAL while no other engine waits. */
double qw_swap_group_due(qw_swap_group *group, qw_swap_holder holder);
