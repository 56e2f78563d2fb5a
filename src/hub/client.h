/* client.h: GET requests to the hub. The token goes to the hub's own host and nowhere else. */
#pragma once
#include "base/buffer.h"
#include "base/json.h"

typedef struct {
    char *endpoint; /* Without a final slash. */
    char *token;    /* Or NULL. */
    void *curl;
    qw_progress progress;
} qw_hub_client;

/* `name` under HF_HOME or its default. The caller frees it. */
char *qw_hub_home_path(const char *name);

/* Reads HF_ENDPOINT and the token. Close the client even on failure. */
QW_MUST_USE qw_status qw_hub_client_open(qw_hub_client *client, qw_progress progress,
                                         qw_error *err);
void qw_hub_client_close(qw_hub_client *client);

/* *next_page, which the caller frees, is the URL of the next page or NULL. */
QW_MUST_USE qw_status qw_hub_get_json(qw_hub_client *client, const char *url, qw_json **out,
                                      char **next_page, qw_error *err);

/* Continues the file behind fd, which is open for appending, until it has all `size` bytes or at
 * least `enough`. */
QW_MUST_USE qw_status qw_hub_get_file(qw_hub_client *client, const char *url, const char *label,
                                      int fd, size_t size, size_t enough, qw_error *err);
