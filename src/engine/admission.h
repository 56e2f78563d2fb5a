/* admission.h: gives waiting jobs a slot and brings it to their prompt, and takes a slot away when
 * another job needs its room more. Only the engine's thread uses it. */
#pragma once
#include "engine/job.h"
#include "engine/restore_task.h"
#include "engine/scheduler.h"

typedef struct {
    qw_job *job;
    qw_restore_task *task;
} qw_restore;

typedef struct {
    const qw_engine_config *config;
    qw_slots *slots;
    const qw_batch_costs *costs;
    qw_workers *readers;
    qw_job *jobs[QW_MAX_JOBS]; /* All that have not been reported, in the order of arrival. */
    size_t job_count;
    QW_ARRAY(qw_restore) restores;

    qw_schedule schedule;
    qw_job *next; /* Room is being made for this job. */
    bool is_full; /* The running jobs leave none for the next in line. */
    size_t seen_changes;
    double retry_at;
    double read_rate; /* Bytes per second. */
    bool suggested_fewer_bits;
} qw_admission;

QW_MUST_USE qw_status qw_admission_init(qw_admission *a, const qw_engine_config *config,
                                        qw_slots *slots, const qw_batch_costs *costs,
                                        qw_error *err);
void qw_admission_free(qw_admission *a);

void qw_admission_add(qw_admission *a, qw_job *job);
/* Takes a job that has ended off the list, and frees its slot. */
void qw_admission_remove(qw_admission *a, qw_job *job);

/* Keeps every job and slot of the conversation with this opening from being matched or saved again.
 * Returns false while one of them is still being saved. */
bool qw_admission_forget(qw_admission *a, const qw_key *opening, size_t shared_bytes);

/* Ends restores, and starts the jobs that can start. Returns when it is next needed, if nothing
 * happens before. */
double qw_admit_jobs(qw_admission *a);

/* Takes the place of qw_admit_jobs while the model is about to be unloaded. It starts no job, and
 * parks those that can be. Returns whether none has a slot any more. */
bool qw_admission_vacate(qw_admission *a);

/* Keeps the parked checkpoints from eviction until jobs are next admitted. */
void qw_admission_pin_parked(qw_admission *a);

/* Frees memory for a running job, if need be by parking one that arrived after it. */
qw_room_answer qw_make_room_for(qw_admission *a, qw_job *job);

/* Call after each batch. Jobs whose batch failed wait again, and one may be pre-empted. */
void qw_admission_note_batch(qw_admission *a, double seconds);

static inline bool qw_job_is_running(const qw_job *job) {
    return job->slot && !job->slot->restoring;
}
