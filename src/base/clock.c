#include "base/clock.h"

double qw_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / QW_NS_PER_SECOND;
}

uint64_t qw_wall_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return qw_timespec_to_ns(now);
}

void qw_cond_wait_for(pthread_cond_t *cond, pthread_mutex_t *lock, double seconds) {
    if (seconds <= 0) return;
    struct timespec until =
        qw_timespec_from_ns(qw_wall_ns() + (uint64_t)(seconds * QW_NS_PER_SECOND));
    pthread_cond_timedwait(cond, lock, &until);
}
