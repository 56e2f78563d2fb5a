/* routes.h: which handler serves which request. */
#pragma once
#include "api/failure.h"
#include "api/service.h"

enum {
    QW_ROUTE_OPEN = 1,  /* Needs no key. */
    QW_ROUTE_EARLY = 2, /* Answers while the model loads. */
    QW_ROUTE_BODY = 4,  /* Takes a JSON object. */
    QW_ROUTE_RECORDED = 8,
};

typedef struct {
    const char *method, *path; /* A '*' in the path stands for any text. */
    qw_handler *handler;
    unsigned flags;
} qw_route;

/* HEAD goes where GET does. Without a route, *other_method is one that the path has, or NULL. */
const qw_route *qw_route_find(const char *method, const char *path, qw_str *argument,
                              const char **other_method);

qw_dialect qw_route_dialect(const char *path);
