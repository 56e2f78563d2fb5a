/* metrics.h: what the server has done since it started. Thread-safe. */
#pragma once
#include "api/admin/history.h"

enum { QW_BUCKETS = 20, QW_SAVE_KINDS = QW_SAVE_PARKED + 1 };

/* Bucket i counts the values above the bound of bucket i - 1, up to its own bound. */
typedef struct {
    double first_bound;
    size_t buckets[QW_BUCKETS];
    size_t count;
    double sum;
} qw_histogram;

double qw_bucket_bound(const qw_histogram *histogram, size_t bucket);

typedef enum { QW_PREFILL_COLD, QW_PREFILL_EXTEND, QW_PREFILL_EXACT } qw_prefill_kind;

/* A request is counted when it ends. */
typedef struct {
    size_t requests[QW_ENDINGS];
    size_t refusals[QW_FAILURE_REASONS]; /* These never ran, and count nowhere else. */
    size_t offered_tokens, computed_tokens, ahead_tokens, generated_tokens;
    size_t reused_from_memory, reused_from_disk;
    size_t prefills[QW_PREFILL_EXACT + 1]; /* Only requests that started to run. */
    size_t live_hits, undo_hits, disk_hits[QW_SAVE_KINDS];
    size_t drafted_tokens[QW_DRAFT_SOURCES], accepted_tokens[QW_DRAFT_SOURCES];
    size_t restored_bytes, preemptions, decode_steps;
    double prefill_seconds, decode_seconds;
    qw_histogram first_token, prefill_rate, decode_rate;
} qw_totals;

static inline size_t qw_totals_hits(const qw_totals *totals) {
    return totals->prefills[QW_PREFILL_EXTEND] + totals->prefills[QW_PREFILL_EXACT];
}

typedef struct qw_metrics qw_metrics;

qw_metrics *qw_metrics_create(void);
void qw_metrics_free(qw_metrics *metrics);
qw_observer qw_metrics_observer(qw_metrics *metrics);

qw_totals qw_metrics_totals(qw_metrics *metrics);

/* Both accept NULL, for a service that counts nothing. `epoch` is the cache's. */
void qw_metrics_add_refusal(qw_metrics *metrics, const qw_sender *sender, qw_failure failure,
                            qw_epoch epoch);
qw_history *qw_metrics_history(qw_metrics *metrics);
