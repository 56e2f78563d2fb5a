/* safetensors_find.h: a model's tensors among the entries of safetensors files. */
#pragma once
#include "formats/reader.h"

/* The `find` of a qw_reader. */
QW_MUST_USE qw_status qw_safetensors_find(qw_source *source, qw_tensor *tensor, qw_error *err);

/* Whether MLX's converter has added 1 to the offset norms. */
bool qw_safetensors_has_whole_norms(const qw_catalog *catalog);
