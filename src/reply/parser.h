/* parser.h: splits the model's output into reasoning, text and tool calls as it arrives. The result
 * does not depend on how the output is cut into pieces, and the time is linear in its length.
 * docs/tool-calls.md lists the rules. */
#pragma once
#include "reply/call_evidence.h"
#include "reply/call_reader.h"
#include "reply/stop_filter.h"
#include "reply/think_tags.h"

typedef QW_ARRAY(unsigned) qw_value_types;

typedef struct {
    bool thinking;         /* The output starts inside the reasoning. */
    const qw_tools *tools; /* Borrowed. NULL if nothing is a call. */
    qw_stops stops;        /* Borrowed; they end the text, never the reasoning or a call. */
    uint64_t id_seed;      /* For the ids of calls. */
    bool single_call;      /* Whatever follows the first call is dropped. */
    /* Borrowed; NULL unless a constraint guides the sampling. It gains an entry for each value that
     * the constraint sees: the types that it may have, or 0 if the constraint does not check it.
     * The last entry may narrow to a string's while that value is sampled. */
    const qw_value_types *value_types;
    bool has_think_tags; /* The model knows <think>, and may repeat a tag before its answer. */
    /* No line breaks part the reasoning, the text and the calls, as in Qwen4. The first </think>
     * then ends the reasoning, and nothing before it is a call. */
    bool is_compact;
    qw_str continued; /* The text that the output continues. Only read by qw_parser_init. */
} qw_parser_config;

typedef enum { QW_READING_PROSE, QW_READING_CALL, QW_AFTER_CALL, QW_PARSER_DONE } qw_parser_phase;

/* Calls in a row. Until there is evidence that they count, they are kept from the reply, and the
 * parser can go back and read them as prose. */
typedef struct {
    size_t start;
    qw_evidence evidence;
    QW_ARRAY(qw_item) pending;
    bool in_wrapper;      /* <tool_call> is open. */
    bool after_json;      /* The last call's body was JSON. */
    bool after_reasoning; /* They were in the reasoning, and </think> has come since. */
} qw_call_run;

/* Its fields are private. */
typedef struct {
    qw_parser_config config;
    qw_reply *reply;
    qw_stop_filter reasoning, text;

    qw_buf output;     /* All of it, as valid UTF-8. */
    qw_buf unfinished; /* The start of a character. */
    qw_output_state output_state;
    size_t visible_end; /* Of the last character that is not white space. */
    qw_think_tokens think_tokens;
    qw_checked_values checked;

    size_t at; /* How far the output has been read. */
    qw_parser_phase phase;
    bool in_reasoning;
    bool at_section_start; /* Of the reasoning or the answer: think tags may come. */
    size_t answer_start;
    qw_markdown markdown;
    bool in_quoted_wrapper; /* A <tool_call> that is text is open. */
    size_t no_calls_before;
    size_t reread_bytes; /* How far the parser has gone back, in all. */

    /* A </think> that ends the reasoning unless a later one plainly does. What follows it is only
     * searched for that later one, and is read again once this is settled. */
    struct {
        bool exists;
        size_t at, end;
        qw_markdown markdown;
    } doubtful_end;
    size_t no_think_end_before;

    qw_call_run run;
    qw_call_reader reader;
    qw_item call;  /* The call being read. It moves to the reply once it counts and is long. */
    bool streams;  /* It has moved. */
    bool is_whole; /* See qw_parser_ended_outside_markup. */
} qw_parser;

void qw_parser_init(qw_parser *parser, const qw_parser_config *config, qw_reply *reply);
void qw_parser_free(qw_parser *parser);

/* Takes any bytes. What is not UTF-8 becomes U+FFFD. */
void qw_parser_feed(qw_parser *parser, qw_str bytes);

/* Takes the control token </think>. With `binding` it ends the reasoning even where it is quoted.
 */
void qw_parser_feed_think_end(qw_parser *parser, bool binding);

/* From here on the output is text, with no calls and no think tags. */
void qw_parser_forbid_calls(qw_parser *parser);

/* Sets reply->finish. `by_model` says that the model ended its turn, and no limit did. */
void qw_parser_finish(qw_parser *parser, bool by_model);

/* --- For steering the sampler --- */

static inline bool qw_parser_is_in_reasoning(const qw_parser *parser) {
    return parser->in_reasoning && !parser->run.after_reasoning;
}

/* Whether the latest text is reasoning or answer depends on what is still to come. */
static inline bool qw_parser_doubts_reasoning(const qw_parser *parser) {
    return parser->doubtful_end.exists;
}

static inline bool qw_parser_is_within_character(const qw_parser *parser) {
    return parser->unfinished.size > 0;
}

/* Whether the reply is sure to hold text or a call, beyond its reasoning, if the turn ends now. */
bool qw_parser_has_answer(const qw_parser *parser);

/* Whether a call is the last thing that the model wrote. */
static inline bool qw_parser_is_after_call(const qw_parser *parser) {
    return parser->phase == QW_AFTER_CALL;
}

/* Whether all further output would be dropped, so that the turn should be ended. */
static inline bool qw_parser_is_done(const qw_parser *parser) {
    return parser->phase == QW_PARSER_DONE;
}

/* Whether a stop string has ended the reply. */
static inline bool qw_parser_stopped(const qw_parser *parser) {
    return parser->text.stopped;
}

/* After qw_parser_finish: the output ended neither in the reasoning nor within a call. */
static inline bool qw_parser_ended_outside_markup(const qw_parser *parser) {
    return parser->is_whole;
}
