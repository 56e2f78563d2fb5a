/* http.h: the HTTP server, with a thread per connection. */
#pragma once
#include "api/listener.h"
#include "api/service.h"

typedef struct qw_http qw_http;

/* Takes over the listener's socket, even on failure, and borrows the service until it stops. Raises
 * the process's soft limit on open files. */
QW_MUST_USE qw_status qw_http_start(const qw_listener *listener, const qw_service *service,
                                    qw_http **out, qw_error *err);

/* Gives open requests a moment to send their last bytes. Stop the engine first. Accepts NULL. */
void qw_http_stop(qw_http *http);
