#include "cli/client.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "runtime/model_name.h"

#define MAX_ANSWER_BYTES (16 * QW_MIB) /* Of a whole answer, or of one line of a stream. */
enum { MAX_VALUES = 1000000, CONNECT_SECONDS = 10, LOADING_POLL_US = 500000 };

typedef struct {
    const qw_client *client;
    CURL *curl;
    long code;
    bool is_local;
    qw_buf body; /* For a stream, only the unfinished line. */

    /* For a stream: */
    qw_answer *answer;
    qw_piece_fn *take;
    void *context;
    double start;
    bool finished, failed;
    qw_error failure;
} transfer;

static qw_str error_text(const qw_json *json) {
    const qw_json *error = qw_json_get(json, "error");
    return qw_json_is_string(error) ? qw_json_text(error) : qw_json_get_text(error, "message");
}

static void read_count(const qw_json *object, const char *key, size_t *out) {
    size_t value = 0;
    if (qw_json_as_size(qw_json_get(object, key), INT32_MAX, &value)) *out = value;
}

size_t qw_answer_count(const qw_json *object, const char *key) {
    size_t value = 0;
    return qw_json_as_size(qw_json_get(object, key), SIZE_MAX / 4, &value) ? value : 0;
}

static void take_piece(transfer *t, qw_str text, bool reasoning) {
    if (text.size == 0) return;
    t->answer->last_seconds = qw_now() - t->start;
    if (t->answer->first_seconds == 0) t->answer->first_seconds = t->answer->last_seconds;
    t->take(t->context, text, reasoning);
}

static void take_chunk(transfer *t, const qw_json *chunk) {
    const qw_json *choice = qw_json_at(qw_json_get(chunk, "choices"), 0);
    const qw_json *delta = qw_json_get(choice, "delta");
    const qw_json *usage = qw_json_get(chunk, "usage");
    qw_str reasoning = qw_json_get_text(delta, "reasoning_content");
    take_piece(t, reasoning.size > 0 ? reasoning : qw_json_get_text(delta, "reasoning"), true);
    take_piece(t, qw_json_get_text(delta, "content"), false);
    t->finished |= qw_json_get_text(choice, "finish_reason").size > 0;
    t->answer->cut_short |= qw_str_is(qw_json_get_text(choice, "finish_reason"), "length");
    read_count(usage, "prompt_tokens", &t->answer->prompt_tokens);
    read_count(usage, "completion_tokens", &t->answer->generated_tokens);
    read_count(qw_json_get(usage, "prompt_tokens_details"), "cached_tokens",
               &t->answer->cached_tokens);
    if (!qw_json_get(chunk, "error")) return;
    t->failed = true;
    qw_error_set(&t->failure, "%s", error_text(chunk).data);
}

static void take_line(transfer *t, qw_str line) {
    qw_json *chunk = NULL;
    qw_error ignored; /* [DONE] is not JSON. */
    if (qw_str_starts(line, "data:") &&
        qw_json_parse(qw_str_from(line, strlen("data:")), MAX_VALUES, &chunk, &ignored) == QW_OK)
        take_chunk(t, chunk);
    qw_json_free(chunk);
}

static size_t on_body(char *data, size_t one, size_t size, void *context) {
    transfer *t = context;
    curl_easy_getinfo(t->curl, CURLINFO_RESPONSE_CODE, &t->code);
    qw_str rest = {data, size};
    for (size_t end = 0;
         t->answer && t->code == 200 && (end = qw_str_find(rest, QW_STR("\n"))) != QW_NOWHERE;) {
        qw_buf_append(&t->body, qw_str_slice(rest, 0, end));
        take_line(t, qw_buf_str(&t->body));
        qw_buf_truncate(&t->body, 0);
        rest = qw_str_from(rest, end + 1);
    }
    qw_buf_append(&t->body, rest);
    return t->body.size <= MAX_ANSWER_BYTES ? size : 0;
}

static int on_tick(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d) {
    const qw_client *client = ((const transfer *)context)->client;
    return client->tick && !client->tick(client->tick_context);
}

static qw_status explain_refusal(const transfer *t, const char *url, qw_error *err) {
    qw_json *json = NULL;
    bool parsed = qw_json_parse(qw_buf_str(&t->body), MAX_VALUES, &json, err) == QW_OK;
    const char *reason = parsed ? error_text(json).data : "";
    qw_error_set(err, "%s answered %ld%s%.400s%s", url, t->code, *reason ? ": " : "", reason,
                 t->code == 401 ? "; see --api-key" : "");
    qw_json_free(json);
    return t->code == 503 ? QW_BUSY : QW_REFUSED;
}

static bool reached_this_machine(CURL *curl) {
    const char *theirs = NULL;
    const char *ours = NULL;
    curl_easy_getinfo(curl, CURLINFO_PRIMARY_IP, &theirs);
    curl_easy_getinfo(curl, CURLINFO_LOCAL_IP, &ours);
    return theirs && ours && (strcmp(theirs, ours) == 0 || qw_str_starts(qw_str_of(ours), "127."));
}

/* A POST if there is a body. */
static qw_status perform(transfer *t, const char *path, const qw_buf *body, qw_error *err) {
    const qw_client *client = t->client;
    CURL *curl = t->curl = curl_easy_init();
    if (!curl) return QW_FAIL(err, QW_IO, "libcurl did not start");
    char *url = qw_format("%s%s", client->url, path);
    const char *listed = qw_env("no_proxy") ? qw_env("no_proxy") : qw_env("NO_PROXY");
    char *direct = qw_format("localhost,127.0.0.0/8,127.0.0.1,::1,%s", listed ? listed : "");
    struct curl_slist *headers = curl_slist_append(NULL, "Content-Type: application/json");
    headers = curl_slist_append(headers, "Expect:");
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_NOPROXY, listed && strcmp(listed, "*") == 0 ? listed : direct);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "qwarm/" QW_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, client->api_key);
    if (body) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body->data);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, t);
    t->start = qw_now();
    CURLcode result = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &t->code);
    t->is_local = reached_this_machine(curl);
    qw_status st = QW_OK;
    if (result == CURLE_ABORTED_BY_CALLBACK)
        st = QW_FAIL(err, QW_CANCELLED, "interrupted");
    else if (result == CURLE_COULDNT_CONNECT)
        st = QW_FAIL(err, QW_UNAVAILABLE,
                     "no server answers at %s; start one with 'qwarm serve', or give --url",
                     client->url);
    else if (result != CURLE_OK)
        st = QW_FAIL(err, QW_IO, "%s: %s", url, curl_easy_strerror(result));
    else if (t->code != 200)
        st = explain_refusal(t, url, err);
    curl_easy_cleanup(curl);
    curl_slist_free_all(headers);
    free(direct);
    free(url);
    return st;
}

qw_status qw_client_call(qw_client *client, const char *path, const qw_buf *body, qw_json **out,
                         qw_error *err) {
    transfer t = {.client = client};
    qw_status st = perform(&t, path, body, err);
    client->is_local = t.is_local;
    if (st == QW_OK && qw_json_parse(qw_buf_str(&t.body), MAX_VALUES, out, err) != QW_OK)
        st = QW_FAIL(err, QW_CORRUPT, "%s%s did not answer with JSON", client->url, path);
    qw_buf_free(&t.body);
    return st;
}

static char *root_of(const char *url) {
    qw_str root = qw_str_of(url);
    while (qw_str_ends(root, "/")) root.size--;
    if (qw_str_ends(root, "/v1")) root.size -= strlen("/v1");
    return qw_format("%s%.*s", qw_str_has(root, "://") ? "" : "http://", (int)root.size, root.data);
}

qw_client qw_client_at(const char *url, const char *api_key) {
    return (qw_client){root_of(url), api_key};
}

const qw_json *qw_client_describe_model(const qw_client *client, size_t index) {
    return qw_json_at(qw_json_get(client->listing, "data"), index);
}

size_t qw_client_context_of(const qw_client *client, size_t index) {
    const qw_json *model = qw_client_describe_model(client, index);
    size_t context = 0;
    read_count(qw_json_get(model, "meta"), "n_ctx", &context); /* llama.cpp's */
    read_count(model, "max_model_len", &context);
    read_count(model, "context_length", &context);
    return context;
}

static void set_model(qw_client *client, size_t index) {
    client->model_index = index;
    client->model = client->models.items[index];
    client->context = qw_client_context_of(client, index);
    client->max_num_seqs = qw_answer_count(qw_client_describe_model(client, index), "max_num_seqs");
}

qw_status qw_client_list_models(qw_client *client, qw_error *err) {
    QW_TRY(qw_client_call(client, "/v1/models", NULL, &client->listing, err));
    for (const qw_json *model; (model = qw_client_describe_model(client, client->models.count));)
        QW_PUSH(&client->models, qw_json_get_text(model, "id").data);
    if (client->models.count == 0 || !*client->models.items[0])
        return QW_FAIL(err, QW_NOT_FOUND, "%s/v1/models lists no model", client->url);
    set_model(client, 0);
    return QW_OK;
}

qw_status qw_client_open(qw_client *client, const char *url, const char *api_key, qw_error *err) {
    *client = qw_client_at(url, api_key);
    qw_status st = qw_client_list_models(client, err);
    if (st == QW_BUSY) qw_log("%s; waiting", err->message);
    for (; st == QW_BUSY; st = qw_client_list_models(client, err)) usleep(LOADING_POLL_US);
    return st;
}

qw_status qw_client_find_model(const qw_client *client, const char *name, size_t *index,
                               qw_error *err) {
    *index = qw_find_model_name(&client->models, qw_str_of(name));
    if (*index != QW_NOWHERE) return QW_OK;
    qw_buf names = {0};
    for (size_t i = 0; i < client->models.count; i++)
        qw_buf_printf(&names, "%s%s", i ? ", " : "", client->models.items[i]);
    qw_error_set(err, "%s does not serve %s; it has %s", client->url, name,
                 qw_buf_str(&names).data);
    qw_buf_free(&names);
    return QW_NOT_FOUND;
}

qw_status qw_client_choose_model(qw_client *client, const char *name, qw_error *err) {
    size_t index = client->model_index;
    if (name) QW_TRY(qw_client_find_model(client, name, &index, err));
    set_model(client, index);
    return QW_OK;
}

void qw_client_close(qw_client *client) {
    free(client->url);
    qw_json_free(client->listing);
    free((void *)client->models.items);
}

qw_status qw_client_chat(const qw_client *client, qw_str messages, const char *settings,
                         qw_piece_fn *take, void *context, qw_answer *out, qw_error *err) {
    *out = (qw_answer){0};
    qw_buf body = {0};
    qw_json_begin_object(&body, NULL);
    qw_json_put_bool(&body, "stream", true);
    qw_json_put_raw(&body, "stream_options", QW_STR("{\"include_usage\":true}"));
    qw_json_put_string(&body, "model", client->model);
    qw_buf_puts(&body, settings);
    qw_json_begin_array(&body, "messages");
    qw_buf_append(&body, messages);
    qw_json_end_array(&body);
    qw_json_end_object(&body);
    transfer t = {.client = client, .answer = out, .take = take, .context = context};
    qw_status st = perform(&t, "/v1/chat/completions", &body, err);
    out->end_seconds = qw_now() - t.start;
    if (out->first_seconds == 0) out->first_seconds = out->last_seconds = out->end_seconds;
    if (st == QW_OK && t.failed)
        st = QW_FAIL(err, QW_REFUSED, "%s: %.400s", client->url, t.failure.message);
    if (st == QW_OK && !t.finished)
        st = QW_FAIL(err, QW_IO, "%s closed the stream before the reply's end", client->url);
    qw_buf_free(&t.body);
    qw_buf_free(&body);
    return st;
}

void qw_messages_add(qw_buf *messages, const char *role, qw_str text, qw_str reasoning) {
    qw_json_begin_object(messages, NULL);
    qw_json_put_string(messages, "role", role);
    qw_json_put_text(messages, "content", text);
    if (reasoning.size > 0) qw_json_put_text(messages, "reasoning_content", reasoning);
    qw_json_end_object(messages);
}
