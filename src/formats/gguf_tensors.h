/* gguf_tensors.h: finds a model's tensors, by Hugging Face's names, in GGUF files. */
#pragma once
#include "formats/reader.h"

#define QW_GGUF_EMBEDDING "token_embd.weight"
#define QW_GGUF_HEAD "output.weight"

/* Takes the catalog. */
qw_source *qw_gguf_source(qw_catalog catalog, const qw_shape *shape);

/* Whether qwarm reads a tensor of this name. *layer is N for "blk.N.", or else SIZE_MAX. */
bool qw_gguf_name_is_known(const char *name, size_t *layer);

QW_MUST_USE qw_status qw_gguf_check_type(const qw_entry *entry, qw_error *err);

/* Whether the catalog has an MTP layer for a model of this shape. */
bool qw_gguf_has_mtp(const qw_catalog *catalog, const qw_shape *shape);
