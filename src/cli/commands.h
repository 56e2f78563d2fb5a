/* commands.h: the program's commands. argv holds the words after the command's name.
 * QW_CANCELLED is a success: help was shown, or the user stopped it. */
#pragma once
#include "base/error.h"

typedef qw_status qw_command(char **argv, qw_error *err);

qw_command qw_command_serve, qw_command_pull, qw_command_cache, qw_command_bench;
