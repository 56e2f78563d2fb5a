/* gguf_shape.h: reads a model's shape from a GGUF header. */
#pragma once
#include "formats/gguf_header.h"
#include "model/shape.h"

/* Refuses settings that qwarm does not implement. `vocab` and `tied` are left for the caller, as
 * only the tensors show them. */
QW_MUST_USE qw_status qw_gguf_shape(const qw_gguf_header *header, qw_shape *out, qw_error *err);
