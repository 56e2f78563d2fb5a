/* save_task.h: turns a sequence's planned saves into checkpoints, on a worker's thread. Only the
 * rows beyond the sequence's path are written. */
#pragma once
#include "engine/save_policy.h"
#include "engine/workers.h"

typedef struct {
    qw_task task;

    /* Copied from the sequence, which the engine's thread goes on changing. */
    qw_save_rules rules;
    qw_inbox *inbox;
    qw_epoch epoch;
    qw_backend *backend;
    qw_seq *rows;
    qw_tokens tokens;
    qw_key key; /* The task builds it from the tokens. */
    qw_row_quality quality;
    bool continued;
    QW_ARRAY(qw_snapshot) snapshots;

    /* Results. */
    qw_path path;
    qw_status status;
    qw_error error;
} qw_save_task;

qw_save_task *qw_save_task_create(const qw_save_rules *rules, const qw_sequence *s, qw_epoch epoch,
                                  qw_inbox *inbox);
void qw_save_task_free(qw_save_task *task);
