/* guard.h: who may talk to the server. Any web page can send requests to a port on loopback, so
 * a browser's are refused unless their origin was allowed. */
#pragma once
#include "api/service.h"

/* A request's headers; NULL where absent. */
typedef struct {
    const char *host, *origin, *fetch_site, *fetch_mode;
    const char *authorization, *api_key;
    bool is_front_page;
} qw_credentials;

/* QW_REFUSED, with the flag that would allow it. */
QW_MUST_USE qw_status qw_guard_browser(const qw_access *access, bool on_loopback,
                                       const qw_credentials *request, qw_error *err);

bool qw_guard_has_key(const qw_access *access, const qw_credentials *request);
