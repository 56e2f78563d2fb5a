/* known_models.h: the models that qwarm recommends, and what they take. */
#pragma once
#include "base/error.h"

typedef struct {
    const char *name;
    const char *shape; /* As random:SHAPE spells it. */
} qw_known_model;

/* From the least capable to the most. A NULL name ends them. */
extern const qw_known_model QW_KNOWN_MODELS[];

/* The memory that a model would be loaded into. */
typedef struct {
    size_t bytes;
    bool dedicated; /* A GPU's own, which no other program is expected to want. */
} qw_room;

typedef struct {
    size_t weight_bytes; /* In memory, at the default --quantize. */
    size_t context;      /* An estimate; 0 if the model does not fit. */
    bool comfortable;    /* A long conversation leaves a quarter of shared memory free. */
} qw_fit;

qw_fit qw_known_model_fit(const qw_known_model *model, qw_room room);

/* The most capable one that is comfortable, or else the smallest. */
const qw_known_model *qw_best_model(qw_room room);
