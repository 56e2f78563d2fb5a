/* patterns.h: owns the automata of one grammar, and builds each only once. */
#pragma once
#include "base/json.h"
#include "grammar/regex.h"

enum { QW_MAX_PATTERN_WORK = 16000000 };

typedef struct {
    QW_ARRAY(qw_dfa *) dfas;
    qw_json *known; /* Indices of `dfas`, by a description of what they were built from. */
    qw_work_budget budget;
} qw_patterns;

void qw_patterns_init(qw_patterns *patterns);
void qw_patterns_free(qw_patterns *patterns); /* Accepts a zeroed one. */

/* As qw_regex_compile. `error` may be NULL. */
qw_dfa *qw_patterns_compile(qw_patterns *patterns, qw_str pattern, bool search,
                            qw_regex_reading reading, const char **error);

/* For a pattern of our own that must match in full. NULL if the budget is spent. */
qw_dfa *qw_patterns_builtin(qw_patterns *patterns, const char *pattern);

/* Either may be NULL, which stands for every string. */
qw_dfa *qw_patterns_intersect(qw_patterns *patterns, qw_dfa *a, qw_dfa *b);
qw_dfa *qw_patterns_complement(qw_patterns *patterns, const qw_dfa *dfa);

/* Matches every string but these. */
qw_dfa *qw_patterns_except(qw_patterns *patterns, const qw_str *texts, size_t count);
