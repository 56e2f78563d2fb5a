/* history.h: the requests that are open, the latest that ended and the latest that were refused.
 * Thread-safe. The text that it holds of prompts is erased when the cache is cleared. */
#pragma once
#include "api/failure.h"
#include "chat/report.h"

enum { QW_RECENT_REQUESTS = 100 };

/* Who sent a request, and where to. The client chose some of this text. */
typedef struct {
    char user_agent[96], address[48], path[104];
} qw_sender;

/* The time of a shorter prefill is mostly fixed overhead, so it gives no useful speed. */
static inline bool qw_has_prefill_rate(const qw_outcome *outcome) {
    return outcome->computed_tokens >= 32;
}

typedef struct qw_history qw_history;

qw_history *qw_history_create(void);
void qw_history_free(qw_history *history);

/* A generating request is open from before its first job until after its last. `model` is borrowed
 * until it is closed. Both accept a NULL history. */
void qw_history_open(qw_history *history, const char *id, const char *model,
                     const qw_sender *sender);
void qw_history_close(qw_history *history, const char *id);

void qw_history_add_ended(qw_history *history, const qw_report *report);

/* `epoch` is the cache's when the request arrived. */
void qw_history_add_refused(qw_history *history, const qw_sender *sender, qw_failure failure,
                            qw_epoch epoch);

/* Erases the text that is quoted from requests that began before this epoch. */
void qw_history_advance(qw_history *history, qw_epoch epoch);

/* Erases the text that is quoted from this conversation. */
void qw_history_forget(qw_history *history, uint64_t conversation);

/* Writes the members that describe an open request's sender; none for another id. */
void qw_history_put_sender(qw_history *history, const char *id, qw_buf *out);

/* Each writes a JSON array, the newest first. */
void qw_history_put_ended(qw_history *history, qw_buf *out, const char *key);
void qw_history_put_refused(qw_history *history, qw_buf *out, const char *key);
