#include "model/shape.h"

#include "base/half.h"

void qw_shape_set_period(qw_shape *shape, size_t period) {
    for (size_t i = 0; i < shape->layers; i++) shape->attends[i] = i % period == period - 1;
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

qw_status qw_shape_check(const qw_shape *shape, qw_error *err) {
    QW_TRY(check_experts(shape, err));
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
    return qw_shape_attention_layers(shape) * 2 * shape->kv_heads * shape->head_dim *
           sizeof(qw_half);
}

size_t qw_shape_layer_state_bytes(const qw_shape *shape) {
    return (shape->value_heads * QW_DELTA_DIM * QW_DELTA_DIM +
            QW_CONV_HISTORY * qw_shape_conv_channels(shape)) *
           sizeof(float);
}

size_t qw_shape_state_bytes(const qw_shape *shape) {
    return qw_shape_delta_layers(shape) * qw_shape_layer_state_bytes(shape);
}
