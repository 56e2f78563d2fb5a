/* safetensors.h: the tensors of a model folder, sharded or not, in Hugging Face's or MLX's layout.
 */
#pragma once
#include "formats/catalog.h"
#include "formats/file_names.h"
#include "model/source.h"

#define QW_SAFETENSORS_INDEX "model.safetensors.index.json"

/* Whether these files of a folder include an index or its weights. */
bool qw_safetensors_among(const qw_strings *files);

/* Which of `files` should hold the weights: those of dir's index, or else model.safetensors or
 * its numbered parts; and then a separate MTP layer, n-gram table and vision tower, if there are
 * any. dir must have config.json, and any manifest that it names. */
QW_MUST_USE qw_status qw_safetensors_shards(const char *dir, const qw_strings *files,
                                            qw_strings *out, qw_error *err);

/* Reads and checks the header of every shard. `mtp_dir`, which may be NULL, holds an MTP layer that
 * mlx-vlm split off, and that takes the place of the model's own. */
QW_MUST_USE qw_status qw_safetensors_open(const char *dir, const char *mtp_dir, qw_source **out,
                                          qw_error *err);

/* What follows the prefix in the name of a vision tower's tensor. NULL for any other tensor. */
const char *qw_safetensors_tower_name(const char *name);

/* Adds the entries of the shards that may hold the vision tower. Free the catalog even after a
 * failure. */
QW_MUST_USE qw_status qw_safetensors_add_tower_shards(const char *dir, qw_catalog *catalog,
                                                      qw_error *err);
