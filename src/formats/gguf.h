/* gguf.h: a model in GGUF files, as llama.cpp and Ollama write them. */
#pragma once
#include "formats/gguf_header.h"
#include "model/shape.h"
#include "model/source.h"

/* Opens a file of any name, or a split model by any of its parts. `header`, which may be NULL, gets
 * the settings and the tokenizer: they are large, so free them before the weights are loaded.
 * A model without an MTP layer takes one from a file "mtp-*.gguf" beside it, if that fits. */
QW_MUST_USE qw_status qw_gguf_open(const char *path, qw_shape *shape, qw_source **source,
                                   qw_gguf_header *header, qw_error *err);

/* Checks the first part of a download of `bytes`. Fails only if it already shows that qwarm cannot
 * run the model. */
QW_MUST_USE qw_status qw_gguf_check_start(const char *path, size_t bytes, qw_error *err);
