/* service.h: the state that all routes share. */
#pragma once
#include <stdatomic.h>

#include "api/access.h"
#include "api/admin/metrics.h"
#include "api/record.h"
#include "runtime/model_set.h"

/* Its owner fills it in, and keeps what it points to alive until the HTTP server has stopped. */
typedef struct {
    qw_access access;
    qw_recorder *recorder; /* NULL without --record. */
    qw_metrics *metrics;
    const char *metrics_prefix;
    /* NULL until the models are loaded. Only QW_ROUTE_WHILE_LOADING routes are served before. */
    _Atomic(const qw_model_set *) models;
} qw_service;
