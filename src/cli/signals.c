#include "cli/signals.h"

#include <pthread.h>

sigset_t qw_block_stop_signals(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    /* A shell starts background jobs with SIGINT ignored. */
    signal(SIGINT, SIG_DFL);
    return signals;
}

bool qw_stop_is_pending(void) {
    sigset_t pending;
    return sigpending(&pending) == 0 &&
           (sigismember(&pending, SIGINT) || sigismember(&pending, SIGTERM));
}
