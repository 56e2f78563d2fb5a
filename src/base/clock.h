/* clock.h: time, and waiting for it. */
#pragma once
#include <pthread.h>

#include "base/common.h"

/* Seconds on a clock that never steps. */
double qw_now(void);

/* Nanoseconds since 1970. */
uint64_t qw_wall_ns(void);

/* Waits on cond for at most `seconds`. May wake early, as any condition wait may. */
void qw_cond_wait_for(pthread_cond_t *cond, pthread_mutex_t *lock, double seconds);
