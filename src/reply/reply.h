/* reply.h: a reply as every protocol reads it: reasoning, text and calls, in the order written.
 * Only the last item changes, and only by growing, so a stream just keeps its position. */
#pragma once
#include "prompt/conversation.h"

typedef enum { QW_ITEM_REASONING, QW_ITEM_TEXT, QW_ITEM_CALL } qw_item_kind;

typedef struct {
    qw_item_kind kind;
    qw_buf text; /* Whole characters. For a call, the JSON of its arguments so far. */

    /* Of a call: */
    qw_buf name;
    char id[24];
    const qw_tool *tool; /* NULL if the model made the name up. */
    qw_buf input;        /* The raw text, for a freeform tool. */
    bool complete;       /* Otherwise it broke off, and must not be run. */
} qw_item;

typedef enum {
    QW_FINISH_STOP,
    QW_FINISH_STOP_STRING,
    QW_FINISH_TOOL_CALLS,
    QW_FINISH_LENGTH, /* Also after a cancel, and when a streamed call broke off. */
} qw_finish;

typedef struct {
    QW_ARRAY(qw_item) items;
    qw_finish finish;
    qw_str stop_string;
} qw_reply;

/* These build a call. After a key, the caller appends its JSON value to `text`. */
qw_item qw_call_begin(void);
void qw_call_set_id(qw_item *call, uint64_t id);
void qw_call_set_name(qw_item *call, qw_str name, const qw_tools *tools);
void qw_call_add_key(qw_item *call, qw_str key);
void qw_call_complete(qw_item *call);

void qw_item_free(qw_item *item);
void qw_reply_free(qw_reply *reply);

/* Appends all text of one kind. */
void qw_reply_join(const qw_reply *reply, qw_item_kind kind, qw_buf *out);
size_t qw_reply_complete_calls(const qw_reply *reply);

/* How the model lays out what follows the prompt. */
typedef struct {
    bool after_reasoning; /* The reply starts with reasoning. */
    bool is_compact;      /* No line breaks part the reasoning, the text and the calls. */
} qw_reply_layout;
