/* scheduler.h: which tokens the next batch holds, and which request gets a slot when there are too
 * few. These are pure functions of the times and costs that they are given, all in seconds. */
#pragma once
#include "base/common.h"

/* --- The next batch --- */

/* A job that could be in the next batch. */
typedef struct {
    size_t prompt_left; /* 0 while it decodes. */
    size_t most_tokens; /* That one batch may take of its prompt; at least 1. */
    size_t depth;       /* Of its sequence. */
    double served_at;   /* When it was last in a batch. */
    bool ahead;
    bool has_just_begun; /* Its reply has only the token that its prompt gave. */
} qw_runnable;

/* The back end's; see backend.h. */
typedef struct {
    size_t min_prefill, best_prefill, max_draft, max_decode_tokens;
    double streaming_seconds;
} qw_batch_limits;

/* What batches have taken. Starts zeroed. */
typedef struct {
    double token_seconds; /* In a prefill at `token_depth`. */
    size_t token_depth;
    double decode_seconds; /* A batch of replies alone. */
    double owed_seconds;   /* To the replies, for the time that they waited for prefills. */
} qw_batch_costs;

/* Sets tokens[i] to the tokens of job i in the next batch, which for a reply is an upper limit that
 * includes its draft. Some job always gets some. `hurried` asks for a short batch although no reply
 * waits for it. */
void qw_plan_batch(const qw_runnable *jobs, size_t count, qw_batch_limits limits,
                   qw_batch_costs costs, bool hurried, double now, size_t *tokens);

typedef struct {
    size_t replies, prompt_tokens, depth;
    double seconds;
} qw_batch_timing;

qw_batch_costs qw_update_batch_costs(qw_batch_costs costs, qw_batch_limits limits,
                                     qw_batch_timing timing);

/* --- The next slot --- */

typedef struct {
    double waiting_since;
    double cost;    /* The estimated time to its end, its restore included. */
    bool in_memory; /* It continues a sequence that has a slot. */
} qw_candidate;

typedef struct {
    const qw_candidate *items;
    size_t count;
} qw_candidates;

/* Set `deadline`, zero the rest. */
typedef struct {
    double deadline; /* A request that has waited this long is overdue, and goes next. */
    double credit;   /* A token bucket, which caps the time spent on pre-emption at 10%. */
    double protected_until;
    bool served_overdue; /* The last slot went to an overdue request. */
} qw_schedule;

/* Chooses who gets the next slot. There must be a candidate. */
size_t qw_schedule_pick(qw_schedule *schedule, qw_candidates waiting, double now);

/* Whether to park a running request. Call it after each batch, with how long that took. `remaining`
 * estimates the time until a slot is free anyway, and `switch_cost` that of parking the request and
 * bringing it back. */
bool qw_schedule_preempts(qw_schedule *schedule, qw_candidates waiting, double batch,
                          double remaining, double switch_cost, double now);

/* Until when, at most, a sequence keeps its slot for the result of a tool that it called. */
double qw_schedule_linger_until(const qw_schedule *schedule, qw_candidates waiting,
                                double called_at, double switch_cost);
