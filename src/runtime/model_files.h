/* model_files.h: opens a model by name, and reads everything except the weights' values. */
#pragma once
#include "engine/engine.h"
#include "model/shape.h"
#include "model/source.h"
#include "prompt/template.h"
#include "text/tokenizer.h"

typedef struct {
    const char *name; /* As it was given, or `hub_name`. */
    /* The short name of a model from the hub, and the place of any download. Otherwise NULL. */
    char *hub_name, *path;
    char *weights_path; /* The folder or GGUF file that was opened. */
    char *mtp_path;     /* The folder of an MTP layer that was named apart, or NULL. */
    bool is_random, is_gguf;
    qw_shape shape;
    qw_source *source;
    qw_tokenizer *tokenizer;
    qw_template template;
    qw_sampling sampling; /* What the files state; the rest is as in QW_SAMPLING_UNSET. */
} qw_model_files;

/* `name` is a folder, a GGUF file, a hub name or URL, one of Ollama's names or random:SHAPE;
 * NULL is the default model. It is borrowed. `draft_model` is as in qw_runtime_config. Close `out`
 * even after a failure. */
QW_MUST_USE qw_status qw_model_files_open(const char *name, const char *draft_model,
                                          qw_progress progress, qw_model_files *out, qw_error *err);

/* Whether qwarm knows the architecture of a folder of safetensors or a GGUF file. */
QW_MUST_USE qw_status qw_model_files_check(const char *path, qw_error *err);

/* Opens only the shape and the source of a model that was opened before. Close `out` even after a
 * failure. */
QW_MUST_USE qw_status qw_model_files_reopen(const qw_model_files *files, qw_model_files *out,
                                            qw_error *err);

/* The bytes of each token, which the store matches prompts by. */
qw_spelling qw_model_files_spelling(const qw_model_files *files);

/* Closes `source` once the weights are loaded. The other fields stay valid. */
void qw_model_files_close_weights(qw_model_files *files);
void qw_model_files_close(qw_model_files *files);
