#include "cli/progress.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"

#define QUIET_SECONDS 1.0 /* Work that takes less shows nothing. */
#define TERMINAL_SECONDS 0.1
#define LOG_SECONDS 5.0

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

void qw_meter_clear(qw_meter *meter) {
    if (meter->shown && isatty(STDERR_FILENO)) fputs("\r\033[K", stderr);
    *meter = (qw_meter){0};
}

static bool report(void *context, const char *label, size_t done, size_t total) {
    qw_meter *meter = context;
    double now = qw_now();
    if (total > 0 && meter->started == 0) *meter = (qw_meter){now, now + QUIET_SECONDS, false};
    if (total > 0 && done == total) qw_meter_clear(meter);
    if (done < total && now >= meter->next_line) {
        bool terminal = isatty(STDERR_FILENO);
        char line[320];
        snprintf(line, sizeof line, "%s: %zu%% of %s", label,
                 (size_t)(100.0 * (double)done / (double)total), qw_format_bytes(total).text);
        if (terminal)
            fprintf(stderr, "\r\033[K%s", line);
        else
            qw_log("%s", line);
        meter->shown = true;
        meter->next_line = now + (terminal ? TERMINAL_SECONDS : LOG_SECONDS);
    }
    return !qw_stop_is_pending();
}

qw_progress qw_meter_progress(qw_meter *meter) {
    return (qw_progress){report, meter};
}
