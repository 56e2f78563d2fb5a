/* batch.h: runs the scheduler's next batch on the back end, and samples from its logits.
 *
 * Prompt tokens are always computed by prefill spans and generated ones by decode spans, so no
 * token's bits depend on timing or on the other jobs. The tokens of a draft are sampled from the
 * model's own logits, and it ends at the first that differs from the guess, so drafts change no
 * reply either. */
#pragma once
#include "engine/job.h"
#include "engine/scheduler.h"

/* One job's part of a batch. */
typedef struct {
    qw_job *job;
    qw_phase phase;
    size_t count;
    bool samples;
    qw_token tokens[QW_MAX_DRAFT]; /* Of a decode span. */
    qw_draft_plan draft;
    float *logits;
    qw_topk *lists;
    qw_pages scores; /* A row per token, for a prompt that is scored. */
} qw_batch_entry;

typedef struct {
    const qw_engine_config *config;
    qw_slots *slots;
    qw_logit_row row; /* Without values. */
    qw_batch_costs costs;
    qw_drafter drafter;

    /* These depend on the back end. */
    qw_batch_limits limits;
    float *logits;
    qw_topk *lists;

    qw_batch_entry entries[QW_MAX_RUNNING];
    size_t entry_count;
    bool ran_alone; /* The last batch was of a job that must run alone. */
    QW_ARRAY(qw_span) spans;
} qw_batcher;

void qw_batcher_init(qw_batcher *batcher, const qw_engine_config *config, qw_slots *slots);
void qw_batcher_free(qw_batcher *batcher);
/* Call whenever the slots have got another back end, or lost theirs. */
void qw_batcher_follow_backend(qw_batcher *batcher);

/* Takes the snapshot that is due where the job stands, and reserves its next row. It fails with
 * QW_BUSY while too many snapshots wait for the disk. */
QW_MUST_USE qw_status qw_prepare_job(qw_slots *slots, qw_job *job, qw_error *err);

/* Runs a batch of some of these prepared jobs, and returns the seconds that it took. */
double qw_run_batch(qw_batcher *batcher, qw_job *const *jobs, size_t count, bool hurried);
