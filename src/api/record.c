#include "api/record.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/python_json.h"

struct qw_recorder {
    pthread_mutex_t lock;
    int fd;
    bool failing;       /* The last write failed, and the log has said so. */
    bool ends_mid_line; /* A crash left a partial line, which the next line must not extend. */
};

static bool ends_mid_line(const char *path) {
    struct stat file;
    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode) || file.st_size == 0) return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    char last = 0;
    bool partial = qw_read_at(fd, (size_t)file.st_size - 1, &last, 1) == 0 && last != '\n';
    close(fd);
    return partial;
}

qw_status qw_recorder_open(const char *path, qw_recorder **out, qw_error *err) {
    *out = NULL;
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (fd < 0) return QW_FAIL(err, QW_IO, "cannot record to %s: %s", path, strerror(errno));
    qw_recorder *recorder = *out = qw_alloc(1, sizeof *recorder);
    recorder->fd = fd;
    recorder->ends_mid_line = ends_mid_line(path);
    pthread_mutex_init(&recorder->lock, NULL);
    return QW_OK;
}

void qw_recorder_close(qw_recorder *recorder) {
    if (!recorder) return;
    close(recorder->fd);
    pthread_mutex_destroy(&recorder->lock);
    free(recorder);
}

void qw_trace_begin(qw_buf *trace, const char *path) {
    qw_json_begin_object(trace, NULL);
    qw_json_put_string(trace, "path", path);
    qw_json_begin_object(trace, "headers");
}

void qw_trace_add_header(qw_buf *trace, const char *name, const char *value) {
    static const char *const SECRET[] = {"auth",   "key",      "token",     "secret",
                                         "cookie", "password", "credential"};
    char *lower = qw_strdup(name);
    for (char *c = lower; *c; c++) *c = (char)tolower((unsigned char)*c);
    for (size_t i = 0; i < QW_COUNT(SECRET); i++)
        if (strstr(lower, SECRET[i])) value = "<removed>";
    qw_json_put_string(trace, lower, value ? value : "");
    free(lower);
}

void qw_trace_add_body(qw_buf *trace, const qw_json *body) {
    qw_json_end_object(trace);
    qw_json_put_key(trace, QW_STR("body"));
    qw_python_dumps(trace, body);
}

static void put_joined(qw_buf *out, const char *key, const qw_reply *reply, qw_item_kind kind) {
    qw_buf text = {0};
    qw_reply_join(reply, kind, &text);
    qw_json_put_text(out, key, qw_buf_str(&text));
    qw_buf_free(&text);
}

static void put_reply(qw_buf *out, const qw_reply *reply) {
    qw_json_begin_object(out, "reply");
    put_joined(out, "reasoning", reply, QW_ITEM_REASONING);
    put_joined(out, "text", reply, QW_ITEM_TEXT);
    qw_json_begin_array(out, "tool_calls");
    for (size_t i = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        if (!item->complete) continue;
        qw_json_begin_object(out, NULL);
        qw_json_put_string(out, "id", item->id);
        qw_json_put_text(out, "name", qw_buf_str(&item->name));
        qw_json_put_text(out, "arguments", qw_buf_str(&item->text));
        qw_json_end_object(out);
    }
    qw_json_end_array(out);
    qw_json_end_object(out);
}

/* Returns 0 or an errno. A full disk takes part of a line, which is then removed again. */
static int append_line(qw_recorder *recorder, qw_str line) {
    if (recorder->ends_mid_line) {
        int failure = qw_write_all(recorder->fd, "\n", 1);
        if (failure) return failure;
    }
    off_t start = lseek(recorder->fd, 0, SEEK_END);
    int failure = qw_write_all(recorder->fd, line.data, line.size);
    recorder->ends_mid_line = failure && ftruncate(recorder->fd, start) != 0;
    return failure;
}

void qw_recorder_write(qw_recorder *recorder, qw_buf *trace, const qw_reply *reply,
                       bool interrupted) {
    if (reply)
        put_reply(trace, reply);
    else
        qw_json_put_null(trace, "reply");
    if (interrupted) qw_json_put_bool(trace, "interrupted", true);
    qw_json_end_object(trace);
    qw_buf_putc(trace, '\n');
    pthread_mutex_lock(&recorder->lock);
    int failure = append_line(recorder, qw_buf_str(trace));
    if (failure && !recorder->failing) qw_warn("cannot record requests: %s", strerror(failure));
    recorder->failing = failure;
    pthread_mutex_unlock(&recorder->lock);
}
