/* terminal.h: reading a person's lines and showing a model's text. Ctrl-C interrupts, and does not
 * end the program. Piped input is read without prompts or editing. */
#pragma once
#include "base/buffer.h"

typedef struct qw_terminal qw_terminal;

/* Open at most one at a time. All other threads must block SIGINT and SIGTERM. */
qw_terminal *qw_terminal_open(void);
void qw_terminal_close(qw_terminal *terminal);
bool qw_terminal_is_interactive(const qw_terminal *terminal);

typedef enum { QW_INPUT_LINE, QW_INPUT_INTERRUPTED, QW_INPUT_ENDED } qw_input;

/* Reads a line into `line`, without its line break. A pasted block is part of the line. */
qw_input qw_terminal_read(qw_terminal *terminal, const char *prompt, qw_buf *line);

/* Whether a signal came since the last read began. */
bool qw_terminal_interrupted(void);

/* Prints to standard output. Control characters are escaped, except line breaks and tabs. */
void qw_terminal_show(qw_str text, bool faint);
