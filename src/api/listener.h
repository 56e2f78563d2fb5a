/* listener.h: the server's socket. It is opened before the model loads, so that a port that is in
 * use is reported at once. */
#pragma once
#include "base/error.h"

typedef struct {
    int fd;
    bool on_loopback;
    char url[300]; /* Has the port that was bound; port 0 lets the system choose one. */
} qw_listener;

QW_MUST_USE qw_status qw_listen(const char *host, unsigned port, qw_listener *out, qw_error *err);
