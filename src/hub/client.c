#include "hub/client.h"

#include <curl/curl.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "hub/cache.h"

#define MAX_JSON_BYTES (32 * QW_MIB)
#define MAX_JSON_VALUES ((size_t)1000000)
enum { CONNECT_SECONDS = 20, STALL_SECONDS = 60, TRY_ONCE_SECONDS = 5 };

/* Retries in a row that bring no new bytes. The backoff doubles each time, to 16 s in all. */
enum { MAX_BACKOFFS = 5, MAX_ANNOUNCED_WAITS = 10 };
#define FIRST_BACKOFF_SECONDS 0.5
#define MAX_WAIT_SECONDS 600.0 /* The hub's rate limits last five minutes. */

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

qw_status qw_hub_client_open(qw_hub_client *client, qw_hub_effort effort, qw_progress progress,
                             qw_error *err) {
    const char *endpoint = qw_env("HF_ENDPOINT");
    *client = (qw_hub_client){qw_strdup(endpoint ? endpoint : "https://huggingface.co"),
                              read_token(), curl_easy_init(), effort, progress};
    for (size_t size = strlen(client->endpoint); size > 0 && client->endpoint[size - 1] == '/';)
        client->endpoint[--size] = '\0';
    return client->curl ? QW_OK : QW_FAIL(err, QW_IO, "libcurl did not start");
}

void qw_hub_client_close(qw_hub_client *client) {
    curl_easy_cleanup(client->curl);
    free(client->endpoint);
    free(client->token);
}

/* One request, with its retries. A file's bytes go to fd; JSON and error pages go to `body`. */
typedef struct {
    qw_hub_client *client;
    const char *url, *label;
    int fd;
    size_t have, size, enough;

    /* Of the latest attempt. */
    CURLcode result;
    bool started;
    int write_failure;
    qw_buf body;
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

/* A header of the latest response, or "". Valid until the next call. */
static const char *header(const transfer *t, const char *name, size_t index) {
    struct curl_header *found = NULL;
    CURLHcode code = curl_easy_header(t->client->curl, name, index, CURLH_HEADER, -1, &found);
    return code == CURLHE_OK ? found->value : "";
}

static char *next_page_url(const transfer *t) {
    qw_str line;
    for (size_t i = 0; (line = qw_str_of(header(t, "Link", i))).size > 0; i++) {
        size_t relation = qw_str_find(line, QW_STR("rel=\"next\""));
        if (relation == QW_NOWHERE) continue;
        size_t open = qw_str_find_last(qw_str_slice(line, 0, relation), QW_STR("<"));
        size_t close = qw_str_find_last(qw_str_slice(line, 0, relation), QW_STR(">"));
        if (open < close && close != QW_NOWHERE)
            return qw_format("%.*s", (int)(close - open - 1), line.data + open + 1);
    }
    return NULL;
}

static bool is_on_hub(const qw_hub_client *client, const char *url) {
    return qw_str_starts(qw_str_of(url), client->endpoint) && url[strlen(client->endpoint)] == '/';
}

static bool is_temporary_status(long code) {
    return code == 408 || code == 429 || (code >= 500 && code != 501);
}

static qw_status explain_refusal(const transfer *t, long code, qw_error *err) {
    bool denied = code == 401 || code == 403;
    const char *hint =
        denied && t->client->token
            ? "; check the name, and that HF_TOKEN or the saved token is valid and has access"
        : code == 401 ? "; check the name, and set HF_TOKEN if the model is private"
        : code == 404 ? "; check the name"
        : code == 429 && !t->client->token ? "; setting HF_TOKEN raises the hub's rate limit"
                                           : "";
    qw_str reason = qw_buf_str(&t->body);
    reason.size = reason.data[0] == '<' ? 0 : qw_min(strcspn(reason.data, "\r\n"), 160);
    bool final = code < 500 && !is_temporary_status(code);
    return QW_FAIL(err, final ? QW_REFUSED : QW_IO, "%s %s with HTTP %ld%s%.*s%s",
                   t->client->endpoint, final ? "refused" : "failed", code, reason.size ? ": " : "",
                   (int)reason.size, reason.data, hint);
}

static void configure(transfer *t, const char *token) {
    CURL *curl = t->client->curl;
    char *range = t->have > 0 ? qw_format("%zu-", t->have) : NULL;
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, t->url);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "qwarm/" QW_VERSION);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    if (t->client->effort == QW_HUB_TRY_ONCE)
        curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)TRY_ONCE_SECONDS);
    curl_easy_setopt(curl, CURLOPT_RANGE, range);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, t);
    if (qw_env("CURL_CA_BUNDLE")) curl_easy_setopt(curl, CURLOPT_CAINFO, qw_env("CURL_CA_BUNDLE"));
    if (token) { /* libcurl drops it when a redirect leaves the host. */
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token);
    }
    free(range);
}

static qw_status attempt(transfer *t, const char *token, qw_error *err) {
    qw_hub_client *client = t->client;
    char detail[CURL_ERROR_SIZE] = "";
    t->started = false;
    qw_buf_truncate(&t->body, 0);
    configure(t, token);
    curl_easy_setopt(client->curl, CURLOPT_ERRORBUFFER, detail);
    t->result = curl_easy_perform(client->curl);
    curl_easy_setopt(client->curl, CURLOPT_ERRORBUFFER, NULL);
    client->has_answered |= response_code(t) > 0;
    if (t->result == CURLE_ABORTED_BY_CALLBACK) return QW_FAIL(err, QW_CANCELLED, "interrupted");
    if (t->write_failure == EFBIG)
        return QW_FAIL(err, QW_CORRUPT, "more than the listed %zu bytes arrived", t->size);
    if (t->write_failure)
        return QW_FAIL(err, QW_IO, "cannot write to the cache: %s", strerror(t->write_failure));
    if (response_code(t) >= 400) return explain_refusal(t, response_code(t), err);
    if (t->result != CURLE_OK && !has_enough(t))
        return QW_FAIL(err, QW_IO, "%s: %s", client->endpoint,
                       detail[0] ? detail : curl_easy_strerror(t->result));
    if (t->have < t->enough)
        return QW_FAIL(err, QW_IO, "only %zu of %zu bytes arrived", t->have, t->size);
    return QW_OK;
}

/* The hub refuses an expired or revoked token even for a public model. */
static qw_status attempt_with_and_without_token(transfer *t, qw_error *err) {
    qw_hub_client *client = t->client;
    const char *token = !client->token_rejected && is_on_hub(client, t->url) ? client->token : NULL;
    qw_status st = attempt(t, token, err);
    const char *last_url = "";
    curl_easy_getinfo(client->curl, CURLINFO_EFFECTIVE_URL, &last_url);
    long code = response_code(t);
    if (!token || (code != 400 && code != 401 && code != 403) || !is_on_hub(client, last_url))
        return st;
    qw_error with_token = *err;
    st = attempt(t, NULL, err);
    if (st == QW_REFUSED) *err = with_token;
    client->token_rejected = response_code(t) / 100 == 2;
    if (client->token_rejected)
        qw_warn("the hub rejected the token (HTTP %ld); going on without it. Renew or remove "
                "HF_TOKEN or the saved token",
                code);
    return st;
}

/* A hub that was never reached is not retried, so that a machine without a network fails at once.
 */
static bool may_pass(const transfer *t) {
    if (t->write_failure) return false;
    if (response_code(t) >= 400) return is_temporary_status(response_code(t));
    switch (t->result) {
    case CURLE_OK: /* The file ended early. */
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM: return true;
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_OPERATION_TIMEDOUT: return t->client->has_answered;
    default: return false;
    }
}

/* The seconds that the response asks us to wait, or 0 or less. Retry-After is seconds or a date.
 * The hub's own rate limit is announced as `RateLimit: "api";r=0;t=SECONDS`. */
static double announced_wait(const transfer *t) {
    const char *value = header(t, "Retry-After", 0);
    char *end = NULL;
    double seconds = strtod(value, &end);
    if (end != value && !*end) return seconds;
    time_t date = curl_getdate(value, NULL);
    if (date > 0) return difftime(date, time(NULL));
    const char *reset = response_code(t) == 429 ? strstr(header(t, "RateLimit", 0), ";t=") : NULL;
    return reset ? strtod(reset + strlen(";t="), NULL) : 0;
}

/* The random part keeps workers that started together from retrying together. */
static double backoff_seconds(int retries) {
    return ldexp(FIRST_BACKOFF_SECONDS, retries) * (1 + (double)(qw_entropy() % 256) / 1024);
}

static qw_status wait_to_retry(const qw_hub_client *client, double seconds, qw_error *err) {
    qw_log("%s; trying again in %.1f s", err->message, seconds);
    for (double until = qw_now() + seconds; qw_now() < until; usleep(50000))
        if (!qw_progress_report(client->progress, "", 0, 0))
            return QW_FAIL(err, QW_CANCELLED, "interrupted");
    return QW_OK;
}

static qw_status perform(transfer *t, qw_error *err) {
    size_t furthest = t->have;
    int backoffs = 0;
    int announced_waits = 0;
    for (;;) {
        qw_status st = attempt_with_and_without_token(t, err);
        if (st != QW_IO || t->client->effort == QW_HUB_TRY_ONCE || !may_pass(t)) return st;
        if (t->have > furthest) {
            furthest = t->have;
            backoffs = announced_waits = 0;
            continue;
        }
        double seconds = announced_wait(t);
        if (seconds > MAX_WAIT_SECONDS) {
            qw_error_prefix(err, "try again in %.0f minutes", ceil(seconds / 60));
            return st;
        }
        if (seconds > 0 ? announced_waits++ == MAX_ANNOUNCED_WAITS : backoffs == MAX_BACKOFFS)
            return st;
        QW_TRY(wait_to_retry(t->client, seconds > 0 ? seconds : backoff_seconds(backoffs++), err));
    }
}

qw_status qw_hub_get_json(qw_hub_client *client, const char *url, qw_json **out, char **next_page,
                          qw_error *err) {
    *out = NULL;
    transfer t = {.client = client, .url = url, .label = "", .fd = -1};
    qw_status st = perform(&t, err);
    *next_page = st == QW_OK ? next_page_url(&t) : NULL;
    if (st == QW_OK) {
        st = qw_json_parse(qw_buf_str(&t.body), MAX_JSON_VALUES, out, err);
        if (st != QW_OK) qw_error_prefix(err, "%s", url);
    }
    qw_buf_free(&t.body);
    return st;
}

qw_status qw_hub_get_file(qw_hub_client *client, const char *url, const char *label, int fd,
                          size_t size, size_t enough, qw_error *err) {
    off_t end = lseek(fd, 0, SEEK_END);
    transfer t = {.client = client,
                  .url = url,
                  .label = label,
                  .fd = fd,
                  .have = end < 0 ? 0 : qw_min((size_t)end, size),
                  .size = size,
                  .enough = qw_min(enough, size)};
    qw_status st = t.have < t.enough ? perform(&t, err) : QW_OK;
    qw_buf_free(&t.body);
    if (st == QW_OK) qw_progress_report(client->progress, label, t.have, size);
    return st;
}
