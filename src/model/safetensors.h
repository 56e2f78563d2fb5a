/* safetensors.h: the tensors of a Hugging Face model folder, sharded or not. */
#pragma once
#include "base/memory.h"
#include "model/source.h"

#define QW_SAFETENSORS_INDEX "model.safetensors.index.json"

typedef QW_ARRAY(char *) qw_shard_names;

/* The files that hold the weights: those of dir's index, or else model.safetensors. */
QW_MUST_USE qw_status qw_safetensors_shards(const char *dir, qw_shard_names *out, qw_error *err);
void qw_shard_names_free(qw_shard_names *names);

/* Reads and checks the header of every shard. */
QW_MUST_USE qw_status qw_safetensors_open(const char *dir, qw_source **out, qw_error *err);
