/* server.h: a whole server inside this process. Its threads inherit the caller's signal mask. */
#pragma once
#include "api/http.h"
#include "cli/options.h"

typedef struct {
    qw_listener listener;
    qw_service service;
    qw_http *http;
    qw_model_set models;
} qw_server;

/* Listens, loads the models (with none, the default one) and returns once requests are served.
 * Borrows `options`. Stop the server even after a failure. */
QW_MUST_USE qw_status qw_server_start(qw_server *server, const qw_names *models,
                                      const qw_options *options, qw_error *err);

/* Ends every request, saves the live conversation and frees everything. */
void qw_server_stop(qw_server *server);
