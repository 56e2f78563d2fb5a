#include "api/admin/history.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"

typedef struct {
    char id[QW_ID_SIZE];
    const char *model;
    qw_sender sender;
} open_request;

/* Both buffers hold members of a JSON object. */
typedef struct {
    qw_epoch epoch;
    uint64_t conversation; /* 0 if there is none to forget. */
    qw_buf figures;        /* No text of any conversation. */
    qw_buf excerpts;
} entry;

typedef struct {
    entry entries[QW_RECENT_REQUESTS];
    size_t count; /* Since the start. */
} ring;

struct qw_history {
    pthread_mutex_t lock;
    QW_ARRAY(open_request) open;
    ring ended, refused;
    qw_epoch epoch; /* The latest that has been seen. */
};

qw_history *qw_history_create(void) {
    qw_history *history = qw_alloc(1, sizeof *history);
    pthread_mutex_init(&history->lock, NULL);
    return history;
}

static void erase_excerpts(entry *e) {
    qw_buf_free(&e->excerpts);
    e->conversation = 0;
}

static void empty_entry(entry *e) {
    erase_excerpts(e);
    qw_buf_free(&e->figures);
}

void qw_history_free(qw_history *history) {
    for (size_t i = 0; i < QW_RECENT_REQUESTS; i++) {
        empty_entry(&history->ended.entries[i]);
        empty_entry(&history->refused.entries[i]);
    }
    free(history->open.items);
    pthread_mutex_destroy(&history->lock);
    free(history);
}

/* --- Open requests --- */

static open_request *find_open(qw_history *history, const char *id) {
    for (size_t i = 0; i < history->open.count; i++)
        if (strcmp(history->open.items[i].id, id) == 0) return &history->open.items[i];
    return NULL;
}

void qw_history_open(qw_history *history, const char *id, const char *model,
                     const qw_sender *sender) {
    if (!history) return;
    open_request request = {.model = model, .sender = *sender};
    snprintf(request.id, sizeof request.id, "%s", id);
    pthread_mutex_lock(&history->lock);
    QW_PUSH(&history->open, request);
    pthread_mutex_unlock(&history->lock);
}

void qw_history_close(qw_history *history, const char *id) {
    if (!history) return;
    pthread_mutex_lock(&history->lock);
    open_request *request = find_open(history, id);
    if (request) *request = history->open.items[--history->open.count];
    pthread_mutex_unlock(&history->lock);
}

static void put_sender(qw_buf *out, const qw_sender *sender) {
    qw_json_put_string(out, "client", sender->user_agent);
    qw_json_put_string(out, "address", sender->address);
    qw_json_put_string(out, "path", sender->path);
}

void qw_history_put_sender(qw_history *history, const char *id, qw_buf *out) {
    pthread_mutex_lock(&history->lock);
    const open_request *request = find_open(history, id);
    if (request) put_sender(out, &request->sender);
    pthread_mutex_unlock(&history->lock);
}

/* --- Adding --- */

static void put_measure(qw_buf *out, const char *key, bool known, double value) {
    qw_json_put_number(out, key, known ? value : (double)NAN);
}

static void put_figures(qw_buf *out, const qw_report *report) {
    const qw_outcome *o = report->outcome;
    qw_json_put_string(out, "id", report->id);
    qw_json_put_size(out, "prompt_tokens", o->prompt_tokens);
    qw_json_put_size(out, "reused_tokens", o->cached_tokens);
    qw_json_put_size(out, "computed_tokens", o->computed_tokens);
    qw_json_put_size(out, "generated_tokens", o->generated_tokens);
    qw_json_put_size(out, "restored_bytes", o->restored_bytes);
    qw_json_put_string(out, "finish", qw_ending_name(report->ending));
    qw_json_put_string(out, "from", qw_origin_name(o->origin));
    if (o->origin == QW_FROM_DISK)
        qw_json_put_string(out, "save_point", qw_save_kind_name(o->save_kind));
    if (report->ending == QW_ENDED_IN_ERROR) qw_json_put_string(out, "error", o->error.message);
    qw_json_put_number(out, "queue_seconds", o->queue_seconds);
    put_measure(out, "ttft_seconds", o->generated_tokens > 0, o->first_token_seconds);
    put_measure(out, "prefill_tps", qw_has_prefill_rate(o), qw_prefill_rate(o));
    put_measure(out, "decode_tps", o->decode_steps > 0, qw_decode_rate(o));
}

static void put_divergence(qw_buf *out, const qw_report *report) {
    const qw_explanation *why = report->why;
    qw_json_begin_object(out, "divergence");
    qw_json_put_size(out, "token", report->outcome->divergence.token);
    qw_json_put_text(out, "place", qw_buf_str(&why->place));
    qw_json_put_text(out, "before", qw_buf_str(&why->before));
    qw_json_put_text(out, "had", qw_buf_str(&why->had));
    qw_json_put_text(out, "got", qw_buf_str(&why->got));
    qw_json_put_string(out, "cause", why->cause);
    if (why->advice.size > 0) qw_json_put_text(out, "advice", qw_buf_str(&why->advice));
    qw_json_end_object(out);
}

static entry *add_entry(ring *r, qw_epoch epoch) {
    entry *e = &r->entries[r->count++ % QW_RECENT_REQUESTS];
    empty_entry(e);
    e->epoch = epoch;
    qw_json_put_decimal(&e->figures, "ended_at", (double)qw_wall_ns() / 1e9, 3);
    return e;
}

void qw_history_add_ended(qw_history *history, const qw_report *report) {
    qw_history_advance(history, report->epoch);
    pthread_mutex_lock(&history->lock);
    entry *e = add_entry(&history->ended, report->epoch);
    put_figures(&e->figures, report);
    const open_request *request = find_open(history, report->id);
    if (request) {
        qw_json_put_string(&e->figures, "model", request->model);
        put_sender(&e->figures, &request->sender);
    }
    if (report->epoch >= history->epoch && !report->forgotten) {
        e->conversation = report->conversation;
        if (report->why->cause) put_divergence(&e->excerpts, report);
    }
    pthread_mutex_unlock(&history->lock);
}

void qw_history_add_refused(qw_history *history, const qw_sender *sender, qw_failure failure,
                            qw_epoch epoch) {
    pthread_mutex_lock(&history->lock);
    entry *e = add_entry(&history->refused, epoch);
    put_sender(&e->figures, sender);
    qw_json_put_size(&e->figures, "status", failure.http_status);
    qw_json_put_string(&e->figures, "reason", qw_failure_code(failure));
    /* A message may quote the request. */
    if (epoch >= history->epoch) qw_json_put_string(&e->excerpts, "message", failure.message);
    pthread_mutex_unlock(&history->lock);
}

/* --- Erasing --- */

static void erase_before(ring *r, qw_epoch epoch) {
    for (size_t i = 0; i < QW_RECENT_REQUESTS; i++)
        if (r->entries[i].epoch < epoch) erase_excerpts(&r->entries[i]);
}

void qw_history_advance(qw_history *history, qw_epoch epoch) {
    pthread_mutex_lock(&history->lock);
    if (epoch > history->epoch) {
        history->epoch = epoch;
        erase_before(&history->ended, epoch);
        erase_before(&history->refused, epoch);
    }
    pthread_mutex_unlock(&history->lock);
}

void qw_history_forget(qw_history *history, uint64_t conversation) {
    pthread_mutex_lock(&history->lock);
    for (entry *e = history->ended.entries; e < history->ended.entries + QW_RECENT_REQUESTS; e++)
        if (e->conversation == conversation) erase_excerpts(e);
    pthread_mutex_unlock(&history->lock);
}

/* --- Listing --- */

static void put_ring(qw_history *history, const ring *r, qw_buf *out, const char *key) {
    pthread_mutex_lock(&history->lock);
    qw_json_begin_array(out, key);
    for (size_t i = 1; i <= qw_min(r->count, QW_RECENT_REQUESTS); i++) {
        const entry *e = &r->entries[(r->count - i) % QW_RECENT_REQUESTS];
        char conversation[17];
        snprintf(conversation, sizeof conversation, "%016" PRIx64, e->conversation);
        qw_json_begin_object(out, NULL);
        qw_json_put_raw(out, NULL, qw_buf_str(&e->figures));
        if (e->conversation) qw_json_put_string(out, "conversation", conversation);
        if (e->excerpts.size > 0) qw_json_put_raw(out, NULL, qw_buf_str(&e->excerpts));
        qw_json_end_object(out);
    }
    qw_json_end_array(out);
    pthread_mutex_unlock(&history->lock);
}

void qw_history_put_ended(qw_history *history, qw_buf *out, const char *key) {
    put_ring(history, &history->ended, out, key);
}

void qw_history_put_refused(qw_history *history, qw_buf *out, const char *key) {
    put_ring(history, &history->refused, out, key);
}
