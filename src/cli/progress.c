#include "cli/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/signals.h"

#define QUIET_SECONDS 1.0 /* Work that takes less shows nothing. */
#define TERMINAL_SECONDS 0.1
#define LOG_SECONDS 5.0

void qw_meter_clear(qw_meter *meter) {
    if (meter->shown && isatty(STDERR_FILENO)) fputs("\r\033[K", stderr);
    *meter = (qw_meter){0};
}

static bool is_due(qw_meter *meter) {
    double now = qw_now();
    if (meter->started == 0) *meter = (qw_meter){now, now + QUIET_SECONDS, false};
    return now >= meter->next_line;
}

static void show(qw_meter *meter, const char *line) {
    bool terminal = isatty(STDERR_FILENO);
    if (terminal)
        fprintf(stderr, "\r\033[K%s", line);
    else
        qw_log("%s", line);
    meter->shown = true;
    meter->next_line = qw_now() + (terminal ? TERMINAL_SECONDS : LOG_SECONDS);
}

static bool report(void *context, const char *label, size_t done, size_t total) {
    qw_meter *meter = context;
    if (total > 0 && done == total) qw_meter_clear(meter);
    if (done < total && is_due(meter)) {
        char line[320];
        snprintf(line, sizeof line, "%s: %zu%% of %s", label,
                 (size_t)(100.0 * (double)done / (double)total), qw_format_bytes(total).text);
        show(meter, line);
    }
    return !qw_stop_is_pending();
}

void qw_meter_wait(qw_meter *meter, const char *label) {
    if (!is_due(meter)) return;
    char line[320];
    snprintf(line, sizeof line, "%s: %.0f s", label, qw_now() - meter->started);
    show(meter, line);
}

qw_progress qw_meter_progress(qw_meter *meter) {
    return (qw_progress){report, meter};
}
