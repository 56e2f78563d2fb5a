#include "runtime/engine_setup.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"
#include "runtime/namespace.h"
#include "runtime/rope_scaling.h"

#define DEADLINE_SECONDS 30.0
/* Longer than most tools take, so that a tool loop writes no snapshots of its own. */
#define IDLE_SECONDS 15.0

void qw_engine_setup_init(qw_engine_setup *s, const qw_runtime_config *config,
                          const qw_model_files *files, qw_machine_memory host) {
    *s = (qw_engine_setup){.config = config, .files = files, .host = host};
}

/* Random weights only get an MTP layer with --draft mtp, as its guesses are worthless. */
static qw_status plan_mtp(qw_engine_setup *s, qw_source *source, qw_error *err) {
    size_t draft = s->config->draft;
    const char *mtp_path = s->files->mtp_path;
    bool required = draft == QW_DRAFT_MTP || mtp_path;
    if (!required && (draft != QW_DRAFT_AUTO || s->files->is_random)) return QW_OK;
    qw_status st = qw_weights_plan_mtp(s->weights, source, err);
    if (st != QW_OK && mtp_path)
        qw_error_prefix(err, "the MTP layer in %s does not fit the model", mtp_path);
    else if (st != QW_OK && required)
        qw_error_prefix(err, "--draft mtp");
    if (st != QW_OK && st != QW_NOT_FOUND) s->mtp_problem = *err;
    return required ? st : QW_OK;
}

static size_t gpu_limit(const qw_engine_setup *s) {
    if (s->gpu_share_bytes) return s->gpu_share_bytes;
    return s->config->gpu_memory ? s->config->gpu_memory : s->config->memory_limit;
}

static qw_status open_backend(qw_engine_setup *s, qw_error *err) {
    size_t choice = s->placement.backend;
    switch (choice) {
    case QW_BACKEND_REFERENCE: return qw_reference_open(s->weights, &s->backend, err);
    case QW_BACKEND_CUDA:
        return qw_cuda_open(s->weights, s->pool, s->config->kernels, gpu_limit(s), &s->backend,
                            err);
    case QW_BACKEND_MLX:
    case QW_BACKEND_MLX_CPU:
        return qw_mlx_open(s->weights, s->pool, choice == QW_BACKEND_MLX ? QW_MLX_GPU : QW_MLX_CPU,
                           s->host.total_bytes, &s->backend, err);
    default: return qw_cpu_open(s->weights, s->pool, s->config->kernels, &s->backend, err);
    }
}

static qw_status check_abilities(const qw_backend *b, const qw_runtime_config *config,
                                 qw_error *err) {
    const char *lacking = config->draft == QW_DRAFT_MTP && !b->has_mtp           ? "--draft mtp"
                          : config->draft == QW_DRAFT_LOOKUP && b->max_draft < 2 ? "--draft lookup"
                                                                                 : NULL;
    if (!lacking) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "the %s back end does not have %s; --backend cpu does",
                   b->name, lacking);
}

static qw_status plan_model(qw_engine_setup *s, const qw_model_files *files, qw_error *err) {
    size_t threads = s->config->threads ? s->config->threads : qw_machine_cores();
    QW_TRY(qw_weights_plan(&files->shape, files->source, s->placement.quantize, &s->weights, err));
    if (!s->pool) QW_TRY(qw_pool_create(threads, &s->pool, err));
    if (s->placement.backend != QW_BACKEND_REFERENCE) QW_TRY(plan_mtp(s, files->source, err));
    if (s->placement.host_layers) qw_weights_keep_on_host(s->weights, s->placement.host_layers);
    QW_TRY(open_backend(s, err));
    return check_abilities(s->backend, s->config, err);
}

void qw_engine_setup_unload(qw_engine_setup *s) {
    if (s->backend) s->backend->ops->close(s->backend);
    qw_weights_free(s->weights);
    s->backend = NULL;
    s->weights = NULL;
    qw_heap_trim();
}

static qw_memory_inputs memory_inputs(const qw_engine_setup *s) {
    size_t interval = qw_max(qw_default_interval(&s->files->shape), s->config->interval);
    return (qw_memory_inputs){s->config, s->host, s->weights, s->backend, interval, s->share_bytes};
}

qw_status qw_engine_setup_plan(qw_engine_setup *s, qw_placement placement, qw_fit *fit,
                               qw_error *err) {
    qw_engine_setup_unload(s);
    s->placement = placement;
    qw_status st = plan_model(s, s->files, err);
    *fit = (qw_fit){0};
    if (s->weights)
        *fit =
            (qw_fit){s->weights->bytes, s->weights->quantize, .host_bytes = s->weights->host_bytes};
    if (st != QW_OK) return st;
    qw_memory_inputs inputs = memory_inputs(s);
    fit->gpu_context = qw_context_that_fits(&inputs);
    QW_TRY(qw_check_host_weights(&inputs, err));
    fit->context = fit->gpu_context;
    fit->room = qw_room_of(&inputs);
    fit->demand = qw_demand_of(&inputs);
    return QW_OK;
}

qw_status qw_engine_setup_plan_share(qw_engine_setup *s, qw_memory_demand demand,
                                     qw_memory_share share, qw_error *err) {
    s->share_bytes = qw_max(share.limit_bytes, 1);
    s->gpu_share_bytes = demand.dedicated ? s->share_bytes : 0;
    qw_fit fit;
    return qw_engine_setup_plan(s, s->placement, &fit, err);
}

static qw_digest namespace_of(const qw_engine_setup *s, qw_source *source) {
    return qw_namespace_of(s->weights, source->digest(source), s->files->tokenizer,
                           s->policy.kv_bits, s->config->window);
}

static qw_footprint footprint_of(const qw_weights *w, const qw_backend *b) {
    size_t bytes = w->bytes + b->scratch_bytes;
    if (!b->arena) return (qw_footprint){w->parameters, w->bytes, 0, bytes};
    /* The expert cache takes the rest of the GPU's memory. */
    return (qw_footprint){w->parameters, w->bytes, qw_min(bytes, b->device_bytes), w->host_bytes};
}

static void log_split(const qw_engine_setup *s) {
    const qw_weights *w = s->weights;
    const qw_backend *b = s->backend;
    char *what = w->shape.experts
                     ? qw_format("experts")
                     : qw_format("FFNs, from %zu of %zu layers,", w->host_layers, w->shape.layers);
    char *cpu = qw_format("%.0f GB/s on the CPU and ", b->cpu_rate / 1e9);
    size_t cache_bytes = qw_min(s->budget.limit_bytes - s->budget.fixed_bytes, w->host_bytes);
    char *cache =
        qw_format(", and caches up to %zu%% of the experts", 100 * cache_bytes / w->host_bytes);
    qw_log(
        "%s of %s are in host memory, read at %s%.0f GB/s over the bus; the GPU has the other %s "
        "of weights%s",
        qw_format_bytes(w->host_bytes).text, what, b->cpu_rate > 0 ? cpu : "",
        (double)w->host_bytes / b->streaming_seconds / 1e9,
        qw_format_bytes(qw_weights_arena_bytes(w)).text, w->shape.experts ? cache : "");
    free(what);
    free(cpu);
    free(cache);
}

static void log_loading(const qw_engine_setup *s) {
    const qw_weights *w = s->weights;
    const qw_backend *b = s->backend;
    if (w->prequantized && s->config->quantize > QW_QUANTIZE_NONE)
        qw_log("--quantize has no effect: these weights are quantised already");
    char *where =
        b->device_name
            ? qw_format("%s on the %s", strcmp(b->name, "mlx") ? "CUDA" : "MLX", b->device_name)
            : qw_format("%s kernels on %zu threads", b->name, qw_pool_threads(s->pool));
    qw_log("loaded %s in %.1f s: %s of weights %s%s, %s, a context of %zu tokens", s->files->name,
           s->load_seconds, qw_format_bytes(w->bytes).text,
           w->prequantized ? "as stored" : "at --quantize ",
           w->prequantized ? "" : qw_quantize_name(w->quantize), where, s->budget.context);
    if (w->host_bytes) log_split(s);
    if (w->table && w->table->file_bytes > 0)
        qw_log("the n-gram table, %s, stays on disk", qw_format_bytes(w->table->file_bytes).text);
    if (b->has_mtp) qw_log("drafting with the model's MTP layer");
    if (*s->mtp_problem.message)
        qw_warn("drafting without the MTP layer: %s", s->mtp_problem.message);
    free(where);
}

static qw_status describe_window(qw_engine_setup *s, qw_error *err) {
    const qw_tokenizer *tokenizer = s->files->tokenizer;
    s->window.recent = s->config->window;
    s->window.turn_end = qw_tokenizer_control(tokenizer, "<|im_end|>");
    return qw_tokenizer_encode(tokenizer, QW_STR("<|im_start|>system"),
                               (qw_encoding){.parse_control = true, .max_tokens = SIZE_MAX},
                               &s->window.system_start, err);
}

qw_status qw_engine_setup_load(qw_engine_setup *s, qw_progress progress, qw_error *err) {
    const qw_runtime_config *config = s->config;
    double start = qw_now();
    qw_memory_inputs inputs = memory_inputs(s);
    if (config->interval > 0 && config->interval < inputs.interval)
        qw_log("keeping the checkpoint interval at %zu tokens: %zu would write mostly snapshots, "
               "and a conversation is saved anyway when it leaves memory",
               inputs.interval, config->interval);
    s->backend_name = s->backend->name;
    s->quantize_name = qw_quantize_name(s->weights->quantize);
    s->footprint = footprint_of(s->weights, s->backend);
    bool rounds = s->backend->planes[QW_PLANE_KV].compressible;
    if (!rounds && config->cache_bits != QW_CACHE_16_BITS)
        qw_log("--cache-bits has no effect: with --kv-bits 8, KV is saved as it is");
    s->policy =
        (qw_save_policy){inputs.interval, QW_MIN_GAIN, rounds ? 16U >> config->cache_bits : 16};
    s->write_queue_bytes = qw_write_queue_bytes(&s->files->shape, inputs.interval);
    QW_TRY(describe_window(s, err));
    QW_TRY(qw_plan_memory(&inputs, s->files->name, &s->budget, err));
    QW_TRY(
        qw_weights_load(s->weights, s->files->source, s->backend->arena, s->pool, progress, err));
    s->load_seconds = qw_now() - start;
    log_loading(s);
    s->namespace_id = namespace_of(s, s->files->source);
    return QW_OK;
}

static void unload(void *context, qw_unload_reason reason) {
    qw_engine_setup *s = context;
    qw_engine_setup_unload(s);
    if (reason == QW_UNLOAD_IDLE)
        qw_log("unloaded %s after %g s without work", s->files->name,
               s->config->idle_unload_seconds);
    else
        qw_log("unloaded %s %s", s->files->name,
               reason == QW_UNLOAD_SWAP ? "to make room for another model" : "on request");
}

static bool is_wanted(void *context, const char *label, size_t done_bytes, size_t total_bytes) {
    return !atomic_load(&((qw_engine_setup *)context)->stopping);
}

/* The store's checkpoints are only valid for the same weights, so changed files are refused. */
static qw_status reload(void *context, qw_backend **out, qw_error *err) {
    qw_engine_setup *s = context;
    const char *name = s->files->name;
    qw_progress progress = {is_wanted, s};
    qw_model_files files;
    double start = qw_now();
    qw_status st = qw_model_files_reopen(s->files, &files, err);
    if (st == QW_OK && s->config->rope_scaling)
        st = qw_rope_scaling_apply(fmaxf(s->files->shape.yarn.factor, 1), &files.shape, err);
    files.shape.quantized_kv = s->files->shape.quantized_kv;
    if (st == QW_OK) st = plan_model(s, &files, err);
    if (st == QW_OK)
        st = qw_weights_load(s->weights, files.source, s->backend->arena, s->pool, progress, err);
    if (st == QW_OK && !qw_digest_equal(namespace_of(s, files.source), s->namespace_id))
        st =
            QW_FAIL(err, QW_CORRUPT, "its files have changed; restart qwarm to serve the new ones");
    qw_model_files_close(&files);
    qw_heap_trim();
    if (st == QW_OK) {
        qw_log("loaded %s again in %.1f s", name, qw_now() - start);
    } else {
        qw_engine_setup_unload(s);
        qw_error_prefix(err, "cannot load %s again", name);
    }
    *out = s->backend;
    return st;
}

qw_status qw_engine_setup_start(qw_engine_setup *s, qw_store *store, qw_swap_group *group,
                                qw_vision_hooks vision, qw_engine **out, qw_error *err) {
    size_t draft = s->config->draft;
    qw_engine_config engine = {
        .backend = s->backend,
        .store = store,
        .spelling = qw_model_files_spelling(s->files),
        .key_seed = s->namespace_id.words[0],
        .budget = s->budget,
        .policy = s->policy,
        .window = s->window,
        .vision = vision,
        .drafting = {draft == QW_DRAFT_AUTO || draft == QW_DRAFT_LOOKUP,
                     draft == QW_DRAFT_AUTO || draft == QW_DRAFT_MTP, s->config->draft_tokens},
        .deadline_seconds = DEADLINE_SECONDS,
        .idle_seconds = IDLE_SECONDS,
        .unloading = {s->config->idle_unload_seconds, unload, reload, s, group},
        .on_device_lost = s->config->on_device_lost,
        .context = s->config->device_lost_context,
    };
    return qw_engine_open(&engine, out, err);
}

void qw_engine_setup_cancel(qw_engine_setup *s) {
    atomic_store(&s->stopping, true);
}

void qw_engine_setup_close(qw_engine_setup *s) {
    qw_engine_setup_unload(s);
    qw_pool_destroy(s->pool);
    free(s->window.system_start.items);
}
