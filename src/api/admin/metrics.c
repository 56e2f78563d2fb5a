#include "api/admin/metrics.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"

/* A chunk of fewer tokens mostly measures the cost of starting one. */
enum { LEAST_TIMED_PREFILL = 32 };

struct qw_metrics {
    pthread_mutex_t lock;
    qw_totals totals;
    qw_buf recent[QW_RECENT_REQUESTS]; /* A ring of JSON objects. */
    size_t recent_count;               /* Since the start. */
};

/* 1, 2, 5, 10 and so on, times the least. */
double qw_bucket_bound(const qw_histogram *histogram, size_t bucket) {
    static const double STEPS[] = {1, 2, 5};
    double decade = 1;
    for (size_t i = 0; i < bucket / QW_COUNT(STEPS); i++) decade *= 10;
    return histogram->least * decade * STEPS[bucket % QW_COUNT(STEPS)];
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
    metrics->totals = (qw_totals){.first_token = {.least = 0.001},
                                  .prefill_rate = {.least = 0.1},
                                  .decode_rate = {.least = 0.1}};
    return metrics;
}

void qw_metrics_free(qw_metrics *metrics) {
    for (size_t i = 0; i < QW_RECENT_REQUESTS; i++) qw_buf_free(&metrics->recent[i]);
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
    t->live_hits += o->origin == QW_FROM_LIVE;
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
    if (o->computed_tokens >= LEAST_TIMED_PREFILL) observe(&t->prefill_rate, qw_prefill_rate(o));
    if (o->decode_steps > 0) observe(&t->decode_rate, qw_decode_rate(o));
}

static void put_measure(qw_buf *out, const char *key, bool known, double value) {
    qw_json_put_number(out, key, known ? value : (double)NAN);
}

static void describe(qw_buf *out, const qw_report *report) {
    const qw_outcome *o = report->outcome;
    const qw_explanation *why = report->why;
    qw_buf_printf(out,
                  "{\"ended_at\":%.3f,\"prompt_tokens\":%zu,\"reused_tokens\":%zu,"
                  "\"computed_tokens\":%zu,\"generated_tokens\":%zu,\"restored_bytes\":%zu",
                  (double)qw_wall_ns() / 1e9, o->prompt_tokens, o->cached_tokens,
                  o->computed_tokens, o->generated_tokens, o->restored_bytes);
    qw_json_put_text(out, "id", qw_str_of(report->id));
    qw_json_put_text(out, "finish", qw_str_of(qw_ending_name(report->ending)));
    qw_json_put_text(out, "from", qw_str_of(qw_origin_name(o->origin)));
    if (o->origin == QW_FROM_DISK)
        qw_json_put_text(out, "save_point", qw_str_of(qw_save_kind_name(o->save_kind)));
    if (report->ending == QW_ENDED_IN_ERROR)
        qw_json_put_text(out, "error", qw_str_of(o->error.message));
    qw_json_put_number(out, "queue_seconds", o->queue_seconds);
    put_measure(out, "ttft_seconds", o->generated_tokens > 0, o->first_token_seconds);
    put_measure(out, "prefill_tps", o->computed_tokens >= LEAST_TIMED_PREFILL, qw_prefill_rate(o));
    put_measure(out, "decode_tps", o->decode_steps > 0, qw_decode_rate(o));
    if (why->cause) {
        qw_buf_printf(out, ",\"divergence\":{\"token\":%zu", o->divergence.token);
        qw_json_put_text(out, "place", qw_buf_str(&why->place));
        qw_json_put_text(out, "before", qw_buf_str(&why->before));
        qw_json_put_text(out, "had", qw_buf_str(&why->had));
        qw_json_put_text(out, "got", qw_buf_str(&why->got));
        qw_json_put_text(out, "cause", qw_str_of(why->cause));
        if (why->advice.size > 0) qw_json_put_text(out, "advice", qw_buf_str(&why->advice));
        qw_buf_putc(out, '}');
    }
    qw_buf_putc(out, '}');
}

static void on_ended(void *context, const qw_report *report) {
    qw_metrics *metrics = context;
    pthread_mutex_lock(&metrics->lock);
    if (report->ahead) {
        metrics->totals.ahead_tokens += report->outcome->computed_tokens;
    } else {
        count_request(&metrics->totals, report);
        qw_buf *entry = &metrics->recent[metrics->recent_count++ % QW_RECENT_REQUESTS];
        qw_buf_truncate(entry, 0);
        describe(entry, report);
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

void qw_metrics_put_recent(qw_metrics *metrics, qw_buf *out) {
    pthread_mutex_lock(&metrics->lock);
    qw_buf_putc(out, '[');
    for (size_t i = 1; i <= qw_min(metrics->recent_count, QW_RECENT_REQUESTS); i++) {
        if (i > 1) qw_buf_putc(out, ',');
        size_t at = (metrics->recent_count - i) % QW_RECENT_REQUESTS;
        qw_buf_append(out, qw_buf_str(&metrics->recent[at]));
    }
    qw_buf_putc(out, ']');
    pthread_mutex_unlock(&metrics->lock);
}
