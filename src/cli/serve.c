/* qwarm serve */
#include <unistd.h>

#include "base/log.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/server.h"
#include "cli/signals.h"
#include "runtime/known_models.h"

static qw_status recommend_model(const qw_options *options, qw_error *err) {
    qw_runtime_config config = qw_runtime_config_default();
    config.backend = options->runtime.backend;
    config.kernels = options->runtime.kernels;
    config.gpu_memory = options->runtime.gpu_memory;
    config.memory_limit =
        qw_min(options->runtime.memory_limit, qw_machine_memory_now("").total_bytes);
    qw_model_survey survey;
    QW_TRY(qw_survey_models(&config, &survey, err));
    qw_log("no model was named; with %s of memory, the best for this machine is %s",
           qw_format_bytes(survey.room.bytes).text, survey.best->name);
    return QW_OK;
}

typedef struct {
    atomic_bool happened;
    qw_error cause;
} device_loss;

/* Runs on an engine's thread. The signal wakes the main thread, which stops the server. */
static void on_device_lost(void *context, const qw_error *cause) {
    device_loss *loss = context;
    if (!atomic_exchange(&loss->happened, true)) loss->cause = *cause;
    kill(getpid(), SIGTERM);
}

static qw_status run(const qw_options *given, const qw_names *arguments, qw_error *err) {
    sigset_t stop_signals = qw_block_stop_signals();
    if (arguments->count == 0) QW_TRY(recommend_model(given, err));
    device_loss loss = {0};
    qw_options options = *given;
    options.runtime.on_device_lost = on_device_lost;
    options.runtime.device_lost_context = &loss;
    qw_server server;
    qw_status st = qw_server_start(&server, arguments, &options, err);
    if (st == QW_OK) {
        qw_log("listening on %s", server.listener.url);
        int signal_number = 0;
        sigwait(&stop_signals, &signal_number);
        qw_log("stopping");
    }
    qw_server_stop(&server);
    if (!loss.happened) return st;
    return QW_FAIL(err, QW_DEVICE_LOST,
                   "stopped because the GPU failed, and must be restarted: %.300s",
                   loss.cause.message);
}

const qw_command QW_SERVE = {
    .name = "serve",
    .arguments = "[MODEL...]",
    .max_arguments = SIZE_MAX,
    .summary = "serve models over the OpenAI and Anthropic APIs",
    .about =
        "MODEL is a hub name (OWNER/NAME, or OWNER/NAME:QUANT for GGUF), a hub URL, a folder, "
        "a GGUF\n"
        "file or random:SHAPE[:LAYERS]. The default is Qwen/Qwen3.5-0.8B. Open the server's "
        "address\n"
        "in a browser for its dashboard. SIGINT or SIGTERM saves the conversations and exits.\n"
        "\n"
        "With several models, a request's model field chooses one, and any other name reaches\n"
        "the first. They stay loaded together if they fit, and otherwise take turns.",
    .examples = "qwarm serve Qwen/Qwen3.5-4B --port 8080\n"
                "qwarm serve Qwen/Qwen3.5-9B Qwen/Qwen3.5-0.8B\n"
                "qwarm serve ./model.gguf --host 0.0.0.0 --api-key SECRET --idle-unload 600\n"
                "qwarm serve random:tiny --allow-forced-output",
    .groups =
        (const qw_flag_group[]){
            {"Server", QW_SERVER_FLAGS},
            {"Machine", QW_MACHINE_FLAGS},
            {"Model", QW_MODEL_FLAGS},
            {"Cache folder", QW_FOLDER_FLAGS},
            {"Checkpoints", QW_CHECKPOINT_FLAGS},
            {"Sampling, where a request sets none (default: the model's for the thinking mode)",
             QW_SAMPLING_FLAGS},
            {"Prompts", QW_PROMPT_FLAGS},
            {0}},
    .run = run,
};
