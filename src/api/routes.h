/* routes.h: which handler serves which request. */
#pragma once
#include "api/call.h"
#include "api/failure.h"

enum {
    QW_ROUTE_NO_KEY = 1,
    QW_ROUTE_WHILE_LOADING = 2, /* It does not need the model. */
    QW_ROUTE_BODY = 4,          /* It takes a JSON object. */
    QW_ROUTE_RECORDED = 8,      /* --record writes its requests. */
};

typedef struct {
    const char *method, *path; /* A '*' in the path stands for any text. */
    qw_handler *handler;
    unsigned flags;
} qw_route;

/* Finds a route however the client's base URL ends: a leading /v1 may be missing or repeated, and
 * slashes may be repeated around it or trail. HEAD is served as GET. If there is no route,
 * *other_method is a method that the path does have, or NULL. */
const qw_route *qw_route_find(const char *method, const char *path, qw_str *argument,
                              const char **other_method);

/* Explains why qw_route_find found nothing, and what to use instead. Returns 404 or 405. */
unsigned qw_route_explain_miss(const char *method, const char *path, qw_error *why);

/* Which protocol's error shape a client of this path expects. */
qw_dialect qw_route_dialect(const char *path);
