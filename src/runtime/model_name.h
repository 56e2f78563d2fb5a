/* model_name.h: compares the name that a client asks for with the names of the models. */
#pragma once
#include "base/buffer.h"
#include "base/memory.h"

typedef enum { QW_OTHER_NAME, QW_SHORT_NAME, QW_FULL_NAME } qw_name_match;

/* Case and Ollama's ":latest" never count. A short name leaves out the owner or the folder, and may
 * leave out ".gguf" or the ":QUANT" as well. It may have a dash for the colon. */
qw_name_match qw_match_model_name(const char *model, qw_str asked);

/* For clients that cannot be given a model's own name: this stands for the first model, and with
 * "-2" after it for the second, and so on. */
#define QW_MODEL_ALIAS "local"

/* The index of the model that matches best, or that `asked` is the alias of; else QW_NOWHERE. */
size_t qw_find_model_name(const qw_names *models, qw_str asked);
