#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/nearest.h"
#include "cli/help.h"

static const qw_command *const COMMANDS[] = {
    &QW_SERVE, &QW_CHAT, &QW_LAUNCH, &QW_PS,          &QW_STOP,       &QW_MODELS,       &QW_LIST,
    &QW_PULL,  &QW_RM,   &QW_CACHE,  &QW_BENCH_SWEEP, &QW_BENCH_WARM, &QW_BENCH_REPLAY, NULL};

static qw_status run_command(const qw_command *command, char **argv, qw_error *err) {
    qw_options options = qw_options_default();
    qw_names arguments = {0};
    qw_status st = qw_flags_parse(command->groups, argv, &options, &arguments, err);
    if (st == QW_CANCELLED) qw_help_command(command);
    if (st == QW_OK && arguments.count > command->max_arguments)
        st = QW_FAIL(err, QW_INVALID, "unexpected argument '%s'; see --help",
                     arguments.items[command->max_arguments]);
    if (st == QW_OK) st = command->run(&options, &arguments, err);
    free((void *)arguments.items);
    qw_options_free(&options);
    return st;
}

static qw_status unknown_command(char **argv, qw_error *err) {
    qw_nearest nearest = {.typed = qw_str_of(argv[0])};
    qw_nearest variant = {.typed = qw_str_of(argv[1] ? argv[1] : "")};
    for (qw_commands c = COMMANDS; *c; c++) {
        qw_nearest_offer(&nearest, qw_str_of((*c)->name));
        if (strcmp((*c)->name, argv[0]) == 0) qw_nearest_offer(&variant, qw_str_of((*c)->variant));
    }
    if (!nearest.best.data)
        return QW_FAIL(err, QW_INVALID, "there is no command '%s'; see qwarm --help", argv[0]);
    if (nearest.distance > 0 || !qw_str_is(nearest.best, argv[0]))
        return QW_FAIL(err, QW_INVALID, "there is no command '%s'; did you mean %s?", argv[0],
                       nearest.best.data);
    if (variant.best.data)
        return QW_FAIL(err, QW_INVALID, "there is no command '%s %s'; did you mean %s %s?", argv[0],
                       argv[1], argv[0], variant.best.data);
    return QW_FAIL(err, QW_INVALID, "%s needs a subcommand; see qwarm --help", argv[0]);
}

static qw_status run(char **argv, qw_error *err) {
    char **rest = NULL;
    const char *first = argv[0] ? argv[0] : "help";
    bool helps = strcmp(first, "help") == 0 || qw_is_help_flag(first);
    const qw_command *command = argv[0] ? qw_command_find(COMMANDS, argv + helps, &rest) : NULL;
    if (command && !helps) return run_command(command, rest, err);
    if (command)
        qw_help_command(command);
    else if (strcmp(first, "--version") == 0)
        puts("qwarm " QW_VERSION);
    else if (strcmp(first, "--man") == 0)
        qw_help_manual(COMMANDS);
    else if (strcmp(first, "--complete") == 0)
        qw_complete(COMMANDS, argv + 1);
    else if (helps || (argv[1] && qw_is_help_flag(argv[1])))
        qw_help_overview(COMMANDS);
    else
        return unknown_command(argv, err);
    return QW_OK;
}

int main(int argc, char **argv) {
    /* A closed connection or a file-size limit then fails the write, not the process. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    qw_error err;
    qw_status st = run(argv + (argc > 0), &err);
    if (st == QW_OK || st == QW_CANCELLED) return 0;
    qw_log_fatal(err.message);
    return 1;
}
