/* config.h: the settings that a model is served with. Strings and lists are borrowed. */
#pragma once
#include "base/error.h"
#include "base/memory.h"

enum {
    QW_BACKEND_AUTO,
    QW_BACKEND_CPU,
    QW_BACKEND_CUDA,
    QW_BACKEND_MLX,
    QW_BACKEND_REFERENCE,
    QW_BACKEND_MLX_CPU, /* What QW_BACKEND_MLX comes to on a machine without Apple's GPU. */
};
enum { QW_DRAFT_AUTO, QW_DRAFT_NONE, QW_DRAFT_LOOKUP, QW_DRAFT_MTP };
enum { QW_PRESERVE_AUTO, QW_PRESERVE_ON, QW_PRESERVE_OFF };
enum { QW_KV_16_BITS, QW_KV_8_BITS };
enum { QW_CACHE_16_BITS, QW_CACHE_8_BITS, QW_CACHE_4_BITS };

/* A choice among the constants above is a size_t, which is what the flag parser writes. */
typedef struct {
    const char *served_name; /* Of the first model. NULL: the name that it was opened by. */

    size_t backend;      /* QW_BACKEND_... */
    const char *kernels; /* The CPU's instruction set; NULL for the best. */
    size_t threads;      /* 0: one per core. */
    size_t memory_limit; /* In bytes; 0 for the machine's. */
    size_t gpu_memory;   /* Of an NVIDIA GPU, in bytes; 0 for `memory_limit`. */

    size_t quantize;          /* QW_QUANTIZE_... */
    size_t context;           /* In tokens; 0 for the model's, or what fits. */
    size_t kv_bits;           /* QW_KV_..._BITS, in memory. */
    size_t max_num_seqs;      /* The most sequences that run at once; 0 for what fits. */
    size_t draft;             /* QW_DRAFT_... */
    const char *draft_model;  /* The first model's MTP layer: a folder or a hub name, or NULL. */
    size_t draft_tokens;      /* 0: chosen from the acceptance rate. */
    size_t window;            /* Recent tokens that attention sees; 0 for all. */
    const char *rope_scaling; /* See rope_scaling.h. NULL: the file's own. */

    bool text_only;
    const char *mmproj;      /* The vision tower's GGUF file; NULL for the model's own. */
    size_t image_max_tokens; /* 0: QW_DEFAULT_IMAGE_TOKENS. */

    double idle_unload_seconds; /* 0: never. */
    bool always_swap;           /* Load one model at a time, even if more would fit. */

    bool cache_disabled;
    const char *cache_dir; /* NULL: the default; see qw_runtime_config_cache_dir. */
    qw_names read_dirs;    /* Other workers' cache folders. */
    size_t cache_max_bytes;
    double cache_low_water;
    size_t cache_bits; /* QW_CACHE_..._BITS */
    size_t interval;   /* Tokens between checkpoints, if more than the model's default. */

    /* Sampling defaults. NaN, or SIZE_MAX for top_k, leaves the model's own. */
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    size_t top_k;

    bool strict_prompt, allow_forced_output, thinking_disabled;
    size_t preserve_thinking; /* QW_PRESERVE_... */
    qw_names drop_lines;

    /* Called once by each engine, on its thread, when the GPU has failed for good. The owner should
     * then stop the runtime, which writes the queued checkpoints. May be NULL. */
    void (*on_device_lost)(void *context, const qw_error *cause);
    void *device_lost_context;
} qw_runtime_config;

qw_runtime_config qw_runtime_config_default(void);

char *qw_runtime_config_cache_dir(const qw_runtime_config *config); /* The caller frees it. */
