/* safetensors_tensors.h: finds a model's tensors among the entries of safetensors files. */
#pragma once
#include "formats/reader.h"

/* Whether the MTP layer's offset norms hold w or 1 + w. */
typedef enum { QW_MTP_NORMS_UNKNOWN, QW_MTP_NORMS_PLAIN, QW_MTP_NORMS_SHIFTED } qw_mtp_norms;

/* Takes the catalog. `scheme` is config.json's. */
qw_source *qw_safetensors_source(qw_catalog catalog, qw_int_scheme scheme, qw_mtp_norms mtp_norms);

bool qw_safetensors_has_mtp(const qw_catalog *catalog);
