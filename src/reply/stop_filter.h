/* stop_filter.h: adds reasoning or text to a reply. It holds back what may yet turn out to be a
 * stop string, and trailing white space, which is dropped if a call or the end of the reasoning
 * follows. */
#pragma once
#include "reply/reply.h"

typedef struct {
    const qw_str *items;
    size_t count;
} qw_stops;

/* Set the first four fields, zero the rest. */
typedef struct {
    qw_reply *reply;
    qw_item_kind kind;
    qw_stops stops;
    bool holds_space; /* Trailing white space waits for more text. */

    const char *skipped; /* Bytes to drop until something else comes, or NULL. */
    qw_buf held;
    size_t held_space; /* The bytes of white space that `held` ends with. */
    bool has_item;     /* It has added an item to the reply. */
    bool stopped;      /* A stop string came; reply->stop_string is set. */
} qw_stop_filter;

void qw_stop_filter_add(qw_stop_filter *filter, qw_str text);

/* Passes on what is held: all of it, or all but the trailing white space. */
void qw_stop_filter_flush(qw_stop_filter *filter, bool with_space);

/* Drops what is held, and the white space that comes next. */
void qw_stop_filter_break(qw_stop_filter *filter);

/* Drops these bytes until another one comes. */
void qw_stop_filter_skip(qw_stop_filter *filter, const char *bytes);

void qw_stop_filter_free(qw_stop_filter *filter);
