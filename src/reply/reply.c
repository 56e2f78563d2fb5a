#include "reply/reply.h"

#include <stdlib.h>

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
