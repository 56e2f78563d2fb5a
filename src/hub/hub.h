/* hub.h: models by name from the Hugging Face hub, in the cache that its other clients share. */
#pragma once
#include "base/error.h"

/* Whether name has the form OWNER/NAME or OWNER/NAME:QUANT. */
bool qw_hub_is_name(const char *name);

/* Whether the cache has all of OWNER/NAME. */
bool qw_hub_has(const char *name);

/* Gives the folder of a model or its first GGUF file, downloading what the cache lacks. A model
 * that is whole in the cache needs no network, unless `update` asks the hub for its newest
 * revision. The caller frees *path. QW_REFUSED if the hub answers that the model is not to be had.
 */
QW_MUST_USE qw_status qw_hub_fetch(const char *name, bool update, qw_progress progress, char **path,
                                   qw_error *err);
