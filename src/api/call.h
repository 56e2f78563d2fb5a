/* call.h: one HTTP request, as a route's handler sees it. */
#pragma once
#include "api/request_memory.h"
#include "api/service.h"

#define QW_MAX_BODY_BYTES (64 * QW_MIB)
#define QW_MAX_BODY_VALUES ((size_t)1050000) /* The ids of the longest context, and settings. */

typedef struct {
    const qw_service *service;
    const qw_model_set *models; /* NULL while they load. */
    /* The one that `model` names, in the body or else in the query. By default the first. */
    const qw_runtime *runtime;
    qw_sender sender;
    qw_str argument; /* The part of the path that matched the route's '*'. */
    qw_json *body;   /* An object, if the route takes one. A handler may free it early. */
    qw_buf trace;    /* The start of the request's --record line, or empty. */
    qw_reservation *reservation; /* The memory that the request holds; NULL if it is not limited. */

    /* The handler either writes the answer to `out`, or starts a request that will generate it. */
    qw_buf out;
    const char *content_type; /* NULL for JSON. */
    struct qw_generation_request *generation;
} qw_http_call;

typedef qw_status qw_handler(qw_http_call *call, qw_error *err);
