/* config.h: a Hugging Face config.json as a shape. */
#pragma once
#include "model/shape.h"

/* Far beyond any released model, and small enough that no product of sizes overflows. */
#define QW_MAX_WIDTH ((size_t)1 << 20)
#define QW_MAX_VOCAB ((size_t)1 << 22)
#define QW_MAX_CONTEXT ((size_t)1 << 30)
enum { QW_MAX_HEADS = 1024 };

/* Reads dir/config.json, and refuses what qwarm would compute wrongly. */
QW_MUST_USE qw_status qw_config_read(const char *dir, qw_shape *out, qw_error *err);
