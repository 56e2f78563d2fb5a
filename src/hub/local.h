/* local.h: the models that are on this machine already, whichever program downloaded them. It uses
 * no network. */
#pragma once
#include "base/memory.h"

typedef enum { QW_IN_HUB_CACHE, QW_IN_LM_STUDIO, QW_IN_OLLAMA } qw_model_home;

typedef struct {
    char *name; /* As `serve` takes it. */
    char *path; /* A folder of safetensors, or the first GGUF file. */
    qw_model_home home;
    size_t bytes;      /* Of the weights' files. */
    uint64_t modified; /* Seconds since 1970. */
} qw_local_model;

typedef QW_ARRAY(qw_local_model) qw_local_models;

/* Every complete model, of any family, by name. */
qw_local_models qw_local_models_list(void);
void qw_local_models_free(qw_local_models *models);

/* The path of the model with this name, or NULL. The caller frees it. The homes are searched in
 * their order. */
char *qw_local_model_find(const char *name, qw_model_home *home);

const char *qw_model_home_name(qw_model_home home);
