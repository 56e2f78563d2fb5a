/* generation_request.h: a request that generates, from its body to the last byte of its answer. A
 * protocol says how to read the one and write the other. Only the connection's thread uses an
 * exchange. */
#pragma once
#include "api/failure.h"
#include "api/service.h"
#include "chat/turn.h"

typedef struct qw_generation_request qw_generation_request;

/* The writers append to the exchange's `out`. */
typedef struct {
    qw_dialect dialect;
    const char *id_prefix;
    qw_status (*read)(qw_generation_request *x, qw_error *err);
    qw_status (*start)(qw_generation_request *x,
                       qw_error *err); /* NULL: a turn on the conversation. */

    /* For streams. Those for an item's begin and end may be NULL. */
    void (*open)(qw_generation_request *x);
    void (*begin_item)(qw_generation_request *x, const qw_item *item);
    void (*add_to_item)(qw_generation_request *x, const qw_item *item, qw_str text);
    void (*end_item)(qw_generation_request *x, const qw_item *item);
    void (*keep_alive)(qw_generation_request *x); /* An event that says nothing. */
    void (*fail)(qw_generation_request *x, qw_failure failure);
    bool streams_overflow; /* Its clients only understand an overflow as an event. */

    /* The turn has ended: writes the last events, or the whole answer. May start another turn. */
    qw_status (*finish)(qw_generation_request *x, qw_error *err);
    void (*release)(qw_generation_request *x); /* Frees the parts of `own`; may be NULL. */
} qw_protocol;

struct qw_generation_request {
    const qw_service *service;
    const qw_protocol *protocol;
    qw_json *body, *trace;
    char id[QW_ID_SIZE];
    uint64_t created; /* Seconds since 1970. */

    qw_conversation conversation;
    qw_generation generation;
    bool stream;
    qw_turn *turn;

    qw_buf out;
    unsigned http_status; /* Of an answer that is not streamed. */
    bool done;

    /* How far the reply has been streamed. */
    size_t item, item_offset;
    bool item_open;
    size_t samples_sent;
    size_t counter; /* The protocol's: calls, blocks or events so far. */
    void *own;      /* Likewise; from the heap, and freed with the exchange. */
};

/* Takes over the call's body and reads it. *out is set even after a failure. */
QW_MUST_USE qw_status qw_generation_request_read(qw_http_call *call, const qw_protocol *protocol,
                                                 qw_generation_request **out, qw_error *err);

/* The whole of a route that generates: reads the call, starts a turn and sets call->exchange. */
QW_MUST_USE qw_status qw_generation_request_begin(qw_http_call *call, const qw_protocol *protocol,
                                                  qw_error *err);

/* Waits at most this long for news, and writes it to `out`. */
void qw_generation_request_pump(qw_generation_request *x, double seconds);

/* Writes something, so that the client keeps waiting. */
void qw_generation_request_keep_alive(qw_generation_request *x);

/* Cancels the turn if it still runs. Accepts NULL. */
void qw_generation_request_free(qw_generation_request *x);

/* Starts a named event whose data is an object of the same type; qw_event_end closes it. */
void qw_event_begin(qw_buf *out, const char *type);
void qw_event_end(qw_buf *out);
