#include "engine/swap_group.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"

/* A busy model's turn lasts this many times as long as a swap, so that swaps take at most a fifth
 * of the time. */
#define TURN_SWAPS 4.0
#define MIN_TURN_SECONDS 1.0

typedef struct {
    qw_inbox *engine;
    double since;
} waiter;

struct qw_swap_group {
    pthread_mutex_t lock;
    qw_inbox *holder;
    QW_ARRAY(waiter) queue;
    double acquired_at;
    double running_since; /* The end of the holder's first batch; HUGE_VAL before that. */
    /* Of the last swap and the one before, each from the start of the load to the first batch. */
    double swap_seconds[2];
};

qw_swap_group *qw_swap_group_create(double load_seconds) {
    qw_swap_group *group = qw_alloc(1, sizeof *group);
    pthread_mutex_init(&group->lock, NULL);
    group->swap_seconds[0] = group->swap_seconds[1] = load_seconds;
    return group;
}

void qw_swap_group_free(qw_swap_group *group) {
    if (!group) return;
    pthread_mutex_destroy(&group->lock);
    free(group->queue.items);
    free(group);
}

/* The queue's length if the engine is not in it. */
static size_t place_of(const qw_swap_group *group, const qw_inbox *engine) {
    size_t at = 0;
    while (at < group->queue.count && group->queue.items[at].engine != engine) at++;
    return at;
}

static void dequeue(qw_swap_group *group, size_t at) {
    waiter *items = group->queue.items;
    memmove(items + at, items + at + 1, (--group->queue.count - at) * sizeof *items);
}

void qw_swap_group_set_holder(qw_swap_group *group, qw_inbox *engine) {
    pthread_mutex_lock(&group->lock);
    assert(!group->holder);
    group->holder = engine;
    group->running_since = qw_now();
    pthread_mutex_unlock(&group->lock);
}

bool qw_swap_group_acquire(qw_swap_group *group, qw_inbox *engine) {
    pthread_mutex_lock(&group->lock);
    size_t at = place_of(group, engine);
    if (at == group->queue.count) {
        QW_PUSH(&group->queue, (waiter){engine, qw_now()});
        if (group->holder) qw_inbox_wake(group->holder);
    }
    bool is_free = !group->holder && at == 0;
    if (is_free) {
        dequeue(group, 0);
        group->holder = engine;
        group->acquired_at = qw_now();
        group->running_since = HUGE_VAL;
    }
    pthread_mutex_unlock(&group->lock);
    return is_free;
}

void qw_swap_group_release(qw_swap_group *group, qw_inbox *engine) {
    pthread_mutex_lock(&group->lock);
    size_t at = place_of(group, engine);
    bool was_queued = at < group->queue.count;
    bool was_holder = group->holder == engine;
    if (was_queued) dequeue(group, at);
    if (was_holder) group->holder = NULL;
    if ((was_queued || was_holder) && !group->holder && group->queue.count > 0)
        qw_inbox_wake(group->queue.items[0].engine);
    pthread_mutex_unlock(&group->lock);
}

void qw_swap_group_note_batch(qw_swap_group *group) {
    pthread_mutex_lock(&group->lock);
    if (isinf(group->running_since)) {
        group->running_since = qw_now();
        group->swap_seconds[1] = group->swap_seconds[0];
        group->swap_seconds[0] = group->running_since - group->acquired_at;
    }
    pthread_mutex_unlock(&group->lock);
}

/* A turn only starts with the first batch, so that every turn makes progress. An idle holder waits
 * for a tool's result as long as a swap takes: at worst that doubles the wait, and at best it saves
 * two swaps. */
double qw_swap_group_due(qw_swap_group *group, qw_swap_holder holder) {
    pthread_mutex_lock(&group->lock);
    double swap_seconds = fmax(group->swap_seconds[0], group->swap_seconds[1]);
    double due = HUGE_VAL;
    if (group->queue.count > 0) {
        due = fmax(group->queue.items[0].since, group->running_since) +
              fmax(MIN_TURN_SECONDS, TURN_SWAPS * swap_seconds);
        if (!holder.is_busy)
            due = fmin(due, holder.called_tool_at > 0 ? holder.called_tool_at + swap_seconds : 0);
    }
    pthread_mutex_unlock(&group->lock);
    return due;
}
