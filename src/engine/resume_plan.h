/* resume_plan.h: finds the deepest point of a goal that a slot or the store has. It changes
 * nothing and reads no file. */
#pragma once
#include "engine/goal.h"
#include "engine/slots.h"

typedef struct {
    qw_origin origin;
    size_t covered; /* The goal's tokens that need not be computed. */
    size_t length;  /* The sequence's tokens that stand for them. */
    /* Has the first `rows` of those, and their state unless the origin is the disk. Or NULL. */
    qw_seq_slot *source;
    size_t rows;
    bool ends_request; /* The point is in memory, and an earlier prompt or reply ended there. */
    /* For QW_FROM_DISK: */
    qw_checkpoint checkpoint;
    size_t read_bytes;
} qw_resume_plan;

/* `path` is only filled for QW_FROM_DISK. */
qw_resume_plan qw_plan_resume(const qw_slots *slots, qw_goal goal, qw_path *path);

/* Where the prompt parts from the slot that follows it furthest. */
qw_divergence qw_find_slot_divergence(const qw_slots *slots, const qw_key *prompt);
