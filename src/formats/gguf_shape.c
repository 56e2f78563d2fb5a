#include "formats/gguf_shape.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    const qw_gguf_header *header;
    qw_str architecture; /* The prefix of its keys. */
    char key[80];
    qw_error *err;
} settings;

/* The key with the architecture's prefix. Valid until the next call. */
static const char *key(settings *s, const char *name) {
    snprintf(s->key, sizeof s->key, "%.*s.%s", QW_GGUF_QUOTE(s->architecture), name);
    return s->key;
}

static qw_status optional(settings *s, const char *name, size_t min, size_t max, size_t *out) {
    return qw_gguf_read_size(s->header, key(s, name), min, max, out, s->err);
}

static qw_status optional_float(settings *s, const char *name, double min, double max, float *out) {
    return qw_gguf_read_float(s->header, key(s, name), min, max, out, s->err);
}

static qw_status require(settings *s, const char *name, size_t max, size_t *out) {
    if (!qw_gguf_get(s->header, key(s, name)))
        return QW_FAIL(s->err, QW_INVALID, "'%s' is missing", s->key);
    return optional(s, name, 1, max, out);
}

static qw_status expect(settings *s, const char *name, size_t only) {
    size_t value = only;
    QW_TRY(optional(s, name, 0, QW_GIB, &value));
    if (value == only) return QW_OK;
    return QW_FAIL(s->err, QW_UNSUPPORTED, "'%s' is %zu, and qwarm only supports %zu", s->key,
                   value, only);
}

/* Ollama lists the KV heads of each layer, with 0 for DeltaNet. */
static qw_status read_kv_heads(settings *s, qw_shape *shape) {
    const qw_gguf_value *list = qw_gguf_get(s->header, key(s, "attention.head_count_kv"));
    shape->kv_heads = shape->heads;
    if (!list || list->count == 1)
        return optional(s, "attention.head_count_kv", 1, QW_MAX_HEADS, &shape->kv_heads);
    double heads = 0;
    bool valid = true;
    bool marks_delta = false;
    for (size_t i = 0; i < shape->layers; i++) {
        double own = qw_gguf_number(s->header, list, i);
        valid &= own == 0 || heads == 0 || own == heads;
        marks_delta |= own == 0;
        if (own != 0) heads = own;
    }
    if (!(valid && heads >= 1 && heads <= (double)QW_MAX_HEADS && heads == floor(heads)) ||
        (marks_delta && shape->family != QW_FAMILY_QWEN))
        return QW_FAIL(s->err, QW_UNSUPPORTED,
                       "'%s' must give every attention layer the same number of heads", s->key);
    shape->kv_heads = (size_t)heads;
    for (size_t i = 0; marks_delta && i < shape->layers; i++)
        shape->attends[i] = qw_gguf_number(s->header, list, i) != 0;
    return QW_OK;
}

static qw_status read_yarn(settings *s, qw_shape *shape) {
    qw_yarn yarn = {0};
    size_t truncate = 1;
    QW_TRY(expect(s, "rope.scaling.attn_factor", 1));
    QW_TRY(expect(s, "rope.scaling.yarn_ext_factor", 1));
    QW_TRY(expect(s, "rope.scaling.yarn_log_multiplier", 0));
    QW_TRY(optional_float(s, "rope.scaling.factor", 1, QW_MAX_YARN_FACTOR, &yarn.factor));
    QW_TRY(optional(s, "rope.scaling.original_context_length", 0, QW_MAX_CONTEXT,
                    &yarn.trained_context));
    QW_TRY(optional_float(s, "rope.scaling.yarn_beta_fast", 0, 1e6, &yarn.beta_fast));
    QW_TRY(optional_float(s, "rope.scaling.yarn_beta_slow", 0, 1e6, &yarn.beta_slow));
    QW_TRY(optional_float(s, "rope.scaling.yarn_attn_factor", 0.01, 10, &yarn.gain));
    QW_TRY(optional(s, "rope.scaling.yarn_truncate", 0, 1, &truncate));
    yarn.fractional = !truncate;
    return qw_shape_set_yarn(shape, yarn, s->err);
}

static qw_status read_attention(settings *s, qw_shape *shape) {
    bool qwen = shape->family == QW_FAMILY_QWEN;
    QW_TRY(require(s, "attention.head_count", QW_MAX_HEADS, &shape->heads));
    QW_TRY(read_kv_heads(s, shape));
    shape->head_dim = qwen ? 256 : shape->hidden / shape->heads;
    QW_TRY(optional(s, "attention.key_length", 1, QW_MAX_WIDTH, &shape->head_dim));
    QW_TRY(expect(s, "attention.value_length", shape->head_dim));
    shape->rotary_dim = shape->head_dim / (qwen ? 4 : 1);
    if (qwen)
        QW_TRY(optional(s, "rope.dimension_count", 0, shape->head_dim, &shape->rotary_dim));
    else
        QW_TRY(expect(s, "rope.dimension_count", shape->head_dim));
    QW_TRY(optional_float(s, "rope.freq_base", 1, 1e12, &shape->rope_theta));
    qw_str scaling = qw_gguf_text(s->header, key(s, "rope.scaling.type"));
    if (qw_str_is(scaling, "yarn")) return read_yarn(s, shape);
    if (scaling.size > 0 && !qw_str_is(scaling, "none"))
        return QW_FAIL(s->err, QW_UNSUPPORTED, "unsupported rope scaling '%.*s'",
                       QW_GGUF_QUOTE(scaling));
    /* llama.cpp treats a factor without a type as linear scaling. */
    double factor =
        qw_gguf_number(s->header, qw_gguf_get(s->header, key(s, "rope.scaling.factor")), 0);
    if (scaling.size == 0 && factor > 0 && factor != 1)
        return QW_FAIL(s->err, QW_UNSUPPORTED, "unsupported rope scaling by %g", factor);
    return QW_OK;
}

static qw_status read_delta(settings *s, qw_shape *shape) {
    QW_TRY(require(s, "ssm.group_count", QW_MAX_HEADS, &shape->key_heads));
    QW_TRY(require(s, "ssm.time_step_rank", QW_MAX_HEADS, &shape->value_heads));
    QW_TRY(expect(s, "ssm.state_size", QW_DELTA_DIM));
    QW_TRY(expect(s, "ssm.inner_size", shape->value_heads * QW_DELTA_DIM));
    QW_TRY(expect(s, "ssm.conv_kernel", QW_CONV_WIDTH));
    size_t reordered = 1; /* Only Ollama writes it; llama.cpp always reorders. */
    QW_TRY(optional(s, "ssm.v_head_reordered", 0, 1, &reordered));
    shape->cycles_key_heads = reordered;
    size_t period = 4;
    QW_TRY(optional(s, "full_attention_interval", 1, QW_GIB, &period));
    qw_shape_set_period(shape, period);
    const qw_gguf_value *recurrent = qw_gguf_get(s->header, key(s, "attention.recurrent_layers"));
    if (recurrent && recurrent->count < shape->layers)
        return QW_FAIL(s->err, QW_INVALID, "'%s' lists %zu layers, and there are %zu", s->key,
                       recurrent->count, shape->layers);
    for (size_t i = 0; recurrent && i < shape->layers; i++)
        shape->attends[i] = qw_gguf_number(s->header, recurrent, i) == 0;
    return QW_OK;
}

static qw_status read_ffn(settings *s, qw_shape *shape) {
    if (!qw_str_is(s->architecture, "qwen35moe") && !shape->stream_rank) {
        QW_TRY(expect(s, "expert_count", 0));
        return require(s, "feed_forward_length", QW_MAX_WIDTH, &shape->ffn);
    }
    QW_TRY(require(s, "expert_count", QW_MAX_WIDTH, &shape->experts));
    QW_TRY(require(s, "expert_used_count", QW_MAX_WIDTH, &shape->active_experts));
    QW_TRY(require(s, "expert_feed_forward_length", QW_MAX_WIDTH, &shape->expert_ffn));
    shape->ffn = shape->expert_ffn;
    return optional(s, "expert_shared_feed_forward_length", 1, QW_MAX_WIDTH, &shape->ffn);
}

static qw_status read_words(settings *s, const char *name, size_t count, uint64_t *out) {
    return qw_gguf_read_words(s->header, key(s, name), count, out, s->err);
}

static qw_status read_ngram(settings *s, qw_ngram_shape *ngram) {
    const qw_gguf_value *layers = qw_gguf_get(s->header, key(s, "ple.layers"));
    if (!layers || layers->count == 0) return QW_OK;
    size_t end_token = SIZE_MAX;
    size_t image_token = QW_DEFAULT_IMAGE_TOKEN;
    QW_TRY(optional(s, "ple.layers", 0, QW_MAX_LAYERS, &ngram->layer));
    QW_TRY(expect(s, "ple.ngram_size", QW_NGRAM_ORDER));
    QW_TRY(expect(s, "ple.heads_per_ngram", QW_NGRAM_HEADS / 2));
    QW_TRY(expect(s, "ple.conv_kernel", QW_CONV_WIDTH));
    QW_TRY(require(s, "embedding_length_per_layer_input", QW_MAX_WIDTH, &ngram->width));
    QW_TRY(optional(s, "ple.image_token_id", 0, QW_MAX_VOCAB, &image_token));
    QW_TRY(optional(s, "ple.eos_token_id", 0, QW_MAX_VOCAB, &end_token));
    if (end_token == SIZE_MAX) return QW_FAIL(s->err, QW_INVALID, "'%s' is missing", s->key);
    ngram->end_token = (qw_token)end_token;
    ngram->image_token = (qw_token)image_token;
    QW_TRY(read_words(s, "ple.layer_multipliers", QW_NGRAM_ORDER, ngram->hash.multipliers));
    QW_TRY(read_words(s, "ple.head_vocab_sizes", QW_NGRAM_HEADS, ngram->hash.sizes));
    return read_words(s, "ple.head_offsets", QW_NGRAM_HEADS, ngram->hash.offsets);
}

static qw_status read_streams(settings *s, qw_shape *shape) {
    size_t budget = 0;
    shape->sigmoid_output_gate = true;
    QW_TRY(expect(s, "hyper_connection.count", QW_STREAMS));
    QW_TRY(require(s, "hyper_connection.low_rank", QW_MAX_WIDTH, &shape->stream_rank));
    QW_TRY(expect(s, "attention.indexer.head_count", QW_INDEX_HEADS));
    QW_TRY(expect(s, "attention.indexer.key_length", QW_INDEX_DIM));
    QW_TRY(require(s, "attention.indexer.top_k", QW_GIB, &budget));
    QW_TRY(qw_shape_set_index_budget(shape, budget, s->err));
    /* With a recent transformers the converter takes no layer for attention, and writes only 0. */
    const qw_gguf_value *ratios = qw_gguf_get(s->header, key(s, "attention.compress_ratios"));
    for (size_t i = 0; i < shape->layers; i++) {
        double ratio = qw_gguf_number(s->header, ratios, i);
        if (ratio != 0 && ratio != (double)QW_INDEX_BLOCK)
            return QW_FAIL(s->err, QW_UNSUPPORTED, "'%s' must give each layer 0 or %d", s->key,
                           QW_INDEX_BLOCK);
    }
    return read_ngram(s, &shape->ngram);
}

qw_status qw_gguf_shape(const qw_gguf_header *header, qw_shape *out, qw_error *err) {
    settings s = {header, qw_gguf_text(header, "general.architecture"), "", err};
    bool qwen4 = qw_str_is(s.architecture, "qwen4exp");
    bool qwen =
        qwen4 || qw_str_is(s.architecture, "qwen35") || qw_str_is(s.architecture, "qwen35moe");
    if (s.architecture.size == 0)
        return QW_FAIL(err, QW_INVALID, "'general.architecture' is missing");
    if (!qwen && !qw_str_is(s.architecture, "llama"))
        return QW_FAIL(
            err, QW_UNSUPPORTED,
            "unsupported architecture '%.*s': qwarm runs the hybrid Qwen models (qwen35, "
            "qwen35moe, qwen4exp) and SmolLM2 (llama)",
            QW_GGUF_QUOTE(s.architecture));
    /* Their weights only work on rotated activations, and nothing else in the file shows that. */
    if (qw_gguf_get(header, "prism.hadamard.version"))
        return QW_FAIL(err, QW_UNSUPPORTED, "weights with a Hadamard rotation are unsupported");
    *out = (qw_shape){
        .family = qwen ? QW_FAMILY_QWEN : QW_FAMILY_LLAMA, .norm_eps = 1e-6F, .rope_theta = 10000};
    size_t mtp_layers = 0; /* block_count includes them. */
    QW_TRY(require(&s, "block_count", QW_MAX_LAYERS, &out->layers));
    QW_TRY(optional(&s, "nextn_predict_layers", 0, out->layers - 1, &mtp_layers));
    out->layers -= mtp_layers;
    QW_TRY(require(&s, "embedding_length", QW_MAX_WIDTH, &out->hidden));
    QW_TRY(require(&s, "context_length", QW_MAX_CONTEXT, &out->context));
    QW_TRY(optional_float(&s, "attention.layer_norm_rms_epsilon", 1e-20, 1, &out->norm_eps));
    qw_shape_set_period(out, 1);
    if (qwen) QW_TRY(read_delta(&s, out));
    QW_TRY(read_attention(&s, out));
    if (qwen4) QW_TRY(read_streams(&s, out));
    QW_TRY(read_ffn(&s, out));
    return qw_shape_check(out, err);
}
