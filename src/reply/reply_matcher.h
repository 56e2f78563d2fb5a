/* reply_matcher.h: follows what comes after the reasoning: JSON, calls, or text and calls.
 *
 * A call is held to the template's exact layout, and is translated as it goes into the JSON of its
 * arguments, which json_matcher.h judges. */
#pragma once
#include "grammar/json_matcher.h"
#include "prompt/conversation.h"

#define QW_CALL_START "<tool_call>"
#define QW_CALL_END "</tool_call>"

/* A position in a reply. It is copied to try a byte. */
typedef struct {
    qw_cursor json;   /* In a parameter's value: its reading as a string. */
    qw_cursor typed;  /* Its reading as any other JSON. */
    qw_cursor closed; /* What follows the value, if the end tag that has begun is one. */
    const char *tag;  /* Bytes that must come first, or NULL. */
    const char *word; /* The rest of True, False or None, if the typed reading is one. */
    qw_range names;
    uint16_t offset; /* Bytes so far: of a name, or of the tag that text may be turning into. */
    uint8_t phase;
    bool has_parameters, has_value;
    bool is_loose;     /* The call may have any parameters. */
    bool closed_typed; /* `closed` comes from the typed reading. */
} qw_reply_cursor;

typedef struct {
    qw_grammar grammar;
    qw_json_matcher json;
    qw_words names; /* Of the tools that may be called, each with a final '>'. */
    qw_rule_id format;
    bool has_format, has_text, single_call;
    bool marks_calls; /* The tags around a call are control tokens, and are not spelled out. */
} qw_reply_matcher;

/* Borrows the conversation's schemas. Free the matcher even after a failure. */
QW_MUST_USE qw_status qw_reply_matcher_init(qw_reply_matcher *matcher,
                                            const qw_conversation *conversation, bool marks_calls,
                                            qw_error *err);
void qw_reply_matcher_free(qw_reply_matcher *matcher);

qw_reply_cursor qw_reply_start(qw_reply_matcher *matcher, bool after_reasoning);

/* These return false if the reply cannot go on so. The cursor is then of no further use.
 * `marked` says that the byte belongs to a control token. */
bool qw_reply_take(qw_reply_matcher *matcher, qw_reply_cursor *cursor, uint8_t byte, bool marked);
bool qw_reply_may_end(qw_reply_matcher *matcher, const qw_reply_cursor *cursor);

/* Whether a control token with this spelling may come next. */
bool qw_reply_expects_control(const qw_reply_cursor *cursor, qw_str spelling);

/* As for qw_cursor. The characters are any but quotes, backslashes, '<', '>' and controls. */
uint32_t qw_reply_room(const qw_reply_cursor *cursor);
void qw_reply_drop_room(qw_reply_cursor *cursor);

bool qw_reply_is_json(const qw_reply_cursor *cursor);
bool qw_reply_is_in_value(const qw_reply_cursor *cursor);

/* How the parser has to read the value that is open or has just ended: see qw_parser_config. */
unsigned qw_reply_value_types(const qw_reply_cursor *cursor);

/* Frees, now and then, what only other cursors need. */
void qw_reply_compact(qw_reply_matcher *matcher, qw_reply_cursor *cursor);
