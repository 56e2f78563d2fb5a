/* listener.h: the server's socket. It is opened before the model loads, so a busy port shows at
 * once. */
#pragma once
#include "base/error.h"

typedef struct {
    int fd;
    bool on_loopback;
    char url[300]; /* With the port that was really bound, since 0 asks for any. */
} qw_listener;

QW_MUST_USE qw_status qw_listen(const char *host, unsigned port, qw_listener *out, qw_error *err);
