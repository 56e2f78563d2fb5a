/* cache_stats.h: the store's figures, as /v1/status and the /v1/cache routes give them. */
#pragma once
#include "base/buffer.h"
#include "store/store.h"

/* Writes an object, or null if there is no store. `key` is as for the JSON writer. */
void qw_put_cache_stats(qw_buf *out, const char *key, qw_store *store);
