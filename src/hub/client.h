/* client.h: GET requests to the hub.
 *
 * A failure that may pass is retried after the delay that the hub asks for, or else with
 * exponential backoff. The token goes only to the hub's own host, and a request that is refused
 * with it is tried without it. */
#pragma once
#include "base/buffer.h"
#include "base/json.h"

typedef enum { QW_HUB_PERSIST, QW_HUB_TRY_ONCE } qw_hub_effort;

typedef struct {
    char *endpoint; /* Without a final slash. */
    char *token;    /* Or NULL. */
    void *curl;
    qw_hub_effort effort;
    qw_progress progress;
    bool has_answered;   /* The hub has, at least once. */
    bool token_rejected; /* It is no longer sent. */
} qw_hub_client;

/* Reads HF_ENDPOINT and the token. Close the client even on failure. */
QW_MUST_USE qw_status qw_hub_client_open(qw_hub_client *client, qw_hub_effort effort,
                                         qw_progress progress, qw_error *err);
void qw_hub_client_close(qw_hub_client *client);

/* *next_page, which the caller frees, is the URL of the next page or NULL. */
QW_MUST_USE qw_status qw_hub_get_json(qw_hub_client *client, const char *url, qw_json **out,
                                      char **next_page, qw_error *err);

/* Continues the file behind fd, which is open for appending, until it has all `size` bytes or at
 * least `enough`. */
QW_MUST_USE qw_status qw_hub_get_file(qw_hub_client *client, const char *url, const char *label,
                                      int fd, size_t size, size_t enough, qw_error *err);
