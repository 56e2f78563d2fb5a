/* call_reader.h: reads one call as it arrives, and writes its arguments as JSON. The format is
 *     <function=NAME> { <parameter=KEY> VALUE </parameter> } </function>
 * The tags around it, and its own closing tags, are left to the caller. */
#pragma once
#include "reply/json_call.h"
#include "reply/value_scanner.h"

/* A value that a constraint checked as it was sampled. */
typedef struct {
    size_t offset;  /* Of the end of the token that completed its opening tag. */
    unsigned types; /* How the constraint read it, or 0 if it did not check it. */
} qw_checked_value;
typedef QW_ARRAY(qw_checked_value) qw_checked_values;

typedef struct {
    char *key;
    size_t begin, end; /* Of the value in the output. */
    size_t indent;     /* Of the opening tag. */
    unsigned types;
    bool is_exact;
    bool interrupts; /* Its tag came inside the previous value, so it may be part of that. */
    bool follows_stray_close;    /* That previous value holds an unexplained </parameter>. */
    size_t json_begin, json_end; /* Of the value in the call's text, once it is written. */
} qw_raw_argument;

typedef enum {
    QW_BEFORE_FUNCTION,
    QW_BETWEEN_ARGUMENTS,
    QW_BEFORE_VALUE,
    QW_IN_VALUE,
    QW_IN_JSON,
} qw_call_part;

/* Callers only read the first five fields. */
typedef struct {
    size_t at;          /* How far the output has been read. */
    bool has_json;      /* The call's body is JSON. */
    bool has_conflict;  /* It gives a parameter two different values, or has a garbled one. */
    size_t early_bytes; /* The size of the call's text after its latest streamed string. */
    const qw_checked_values *checked; /* Borrowed; NULL if no constraint follows this call. */

    size_t next_checked;
    qw_call_part part;
    qw_value_scanner value;
    qw_json_scanner json;
    size_t json_begin;
    QW_ARRAY(qw_raw_argument) arguments;
    qw_json *given;   /* From each key to the index of the last argument that has it. */
    qw_json *written; /* From each key to the index of the argument whose value was written. */
    size_t next_to_write;
    size_t streamed; /* The end of what is written of that argument, or 0. */
    bool is_held;    /* Nothing more is written before the call's end. */
} qw_call_reader;

typedef enum {
    QW_CALL_GOES_ON,
    QW_CALL_ENDED,    /* Its closing tags, if it has any, start at reader->at. */
    QW_CALL_BROKEN,   /* The text at reader->at does not fit. */
    QW_CALL_UNCLOSED, /* The output ended within it. */
} qw_call_state;

/* `at` comes before a function tag or a JSON object. */
void qw_call_reader_init(qw_call_reader *reader, size_t at, const qw_checked_values *checked);
void qw_call_reader_free(qw_call_reader *reader); /* Leaves it zeroed. */

/* Reads on, adding to `call`, which comes from qw_call_begin. */
qw_call_state qw_call_read(qw_call_reader *reader, const qw_output *output, qw_item *call);

/* After QW_CALL_UNCLOSED: ends the open value at closing tags that were taken for its text, so that
 * reading can go on from there. Returns false if it has none. */
bool qw_call_reader_fall_back(qw_call_reader *reader);
