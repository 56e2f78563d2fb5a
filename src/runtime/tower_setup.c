#include "runtime/tower_setup.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"
#include "formats/file_names.h"
#include "model/random.h"
#include "prompt/prompt.h"

/* The tower must leave room for a conversation of this many tokens, or for the whole context. */
enum { LEAST_CONTEXT = 8192 };

/* Takes the first file beside the model that fits it. Otherwise the error is about the likeliest.
 */
static qw_status open_mmproj_beside(const qw_model_files *files, qw_tower_files *out,
                                    qw_error *err) {
    qw_strings paths = qw_paths_of_mmproj_beside(files->weights_path);
    qw_status st = QW_FAIL(err, QW_NOT_FOUND, "there is no mmproj file for the model beside it; %s",
                           files->hub_name ? "'qwarm pull' fetches one if the hub has it"
                                           : "name one with --mmproj");
    for (size_t i = 0; i < paths.count && st != QW_OK; i++) {
        qw_error later;
        st = qw_tower_files_open_mmproj(paths.items[i], files->shape.hidden, out, i ? &later : err);
        if (st == QW_OK) qw_log("using %s for images", paths.items[i]);
    }
    qw_strings_free(&paths);
    return st;
}

static qw_status open_files(const qw_runtime_config *config, const qw_model_files *files,
                            qw_tower_files *out, qw_error *err) {
    if (config->text_only)
        return QW_FAIL(err, QW_NOT_FOUND, "the server was started with --text-only");
    if (files->shape.family != QW_FAMILY_QWEN)
        return QW_FAIL(err, QW_NOT_FOUND, "the model has no vision tower");
    if (files->is_random) {
        *out = (qw_tower_files){NULL, QW_USUAL_MIN_PIXELS, QW_USUAL_MAX_PIXELS};
        return qw_random_tower(&files->shape, &out->weights, err);
    }
    if (config->mmproj)
        QW_TRY(qw_tower_files_open_mmproj(config->mmproj, files->shape.hidden, out, err));
    else if (files->is_gguf)
        QW_TRY(open_mmproj_beside(files, out, err));
    else
        QW_TRY(qw_tower_files_open_folder(files->weights_path, files->shape.hidden, out, err));
    if (qw_tokenizer_control(files->tokenizer, QW_VISION_START) != QW_NO_TOKEN &&
        qw_tokenizer_control(files->tokenizer, QW_VISION_END) != QW_NO_TOKEN)
        return QW_OK;
    qw_tower_files_close(out);
    return QW_FAIL(err, QW_CORRUPT, "the tokenizer lacks " QW_VISION_START " or " QW_VISION_END);
}

qw_status qw_tower_setup_open(const qw_runtime_config *config, const qw_model_files *files,
                              qw_tower_setup *out, qw_error *err) {
    qw_tower_files tower = {0};
    *err = (qw_error){""};
    qw_status st = open_files(config, files, &tower, err);
    size_t max_tokens = config->image_max_tokens;
    *out = (qw_tower_setup){
        config,
        qw_vision_create(tower, err->message, max_tokens ? max_tokens : QW_DEFAULT_IMAGE_TOKENS)};
    if (st != QW_OK && config->mmproj && !config->text_only) {
        qw_error_prefix(err, "--mmproj");
        return st;
    }
    if (st != QW_OK && st != QW_NOT_FOUND) qw_warn("serving without images: %s", err->message);
    return QW_OK;
}

/* Every back end but the reference holds the weights in 16 bits. */
static size_t expected_bytes(const qw_tower_weights *tower) {
    size_t bytes = 0;
    for (size_t i = 0; i < qw_tower_layer_count(&tower->shape); i++) {
        qw_tower_layer layer = qw_tower_describe_layer(tower, i);
        bytes += layer.rows * layer.cols * sizeof(qw_half);
    }
    return bytes;
}

static bool has_own_memory(const qw_backend *backend) {
    return backend->arena && !backend->shares_memory;
}

void qw_tower_setup_place(qw_tower_setup *s, const qw_weights *weights, const qw_backend *backend,
                          const qw_budget *budget, qw_pool *pool) {
    const qw_tower_weights *tower = qw_vision_files(s->vision)->weights;
    s->pool = pool;
    s->may_round = weights->prequantized || weights->quantize != QW_QUANTIZE_NONE;
    if (!tower) return;
    size_t needed = budget->fixed_bytes + expected_bytes(tower) +
                    qw_min(budget->context, LEAST_CONTEXT) * budget->token_bytes;
    s->fits_in_budget = needed <= budget->limit_bytes;
    if (!backend->takes_images) qw_vision_disable(s->vision, "this back end takes no images");
    if (s->fits_in_budget || has_own_memory(backend)) return;
    char *why = qw_format("the vision tower needs %s more memory than the limit allows",
                          qw_format_bytes(needed - budget->limit_bytes).text);
    qw_vision_disable(s->vision, why);
    free(why);
}

static qw_status load_tower(const qw_tower_setup *s, qw_backend *backend, qw_tower **out,
                            size_t *budgeted_bytes, qw_error *err) {
    const qw_tower_files *files = qw_vision_files(s->vision);
    QW_TRY(qw_tower_files_check(files, err));
    if (backend->ops->open_tower) {
        qw_status st = s->fits_in_budget
                           ? backend->ops->open_tower(backend, files->weights, out, err)
                           : QW_FAIL(err, QW_NO_MEMORY, "it does not fit the GPU's memory");
        if (st == QW_OK) *budgeted_bytes = (*out)->bytes;
        if (st != QW_NO_MEMORY || !has_own_memory(backend)) return st;
        qw_warn("the vision tower runs on the CPU, which is much slower: %s", err->message);
    }
    QW_TRY(qw_cpu_tower_open(files->weights, s->pool, s->config->kernels, s->may_round, out, err));
    *budgeted_bytes = has_own_memory(backend) ? 0 : (*out)->bytes;
    return QW_OK;
}

/* Bad files would fail every later request that holds an image, so those get notes instead. */
static qw_status open_tower(void *context, qw_backend *backend, qw_tower **out,
                            size_t *budgeted_bytes, qw_error *err) {
    const qw_tower_setup *s = context;
    double start = qw_now();
    qw_status st = load_tower(s, backend, out, budgeted_bytes, err);
    qw_heap_trim();
    if (st == QW_OK)
        qw_log("loaded the vision tower in %.1f s: %s of weights, %s kernels", qw_now() - start,
               qw_format_bytes((*out)->bytes).text, (*out)->name);
    else
        qw_error_prefix(err, "cannot load the vision tower");
    if (st == QW_CORRUPT) qw_vision_disable(s->vision, err->message);
    return st;
}

static qw_status load_pixels(void *context, const qw_prompt_image *image, qw_pages *rgb,
                             qw_error *err) {
    return qw_vision_load_pixels(((const qw_tower_setup *)context)->vision, image, rgb, err);
}

qw_vision_hooks qw_tower_setup_hooks(qw_tower_setup *setup) {
    return (qw_vision_hooks){open_tower, load_pixels, setup};
}

void qw_tower_setup_close(qw_tower_setup *setup) {
    qw_vision_free(setup->vision);
}
