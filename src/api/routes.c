#include "api/routes.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "api/admin/handlers.h"
#include "api/protocols/handlers.h"
#include "base/nearest.h"

enum {
    PROBE = QW_ROUTE_NO_KEY | QW_ROUTE_WHILE_LOADING,
    TRAFFIC = QW_ROUTE_BODY | QW_ROUTE_RECORDED
};

static const qw_route ROUTES[] = {
    {"POST", "/v1/chat/completions", qw_route_chat, TRAFFIC},
    {"POST", "/v1/completions", qw_route_completions, TRAFFIC},
    {"POST", "/v1/responses", qw_route_responses, TRAFFIC},
    {"POST", "/v1/messages", qw_route_messages, TRAFFIC},
    {"POST", "/v1/messages/count_tokens", qw_route_count_tokens, TRAFFIC},
    {"GET", "/v1/models", qw_route_models, 0},
    {"GET", "/v1/models/*", qw_route_model, 0},

    {"POST", "/api/chat", qw_route_ollama_chat, TRAFFIC},
    {"POST", "/api/generate", qw_route_ollama_generate, TRAFFIC},
    {"POST", "/api/show", qw_route_ollama_show, QW_ROUTE_BODY},
    {"GET", "/api/tags", qw_route_ollama_tags, 0},
    {"GET", "/api/ps", qw_route_ollama_ps, 0},
    {"GET", "/api/version", qw_route_ollama_version, QW_ROUTE_WHILE_LOADING},

    {"POST", "/infill", qw_route_infill, TRAFFIC},
    {"POST", "/completion", qw_route_llama_completion, TRAFFIC},
    {"POST", "/tokenize", qw_route_tokenize, QW_ROUTE_BODY},
    {"POST", "/detokenize", qw_route_detokenize, QW_ROUTE_BODY},
    {"POST", "/apply-template", qw_route_apply_template, QW_ROUTE_BODY},
    {"GET", "/tokenizer_info", qw_route_tokenizer_info, 0},

    {"GET", "/health", qw_route_health, QW_ROUTE_NO_KEY},
    {"GET", "/health/ready", qw_route_health, QW_ROUTE_NO_KEY},
    {"GET", "/readyz", qw_route_health, QW_ROUTE_NO_KEY},
    {"GET", "/healthz", qw_route_live, PROBE},
    {"GET", "/livez", qw_route_live, PROBE},
    {"GET", "", qw_route_dashboard, PROBE},
    {"GET", "/dashboard/*", qw_route_dashboard, PROBE},

    {"GET", "/v1/status", qw_route_status, 0},
    {"GET", "/metrics", qw_route_metrics, 0},
    {"GET", "/v1/requests", qw_route_requests, 0},
    {"POST", "/v1/requests/*/cancel", qw_route_cancel, 0},
    {"DELETE", "/v1/requests/*", qw_route_cancel, 0},
    {"GET", "/v1/cache/stats", qw_route_cache_stats, 0},
    {"DELETE", "/v1/cache", qw_route_cache_clear, 0},
    {"DELETE", "/v1/cache/conversations/*", qw_route_cache_forget, 0},
    {"POST", "/v1/cache/clear", qw_route_cache_clear, 0},
    {"POST", "/v1/cache/limits", qw_route_cache_limits, QW_ROUTE_BODY},
};

#define USE_CHAT "use /v1/chat/completions, /v1/responses or /v1/messages"
#define NO_REGISTRY                                                                                \
    "qwarm does not build or publish models; name a folder or GGUF file in `qwarm serve`"

/* Advice for paths of other servers. The first entry that matches is used. */
static const struct {
    const char *pattern, *advice;
} FOREIGN_ROUTES[] = {
    {"*/embed*", "embeddings come from another family of models, which qwarm does not run; use a "
                 "separate server for embeddings, such as llama.cpp's llama-server --embeddings"},
    {"*/rerank*", "qwarm only generates text; use a separate server for reranking"},
    {"/api/pull", "download a model with `qwarm pull`, and name it in `qwarm serve`"},
    {"/api/delete", "delete a model with `qwarm rm`"},
    {"/api/create", NO_REGISTRY},
    {"/api/copy", NO_REGISTRY},
    {"/api/push", NO_REGISTRY},
    {"/api/blobs/*", NO_REGISTRY},
    {"/complete", "use /v1/messages"},
    {"/generate*", "use /v1/completions"},
    {"/fim/completions", "use /v1/completions with 'suffix', or /infill"},
    {"/props", "use /v1/models or /v1/status"},
    {"/slots*", "use /v1/status"},
    {"/responses/input_tokens", "count tokens with /v1/messages/count_tokens or /tokenize"},
    {"/responses/*", "qwarm stores no responses; send the whole conversation to /v1/responses, and "
                     "cancel with POST /v1/requests/ID/cancel"},
    {"/conversations*",
     "qwarm stores no conversations; send the whole conversation to /v1/responses"},
    {"*/batches*", "qwarm has no batch API; send each request by itself"},
    {"/audio/*", "qwarm only generates text; use a separate server for speech"},
    {"/images/*", "qwarm only generates text; use a separate server for images"},
};

/* The path without any leading /v1 and without trailing slashes. */
static qw_str unversioned(const char *path) {
    qw_str rest = qw_str_of(path);
    while (qw_str_ends(rest, "/")) rest.size--;
    while (qw_str_starts(rest, "//") || qw_str_starts(rest, "/v1/") || qw_str_is(rest, "/v1"))
        rest = qw_str_from(rest, rest.data[1] == '/' ? 1 : strlen("/v1"));
    return rest;
}

static bool matches(const qw_route *route, qw_str path, qw_str *argument) {
    qw_str pattern = unversioned(route->path);
    size_t star = qw_str_find(pattern, QW_STR("*"));
    if (star == QW_NOWHERE) return qw_str_equal(path, pattern);
    qw_str suffix = qw_str_from(pattern, star + 1);
    if (path.size <= star + suffix.size || memcmp(path.data, pattern.data, star) != 0 ||
        !qw_str_ends(path, suffix.data))
        return false;
    *argument = qw_str_slice(path, star, path.size - suffix.size);
    return true;
}

const qw_route *qw_route_find(const char *method, const char *path, qw_str *argument,
                              const char **other_method) {
    qw_str bare = unversioned(path);
    if (strcmp(method, "HEAD") == 0) method = "GET";
    *other_method = NULL;
    for (const qw_route *route = ROUTES; route < ROUTES + QW_COUNT(ROUTES); route++) {
        if (!matches(route, bare, argument)) continue;
        if (strcmp(method, route->method) == 0) return route;
        if (!*other_method) *other_method = route->method;
    }
    return NULL;
}

static const char *foreign_route_advice(qw_str path) {
    char *text = qw_format("%.*s", (int)qw_min(path.size, 200), path.data);
    const char *advice = NULL;
    for (size_t i = 0; i < QW_COUNT(FOREIGN_ROUTES) && !advice; i++)
        if (fnmatch(FOREIGN_ROUTES[i].pattern, text, 0) == 0) advice = FOREIGN_ROUTES[i].advice;
    free(text);
    return advice;
}

/* The route that the path is a misspelling of, or else the first that it ends in, as it does when
 * the base URL is wrong. May be NULL. */
static const qw_route *likely_route(qw_str path) {
    qw_nearest nearest = {.typed = path};
    const qw_route *misspelled = NULL;
    const qw_route *ending = NULL;
    for (const qw_route *route = ROUTES; route < ROUTES + QW_COUNT(ROUTES); route++) {
        qw_str name = unversioned(route->path);
        if (name.size == 0 || qw_str_has(name, "*")) continue;
        if (!ending && qw_str_ends(path, name.data)) ending = route;
        qw_nearest_offer(&nearest, name);
        if (nearest.best.data == name.data) misspelled = route;
    }
    return misspelled ? misspelled : ending;
}

unsigned qw_route_explain_miss(const char *method, const char *path, qw_error *why) {
    qw_str bare = unversioned(path);
    qw_str argument;
    const char *other_method = NULL;
    qw_route_find(method, path, &argument, &other_method);
    if (other_method) {
        qw_error_set(why, "%.100s takes %s, not %.20s%s", path, other_method, method,
                     bare.size == 0 ? "; to generate text, " USE_CHAT : "");
        return 405;
    }
    const char *advice = foreign_route_advice(bare);
    const qw_route *likely = advice ? NULL : likely_route(bare);
    if (likely)
        qw_error_set(why, "did you mean %s %s?", likely->method, likely->path);
    else
        qw_error_set(why, "%s",
                     advice ? advice
                            : "to generate text, " USE_CHAT "; /v1/models describes the model");
    qw_error_prefix(why, "there is no route %.100s", path);
    return 404;
}

qw_dialect qw_route_dialect(const char *path) {
    qw_str bare = unversioned(path);
    if (strstr(path, "/messages")) return QW_ANTHROPIC;
    /* /api/v1 is the base URL of some OpenAI-compatible servers. */
    return qw_str_starts(bare, "/api/") && !qw_str_starts(bare, "/api/v1/") ? QW_OLLAMA : QW_OPENAI;
}
