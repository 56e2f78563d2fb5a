/* job.h: one request inside the engine, and the steps that take it to its end. */
#pragma once
#include <stdatomic.h>

#include "engine/drafter.h"
#include "engine/live.h"
#include "engine/sampler.h"

/* Running averages, for estimates. */
typedef struct {
    double prefill, decode; /* Tokens per second. */
    double read;            /* Bytes per second. */
} qw_rates;

/* What every job runs on. */
typedef struct {
    qw_live live;
    qw_budget budget;
    qw_logit_row logits; /* With room for a draft's rows after it. */
    qw_drafter drafter;
    qw_rates rates;
    bool suggested_fewer_bits;
} qw_runner;

/* A mark by its place in the key's bytes, which no other tokenization of the prompt moves. */
typedef struct {
    size_t offset;
    qw_save_kind kind;
} qw_waypoint;

typedef struct {
    qw_request request; /* Its arrays are not valid: the fields below replace them. */
    qw_key key;         /* The prompt, and then the reply. */
    size_t fed;         /* Tokens of `key` that the live sequence stands for, while running. */
    QW_ARRAY(qw_waypoint) waypoints;
    size_t scored; /* Tokens of the prompt whose successors were scored. */
    qw_sampler sampler;
    qw_verdict verdict;
    qw_outcome outcome;
    atomic_bool cancelled;
    bool ended;

    qw_job_view view; /* Guarded by the engine's lock. */
    double submitted_at, waiting_since;
    qw_resumption estimate; /* While waiting. */
    bool continued;         /* The live sequence's flag, while parked. */
    bool has_parked_tip;
    qw_digest parked_tip;
} qw_job;

/* Any thread may make and free a job; the rest is for the engine's. */
qw_job *qw_job_create(const qw_request *request, qw_spelling spelling, uint64_t key_seed);
void qw_job_free(qw_job *job);
qw_goal qw_job_goal(const qw_job *job, const qw_runner *runner);

/* Takes over the live sequence. The job may have ended afterwards, as after a step. */
void qw_job_start(qw_job *job, qw_runner *runner);
/* One chunk of the prompt, or one pass of the reply. */
void qw_job_step(qw_job *job, qw_runner *runner);
/* Puts the job's state on disk, so that another can run. */
void qw_job_park(qw_job *job, qw_runner *runner);
/* Has the running job save where it parts from another one's prompt. */
void qw_job_share_opening(qw_job *job, const qw_runner *runner, const qw_job *other);

/* decode.c. The first samples a token from the runner's logits. The second feeds that token and
 * goes on, by at most `most` tokens. */
QW_MUST_USE qw_status qw_job_sample(qw_job *job, qw_runner *runner, qw_error *err);
QW_MUST_USE qw_status qw_job_decode(qw_job *job, qw_runner *runner, size_t most, qw_error *err);

QW_MUST_USE qw_status qw_runner_make_room(qw_runner *runner, size_t length, qw_error *err);
void qw_job_update_view(qw_job *job);

void qw_job_fail(qw_job *job, qw_status status, const char *why);
/* Reports the outcome and frees the job. `running` says that it holds the live sequence. */
void qw_job_finish(qw_job *job, qw_runner *runner, bool running);

/* Estimated seconds to the end, once `known_tokens` of the key are in place. */
double qw_job_remaining(const qw_job *job, const qw_rates *rates, size_t known_tokens);
