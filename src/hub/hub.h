/* hub.h: downloads models from the Hugging Face hub into the cache that its clients share. */
#pragma once
#include "hub/cache.h"

/* Whether the cache has a complete model of OWNER/NAME. */
bool qw_hub_has(const char *repo);

/* Gives the folder of a model or its first GGUF file, downloading what the cache lacks. A cached
 * model needs no network, unless `update` asks for the newest revision. The caller frees *path.
 * QW_REFUSED if the hub denies access to the model or does not know it. */
QW_MUST_USE qw_status qw_hub_fetch(const qw_hub_name *name, bool update, qw_progress progress,
                                   char **path, qw_error *err);

/* Downloads one small file that the caller can do without, so it gives up within seconds and does
 * not retry. After a refusal it does not ask again for a day. The caller frees *path. */
QW_MUST_USE qw_status qw_hub_fetch_optional_file(const char *repo_name, const char *file,
                                                 qw_progress progress, char **path, qw_error *err);
