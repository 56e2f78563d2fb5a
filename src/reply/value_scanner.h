/* value_scanner.h: finds where a parameter's value ends. A value is raw text, so it may hold any
 * tag of a call. A tag therefore counts only where what follows it fits the format too. */
#pragma once
#include "reply/tags.h"

/* What the scanner needs to know of the call. All of it is borrowed. */
typedef struct {
    const qw_json *parameters; /* The tool's schema, or NULL. */
    const qw_json *given;      /* An object with a member for each parameter so far. */
    qw_str key;
    bool is_exact; /* A constraint checked the value: the first </parameter> ends it. */
} qw_value_context;

/* A call that is quoted within the value. */
typedef enum { QW_NO_INNER_CALL, QW_POSSIBLE_INNER_CALL, QW_INNER_CALL } qw_inner_call;

typedef struct {
    size_t begin;
    size_t at; /* The text from `begin` to here belongs to the value. */

    /* Where the value, and its </parameter> if it has one, end if no proper end comes before the
     * turn's. 0 if there is no such place. Text after it must not be streamed yet. */
    size_t fallback_end, fallback_resume;

    bool is_block, is_crlf; /* A line break follows the opening tag; it is CR LF. */
    bool has_stray_close;   /* It holds a </parameter> line that no opening tag explains. */
    bool has_key_tag;       /* It holds <KEY, so </KEY> is text too. */
    size_t open_tags;       /* Parameter tags within the value that are not closed yet. */
    qw_inner_call inner_call;
} qw_value_scanner;

typedef enum {
    QW_VALUE_GOES_ON, /* Up to the end of the output so far, or to a tag that is undecided. */
    QW_VALUE_CLOSED,
    QW_VALUE_ENDS_AT_PARAMETER, /* Unclosed, before the tag of a parameter that is not yet given. */
    QW_VALUE_ENDS_AT_CALL_END,  /* Unclosed, before the call's closing tags. */
} qw_value_state;

/* `at` follows the opening tag. Returns false if more output is needed to start. */
QW_MUST_USE bool qw_value_scanner_start(qw_value_scanner *scanner, const qw_output *output,
                                        size_t at);

/* Advances scanner->at. If the value ends, that is its end, and the call goes on at *resume. */
qw_value_state qw_value_scan(qw_value_scanner *scanner, const qw_output *output,
                             const qw_value_context *context, size_t *resume);

/* The tag that opens a parameter after the end of another: as qw_match_parameter, or <KEY> for one
 * that is declared and not yet given. */
qw_match qw_match_next_parameter(const qw_output *output, size_t at,
                                 const qw_value_context *context);
