#include "cli/options.h"

#include <stdlib.h>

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
    free((void *)options->runtime.drop_lines.items);
}

const char *qw_options_url(const qw_options *options) {
    return options->urls.count ? options->urls.items[options->urls.count - 1] : QW_DEFAULT_URL;
}

/* clang-format off */
const qw_flag QW_SERVER_FLAGS[] = {
    {QW_FLAG("host", TEXT, host), "ADDRESS", "where to listen (127.0.0.1)"},
    {QW_FLAG("port", COUNT, port), "N", "0 takes any free one (8000)", 0, 65535},
    {QW_FLAG("api-key", TEXT, access.api_key), "KEY", "require it, as Bearer or x-api-key"},
    {QW_FLAG("allow-origin", LIST, access.origins), "ORIGIN", "let this site's pages call; repeatable"},
    {QW_FLAG("allow-host", LIST, access.hosts), "NAME", "accept this Host on loopback; repeatable"},
    {QW_FLAG("served-model-name", TEXT, runtime.served_name), "NAME", "the model's name in answers"},
    {QW_FLAG("idle-unload", NUMBER, runtime.idle_unload_seconds), "SECONDS", "free the model after this long without work (off)", 0, 1e9},
    {QW_FLAG("metrics-prefix", TEXT, metrics_prefix), "NAME", "qmlx keeps qMLX's dashboards working (qwarm)"},
    {QW_FLAG("record", TEXT, record_path), "FILE", "append requests and replies to a trace"},
    {QW_FLAG("allow-forced-output", SWITCH, runtime.allow_forced_output), NULL, "accept qwarm_force, for tests"},
    {QW_FLAG("text-only", SWITCH, accepted_switch)},
    {QW_FLAG("enable-prefix-cache", SWITCH, accepted_switch)},
    {0},
};

const qw_flag QW_CLIENT_FLAGS[] = {
    {QW_FLAG("url", LIST, urls), "URL", "(" QW_DEFAULT_URL ")"},
    {QW_FLAG("api-key", TEXT, access.api_key), "KEY", "if the server has one"},
    {0},
};

const qw_flag QW_JSON_FLAGS[] = {
    {QW_FLAG("json", SWITCH, json), NULL, "print JSON"},
    {0},
};

const qw_flag QW_MACHINE_FLAGS[] = {
    {QW_FLAG("backend", CHOICE, runtime.backend), "auto|cpu|cuda|mlx|reference", "auto is cuda or mlx if the model suits a GPU, else cpu"},
    {QW_FLAG("cpu-kernels", TEXT, runtime.kernels), "avx512|amx|avx512bw|avx2|i8mm|dotprod|neon|portable", "(the first that this processor has)"},
    {QW_FLAG("threads", COUNT, runtime.threads), "N", "(the cores that qwarm may use)", 1, 1024},
    {QW_FLAG("memory-limit", BYTES, runtime.memory_limit), "SIZE", "(the machine's, the container's or the GPU's)"},
    {0},
};

const qw_flag QW_MODEL_FLAGS[] = {
    {QW_FLAG("quantize", CHOICE, runtime.quantize), "auto|none|8|4", "auto is 8 bits, or 4 if 8 leave no room for 64k tokens"},
    {QW_FLAG("ctx-size", COUNT, runtime.context), "TOKENS", "(the model's or what fits, whichever is less)", 0, 0x1p30},
    {QW_FLAG("max-num-seqs", COUNT, runtime.max_num_seqs), "N", "the most conversations kept in memory at once (what fits)", 1, 0x1p63},
    {QW_FLAG("draft", CHOICE, runtime.draft), "auto|none|lookup|mtp", "how to guess tokens ahead; auto is both where they pay"},
    {QW_FLAG("draft-tokens", COUNT, runtime.draft_tokens), "N", "always guess this many (as many as pay)", 0, 15},
    {QW_FLAG("attention-window", COUNT, runtime.window), "N", "attend only to the system turn and the last N tokens (off)", 0, 0x1p30},
    {0},
};

const qw_flag QW_FOLDER_FLAGS[] = {
    {QW_FLAG("cache-dir", TEXT, runtime.cache_dir), "DIR", "(~/.cache/qwarm/checkpoints)"},
    {QW_FLAG("cache-max-bytes", BYTES, runtime.cache_max_bytes), "SIZE", "0 is no cap (100GiB)",
     .old_variable = "QMLX_KV_CHECKPOINT_MAX_BYTES"},
    {QW_FLAG("cache-low-water", NUMBER, runtime.cache_low_water), "SHARE", "what eviction leaves of the cap (0.8)",
     0.01, 1, "QMLX_KV_CHECKPOINT_LOW_WATER"},
    {0},
};

const qw_flag QW_CHECKPOINT_FLAGS[] = {
    {QW_FLAG("cache-bits", CHOICE, runtime.cache_bits), "16|8|4", "of KV on disk; only 16 is exact (16)"},
    {QW_FLAG("kv-disk-checkpoint-interval", COUNT, runtime.interval), "N", "widens the tokens between checkpoints", 0, 0x1p30},
    {QW_FLAG("cache-read-dir", LIST, runtime.read_dirs), "DIR", "also resume from another worker's folder; repeatable"},
    {QW_FLAG("disable-prefix-cache", SWITCH, runtime.cache_disabled), NULL, "reuse nothing and write nothing"},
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
    {QW_FLAG("preserve-thinking", CHOICE, runtime.preserve_thinking), "auto|on|off", "keep earlier turns' reasoning (auto)"},
    {QW_FLAG("drop-line", LIST, runtime.drop_lines), "REGEX", "drop such lines of system and user text; repeatable"},
    {QW_FLAG("strict-prompt", SWITCH, runtime.strict_prompt), NULL, "render only and all that the client sent"},
    {0},
};
/* clang-format on */
