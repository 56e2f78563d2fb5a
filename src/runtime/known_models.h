/* known_models.h: the models that qwarm recommends, and how they would fit this machine. */
#pragma once
#include "runtime/engine_setup.h"

typedef struct {
    const char *name;
    const char *shape; /* As random:SHAPE spells it. */
    bool has_mtp;
} qw_known_model;

enum { QW_KNOWN_MODEL_COUNT = 10 };

/* From the smallest to the largest. */
extern const qw_known_model QW_KNOWN_MODELS[QW_KNOWN_MODEL_COUNT];

typedef struct {
    qw_room room;
    qw_fit fits[QW_KNOWN_MODEL_COUNT];
    /* The largest one that holds a long conversation, with a quarter of the host's memory
     * left for other programs, and with an eighth of any experts there cached on the GPU.
     * The smallest if none does. */
    const qw_known_model *best;
} qw_model_survey;

/* Plans each model as serving it would, so call it before loading one. On the CPU, a memory limit
 * beyond this machine's is believed. */
QW_MUST_USE qw_status qw_survey_models(const qw_runtime_config *config, qw_model_survey *out,
                                       qw_error *err);
