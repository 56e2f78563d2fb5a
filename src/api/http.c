#include "api/http.h"

#include <errno.h>
#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "api/generation_request.h"
#include "api/guard.h"
#include "api/routes.h"
#include "base/clock.h"
#include "base/log.h"

/* The library only notices a hang-up when it writes, so we look at the socket this often. */
#define PEEK_SECONDS 0.02
#define KEEP_ALIVE_SECONDS 5.0
/* An answer that is not streamed keeps its real status for this long. Then it sends its headers,
 * since clients give up on a server that has sent none. */
#define HEADERS_AFTER_SECONDS 60.0
#define DRAIN_SECONDS 2.0
enum {
    MAX_CONNECTIONS = 512,
    STALL_SECONDS = 300,
    STREAM_BLOCK_BYTES = 32768,
    CONNECTION_BYTES = 128 * 1024
};

struct qw_http {
    struct MHD_Daemon *daemon;
    const qw_service *service;
    bool on_loopback;
    atomic_size_t open_requests;
};

typedef struct {
    qw_http *http;
    struct MHD_Connection *connection;
    const qw_route *route;
    const char *allowed_method; /* For a 405. */
    bool origin_allowed;
    unsigned refusal; /* An HTTP status; the body is then read and dropped. */
    qw_error why;
    qw_buf body;
    qw_http_call call;
    size_t sent; /* Of the exchange's `out`. */
} request;

static const char *header(const request *r, const char *name) {
    return MHD_lookup_connection_value(r->connection, MHD_HEADER_KIND, name);
}

static int socket_of(const request *r) {
    return MHD_get_connection_info(r->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

static bool has_hung_up(const request *r) {
    char byte = 0;
    ssize_t got = recv(socket_of(r), &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    return got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR);
}

static bool is_sending(const request *r) {
    enum { PATIENCE_MS = 250 };
    return poll(&(struct pollfd){socket_of(r), POLLIN, 0}, 1, PATIENCE_MS) > 0;
}

static enum MHD_Result send_response(const request *r, unsigned status, const char *type,
                                     struct MHD_Response *response) {
    if (!response) return MHD_NO;
    const char *asked = header(r, "Access-Control-Request-Headers");
    const char *headers[][2] = {
        {"Content-Type", type},
        {"Cache-Control", "no-store"},
        {"X-Content-Type-Options", "nosniff"},
        {"Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'"},
        {"X-Accel-Buffering", "no"},
        {"X-Request-Id", r->call.exchange ? r->call.exchange->id : NULL},
        {"Allow", status == 405 ? r->allowed_method : NULL},
        {"WWW-Authenticate", status == 401 ? "Bearer" : NULL},
        {"Retry-After", status == 429 || status == 503 ? "2" : NULL},
        {"Access-Control-Allow-Origin", r->origin_allowed ? header(r, "Origin") : NULL},
        {"Access-Control-Allow-Methods", r->origin_allowed ? "GET, POST, DELETE" : NULL},
        {"Access-Control-Allow-Headers", r->origin_allowed ? asked : NULL},
    };
    for (size_t i = 0; i < QW_COUNT(headers); i++)
        if (headers[i][1]) MHD_add_response_header(response, headers[i][0], headers[i][1]);
    enum MHD_Result result = MHD_queue_response(r->connection, status, response);
    MHD_destroy_response(response);
    return result;
}

/* The buffer must live until the request is freed. */
static enum MHD_Result send_whole(const request *r, unsigned status, const qw_buf *body) {
    return send_response(
        r, status, r->call.content_type ? r->call.content_type : "application/json",
        MHD_create_response_from_buffer(body->size, body->data, MHD_RESPMEM_PERSISTENT));
}

static enum MHD_Result send_failure(request *r, const char *path, qw_failure failure) {
    bool is_probe = r->route && (r->route->flags & QW_ROUTE_OPEN);
    if (!is_probe) qw_log("refused %.100s with %u: %s", path, failure.http_status, failure.message);
    qw_buf_truncate(&r->call.out, 0);
    qw_failure_write(&r->call.out, qw_route_dialect(path), failure);
    return send_whole(r, failure.http_status, &r->call.out);
}

/* Pumps until there is something to send, the exchange is done or the time is up. Returns false if
 * the client has gone. */
static bool await_output(request *r, double seconds) {
    qw_generation_request *x = r->call.exchange;
    double until = qw_now() + seconds;
    for (double next_peek = 0; x->out.size == 0 && !x->done && qw_now() < until;) {
        if (qw_now() >= next_peek) {
            if (has_hung_up(r)) return false;
            next_peek = qw_now() + PEEK_SECONDS;
        }
        qw_generation_request_pump(x, PEEK_SECONDS);
    }
    return true;
}

static ssize_t read_stream(void *context, uint64_t position, char *buffer, size_t capacity) {
    request *r = context;
    qw_generation_request *x = r->call.exchange;
    if (r->sent == x->out.size) {
        qw_buf_truncate(&x->out, r->sent = 0);
        if (!await_output(r, KEEP_ALIVE_SECONDS)) return MHD_CONTENT_READER_END_WITH_ERROR;
        if (x->out.size == 0 && x->done) return MHD_CONTENT_READER_END_OF_STREAM;
        if (x->out.size == 0) qw_generation_request_keep_alive(x);
    }
    size_t size = qw_min(capacity, x->out.size - r->sent);
    memcpy(buffer, x->out.data + r->sent, size);
    r->sent += size;
    return (ssize_t)size;
}

static enum MHD_Result send_exchange(request *r) {
    qw_generation_request *x = r->call.exchange;
    if (!x->stream && !await_output(r, HEADERS_AFTER_SECONDS)) return MHD_NO;
    if (!x->stream && x->done) return send_whole(r, x->http_status, &x->out);
    return send_response(r, 200, x->stream ? "text/event-stream" : "application/json",
                         MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES,
                                                           read_stream, r, NULL));
}

#define REFUSE(r, http_status, ...)                                                                \
    (qw_error_set(&(r)->why, __VA_ARGS__), (r)->refusal = (http_status))

static void refuse_size(request *r) {
    REFUSE(r, 413, "the body is larger than the limit of %zu MiB", QW_MAX_BODY_BYTES / QW_MIB);
}

/* All that can be decided from the headers. */
static void screen(request *r, const char *method, const char *path) {
    const qw_service *service = r->http->service;
    qw_credentials credentials = {
        .host = header(r, "Host"),
        .origin = header(r, "Origin"),
        .fetch_site = header(r, "Sec-Fetch-Site"),
        .fetch_mode = header(r, "Sec-Fetch-Mode"),
        .authorization = header(r, "Authorization"),
        .api_key = header(r, "X-Api-Key"),
        .is_front_page = strcmp(method, "GET") == 0 && strcmp(path, "/") == 0,
    };
    r->route = qw_route_find(method, path, &r->call.argument, &r->allowed_method);
    unsigned flags = r->route ? r->route->flags : 0;
    const char *length = header(r, "Content-Length");
    const char *encoding = header(r, "Content-Encoding");
    if (qw_guard_browser(&service->access, r->http->on_loopback, &credentials, &r->why) != QW_OK) {
        r->refusal = 403;
        return;
    }
    r->origin_allowed = credentials.origin != NULL;
    if (strcmp(method, "OPTIONS") == 0) return; /* A browser's preflight carries no key. */
    if (!(flags & QW_ROUTE_OPEN) && !qw_guard_has_key(&service->access, &credentials))
        REFUSE(r, 401,
               "the API key is missing or wrong; send it as a Bearer token or as x-api-key");
    else if (!r->route && r->allowed_method)
        REFUSE(r, 405, "%.100s takes %s, not %.20s", path, r->allowed_method, method);
    else if (!r->route)
        REFUSE(r, 404, "there is no route %.100s", path);
    else if (!(flags & QW_ROUTE_EARLY) && !atomic_load(&service->ready))
        REFUSE(r, 503, "the model is still loading");
    else if (encoding && strcasecmp(encoding, "identity") != 0)
        REFUSE(r, 400, "the body must not be compressed, and is '%.20s'", encoding);
    if (!r->refusal && length && strtoull(length, NULL, 10) > QW_MAX_BODY_BYTES) refuse_size(r);
}

static enum MHD_Result trace_header(void *trace, enum MHD_ValueKind kind, const char *name,
                                    const char *value) {
    qw_trace_add_header(trace, name, value);
    return MHD_YES;
}

static qw_status dispatch(request *r, qw_error *err) {
    qw_http_call *call = &r->call;
    if (r->route->flags & QW_ROUTE_BODY) {
        QW_TRY(qw_json_parse(qw_buf_str(&r->body), QW_MAX_BODY_VALUES, &call->body, err));
        if (!qw_json_is_object(call->body))
            return QW_FAIL(err, QW_INVALID, "the body must be a JSON object");
    }
    qw_buf_free(&r->body);
    if ((r->route->flags & QW_ROUTE_RECORDED) && call->service->recorder) {
        call->trace = qw_trace_begin(r->route->path, call->body);
        MHD_get_connection_values(r->connection, MHD_HEADER_KIND, trace_header, call->trace);
    }
    return r->route->handler(call, err);
}

static enum MHD_Result answer(request *r, const char *path) {
    if (r->refusal) return send_failure(r, path, (qw_failure){r->refusal, r->why.message, false});
    if (!r->route) return send_whole(r, 204, &r->call.out);
    qw_status st = dispatch(r, &r->why);
    if (st != QW_OK) return send_failure(r, path, qw_failure_of(st, &r->why));
    return r->call.exchange ? send_exchange(r) : send_whole(r, 200, &r->call.out);
}

/* The library calls this for the headers, for each piece of the body, and once more at its end. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *data, size_t *size, void **state) {
    request *r = *state;
    if (!r) {
        r = *state = qw_alloc(1, sizeof *r);
        *r = (request){.http = context, .connection = connection};
        r->call.service = r->http->service;
        atomic_fetch_add(&r->http->open_requests, 1);
        screen(r, method, path);
        /* A client that is already sending would miss an early answer, so its body is drained. */
        bool waits = header(r, "Expect") || (r->refusal == 413 && !is_sending(r));
        return r->refusal && waits ? answer(r, path) : MHD_YES;
    }
    if (*size == 0) return answer(r, path);
    if (!r->refusal && r->body.size + *size > QW_MAX_BODY_BYTES) refuse_size(r);
    if (r->refusal)
        qw_buf_free(&r->body);
    else
        qw_buf_append(&r->body, (qw_str){data, *size});
    *size = 0;
    return MHD_YES;
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode reason) {
    request *r = *state;
    if (!r) return;
    qw_generation_request_free(r->call.exchange);
    qw_json_free(r->call.trace);
    qw_json_free(r->call.body);
    qw_buf_free(&r->call.out);
    qw_buf_free(&r->body);
    atomic_fetch_sub(&r->http->open_requests, 1);
    free(r);
    *state = NULL;
}

qw_status qw_http_start(const qw_listener *listener, const qw_service *service, qw_http **out,
                        qw_error *err) {
    qw_http *http = *out = qw_alloc(1, sizeof *http);
    http->service = service;
    http->on_loopback = listener->on_loopback;
    http->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL,
        on_request, http, MHD_OPTION_LISTEN_SOCKET, listener->fd, MHD_OPTION_NOTIFY_COMPLETED,
        on_completed, NULL, MHD_OPTION_CONNECTION_LIMIT, (unsigned)MAX_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)STALL_SECONDS, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
        (size_t)CONNECTION_BYTES, MHD_OPTION_THREAD_STACK_SIZE, 2 * QW_MIB, MHD_OPTION_END);
    if (http->daemon) return QW_OK;
    free(http);
    *out = NULL;
    return QW_FAIL(err, QW_IO, "cannot start the HTTP server on %s", listener->url);
}

void qw_http_stop(qw_http *http) {
    if (!http) return;
    double until = qw_now() + DRAIN_SECONDS;
    while (atomic_load(&http->open_requests) > 0 && qw_now() < until) usleep(5000);
    MHD_stop_daemon(http->daemon);
    free(http);
}
