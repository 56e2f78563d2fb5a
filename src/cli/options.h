/* options.h: the settings of every command, and the flags that set them. */
#pragma once
#include "api/service.h"
#include "cli/flags.h"

#define QW_DEFAULT_URL "http://127.0.0.1:8000"

enum { QW_BACKEND_AUTO, QW_BACKEND_CPU, QW_BACKEND_CUDA, QW_BACKEND_MLX, QW_BACKEND_REFERENCE };
enum { QW_DRAFT_AUTO, QW_DRAFT_NONE, QW_DRAFT_LOOKUP, QW_DRAFT_MTP };
enum { QW_PRESERVE_AUTO, QW_PRESERVE_ON, QW_PRESERVE_OFF };

#define QW_NO_COUNT SIZE_MAX

typedef struct {
    const char *host;
    size_t port;
    qw_access access;
    const char *served_name, *record_path, *metrics_prefix;
    double idle_unload_seconds;

    size_t backend, threads, quantize, context, memory_limit;
    const char *kernels;
    size_t draft, draft_tokens, window;

    const char *cache_dir; /* NULL: the default; see qw_options_cache_dir. */
    size_t cache_max_bytes, cache_bits_choice, interval;
    double cache_low_water;
    bool cache_disabled;
    qw_names read_dirs;

    /* NaN or QW_NO_COUNT: the model's own. */
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    size_t top_k;

    bool strict_prompt, allow_forced_output;
    size_t preserve_thinking;
    qw_names drop_lines;

    /* Of the commands besides `serve`. */
    qw_names urls;
    const char *model, *system_text, *sizes, *svg_path;
    size_t reply_tokens;
    double bench_seconds;
    bool json, only_print;

    /* qMLX's flags that describe what qwarm always does. */
    bool accepted_switch;
    size_t max_sequences;
} qw_options;

qw_options qw_options_default(void);
void qw_options_free(qw_options *options);

char *qw_options_cache_dir(const qw_options *options); /* The caller frees it. */

/* The last that was given, or the default. */
const char *qw_options_url(const qw_options *options);

/* The start of a qw_flag whose field is in qw_options. */
#define QW_FLAG(flag_name, flag_kind, field)                                                       \
    .name = (flag_name), .kind = QW_FLAG_##flag_kind, .offset = offsetof(qw_options, field)

/* The flags that several commands have. */
extern const qw_flag QW_SERVER_FLAGS[], QW_CLIENT_FLAGS[], QW_JSON_FLAGS[], QW_MACHINE_FLAGS[],
    QW_MODEL_FLAGS[], QW_FOLDER_FLAGS[], QW_CHECKPOINT_FLAGS[], QW_SAMPLING_FLAGS[],
    QW_PROMPT_FLAGS[];
