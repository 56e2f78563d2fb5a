/* terminal.h: reading a person's lines and showing a model's text. Ctrl-C interrupts, and does not
 * end the program. Input that is no terminal is read plainly, without prompts. */
#pragma once
#include "base/buffer.h"

typedef struct qw_terminal qw_terminal;

/* At most one at a time, on a thread that other threads leave SIGINT and SIGTERM to. */
qw_terminal *qw_terminal_open(void);
void qw_terminal_close(qw_terminal *terminal);
bool qw_terminal_is_interactive(const qw_terminal *terminal);

typedef enum { QW_INPUT_LINE, QW_INPUT_INTERRUPTED, QW_INPUT_ENDED } qw_input;

/* Replaces `line`, which gets no line break. */
qw_input qw_terminal_read(qw_terminal *terminal, const char *prompt, qw_buf *line);

/* Whether a signal came since the last read began. */
bool qw_terminal_interrupted(void);

/* To standard output. Control characters but line breaks and tabs are shown as escapes. */
void qw_terminal_show(qw_str text, bool faint);
