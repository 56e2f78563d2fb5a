#include "cli/runtime.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/units.h"
#include "cli/memory_plan.h"
#include "cli/namespace.h"
#include "model/random.h"

#define DEADLINE_SECONDS 30.0
/* Longer than most tools take, so that a tool loop writes no snapshots of its own. */
#define IDLE_SECONDS 15.0
#define RETRY_SECONDS 2.0

/* MLX's CPU device is far slower than our own kernels, so only a user who insists gets it. */
static qw_status open_mlx(qw_runtime *rt, const qw_options *options, qw_error *err) {
    size_t limit = qw_memory_limit(options);
    qw_status st = qw_mlx_open(rt->weights, rt->pool, QW_MLX_GPU, limit, &rt->backend, err);
    if (st != QW_NOT_FOUND || options->backend != QW_BACKEND_MLX) return st;
    qw_warn("%s; its CPU device is much slower than --backend cpu", err->message);
    return qw_mlx_open(rt->weights, rt->pool, QW_MLX_CPU, limit, &rt->backend, err);
}

/* Random weights only get an MTP layer on demand, as its guesses are worthless. */
static qw_status plan_mtp(qw_runtime *rt, const qw_model_files *files, qw_error *err) {
    bool insists = rt->options->draft == QW_DRAFT_MTP;
    if (!insists && (rt->options->draft != QW_DRAFT_AUTO || files->is_random)) return QW_OK;
    qw_status st = qw_weights_plan_mtp(rt->weights, files->source, err);
    if (st != QW_OK && insists) qw_error_prefix(err, "--draft mtp");
    if (st != QW_OK && st != QW_NOT_FOUND && !insists)
        qw_warn("drafting without the MTP layer: %s", err->message);
    return insists ? st : QW_OK;
}

/* Settles what `auto` means, so that a reload gets the same back end. */
static qw_status open_backend(qw_runtime *rt, const qw_model_files *files, qw_error *err) {
    const qw_options *options = rt->options;
    size_t *choice = &rt->backend_choice;
    bool insists = *choice != QW_BACKEND_AUTO;
    if (!insists && !options->kernels && (qw_cuda_is_built || qw_mlx_is_built))
        *choice = qw_cuda_is_built ? QW_BACKEND_CUDA : QW_BACKEND_MLX;
    if (*choice == QW_BACKEND_REFERENCE) return qw_reference_open(rt->weights, &rt->backend, err);
    bool tries_cuda = *choice == QW_BACKEND_CUDA;
    QW_TRY(plan_mtp(rt, files, err));
    if (tries_cuda || *choice == QW_BACKEND_MLX) {
        qw_status st = tries_cuda ? qw_cuda_open(rt->weights, rt->pool, options->memory_limit,
                                                 &rt->backend, err)
                                  : open_mlx(rt, options, err);
        if (st == QW_OK || insists) return st;
        (st == QW_NOT_FOUND ? qw_log : qw_warn)("%s; using the CPU", err->message);
    }
    *choice = QW_BACKEND_CPU;
    return qw_cpu_open(rt->weights, rt->pool, options->kernels, &rt->backend, err);
}

static qw_status check_abilities(const qw_backend *b, const qw_options *options, qw_error *err) {
    const char *lacking = options->window && !b->ops->set_window      ? "--attention-window"
                          : options->draft == QW_DRAFT_MTP && !b->mtp ? "--draft mtp"
                          : options->draft == QW_DRAFT_LOOKUP && !b->ops->verify ? "--draft lookup"
                                                                                 : NULL;
    if (!lacking) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "the %s back end does not have %s; --backend cpu does",
                   b->name, lacking);
}

/* Plans the weights and opens the back end, and reads nothing large. */
static qw_status plan_model(qw_runtime *rt, const qw_model_files *files, qw_error *err) {
    size_t threads = rt->options->threads ? rt->options->threads : qw_machine_cores();
    QW_TRY(qw_weights_plan(&files->shape, files->source, (qw_quantize)rt->options->quantize,
                           &rt->weights, err));
    if (!rt->pool) QW_TRY(qw_pool_create(threads, &rt->pool, err));
    QW_TRY(open_backend(rt, files, err));
    return check_abilities(rt->backend, rt->options, err);
}

static void free_model(qw_runtime *rt) {
    if (rt->backend) rt->backend->ops->close(rt->backend);
    qw_weights_free(rt->weights);
    rt->backend = NULL;
    rt->weights = NULL;
    qw_heap_trim();
}

static unsigned kv_bits_of(const qw_options *options) {
    return 16U >> options->cache_bits_choice;
}

static qw_save_policy save_policy(const qw_shape *shape, const qw_options *options) {
    size_t least = qw_default_interval(shape);
    if (options->interval > 0 && options->interval < least)
        qw_log("keeping the checkpoint interval at %zu tokens: %zu would write mostly snapshots, "
               "and every turn is saved anyway",
               least, options->interval);
    return (qw_save_policy){qw_max(least, options->interval), QW_MIN_GAIN, kv_bits_of(options)};
}

static qw_digest namespace_of(const qw_runtime *rt, qw_source *source) {
    return qw_namespace_of(rt->weights, source->digest(source), rt->files.tokenizer,
                           kv_bits_of(rt->options), rt->options->window);
}

static void open_store(qw_runtime *rt, const qw_options *options, size_t interval) {
    char *dir = qw_options_cache_dir(options);
    qw_store_config config = {
        .fs = qw_fs_posix(),
        .dir = dir,
        .mode = QW_STORE_SERVE,
        .limits = {options->cache_max_bytes, options->cache_low_water},
        .namespace_id = rt->namespace_id,
        .model = rt->files.name,
        .read_dirs = options->read_dirs.items,
        .read_dir_count = options->read_dirs.count,
        .queue_bytes = qw_write_queue_bytes(&rt->weights->shape, interval),
        .retry_seconds = RETRY_SECONDS,
    };
    rt->store = qw_store_open(&config);
    qw_store_stats stats = qw_store_get_stats(rt->store);
    qw_log("cache: %zu checkpoints, %s, in %s", stats.checkpoints,
           qw_format_bytes(stats.held_bytes).text, dir);
    for (size_t i = 0; i < options->read_dirs.count; i++)
        if (access(options->read_dirs.items[i], R_OK | X_OK) < 0)
            qw_warn("cache: cannot read %s (%s); trying again later", options->read_dirs.items[i],
                    strerror(errno));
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

/* One that was left out says so when it is opened, which is best heard before a download. */
static qw_status check_backend_is_built(const qw_options *options, qw_error *err) {
    qw_backend *none = NULL;
    if (options->backend == QW_BACKEND_MLX && !qw_mlx_is_built)
        return qw_mlx_open(NULL, NULL, QW_MLX_GPU, 0, &none, err);
    if (options->backend == QW_BACKEND_CUDA && !qw_cuda_is_built)
        return qw_cuda_open(NULL, NULL, 0, &none, err);
    return QW_OK;
}

static qw_status compile_noise(const qw_options *options, qw_noise *noise, qw_error *err) {
    qw_status st = QW_OK;
    for (size_t i = 0; i < options->drop_lines.count && st == QW_OK; i++)
        st = qw_noise_add(noise, options->drop_lines.items[i], err);
    if (st != QW_OK)
        qw_error_prefix(err, "--drop-line");
    else if (options->strict_prompt && options->drop_lines.count > 0)
        qw_warn("--strict-prompt turns --drop-line off");
    return st;
}

static void start_chat(qw_runtime *rt, const qw_options *options, qw_observer observer) {
    static const qw_switch PRESERVE[] = {
        [QW_PRESERVE_AUTO] = QW_UNSET, [QW_PRESERVE_ON] = QW_ON, [QW_PRESERVE_OFF] = QW_OFF};
    rt->chat = qw_chat_create(&(qw_chat_config){
        .tokenizer = rt->files.tokenizer,
        .template = &rt->files.template,
        .noise = &rt->noise,
        .engine = rt->engine,
        .store = rt->store,
        .namespace_id = rt->namespace_id,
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
    if (b->mtp) qw_log("drafting with the model's MTP layer");
    free(where);
}

static qw_status describe_window(qw_runtime *rt, qw_error *err) {
    const qw_tokenizer *tokenizer = rt->files.tokenizer;
    rt->window.recent = rt->options->window;
    rt->window.turn_end = qw_tokenizer_control(tokenizer, "<|im_end|>");
    return qw_tokenizer_encode(tokenizer, QW_STR("<|im_start|>system"),
                               (qw_encoding){.parse_control = true, .max_tokens = SIZE_MAX},
                               &rt->window.system_start, err);
}

static qw_drafting drafting_of(const qw_runtime *rt) {
    size_t draft = rt->options->draft;
    return (qw_drafting){draft == QW_DRAFT_AUTO || draft == QW_DRAFT_LOOKUP,
                         draft == QW_DRAFT_AUTO || draft == QW_DRAFT_MTP,
                         rt->options->draft_tokens};
}

static void unload(void *context) {
    qw_runtime *rt = context;
    free_model(rt);
    qw_log("unloaded %s after %g s without work", rt->files.name, rt->options->idle_unload_seconds);
}

static bool is_wanted(void *context, const char *label, size_t done_bytes, size_t total_bytes) {
    return !atomic_load(&((qw_runtime *)context)->stopping);
}

/* Checkpoints of other weights would be wrong, so these must be the very same. */
static qw_status reload(void *context, qw_backend **out, qw_error *err) {
    qw_runtime *rt = context;
    qw_progress progress = {is_wanted, rt};
    qw_model_files files;
    double start = qw_now();
    qw_status st = qw_model_files_open(rt->files.path ? rt->files.path : rt->files.name, progress,
                                       &files, err);
    if (st == QW_OK) st = plan_model(rt, &files, err);
    if (st == QW_OK)
        st =
            qw_weights_load(rt->weights, files.source, rt->backend->arena, rt->pool, progress, err);
    if (st == QW_OK && !qw_digest_equal(namespace_of(rt, files.source), rt->namespace_id))
        st =
            QW_FAIL(err, QW_CORRUPT, "its files have changed; restart qwarm to serve the new ones");
    qw_model_files_close(&files);
    qw_heap_trim();
    if (st == QW_OK) {
        qw_log("loaded %s again in %.1f s", rt->files.name, qw_now() - start);
    } else {
        free_model(rt);
        qw_error_prefix(err, "cannot load %s again", rt->files.name);
    }
    *out = rt->backend;
    return st;
}

qw_status qw_runtime_open(qw_runtime *rt, const char *model, const qw_options *options,
                          qw_observer observer, qw_progress progress, qw_error *err) {
    *rt = (qw_runtime){.options = options, .backend_choice = options->backend};
    QW_TRY(check_backend_is_built(options, err));
    QW_TRY(compile_noise(options, &rt->noise, err));
    QW_TRY(qw_model_files_open(model, progress, &rt->files, err));
    double start = qw_now();
    QW_TRY(plan_model(rt, &rt->files, err));
    QW_TRY(describe_window(rt, err));
    rt->backend_name = rt->backend->name;
    rt->room = qw_room_of(rt->backend, qw_memory_limit(options));
    qw_engine_config engine = {
        .backend = rt->backend,
        .spelling = qw_runtime_spelling(rt),
        .policy = save_policy(&rt->files.shape, options),
        .window = rt->window,
        .drafting = drafting_of(rt),
        .deadline_seconds = DEADLINE_SECONDS,
        .idle_seconds = IDLE_SECONDS,
        .unloading = {options->idle_unload_seconds, unload, reload, rt},
    };
    QW_TRY(qw_plan_memory(options, rt->files.name, rt->weights, rt->backend, engine.policy.interval,
                          &engine.budget, err));
    QW_TRY(qw_weights_load(rt->weights, rt->files.source, rt->backend->arena, rt->pool, progress,
                           err));
    log_loading(rt, options, qw_now() - start, engine.budget.context);
    rt->namespace_id = namespace_of(rt, rt->files.source);
    rt->files.source->close(rt->files.source);
    rt->files.source = NULL;
    qw_heap_trim();
    if (!options->cache_disabled) open_store(rt, options, engine.policy.interval);
    engine.store = rt->store;
    engine.key_seed = rt->namespace_id.words[0];
    QW_TRY(qw_engine_open(&engine, &rt->engine, err));
    start_chat(rt, options, observer);
    return QW_OK;
}

void qw_runtime_serve(const qw_runtime *rt, qw_service *service) {
    service->chat = rt->chat;
    service->model_name = rt->options->served_name ? rt->options->served_name : rt->files.name;
    service->backend_name = rt->backend_name;
    service->loaded_at = (uint64_t)time(NULL);
    atomic_store(&service->ready, true);
}

void qw_runtime_stop(qw_runtime *rt) {
    atomic_store(&rt->stopping, true);
    if (rt->engine) qw_engine_stop(rt->engine);
}

void qw_runtime_close(qw_runtime *rt) {
    qw_engine_close(rt->engine);
    qw_chat_free(rt->chat);
    qw_store_close(rt->store);
    free_model(rt);
    qw_pool_destroy(rt->pool);
    free(rt->window.system_start.items);
    qw_noise_free(&rt->noise);
    qw_model_files_close(&rt->files);
}

qw_status qw_find_room(const qw_options *options, qw_room *out, qw_error *err) {
    qw_runtime rt = {
        .options = options, .files = {.is_random = true}, .backend_choice = options->backend};
    qw_status st = qw_random_model("35B-A3B:1", &rt.files.shape, &rt.files.source, err);
    if (st == QW_OK) st = plan_model(&rt, &rt.files, err);
    if (st == QW_OK)
        *out = qw_room_of(rt.backend,
                          options->memory_limit ? options->memory_limit : qw_memory_limit(options));
    qw_runtime_close(&rt);
    return st;
}
