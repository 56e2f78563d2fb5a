/* reply_matcher.h: follows what comes after the reasoning, a byte at a time: an answer in the
 * request's format, calls, or free text and calls.
 *
 * A call is held to the template's exact layout. Its parameters are translated as they come into
 * the JSON of its arguments, which json_matcher.h checks. */
#pragma once
#include "grammar/cursor_query.h"
#include "prompt/conversation.h"
#include "reply/reply.h"

#define QW_CALL_START "<tool_call>"
#define QW_CALL_END "</tool_call>"

/* A position in a reply. It is copied to try a byte. */
typedef struct {
    qw_cursor json;   /* In a parameter's value: the value read as a string. */
    qw_cursor typed;  /* The value read as any other JSON. */
    qw_cursor closed; /* The position after the value, if the end tag that has begun is one. */
    const char *tag;  /* Bytes that must come first, or NULL. */
    const char *word; /* The rest of True, False or None, if the typed reading is one. */
    qw_range names;   /* The tools whose names begin with the name so far. */
    uint32_t calls;   /* How many have begun. */
    uint16_t offset;  /* Bytes so far: of a name, or of the tag that text may be turning into. */
    uint8_t phase;
    bool has_parameters, has_value;
    bool is_mid_line; /* Free text has come since the last line break, apart from `offset` bytes. */
    bool is_unchecked; /* The call may have any parameters. */
    bool closed_typed; /* `closed` comes from the typed reading. */
} qw_reply_cursor;

typedef enum { QW_ANSWER_NONE, QW_ANSWER_FREE, QW_ANSWER_JSON, QW_ANSWER_STRING } qw_answer_kind;

typedef struct {
    qw_grammar grammar;
    qw_json_matcher json;
    qw_entries names;      /* Of the tools that may be called, each with a final '>'. */
    qw_answer_kind answer; /* What may come instead of a call. QW_ANSWER_STRING has no quotes. */
    qw_rule_id answer_rule;
    qw_rule_id unchecked_arguments; /* QW_RULE_ANY until a tool needs it. */
    qw_reply_layout layout;
    bool marks_calls; /* The tags around a call are control tokens, and are not spelled out. */
    bool single_call;
} qw_reply_matcher;

/* Borrows the conversation's schemas. Free the matcher even after a failure. */
QW_MUST_USE qw_status qw_reply_matcher_init(qw_reply_matcher *matcher,
                                            const qw_conversation *conversation,
                                            qw_reply_layout layout, bool marks_calls,
                                            qw_error *err);
void qw_reply_matcher_free(qw_reply_matcher *matcher);

qw_reply_cursor qw_reply_start(qw_reply_matcher *matcher);

/* These return false if the reply cannot go on so. The cursor is then of no further use.
 * `marked` says that the byte belongs to a control token. */
bool qw_reply_take(qw_reply_matcher *matcher, qw_reply_cursor *cursor, uint8_t byte, bool marked);
bool qw_reply_may_end(qw_reply_matcher *matcher, const qw_reply_cursor *cursor);

/* Whether a control token with this spelling may come next. */
bool qw_reply_expects_control(const qw_reply_cursor *cursor, qw_str spelling);

/* As for qw_cursor. False also where a plain token may lead into a string from outside it. */
bool qw_reply_open_strings(const qw_reply_matcher *matcher, const qw_reply_cursor *cursor,
                           qw_open_strings *out);
bool qw_reply_follows_open_strings(const qw_reply_cursor *cursor);
/* Whether a token that fits an open string may still be refused, as part of a repeat. */
bool qw_reply_in_doubt(const qw_reply_cursor *cursor);

bool qw_reply_is_answer(const qw_reply_cursor *cursor);
bool qw_reply_is_in_value(const qw_reply_cursor *cursor);

/* How the parser has to read the value that is open or has just ended: see qw_parser_config. */
unsigned qw_reply_value_types(const qw_reply_cursor *cursor);

/* Makes what the cursor took final. Any other cursor becomes invalid. */
void qw_reply_commit(qw_reply_matcher *matcher, qw_reply_cursor *cursor);
