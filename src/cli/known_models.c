#include "cli/known_models.h"

#include "engine/budget.h"
#include "model/random.h"
#include "model/weights.h"

enum { LONG_CONVERSATION = 64000, LEAST_CONTEXT = 4096 };

/* The program and a back end's scratch. */
#define OVERHEAD_BYTES (512 * QW_MIB)

const qw_known_model QW_KNOWN_MODELS[] = {
    {"Qwen/Qwen3.5-0.8B", "0.8B"},
    {"Qwen/Qwen3.5-2B", "2B"},
    {"Qwen/Qwen3.5-4B", "4B"},
    {"Qwen/Qwen3.5-9B", "9B"},
    {"mlx-community/Qwen3.6-35B-A3B-4bit", "35B-A3B"},
    {"mlx-community/Qwen3.5-122B-A10B-4bit", "122B-A10B"},
    {"mlx-community/Qwen3.5-397B-A17B-4bit", "397B-A17B"},
    {0},
};

/* A random model has the released one's tensors, in the same types. */
qw_fit qw_known_model_fit(const qw_known_model *model, qw_room room) {
    qw_shape shape;
    qw_source *source = NULL;
    qw_weights *weights = NULL;
    qw_error err;
    qw_status st = qw_random_model(model->shape, &shape, &source, &err);
    if (st == QW_OK) st = qw_weights_plan(&shape, source, QW_QUANTIZE_AUTO, &weights, &err);
    assert(st == QW_OK);
    qw_fit fit = {.weight_bytes = weights->bytes};
    qw_weights_free(weights);
    source->close(source);

    size_t state = qw_shape_state_bytes(&shape);
    size_t row = qw_shape_kv_row_bytes(&shape);
    size_t saving = state + qw_queue_bytes(&shape, qw_default_interval(&shape));
    size_t fixed = fit.weight_bytes + OVERHEAD_BYTES + state + (room.dedicated ? 0 : saving);
    size_t tokens = (room.bytes - qw_min(fixed, room.bytes)) / row;
    fit.context = tokens < LEAST_CONTEXT ? 0 : qw_min(tokens, shape.context);
    fit.comfortable =
        fit.context >= LONG_CONVERSATION &&
        (room.dedicated || fit.weight_bytes + LONG_CONVERSATION * row <= room.bytes / 4 * 3);
    return fit;
}

const qw_known_model *qw_best_model(qw_room room) {
    const qw_known_model *best = QW_KNOWN_MODELS;
    while (best[1].name && qw_known_model_fit(best + 1, room).comfortable) best++;
    return best;
}
