/* clock.h: time, and waiting for it. */
#pragma once
#include <pthread.h>
#include <time.h>

#include "base/common.h"

#define QW_NS_PER_SECOND 1000000000U

static inline uint64_t qw_timespec_to_ns(struct timespec time) {
    return (uint64_t)time.tv_sec * QW_NS_PER_SECOND + (uint64_t)time.tv_nsec;
}

static inline struct timespec qw_timespec_from_ns(uint64_t ns) {
    return (struct timespec){(time_t)(ns / QW_NS_PER_SECOND), (long)(ns % QW_NS_PER_SECOND)};
}

/* Seconds on a monotonic clock. */
double qw_now(void);

/* Nanoseconds since 1970. */
uint64_t qw_wall_ns(void);

/* Waits on cond for at most `seconds`. May wake early, as any condition wait may. */
void qw_cond_wait_for(pthread_cond_t *cond, pthread_mutex_t *lock, double seconds);
