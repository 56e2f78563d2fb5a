/* tool.h: the start of a benchmark that takes a model, and flags for it, as the server does. */
#pragma once
#include "cli/options.h"
#include "runtime/runtime.h"

/* Runs on the runtime's back end, which it has to itself. `fields` are the tool's own settings. */
typedef qw_status qw_tool_fn(qw_runtime *runtime, const void *fields, qw_error *err);

/* Returns main's exit status. */
int qw_tool_main(const char *usage, const qw_flag *flags, void *fields, qw_tool_fn *run,
                 char **argv);
