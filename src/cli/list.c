/* qwarm list */
#include <stdio.h>
#include <time.h>

#include "base/json.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/commands.h"
#include "hub/local.h"
#include "runtime/model_files.h"

static void put_json_row(qw_buf *out, const qw_local_model *m, const char *problem) {
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "name", m->name);
    qw_json_put_string(out, "from", qw_model_home_name(m->home));
    qw_json_put_string(out, "path", m->path);
    qw_json_put_size(out, "bytes", m->bytes);
    qw_json_put_size(out, "modified", m->modified);
    qw_json_put_string(out, "problem", problem);
    qw_json_end_object(out);
}

static void put_table_row(qw_buf *out, const qw_local_model *m, const char *problem) {
    time_t modified = (time_t)m->modified;
    struct tm local;
    char when[32];
    strftime(when, sizeof when, "%Y-%m-%d", localtime_r(&modified, &local));
    qw_buf_printf(out, "%10s  %-10s  %-12s  ", qw_format_bytes(m->bytes).text, when,
                  qw_model_home_name(m->home));
    qw_escape_controls(out, qw_str_of(m->name), "");
    if (problem) qw_buf_puts(out, "\n    ");
    if (problem) qw_escape_controls(out, qw_str_of(problem), "");
    qw_buf_putc(out, '\n');
}

static void print(const qw_buf *rows, size_t hidden, bool json) {
    const char *text = qw_buf_str(rows).data;
    if (json)
        printf("{\"models\":[%s]}\n", text);
    else if (*text)
        printf("%10s  %-10s  %-12s  %s\n%s", "SIZE", "MODIFIED", "FROM", "MODEL", text);
    else
        puts("No models yet. 'qwarm models' says which fit, and 'qwarm pull' downloads one.");
    if (!json && hidden > 0) printf("\nqwarm cannot run %zu more; --all says why.\n", hidden);
}

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    qw_local_models models = qw_local_models_list();
    qw_buf rows = {0};
    size_t hidden = 0;
    for (const qw_local_model *m = models.items; m && m < models.items + models.count; m++) {
        qw_error problem;
        bool runs = qw_model_files_check(m->path, &problem) == QW_OK;
        if (runs || options->lists_all)
            (options->json ? put_json_row : put_table_row)(&rows, m, runs ? NULL : problem.message);
        else
            hidden++;
    }
    print(&rows, hidden, options->json);
    qw_buf_free(&rows);
    qw_local_models_free(&models);
    return QW_OK;
}

static const qw_flag FLAGS[] = {
    {QW_FLAG("all", SWITCH, lists_all), NULL,
     "also list the models that qwarm cannot run, and why"},
    {0},
};

const qw_command QW_LIST = {
    .name = "list",
    .arguments = "",
    .summary = "list the models on this machine",
    .about =
        "Lists the models in the Hugging Face cache, and those that Ollama and LM Studio have\n"
        "downloaded. 'qwarm serve' takes each by the name that is shown.",
    .examples = "qwarm list\nqwarm list --all --json",
    .groups = (const qw_flag_group[]){{"Models", FLAGS}, {"Output", QW_JSON_FLAGS}, {0}},
    .run = run,
};
