/* restore_task.h: reads a path of checkpoints into a sequence, on a worker's thread. */
#pragma once
#include "engine/goal.h"
#include "engine/sequence.h"
#include "engine/workers.h"

typedef struct {
    qw_task task;
    qw_store *store;
    qw_inbox *inbox;
    qw_goal goal;
    const qw_sequence *sequence; /* It has the rows of the path's first `shared` checkpoints. */
    size_t shared;

    /* Without a state after a failure. The segments that were verified still count, so that the
     * next try need not read them again. */
    qw_restored restored;
    qw_status status; /* Of the back end. The store logs its own failures. */
    qw_error error;
} qw_restore_task;

/* Copies the path. The goal and the sequence must stay unchanged until the task has ended. Release
 * it with free(), after qw_sequence_end_restore. */
qw_restore_task *qw_restore_task_create(qw_store *store, qw_inbox *inbox, qw_goal goal,
                                        const qw_sequence *s, const qw_path *path);

/* How many checkpoints two paths start with. */
size_t qw_shared_checkpoints(const qw_path *a, const qw_path *b);
