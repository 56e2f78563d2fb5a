#include "runtime/known_models.h"

#include "model/random.h"
#include "runtime/placement.h"

const qw_known_model QW_KNOWN_MODELS[] = {
    {"Qwen/Qwen3.5-0.8B", "0.8B", true},
    {"Qwen/Qwen3.5-2B", "2B", true},
    {"Qwen/Qwen3.5-4B", "4B", true},
    {"Qwen/Qwen3.5-9B", "9B", true},
    {"Qwen/Qwen3.8-27B", "27B", true},
    {"mlx-community/Qwen3.6-35B-A3B-4bit", "35B-A3B", false},
    {"Qwen/Qwen4-35B-A3B", "Qwen4-35B-A3B@BF16", true},
    {"mlx-community/Qwen3.5-122B-A10B-4bit", "122B-A10B", false},
    {"mlx-community/Qwen3.8-Flash-Next-4bit", "Flash-Next@MLX_4BIT_G32", false},
    {"mlx-community/Qwen3.5-397B-A17B-4bit", "397B-A17B", false},
};

/* A random model stands in, as it has the released one's tensors in the same types. If *backend is
 * QW_BACKEND_AUTO, it becomes the one that was chosen. */
static qw_status plan(const qw_known_model *model, const qw_runtime_config *config,
                      qw_machine_memory host, size_t *backend, qw_fit *fit, qw_error *err) {
    qw_model_files files = {.name = model->name, .is_random = !model->has_mtp};
    qw_engine_setup setup;
    qw_engine_setup_init(&setup, config, &files, host);
    qw_status st = qw_random_model(model->shape, &files.shape, &files.source, err);
    if (st == QW_OK)
        st = *backend == QW_BACKEND_AUTO ? qw_choose_placement(&setup, fit, err)
                                         : qw_fit_to_backend(&setup, *backend, fit, err);
    *backend = setup.placement.backend;
    qw_engine_setup_close(&setup);
    qw_model_files_close(&files);
    return st == QW_NO_MEMORY ? QW_OK : st;
}

/* With less than an eighth of the experts cached, about half of those that a token uses cross the
 * bus. */
static bool runs_well(const qw_fit *fit) {
    return fit->context >= QW_LONG_CONTEXT &&
           fit->demand.least_bytes + fit->host_bytes / 8 <= fit->demand.limit_bytes;
}

qw_status qw_survey_models(const qw_runtime_config *config, qw_model_survey *out, qw_error *err) {
    *out = (qw_model_survey){.best = QW_KNOWN_MODELS};
    QW_TRY(qw_check_backend_is_built(config, err));
    qw_machine_memory host = qw_host_memory(config);
    if (config->memory_limit > host.total_bytes)
        host = (qw_machine_memory){config->memory_limit, config->memory_limit};
    size_t backend = QW_BACKEND_AUTO;
    for (size_t i = 0; i < QW_KNOWN_MODEL_COUNT; i++)
        QW_TRY(plan(&QW_KNOWN_MODELS[i], config, host, &backend, &out->fits[i], err));
    out->room = out->fits[0].room;

    host.total_bytes = host.total_bytes / 4 * 3;
    for (size_t i = 1; i < QW_KNOWN_MODEL_COUNT; i++) {
        qw_fit fit = out->fits[i];
        if (fit.context >= QW_LONG_CONTEXT && (!out->room.dedicated || fit.host_bytes))
            QW_TRY(plan(&QW_KNOWN_MODELS[i], config, host, &backend, &fit, err));
        if (runs_well(&fit)) out->best = &QW_KNOWN_MODELS[i];
    }
    return QW_OK;
}
