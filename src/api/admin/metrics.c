#include "api/admin/metrics.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"

/* The time of a shorter prefill is mostly fixed overhead, so it gives no useful speed. */
enum { MIN_TIMED_PREFILL = 32 };

typedef struct {
    qw_epoch epoch;    /* The cache's, when the request began. */
    qw_buf figures;    /* Members of a JSON object. They hold no text of any conversation. */
    qw_buf divergence; /* A JSON object with excerpts of the prompt, or empty. */
} recent_request;

struct qw_metrics {
    pthread_mutex_t lock;
    qw_totals totals;
    recent_request recent[QW_RECENT_REQUESTS]; /* A ring buffer. */
    size_t recent_count;                       /* Since the start. */
    qw_epoch epoch;                            /* The latest that has been seen. */
};

/* 1, 2, 5, 10 and so on, times the first bound. */
double qw_bucket_bound(const qw_histogram *histogram, size_t bucket) {
    static const double STEPS[] = {1, 2, 5};
    double decade = 1;
    for (size_t i = 0; i < bucket / QW_COUNT(STEPS); i++) decade *= 10;
    return histogram->first_bound * decade * STEPS[bucket % QW_COUNT(STEPS)];
}

static void observe(qw_histogram *histogram, double value) {
    size_t bucket = 0;
    while (bucket < QW_BUCKETS && value > qw_bucket_bound(histogram, bucket)) bucket++;
    if (bucket < QW_BUCKETS) histogram->buckets[bucket]++;
    histogram->count++;
    histogram->sum += value;
}

qw_metrics *qw_metrics_create(void) {
    qw_metrics *metrics = qw_alloc(1, sizeof *metrics);
    pthread_mutex_init(&metrics->lock, NULL);
    metrics->totals = (qw_totals){.first_token = {.first_bound = 0.001},
                                  .prefill_rate = {.first_bound = 0.1},
                                  .decode_rate = {.first_bound = 0.1}};
    return metrics;
}

static void free_recent(recent_request *entry) {
    qw_buf_free(&entry->figures);
    qw_buf_free(&entry->divergence);
}

void qw_metrics_free(qw_metrics *metrics) {
    for (size_t i = 0; i < QW_RECENT_REQUESTS; i++) free_recent(&metrics->recent[i]);
    pthread_mutex_destroy(&metrics->lock);
    free(metrics);
}

static void count_reuse(qw_totals *t, const qw_report *report) {
    const qw_outcome *o = report->outcome;
    if (!o->started) return;
    if (o->cached_tokens == 0) {
        t->prefills[QW_PREFILL_COLD]++;
        return;
    }
    t->prefills[report->repeated ? QW_PREFILL_EXACT : QW_PREFILL_EXTEND]++;
    bool from_disk = o->origin == QW_FROM_DISK;
    *(from_disk ? &t->reused_from_disk : &t->reused_from_memory) += o->cached_tokens;
    t->live_hits += o->origin == QW_FROM_TIP;
    t->undo_hits += o->origin == QW_FROM_UNDO;
    if (from_disk && (size_t)o->save_kind < QW_SAVE_KINDS) t->disk_hits[o->save_kind]++;
}

static void count_request(qw_totals *t, const qw_report *report) {
    const qw_outcome *o = report->outcome;
    t->requests[report->ending]++;
    t->offered_tokens += o->prompt_tokens;
    t->computed_tokens += o->computed_tokens;
    t->generated_tokens += o->generated_tokens;
    t->restored_bytes += o->restored_bytes;
    t->preemptions += o->preemptions;
    t->decode_steps += o->decode_steps;
    t->prefill_seconds += o->prefill_seconds;
    t->decode_seconds += o->decode_seconds;
    for (size_t i = 0; i < QW_DRAFT_SOURCES; i++) {
        t->drafted_tokens[i] += o->drafted_tokens[i];
        t->accepted_tokens[i] += o->accepted_tokens[i];
    }
    count_reuse(t, report);
    if (o->generated_tokens > 0) observe(&t->first_token, o->first_token_seconds);
    if (o->computed_tokens >= MIN_TIMED_PREFILL) observe(&t->prefill_rate, qw_prefill_rate(o));
    if (o->decode_steps > 0) observe(&t->decode_rate, qw_decode_rate(o));
}

static void put_measure(qw_buf *out, const char *key, bool known, double value) {
    qw_json_put_number(out, key, known ? value : (double)NAN);
}

static void put_figures(qw_buf *out, const qw_report *report) {
    const qw_outcome *o = report->outcome;
    qw_json_put_string(out, "id", report->id);
    qw_json_put_decimal(out, "ended_at", (double)qw_wall_ns() / 1e9, 3);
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
    put_measure(out, "prefill_tps", o->computed_tokens >= MIN_TIMED_PREFILL, qw_prefill_rate(o));
    put_measure(out, "decode_tps", o->decode_steps > 0, qw_decode_rate(o));
}

static void put_divergence(qw_buf *out, const qw_report *report) {
    const qw_explanation *why = report->why;
    qw_json_begin_object(out, NULL);
    qw_json_put_size(out, "token", report->outcome->divergence.token);
    qw_json_put_text(out, "place", qw_buf_str(&why->place));
    qw_json_put_text(out, "before", qw_buf_str(&why->before));
    qw_json_put_text(out, "had", qw_buf_str(&why->had));
    qw_json_put_text(out, "got", qw_buf_str(&why->got));
    qw_json_put_string(out, "cause", why->cause);
    if (why->advice.size > 0) qw_json_put_text(out, "advice", qw_buf_str(&why->advice));
    qw_json_end_object(out);
}

static void add_recent(qw_metrics *metrics, const qw_report *report) {
    recent_request *entry = &metrics->recent[metrics->recent_count++ % QW_RECENT_REQUESTS];
    free_recent(entry);
    entry->epoch = report->epoch;
    put_figures(&entry->figures, report);
    if (report->why->cause && report->epoch >= metrics->epoch)
        put_divergence(&entry->divergence, report);
}

static void on_ended(void *context, const qw_report *report) {
    qw_metrics *metrics = context;
    if (!report->ahead) qw_metrics_erase_excerpts(metrics, report->epoch);
    pthread_mutex_lock(&metrics->lock);
    if (report->ahead) {
        metrics->totals.ahead_tokens += report->outcome->computed_tokens;
    } else {
        count_request(&metrics->totals, report);
        add_recent(metrics, report);
    }
    pthread_mutex_unlock(&metrics->lock);
}

qw_observer qw_metrics_observer(qw_metrics *metrics) {
    return (qw_observer){on_ended, metrics};
}

qw_totals qw_metrics_totals(qw_metrics *metrics) {
    pthread_mutex_lock(&metrics->lock);
    qw_totals totals = metrics->totals;
    pthread_mutex_unlock(&metrics->lock);
    return totals;
}

void qw_metrics_erase_excerpts(qw_metrics *metrics, qw_epoch epoch) {
    pthread_mutex_lock(&metrics->lock);
    if (epoch > metrics->epoch) metrics->epoch = epoch;
    for (size_t i = 0; i < QW_RECENT_REQUESTS; i++)
        if (metrics->recent[i].epoch < epoch) qw_buf_free(&metrics->recent[i].divergence);
    pthread_mutex_unlock(&metrics->lock);
}

void qw_metrics_put_recent(qw_metrics *metrics, qw_epoch epoch, qw_buf *out, const char *key) {
    qw_metrics_erase_excerpts(metrics, epoch);
    pthread_mutex_lock(&metrics->lock);
    qw_json_begin_array(out, key);
    for (size_t i = 1; i <= qw_min(metrics->recent_count, QW_RECENT_REQUESTS); i++) {
        const recent_request *entry =
            &metrics->recent[(metrics->recent_count - i) % QW_RECENT_REQUESTS];
        qw_json_begin_object(out, NULL);
        qw_json_put_raw(out, NULL, qw_buf_str(&entry->figures));
        if (entry->divergence.size > 0)
            qw_json_put_raw(out, "divergence", qw_buf_str(&entry->divergence));
        qw_json_end_object(out);
    }
    qw_json_end_array(out);
    pthread_mutex_unlock(&metrics->lock);
}
