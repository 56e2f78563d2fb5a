#include "engine/schedule.h"

#include <math.h>

#define MUCH_CHEAPER 4.0
#define PREEMPTION_SHARE 0.1
#define UNNOTICED_SECONDS 0.1 /* A request this near its end is left to finish. */
#define MAX_LINGER_SECONDS 2.0
/* Even a free switch costs snapshot writes, and a local tool answers within this. */
#define MIN_LINGER_SECONDS 0.05

/* An overdue request runs at least this long, or a stream of short ones would starve it. */
static double protected_slice(const qw_schedule *schedule) {
    return schedule->deadline / 4;
}

typedef struct {
    size_t oldest, cheapest;
} extremes;

static extremes survey(qw_candidates waiting) {
    extremes e = {0, 0};
    for (size_t i = 1; i < waiting.count; i++) {
        if (waiting.items[i].waiting_since < waiting.items[e.oldest].waiting_since) e.oldest = i;
        if (waiting.items[i].cost < waiting.items[e.cheapest].cost) e.cheapest = i;
    }
    return e;
}

static double overdue_at(const qw_schedule *schedule, qw_candidates waiting) {
    return waiting.items[survey(waiting).oldest].waiting_since + schedule->deadline;
}

/* Of those that are not much dearer than the cheapest: one that needs no switch, else the oldest.
 */
static size_t pick_cheap(qw_candidates waiting) {
    size_t best = survey(waiting).cheapest;
    double affordable = waiting.items[best].cost * MUCH_CHEAPER;
    for (size_t i = 0; i < waiting.count; i++) {
        const qw_candidate *c = &waiting.items[i];
        const qw_candidate *b = &waiting.items[best];
        bool better = c->continues_live != b->continues_live ? c->continues_live
                                                             : c->waiting_since < b->waiting_since;
        if (c->cost <= affordable && better) best = i;
    }
    return best;
}

size_t qw_schedule_pick(qw_schedule *schedule, qw_candidates waiting, double now) {
    size_t cheap = pick_cheap(waiting);
    /* When many are overdue, short requests get every other turn. */
    bool yields = schedule->served_overdue && waiting.items[cheap].cost < protected_slice(schedule);
    schedule->served_overdue = now >= overdue_at(schedule, waiting) && !yields;
    schedule->protected_until =
        schedule->served_overdue || yields ? now + protected_slice(schedule) : 0;
    return schedule->served_overdue ? survey(waiting).oldest : cheap;
}

bool qw_schedule_preempts(qw_schedule *schedule, qw_candidates waiting, double step,
                          double remaining, double switch_cost, double now) {
    schedule->credit = fmin(schedule->credit + step * PREEMPTION_SHARE, fmax(2 * switch_cost, 1));
    if (waiting.count == 0 || schedule->credit < switch_cost || now < schedule->protected_until ||
        remaining < fmax(switch_cost, UNNOTICED_SECONDS))
        return false;
    bool much_cheaper = waiting.items[pick_cheap(waiting)].cost * MUCH_CHEAPER < remaining;
    bool overdue = now >= overdue_at(schedule, waiting);
    if (!much_cheaper && !overdue) return false;
    schedule->credit -= switch_cost;
    return true;
}

double qw_schedule_linger_until(const qw_schedule *schedule, qw_candidates waiting,
                                double called_at, double switch_cost) {
    for (size_t i = 0; i < waiting.count; i++)
        if (waiting.items[i].continues_live) return 0;
    /* Only work ahead waits, which is not worth displacing a tool loop for. */
    if (waiting.count == 0) return called_at + schedule->deadline;
    double linger = fmin(MIN_LINGER_SECONDS + switch_cost, MAX_LINGER_SECONDS);
    return fmin(called_at + linger, overdue_at(schedule, waiting));
}
