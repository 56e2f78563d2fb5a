/* json_call.h: calls whose body is JSON, as earlier Qwen models write them:
 *     <tool_call>{"name": "f", "arguments": {"path": "a.c"}}</tool_call> */
#pragma once
#include "reply/reply.h"
#include "reply/tags.h"

/* Finds the end of an object as it arrives. Starts zeroed. */
typedef struct {
    size_t depth;
    char quote; /* Of the open string, or NUL. */
    bool escaped;
} qw_json_scanner;

/* Moves *at, which starts at the '{', past the object, or up to a tag that comes before its end.
 * QW_NO if the output ends first. */
qw_answer qw_json_scan(qw_json_scanner *scanner, const qw_output *output, size_t *at);

/* Fills in `call` from the scanned text, and returns whether that is a call of a declared tool. If
 * the call has a name already, the text is only its arguments. */
QW_MUST_USE bool qw_json_call_read(const qw_json_scanner *scanner, qw_str text,
                                   const qw_tools *tools, qw_item *call);
