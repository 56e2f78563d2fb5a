/* change_watch.h: remembers recent prompts and the lines that changed in them, for the explanation
 * of a cache miss. It serves several conversations in bounded memory. Thread-safe. */
#pragma once
#include "prompt/conversation.h"
#include "prompt/prompt.h"

typedef struct qw_change_watch qw_change_watch;

qw_change_watch *qw_change_watch_create(void);
void qw_change_watch_free(qw_change_watch *watch);

/* Forgets everything if `epoch` is later than its own, and then ignores earlier epochs. */
void qw_change_watch_advance(qw_change_watch *watch, uint64_t epoch);

/* Remembers the prompt, in place of those that it extends. */
void qw_change_watch_add_prompt(qw_change_watch *watch, const qw_conversation *conversation,
                                const qw_prompt *prompt);

/* Appends up to max_bytes of what the same conversation had at `offset` before it changed there.
 * An earlier prompt counts as the same conversation if it agrees up to `offset`, and its messages
 * from `first_message` on, a reply and what followed it among them, are in this one too. */
void qw_change_watch_earlier_text(qw_change_watch *watch, const qw_conversation *conversation,
                                  const qw_prompt *prompt, size_t offset, size_t first_message,
                                  size_t max_bytes, qw_buf *out);

/* Counts a change in a line with this pattern, and returns the count. */
unsigned qw_change_watch_count_line(qw_change_watch *watch, uint64_t epoch, qw_str pattern);
