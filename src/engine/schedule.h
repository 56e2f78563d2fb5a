/* schedule.h: whose turn it is. Pure policy: it sees times and costs, all in seconds, and no jobs.
 */
#pragma once
#include "base/common.h"

typedef struct {
    double waiting_since;
    double cost;         /* Estimated time to its end, with the switch to it. */
    bool continues_live; /* It needs no switch. */
} qw_candidate;

typedef struct {
    const qw_candidate *items;
    size_t count;
} qw_candidates;

/* Set `deadline`, zero the rest. */
typedef struct {
    double deadline; /* A request that has waited this long goes next. */
    double credit;   /* Time that may be spent on pre-emption. */
    double protected_until;
    bool served_overdue; /* The last turn went to an overdue request. */
} qw_schedule;

/* Chooses who runs next. There must be a candidate. */
size_t qw_schedule_pick(qw_schedule *schedule, qw_candidates waiting, double now);

/* Call after each step, with how long it took. `remaining` estimates the running request's time to
 * its end, and `switch_cost` that of parking it and bringing it back. */
bool qw_schedule_preempts(qw_schedule *schedule, qw_candidates waiting, double step,
                          double remaining, double switch_cost, double now);

/* Until when to keep others waiting, at most, for the result of a tool call made at `called_at`. */
double qw_schedule_linger_until(const qw_schedule *schedule, qw_candidates waiting,
                                double called_at, double switch_cost);
