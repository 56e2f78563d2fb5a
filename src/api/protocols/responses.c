#include "api/protocols/responses.h"

#include <inttypes.h>

#include "api/protocols/openai.h"
#include "base/python_json.h"

#define ID_PREFIX "resp_"

typedef enum { REASONING, MESSAGE, FUNCTION_CALL, CUSTOM_CALL } item_type;

/* What the four kinds of item are called in each place. */
static const struct {
    const char *type, *id_prefix;
    const char *delta_event, *done_event;
    const char *field;
    const char *part; /* The start of its one content part, or NULL. */
} SPELLINGS[] = {
    {"reasoning", "rs", "response.reasoning_text.delta", "response.reasoning_text.done", "text",
     "{\"type\":\"reasoning_text\""},
    {"message", "msg", "response.output_text.delta", "response.output_text.done", "text",
     "{\"type\":\"output_text\",\"annotations\":[],\"logprobs\":[]"},
    {"function_call", "fc", "response.function_call_arguments.delta",
     "response.function_call_arguments.done", "arguments", NULL},
    {"custom_tool_call", "ctc", "response.custom_tool_call_input.delta",
     "response.custom_tool_call_input.done", "input", NULL},
};

static item_type type_of(const qw_item *item) {
    if (item->kind == QW_ITEM_CALL)
        return item->tool && item->tool->freeform ? CUSTOM_CALL : FUNCTION_CALL;
    return item->kind == QW_ITEM_TEXT ? MESSAGE : REASONING;
}

static qw_str content_of(const qw_item *item) {
    return qw_buf_str(type_of(item) == CUSTOM_CALL ? &item->input : &item->text);
}

static bool is_cut_call(const qw_item *item) {
    return item->kind == QW_ITEM_CALL && !item->complete;
}

static void put_item_id(qw_generation_request *x, const char *key, const qw_item *item) {
    qw_buf_printf(&x->out, ",\"%s\":\"%s_%s_%zu\"", key, SPELLINGS[type_of(item)].id_prefix,
                  x->id + strlen(ID_PREFIX), (size_t)(item - x->turn->reply.items.items));
}

static void put_part(qw_buf *out, const qw_item *item, bool whole) {
    qw_buf_puts(out, SPELLINGS[type_of(item)].part);
    qw_json_put_text(out, "text", whole ? content_of(item) : QW_STR(""));
    qw_buf_putc(out, '}');
}

static const char *status_of(const qw_generation_request *x, const qw_item *item) {
    const qw_reply *reply = &x->turn->reply;
    bool last = item == &reply->items.items[reply->items.count - 1];
    return last && !item->complete && reply->finish == QW_FINISH_LENGTH ? "incomplete"
                                                                        : "completed";
}

/* A whole item, or the empty one that a stream starts with. */
static void put_item(qw_generation_request *x, const qw_item *item, bool whole) {
    qw_buf *out = &x->out;
    item_type type = type_of(item);
    qw_buf_printf(out, "{\"type\":\"%s\",\"status\":\"%s\"", SPELLINGS[type].type,
                  whole ? status_of(x, item) : "in_progress");
    put_item_id(x, "id", item);
    if (item->kind == QW_ITEM_CALL) {
        bool grouped = item->tool && item->tool->group.size > 0;
        qw_buf_printf(out, ",\"call_id\":\"call_%s\"", item->id);
        if (grouped) qw_json_put_text(out, "namespace", item->tool->group);
        qw_json_put_text(out, "name", grouped ? item->tool->short_name : qw_buf_str(&item->name));
        qw_json_put_text(out, SPELLINGS[type].field, whole ? content_of(item) : QW_STR(""));
    } else {
        qw_buf_puts(out, type == MESSAGE ? ",\"role\":\"assistant\",\"content\":["
                                         : ",\"summary\":[],\"content\":[");
        if (whole) put_part(out, item, true);
        qw_buf_putc(out, ']');
    }
    qw_buf_putc(out, '}');
}

static void echo_setting(qw_generation_request *x, const char *key, const char *otherwise) {
    qw_buf_printf(&x->out, ",\"%s\":", key);
    if (qw_json_get(x->body, key))
        qw_python_dumps(&x->out, qw_json_get(x->body, key));
    else
        qw_buf_puts(&x->out, otherwise);
}

/* Leaves the object open. */
static void begin_response(qw_generation_request *x, const char *status) {
    qw_buf_printf(&x->out,
                  "{\"id\":\"%s\",\"object\":\"response\",\"created_at\":%" PRIu64
                  ",\"status\":\"%s\",\"store\":false",
                  x->id, x->created, status);
    qw_json_put_text(&x->out, "model", qw_str_of(x->service->model_name));
    echo_setting(x, "instructions", "null");
    echo_setting(x, "max_output_tokens", "null");
    echo_setting(x, "parallel_tool_calls", "true");
    echo_setting(x, "tool_choice", "\"auto\"");
    echo_setting(x, "tools", "[]");
}

static void put_whole_response(qw_generation_request *x) {
    const qw_reply *reply = &x->turn->reply;
    const qw_outcome *o = &x->turn->outcome;
    bool cut = reply->finish == QW_FINISH_LENGTH;
    begin_response(x, cut ? "incomplete" : "completed");
    qw_buf_printf(&x->out, ",\"error\":null,\"incomplete_details\":%s,\"output\":[",
                  cut ? "{\"reason\":\"max_output_tokens\"}" : "null");
    for (size_t i = 0; i < reply->items.count && !is_cut_call(&reply->items.items[i]); i++) {
        if (i > 0) qw_buf_putc(&x->out, ',');
        put_item(x, &reply->items.items[i], true);
    }
    qw_buf_printf(&x->out,
                  "],\"usage\":{\"input_tokens\":%zu,\"input_tokens_details\":{\"cached_tokens\":%"
                  "zu,\"cache_write_tokens\":0},"
                  "\"output_tokens\":%zu,\"output_tokens_details\":{\"reasoning_tokens\":%zu},"
                  "\"total_tokens\":%zu}",
                  o->prompt_tokens, o->cached_tokens, o->generated_tokens,
                  x->turn->reasoning_tokens, o->prompt_tokens + o->generated_tokens);
    qw_openai_put_timings(&x->out, o);
    qw_buf_putc(&x->out, '}');
}

static void begin_event(qw_generation_request *x, const char *type) {
    qw_event_begin(&x->out, type);
    qw_buf_printf(&x->out, ",\"sequence_number\":%zu", x->counter++);
}

static void put_progress(qw_generation_request *x, const char *type) {
    begin_event(x, type);
    qw_buf_puts(&x->out, ",\"response\":");
    begin_response(x, "in_progress");
    qw_buf_puts(&x->out,
                ",\"error\":null,\"incomplete_details\":null,\"output\":[],\"usage\":null}");
    qw_event_end(&x->out);
}

static void keep_alive(qw_generation_request *x) {
    put_progress(x, "response.in_progress");
}

static void open_stream(qw_generation_request *x) {
    x->own = qw_alloc(1, sizeof(size_t)); /* The bytes of the open item's content that were sent. */
    put_progress(x, "response.created");
    keep_alive(x);
}

static void begin_item_event(qw_generation_request *x, const char *type, const qw_item *item) {
    begin_event(x, type);
    qw_buf_printf(&x->out, ",\"output_index\":%zu", x->item);
    put_item_id(x, "item_id", item);
    if (item->kind != QW_ITEM_CALL) qw_buf_puts(&x->out, ",\"content_index\":0");
}

static void put_part_event(qw_generation_request *x, const qw_item *item, bool done) {
    if (item->kind == QW_ITEM_CALL) return;
    begin_item_event(x, done ? "response.content_part.done" : "response.content_part.added", item);
    qw_buf_puts(&x->out, ",\"part\":");
    put_part(&x->out, item, done);
    qw_event_end(&x->out);
}

static void put_item_event(qw_generation_request *x, const qw_item *item, bool done) {
    begin_event(x, done ? "response.output_item.done" : "response.output_item.added");
    qw_buf_printf(&x->out, ",\"output_index\":%zu,\"item\":", x->item);
    put_item(x, item, done);
    qw_event_end(&x->out);
}

static void put_text_event(qw_generation_request *x, const char *type, const qw_item *item,
                           const char *key, qw_str text) {
    begin_item_event(x, type, item);
    qw_json_put_text(&x->out, key, text);
    if (item->kind == QW_ITEM_TEXT) qw_buf_puts(&x->out, ",\"logprobs\":[]");
    if (strcmp(key, "arguments") == 0) qw_json_put_text(&x->out, "name", qw_buf_str(&item->name));
    qw_event_end(&x->out);
}

static void begin_item(qw_generation_request *x, const qw_item *item) {
    *(size_t *)x->own = 0;
    put_item_event(x, item, false);
    put_part_event(x, item, false);
}

static void add_to_item(qw_generation_request *x, const qw_item *item, qw_str unused) {
    size_t *sent = x->own;
    qw_str more = qw_str_from(content_of(item), *sent);
    if (more.size > 0) put_text_event(x, SPELLINGS[type_of(item)].delta_event, item, "delta", more);
    *sent += more.size;
}

/* Codex runs a call as soon as its item is done, so one that was cut off is never done. */
static void end_item(qw_generation_request *x, const qw_item *item) {
    if (is_cut_call(item)) return;
    item_type type = type_of(item);
    put_text_event(x, SPELLINGS[type].done_event, item, SPELLINGS[type].field, content_of(item));
    put_part_event(x, item, true);
    put_item_event(x, item, true);
}

static void fail(qw_generation_request *x, qw_failure failure) {
    begin_event(x, "response.failed");
    qw_buf_puts(&x->out, ",\"response\":");
    begin_response(x, "failed");
    qw_buf_printf(
        &x->out,
        ",\"incomplete_details\":null,\"output\":[],\"usage\":null,\"error\":{\"code\":\"%s\"",
        qw_failure_code(failure));
    qw_json_put_text(&x->out, "message", qw_str_of(failure.message));
    qw_buf_puts(&x->out, "}}");
    qw_event_end(&x->out);
}

static qw_status finish(qw_generation_request *x, qw_error *err) {
    if (x->stream) {
        begin_event(x, x->turn->reply.finish == QW_FINISH_LENGTH ? "response.incomplete"
                                                                 : "response.completed");
        qw_buf_puts(&x->out, ",\"response\":");
    }
    put_whole_response(x);
    if (x->stream) qw_event_end(&x->out);
    return QW_OK;
}

qw_status qw_route_responses(qw_http_call *call, qw_error *err) {
    static const qw_protocol RESPONSES = {
        .dialect = QW_OPENAI,
        .id_prefix = ID_PREFIX,
        .read = qw_responses_read,
        .open = open_stream,
        .begin_item = begin_item,
        .add_to_item = add_to_item,
        .end_item = end_item,
        .keep_alive = keep_alive,
        .fail = fail,
        .streams_overflow = true,
        .finish = finish,
    };
    return qw_generation_request_begin(call, &RESPONSES, err);
}
