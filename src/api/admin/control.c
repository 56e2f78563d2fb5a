/* The routes that change the server's state. */
#include <stdio.h>
#include <stdlib.h>

#include "api/admin/cache_stats.h"
#include "api/admin/handlers.h"
#include "base/log.h"
#include "base/units.h"

qw_status qw_route_cancel(qw_http_call *call, qw_error *err) {
    char id[QW_ID_SIZE];
    snprintf(id, sizeof id, "%.*s", (int)qw_min(call->argument.size, sizeof id),
             call->argument.data);
    if (!*id || !qw_model_set_cancel(call->models, id))
        return QW_FAIL(err, QW_NOT_FOUND, "no request with the id '%s' is running or waiting", id);
    qw_json_begin_object(&call->out, NULL);
    qw_json_put_bool(&call->out, "cancelled", true);
    qw_json_put_string(&call->out, "id", id);
    qw_json_end_object(&call->out);
    return QW_OK;
}

qw_status qw_route_cache_clear(qw_http_call *call, qw_error *err) {
    qw_store *store = NULL;
    QW_TRY(qw_find_store(call, &store, err));
    qw_status st = qw_model_set_clear(call->models, err);
    qw_history_advance(qw_metrics_history(call->service->metrics), qw_store_epoch(store));
    QW_TRY(st);
    qw_log("cache: cleared");
    qw_put_cache_stats(&call->out, NULL, store);
    return QW_OK;
}

qw_status qw_route_cache_forget(qw_http_call *call, qw_error *err) {
    enum { ID_DIGITS = 16 };
    qw_store *store = NULL;
    QW_TRY(qw_find_store(call, &store, err));
    qw_str text = call->argument;
    bool is_id = text.size == ID_DIGITS && strspn(text.data, "0123456789abcdef") == ID_DIGITS;
    uint64_t id = is_id ? strtoull(text.data, NULL, 16) : 0;
    qw_status st = QW_NOT_FOUND;
    for (size_t i = 0; i < call->models->count && st == QW_NOT_FOUND; i++)
        st = qw_chat_forget_conversation(call->models->items[i].chat, id, err);
    if (is_id) qw_history_forget(qw_metrics_history(call->service->metrics), id);
    QW_TRY(st);
    qw_log("cache: forgot the conversation %.*s", ID_DIGITS, text.data);
    qw_put_cache_stats(&call->out, NULL, store);
    return QW_OK;
}

qw_status qw_route_cache_limits(qw_http_call *call, qw_error *err) {
    qw_store *store = NULL;
    QW_TRY(qw_find_store(call, &store, err));
    qw_store_limits limits = qw_store_get_stats(store).limits;
    const qw_json *cap = qw_json_get(call->body, "max_bytes");
    if (!cap && !qw_json_get(call->body, "low_water"))
        return QW_FAIL(err, QW_INVALID, "give 'max_bytes', 'low_water' or both");
    if (cap && !qw_json_as_size(cap, SIZE_MAX / 4, &limits.max_bytes) &&
        !qw_parse_size(qw_json_text(cap).data, &limits.max_bytes))
        return QW_FAIL(
            err, QW_INVALID,
            "'max_bytes' must be a number of bytes or a size such as \"50GiB\"; 0 is no cap");
    float low_water = (float)limits.low_water;
    QW_TRY(qw_json_read_float(call->body, "low_water", 0.01, 1, &low_water, err));
    limits.low_water = (double)low_water;
    qw_store_set_limits(store, limits);
    qw_log("cache: the cap is now %s, and the low-water mark %g",
           limits.max_bytes ? qw_format_bytes(limits.max_bytes).text : "off", limits.low_water);
    qw_put_cache_stats(&call->out, NULL, store);
    return QW_OK;
}
