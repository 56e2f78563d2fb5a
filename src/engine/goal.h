/* goal.h: compares a prompt with the tokens of a sequence or a checkpoint. Any thread may do so. */
#pragma once
#include "engine/engine.h"

/* The text that a job wants a sequence for. */
typedef struct {
    const qw_key *key;
    bool exact;        /* Equal bytes are not enough: the tokens must be these. */
    size_t deepest;    /* Resume after at most this many of its tokens, which is fewer than all. */
    size_t max_tokens; /* Known tokens may outnumber the goal's own, but not beyond this in all. */
} qw_goal;

static inline size_t qw_offset_of(const qw_key *key, size_t token) {
    return key->points.items[token].offset;
}

/* How many of the goal's tokens the first `length` of `known` can stand for; 0 if the goal cannot
 * resume there. The two agree on `agreement` bytes. */
size_t qw_goal_covered(qw_goal goal, const qw_key *known, size_t length, size_t agreement);

/* `known` starts at byte `start` of the prompt, and all before that agrees. */
qw_divergence qw_find_divergence(const qw_key *prompt, size_t start, const qw_key *known);

/* Waits for the disk. It ignores checkpoints that end within `known_bytes`. */
qw_divergence qw_find_stored_divergence(qw_store *store, const qw_key *prompt, size_t known_bytes);
