/* The probes, and the model's description. */
#include <inttypes.h>

#include "api/service.h"

qw_status qw_route_live(qw_http_call *call, qw_error *err) {
    qw_buf_puts(&call->out, "{\"status\":\"ok\"}");
    return QW_OK;
}

qw_status qw_route_health(qw_http_call *call, qw_error *err) {
    qw_buf_puts(&call->out, "{\"status\":\"ok\",\"ready\":true}");
    return QW_OK;
}

/* With OpenAI's fields, Anthropic's, and the context under the names that agents look for. */
qw_status qw_route_model(qw_http_call *call, qw_error *err) {
    const qw_service *service = call->service;
    size_t context = qw_engine_budget(service->chat->config.engine)->context;
    qw_buf_printf(
        &call->out,
        "{\"object\":\"model\",\"type\":\"model\",\"owned_by\":\"qwarm\",\"created\":%" PRIu64
        ",\"context_length\":%zu,\"max_model_len\":%zu",
        service->loaded_at, context, context);
    qw_json_put_text(&call->out, "id", qw_str_of(service->model_name));
    qw_json_put_text(&call->out, "display_name", qw_str_of(service->model_name));
    qw_buf_putc(&call->out, '}');
    return QW_OK;
}

qw_status qw_route_models(qw_http_call *call, qw_error *err) {
    qw_buf_puts(&call->out, "{\"object\":\"list\",\"has_more\":false,\"data\":[");
    QW_TRY(qw_route_model(call, err));
    qw_buf_puts(&call->out, "]}");
    return QW_OK;
}
