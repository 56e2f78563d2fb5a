/* cache_stats.h: the store's figures, as /v1/status and the /v1/cache routes give them. */
#pragma once
#include "api/call.h"

/* Fails if the server has none. */
QW_MUST_USE qw_status qw_find_store(const qw_http_call *call, qw_store **out, qw_error *err);

/* Writes an object, or null if there is no store. `key` is as for the JSON writer. */
void qw_put_cache_stats(qw_buf *out, const char *key, qw_store *store);
