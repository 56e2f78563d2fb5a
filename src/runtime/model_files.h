/* model_files.h: from a model's name to everything about it but its weights' values. */
#pragma once
#include "engine/engine.h"
#include "model/shape.h"
#include "model/source.h"
#include "prompt/template.h"
#include "text/tokenizer.h"

typedef struct {
    const char *name; /* Borrowed. */
    char *path;       /* Where a hub name led, or NULL. */
    bool is_random;
    qw_shape shape;
    qw_source *source;
    qw_tokenizer *tokenizer;
    qw_template template;
    qw_sampling sampling; /* What the files state; the rest is as in QW_SAMPLING_UNSET. */
} qw_model_files;

/* `name` is a folder, a GGUF file, a hub name or random:SHAPE; NULL is the default model.
 * Close `out` even after a failure. */
QW_MUST_USE qw_status qw_model_files_open(const char *name, qw_progress progress,
                                          qw_model_files *out, qw_error *err);

/* The bytes of each token, which the store matches prompts by. */
qw_spelling qw_model_files_spelling(const qw_model_files *files);

/* Closes `source` once the weights are loaded. The other fields stay valid. */
void qw_model_files_close_weights(qw_model_files *files);
void qw_model_files_close(qw_model_files *files);
