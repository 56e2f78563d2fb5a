/* model_name.h: compares the name that a client asks for with the name of a model. */
#pragma once
#include "base/buffer.h"

typedef enum { QW_OTHER_NAME, QW_SHORT_NAME, QW_FULL_NAME } qw_name_match;

/* Case and Ollama's ":latest" never count. A short name leaves out the owner or the folder, and may
 * leave out ".gguf" or the ":QUANT" as well. */
qw_name_match qw_match_model_name(const char *model, qw_str asked);
