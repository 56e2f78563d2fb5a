/* signals.h: defers SIGINT and SIGTERM, so that the program can save its work before it exits. */
#pragma once
#include <signal.h>
#include <stdbool.h>

/* Blocks SIGINT and SIGTERM in this thread and all that it starts, and returns the set. */
sigset_t qw_block_stop_signals(void);
bool qw_stop_is_pending(void);
