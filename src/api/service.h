/* service.h: what the routes serve from, and one request as they see it. */
#pragma once
#include "api/admin/metrics.h"
#include "api/record.h"

#define QW_MAX_BODY_BYTES (64 * QW_MIB)
#define QW_MAX_BODY_VALUES ((size_t)1000000)

typedef struct {
    const char *api_key; /* Or NULL. */
    qw_names origins, hosts;
} qw_access;

typedef struct {
    qw_access access;
    qw_recorder *recorder; /* Or NULL. */
    qw_metrics *metrics;
    const char *metrics_prefix;

    /* Valid once `ready` is set. */
    qw_chat *chat;
    const char *model_name;
    const char *backend_name;
    uint64_t loaded_at; /* Seconds since 1970. */
    atomic_bool ready;
} qw_service;

typedef struct {
    const qw_service *service;
    qw_str argument; /* What the route's '*' stood for. */
    qw_json *body;   /* An object, for routes that take one. A handler may take it over. */
    qw_json *trace;  /* This request as --record writes it, or NULL. Likewise. */

    /* The answer, or an exchange that will produce it. */
    qw_buf out;
    const char *content_type; /* NULL for JSON. */
    struct qw_generation_request *exchange;
} qw_http_call;

typedef qw_status qw_handler(qw_http_call *call, qw_error *err);

/* info.c */
qw_handler qw_route_live, qw_route_health, qw_route_models, qw_route_model;
/* prometheus.c, dashboard.c and status.c */
qw_handler qw_route_metrics, qw_route_dashboard, qw_route_status, qw_route_requests;
void qw_put_cache_stats(qw_buf *out, qw_store *store);
/* control.c */
qw_handler qw_route_cancel, qw_route_cache_clear, qw_route_cache_limits;
/* tokens.c */
qw_handler qw_route_tokenize, qw_route_detokenize, qw_route_tokenizer_info;
/* One file per protocol. */
qw_handler qw_route_chat, qw_route_apply_template, qw_route_completions, qw_route_responses,
    qw_route_messages, qw_route_count_tokens;
