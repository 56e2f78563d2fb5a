/* remove.h: deletes one model from the cache that the hub's clients share. */
#pragma once
#include "hub/name.h"

/* Deletes the model's weights from the snapshots that its name reaches. Its settings, tokenizer and
 * sidecars go too once the repository holds nothing else. A blob that any other file still links to
 * stays. Without a quantisation, a name must not stand for one of several GGUF models.
 * QW_NOT_FOUND if the cache has no such model, whole or in part. */
QW_MUST_USE qw_status qw_hub_remove(const qw_hub_name *name, size_t *freed_bytes, qw_error *err);
