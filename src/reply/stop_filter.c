#include "reply/stop_filter.h"

static bool is_among(const char *set, char c) {
    return c && strchr(set, c);
}

static void release(qw_stop_filter *p, size_t size) {
    if (size == 0) return;
    qw_reply *reply = p->reply;
    size_t count = reply->items.count;
    if (count == 0 || reply->items.items[count - 1].kind != p->kind) {
        qw_item item = {.kind = p->kind};
        /* Some protocols join the text before a call with the text after it. */
        for (size_t i = 0; i < count && item.text.size == 0; i++)
            if (reply->items.items[i].kind == p->kind) qw_buf_puts(&item.text, "\n\n");
        QW_PUSH(&reply->items, item);
    }
    qw_buf_append(&reply->items.items[reply->items.count - 1].text, (qw_str){p->held.data, size});
    qw_buf_drop_front(&p->held, size);
    p->held_space = qw_min(p->held_space, p->held.size);
}

/* Of the stop strings that the held text ends with, the one that starts first. */
static const qw_str *completed_stop(const qw_stop_filter *p) {
    const qw_str *found = NULL;
    for (const qw_str *stop = p->stops.items; stop < p->stops.items + p->stops.count; stop++)
        if (stop->size <= p->held.size && (!found || stop->size > found->size) &&
            memcmp(p->held.data + p->held.size - stop->size, stop->data, stop->size) == 0)
            found = stop;
    return found;
}

/* The longest end of the held text that a stop string starts with. */
static size_t begun_stop(const qw_stop_filter *p) {
    size_t longest = 0;
    for (size_t i = 0; i < p->stops.count; i++)
        for (size_t size = qw_min(p->stops.items[i].size - 1, p->held.size); size > longest; size--)
            if (memcmp(p->held.data + p->held.size - size, p->stops.items[i].data, size) == 0)
                longest = size;
    return longest;
}

void qw_stop_filter_add(qw_stop_filter *p, qw_str text) {
    for (size_t i = 0; i < text.size && !p->stopped; i++) {
        if (p->skipped && is_among(p->skipped, text.data[i])) continue;
        p->skipped = NULL;
        qw_buf_putc(&p->held, text.data[i]);
        p->held_space = p->holds_space && is_among(QW_SPACE, text.data[i]) ? p->held_space + 1 : 0;
        const qw_str *stop = p->stops.count > 0 ? completed_stop(p) : NULL;
        if (!stop) continue;
        p->stopped = true;
        p->reply->stop_string = *stop;
        qw_buf_truncate(&p->held, p->held.size - stop->size);
        p->held_space = 0;
    }
    release(p, p->held.size - (p->stopped ? 0 : qw_max(p->held_space, begun_stop(p))));
}

void qw_stop_filter_flush(qw_stop_filter *p, bool with_space) {
    release(p, p->held.size - (with_space ? 0 : p->held_space));
}

void qw_stop_filter_break(qw_stop_filter *p) {
    qw_buf_truncate(&p->held, 0);
    p->held_space = 0;
    p->skipped = QW_SPACE;
}
