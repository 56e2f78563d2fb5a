/* config.h: reads a model's shape from Hugging Face's config.json. */
#pragma once
#include "model/shape.h"

/* Reads dir/config.json, and refuses settings that qwarm does not implement. */
QW_MUST_USE qw_status qw_config_read(const char *dir, qw_shape *out, qw_error *err);

/* The file that 'ple_storage' names, relative to dir and inside it; NULL if the n-gram table is
 * among the weights. The caller frees it. */
QW_MUST_USE qw_status qw_config_read_manifest_name(const char *dir, char **out, qw_error *err);
