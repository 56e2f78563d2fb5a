#include "formats/config.h"

#include "base/json.h"
#include "formats/file_names.h"
#include "formats/quant_config.h"

static const qw_json *text_config(const qw_json *root) {
    const qw_json *config = qw_json_get(root, "text_config");
    return config ? config : root;
}

static qw_status require_size(const qw_json *config, const char *key, size_t max, size_t *out,
                              qw_error *err) {
    return qw_json_require_size(config, key, 1, max, out, err);
}

static qw_status expect_size(const qw_json *config, const char *key, size_t only, qw_error *err) {
    size_t value = only;
    QW_TRY(qw_json_read_size(config, key, 1, SIZE_MAX, &value, err));
    if (value == only) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "'%s' is %zu, and qwarm only supports %zu", key, value,
                   only);
}

typedef struct {
    const char *name; /* The same with "_text" has no vision tower. */
    qw_family family;
    bool has_experts, has_streams;
} model_type;

static qw_split_mtp split_mtp_of(qw_str type) {
    if (qw_str_is(type, "qwen3_5_mtp")) return QW_SPLIT_MTP_QWEN3_5;
    return qw_str_is(type, "qwen4_exp_mtp") ? QW_SPLIT_MTP_QWEN4 : QW_NO_SPLIT_MTP;
}

static qw_status read_type(const qw_json *root, model_type *out, qw_error *err) {
    static const model_type TYPES[] = {
        {"qwen3_5", QW_FAMILY_QWEN},
        {"qwen3_5_moe", QW_FAMILY_QWEN, .has_experts = true},
        {"qwen4", QW_FAMILY_QWEN, .has_streams = true},
        {"qwen4_moe", QW_FAMILY_QWEN, .has_experts = true, .has_streams = true},
        {"qwen4_exp", QW_FAMILY_QWEN, .has_experts = true, .has_streams = true},
        {"llama", QW_FAMILY_LLAMA},
    };
    qw_str name = qw_json_get_text(root, "model_type");
    if (name.size == 0) return QW_FAIL(err, QW_INVALID, "'model_type' is missing");
    if (split_mtp_of(name) != QW_NO_SPLIT_MTP)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "this is only an MTP layer; serve its model, with this as --draft-model");
    if (qw_str_ends(name, "_text")) name.size -= strlen("_text");
    for (size_t i = 0; i < QW_COUNT(TYPES); i++) {
        *out = TYPES[i];
        if (qw_str_is(name, out->name)) return QW_OK;
    }
    return QW_FAIL(err, QW_UNSUPPORTED,
                   "unsupported architecture '%.64s': qwarm runs the hybrid Qwen models (qwen3_5, "
                   "qwen3_5_moe, qwen4, qwen4_moe, qwen4_exp) and SmolLM2 (llama)",
                   name.data);
}

static qw_status refuse_unsupported(const qw_json *root, const qw_json *config, qw_error *err) {
    qw_int_scheme scheme;
    QW_TRY(qw_quant_config_parse(root, &scheme, err));
    if (qw_json_is_true(qw_json_get(config, "attention_bias")) ||
        qw_json_is_true(qw_json_get(config, "mlp_bias")))
        return QW_FAIL(err, QW_UNSUPPORTED, "projections with a bias are unsupported");
    qw_str activation = QW_STR("silu");
    QW_TRY(qw_json_read_text(config, "hidden_act", &activation, err));
    if (!qw_str_is(activation, "silu") && !qw_str_is(activation, "swish"))
        return QW_FAIL(err, QW_UNSUPPORTED, "unsupported activation '%.64s'", activation.data);
    return QW_OK;
}

/* The keys are those of transformers. */
static qw_status read_yarn(const qw_json *settings, qw_yarn *out, qw_error *err) {
    bool truncate = true;
    if (!qw_json_get(settings, "factor"))
        return QW_FAIL(err, QW_INVALID, "YaRN's 'factor' is missing");
    if (qw_json_get(settings, "mscale") || qw_json_get(settings, "mscale_all_dim"))
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "YaRN's 'mscale' is unsupported; set 'attention_factor'");
    QW_TRY(qw_json_read_float(settings, "factor", 1, QW_MAX_YARN_FACTOR, &out->factor, err));
    QW_TRY(qw_json_read_size(settings, "original_max_position_embeddings", 1, QW_MAX_CONTEXT,
                             &out->trained_context, err));
    QW_TRY(qw_json_read_float(settings, "beta_fast", 0, 1e6, &out->beta_fast, err));
    QW_TRY(qw_json_read_float(settings, "beta_slow", 0, 1e6, &out->beta_slow, err));
    QW_TRY(qw_json_read_float(settings, "attention_factor", 0.01, 10, &out->gain, err));
    QW_TRY(qw_json_read_bool(settings, "truncate", &truncate, err));
    out->fractional = !truncate;
    return QW_OK;
}

static qw_status read_rotary(const qw_json *config, qw_shape *shape, qw_error *err) {
    float share = shape->family == QW_FAMILY_QWEN ? 0.25F : 1.0F;
    qw_yarn yarn = {0};
    shape->rope_theta = 10000;
    /* Older files have these at the top, or under rope_scaling. */
    const qw_json *places[] = {config, qw_json_get(config, "rope_scaling"),
                               qw_json_get(config, "rope_parameters")};
    for (size_t i = 0; i < QW_COUNT(places); i++) {
        qw_str type = QW_STR("default");
        QW_TRY(qw_json_read_text(places[i], "type", &type, err));
        QW_TRY(qw_json_read_text(places[i], "rope_type", &type, err));
        if (qw_str_is(type, "yarn"))
            QW_TRY(read_yarn(places[i], &yarn, err));
        else if (!qw_str_is(type, "default") && !qw_str_is(type, "mrope"))
            return QW_FAIL(err, QW_UNSUPPORTED, "unsupported rope scaling '%.64s'", type.data);
        QW_TRY(qw_json_read_float(places[i], "rope_theta", 1, 1e12, &shape->rope_theta, err));
        QW_TRY(qw_json_read_float(places[i], "partial_rotary_factor", 0, 1, &share, err));
    }
    shape->rotary_dim = (size_t)((float)shape->head_dim * share);
    return qw_shape_set_yarn(shape, yarn, err);
}

static qw_status read_layer_types(const qw_json *config, qw_shape *shape, qw_error *err) {
    size_t period = 4;
    QW_TRY(qw_json_read_size(config, "full_attention_interval", 1, SIZE_MAX, &period, err));
    qw_shape_set_period(shape, period);
    const qw_json *types = qw_json_get(config, "layer_types");
    if (!types) return QW_OK;
    if (qw_json_length(types) != shape->layers)
        return QW_FAIL(err, QW_INVALID, "'layer_types' lists %zu layers, and there are %zu",
                       qw_json_length(types), shape->layers);
    for (size_t i = 0; i < shape->layers; i++) {
        qw_str type = qw_json_text(qw_json_at(types, i));
        shape->attends[i] = qw_str_is(type, "full_attention") ||
                            (shape->index_budget && (qw_str_is(type, "indexed_attention") ||
                                                     qw_str_is(type, "qwen_sparse_attention")));
        if (!shape->attends[i] && !qw_str_is(type, "linear_attention"))
            return QW_FAIL(err, QW_UNSUPPORTED, "unsupported layer type '%.64s'", type.data);
    }
    return QW_OK;
}

static qw_status read_delta(const qw_json *config, qw_shape *shape, qw_error *err) {
    QW_TRY(require_size(config, "linear_num_key_heads", QW_MAX_HEADS, &shape->key_heads, err));
    QW_TRY(require_size(config, "linear_num_value_heads", QW_MAX_HEADS, &shape->value_heads, err));
    QW_TRY(expect_size(config, "linear_key_head_dim", QW_DELTA_DIM, err));
    QW_TRY(expect_size(config, "linear_value_head_dim", QW_DELTA_DIM, err));
    QW_TRY(expect_size(config, "linear_conv_kernel_dim", QW_CONV_WIDTH, err));
    return read_layer_types(config, shape, err);
}

static qw_status read_experts(const qw_json *config, qw_shape *shape, qw_error *err) {
    bool normalised = true;
    QW_TRY(qw_json_read_bool(config, "norm_topk_prob", &normalised, err));
    if (!normalised) return QW_FAIL(err, QW_UNSUPPORTED, "'norm_topk_prob' must be true");
    if (qw_json_length(qw_json_get(config, "mlp_only_layers")) > 0)
        return QW_FAIL(err, QW_UNSUPPORTED, "'mlp_only_layers' must be empty");
    QW_TRY(require_size(config, "num_experts", QW_MAX_WIDTH, &shape->experts, err));
    QW_TRY(require_size(config, "num_experts_per_tok", QW_MAX_WIDTH, &shape->active_experts, err));
    QW_TRY(require_size(config, "moe_intermediate_size", QW_MAX_WIDTH, &shape->expert_ffn, err));
    return require_size(config, "shared_expert_intermediate_size", QW_MAX_WIDTH, &shape->ffn, err);
}

static qw_status read_indexer(const qw_json *config, qw_shape *shape, qw_error *err) {
    static const struct {
        const char *key;
        size_t only;
    } FIXED[] = {{"indexer_n_heads", QW_INDEX_HEADS},
                 {"indexer_kv_heads", 1},
                 {"indexer_head_dim", QW_INDEX_DIM},
                 {"indexer_compress_ratio", QW_INDEX_BLOCK}};
    /* transformers has defaults for these, but they are not those of any released model. */
    size_t value = 0;
    for (size_t i = 0; i < QW_COUNT(FIXED); i++) {
        QW_TRY(require_size(config, FIXED[i].key, SIZE_MAX, &value, err));
        QW_TRY(expect_size(config, FIXED[i].key, FIXED[i].only, err));
    }
    QW_TRY(require_size(config, "indexer_budget", SIZE_MAX, &value, err));
    return qw_shape_set_index_budget(shape, value, err);
}

static qw_status read_token(const qw_json *value, const char *key, qw_token *out, qw_error *err) {
    size_t token = 0;
    if (!qw_json_as_size(qw_json_length(value) ? qw_json_at(value, 0) : value, QW_MAX_VOCAB,
                         &token))
        return QW_FAIL(err, QW_INVALID, "the n-gram table needs a token's id as '%s'", key);
    *out = (qw_token)token;
    return QW_OK;
}

static qw_status read_ngram(const qw_json *root, const qw_json *config, qw_shape *shape,
                            qw_error *err) {
    const qw_json *layers = qw_json_get(config, "ple_layer_ids");
    qw_ngram_shape *ngram = &shape->ngram;
    if (!layers || (qw_json_is_array(layers) && qw_json_length(layers) == 0)) return QW_OK;
    if (qw_json_length(layers) != 1 ||
        !qw_json_as_size(qw_json_at(layers, 0), QW_MAX_LAYERS, &ngram->layer) || !ngram->layer--)
        return QW_FAIL(err, QW_UNSUPPORTED, "'ple_layer_ids' must list one layer, counted from 1");
    size_t embedding = shape->hidden;
    size_t base = 20000000;
    size_t seed = 1234;
    QW_TRY(expect_size(config, "ngram_size", QW_NGRAM_ORDER, err));
    QW_TRY(expect_size(config, "heads_per_ngram", QW_NGRAM_HEADS / 2, err));
    QW_TRY(expect_size(config, "ple_conv_kernel_size", QW_CONV_WIDTH, err));
    QW_TRY(
        qw_json_read_size(config, "ple_embed_dim", QW_NGRAM_HEADS, QW_MAX_WIDTH, &embedding, err));
    QW_TRY(qw_json_read_size(config, "ngram_vocab_size_base", 1, QW_MAX_NGRAM_BASE, &base, err));
    QW_TRY(qw_json_read_size(config, "seed", 0, SIZE_MAX, &seed, err));
    QW_TRY(read_token(qw_json_get(config, "eos_token_id"), "eos_token_id", &ngram->end_token, err));
    const qw_json *image = qw_json_get(root, "image_token_id");
    ngram->image_token = QW_DEFAULT_IMAGE_TOKEN;
    if (image) QW_TRY(read_token(image, "image_token_id", &ngram->image_token, err));
    ngram->width = qw_div_up(embedding, QW_NGRAM_HEADS);
    ngram->hash = qw_ngram_hash_of(shape->vocab, base, seed);
    return QW_OK;
}

static qw_status read_streams(const qw_json *root, const qw_json *config, qw_shape *shape,
                              qw_error *err) {
    qw_str gate = QW_STR("silu");
    QW_TRY(qw_json_read_text(config, "output_gate_type", &gate, err));
    shape->sigmoid_output_gate = qw_str_is(gate, "sigmoid");
    if (!shape->sigmoid_output_gate && !qw_str_is(gate, "silu") && !qw_str_is(gate, "swish"))
        return QW_FAIL(err, QW_UNSUPPORTED, "unsupported 'output_gate_type' '%.64s'", gate.data);
    shape->stream_rank = 320;
    QW_TRY(expect_size(config, "hc_count", QW_STREAMS, err));
    QW_TRY(qw_json_read_size(config, "hc_lowrank", 1, QW_MAX_WIDTH, &shape->stream_rank, err));
    QW_TRY(read_indexer(config, shape, err));
    return read_ngram(root, config, shape, err);
}

static qw_status read_shape(const qw_json *root, qw_shape *shape, qw_error *err) {
    *shape = (qw_shape){.norm_eps = 1e-6F};
    const qw_json *config = text_config(root);
    model_type type;
    QW_TRY(read_type(root, &type, err));
    shape->family = type.family;
    QW_TRY(refuse_unsupported(root, config, err));
    QW_TRY(require_size(config, "num_hidden_layers", QW_MAX_LAYERS, &shape->layers, err));
    QW_TRY(require_size(config, "hidden_size", QW_MAX_WIDTH, &shape->hidden, err));
    if (type.has_experts)
        QW_TRY(read_experts(config, shape, err));
    else
        QW_TRY(require_size(config, "intermediate_size", QW_MAX_WIDTH, &shape->ffn, err));
    QW_TRY(require_size(config, "vocab_size", QW_MAX_VOCAB, &shape->vocab, err));
    QW_TRY(require_size(config, "max_position_embeddings", QW_MAX_CONTEXT, &shape->context, err));
    QW_TRY(require_size(config, "num_attention_heads", QW_MAX_HEADS, &shape->heads, err));
    shape->kv_heads = shape->heads;
    shape->head_dim = shape->family == QW_FAMILY_QWEN ? 256 : shape->hidden / shape->heads;
    QW_TRY(
        qw_json_read_size(config, "num_key_value_heads", 1, QW_MAX_HEADS, &shape->kv_heads, err));
    QW_TRY(qw_json_read_size(config, "head_dim", 1, QW_MAX_WIDTH, &shape->head_dim, err));
    QW_TRY(qw_json_read_float(config, "rms_norm_eps", 1e-20, 1, &shape->norm_eps, err));
    QW_TRY(qw_json_read_bool(config, "tie_word_embeddings", &shape->tied, err));
    QW_TRY(qw_json_read_bool(root, "tie_word_embeddings", &shape->tied, err));
    QW_TRY(read_rotary(config, shape, err));
    if (type.has_streams) QW_TRY(read_streams(root, config, shape, err));
    qw_shape_set_period(shape, 1);
    if (shape->family == QW_FAMILY_QWEN) QW_TRY(read_delta(config, shape, err));
    return qw_shape_check(shape, err);
}

qw_status qw_config_read(const char *dir, qw_shape *out, qw_error *err) {
    qw_json *root = NULL;
    QW_TRY(qw_json_load(dir, "config.json", &root, err));
    qw_status st = read_shape(root, out, err);
    if (st != QW_OK) qw_error_prefix(err, "%s/config.json", dir);
    qw_json_free(root);
    return st;
}

qw_status qw_config_read_split_mtp(const char *dir, qw_split_mtp *out, qw_error *err) {
    *out = QW_NO_SPLIT_MTP;
    qw_json *root = NULL;
    QW_TRY(qw_json_load(dir, "config.json", &root, err));
    qw_str type = qw_json_get_text(root, "model_type");
    qw_status st = QW_OK;
    *out = split_mtp_of(type);
    if (*out == QW_NO_SPLIT_MTP)
        st = QW_FAIL(err, QW_UNSUPPORTED,
                     "%s/config.json: 'model_type' is '%.64s', and an MTP layer has qwen3_5_mtp or "
                     "qwen4_exp_mtp",
                     dir, type.data);
    qw_json_free(root);
    return st;
}

bool qw_config_is_split_mtp(const char *dir) {
    qw_split_mtp kind;
    qw_error ignored;
    return qw_config_read_split_mtp(dir, &kind, &ignored) == QW_OK;
}

qw_status qw_config_read_manifest_name(const char *dir, char **out, qw_error *err) {
    *out = NULL;
    qw_json *root = NULL;
    QW_TRY(qw_json_load(dir, "config.json", &root, err));
    const qw_json *storage = qw_json_get(text_config(root), "ple_storage");
    bool is_set = qw_json_is_object(storage) ? qw_json_first(storage).key != NULL : storage != NULL;
    /* A split MTP layer carries its model's settings, and has no table. */
    is_set &= split_mtp_of(qw_json_get_text(root, "model_type")) == QW_NO_SPLIT_MTP;
    if (is_set) *out = qw_paths_join_inside("", qw_json_get_text(storage, "manifest"));
    qw_json_free(root);
    if (!is_set || *out) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "%s/config.json: 'ple_storage' names no 'manifest' inside the model's folder",
                   dir);
}
