#include "reply/reply.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

qw_item qw_call_begin(void) {
    qw_item call = {.kind = QW_ITEM_CALL};
    qw_buf_putc(&call.text, '{');
    return call;
}

void qw_call_set_id(qw_item *call, uint64_t id) {
    snprintf(call->id, sizeof call->id, "%016" PRIx64, id);
}

void qw_call_set_name(qw_item *call, qw_str name, const qw_tools *tools) {
    qw_buf_append(&call->name, name);
    call->tool = qw_tools_find(tools, name);
}

void qw_call_add_key(qw_item *call, qw_str key) {
    if (call->text.size > 1) qw_buf_puts(&call->text, ", ");
    qw_json_quote(&call->text, key);
    qw_buf_puts(&call->text, ": ");
}

void qw_call_complete(qw_item *call) {
    qw_buf_putc(&call->text, '}');
    call->complete = true;
}

void qw_item_free(qw_item *item) {
    qw_buf_free(&item->text);
    qw_buf_free(&item->name);
    qw_buf_free(&item->input);
    *item = (qw_item){0};
}

void qw_reply_free(qw_reply *reply) {
    for (size_t i = 0; i < reply->items.count; i++) qw_item_free(&reply->items.items[i]);
    free(reply->items.items);
    *reply = (qw_reply){0};
}

void qw_reply_join(const qw_reply *reply, qw_item_kind kind, qw_buf *out) {
    for (size_t i = 0; i < reply->items.count; i++)
        if (reply->items.items[i].kind == kind)
            qw_buf_append(out, qw_buf_str(&reply->items.items[i].text));
}

size_t qw_reply_complete_calls(const qw_reply *reply) {
    size_t count = 0;
    for (size_t i = 0; i < reply->items.count; i++) count += reply->items.items[i].complete;
    return count;
}
