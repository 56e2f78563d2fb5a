/* progress.h: shows long work, as one changing line on a terminal and as plain lines in a log, and
 * abandons it when SIGINT or SIGTERM is pending. */
#pragma once
#include "base/common.h"

/* Starts zeroed. */
typedef struct {
    double started, next_line;
    bool shown;
} qw_meter;

qw_progress qw_meter_progress(qw_meter *meter);

/* For work of unknown length: shows how long it has taken. */
void qw_meter_wait(qw_meter *meter, const char *label);

/* Ends a line that failed work left on the terminal. */
void qw_meter_clear(qw_meter *meter);
