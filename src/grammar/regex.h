/* regex.h: compiles a regular expression to a DFA.
 *
 * A backtracking engine's partial match cannot say whether a match is still within reach of a
 * length bound, and may take exponential time for each token. A DFA answers both by look-up, and
 * its cost is paid once, within a budget. */
#pragma once
#include "grammar/dfa.h"
#include "grammar/regex_parse.h"

/* The arguments are those of qw_regex_parse. Returns NULL and sets *error to a static message if
 * the pattern is malformed, unsupported or beyond the budget. */
qw_dfa *qw_regex_compile(qw_str pattern, bool search, qw_regex_reading reading,
                         qw_work_budget *budget, const char **error);
