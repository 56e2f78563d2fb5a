/* tags.h: recognises the tags of a call in output that may still grow. A match reads a bounded
 * number of bytes, and a yes or a no never changes when more arrive. */
#pragma once
#include "prompt/conversation.h"

typedef enum { QW_OUTPUT_GROWS, QW_OUTPUT_ENDED_BY_MODEL, QW_OUTPUT_CUT_OFF } qw_output_state;

/* The model's output so far. */
typedef struct {
    qw_str text; /* Valid UTF-8. */
    qw_output_state state;
    const qw_tools *tools; /* Or NULL. */
} qw_output;

typedef enum { QW_NO, QW_MAYBE, QW_YES } qw_answer; /* QW_MAYBE: more output will decide. */

typedef struct {
    qw_answer answer;
    size_t end;  /* The offset after the match. */
    qw_str name; /* What '*' matched, trimmed. It points into the output. */
} qw_match;

/* In a pattern, these bytes are special:
 *     ~   any white space          *   a name: bytes other than '<', '>' and a line break
 *     ' ' any spaces, tabs or CRs  $   the end of a turn that the model ended itself
 *     |   the match ends here, but the rest must follow */
qw_match qw_match_pattern(const qw_output *output, size_t at, const char *pattern);

/* The first of the patterns that matches. The list ends with NULL. */
qw_match qw_match_first(const qw_output *output, size_t at, const char *const *patterns);
#define QW_MATCH_FIRST(output, at, ...)                                                            \
    qw_match_first(output, at, (const char *const[]){__VA_ARGS__, NULL})

/* The functions below skip white space before a tag. */

/* <function=NAME>, or a misspelling of it that names a declared tool. */
qw_match qw_match_function(const qw_output *output, size_t at);

/* The same right after <tool_call>, where a line of just NAME or <NAME> before a parameter will do
 * too. */
qw_match qw_match_wrapped_function(const qw_output *output, size_t at);

/* <parameter=KEY>, or a misspelling of it that names a parameter in the schema `parameters`. */
qw_match qw_match_parameter(const qw_output *output, size_t at, const qw_json *parameters);

bool qw_is_declared_parameter(const qw_json *parameters, qw_str name);

/* Ends before the '{' of a call's JSON body, which may be in a list or a code fence. */
qw_match qw_match_json_body(const qw_output *output, size_t at);

/* The wrapper: <tool_call> or a variant such as <function_calls>, which may be repeated, where a
 * function tag or a JSON object follows. The match ends before that. */
qw_match qw_match_call_start(const qw_output *output, size_t at);

/* Whether an HTML or XML element of this name, such as `pre`, shows its content as an example. */
bool qw_is_quoting_element(qw_str name);

/* Any closing tag but that of a quoting element. Its '>' may be missing at the end of a line. */
qw_match qw_match_closing_tag(const qw_output *output, size_t at);

/* Whether this closing tag is the wrapper's. */
bool qw_closes_wrapper(qw_str tag);

/* The closing tags that end a call, and what follows them. */
typedef struct {
    qw_answer answer;
    bool has_function, has_wrapper; /* </function>, </tool_call> */
    bool has_parameter, has_other;  /* </parameter>, any other but </think> */
} qw_call_end;

/* Any closing tags, or none, where the end of the turn or another call follows them. With
 * `wrapper_suffices`, anything may follow </tool_call>. */
qw_call_end qw_match_call_end(const qw_output *output, size_t at, bool wrapper_suffices);
