#include "tool.h"

#include <stdio.h>
#include <stdlib.h>

#include "cli/help.h"

static qw_status run_on(const char *model, const qw_options *options, qw_tool_fn *run,
                        const void *fields, qw_error *err) {
    qw_runtime runtime;
    qw_status st = qw_runtime_open(&runtime, model, &options->runtime, (qw_observer){0},
                                   (qw_progress){0}, err);
    qw_runtime_stop(&runtime);
    if (st == QW_OK) st = run(&runtime, fields, err);
    qw_runtime_close(&runtime);
    return st;
}

int qw_tool_main(const char *usage, const qw_flag *flags, void *fields, qw_tool_fn *run,
                 char **argv) {
    qw_options options = qw_options_default();
    options.runtime.cache_disabled = true;
    const qw_flag_group groups[] = {{"Benchmark", flags, fields},
                                    {"Machine", QW_MACHINE_FLAGS},
                                    {"Model", QW_MODEL_FLAGS},
                                    {0}};
    qw_names words = {0};
    qw_error err;
    qw_status st = qw_flags_parse(groups, argv + 1, &options, &words, &err);
    if (st == QW_CANCELLED) {
        fputs(usage, stdout);
        qw_help_flags(groups);
    }
    if (st == QW_OK && words.count != 1)
        st = QW_FAIL(&err, QW_INVALID, "name one model; see --help");
    if (st == QW_OK) st = run_on(words.items[0], &options, run, fields, &err);
    bool failed = st != QW_OK && st != QW_CANCELLED;
    if (failed) fprintf(stderr, "%s: %s\n", argv[0], err.message);
    free((void *)words.items);
    qw_options_free(&options);
    return failed;
}
