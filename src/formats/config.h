/* config.h: reads a model's shape from Hugging Face's config.json. */
#pragma once
#include "model/shape.h"

/* Reads dir/config.json, and refuses settings that qwarm does not implement. */
QW_MUST_USE qw_status qw_config_read(const char *dir, qw_shape *out, qw_error *err);

/* mlx-vlm splits a model's MTP layer off into a folder that has a config.json of its own. */
typedef enum { QW_NO_SPLIT_MTP, QW_SPLIT_MTP_QWEN3_5, QW_SPLIT_MTP_QWEN4 } qw_split_mtp;

/* Fails, and gives QW_NO_SPLIT_MTP, unless dir is such a folder. */
QW_MUST_USE qw_status qw_config_read_split_mtp(const char *dir, qw_split_mtp *out, qw_error *err);
bool qw_config_is_split_mtp(const char *dir);

/* The file that 'ple_storage' names, relative to dir and inside it; NULL if the n-gram table is
 * among the weights. The caller frees it. */
QW_MUST_USE qw_status qw_config_read_manifest_name(const char *dir, char **out, qw_error *err);
