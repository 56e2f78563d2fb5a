#include "api/admin/cache_stats.h"

#include "base/json.h"

qw_status qw_find_store(const qw_http_call *call, qw_store **out, qw_error *err) {
    *out = call->models->store;
    return *out ? QW_OK
                : QW_FAIL(err, QW_INVALID, "the server was started with --disable-prefix-cache");
}

void qw_put_cache_stats(qw_buf *out, const char *key, qw_store *store) {
    if (!store) {
        qw_json_put_null(out, key);
        return;
    }
    qw_json_begin_object(out, key);
    /* First, because this call is what notices a clear by another process. */
    qw_json_put_size(out, "epoch", qw_store_epoch(store));
    qw_store_stats stats = qw_store_get_stats(store);
    qw_json_put_bool(out, "writable", stats.writable);
    qw_json_put_size(out, "checkpoints", stats.checkpoints);
    qw_json_put_size(out, "held_bytes", stats.held_bytes + stats.record_bytes);
    qw_json_put_size(out, "written_bytes", stats.written_bytes);
    qw_json_put_size(out, "evicted_bytes", stats.evicted_bytes);
    qw_json_put_size(out, "quarantined_bytes", stats.quarantined_bytes);
    qw_json_put_size(out, "max_bytes", stats.limits.max_bytes);
    qw_json_put_number(out, "low_water", stats.limits.low_water);
    qw_json_end_object(out);
}
