#include "cli/options.h"

#include <stdlib.h>

#include "chat/vision.h"

qw_options qw_options_default(void) {
    return (qw_options){
        .host = "127.0.0.1",
        .port = 8000,
        .metrics_prefix = "qwarm",
        .bench_seconds = 180,
        .runtime = qw_runtime_config_default(),
    };
}

void qw_options_free(qw_options *options) {
    free((void *)options->access.origins.items);
    free((void *)options->access.hosts.items);
    free((void *)options->runtime.read_dirs.items);
    free((void *)options->urls.items);
    free((void *)options->images.items);
    free((void *)options->runtime.drop_lines.items);
}

const char *qw_options_url(const qw_options *options) {
    return options->urls.count ? options->urls.items[options->urls.count - 1] : QW_DEFAULT_URL;
}

/* clang-format off */
const qw_flag QW_SERVER_FLAGS[] = {
    {QW_FLAG("host", TEXT, host), "ADDRESS", "the address to listen on (default: 127.0.0.1)"},
    {QW_FLAG("port", COUNT, port), "N", "the port; 0 takes any free one (default: 8000)", 0, 65535},
    {QW_FLAG("api-key", TEXT, access.api_key), "KEY", "require this key, as a Bearer token or in x-api-key"},
    {QW_FLAG("allow-origin", LIST, access.origins), "ORIGIN", "accept requests from this site's pages; repeatable"},
    {QW_FLAG("allow-host", LIST, access.hosts), "NAME", "accept this Host header on loopback; repeatable"},
    {QW_FLAG("served-model-name", TEXT, runtime.served_name), "NAME", "the first model's name in requests and answers"},
    {QW_FLAG("idle-unload", NUMBER, runtime.idle_unload_seconds), "SECONDS", "unload a model when idle this long (default: never)", 0, 1e9},
    {QW_FLAG("swap", SWITCH, runtime.always_swap), NULL, "keep one model in memory at a time, even if more would fit"},
    {QW_FLAG("metrics-prefix", TEXT, metrics_prefix), "NAME", "qmlx suits qMLX's dashboards (default: qwarm)"},
    {QW_FLAG("record", TEXT, record_path), "FILE", "append requests and replies, for 'qwarm bench replay'"},
    {QW_FLAG("allow-forced-output", SWITCH, runtime.allow_forced_output), NULL, "let a request dictate its reply with qwarm_force, for tests"},
    {QW_FLAG("enable-prefix-cache", SWITCH, ignored_switch)},
    {0},
};

const qw_flag QW_CLIENT_FLAGS[] = {
    {QW_FLAG("url", LIST, urls), "URL", "the server's address (default: " QW_DEFAULT_URL ")"},
    {QW_FLAG("api-key", TEXT, access.api_key), "KEY", "the server's key, if it has one"},
    {0},
};

const qw_flag QW_JSON_FLAGS[] = {
    {QW_FLAG("json", SWITCH, json), NULL, "print JSON instead of a table"},
    {0},
};

const qw_flag QW_MACHINE_FLAGS[] = {
    {QW_FLAG("backend", CHOICE, runtime.backend), "auto|cpu|cuda|mlx|reference", "auto uses the GPU if it can run the model, else the CPU"},
    {QW_FLAG("cpu-kernels", TEXT, runtime.kernels), "amx|avx512|avx512bw|avx2|i8mm|dotprod|neon|portable", "the instruction set (default: the first that the CPU has)"},
    {QW_FLAG("threads", COUNT, runtime.threads), "N", "CPU threads (default: one per physical core)", 1, 1024},
    {QW_FLAG("memory-limit", BYTES, runtime.memory_limit), "SIZE", "the most memory to use (default: the machine's or the GPU's)"},
    {QW_FLAG("gpu-memory", BYTES, runtime.gpu_memory), "SIZE", "the most of an NVIDIA GPU's memory to use; experts or FFNs that do not fit stay in the host's (default: what is free)"},
    {0},
};

const qw_flag QW_MODEL_FLAGS[] = {
    {QW_FLAG("quantize", CHOICE, runtime.quantize), "auto|none|8|4", "bits for unquantised weights; auto is 8, or 4 if 8 would leave no room for 64k tokens"},
    {QW_FLAG("ctx-size", COUNT, runtime.context), "TOKENS", "the longest conversation (default: the model's, or what fits)", 0, 0x1p30},
    {QW_FLAG("kv-bits", CHOICE, runtime.kv_bits), "16|8", "bits for KV in memory; 8 nearly doubles the context that fits (default: 16)"},
    {QW_FLAG("max-num-seqs", COUNT, runtime.max_num_seqs), "N", "the most conversations that run at once and stay in memory (default: what fits)", 1, 0x1p63},
    {QW_FLAG("draft", CHOICE, runtime.draft), "auto|none|lookup|mtp", "speculative decoding; auto uses lookup and mtp when they are faster"},
    {QW_FLAG("draft-model", TEXT, runtime.draft_model), "MODEL", "a folder or hub name with an MTP layer that mlx-vlm split off (default: the model's own layer)"},
    {QW_FLAG("draft-tokens", COUNT, runtime.draft_tokens), "N", "a fixed length for drafts (default: adaptive)", 0, 15},
    {QW_FLAG("attention-window", COUNT, runtime.window), "N", "attend only to the system turn and the last N tokens (default: off)", 0, 0x1p30},
    {QW_FLAG("rope-scaling", TEXT, runtime.rope_scaling), "yarn:FACTOR", "extend the context by this factor; none turns that off (default: the file's setting)"},
    {QW_FLAG("text-only", SWITCH, runtime.text_only), NULL, "never load the vision tower; the model gets a note for each image"},
    {QW_FLAG("image-max-tokens", COUNT, runtime.image_max_tokens), "N", "scale larger pictures down to this many tokens (default: 4096)", QW_LEAST_IMAGE_TOKENS, 16384},
    {QW_FLAG("mmproj", TEXT, runtime.mmproj), "FILE", "a GGUF file with the vision tower (default: the one beside the model)"},
    {0},
};

const qw_flag QW_FOLDER_FLAGS[] = {
    {QW_FLAG("cache-dir", TEXT, runtime.cache_dir), "DIR", "where checkpoints go (default: ~/.cache/qwarm/checkpoints)"},
    {QW_FLAG("cache-max-bytes", BYTES, runtime.cache_max_bytes), "SIZE", "the folder's size limit; 0 is none (default: 100GiB)",
     .qmlx_variable = "QMLX_KV_CHECKPOINT_MAX_BYTES"},
    {QW_FLAG("cache-low-water", NUMBER, runtime.cache_low_water), "SHARE", "evict down to this share of the limit (default: 0.8)",
     0.01, 1, "QMLX_KV_CHECKPOINT_LOW_WATER"},
    {0},
};

const qw_flag QW_CHECKPOINT_FLAGS[] = {
    {QW_FLAG("cache-bits", CHOICE, runtime.cache_bits), "16|8|4", "bits for KV on disk; only 16 restores exactly (default: 16)"},
    {QW_FLAG("kv-cache-dtype", CHOICE, runtime.cache_bits), "bf16|int8|int4", "qMLX's name for --cache-bits; see also --kv-bits"},
    {QW_FLAG("kv-disk-checkpoint-interval", COUNT, runtime.interval), "N", "tokens between checkpoints, if more than the model's default", 0, 0x1p30},
    {QW_FLAG("cache-read-dir", LIST, runtime.read_dirs), "DIR", "also resume from another server's cache folder; repeatable"},
    {QW_FLAG("disable-prefix-cache", SWITCH, runtime.cache_disabled), NULL, "compute every prompt in full, and write nothing"},
    {0},
};

const qw_flag QW_SAMPLING_FLAGS[] = {
    {QW_FLAG("default-temperature", NUMBER, runtime.temperature), "T", "0 is greedy", 0, 100},
    {QW_FLAG("default-top-p", NUMBER, runtime.top_p), "P", "1 is off", 0, 1},
    {QW_FLAG("default-top-k", COUNT, runtime.top_k), "K", "0 is off", 0, 0x1p30},
    {QW_FLAG("default-min-p", NUMBER, runtime.min_p), "P", "0 is off", 0, 1},
    {QW_FLAG("default-repetition-penalty", NUMBER, runtime.repetition_penalty), "X", "1 is off", 0.01, 100},
    {QW_FLAG("default-presence-penalty", NUMBER, runtime.presence_penalty), "X", "0 is off", -100, 100},
    {QW_FLAG("default-frequency-penalty", NUMBER, runtime.frequency_penalty), "X", "0 is off", -100, 100},
    {0},
};

const qw_flag QW_PROMPT_FLAGS[] = {
    {QW_FLAG("no-thinking", SWITCH, runtime.thinking_disabled), NULL, "answer without reasoning, whatever a request asks for"},
    {QW_FLAG("preserve-thinking", CHOICE, runtime.preserve_thinking), "auto|on|off", "keep earlier turns' reasoning; auto does so in requests with tools: always on Qwen3.6 and later, and for long or interrupted tool loops on Qwen3.5"},
    {QW_FLAG("drop-line", LIST, runtime.drop_lines), "REGEX", "remove matching lines from system and user messages; repeatable"},
    {QW_FLAG("strict-prompt", SWITCH, runtime.strict_prompt), NULL, "render exactly what the client sent, even if less is reused"},
    {0},
};
/* clang-format on */
