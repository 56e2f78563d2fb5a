/* line_limit.h: ends a code completion between two lines, by indentation or by time. */
#pragma once
#include "base/common.h"

/* A zeroed one sets no limit. */
typedef struct {
    size_t min_indent; /* A later line with fewer spaces and tabs ends it, unless it is blank. */
    double seconds;    /* After this long from the first piece, the next line break ends it. */
} qw_line_rules;

/* Set `rules`, and zero the rest. */
typedef struct {
    qw_line_rules rules;
    bool reached;

    bool started, in_indent;
    double started_at;
    size_t indent;
} qw_line_limit;

/* Returns the part of the piece that comes before the limit. `now` is in seconds. */
qw_str qw_line_limit_take(qw_line_limit *limit, qw_str piece, double now);
