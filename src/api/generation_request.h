/* generation_request.h: a request that generates text, from its parsed body to the last byte of its
 * answer. A qw_protocol reads the body and writes the answer. Only one thread uses a request. */
#pragma once
#include "api/call.h"
#include "api/failure.h"
#include "chat/turn.h"

typedef struct qw_generation_request qw_generation_request;

/* One API's wire format. The functions that write append to the request's `out`. */
typedef struct {
    qw_dialect dialect;
    const char *id_prefix;
    size_t state_bytes;              /* The size of the request's `state`. */
    void (*free_state)(void *state); /* Frees what the state points to. May be NULL. */

    /* Fills in `conversation`, `generation` and `state`. The body is freed afterwards, so whatever
     * is taken from it must go through qw_keep_text or qw_keep_json. */
    qw_status (*read)(qw_generation_request *request, const qw_json *body, qw_error *err);

    /* If NULL, the turn is on `conversation`. */
    qw_status (*start_turn)(qw_generation_request *request, qw_turn **out, qw_error *err);
    /* NULL unless a request may have several prompts. */
    bool (*has_next_turn)(const qw_generation_request *request);

    /* For streams. open, begin_item and end_item may be NULL. */
    bool streams_by_default;
    const char *stream_type; /* Its Content-Type; NULL for server-sent events. */
    void (*open)(qw_generation_request *request);
    void (*begin_item)(qw_generation_request *request, const qw_item *item);
    void (*add_to_item)(qw_generation_request *request, const qw_item *item, qw_str text);
    void (*end_item)(qw_generation_request *request, const qw_item *item);
    void (*keep_alive)(qw_generation_request *request); /* Writes an event without content. */
    void (*fail)(qw_generation_request *request, qw_failure failure);
    bool streams_overflow; /* A prompt that is too long fails in the stream, not with a 400. */

    /* Called when a turn has ended. Writes the last events, or the whole answer. */
    void (*finish)(qw_generation_request *request);
} qw_protocol;

struct qw_generation_request {
    /* A protocol writes these. */
    qw_conversation conversation;
    qw_generation generation;
    void *state; /* Starts zeroed. */
    qw_buf out;

    /* A protocol only reads these. */
    const qw_runtime *runtime;
    char id[QW_ID_SIZE];
    uint64_t created; /* Seconds since 1970. */
    bool stream;
    qw_turn *turn;
    unsigned http_status; /* Of an answer that is not streamed. */
    bool done;            /* The end of the answer has been written. */

    /* Private. */
    const qw_protocol *protocol;
    qw_recorder *recorder;
    qw_history *history;
    qw_buf trace;
    size_t kept_text_bytes, state_heap_bytes;
    struct {
        size_t item, offset;
        bool item_begun;
    } streamed;
};

/* --- For a protocol's `read` --- */

/* Both return something that lives as long as the request. Text with NULL data stays so. */
qw_str qw_keep_text(qw_generation_request *request, qw_str text);
const qw_json *qw_keep_json(qw_generation_request *request, const qw_json *value);

/* Takes over the buffer's bytes, and leaves it empty. */
qw_str qw_keep_buffer(qw_generation_request *request, qw_buf *text);

/* Counts memory that `state` points to against the limit on all requests. */
void qw_count_state_bytes(qw_generation_request *request, size_t bytes);

/* --- For a route's handler --- */

/* Reads the call's body and frees it. Free *out even after a failure. */
QW_MUST_USE qw_status qw_generation_request_read(qw_http_call *call, const qw_protocol *protocol,
                                                 qw_generation_request **out, qw_error *err);

/* Reads the call, starts a turn and sets call->generation. */
QW_MUST_USE qw_status qw_generation_request_start(qw_http_call *call, const qw_protocol *protocol,
                                                  qw_error *err);

/* --- For whoever sends the answer --- */

const char *qw_generation_request_content_type(const qw_generation_request *request);

/* Waits at most this long for more of the reply, and writes it to `out`. */
void qw_generation_request_poll(qw_generation_request *request, double seconds);

/* Writes bytes that add nothing to the answer, so that the client does not time out. */
void qw_generation_request_keep_alive(qw_generation_request *request);

/* Cancels the turn if it still runs. Accepts NULL. */
void qw_generation_request_free(qw_generation_request *request);
