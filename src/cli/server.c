#include "cli/server.h"

#include <ctype.h>

#include "base/log.h"
#include "cli/progress.h"

static qw_status check_prefix(const char *prefix, qw_error *err) {
    bool valid = !isdigit((unsigned char)prefix[0]);
    for (const char *c = prefix; *c; c++) valid &= isalnum((unsigned char)*c) || *c == '_';
    if (valid) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "--metrics-prefix: '%s' may only hold letters, digits and _, and no digit first",
                   prefix);
}

qw_status qw_server_start(qw_server *server, const qw_names *models, const qw_options *options,
                          qw_error *err) {
    *server = (qw_server){.service = {.access = options->access,
                                      .metrics = qw_metrics_create(),
                                      .metrics_prefix = options->metrics_prefix}};
    qw_service *service = &server->service;
    QW_TRY(check_prefix(options->metrics_prefix, err));
    if (options->record_path)
        QW_TRY(qw_recorder_open(options->record_path, &service->recorder, err));
    QW_TRY(qw_listen(options->host, (unsigned)options->port, &server->listener, err));
    QW_TRY(qw_http_start(&server->listener, service, &server->http, err));
    if (!server->listener.on_loopback && !options->access.api_key)
        qw_warn("anyone who can reach %s can use this server; set --api-key", server->listener.url);
    qw_meter meter = {0};
    qw_status st =
        qw_model_set_open(&server->models, models, &options->runtime,
                          qw_metrics_observer(service->metrics), qw_meter_progress(&meter), err);
    qw_meter_clear(&meter);
    if (st == QW_OK) atomic_store(&service->models, &server->models);
    return st;
}

void qw_server_stop(qw_server *server) {
    qw_model_set_stop(&server->models);
    qw_http_stop(server->http);
    qw_model_set_close(&server->models);
    qw_recorder_close(server->service.recorder);
    qw_metrics_free(server->service.metrics);
}
