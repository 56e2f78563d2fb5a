/* The server's state as JSON, for the dashboard and for scripts. */
#include <math.h>
#include <unistd.h>

#include "api/admin/cache_stats.h"
#include "api/admin/handlers.h"

/* Writes null while there is nothing to divide by. */
static void put_ratio(qw_buf *out, const char *key, double amount, double per) {
    qw_json_put_number(out, key, per > 0 ? amount / per : (double)NAN);
}

static void put_hits(qw_buf *out, const qw_totals *t) {
    size_t hits = qw_totals_hits(t);
    size_t misses = t->prefills[QW_PREFILL_COLD];
    qw_json_put_size(out, "hits", hits);
    qw_json_put_size(out, "misses", misses);
    put_ratio(out, "hit_rate", (double)hits, (double)(hits + misses));
    qw_json_begin_object(out, "memory_hits");
    qw_json_put_size(out, "live", t->live_hits);
    qw_json_put_size(out, "undo", t->undo_hits);
    qw_json_end_object(out);
    qw_json_begin_object(out, "disk_hits");
    for (uint32_t kind = 0; kind < QW_SAVE_KINDS; kind++)
        qw_json_put_size(out, qw_save_kind_name(kind), t->disk_hits[kind]);
    qw_json_end_object(out);
}

static void put_totals(qw_buf *out, const qw_totals *t) {
    size_t requests = 0;
    for (size_t i = 0; i < QW_ENDINGS; i++) requests += t->requests[i];
    size_t refused = 0;
    for (size_t i = 0; i < QW_FAILURE_REASONS; i++) refused += t->refusals[i];
    qw_json_begin_object(out, "totals");
    qw_json_put_size(out, "requests", requests);
    qw_json_put_size(out, "refused", refused);
    put_hits(out, t);
    qw_json_put_size(out, "offered_tokens", t->offered_tokens);
    qw_json_put_size(out, "computed_tokens", t->computed_tokens);
    qw_json_put_size(out, "reused_tokens", t->reused_from_memory + t->reused_from_disk);
    qw_json_put_size(out, "ahead_tokens", t->ahead_tokens);
    qw_json_put_size(out, "generated_tokens", t->generated_tokens);
    qw_json_put_size(out, "drafted_tokens", qw_of_all_sources(t->drafted_tokens));
    qw_json_put_size(out, "accepted_tokens", qw_of_all_sources(t->accepted_tokens));
    put_ratio(out, "prefill_tps", (double)t->computed_tokens, t->prefill_seconds);
    put_ratio(out, "decode_tps", (double)t->decode_steps, t->decode_seconds);
    put_ratio(out, "ttft_seconds", t->first_token.sum, (double)t->first_token.count);
    qw_json_end_object(out);
}

static void put_job(qw_buf *out, const qw_job_view *job, const char *model, qw_history *history) {
    const char *phase = !job->running ? "waiting" : job->generated_tokens ? "decode" : "prefill";
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "id", job->id);
    qw_json_put_string(out, "model", model);
    qw_history_put_sender(history, job->id, out);
    qw_json_put_string(out, "phase", phase);
    qw_json_put_bool(out, "ahead", job->ahead);
    qw_json_put_decimal(out, "seconds", job->seconds, 3);
    qw_json_put_size(out, "prompt_tokens", job->prompt_tokens);
    qw_json_put_size(out, "reused_tokens", job->cached_tokens);
    qw_json_put_size(out, "computed_tokens", job->computed_tokens);
    qw_json_put_size(out, "generated_tokens", job->generated_tokens);
    qw_json_put_number(out, "prefill_tps", job->prefill_rate > 0 ? job->prefill_rate : (double)NAN);
    qw_json_put_number(out, "decode_tps", job->decode_rate > 0 ? job->decode_rate : (double)NAN);
    qw_json_end_object(out);
}

static void put_model(qw_buf *out, const qw_runtime *runtime, bool swaps, qw_engine_load load) {
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "name", runtime->model_name);
    qw_json_put_string(out, "backend", runtime->backend_name);
    qw_json_put_size(out, "context", qw_engine_budget(runtime->engine)->context);
    qw_json_put_bool(out, "loaded", load.loaded);
    qw_json_put_bool(out, "swaps", swaps);
    qw_json_put_size(out, "running", load.running);
    qw_json_put_size(out, "waiting", load.waiting);
    qw_json_put_size(out, "weight_bytes", runtime->memory.weight_bytes);
    qw_json_put_size(out, "gpu_bytes", load.loaded ? runtime->memory.gpu_bytes : 0);
    qw_json_put_size(out, "host_bytes", load.loaded ? runtime->memory.host_bytes : 0);
    const char *blindness = qw_vision_blindness(runtime->vision);
    if (blindness) qw_json_put_string(out, "no_images", blindness);
    qw_json_end_object(out);
}

/* Writes "queue", and fills in each model's load as of then. */
static void put_queue(qw_http_call *call, qw_engine_load loads[QW_MAX_MODELS]) {
    qw_history *history = qw_metrics_history(call->service->metrics);
    qw_json_begin_array(&call->out, "queue");
    for (size_t i = 0; i < call->models->count; i++) {
        const qw_runtime *runtime = &call->models->items[i];
        qw_job_view jobs[QW_MAX_JOBS];
        loads[i] = qw_engine_list(runtime->engine, jobs);
        for (size_t j = 0; j < loads[i].running + loads[i].waiting; j++)
            put_job(&call->out, &jobs[j], runtime->model_name, history);
    }
    qw_json_end_array(&call->out);
}

qw_status qw_route_status(qw_http_call *call, qw_error *err) {
    const qw_model_set *models = call->models;
    qw_buf *out = &call->out;
    qw_engine_load loads[QW_MAX_MODELS] = {0};
    qw_engine_load all = {0};
    qw_json_begin_object(out, NULL);
    put_queue(call, loads);
    qw_json_begin_array(out, "models");
    for (size_t i = 0; i < models->count; i++) {
        put_model(out, &models->items[i], models->swaps[i], loads[i]);
        all.running += loads[i].running;
        all.waiting += loads[i].waiting;
    }
    qw_json_end_array(out);
    qw_json_put_string(out, "status", all.running + all.waiting > 0 ? "generating" : "idle");
    qw_json_put_size(out, "num_running", all.running);
    qw_json_put_size(out, "num_waiting", all.waiting);
    qw_json_put_string(out, "model", models->items[0].model_name);
    qw_json_put_string(out, "backend", models->items[0].backend_name);
    qw_json_put_size(out, "context", qw_engine_budget(models->items[0].engine)->context);
    qw_json_put_bool(out, "loaded", loads[0].loaded);
    qw_json_put_string(out, "version", QW_VERSION);
    qw_json_put_size(out, "pid", (size_t)getpid());
    qw_totals totals = qw_metrics_totals(call->service->metrics);
    put_totals(out, &totals);
    qw_put_cache_stats(out, "cache", models->store);
    qw_json_end_object(out);
    return QW_OK;
}

qw_status qw_route_requests(qw_http_call *call, qw_error *err) {
    qw_history *history = qw_metrics_history(call->service->metrics);
    qw_history_advance(history, qw_store_epoch(call->models->store));
    qw_json_begin_object(&call->out, NULL);
    qw_json_put_string(&call->out, "object", "list");
    qw_history_put_ended(history, &call->out, "data");
    qw_history_put_refused(history, &call->out, "refused");
    qw_json_end_object(&call->out);
    return QW_OK;
}

qw_status qw_route_cache_stats(qw_http_call *call, qw_error *err) {
    qw_store *store = NULL;
    QW_TRY(qw_find_store(call, &store, err));
    qw_put_cache_stats(&call->out, NULL, store);
    return QW_OK;
}
