#include "runtime/runtime.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "base/units.h"
#include "runtime/placement.h"
#include "runtime/rope_scaling.h"
#include "runtime/tool_instructions.h"

/* How long the store waits before it tries a failing disk again. */
#define RETRY_SECONDS 2.0

static qw_status compile_noise(const qw_runtime_config *config, qw_noise *noise, qw_error *err) {
    qw_status st = QW_OK;
    for (size_t i = 0; i < config->drop_lines.count && st == QW_OK; i++)
        st = qw_noise_add(noise, config->drop_lines.items[i], err);
    if (st != QW_OK)
        qw_error_prefix(err, "--drop-line");
    else if (config->strict_prompt && config->drop_lines.count > 0)
        qw_warn("--strict-prompt turns --drop-line off");
    return st;
}

qw_status qw_runtime_open_files(qw_runtime *rt, const char *model, const char *draft_model,
                                const qw_runtime_config *config, qw_progress progress,
                                qw_error *err) {
    *rt = (qw_runtime){.config = config};
    /* Mistakes in the flags are reported before a download that may take hours. */
    QW_TRY(qw_check_backend_is_built(config, err));
    QW_TRY(compile_noise(config, &rt->noise, err));
    float yarn_factor = 0;
    QW_TRY(qw_rope_scaling_parse(config->rope_scaling, &yarn_factor, err));
    if (draft_model && config->draft != QW_DRAFT_AUTO && config->draft != QW_DRAFT_MTP)
        return QW_FAIL(err, QW_INVALID, "--draft-model needs --draft auto or mtp");
    QW_TRY(qw_model_files_open(model, draft_model, progress, &rt->files, err));
    QW_TRY(qw_rope_scaling_apply(yarn_factor, &rt->files.shape, err));
    rt->files.shape.quantized_kv = config->kv_bits == QW_KV_8_BITS;
    QW_TRY(qw_tower_setup_open(config, &rt->files, &rt->tower, err));
    rt->vision = rt->tower.vision;
    qw_find_tool_instructions(&rt->files, progress);
    rt->files.template.thinking_disabled = config->thinking_disabled;
    rt->model_name = rt->files.name;
    rt->tokenizer = rt->files.tokenizer;
    rt->template = &rt->files.template;
    return QW_OK;
}

qw_status qw_runtime_plan(qw_runtime *rt, qw_machine_memory host, qw_memory_demand *demand,
                          qw_error *err) {
    qw_engine_setup_init(&rt->setup, rt->config, &rt->files, host);
    qw_fit fit;
    QW_TRY(qw_choose_placement(&rt->setup, &fit, err));
    if (rt->config->quantize == QW_QUANTIZE_AUTO && fit.quantize == QW_QUANTIZE_4 && fit.context)
        qw_warn("rounding the weights to 4 bits, which lowers quality: 8 bits leave too little of "
                "the %s of memory for the context. --quantize 8 or a smaller --ctx-size avoids it",
                qw_format_bytes(fit.room.bytes).text);
    *demand = fit.demand;
    return QW_OK;
}

qw_status qw_runtime_load(qw_runtime *rt, qw_progress progress, qw_error *err) {
    QW_TRY(qw_engine_setup_load(&rt->setup, progress, err));
    qw_model_files_close_weights(&rt->files);
    const qw_engine_setup *setup = &rt->setup;
    qw_tower_setup_place(&rt->tower, setup->weights, setup->backend, &setup->budget, setup->pool);
    rt->backend_name = rt->setup.backend_name;
    rt->quantize_name = rt->setup.quantize_name;
    rt->memory = rt->setup.footprint;
    rt->namespace_id = rt->setup.namespace_id;
    rt->loaded_at = (uint64_t)time(NULL);
    return QW_OK;
}

qw_store *qw_runtime_open_store(const qw_runtime *runtimes, size_t count) {
    const qw_runtime_config *config = runtimes[0].config;
    if (config->cache_disabled) return NULL;
    char *dir = qw_runtime_config_cache_dir(config);
    qw_store_config settings = {
        .fs = qw_fs_posix(),
        .dir = dir,
        .mode = QW_STORE_SERVE,
        .limits = {config->cache_max_bytes, config->cache_low_water},
        .namespace_count = count,
        .read_dirs = config->read_dirs.items,
        .read_dir_count = config->read_dirs.count,
        .retry_seconds = RETRY_SECONDS,
    };
    for (size_t i = 0; i < count; i++) {
        settings.namespaces[i] = (qw_namespace){runtimes[i].namespace_id, runtimes[i].files.name};
        settings.queue_bytes = qw_max(settings.queue_bytes, runtimes[i].setup.write_queue_bytes);
    }
    qw_store *store = qw_store_open(&settings);
    qw_store_stats stats = qw_store_get_stats(store);
    qw_log("cache: %zu checkpoints, %s, in %s", stats.checkpoints,
           qw_format_bytes(stats.held_bytes).text, dir);
    for (size_t i = 0; i < config->read_dirs.count; i++)
        if (access(config->read_dirs.items[i], R_OK | X_OK) < 0)
            qw_warn("cache: cannot read %s (%s); trying again later", config->read_dirs.items[i],
                    strerror(errno));
    free(dir);
    return store;
}

static qw_sampling_defaults sampling_defaults(const qw_runtime *rt) {
    const qw_runtime_config *c = rt->config;
    qw_sampling flags = {
        .repetition_penalty = (float)c->repetition_penalty,
        .presence_penalty = (float)c->presence_penalty,
        .frequency_penalty = (float)c->frequency_penalty,
        .temperature = (float)c->temperature,
        .top_k = c->top_k,
        .top_p = (float)c->top_p,
        .min_p = (float)c->min_p,
    };
    return qw_sampling_defaults_of(&rt->files.shape, rt->files.sampling, flags);
}

static qw_chat *create_chat(qw_runtime *rt, qw_runtime_links links) {
    static const qw_switch PRESERVE[] = {
        [QW_PRESERVE_AUTO] = QW_UNSET, [QW_PRESERVE_ON] = QW_ON, [QW_PRESERVE_OFF] = QW_OFF};
    return qw_chat_create(&(qw_chat_config){
        .tokenizer = rt->tokenizer,
        .template = rt->template,
        .noise = &rt->noise,
        .vision = rt->vision,
        .engine = rt->engine,
        .store = rt->store,
        .namespace_id = rt->namespace_id,
        .spelling = qw_model_files_spelling(&rt->files),
        .strict = rt->config->strict_prompt,
        .preserve_thinking = PRESERVE[rt->config->preserve_thinking],
        .allow_forced_output = rt->config->allow_forced_output,
        .observer = links.observer,
        .model = links.names_model ? rt->model_name : NULL,
    });
}

qw_status qw_runtime_start(qw_runtime *rt, qw_runtime_links links, qw_error *err) {
    rt->store = links.store;
    rt->sampling = sampling_defaults(rt);
    QW_TRY(qw_engine_setup_start(&rt->setup, links.store, links.group,
                                 qw_tower_setup_hooks(&rt->tower), &rt->engine, err));
    rt->chat = create_chat(rt, links);
    return QW_OK;
}

qw_status qw_runtime_open(qw_runtime *rt, const char *model, const qw_runtime_config *config,
                          qw_observer observer, qw_progress progress, qw_error *err) {
    qw_memory_demand demand;
    QW_TRY(qw_runtime_open_files(rt, model, config->draft_model, config, progress, err));
    QW_TRY(qw_runtime_plan(rt, qw_host_memory(config), &demand, err));
    QW_TRY(qw_runtime_load(rt, progress, err));
    rt->owns_store = true;
    return qw_runtime_start(rt, (qw_runtime_links){qw_runtime_open_store(rt, 1), NULL, observer},
                            err);
}

qw_sampling qw_runtime_sampling(const qw_runtime *rt, const qw_conversation *conversation) {
    if (!conversation) return rt->sampling.raw;
    return qw_render_thinks(rt->template, conversation) ? rt->sampling.thinking
                                                        : rt->sampling.non_thinking;
}

void qw_runtime_stop(qw_runtime *rt) {
    qw_engine_setup_cancel(&rt->setup);
    if (rt->engine) qw_engine_stop(rt->engine);
}

void qw_runtime_close(qw_runtime *rt) {
    qw_engine_close(rt->engine);
    qw_chat_free(rt->chat);
    if (rt->owns_store) qw_store_close(rt->store);
    qw_engine_setup_close(&rt->setup);
    qw_tower_setup_close(&rt->tower);
    qw_noise_free(&rt->noise);
    qw_model_files_close(&rt->files);
}
