/* handlers.h: the routes that describe and control the server. */
#pragma once
#include "api/call.h"

/* info.c */
qw_handler qw_route_live, qw_route_health, qw_route_models, qw_route_model;
/* prometheus.c */
qw_handler qw_route_metrics;
/* dashboard.c */
qw_handler qw_route_dashboard;
/* status.c */
qw_handler qw_route_status, qw_route_requests, qw_route_cache_stats;
/* control.c */
qw_handler qw_route_cancel, qw_route_cache_clear, qw_route_cache_forget, qw_route_cache_limits;
