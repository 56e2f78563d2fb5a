#include <stdlib.h>

#include "api/http.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/runtime.h"

static const char USAGE[] =
    "Usage: qwarm serve [MODEL] [FLAGS]\n"
    "\n"
    "MODEL is a hub name (OWNER/NAME, or OWNER/NAME:QUANT for GGUF), a folder, a GGUF file or\n"
    "random:SHAPE[:LAYERS]. The default is Qwen/Qwen3.5-0.8B.\n"
    "SIGINT or SIGTERM saves the live conversation and exits.\n"
    "\n"
    "  qwarm serve Qwen/Qwen3.5-4B --port 8080\n"
    "  qwarm serve random:tiny --allow-forced-output\n";

static qw_status serve(const char *model, const qw_options *options, qw_error *err) {
    sigset_t stop_signals = qw_block_stop_signals();
    qw_service service = {.access = options->access};
    qw_runtime runtime = {0};
    qw_http *http = NULL;
    qw_meter meter = {0};
    qw_listener listener;
    qw_status st = options->record_path
                       ? qw_recorder_open(options->record_path, &service.recorder, err)
                       : QW_OK;
    if (st == QW_OK) st = qw_listen(options->host, (unsigned)options->port, &listener, err);
    if (st == QW_OK) st = qw_http_start(&listener, &service, &http, err);
    if (st != QW_OK) goto done;
    if (!listener.on_loopback && !options->access.api_key)
        qw_warn("anyone who can reach %s can use this server; set --api-key", listener.url);
    if (!model)
        qw_log("no model was named; with %s of memory, the best for this machine is %s",
               qw_format_bytes(qw_memory_limit(options)).text,
               qw_best_model(qw_memory_limit(options)));
    st =
        qw_runtime_open(&runtime, model, options, (qw_observer){0}, qw_meter_progress(&meter), err);
    qw_meter_clear(&meter);
    if (st != QW_OK) goto done;
    qw_runtime_serve(&runtime, options, &service);
    qw_log("listening on %s", listener.url);
    int signal_number = 0;
    sigwait(&stop_signals, &signal_number);
    qw_log("stopping");
done:
    qw_runtime_stop(&runtime);
    qw_http_stop(http);
    qw_runtime_close(&runtime);
    qw_recorder_close(service.recorder);
    return st;
}

qw_status qw_command_serve(char **argv, qw_error *err) {
    qw_options options = qw_options_default();
    const qw_flag_group groups[] = {
        {"Server", QW_SERVER_FLAGS, &options},
        {"Model", QW_MODEL_FLAGS, &options},
        {"Cache folder", QW_FOLDER_FLAGS, &options},
        {"Checkpoints", QW_CHECKPOINT_FLAGS, &options},
        {"Sampling, where a request sets none (the model's)", QW_SAMPLING_FLAGS, &options},
        {"Prompts", QW_PROMPT_FLAGS, &options},
        {0},
    };
    qw_names arguments = {0};
    qw_status st = qw_flags_parse(&(qw_command_line){USAGE, groups, 1}, argv, &arguments, err);
    if (st == QW_OK) st = serve(arguments.count ? arguments.items[0] : NULL, &options, err);
    free((void *)arguments.items);
    qw_options_free(&options);
    return st;
}
