#include "model/shape.h"

#include <math.h>

#include "base/half.h"

void qw_shape_set_period(qw_shape *shape, size_t period) {
    for (size_t i = 0; i < shape->layers; i++) shape->attends[i] = i % period == period - 1;
}

/* The rotary pair, as a fraction, that makes this many turns in the trained context. */
static double pair_with_turns(const qw_shape *shape, float turns) {
    double radians = 2 * M_PI * (double)turns;
    return (double)shape->rotary_dim / 2 * log((double)shape->yarn.trained_context / radians) /
           log((double)shape->rope_theta);
}

qw_status qw_shape_set_yarn(qw_shape *shape, qw_yarn yarn, qw_error *err) {
    if (shape->yarn.factor > 0) shape->context = shape->yarn.trained_context;
    shape->yarn = (qw_yarn){0};
    shape->ramp_start = shape->ramp_end = 0;
    if (yarn.factor <= 1) return QW_OK;
    if (shape->family != QW_FAMILY_QWEN || !(shape->rope_theta > 1))
        return QW_FAIL(err, QW_UNSUPPORTED, "YaRN needs a Qwen model with a RoPE base above 1");
    if (yarn.trained_context == 0) yarn.trained_context = shape->context;
    if (yarn.beta_fast == 0) yarn.beta_fast = 32;
    if (yarn.beta_slow == 0) yarn.beta_slow = 1;
    if (yarn.gain == 0) yarn.gain = (float)(1 + 0.1 * log((double)yarn.factor));
    if (yarn.beta_fast < yarn.beta_slow)
        return QW_FAIL(err, QW_INVALID, "YaRN's beta_fast must not be below its beta_slow");
    shape->yarn = yarn;
    double start = pair_with_turns(shape, yarn.beta_fast);
    double end = pair_with_turns(shape, yarn.beta_slow);
    shape->ramp_start = (float)fmax(yarn.fractional ? start : floor(start), 0);
    shape->ramp_end = (float)fmin(yarn.fractional ? end : ceil(end), (double)shape->rotary_dim - 1);
    double context = (double)yarn.trained_context * (double)yarn.factor;
    shape->context = (size_t)fmin(context, (double)QW_MAX_CONTEXT);
    return QW_OK;
}

qw_status qw_shape_set_index_budget(qw_shape *shape, size_t tokens, qw_error *err) {
    shape->index_budget = tokens / QW_INDEX_BLOCK;
    if (shape->index_budget >= 1 && shape->index_budget <= QW_MAX_INDEX_BUDGET) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED,
                   "the indexer's budget is %zu tokens; qwarm supports %d to %d", tokens,
                   QW_INDEX_BLOCK, QW_INDEX_BLOCK * QW_MAX_INDEX_BUDGET);
}

double qw_shape_rope_stretch(const qw_shape *shape, size_t pair) {
    if (shape->yarn.factor == 0) return 1;
    double width = fmax((double)(shape->ramp_end - shape->ramp_start), 0.001);
    double slowed = fmin(fmax(((double)pair - (double)shape->ramp_start) / width, 0), 1);
    return 1 - slowed + slowed / (double)shape->yarn.factor;
}

double qw_shape_rope_freq(const qw_shape *shape, size_t pair) {
    double share = (double)(2 * pair) / (double)shape->rotary_dim;
    return pow((double)shape->rope_theta, -share) * qw_shape_rope_stretch(shape, pair);
}

static qw_status check_experts(const qw_shape *shape, qw_error *err) {
    if (shape->expert_ffn % 64 != 0)
        return QW_FAIL(err, QW_UNSUPPORTED, "the experts' width (%zu) must be a multiple of 64",
                       shape->expert_ffn);
    if (shape->active_experts > shape->experts)
        return QW_FAIL(err, QW_INVALID, "a token cannot use %zu of %zu experts",
                       shape->active_experts, shape->experts);
    if (shape->experts > QW_MAX_EXPERTS || shape->active_experts > QW_MAX_ACTIVE_EXPERTS)
        return QW_FAIL(
            err, QW_UNSUPPORTED, "%zu of %zu experts a token: qwarm supports up to %d of %d",
            shape->active_experts, shape->experts, QW_MAX_ACTIVE_EXPERTS, QW_MAX_EXPERTS);
    return QW_OK;
}

static qw_status check_streams(const qw_shape *shape, qw_error *err) {
    assert(shape->index_budget > 0);
    if (shape->stream_rank % 64 != 0 || shape->stream_rank > QW_MAX_STREAM_RANK ||
        shape->ngram.width % 32 != 0 || shape->ngram.width > QW_MAX_NGRAM_WIDTH)
        return QW_FAIL(
            err, QW_UNSUPPORTED,
            "the streams' rank (%zu) must be a multiple of 64 up to %d, and the width of the "
            "n-gram table (%zu) one of 32 up to %d",
            shape->stream_rank, QW_MAX_STREAM_RANK, shape->ngram.width, QW_MAX_NGRAM_WIDTH);
    if (shape->head_dim != QW_MAX_HEAD_DIM || shape->rotary_dim > 64 ||
        shape->heads > QW_MAX_INDEXED_GROUP * shape->kv_heads)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "with an indexer, qwarm needs heads of size %d with up to 64 rotary "
                       "dimensions, and at most %d of them per KV head",
                       QW_MAX_HEAD_DIM, QW_MAX_INDEXED_GROUP);
    size_t layer = shape->ngram.layer;
    if (shape->ngram.width && (layer >= shape->layers || shape->attends[layer]))
        return QW_FAIL(err, QW_INVALID, "the n-gram table must belong to a DeltaNet layer");
    return QW_OK;
}

qw_status qw_shape_check(const qw_shape *shape, qw_error *err) {
    QW_TRY(check_experts(shape, err));
    if (shape->stream_rank) QW_TRY(check_streams(shape, err));
    if (shape->hidden % 64 != 0 || shape->ffn % 64 != 0)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "the hidden size (%zu) and the FFN size (%zu) must be multiples of 64",
                       shape->hidden, shape->ffn);
    if (shape->head_dim != 64 && shape->head_dim != 128 && shape->head_dim != QW_MAX_HEAD_DIM)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "attention heads of size %zu: qwarm supports 64, 128 and 256",
                       shape->head_dim);
    if (shape->rotary_dim % 2 != 0)
        return QW_FAIL(err, QW_INVALID, "%zu rotary dimensions do not form pairs",
                       shape->rotary_dim);
    if (shape->heads % shape->kv_heads != 0)
        return QW_FAIL(err, QW_INVALID, "%zu attention heads cannot share %zu KV heads evenly",
                       shape->heads, shape->kv_heads);
    if (qw_shape_delta_layers(shape) > 0 && shape->value_heads % shape->key_heads != 0)
        return QW_FAIL(err, QW_INVALID,
                       "%zu DeltaNet value heads cannot share %zu key heads evenly",
                       shape->value_heads, shape->key_heads);
    return QW_OK;
}

size_t qw_shape_attention_layers(const qw_shape *shape) {
    size_t count = 0;
    for (size_t i = 0; i < shape->layers; i++) count += shape->attends[i];
    return count;
}

size_t qw_shape_delta_layers(const qw_shape *shape) {
    return shape->layers - qw_shape_attention_layers(shape);
}

size_t qw_shape_kv_row_bytes(const qw_shape *shape) {
    return qw_shape_attention_layers(shape) * qw_shape_layer_row_bytes(shape);
}

size_t qw_shape_index_row_bytes(const qw_shape *shape) {
    return shape->index_budget ? qw_shape_attention_layers(shape) * QW_INDEX_DIM * sizeof(qw_half)
                               : 0;
}

size_t qw_shape_attended_bytes(const qw_shape *shape, size_t rows) {
    return qw_shape_attended_rows(shape, rows) * qw_shape_kv_row_bytes(shape) +
           rows / QW_INDEX_BLOCK * qw_shape_index_row_bytes(shape);
}

size_t qw_shape_layer_state_bytes(const qw_shape *shape) {
    return (shape->value_heads * QW_DELTA_DIM * QW_DELTA_DIM +
            QW_CONV_HISTORY * qw_shape_conv_channels(shape)) *
           sizeof(float);
}

size_t qw_shape_state_bytes(const qw_shape *shape) {
    return qw_shape_delta_layers(shape) * qw_shape_layer_state_bytes(shape);
}
