/* probe.h: timing one server with prompts of a chosen size, by the client's clock. */
#pragma once
#include "cli/client.h"
#include "cli/progress.h"

typedef struct {
    qw_client client;
    char *label;
    double tokens_per_word, template_tokens;
    qw_meter meter;
    char doing[160];
} qw_probe;

/* `url` may be LABEL=URL. `model` overrides the server's first, unless it is NULL. It sends two
 * short prompts, to warm the server up and to measure tokens per word. Close it even after a
 * failure. */
QW_MUST_USE qw_status qw_probe_open(qw_probe *probe, const char *url, const char *api_key,
                                    const char *model, qw_error *err);
void qw_probe_close(qw_probe *probe);

enum { QW_PROBE_VALUES = 3 };

/* One size on one server. A value that could not be measured is NaN. */
typedef struct {
    size_t prompt_tokens;
    double values[QW_PROBE_VALUES];
    size_t cached_tokens[QW_PROBE_VALUES]; /* As reported for each value's request. */
} qw_reading;

/* Prefill and decode in tokens a second, and the seconds to the first token. */
QW_MUST_USE qw_status qw_probe_speeds(qw_probe *probe, size_t size, size_t reply_tokens,
                                      qw_reading *out, qw_error *err);

/* Seconds to the first token: cold, for a follow-up, and for one after other conversations. */
QW_MUST_USE qw_status qw_probe_resumes(qw_probe *probe, size_t size, size_t reply_tokens,
                                       qw_reading *out, qw_error *err);
