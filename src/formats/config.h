/* config.h: a Hugging Face config.json as a shape. */
#pragma once
#include "model/shape.h"

/* Reads dir/config.json, and refuses what qwarm would compute wrongly. */
QW_MUST_USE qw_status qw_config_read(const char *dir, qw_shape *out, qw_error *err);
