/* GET /metrics, in Prometheus's text format. A series that qMLX also has uses the same labels. */
#include "api/admin/handlers.h"

typedef struct {
    qw_buf *out;
    const char *prefix;
    const char *name; /* Of the family that is being written. */
} page;

static void family(page *p, const char *type, const char *name, const char *help) {
    p->name = name;
    qw_buf_printf(p->out, "# HELP %s_%s %s\n# TYPE %s_%s %s\n", p->prefix, name, help, p->prefix,
                  name, type);
}

static void labelled(const page *p, const char *label, const char *text, size_t value) {
    qw_buf_printf(p->out, "%s_%s{%s=\"", p->prefix, p->name, label);
    for (const char *c = text; *c; c++) {
        if (strchr("\\\"\n", *c)) qw_buf_putc(p->out, '\\');
        qw_buf_putc(p->out, (char)(*c == '\n' ? 'n' : *c));
    }
    qw_buf_printf(p->out, "\"} %zu\n", value);
}

/* Names that end in _total are counters. */
static void single(page *p, const char *name, double value, const char *help) {
    family(p, qw_str_ends(qw_str_of(name), "_total") ? "counter" : "gauge", name, help);
    qw_buf_printf(p->out, "%s_%s %.16g\n", p->prefix, name, value);
}

static void count(page *p, const char *name, size_t value, const char *help) {
    single(p, name, (double)value, help);
}

static void histogram(page *p, const char *name, const qw_histogram *h, const char *help) {
    family(p, "histogram", name, help);
    for (size_t i = 0, below = 0; i < QW_BUCKETS; i++)
        qw_buf_printf(p->out, "%s_%s_bucket{le=\"%g\"} %zu\n", p->prefix, name,
                      qw_bucket_bound(h, i), below += h->buckets[i]);
    qw_buf_printf(p->out, "%s_%s_bucket{le=\"+Inf\"} %zu\n", p->prefix, name, h->count);
    qw_buf_printf(p->out, "%s_%s_sum %.16g\n", p->prefix, name, h->sum);
    qw_buf_printf(p->out, "%s_%s_count %zu\n", p->prefix, name, h->count);
}

static void put_reuse(page *p, const qw_totals *t) {
    count(p, "prompt_tokens_offered_total", t->offered_tokens, "Tokens in the prompts.");
    count(p, "prompt_tokens_computed_total", t->computed_tokens,
          "Prompt tokens computed while a client waited.");
    family(p, "counter", "prompt_tokens_reused_total", "Prompt tokens that were not computed.");
    labelled(p, "source", "memory", t->reused_from_memory);
    labelled(p, "source", "disk", t->reused_from_disk);
    count(p, "prompt_tokens_ahead_total", t->ahead_tokens,
          "Prompt tokens computed before any client asked; they may count as reused later.");
    family(p, "counter", "prefill_kind_total",
           "Requests that reused nothing (cold), every message (exact) or less (extend).");
    labelled(p, "kind", "cold", t->prefills[QW_PREFILL_COLD]);
    labelled(p, "kind", "extend", t->prefills[QW_PREFILL_EXTEND]);
    labelled(p, "kind", "exact", t->prefills[QW_PREFILL_EXACT]);
    family(p, "counter", "kv_restore_total", "Requests, by whether they resumed from saved state.");
    labelled(p, "result", "hit", qw_totals_hits(t));
    labelled(p, "result", "miss", t->prefills[QW_PREFILL_COLD]);
    family(p, "counter", "memory_hits_total",
           "Hits on a conversation in memory: at its end (live) or before its last reply (undo).");
    labelled(p, "point", "live", t->live_hits);
    labelled(p, "point", "undo", t->undo_hits);
    family(p, "counter", "disk_hits_total", "Hits on a checkpoint on disk, by its save point.");
    for (uint32_t kind = 0; kind < QW_SAVE_KINDS; kind++)
        labelled(p, "point", qw_save_kind_name(kind), t->disk_hits[kind]);
}

static void put_speed(page *p, const qw_totals *t) {
    count(p, "generated_tokens_total", t->generated_tokens, "Tokens in the replies.");
    count(p, "decoded_tokens_total", t->decode_steps,
          "Tokens in the replies, without the first of each.");
    single(p, "decode_seconds_total", t->decode_seconds, "Time spent on decoded tokens.");
    single(p, "prefill_seconds_total", t->prefill_seconds, "Time spent on computed prompt tokens.");
    family(p, "counter", "draft_tokens_total",
           "Tokens that were drafted for speculative decoding.");
    labelled(p, "source", "lookup", t->drafted_tokens[QW_BY_LOOKUP]);
    labelled(p, "source", "mtp", t->drafted_tokens[QW_BY_MTP]);
    family(p, "counter", "draft_tokens_accepted_total", "Drafted tokens that the model accepted.");
    labelled(p, "source", "lookup", t->accepted_tokens[QW_BY_LOOKUP]);
    labelled(p, "source", "mtp", t->accepted_tokens[QW_BY_MTP]);
    histogram(p, "ttft_seconds", &t->first_token, "From joining the queue to the first token.");
    histogram(p, "prefill_tokens_per_second", &t->prefill_rate,
              "Per request that computed 32 tokens or more. Reused tokens are left out.");
    histogram(p, "decode_tokens_per_second", &t->decode_rate,
              "Per request, from its first token to its last.");
}

static void put_load(page *p, const qw_totals *t, const qw_model_set *models) {
    qw_engine_load load = {0};
    family(p, "gauge", "model_loaded", "0 while the model's weights are not in memory.");
    for (size_t i = 0; i < models->count; i++) {
        qw_engine_load own = qw_engine_get_load(models->items[i].engine);
        load.running += own.running;
        load.waiting += own.waiting;
        if (models->count > 1)
            labelled(p, "model", models->items[i].model_name, own.loaded);
        else
            qw_buf_printf(p->out, "%s_%s %d\n", p->prefix, p->name, own.loaded);
    }
    family(p, "counter", "requests_refused_total", "Requests that were refused, by error code.");
    for (size_t reason = 0; reason < QW_FAILURE_REASONS; reason++)
        labelled(p, "reason", qw_reason_code(reason), t->refusals[reason]);
    family(p, "counter", "requests_total", "Requests that ended, by finish reason.");
    for (qw_ending ending = 0; ending < QW_ENDINGS; ending++)
        labelled(p, "finish", qw_ending_name(ending), t->requests[ending]);
    count(p, "requests_running", load.running,
          "Jobs that are running, background prefills included.");
    count(p, "requests_waiting", load.waiting,
          "Jobs that are waiting, background prefills included.");
    count(p, "preemptions_total", t->preemptions, "Times that a request was paused for another.");
}

static void put_store(page *p, const qw_totals *t, qw_store_stats s) {
    count(p, "store_held_bytes", s.held_bytes + s.record_bytes, "Size of the cache folder.");
    count(p, "store_max_bytes", s.limits.max_bytes, "The cap on that size; 0 is none.");
    count(p, "store_written_bytes_total", s.written_bytes, "Checkpoints written.");
    count(p, "store_read_bytes_total", t->restored_bytes, "Checkpoints read for requests.");
    count(p, "store_evicted_bytes_total", s.evicted_bytes, "Checkpoints evicted.");
    count(p, "store_quarantined_bytes_total", s.quarantined_bytes, "Damaged files set aside.");
    count(p, "store_checkpoints", s.checkpoints, "Checkpoints of all models.");
    count(p, "store_writable", s.writable, "0 while nothing can be saved.");
}

qw_status qw_route_metrics(qw_http_call *call, qw_error *err) {
    const qw_service *service = call->service;
    qw_store *store = call->models->store;
    page p = {&call->out, service->metrics_prefix};
    qw_totals totals = qw_metrics_totals(service->metrics);
    put_reuse(&p, &totals);
    put_speed(&p, &totals);
    put_load(&p, &totals, call->models);
    put_store(&p, &totals, store ? qw_store_get_stats(store) : (qw_store_stats){0});
    call->content_type = "text/plain; version=0.0.4; charset=utf-8";
    return QW_OK;
}
