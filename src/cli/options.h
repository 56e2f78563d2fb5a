/* options.h: the settings of a server, and the flags that set them. */
#pragma once
#include "cli/flags.h"

enum { QW_BACKEND_AUTO, QW_BACKEND_CPU, QW_BACKEND_CUDA, QW_BACKEND_MLX, QW_BACKEND_REFERENCE };
enum { QW_PRESERVE_AUTO, QW_PRESERVE_ON, QW_PRESERVE_OFF };

#define QW_NO_COUNT SIZE_MAX

typedef struct {
    const char *host;
    size_t port;
    qw_access access;
    const char *served_name, *record_path;

    size_t backend, threads, quantize, context, memory_limit;
    const char *kernels;

    const char *cache_dir; /* NULL: the default; see qw_options_cache_dir. */
    size_t cache_max_bytes, cache_bits_choice, interval;
    double cache_low_water;
    bool cache_disabled;

    /* NaN or QW_NO_COUNT: the model's own. */
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    size_t top_k;

    bool strict_prompt, allow_forced_output;
    size_t preserve_thinking;
    qw_names drop_lines;

    /* qMLX's flags that describe what qwarm always does. */
    bool accepted_switch;
    size_t max_sequences;
} qw_options;

qw_options qw_options_default(void);
void qw_options_free(qw_options *options);

char *qw_options_cache_dir(const qw_options *options); /* The caller frees it. */

/* Their fields are in qw_options. */
extern const qw_flag QW_SERVER_FLAGS[], QW_MODEL_FLAGS[], QW_FOLDER_FLAGS[], QW_CHECKPOINT_FLAGS[],
    QW_SAMPLING_FLAGS[], QW_PROMPT_FLAGS[];
