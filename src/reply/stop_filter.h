/* stop_filter.h: the last stage of the parser for reasoning and text. It holds back whatever may
 * yet turn out to be a stop string, or space that is only framing. */
#pragma once
#include "reply/reply.h"

typedef struct {
    const qw_str *items;
    size_t count;
} qw_stops;

/* Set the first three fields, zero the rest. */
typedef struct {
    qw_reply *reply;
    qw_item_kind kind;
    qw_stops stops;

    const char *skipped; /* Bytes to drop until something else comes, or NULL. */
    bool holds_space;    /* Trailing space waits for more text. */
    qw_buf held;
    size_t held_space; /* At its end. */
    bool stopped;      /* A stop string came; reply->stop_string is set. */
} qw_stop_filter;

void qw_stop_filter_add(qw_stop_filter *prose, qw_str text);

/* Passes on what is held: all of it, or all but the trailing space. */
void qw_stop_filter_flush(qw_stop_filter *prose, bool with_space);

/* Drops what is held, and the space that comes next. */
void qw_stop_filter_break(qw_stop_filter *prose);
