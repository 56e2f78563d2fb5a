/* parser.h: splits the model's output into reasoning, text and tool calls as it arrives. The result
 * does not depend on how the output is cut into pieces. */
#pragma once
#include "reply/stop_filter.h"

typedef QW_ARRAY(unsigned) qw_value_types;

typedef struct {
    bool thinking;         /* The output starts inside the reasoning. */
    const qw_tools *tools; /* Borrowed. NULL if nothing is a call. */
    qw_stops stops;        /* Borrowed; they end the text, never the reasoning or a call. */
    uint64_t id_seed;      /* For the ids of calls. */
    bool single_call;      /* Whatever follows the first call is dropped. */
    /* Borrowed, or NULL. The types of the reply's nth value, in place of those in its tool's schema
     * unless they are 0. They may narrow to a string's while the value is read. */
    const qw_value_types *value_types;
} qw_parser_config;

typedef enum {
    QW_IN_REASONING,
    QW_IN_TEXT,
    QW_IN_CALL,
    QW_IN_VALUE_START,
    QW_IN_VALUE
} qw_parser_state;

/* Callers only read `state` and `is_sated`. */
typedef struct {
    qw_parser_config config;
    qw_reply *reply;
    qw_parser_state state;
    qw_stop_filter reasoning, text;
    qw_buf unfinished; /* The start of a character. */
    qw_buf input;      /* Text that cannot be judged yet. */
    bool ended, ended_by_model;
    bool is_sated; /* It has the single call. */
    size_t values;

    /* The call being read. It joins the reply once it is complete or long. */
    qw_item unshown;
    bool shown;
    qw_buf source; /* Its raw text, until it is shown. */
    unsigned value_types;
    bool value_streams;
    qw_buf value;
} qw_parser;

void qw_parser_init(qw_parser *parser, const qw_parser_config *config, qw_reply *reply);
void qw_parser_free(qw_parser *parser);

/* Takes any bytes. What is not UTF-8 becomes U+FFFD. */
void qw_parser_feed(qw_parser *parser, qw_str bytes);

/* For the control token </think>, while the state is QW_IN_REASONING. */
void qw_parser_end_reasoning(qw_parser *parser);

static inline bool qw_parser_is_within_character(const qw_parser *parser) {
    return parser->unfinished.size > 0;
}

/* From here on nothing is a call. */
static inline void qw_parser_forbid_calls(qw_parser *parser) {
    parser->config.tools = NULL;
}

/* Whether a stop string has ended the reply. */
static inline bool qw_parser_stopped(const qw_parser *parser) {
    return parser->text.stopped;
}

/* Sets reply->finish. `by_model` says that the model ended its turn, and no limit. */
void qw_parser_finish(qw_parser *parser, bool by_model);
