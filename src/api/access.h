/* access.h: who may use the server. Any web page can send requests to a port on loopback, so a
 * browser's requests are refused unless their origin is allowed. */
#pragma once
#include "base/memory.h"

typedef struct {
    const char *api_key; /* NULL if none is required. */
    qw_names origins, hosts;
} qw_access;

/* A request's headers; NULL where absent. */
typedef struct {
    const char *host, *origin, *fetch_site, *fetch_mode;
    const char *authorization, *api_key;
    bool is_front_page;
} qw_credentials;

/* Fails with QW_REFUSED, and names the flag that would allow the request. */
QW_MUST_USE qw_status qw_access_check_origin(const qw_access *access, bool on_loopback,
                                             const qw_credentials *request, qw_error *err);

bool qw_access_has_key(const qw_access *access, const qw_credentials *request);
