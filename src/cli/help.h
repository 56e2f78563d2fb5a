/* help.h: prints help, the manual page and completions to standard output. */
#pragma once
#include "cli/commands.h"

void qw_help_overview(qw_commands commands);
void qw_help_command(const qw_command *command);
void qw_help_flags(const qw_flag_group *groups);
void qw_help_manual(qw_commands commands); /* As roff. */

/* For the shells' completion: a line for each word that could follow `words`, with a tab before its
 * description if it has one. The last word is the unfinished one. No output means a file name. */
void qw_complete(qw_commands commands, char **words);
