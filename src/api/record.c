#include "api/record.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/python_json.h"

struct qw_recorder {
    pthread_mutex_t lock;
    int fd;
    bool failed;
};

qw_status qw_recorder_open(const char *path, qw_recorder **out, qw_error *err) {
    *out = NULL;
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (fd < 0) return QW_FAIL(err, QW_IO, "cannot record to %s: %s", path, strerror(errno));
    *out = qw_alloc(1, sizeof **out);
    (*out)->fd = fd;
    pthread_mutex_init(&(*out)->lock, NULL);
    return QW_OK;
}

void qw_recorder_close(qw_recorder *recorder) {
    if (!recorder) return;
    close(recorder->fd);
    pthread_mutex_destroy(&recorder->lock);
    free(recorder);
}

qw_json *qw_trace_begin(const char *path, qw_json *body) {
    qw_json *trace = json_object_new_object();
    json_object_object_add(trace, "path", json_object_new_string(path));
    json_object_object_add(trace, "headers", json_object_new_object());
    json_object_object_add(trace, "body", json_object_get(body));
    return trace;
}

void qw_trace_add_header(qw_json *trace, const char *name, const char *value) {
    static const char *const SECRET[] = {"auth",   "key",      "token",     "secret",
                                         "cookie", "password", "credential"};
    char *lower = qw_strdup(name);
    for (char *c = lower; *c; c++) *c = (char)tolower((unsigned char)*c);
    for (size_t i = 0; i < QW_COUNT(SECRET); i++)
        if (strstr(lower, SECRET[i])) value = "<removed>";
    json_object_object_add(qw_json_get(trace, "headers"), lower,
                           json_object_new_string(value ? value : ""));
    free(lower);
}

static qw_json *joined(const qw_reply *reply, qw_item_kind kind) {
    qw_buf text = {0};
    qw_reply_join(reply, kind, &text);
    qw_json *string = qw_json_string(qw_buf_str(&text));
    qw_buf_free(&text);
    return string;
}

static qw_json *describe(const qw_reply *reply) {
    qw_json *out = json_object_new_object();
    qw_json *calls = json_object_new_array();
    json_object_object_add(out, "reasoning", joined(reply, QW_ITEM_REASONING));
    json_object_object_add(out, "text", joined(reply, QW_ITEM_TEXT));
    json_object_object_add(out, "tool_calls", calls);
    for (size_t i = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        if (!item->complete) continue;
        qw_json *call = json_object_new_object();
        json_object_object_add(call, "id", json_object_new_string(item->id));
        json_object_object_add(call, "name", qw_json_string(qw_buf_str(&item->name)));
        json_object_object_add(call, "arguments", qw_json_string(qw_buf_str(&item->text)));
        json_object_array_add(calls, call);
    }
    return out;
}

void qw_recorder_write(qw_recorder *recorder, qw_json *trace, const qw_reply *reply,
                       bool interrupted) {
    json_object_object_add(trace, "reply", reply ? describe(reply) : NULL);
    if (interrupted) json_object_object_add(trace, "interrupted", json_object_new_boolean(true));
    qw_buf line = {0};
    qw_python_dumps(&line, trace);
    qw_buf_putc(&line, '\n');
    pthread_mutex_lock(&recorder->lock);
    int failure = qw_write_all(recorder->fd, line.data, line.size);
    if (failure && !recorder->failed) qw_warn("cannot record requests: %s", strerror(failure));
    recorder->failed = failure;
    pthread_mutex_unlock(&recorder->lock);
    qw_buf_free(&line);
}
