#include "hub/client.h"

#include <curl/curl.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"

#define MAX_JSON_BYTES (32 * QW_MIB)
#define MAX_JSON_VALUES ((size_t)1000000)
enum { CONNECT_SECONDS = 20, STALL_SECONDS = 60, FRUITLESS_TRIES = 3 };

char *qw_hub_home_path(const char *name) {
    char *home =
        qw_env("HF_HOME") ? qw_strdup(qw_env("HF_HOME")) : qw_user_cache_path("huggingface");
    char *path = qw_format("%s/%s", home, name);
    free(home);
    return path;
}

static char *read_token(void) {
    qw_buf text = {0};
    if (qw_env("HF_TOKEN")) {
        qw_buf_puts(&text, qw_env("HF_TOKEN"));
    } else {
        char *path = qw_env("HF_TOKEN_PATH") ? qw_strdup(qw_env("HF_TOKEN_PATH"))
                                             : qw_hub_home_path("token");
        qw_error ignored;
        if (qw_file_read(path, 4 * QW_KIB, &text, &ignored) != QW_OK) qw_buf_truncate(&text, 0);
        free(path);
    }
    const char *start = qw_utf8_skip_bom(qw_buf_str(&text)).data;
    start += strspn(start, QW_SPACE);
    int size = (int)strcspn(start, QW_SPACE);
    char *token = size > 0 ? qw_format("%.*s", size, start) : NULL;
    qw_buf_free(&text);
    return token;
}

qw_status qw_hub_client_open(qw_hub_client *client, qw_progress progress, qw_error *err) {
    const char *endpoint = qw_env("HF_ENDPOINT");
    *client = (qw_hub_client){qw_strdup(endpoint ? endpoint : "https://huggingface.co"),
                              read_token(), curl_easy_init(), progress};
    for (size_t size = strlen(client->endpoint); size > 0 && client->endpoint[size - 1] == '/';)
        client->endpoint[--size] = '\0';
    return client->curl ? QW_OK : QW_FAIL(err, QW_IO, "libcurl did not start");
}

void qw_hub_client_close(qw_hub_client *client) {
    curl_easy_cleanup(client->curl);
    free(client->endpoint);
    free(client->token);
}

/* One response. A file's bytes go to fd; JSON and error pages go to `body`. */
typedef struct {
    qw_hub_client *client;
    const char *label;
    int fd;
    size_t have, size, enough;
    bool started;
    int write_failure;
    qw_buf body;
    char *next_page;
} transfer;

static long response_code(const transfer *t) {
    long code = 0;
    curl_easy_getinfo(t->client->curl, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

/* Whether to hang up before the end. */
static bool has_enough(const transfer *t) {
    return t->have >= t->enough && t->have < t->size;
}

static size_t on_body(char *data, size_t one, size_t size, void *context) {
    transfer *t = context;
    if (t->fd < 0 || response_code(t) >= 300) {
        qw_buf_append(&t->body, (qw_str){data, size});
        return t->body.size <= MAX_JSON_BYTES ? size : 0;
    }
    /* A server that ignores Range sends the whole file. */
    if (!t->started && response_code(t) != 206) {
        if (ftruncate(t->fd, 0) < 0) t->write_failure = errno;
        t->have = 0;
    }
    t->started = true;
    if (!t->write_failure && size > t->size - t->have) t->write_failure = EFBIG;
    if (!t->write_failure) t->write_failure = qw_write_all(t->fd, data, size);
    if (t->write_failure) return 0;
    t->have += size;
    return has_enough(t) ? 0 : size;
}

static int on_progress(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d) {
    transfer *t = context;
    return !qw_progress_report(t->client->progress, t->label, t->have, t->size);
}

static size_t on_header(char *data, size_t one, size_t size, void *context) {
    transfer *t = context;
    qw_str line = {data, size};
    size_t relation = qw_str_find(line, QW_STR("rel=\"next\""));
    if (size < 5 || strncasecmp(data, "link:", 5) != 0 || relation == QW_NOWHERE) return size;
    size_t open = qw_str_find_last(qw_str_slice(line, 0, relation), QW_STR("<"));
    size_t close = qw_str_find_last(qw_str_slice(line, 0, relation), QW_STR(">"));
    if (open < close && close != QW_NOWHERE) {
        free(t->next_page);
        t->next_page = qw_format("%.*s", (int)(close - open - 1), data + open + 1);
    }
    return size;
}

static qw_status explain_refusal(const transfer *t, long code, qw_error *err) {
    const char *hint = code == 401   ? "; check the name, and set HF_TOKEN if the model is private"
                       : code == 404 ? "; check the name"
                                     : "";
    qw_str reason = qw_buf_str(&t->body);
    reason.size = reason.data[0] == '<' ? 0 : qw_min(strcspn(reason.data, "\r\n"), 160);
    bool final = code >= 400 && code < 500 && code != 408 && code != 429;
    return QW_FAIL(err, final ? QW_REFUSED : QW_IO, "%s %s with HTTP %ld%s%.*s%s",
                   t->client->endpoint, final ? "refused" : "failed", code, reason.size ? ": " : "",
                   (int)reason.size, reason.data, hint);
}

static qw_status perform(transfer *t, const char *url, qw_error *err) {
    const qw_hub_client *client = t->client;
    CURL *curl = client->curl;
    char detail[CURL_ERROR_SIZE] = "";
    char *range = t->have > 0 ? qw_format("%zu-", t->have) : NULL;
    size_t endpoint_size = strlen(client->endpoint);
    bool own_host = strncmp(url, client->endpoint, endpoint_size) == 0 && url[endpoint_size] == '/';
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "qwarm/" QW_VERSION);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_RANGE, range);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, t);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, t);
    if (qw_env("CURL_CA_BUNDLE")) curl_easy_setopt(curl, CURLOPT_CAINFO, qw_env("CURL_CA_BUNDLE"));
    if (client->token && own_host) { /* libcurl drops it when a redirect leaves the host. */
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, client->token);
    }
    CURLcode result = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, NULL);
    free(range);
    if (result == CURLE_ABORTED_BY_CALLBACK) return QW_FAIL(err, QW_CANCELLED, "interrupted");
    if (t->write_failure == EFBIG)
        return QW_FAIL(err, QW_CORRUPT, "more than the listed %zu bytes arrived", t->size);
    if (t->write_failure)
        return QW_FAIL(err, QW_IO, "cannot write to the cache: %s", strerror(t->write_failure));
    if (response_code(t) >= 400) return explain_refusal(t, response_code(t), err);
    if (result != CURLE_OK && !has_enough(t))
        return QW_FAIL(err, QW_IO, "%s: %s", client->endpoint,
                       detail[0] ? detail : curl_easy_strerror(result));
    return QW_OK;
}

qw_status qw_hub_get_json(qw_hub_client *client, const char *url, qw_json **out, char **next_page,
                          qw_error *err) {
    *out = NULL;
    transfer t = {.client = client, .label = "", .fd = -1};
    qw_status st = perform(&t, url, err);
    if (st == QW_OK) {
        st = qw_json_parse(qw_buf_str(&t.body), MAX_JSON_VALUES, out, err);
        if (st != QW_OK) qw_error_prefix(err, "%s", url);
    }
    qw_buf_free(&t.body);
    *next_page = t.next_page;
    return st;
}

qw_status qw_hub_get_file(qw_hub_client *client, const char *url, const char *label, int fd,
                          size_t size, size_t enough, qw_error *err) {
    enough = qw_min(enough, size);
    off_t end = lseek(fd, 0, SEEK_END);
    size_t have = end < 0 ? 0 : qw_min((size_t)end, size);
    size_t furthest = have;
    for (int fruitless = 0; have < enough;) {
        transfer t = {.client = client,
                      .label = label,
                      .fd = fd,
                      .have = have,
                      .size = size,
                      .enough = enough};
        qw_status st = perform(&t, url, err);
        qw_buf_free(&t.body);
        free(t.next_page);
        have = t.have;
        fruitless = have > furthest ? 0 : fruitless + 1;
        furthest = qw_max(furthest, have);
        if (st == QW_OK && have < enough)
            st = QW_FAIL(err, QW_IO, "only %zu of %zu bytes arrived", have, size);
        if (st != QW_OK && (st != QW_IO || t.write_failure || fruitless == FRUITLESS_TRIES))
            return st;
    }
    qw_progress_report(client->progress, label, have, size);
    return QW_OK;
}
