#include "cli/runtime.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/units.h"

#define DEADLINE_SECONDS 30.0
/* Longer than most tools take, so that a tool loop writes no snapshots of its own. */
#define IDLE_SECONDS 15.0
#define RETRY_SECONDS 2.0

/* Code, stacks, a request being read and a restore's buffers. */
#define PROCESS_BYTES (32 * QW_MIB)
/* Per id of the vocabulary: the tokenizer's tables, logits and candidates. */
enum { BYTES_PER_ID = 96 };
/* Per token, besides its KV: the keys of the live sequence and of a request. */
enum { KEY_BYTES_PER_TOKEN = 64 };

size_t qw_memory_limit(const qw_options *options) {
    size_t machine = qw_machine_memory_now("").total_bytes;
    return options->memory_limit ? qw_min(options->memory_limit, machine) : machine;
}

/* MLX's CPU device is far slower than our own kernels, so only a user who insists gets it. */
static qw_status open_mlx(qw_runtime *rt, const qw_options *options, qw_error *err) {
    size_t limit = qw_memory_limit(options);
    qw_status st = qw_mlx_open(rt->weights, rt->pool, QW_MLX_GPU, limit, &rt->backend, err);
    if (st != QW_NOT_FOUND || options->backend != QW_BACKEND_MLX) return st;
    qw_warn("%s; its CPU device is much slower than --backend cpu", err->message);
    return qw_mlx_open(rt->weights, rt->pool, QW_MLX_CPU, limit, &rt->backend, err);
}

static qw_status open_backend(qw_runtime *rt, const qw_options *options, qw_error *err) {
    if (options->backend == QW_BACKEND_REFERENCE)
        return qw_reference_open(rt->weights, &rt->backend, err);
    bool insists = options->backend == QW_BACKEND_CUDA || options->backend == QW_BACKEND_MLX;
    bool chooses = options->backend == QW_BACKEND_AUTO && !options->kernels;
    if (insists || (chooses && (qw_cuda_is_built || qw_mlx_is_built))) {
        bool cuda = insists ? options->backend == QW_BACKEND_CUDA : qw_cuda_is_built;
        qw_status st =
            cuda ? qw_cuda_open(rt->weights, rt->pool, options->memory_limit, &rt->backend, err)
                 : open_mlx(rt, options, err);
        if (st == QW_OK || insists) return st;
        (st == QW_NOT_FOUND ? qw_log : qw_warn)("%s; using the CPU", err->message);
    }
    return qw_cpu_open(rt->weights, rt->pool, options->kernels, &rt->backend, err);
}

static qw_save_policy save_policy(const qw_shape *shape, const qw_options *options) {
    size_t least = qw_default_interval(shape);
    if (options->interval > 0 && options->interval < least)
        qw_log("keeping the checkpoint interval at %zu tokens: %zu would write mostly snapshots, "
               "and every "
               "turn is saved anyway",
               least, options->interval);
    return (qw_save_policy){qw_max(least, options->interval), QW_MIN_GAIN,
                            16U >> options->cache_bits_choice};
}

static size_t queue_bytes(const qw_shape *shape, size_t interval) {
    return qw_queue_bytes(shape, qw_min(interval, shape->context));
}

static size_t tokens_within(const qw_budget *budget) {
    size_t spare = budget->limit_bytes - qw_min(budget->fixed_bytes, budget->limit_bytes);
    return spare / qw_max(budget->token_bytes, 1);
}

/* Replaces the host's budget by the device's, if that is what binds. Then returns how to raise it,
 * where there is a way. */
static const char *apply_device_limit(const qw_runtime *rt, qw_budget *budget) {
    const qw_backend *b = rt->backend;
    qw_budget device = {.limit_bytes = b->device_bytes,
                        .fixed_bytes = rt->weights->bytes + b->fixed_bytes,
                        .token_bytes = qw_max(qw_shape_kv_row_bytes(b->shape), 1),
                        .system_root = b->shares_memory ? budget->system_root : NULL};
    if (!b->home || (b->shares_memory && tokens_within(budget) <= tokens_within(&device)))
        return NULL;
    *budget = device;
    return b->limit_advice;
}

static qw_status plan_memory(const qw_runtime *rt, const qw_options *options, size_t interval,
                             qw_budget *budget, qw_error *err) {
    const qw_shape *shape = &rt->weights->shape;
    size_t wanted = options->context ? qw_min(options->context, shape->context) : shape->context;
    if (options->context > shape->context)
        qw_warn("--ctx-size %zu is beyond the model's %zu tokens", options->context,
                shape->context);
    if (wanted < 2)
        return QW_FAIL(err, QW_INVALID, "a context of %zu token holds no prompt with a reply",
                       wanted);
    size_t reuse_bytes = qw_shape_state_bytes(shape) + queue_bytes(shape, qw_min(interval, wanted));
    *budget = (qw_budget){
        .limit_bytes = qw_memory_limit(options),
        .fixed_bytes = PROCESS_BYTES + shape->vocab * BYTES_PER_ID + rt->weights->bytes +
                       rt->backend->fixed_bytes + (options->cache_disabled ? 0 : reuse_bytes),
        .token_bytes = qw_shape_kv_row_bytes(shape) + KEY_BYTES_PER_TOKEN,
        .system_root = "",
    };
    const char *advice = apply_device_limit(rt, budget);
    bool could_shrink = rt->weights->quantize != QW_QUANTIZE_4 && !rt->weights->prequantized;
    qw_status st = qw_budget_fit(budget, wanted, err);
    if (st != QW_OK)
        qw_error_prefix(err, "%s does not fit%s", rt->files.name,
                        could_shrink ? " (--quantize 4 takes less)" : "");
    else if (budget->memory_bound)
        qw_warn("the context is %zu tokens and not %zu, because the memory limit is %s",
                budget->context, wanted, qw_format_bytes(budget->limit_bytes).text);
    if (advice && (st != QW_OK || budget->memory_bound)) qw_warn("%s", advice);
    return st;
}

/* Everything that decides which bytes a token leaves in KV and state. Released stores are found by
 * this text: docs/store.md has it, and it may only gain parts that are empty by default. */
static qw_digest namespace_of(const qw_runtime *rt, unsigned kv_bits) {
    const qw_shape *s = &rt->weights->shape;
    qw_buf text = {0};
    qw_buf_printf(&text, "qwarm store 1; tensors %s",
                  qw_digest_hex(rt->files.source->digest(rt->files.source)).text);
    qw_buf_printf(&text,
                  "; tokenizer %s; quantize %s; kv %u; family %d; sizes %zu %zu %zu; heads %zu %zu "
                  "%zu %zu %zu %zu",
                  qw_digest_hex(qw_tokenizer_digest(rt->files.tokenizer)).text,
                  qw_quantize_name(rt->weights->quantize), kv_bits, (int)s->family, s->hidden,
                  s->ffn, s->vocab, s->heads, s->kv_heads, s->head_dim, s->rotary_dim, s->key_heads,
                  s->value_heads);
    qw_buf_printf(&text, "; eps %08x; theta %08x; layers ", qw_float_bits(s->norm_eps),
                  qw_float_bits(s->rope_theta));
    for (size_t i = 0; i < s->layers; i++) qw_buf_putc(&text, s->attends[i] ? 'a' : 'd');
    if (s->experts)
        qw_buf_printf(&text, "; experts %zu %zu %zu", s->experts, s->active_experts, s->expert_ffn);
    if (s->cycles_key_heads) qw_buf_printf(&text, "; key heads cycle");
    qw_digest digest = qw_sha256(text.data, text.size);
    qw_buf_free(&text);
    return digest;
}

static void open_store(qw_runtime *rt, const qw_options *options, qw_digest namespace_id,
                       size_t interval) {
    char *dir = qw_options_cache_dir(options);
    qw_store_config config = {
        .fs = qw_fs_posix(),
        .dir = dir,
        .mode = QW_STORE_SERVE,
        .limits = {options->cache_max_bytes, options->cache_low_water},
        .namespace_id = namespace_id,
        .model = rt->files.name,
        .queue_bytes = queue_bytes(&rt->weights->shape, interval),
        .retry_seconds = RETRY_SECONDS,
    };
    rt->store = qw_store_open(&config);
    qw_store_stats stats = qw_store_get_stats(rt->store);
    qw_log("cache: %zu checkpoints, %s, in %s", stats.checkpoints,
           qw_format_bytes(stats.held_bytes).text, dir);
    free(dir);
}

static qw_str spell_token(const void *tokenizer, qw_token token, bool *control) {
    const qw_vocab *vocab = &((const qw_tokenizer *)tokenizer)->vocab;
    *control = vocab->pieces[token].control;
    return qw_vocab_piece(vocab, token);
}

qw_spelling qw_runtime_spelling(const qw_runtime *rt) {
    return (qw_spelling){spell_token, rt->files.tokenizer, rt->files.tokenizer->vocab.size};
}

static float setting(double flag, float model) {
    return isnan(flag) ? model : (float)flag;
}

static qw_sampling default_sampling(const qw_options *o, qw_sampling model) {
    return (qw_sampling){
        .repetition_penalty = setting(o->repetition_penalty, model.repetition_penalty),
        .presence_penalty = setting(o->presence_penalty, model.presence_penalty),
        .frequency_penalty = setting(o->frequency_penalty, model.frequency_penalty),
        .temperature = setting(o->temperature, model.temperature),
        .top_k = o->top_k == QW_NO_COUNT ? model.top_k : o->top_k,
        .top_p = setting(o->top_p, model.top_p),
        .min_p = setting(o->min_p, model.min_p),
    };
}

static qw_status check_options(qw_runtime *rt, const qw_options *options, qw_error *err) {
    if (options->backend == QW_BACKEND_MLX && !qw_mlx_is_built)
        return qw_mlx_open(NULL, NULL, QW_MLX_GPU, 0, &rt->backend, err);
    if (options->backend == QW_BACKEND_CUDA && !qw_cuda_is_built)
        return qw_cuda_open(NULL, NULL, 0, &rt->backend, err); /* Says so before any download. */
    for (size_t i = 0; i < options->drop_lines.count; i++) {
        qw_status st = qw_noise_add(&rt->noise, options->drop_lines.items[i], err);
        if (st == QW_OK) continue;
        qw_error_prefix(err, "--drop-line");
        return st;
    }
    if (options->strict_prompt && options->drop_lines.count > 0)
        qw_warn("--strict-prompt turns --drop-line off");
    if (options->max_sequences > 1)
        qw_log("--max-num-seqs has no effect: any number of conversations take turns");
    return QW_OK;
}

static void start_chat(qw_runtime *rt, const qw_options *options, qw_digest namespace_id,
                       qw_observer observer) {
    static const qw_switch PRESERVE[] = {
        [QW_PRESERVE_AUTO] = QW_UNSET, [QW_PRESERVE_ON] = QW_ON, [QW_PRESERVE_OFF] = QW_OFF};
    rt->chat = qw_chat_create(&(qw_chat_config){
        .tokenizer = rt->files.tokenizer,
        .template = &rt->files.template,
        .noise = &rt->noise,
        .engine = rt->engine,
        .store = rt->store,
        .namespace_id = namespace_id,
        .default_sampling = default_sampling(options, rt->files.sampling),
        .strict = options->strict_prompt,
        .preserve_thinking = PRESERVE[options->preserve_thinking],
        .allow_forced_output = options->allow_forced_output,
        .observer = observer,
    });
}

static void log_loading(const qw_runtime *rt, const qw_options *options, double seconds,
                        size_t context) {
    const qw_weights *w = rt->weights;
    const qw_backend *b = rt->backend;
    if (w->prequantized && options->quantize > QW_QUANTIZE_NONE)
        qw_log("--quantize has no effect: these weights are quantised already");
    char *where =
        b->device_name
            ? qw_format("%s on the %s", strcmp(b->name, "mlx") ? "CUDA" : "MLX", b->device_name)
            : qw_format("%s kernels on %zu threads", b->name, qw_pool_threads(rt->pool));
    qw_log("loaded %s in %.1f s: %s of weights %s%s, %s, a context of %zu tokens", rt->files.name,
           seconds, qw_format_bytes(w->bytes).text,
           w->prequantized ? "as stored" : "at --quantize ",
           w->prequantized ? "" : qw_quantize_name(w->quantize), where, context);
    free(where);
}

qw_status qw_runtime_open(qw_runtime *rt, const char *model, const qw_options *options,
                          qw_observer observer, qw_progress progress, qw_error *err) {
    *rt = (qw_runtime){0};
    QW_TRY(check_options(rt, options, err));
    QW_TRY(qw_model_files_open(model, progress, &rt->files, err));
    double start = qw_now();
    QW_TRY(qw_weights_plan(&rt->files.shape, rt->files.source, (qw_quantize)options->quantize,
                           &rt->weights, err));
    QW_TRY(
        qw_pool_create(options->threads ? options->threads : qw_machine_cores(), &rt->pool, err));
    QW_TRY(open_backend(rt, options, err));
    qw_engine_config engine = {
        .backend = rt->backend,
        .spelling = qw_runtime_spelling(rt),
        .policy = save_policy(&rt->files.shape, options),
        .deadline_seconds = DEADLINE_SECONDS,
        .idle_seconds = IDLE_SECONDS,
    };
    QW_TRY(plan_memory(rt, options, engine.policy.interval, &engine.budget, err));
    QW_TRY(
        qw_weights_load(rt->weights, rt->files.source, rt->backend->home, rt->pool, progress, err));
    log_loading(rt, options, qw_now() - start, engine.budget.context);
    qw_digest namespace_id = namespace_of(rt, engine.policy.kv_bits);
    rt->files.source->close(rt->files.source);
    rt->files.source = NULL;
    qw_heap_trim();
    if (!options->cache_disabled) open_store(rt, options, namespace_id, engine.policy.interval);
    engine.store = rt->store;
    engine.key_seed = namespace_id.words[0];
    QW_TRY(qw_engine_open(&engine, &rt->engine, err));
    start_chat(rt, options, namespace_id, observer);
    return QW_OK;
}

void qw_runtime_serve(const qw_runtime *rt, const qw_options *options, qw_service *service) {
    service->chat = rt->chat;
    service->model_name = options->served_name ? options->served_name : rt->files.name;
    service->backend_name = rt->backend->name;
    service->loaded_at = (uint64_t)time(NULL);
    atomic_store(&service->ready, true);
}

void qw_runtime_stop(qw_runtime *rt) {
    if (rt->engine) qw_engine_stop(rt->engine);
}

void qw_runtime_close(qw_runtime *rt) {
    qw_engine_close(rt->engine);
    qw_chat_free(rt->chat);
    qw_store_close(rt->store);
    if (rt->backend) rt->backend->ops->close(rt->backend);
    qw_weights_free(rt->weights);
    qw_pool_destroy(rt->pool);
    qw_noise_free(&rt->noise);
    qw_model_files_close(&rt->files);
}
