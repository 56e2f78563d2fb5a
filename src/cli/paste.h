/* paste.h: text that is pasted into a terminal. A block of several lines is kept aside, and a short
 * label stands for it in the line that is being edited. */
#pragma once
#include "base/buffer.h"
#include "base/memory.h"

/* A terminal that was sent QW_MARK_PASTES puts QW_PASTE_START before each paste. */
#define QW_MARK_PASTES "\033[?2004h"
#define QW_UNMARK_PASTES "\033[?2004l"
#define QW_PASTE_START "\033[200~"

/* Whether more input follows sooner than a person could type it. */
bool qw_paste_is_arriving(void);

/* Appends the rest of a paste from standard input, with plain line breaks. One that is not marked
 * ends when the input pauses. `last` is the byte that was read before it. */
void qw_paste_read(bool is_marked, char last, qw_buf *out);

/* Keeps a copy of the block, and returns its label. The caller frees it. */
char *qw_paste_keep(qw_strings *blocks, qw_str block);

/* Appends the line, with each label replaced by its block. */
void qw_paste_expand(const qw_strings *blocks, qw_str line, qw_buf *out);
