#include "reply/stop_filter.h"

static bool is_among(const char *set, char c) {
    return c && strchr(set, c);
}

static void release(qw_stop_filter *f, size_t size) {
    if (size == 0) return;
    qw_reply *reply = f->reply;
    size_t count = reply->items.count;
    if (count == 0 || reply->items.items[count - 1].kind != f->kind) {
        qw_item item = {.kind = f->kind};
        /* Some protocols join the text before a call with the text after it. */
        if (f->has_item) qw_buf_puts(&item.text, "\n\n");
        f->has_item = true;
        QW_PUSH(&reply->items, item);
    }
    qw_buf_append(&reply->items.items[reply->items.count - 1].text, (qw_str){f->held.data, size});
    qw_buf_drop_front(&f->held, size);
    f->held_space = qw_min(f->held_space, f->held.size);
}

/* Of the stop strings that the held text ends with, the one that starts first. */
static const qw_str *completed_stop(const qw_stop_filter *f) {
    const qw_str *found = NULL;
    for (const qw_str *stop = f->stops.items; stop < f->stops.items + f->stops.count; stop++)
        if (stop->size <= f->held.size && (!found || stop->size > found->size) &&
            memcmp(f->held.data + f->held.size - stop->size, stop->data, stop->size) == 0)
            found = stop;
    return found;
}

/* The longest end of the held text that a stop string starts with. */
static size_t begun_stop(const qw_stop_filter *f) {
    size_t longest = 0;
    for (size_t i = 0; i < f->stops.count; i++)
        for (size_t size = qw_min(f->stops.items[i].size - 1, f->held.size); size > longest; size--)
            if (memcmp(f->held.data + f->held.size - size, f->stops.items[i].data, size) == 0)
                longest = size;
    return longest;
}

void qw_stop_filter_add(qw_stop_filter *f, qw_str text) {
    for (size_t i = 0; i < text.size && !f->stopped; i++) {
        if (f->skipped && is_among(f->skipped, text.data[i])) continue;
        f->skipped = NULL;
        qw_buf_putc(&f->held, text.data[i]);
        f->held_space = f->holds_space && is_among(QW_SPACE, text.data[i]) ? f->held_space + 1 : 0;
        const qw_str *stop = f->stops.count > 0 ? completed_stop(f) : NULL;
        if (!stop) continue;
        f->stopped = true;
        f->reply->stop_string = *stop;
        qw_buf_truncate(&f->held, f->held.size - stop->size);
        f->held_space = 0;
    }
    release(f, f->held.size - (f->stopped ? 0 : qw_max(f->held_space, begun_stop(f))));
}

void qw_stop_filter_flush(qw_stop_filter *f, bool with_space) {
    release(f, f->held.size - (with_space ? 0 : f->held_space));
}

void qw_stop_filter_break(qw_stop_filter *f) {
    qw_buf_truncate(&f->held, 0);
    f->held_space = 0;
    f->skipped = QW_SPACE;
}

void qw_stop_filter_skip(qw_stop_filter *f, const char *bytes) {
    f->skipped = bytes;
}

void qw_stop_filter_free(qw_stop_filter *f) {
    qw_buf_free(&f->held);
}
