/* qwarm ps */
#include <stdio.h>

#include "base/log.h"
#include "base/units.h"
#include "cli/client.h"
#include "cli/commands.h"

static void put_model(qw_buf *out, const qw_json *model) {
    size_t gpu_bytes = qw_answer_count(model, "gpu_bytes");
    size_t bytes = gpu_bytes + qw_answer_count(model, "host_bytes");
    bool is_loaded = qw_json_is_true(qw_json_get(model, "loaded"));
    bool swaps = qw_json_is_true(qw_json_get(model, "swaps"));
    const char *place = gpu_bytes == 0 ? "CPU" : gpu_bytes == bytes ? "GPU" : "GPU+CPU";
    qw_buf_printf(out, "%-11s  %-7s  %10s  %7zu  %7zu  %7zu  ",
                  is_loaded ? "loaded"
                  : swaps   ? "swapped out"
                            : "unloaded",
                  is_loaded ? place : "-", is_loaded ? qw_format_bytes(bytes).text : "-",
                  qw_answer_count(model, "context"), qw_answer_count(model, "running"),
                  qw_answer_count(model, "waiting"));
    qw_buf_printf(out, "%s\n", qw_json_get_text(model, "name").data);
}

static void put_request(qw_buf *out, const qw_json *job) {
    qw_buf_printf(out, "%-26s  %-7s  %7.1f  %7zu  %7zu  %9zu  %s\n",
                  qw_json_is_true(qw_json_get(job, "ahead")) ? "(next prompt)"
                                                             : qw_json_get_text(job, "id").data,
                  qw_json_get_text(job, "phase").data,
                  json_object_get_double(qw_json_get(job, "seconds")),
                  qw_answer_count(job, "prompt_tokens"), qw_answer_count(job, "reused_tokens"),
                  qw_answer_count(job, "generated_tokens"), qw_json_get_text(job, "model").data);
}

static void put_tables(qw_buf *out, const qw_json *status, const char *url) {
    const qw_json *models = qw_json_get(status, "models");
    const qw_json *queue = qw_json_get(status, "queue");
    const qw_json *cache = qw_json_get(status, "cache");
    qw_buf_printf(out, "qwarm %s at %s, process %zu", qw_json_get_text(status, "version").data, url,
                  qw_answer_count(status, "pid"));
    if (cache)
        qw_buf_printf(out, "; %zu checkpoints, %s", qw_answer_count(cache, "checkpoints"),
                      qw_format_bytes(qw_answer_count(cache, "held_bytes")).text);
    qw_buf_printf(out, "\n\n%-11s  %-7s  %10s  %7s  %7s  %7s  %s\n", "STATE", "ON", "MEMORY",
                  "CONTEXT", "RUNNING", "WAITING", "MODEL");
    for (size_t i = 0; i < qw_json_length(models); i++) put_model(out, qw_json_at(models, i));
    if (qw_json_length(queue) > 0)
        qw_buf_printf(out, "\n%-26s  %-7s  %7s  %7s  %7s  %9s  %s\n", "REQUEST", "PHASE", "SECONDS",
                      "PROMPT", "REUSED", "GENERATED", "MODEL");
    for (size_t i = 0; i < qw_json_length(queue); i++) put_request(out, qw_json_at(queue, i));
}

static void print_status(qw_json *status, const char *url, bool json) {
    if (json) {
        puts(json_object_to_json_string_ext(status, JSON_C_TO_STRING_NOSLASHESCAPE));
        return;
    }
    qw_buf tables = {0};
    qw_buf shown = {0};
    put_tables(&tables, status, url);
    qw_escape_controls(&shown, qw_buf_str(&tables), "\n");
    fputs(qw_buf_str(&shown).data, stdout);
    qw_buf_free(&shown);
    qw_buf_free(&tables);
}

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    qw_client client = qw_client_at(qw_options_url(options), options->access.api_key);
    qw_json *status = NULL;
    qw_status st = qw_client_call(&client, "/v1/status", NULL, &status, err);
    if (st == QW_OK) print_status(status, client.url, options->json);
    qw_json_free(status);
    qw_client_close(&client);
    return st;
}

const qw_command QW_PS = {
    .name = "ps",
    .arguments = "",
    .summary = "show the running server's models and requests",
    .about = "Shows which models are in memory and where, and the requests that run or wait.\n"
             "MEMORY is the weights and buffers, without the conversations.",
    .examples = "qwarm ps\nqwarm ps --url studio.local:8000 --json",
    .groups = (const qw_flag_group[]){{"Server", QW_CLIENT_FLAGS}, {"Output", QW_JSON_FLAGS}, {0}},
    .run = run,
};
