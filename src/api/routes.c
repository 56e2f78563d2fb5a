#include "api/routes.h"

enum { PROBE = QW_ROUTE_OPEN | QW_ROUTE_EARLY, TRAFFIC = QW_ROUTE_BODY | QW_ROUTE_RECORDED };

static const qw_route ROUTES[] = {
    {"POST", "/v1/chat/completions", qw_route_chat, TRAFFIC},
    {"POST", "/v1/completions", qw_route_completions, TRAFFIC},
    {"POST", "/v1/responses", qw_route_responses, TRAFFIC},
    {"POST", "/v1/messages", qw_route_messages, TRAFFIC},
    {"POST", "/v1/messages/count_tokens", qw_route_count_tokens, TRAFFIC},
    {"GET", "/v1/models", qw_route_models, 0},
    {"GET", "/v1/models/*", qw_route_model, 0},

    {"POST", "/tokenize", qw_route_tokenize, QW_ROUTE_BODY},
    {"POST", "/detokenize", qw_route_detokenize, QW_ROUTE_BODY},
    {"POST", "/apply-template", qw_route_apply_template, QW_ROUTE_BODY},
    {"GET", "/tokenizer_info", qw_route_tokenizer_info, 0},

    {"GET", "/health", qw_route_health, QW_ROUTE_OPEN},
    {"GET", "/health/ready", qw_route_health, QW_ROUTE_OPEN},
    {"GET", "/readyz", qw_route_health, QW_ROUTE_OPEN},
    {"GET", "/healthz", qw_route_live, PROBE},
    {"GET", "/livez", qw_route_live, PROBE},
    {"GET", "", qw_route_dashboard, PROBE},
    {"GET", "/dashboard/*", qw_route_dashboard, PROBE},

    {"GET", "/v1/status", qw_route_status, 0},
    {"GET", "/metrics", qw_route_metrics, 0},
    {"GET", "/v1/requests", qw_route_requests, 0},
    {"POST", "/v1/requests/*/cancel", qw_route_cancel, 0},
    {"DELETE", "/v1/requests/*", qw_route_cancel, 0},
    {"POST", "/v1/cache/clear", qw_route_cache_clear, 0},
    {"POST", "/v1/cache/limits", qw_route_cache_limits, QW_ROUTE_BODY},
};

static bool matches(const char *pattern, qw_str path, qw_str *argument) {
    const char *star = strchr(pattern, '*');
    if (!star) return qw_str_is(path, pattern);
    size_t before = (size_t)(star - pattern);
    size_t after = strlen(star + 1);
    if (path.size <= before + after || memcmp(path.data, pattern, before) != 0 ||
        !qw_str_ends(path, star + 1))
        return false;
    *argument = qw_str_slice(path, before, path.size - after);
    return true;
}

const qw_route *qw_route_find(const char *method, const char *path, qw_str *argument,
                              const char **other_method) {
    qw_str bare = qw_str_of(path);
    /* A base URL that ends in a slash doubles it. */
    while (qw_str_starts(bare, "//")) bare = qw_str_from(bare, 1);
    if (qw_str_ends(bare, "/")) bare.size--;
    if (strcmp(method, "HEAD") == 0) method = "GET";
    *other_method = NULL;
    for (const qw_route *route = ROUTES; route < ROUTES + QW_COUNT(ROUTES); route++) {
        if (!matches(route->path, bare, argument)) continue;
        if (strcmp(method, route->method) == 0) return route;
        if (!*other_method) *other_method = route->method;
    }
    return NULL;
}

qw_dialect qw_route_dialect(const char *path) {
    return strstr(path, "/v1/messages") ? QW_ANTHROPIC : QW_OPENAI;
}
