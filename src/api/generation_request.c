#include "api/generation_request.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

void qw_event_begin(qw_buf *out, const char *type) {
    qw_buf_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void qw_event_end(qw_buf *out) {
    qw_buf_puts(out, "}\n\n");
}

qw_status qw_generation_request_read(qw_http_call *call, const qw_protocol *protocol,
                                     qw_generation_request **out, qw_error *err) {
    qw_generation_request *x = *out = qw_alloc(1, sizeof *x);
    x->service = call->service;
    x->protocol = protocol;
    x->body = call->body;
    call->body = NULL;
    x->created = (uint64_t)time(NULL);
    x->http_status = 200;
    snprintf(x->id, sizeof x->id, "%s%016" PRIx64, protocol->id_prefix, qw_entropy());
    QW_TRY(qw_json_read_bool(x->body, "stream", &x->stream, err));
    return protocol->read(x, err);
}

static void fail(qw_generation_request *x, qw_failure failure) {
    if (x->stream)
        x->protocol->fail(x, failure);
    else
        qw_failure_write(&x->out, x->protocol->dialect, failure);
    if (!x->stream) x->http_status = failure.http_status;
    x->done = true;
}

qw_status qw_generation_request_begin(qw_http_call *call, const qw_protocol *protocol,
                                      qw_error *err) {
    qw_generation_request *x = NULL;
    qw_status st = qw_generation_request_read(call, protocol, &x, err);
    if (st == QW_OK)
        st = protocol->start ? protocol->start(x, err)
                             : qw_turn_start(x->service->chat, &x->conversation, &x->generation,
                                             x->id, &x->turn, err);
    bool fails_in_stream = st == QW_OVERFLOW && x->stream && protocol->streams_overflow;
    if (st != QW_OK && !fails_in_stream) {
        qw_generation_request_free(x);
        return st;
    }
    x->trace = call->trace;
    call->trace = NULL;
    call->exchange = x;
    if (x->stream) protocol->open(x);
    if (fails_in_stream) fail(x, qw_failure_of(st, err));
    return QW_OK;
}

/* Streams what the reply has gained. An item ends once it is complete or another follows it. */
static void stream_items(qw_generation_request *x) {
    const qw_protocol *p = x->protocol;
    const qw_reply *reply = &x->turn->reply;
    for (; x->item < reply->items.count; x->item++) {
        const qw_item *item = &reply->items.items[x->item];
        if (!x->item_open && p->begin_item) p->begin_item(x, item);
        x->item_open = true;
        if (x->item_offset < item->text.size)
            p->add_to_item(x, item, qw_str_from(qw_buf_str(&item->text), x->item_offset));
        x->item_offset = item->text.size;
        if (!item->complete && x->item + 1 == reply->items.count && !x->turn->ended) return;
        if (p->end_item) p->end_item(x, item);
        x->item_open = false;
        x->item_offset = 0;
    }
}

void qw_generation_request_pump(qw_generation_request *x, double seconds) {
    qw_turn *turn = x->turn;
    if (x->done || !qw_turn_wait(turn, seconds)) return;
    if (x->stream) {
        qw_turn_lock(turn);
        stream_items(x);
        qw_turn_unlock(turn);
    }
    if (!turn->ended) return;
    /* A reply that was cancelled is answered as one that was cut short. */
    qw_status st = turn->outcome.status == QW_CANCELLED ? QW_OK : turn->outcome.status;
    qw_error err = turn->outcome.error;
    x->done = true;
    if (st == QW_OK) st = x->protocol->finish(x, &err);
    if (st != QW_OK) fail(x, qw_failure_of(st, &err));
}

void qw_generation_request_keep_alive(qw_generation_request *x) {
    if (!x->stream) {
        qw_buf_putc(&x->out, ' '); /* JSON may start with any amount of space. */
        return;
    }
    qw_turn_lock(x->turn);
    x->protocol->keep_alive(x);
    qw_turn_unlock(x->turn);
}

void qw_generation_request_free(qw_generation_request *x) {
    if (!x) return;
    if (x->turn) qw_turn_abandon(x->turn);
    if (x->turn && x->trace)
        qw_recorder_write(x->service->recorder, x->trace, &x->turn->reply,
                          x->turn->outcome.status != QW_OK);
    qw_turn_close(x->turn);
    if (x->protocol->release) x->protocol->release(x);
    free(x->own);
    qw_conversation_free(&x->conversation);
    free(x->generation.stops.items);
    qw_buf_free(&x->out);
    qw_json_free(x->trace);
    qw_json_free(x->body);
    free(x);
}
