/* replay.h: plays recorded requests through the real routes, with their replies forced. */
#pragma once
#include "cli/options.h"

/* Prompt tokens. */
typedef struct {
    size_t offered;
    size_t computed; /* While the client waited. */
    size_t least;    /* After the longest prefix shared with any earlier prompt or reply. */
    size_t ahead;    /* Computed after the answer, for the next request. */
} qw_tally;

typedef struct {
    size_t line;
    qw_tally tally;
    const char *cause; /* Of a miss; NULL if the prompt only extends earlier ones. */
} qw_replayed;

typedef QW_ARRAY(qw_replayed) qw_replay_log;

typedef struct qw_replayer qw_replayer;

/* Loads the model. The options must name a cache folder that may be emptied. Close *out even after
 * a failure. */
QW_MUST_USE qw_status qw_replayer_open(const char *model, const qw_options *options,
                                       qw_replayer **out, qw_error *err);
void qw_replayer_close(qw_replayer *replayer);

/* Plays one trace on an empty store, and appends a row per request that generates. */
QW_MUST_USE qw_status qw_replay(qw_replayer *replayer, const char *path, qw_replay_log *log,
                                qw_error *err);
