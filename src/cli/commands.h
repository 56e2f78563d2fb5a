/* commands.h: the program's commands. Parsing, help, the manual page and completion all read these
 * descriptions. */
#pragma once
#include "cli/options.h"

typedef struct {
    const char *name;
    const char *variant;   /* The subcommand, as in "bench warm"; or NULL. */
    const char *arguments; /* As the usage shows them. Words to choose from are "a|b|c". */
    size_t max_arguments;
    const char *summary;  /* One line. */
    const char *about;    /* Paragraphs. Indented lines are shown as they are. */
    const char *examples; /* One per line. */
    const qw_flag_group *groups;
    /* QW_CANCELLED is a success: the user stopped it. */
    qw_status (*run)(const qw_options *options, const qw_names *arguments, qw_error *err);
} qw_command;

extern const qw_command QW_SERVE, QW_CHAT, QW_LAUNCH, QW_PS, QW_STOP, QW_MODELS, QW_LIST, QW_PULL,
    QW_RM, QW_CACHE, QW_BENCH_SWEEP, QW_BENCH_WARM, QW_BENCH_REPLAY;

/* Ends with NULL. */
typedef const qw_command *const *qw_commands;

/* Returns the command that argv names, or NULL, and moves *rest past its name. A subcommand may
 * come after flags; it is then removed from argv. */
const qw_command *qw_command_find(qw_commands commands, char **argv, char ***rest);
