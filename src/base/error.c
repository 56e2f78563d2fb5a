#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void qw_error_set(qw_error *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
}

void qw_error_prefix(qw_error *err, const char *format, ...) {
    qw_error context;
    qw_error cause = *err;
    va_list args;
    va_start(args, format);
    vsnprintf(context.message, sizeof context.message, format, args);
    va_end(args);
    qw_error_set(err, "%s: %s", context.message, cause.message);
}
