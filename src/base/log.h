/* log.h: one line at a time to standard error. Thread-safe.
 * Control characters are escaped, so users' text cannot forge a line or drive the terminal. */
#pragma once
#include "base/buffer.h"

void qw_log(const char *format, ...) QW_PRINTF(1);
void qw_warn(const char *format, ...) QW_PRINTF(1);

/* Why the program is about to exit: "qwarm: message", without a time. */
void qw_log_fatal(const char *message);

/* Appends text with its control characters escaped, except those in `kept`. */
void qw_escape_controls(qw_buf *out, qw_str text, const char *kept);
