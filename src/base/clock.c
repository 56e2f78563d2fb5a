#include "base/clock.h"

#include <time.h>

#define NS_PER_SECOND 1000000000U

double qw_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / NS_PER_SECOND;
}

uint64_t qw_wall_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * NS_PER_SECOND + (uint64_t)now.tv_nsec;
}

void qw_cond_wait_for(pthread_cond_t *cond, pthread_mutex_t *lock, double seconds) {
    if (seconds <= 0) return;
    uint64_t until_ns = qw_wall_ns() + (uint64_t)(seconds * NS_PER_SECOND);
    struct timespec until = {(time_t)(until_ns / NS_PER_SECOND), (long)(until_ns % NS_PER_SECOND)};
    pthread_cond_timedwait(cond, lock, &until);
}
