#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "cli/commands.h"

static const char USAGE[] =
    "qwarm serves Qwen3.5 models to coding agents, and resumes their conversations from disk.\n"
    "\n"
    "Usage:\n"
    "  qwarm serve [MODEL]                    answer the OpenAI and Anthropic APIs\n"
    "  qwarm pull MODEL                       download a model, or update it\n"
    "  qwarm cache list|verify|prune|clear    look after the checkpoints\n"
    "  qwarm bench replay TRACE...            play recorded traffic, and count what is computed\n"
    "  qwarm --version\n"
    "\n"
    "Each command takes --help.\n";

static qw_status run(char **argv, qw_error *err) {
    static const struct {
        const char *name;
        qw_command *run;
    } COMMANDS[] = {{"serve", qw_command_serve},
                    {"pull", qw_command_pull},
                    {"cache", qw_command_cache},
                    {"bench", qw_command_bench}};
    const char *name = argv[0] ? argv[0] : "--help";
    for (size_t i = 0; i < QW_COUNT(COMMANDS); i++)
        if (strcmp(name, COMMANDS[i].name) == 0) return COMMANDS[i].run(argv + 1, err);
    if (strcmp(name, "--version") == 0)
        puts("qwarm " QW_VERSION);
    else if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0)
        fputs(USAGE, stdout);
    else
        return QW_FAIL(err, QW_INVALID, "there is no command '%s'; see qwarm --help", name);
    return QW_OK;
}

int main(int argc, char **argv) {
    /* A closed connection or a file-size limit is an error to handle, not a reason to die. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    qw_error err;
    qw_status st = run(argv + (argc > 0), &err);
    if (st == QW_OK || st == QW_CANCELLED) return 0;
    qw_log_fatal(err.message);
    return 1;
}
