/* safetensors_tensors.h: finds a model's tensors among the entries of safetensors files. */
#pragma once
#include "formats/reader.h"

/* Takes the catalog. `scheme` is config.json's. */
qw_source *qw_safetensors_source(qw_catalog catalog, qw_int_scheme scheme);

bool qw_safetensors_has_mtp(const qw_catalog *catalog);
