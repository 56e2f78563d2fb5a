#include "api/generation_request.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* A waiting request holds its text as messages, as the rendered prompt and as the engine's key. A
 * token is held by the prompt and by the engine, with its offset. */
enum { TEXT_COPIES = 3, BYTES_PER_TOKEN = 24, ALLOCATION_BYTES = 48 };

qw_str qw_keep_buffer(qw_generation_request *request, qw_buf *text) {
    request->kept_text_bytes += text->size;
    return qw_conversation_keep_text(&request->conversation, text);
}

qw_str qw_keep_text(qw_generation_request *request, qw_str text) {
    if (text.size == 0) return text.data ? QW_STR("") : text;
    qw_buf copy = {0};
    qw_buf_append(&copy, text);
    return qw_keep_buffer(request, &copy);
}

const qw_json *qw_keep_json(qw_generation_request *request, const qw_json *value) {
    if (!value) return NULL;
    return qw_conversation_keep_json(&request->conversation, json_object_get((qw_json *)value));
}

void qw_count_state_bytes(qw_generation_request *request, size_t bytes) {
    request->state_heap_bytes += bytes;
}

/* About how much memory the request holds once it has been submitted. */
static size_t held_bytes(const qw_generation_request *request) {
    const qw_conversation *c = &request->conversation;
    size_t text_bytes = request->kept_text_bytes;
    for (size_t i = 0; i < c->tools.count; i++) text_bytes += c->tools.items[i].definition.size;
    size_t bytes =
        request->state_heap_bytes + request->trace.size + TEXT_COPIES * text_bytes +
        BYTES_PER_TOKEN * qw_min(text_bytes, qw_engine_budget(request->runtime->engine)->context) +
        c->messages.capacity * sizeof(qw_message) + c->kept_text.count * ALLOCATION_BYTES;
    for (size_t i = 0; i < c->messages.count; i++)
        bytes += c->messages.items[i].calls.capacity * sizeof(qw_call);
    for (size_t i = 0; i < c->kept_json.count; i++)
        bytes += qw_json_tree_bytes(c->kept_json.items[i]);
    return bytes;
}

qw_status qw_generation_request_read(qw_http_call *call, const qw_protocol *protocol,
                                     qw_generation_request **out, qw_error *err) {
    qw_generation_request *request = *out = qw_alloc(1, sizeof *request);
    request->runtime = call->runtime;
    request->protocol = protocol;
    request->state = qw_alloc(1, qw_max(protocol->state_bytes, 1));
    request->created = (uint64_t)time(NULL);
    request->http_status = 200;
    request->stream = protocol->streams_by_default;
    snprintf(request->id, sizeof request->id, "%s%016" PRIx64, protocol->id_prefix, qw_entropy());
    qw_status st = qw_json_read_bool(call->body, "stream", &request->stream, err);
    if (st == QW_OK) st = protocol->read(request, call->body, err);
    qw_json_free(call->body);
    call->body = NULL;
    return st;
}

static void fail(qw_generation_request *request, qw_failure failure) {
    request->done = true;
    if (request->stream) {
        request->protocol->fail(request, failure);
        return;
    }
    qw_failure_write(&request->out, request->protocol->dialect, failure);
    request->http_status = failure.http_status;
}

static qw_status start_turn(qw_generation_request *request, qw_error *err) {
    qw_turn_close(request->turn);
    memset(&request->streamed, 0, sizeof request->streamed);
    if (request->protocol->start_turn)
        return request->protocol->start_turn(request, &request->turn, err);
    return qw_turn_start(request->runtime->chat, &request->conversation, &request->generation,
                         request->id, &request->turn, err);
}

qw_status qw_generation_request_start(qw_http_call *call, const qw_protocol *protocol,
                                      qw_error *err) {
    qw_generation_request *request = NULL;
    qw_status st = qw_generation_request_read(call, protocol, &request, err);
    request->recorder = call->service->recorder;
    request->history = qw_metrics_history(call->service->metrics);
    qw_history_open(request->history, request->id, call->runtime->model_name, &call->sender);
    request->trace = call->trace;
    call->trace = (qw_buf){0};
    if (st == QW_OK) st = qw_reservation_resize(call->reservation, held_bytes(request), err);
    if (st == QW_OK) st = start_turn(request, err);
    bool fails_in_stream = st == QW_OVERFLOW && request->stream && protocol->streams_overflow;
    if (st != QW_OK && !fails_in_stream) {
        qw_generation_request_free(request);
        return st;
    }
    call->generation = request;
    if (request->stream && protocol->open) protocol->open(request);
    if (!fails_in_stream) return QW_OK;
    qw_metrics_add_refusal(call->service->metrics, &call->sender, qw_failure_of(st, err),
                           qw_store_epoch(call->runtime->store));
    fail(request, qw_failure_of(st, err));
    return QW_OK;
}

/* Streams what is new in the reply. An item ends once it is complete or another follows it. */
static void stream_items(qw_generation_request *request) {
    const qw_protocol *protocol = request->protocol;
    const qw_reply *reply = &request->turn->reply;
    for (; request->streamed.item < reply->items.count; request->streamed.item++) {
        const qw_item *item = &reply->items.items[request->streamed.item];
        if (!request->streamed.item_begun && protocol->begin_item)
            protocol->begin_item(request, item);
        request->streamed.item_begun = true;
        qw_str more = qw_str_from(qw_buf_str(&item->text), request->streamed.offset);
        if (more.size > 0) protocol->add_to_item(request, item, more);
        request->streamed.offset = item->text.size;
        bool is_last = request->streamed.item + 1 == reply->items.count;
        if (is_last && !item->complete && !request->turn->ended) return;
        if (protocol->end_item) protocol->end_item(request, item);
        request->streamed.item_begun = false;
        request->streamed.offset = 0;
    }
}

static qw_status finish_turn(qw_generation_request *request, qw_error *err) {
    const qw_protocol *protocol = request->protocol;
    const qw_outcome *outcome = &request->turn->outcome;
    *err = outcome->error;
    /* A cancelled reply is answered as if it had reached its token limit. */
    if (outcome->status != QW_CANCELLED) QW_TRY(outcome->status);
    protocol->finish(request);
    request->done = !protocol->has_next_turn || !protocol->has_next_turn(request);
    return request->done ? QW_OK : start_turn(request, err);
}

const char *qw_generation_request_content_type(const qw_generation_request *request) {
    if (!request->stream) return "application/json";
    return request->protocol->stream_type ? request->protocol->stream_type : "text/event-stream";
}

void qw_generation_request_poll(qw_generation_request *request, double seconds) {
    qw_turn *turn = request->turn;
    if (request->done || !qw_turn_wait(turn, seconds)) return;
    if (request->stream) {
        qw_turn_lock(turn);
        stream_items(request);
        qw_turn_unlock(turn);
    }
    if (!turn->ended) return;
    qw_error err;
    qw_status st = finish_turn(request, &err);
    if (st != QW_OK) fail(request, qw_failure_of(st, &err));
}

void qw_generation_request_keep_alive(qw_generation_request *request) {
    if (!request->stream) {
        qw_buf_putc(&request->out, ' '); /* JSON may start with any amount of space. */
        return;
    }
    qw_turn_lock(request->turn);
    request->protocol->keep_alive(request);
    qw_turn_unlock(request->turn);
}

void qw_generation_request_free(qw_generation_request *request) {
    if (!request) return;
    qw_turn *turn = request->turn;
    if (turn) qw_turn_abandon(turn);
    if (turn && request->trace.size > 0)
        qw_recorder_write(request->recorder, &request->trace, &turn->reply,
                          turn->outcome.status != QW_OK);
    qw_turn_close(turn);
    qw_history_close(request->history, request->id);
    if (request->protocol->free_state) request->protocol->free_state(request->state);
    free(request->state);
    qw_conversation_free(&request->conversation);
    free(request->generation.stops.items);
    qw_buf_free(&request->out);
    qw_buf_free(&request->trace);
    free(request);
}
