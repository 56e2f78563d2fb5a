#include "api/admin/metrics.h"

#include <pthread.h>
#include <stdlib.h>

struct qw_metrics {
    pthread_mutex_t lock;
    qw_totals totals;
    qw_history *history;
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
    metrics->history = qw_history_create();
    return metrics;
}

void qw_metrics_free(qw_metrics *metrics) {
    qw_history_free(metrics->history);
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
    if (qw_has_prefill_rate(o)) observe(&t->prefill_rate, qw_prefill_rate(o));
    if (o->decode_steps > 0) observe(&t->decode_rate, qw_decode_rate(o));
}

static void on_ended(void *context, const qw_report *report) {
    qw_metrics *metrics = context;
    /* First, because the dashboard fetches the history when the totals change. */
    if (!report->ahead) qw_history_add_ended(metrics->history, report);
    pthread_mutex_lock(&metrics->lock);
    if (report->ahead)
        metrics->totals.ahead_tokens += report->outcome->computed_tokens;
    else
        count_request(&metrics->totals, report);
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

void qw_metrics_add_refusal(qw_metrics *metrics, const qw_sender *sender, qw_failure failure,
                            qw_epoch epoch) {
    if (!metrics) return;
    qw_history_add_refused(metrics->history, sender, failure, epoch);
    pthread_mutex_lock(&metrics->lock);
    metrics->totals.refusals[qw_failure_reason(failure)]++;
    pthread_mutex_unlock(&metrics->lock);
}

qw_history *qw_metrics_history(qw_metrics *metrics) {
    return metrics ? metrics->history : NULL;
}
