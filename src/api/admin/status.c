/* The server's state as JSON, for the dashboard and for scripts. */
#include <math.h>

#include "api/service.h"

void qw_put_cache_stats(qw_buf *out, qw_store *store) {
    qw_store_stats s = qw_store_get_stats(store);
    qw_buf_printf(
        out,
        "{\"writable\":%s,\"checkpoints\":%zu,\"held_bytes\":%zu,\"written_bytes\":%zu,"
        "\"evicted_bytes\":%zu,\"quarantined_bytes\":%zu,\"max_bytes\":%zu,\"low_water\":%g}",
        s.writable ? "true" : "false", s.checkpoints, s.held_bytes + s.note_bytes, s.written_bytes,
        s.evicted_bytes, s.quarantined_bytes, s.limits.max_bytes, s.limits.low_water);
}

static void put_ratio(qw_buf *out, const char *key, double amount, double per) {
    qw_json_put_number(out, key, per > 0 ? amount / per : (double)NAN);
}

static void put_totals(qw_buf *out, const qw_totals *t) {
    size_t hits = qw_totals_hits(t);
    size_t misses = t->prefills[QW_PREFILL_COLD];
    size_t requests = 0;
    for (size_t i = 0; i < QW_ENDINGS; i++) requests += t->requests[i];
    qw_buf_printf(out,
                  "{\"requests\":%zu,\"hits\":%zu,\"misses\":%zu,\"offered_tokens\":%zu,"
                  "\"computed_tokens\":%zu,\"reused_tokens\":%zu,\"ahead_tokens\":%zu,"
                  "\"generated_tokens\":%zu",
                  requests, hits, misses, t->offered_tokens, t->computed_tokens,
                  t->reused_from_memory + t->reused_from_disk, t->ahead_tokens,
                  t->generated_tokens);
    qw_buf_printf(out, ",\"drafted_tokens\":%zu,\"accepted_tokens\":%zu",
                  qw_of_all_sources(t->drafted_tokens), qw_of_all_sources(t->accepted_tokens));
    put_ratio(out, "hit_rate", (double)hits, (double)(hits + misses));
    put_ratio(out, "prefill_tps", (double)t->computed_tokens, t->prefill_seconds);
    put_ratio(out, "decode_tps", (double)t->decode_steps, t->decode_seconds);
    put_ratio(out, "ttft_seconds", t->first_token.sum, (double)t->first_token.count);
    qw_buf_printf(out, ",\"memory_hits\":{\"live\":%zu,\"undo\":%zu},\"disk_hits\":{", t->live_hits,
                  t->undo_hits);
    for (uint32_t kind = 0; kind < QW_SAVE_KINDS; kind++)
        qw_buf_printf(out, "%s\"%s\":%zu", kind ? "," : "", qw_save_kind_name(kind),
                      t->disk_hits[kind]);
    qw_buf_puts(out, "}}");
}

static void put_job(qw_buf *out, const qw_job_view *job) {
    const char *phase = !job->running ? "waiting" : job->generated_tokens ? "decode" : "prefill";
    qw_buf_printf(out,
                  "{\"phase\":\"%s\",\"ahead\":%s,\"seconds\":%.3f,\"prompt_tokens\":%zu,"
                  "\"reused_tokens\":%zu,\"computed_tokens\":%zu,\"generated_tokens\":%zu",
                  phase, job->ahead ? "true" : "false", job->seconds, job->prompt_tokens,
                  job->cached_tokens, job->computed_tokens, job->generated_tokens);
    qw_json_put_text(out, "id", qw_str_of(job->id));
    put_ratio(out, "prefill_tps", job->prefill_rate, job->prefill_rate > 0);
    put_ratio(out, "decode_tps", job->decode_rate, job->decode_rate > 0);
    qw_buf_putc(out, '}');
}

qw_status qw_route_status(qw_http_call *call, qw_error *err) {
    const qw_service *service = call->service;
    const qw_chat_config *chat = &service->chat->config;
    qw_buf *out = &call->out;
    qw_job_view jobs[QW_MAX_JOBS];
    qw_engine_load load = qw_engine_list(chat->engine, jobs);
    qw_totals totals = qw_metrics_totals(service->metrics);
    qw_buf_printf(out,
                  "{\"status\":\"%s\",\"num_running\":%zu,\"num_waiting\":%zu,\"context\":%zu,"
                  "\"loaded\":%s,\"version\":\"" QW_VERSION "\"",
                  load.running + load.waiting > 0 ? "generating" : "idle", load.running,
                  load.waiting, qw_engine_budget(chat->engine)->context,
                  load.loaded ? "true" : "false");
    qw_json_put_text(out, "model", qw_str_of(service->model_name));
    qw_json_put_text(out, "backend", qw_str_of(service->backend_name));
    qw_buf_puts(out, ",\"totals\":");
    put_totals(out, &totals);
    qw_buf_puts(out, ",\"queue\":[");
    for (size_t i = 0; i < load.running + load.waiting; i++) {
        if (i > 0) qw_buf_putc(out, ',');
        put_job(out, &jobs[i]);
    }
    qw_buf_puts(out, "],\"cache\":");
    if (chat->store)
        qw_put_cache_stats(out, chat->store);
    else
        qw_buf_puts(out, "null");
    qw_buf_putc(out, '}');
    return QW_OK;
}

qw_status qw_route_requests(qw_http_call *call, qw_error *err) {
    qw_buf_puts(&call->out, "{\"object\":\"list\",\"data\":");
    qw_metrics_put_recent(call->service->metrics, &call->out);
    qw_buf_putc(&call->out, '}');
    return QW_OK;
}
