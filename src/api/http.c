#include "api/http.h"

#include <errno.h>
#include <microhttpd.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "api/content_encoding.h"
#include "api/generation_request.h"
#include "api/routes.h"
#include "base/clock.h"
#include "base/log.h"

/* libmicrohttpd only notices a hang-up when it writes, so the socket is checked this often. */
#define PEEK_SECONDS 0.02
#define KEEP_ALIVE_SECONDS 5.0
/* An answer that is not streamed holds its headers back this long, so that an error gets its own
 * status. Then it sends 200, since clients give up on a server that has sent no headers. */
#define HEADERS_AFTER_SECONDS 60.0
#define DRAIN_SECONDS 2.0
enum {
    MAX_CONNECTIONS = 512,
    WANTED_OPEN_FILES = 4096,
    STALL_SECONDS = 300,
    STREAM_BLOCK_BYTES = 32768,
    CONNECTION_BYTES = 128 * 1024,
    /* While a body is read, its text is also copied into messages, rendered and tokenized. */
    SCRATCH_BYTES_PER_BODY_BYTE = 8,
};

struct qw_http {
    struct MHD_Daemon *daemon;
    const qw_service *service;
    bool on_loopback;
    qw_request_memory *memory;
    atomic_size_t open_requests;
};

typedef struct {
    qw_http *http;
    struct MHD_Connection *connection;
    const qw_route *route;
    const char *allowed_method; /* For a 405. */
    qw_content_encoding encoding;
    bool origin_allowed;
    unsigned refusal; /* An HTTP status, or 0. The body of a refused request is read and dropped. */
    qw_error why;
    qw_buf body;
    qw_reservation reservation;
    qw_http_call call;
    size_t sent; /* How much of call.generation->out has been handed to the library. */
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
        {"X-Request-Id", r->call.generation ? r->call.generation->id : NULL},
        {"Allow", status == 405 ? r->allowed_method : NULL},
        {"Accept-Encoding", status == 415 ? QW_ACCEPTED_ENCODINGS : NULL},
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
    bool is_probe = r->route && (r->route->flags & QW_ROUTE_NO_KEY);
    if (!is_probe) {
        qw_log("refused %.100s with %u: %s", path, failure.http_status, failure.message);
        qw_metrics_add_refusal(r->call.service->metrics, &r->call.sender, failure,
                               qw_store_epoch(r->call.models ? r->call.models->store : NULL));
    }
    bool is_anthropic = !r->route && header(r, "Anthropic-Version");
    qw_buf_free(&r->call.out);
    qw_failure_write(&r->call.out, is_anthropic ? QW_ANTHROPIC : qw_route_dialect(path), failure);
    return send_whole(r, failure.http_status, &r->call.out);
}

/* Waits until there is something to send, the answer is done or the time is up. Returns false if
 * the client has hung up. */
static bool await_output(request *r, double seconds) {
    qw_generation_request *generation = r->call.generation;
    double until = qw_now() + seconds;
    for (double next_peek = 0;
         generation->out.size == 0 && !generation->done && qw_now() < until;) {
        if (qw_now() >= next_peek) {
            if (has_hung_up(r)) return false;
            next_peek = qw_now() + PEEK_SECONDS;
        }
        qw_generation_request_poll(generation, PEEK_SECONDS);
    }
    return true;
}

static ssize_t read_stream(void *context, uint64_t position, char *buffer, size_t capacity) {
    request *r = context;
    qw_generation_request *generation = r->call.generation;
    if (r->sent == generation->out.size) {
        qw_buf_truncate(&generation->out, r->sent = 0);
        if (!await_output(r, KEEP_ALIVE_SECONDS)) return MHD_CONTENT_READER_END_WITH_ERROR;
        if (generation->out.size == 0 && generation->done) return MHD_CONTENT_READER_END_OF_STREAM;
        if (generation->out.size == 0) qw_generation_request_keep_alive(generation);
    }
    size_t size = qw_min(capacity, generation->out.size - r->sent);
    memcpy(buffer, generation->out.data + r->sent, size);
    r->sent += size;
    return (ssize_t)size;
}

static enum MHD_Result send_generated(request *r) {
    qw_generation_request *generation = r->call.generation;
    if (!generation->stream && !await_output(r, HEADERS_AFTER_SECONDS)) return MHD_NO;
    if (!generation->stream && generation->done)
        return send_whole(r, generation->http_status, &generation->out);
    return send_response(r, 200, qw_generation_request_content_type(generation),
                         MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES,
                                                           read_stream, r, NULL));
}

/* Marks the request as refused, for the reason in r->why, and frees what it has sent so far. */
static void refuse(request *r, unsigned http_status) {
    r->refusal = http_status;
    qw_buf_free(&r->body);
    qw_reservation_release(&r->reservation);
}

#define REFUSE(r, http_status, ...) (qw_error_set(&(r)->why, __VA_ARGS__), refuse(r, http_status))

static void check_body_size(request *r, size_t bytes) {
    if (bytes > QW_MAX_BODY_BYTES)
        REFUSE(r, 413, "the body is larger than the limit of %zu MiB", QW_MAX_BODY_BYTES / QW_MIB);
    else if (qw_reservation_check(&r->reservation, bytes, &r->why) != QW_OK)
        refuse(r, 429);
}

/* Finds the route, and refuses the request if its headers alone give a reason to. */
static void check_headers(request *r, const char *method, const char *path) {
    const qw_access *access = &r->http->service->access;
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
    if (qw_access_check_origin(access, r->http->on_loopback, &credentials, &r->why) != QW_OK) {
        refuse(r, 403);
        return;
    }
    r->origin_allowed = credentials.origin != NULL;
    if (strcmp(method, "OPTIONS") == 0) return; /* A browser's preflight carries no key. */
    if (!(flags & QW_ROUTE_NO_KEY) && !qw_access_has_key(access, &credentials))
        REFUSE(r, 401,
               "the API key is missing or wrong; send it as a Bearer token or as x-api-key");
    else if (!r->route)
        refuse(r, qw_route_explain_miss(method, path, &r->why));
    else if (!(flags & QW_ROUTE_WHILE_LOADING) && !r->call.models)
        REFUSE(r, 503, "the model is still loading");
    else if (qw_content_encoding_parse(encoding, &r->encoding, &r->why) != QW_OK)
        refuse(r, 415);
    else if (length)
        check_body_size(r, strtoull(length, NULL, 10));
}

static bool takes_body(const request *r) {
    return !r->refusal && r->route && (r->route->flags & QW_ROUTE_BODY);
}

/* Memory is reserved as the bytes arrive, so that a client cannot hold it by announcing a body. */
static void receive(request *r, qw_str piece) {
    size_t size = r->body.size + piece.size;
    check_body_size(r, size);
    if (r->refusal) return;
    if (qw_reservation_resize(&r->reservation, size, &r->why) == QW_OK)
        qw_buf_append(&r->body, piece);
    else
        refuse(r, 429);
}

static void decode_body(request *r) {
    qw_status st =
        qw_content_decode(r->encoding, &r->body, QW_MAX_BODY_BYTES, &r->reservation, &r->why);
    if (st != QW_OK) refuse(r, st == QW_OVERFLOW ? 413 : qw_failure_of(st, &r->why).http_status);
}

static enum MHD_Result trace_header(void *trace, enum MHD_ValueKind kind, const char *name,
                                    const char *value) {
    qw_trace_add_header(trace, name, value);
    return MHD_YES;
}

static qw_status parse_body(request *r, qw_error *err) {
    qw_http_call *call = &r->call;
    qw_status st = qw_json_parse(qw_buf_str(&r->body), QW_MAX_BODY_VALUES, &call->body, err);
    qw_buf_free(&r->body);
    QW_TRY(st);
    if (!qw_json_is_object(call->body))
        return QW_FAIL(err, QW_INVALID, "the body must be a JSON object");
    if ((r->route->flags & QW_ROUTE_RECORDED) && call->service->recorder) {
        qw_trace_begin(&call->trace, r->route->path);
        MHD_get_connection_values(r->connection, MHD_HEADER_KIND, trace_header, &call->trace);
        qw_trace_add_body(&call->trace, call->body);
    }
    return QW_OK;
}

static qw_status handle(request *r, qw_error *err) {
    qw_http_call *call = &r->call;
    qw_str name = qw_json_get_text(call->body, "model");
    const char *query = MHD_lookup_connection_value(r->connection, MHD_GET_ARGUMENT_KIND, "model");
    if (name.size == 0 && query) name = qw_str_of(query);
    if (call->models) call->runtime = qw_model_set_choose(call->models, name);
    return r->route->handler(call, err);
}

static qw_status handle_with_body(request *r, qw_error *err) {
    qw_http_call *call = &r->call;
    size_t scratch_bytes = qw_json_estimate_tree_bytes(qw_buf_str(&r->body)) +
                           SCRATCH_BYTES_PER_BODY_BYTE * r->body.size;
    qw_request_memory_begin_parse(r->http->memory, scratch_bytes);
    qw_status st = parse_body(r, err);
    if (st == QW_OK) st = handle(r, err);
    qw_json_free(call->body);
    qw_buf_free(&call->trace);
    qw_request_memory_end_parse(r->http->memory, scratch_bytes);
    if (!call->generation && st == QW_OK)
        st = qw_reservation_resize(&r->reservation, call->out.size, err);
    return st;
}

static enum MHD_Result answer(request *r, const char *path) {
    if (takes_body(r)) decode_body(r);
    if (r->refusal) return send_failure(r, path, (qw_failure){r->refusal, r->why.message, false});
    if (!r->route) return send_whole(r, 204, &r->call.out); /* A preflight. */
    qw_status st = takes_body(r) ? handle_with_body(r, &r->why) : handle(r, &r->why);
    if (st != QW_OK) return send_failure(r, path, qw_failure_of(st, &r->why));
    return r->call.generation ? send_generated(r) : send_whole(r, 200, &r->call.out);
}

static qw_sender sender_of(const request *r, const char *path) {
    qw_sender sender = {0};
    const char *user_agent = header(r, "User-Agent");
    snprintf(sender.user_agent, sizeof sender.user_agent, "%s", user_agent ? user_agent : "");
    snprintf(sender.path, sizeof sender.path, "%s", path);
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;
    if (getpeername(socket_of(r), (struct sockaddr *)&peer, &size) == 0)
        getnameinfo((struct sockaddr *)&peer, size, sender.address, sizeof sender.address, NULL, 0,
                    NI_NUMERICHOST);
    return sender;
}

static request *create_request(qw_http *http, struct MHD_Connection *connection, const char *path) {
    request *r = qw_alloc(1, sizeof *r);
    *r = (request){.http = http, .connection = connection, .reservation = {http->memory}};
    r->call = (qw_http_call){.service = http->service,
                             .models = atomic_load(&http->service->models),
                             .sender = sender_of(r, path),
                             .reservation = &r->reservation};
    atomic_fetch_add(&http->open_requests, 1);
    return r;
}

/* The library calls this for the headers, for each piece of the body, and once more at its end. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *data, size_t *size, void **state) {
    request *r = *state;
    if (!r) {
        r = *state = create_request(context, connection, path);
        check_headers(r, method, path);
        /* A client that is still sending would miss an early answer, so its body is read first. */
        bool is_too_large = r->refusal == 413 || r->refusal == 429;
        bool client_waits = header(r, "Expect") || (is_too_large && !is_sending(r));
        return r->refusal && client_waits ? answer(r, path) : MHD_YES;
    }
    if (*size == 0) return answer(r, path);
    if (takes_body(r)) receive(r, (qw_str){data, *size});
    *size = 0;
    return MHD_YES;
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode reason) {
    request *r = *state;
    if (!r) return;
    qw_generation_request_free(r->call.generation);
    qw_buf_free(&r->call.out);
    qw_buf_free(&r->body);
    qw_reservation_release(&r->reservation);
    atomic_fetch_sub(&r->http->open_requests, 1);
    free(r);
    *state = NULL;
}

/* Raises the soft limit on open files, which is only 256 on macOS, and returns how many connections
 * to accept. They get at most half of the files, so that the store and the model can always open
 * theirs, and accept() never fails for want of one. */
static unsigned make_room_for_connections(void) {
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    struct rlimit raised = {qw_min(files.rlim_max, WANTED_OPEN_FILES), files.rlim_max};
    if (raised.rlim_cur > files.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0) files = raised;
    size_t connections = qw_min(MAX_CONNECTIONS, files.rlim_cur / 2);
    if (connections < MAX_CONNECTIONS)
        qw_log(
            "accepting at most %zu connections, because the limit on open files is %zu; raise it "
            "with ulimit -n",
            connections, (size_t)files.rlim_cur);
    return (unsigned)connections;
}

static void destroy(qw_http *http) {
    qw_request_memory_free(http->memory);
    free(http);
}

qw_status qw_http_start(const qw_listener *listener, const qw_service *service, qw_http **out,
                        qw_error *err) {
    qw_http *http = *out = qw_alloc(1, sizeof *http);
    http->service = service;
    http->on_loopback = listener->on_loopback;
    http->memory = qw_request_memory_create(QW_MAX_REQUEST_MEMORY);
    http->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL,
        on_request, http, MHD_OPTION_LISTEN_SOCKET, listener->fd, MHD_OPTION_NOTIFY_COMPLETED,
        on_completed, NULL, MHD_OPTION_CONNECTION_LIMIT, make_room_for_connections(),
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)STALL_SECONDS, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
        (size_t)CONNECTION_BYTES, MHD_OPTION_THREAD_STACK_SIZE, 2 * QW_MIB, MHD_OPTION_END);
    if (http->daemon) return QW_OK;
    destroy(http);
    *out = NULL;
    return QW_FAIL(err, QW_IO, "cannot start the HTTP server on %s", listener->url);
}

void qw_http_stop(qw_http *http) {
    if (!http) return;
    double until = qw_now() + DRAIN_SECONDS;
    while (atomic_load(&http->open_requests) > 0 && qw_now() < until) usleep(5000);
    MHD_stop_daemon(http->daemon);
    destroy(http);
}
