/* job.h: one request inside the engine. Any thread may create, cancel and free a job; the other
 * calls are for the engine's thread. */
#pragma once
#include <stdatomic.h>

#include "engine/drafter.h"
#include "engine/job_images.h"
#include "engine/resume_plan.h"
#include "engine/sampler.h"

/* A mark by its place in the prompt's bytes, which is the same in every tokenization. */
typedef struct {
    size_t offset;
    qw_save_kind kind;
} qw_byte_mark;

/* Why a job that has a slot cannot be in the next batch. */
typedef enum { QW_NO_OBSTACLE, QW_WANTS_MEMORY, QW_WAITS_FOR_DISK } qw_obstacle;

typedef struct {
    qw_request request; /* Its arrays are not valid: the fields below replace them. */
    qw_key key;         /* The prompt, and then the reply. */
    QW_ARRAY(qw_byte_mark) byte_marks;
    qw_job_images images;
    qw_sampler sampler;
    qw_lookup_state lookup;
    size_t scored; /* Tokens of the prompt whose successors were scored. */
    qw_verdict verdict;
    qw_outcome outcome;
    atomic_bool cancelled;
    bool overtaken; /* Work ahead whose request has arrived. */
    bool ended;
    double submitted_at;

    /* While it waits. */
    double waiting_since;
    qw_resume_plan estimate; /* Without a source, which may have been closed since. */
    bool awaits_opening;     /* Another job is computing a part of its prompt. */
    size_t failed_restores, deepest;
    size_t parked_bytes; /* Where its parked checkpoint ends, or 0. */
    bool continued;      /* Its sequence's flag. */

    /* While it has a slot. */
    qw_seq_slot *slot;
    size_t fed;     /* Tokens of `key` that the sequence stands for. */
    qw_marks marks; /* Those from there on, as lengths of the sequence. */
    double served_at;
    qw_obstacle obstacle;
    bool lost_sequence; /* Its batch failed, and it must resume again. */
    bool runs_alone;    /* From then on, as the batch does not say whose span was at fault. */
} qw_job;

qw_job *qw_job_create(const qw_request *request, const qw_engine_config *config);
void qw_job_free(qw_job *job);
void qw_job_cancel(qw_job *job);
void qw_job_overtake(qw_job *job);
/* Treats it as if it had arrived before a clear: it is never saved, and work ahead is dropped. */
void qw_job_forget(qw_job *job);
void qw_job_fail(qw_job *job, qw_status status, const char *why);
/* Ends a reply as its token limit would. */
void qw_job_cut_short(qw_job *job);
/* Fills in the outcome and calls on_end. The job has left its slot, but `sequence` is still the one
 * that it ran on, or NULL. */
void qw_job_report(qw_job *job, const qw_sequence *sequence);
qw_job_view qw_job_describe(const qw_job *job);

/* --- Waiting --- */

qw_goal qw_job_goal(const qw_job *job, size_t context);
void qw_job_set_estimate(qw_job *job, qw_resume_plan plan, bool awaits_opening);
/* Keeps the deepest divergence that it is told of before it starts. */
void qw_job_note_divergence(qw_job *job, qw_divergence divergence);
/* The tokens that its reply may still be expected to have. */
size_t qw_job_expected_reply(const qw_job *job);

/* --- Taking and leaving a slot --- */

void qw_job_take_slot(qw_job *job, qw_seq_slot *slot, qw_resume_plan plan);
/* The sequence is where that plan said. */
void qw_job_start(qw_job *job, size_t min_gain);
/* The first is for a restore that failed, the second for a job that has run. */
void qw_job_leave_unstarted(qw_job *job);
void qw_job_leave_slot(qw_job *job);

/* Has a job with a slot save where its prompt parts from another job's. */
void qw_job_share_opening(qw_job *job, const qw_job *other, size_t min_gain);
/* How many tokens of `goal` the snapshots that this job has yet to take will cover. */
size_t qw_job_will_cover(const qw_job *job, qw_goal goal);

/* --- Running --- */

/* Tokens of the prompt that are left to compute. With none, the job is decoding. */
size_t qw_job_prompt_left(const qw_job *job);
bool qw_job_is_scoring(const qw_job *job);
void qw_job_set_obstacle(qw_job *job, qw_obstacle obstacle);
/* `alone` says that no other job could have caused the failure. */
void qw_job_note_failed_batch(qw_job *job, bool alone, qw_status status, const qw_error *why);

/* Records that the back end has appended the next `count` tokens of the key. */
void qw_job_advance(qw_job *job, size_t count, qw_phase phase);
void qw_job_note_batch(qw_job *job, qw_phase phase, double seconds, double now);
/* Records a stage of the vision tower. */
void qw_job_note_encoding(qw_job *job, double seconds, bool ends_image);
void qw_job_note_draft(qw_job *job, qw_draft_plan plan, size_t accepted);

/* Scores the token that follows each of the next `count` tokens, from a row for each. */
QW_MUST_USE qw_status qw_job_score(qw_job *job, qw_logit_row first_row, size_t count,
                                   qw_error *err);

/* The logits after a token. With a list, the row is only fetched if the list is not enough. */
typedef struct {
    qw_logit_row row;
    const qw_topk *list; /* Or NULL. */
    size_t index;        /* Within the span. */
    bool fills_context;  /* There is no room for another token after the next. */
} qw_next_logits;

/* Samples a token, adds it to the key and tells the caller. The job may then have ended. */
QW_MUST_USE qw_status qw_job_sample(qw_job *job, qw_next_logits logits, qw_error *err);
