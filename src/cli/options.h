/* options.h: the settings of every command, and the flags that set them. */
#pragma once
#include "api/access.h"
#include "cli/flags.h"
#include "runtime/config.h"

#define QW_DEFAULT_URL "http://127.0.0.1:8000"

typedef struct {
    const char *host;
    size_t port;
    qw_access access;
    const char *record_path, *metrics_prefix;
    qw_runtime_config runtime;

    /* For the commands other than `serve`. */
    qw_names urls, images;
    const char *model, *small_model, *system_text, *prompt, *sizes, *svg_path;
    size_t reply_tokens, removal;
    double bench_seconds;
    bool json, only_print, lists_all;

    /* Takes those of qMLX's flags that ask for what qwarm always does. */
    bool ignored_switch;
} qw_options;

qw_options qw_options_default(void);
void qw_options_free(qw_options *options);

/* The last --url that was given, or the default. */
const char *qw_options_url(const qw_options *options);

/* The start of a qw_flag whose field is in qw_options. */
#define QW_FLAG(flag_name, flag_kind, field)                                                       \
    .name = (flag_name), .kind = QW_FLAG_##flag_kind, .offset = offsetof(qw_options, field)

/* The flags that several commands have. */
extern const qw_flag QW_SERVER_FLAGS[], QW_CLIENT_FLAGS[], QW_JSON_FLAGS[], QW_MACHINE_FLAGS[],
    QW_MODEL_FLAGS[], QW_FOLDER_FLAGS[], QW_CHECKPOINT_FLAGS[], QW_SAMPLING_FLAGS[],
    QW_PROMPT_FLAGS[];
