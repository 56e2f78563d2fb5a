/* The routes that only report. */
#include <inttypes.h>

#include "api/exchange.h"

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
    qw_put_field(&call->out, "id", qw_str_of(service->model_name));
    qw_put_field(&call->out, "display_name", qw_str_of(service->model_name));
    qw_buf_putc(&call->out, '}');
    return QW_OK;
}

qw_status qw_route_models(qw_http_call *call, qw_error *err) {
    qw_buf_puts(&call->out, "{\"object\":\"list\",\"has_more\":false,\"data\":[");
    QW_TRY(qw_route_model(call, err));
    qw_buf_puts(&call->out, "]}");
    return QW_OK;
}

qw_status qw_route_status(qw_http_call *call, qw_error *err) {
    const qw_chat_config *chat = &call->service->chat->config;
    qw_engine_load load = qw_engine_get_load(chat->engine);
    qw_buf_printf(&call->out,
                  "{\"status\":\"%s\",\"num_running\":%zu,\"num_waiting\":%zu,\"context\":%zu",
                  load.running + load.waiting > 0 ? "generating" : "idle", load.running,
                  load.waiting, qw_engine_budget(chat->engine)->context);
    qw_put_field(&call->out, "model", qw_str_of(call->service->model_name));
    qw_put_field(&call->out, "backend", qw_str_of(call->service->backend_name));
    qw_buf_puts(&call->out, ",\"cache\":");
    if (chat->store)
        qw_put_cache_stats(&call->out, chat->store);
    else
        qw_buf_puts(&call->out, "null");
    qw_buf_putc(&call->out, '}');
    return QW_OK;
}

void qw_put_cache_stats(qw_buf *out, qw_store *store) {
    qw_store_stats s = qw_store_get_stats(store);
    qw_buf_printf(
        out,
        "{\"writable\":%s,\"checkpoints\":%zu,\"held_bytes\":%zu,\"written_bytes\":%zu,"
        "\"evicted_bytes\":%zu,\"quarantined_bytes\":%zu,\"max_bytes\":%zu,\"low_water\":%g}",
        s.writable ? "true" : "false", s.checkpoints, s.held_bytes + s.note_bytes, s.written_bytes,
        s.evicted_bytes, s.quarantined_bytes, s.limits.max_bytes, s.limits.low_water);
}
