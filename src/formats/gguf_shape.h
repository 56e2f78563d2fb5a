/* gguf_shape.h: a GGUF file's settings as a shape. */
#pragma once
#include "formats/gguf_header.h"
#include "model/shape.h"

/* Refuses what qwarm would compute wrongly. Leaves out what only the tensors tell: the size of the
 * vocabulary, and whether the head is tied. */
QW_MUST_USE qw_status qw_gguf_shape(const qw_gguf_header *header, qw_shape *out, qw_error *err);
