#include "model/weights.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define FOUR_BITS_FROM_PARAMETERS ((size_t)3000000000)
enum { ALIGNMENT = 64 };

/* A tensor and the view that will show it: a matrix or a vector. */
typedef struct qw_slot {
    qw_tensor tensor;
    qw_matrix *matrix;
    const float **vector;
    size_t offset;
} qw_slot;

typedef struct {
    qw_weights *weights;
    char prefix[24];
} lister;

static qw_slot *add_slot(lister *l, const char *name, qw_tensor_kind kind, size_t rows,
                         size_t cols) {
    QW_PUSH(&l->weights->slots, (qw_slot){.tensor = {.kind = kind, .rows = rows, .cols = cols}});
    qw_slot *slot = &l->weights->slots.items[l->weights->slots.count - 1];
    snprintf(slot->tensor.name, sizeof slot->tensor.name, "%s%s", l->prefix, name);
    l->weights->parameters += rows * cols;
    return slot;
}

static void add_matrix(lister *l, const char *name, size_t rows, size_t cols, qw_matrix *view) {
    add_slot(l, name, QW_TENSOR_MATRIX, rows, cols)->matrix = view;
}

static void add_norm(lister *l, const char *name, size_t size, const float **view) {
    bool offset = l->weights->shape.family == QW_FAMILY_QWEN;
    add_slot(l, name, offset ? QW_TENSOR_OFFSET_NORM : QW_TENSOR_NORM, 1, size)->vector = view;
}

static void list_attention(lister *l, const qw_shape *s, qw_attention_weights *w) {
    size_t kv = s->kv_heads * s->head_dim;
    add_matrix(l, "self_attn.q_proj.weight", s->heads * qw_shape_query_stride(s), s->hidden,
               &w->query);
    add_matrix(l, "self_attn.k_proj.weight", kv, s->hidden, &w->key);
    add_matrix(l, "self_attn.v_proj.weight", kv, s->hidden, &w->value);
    add_matrix(l, "self_attn.o_proj.weight", s->hidden, s->heads * s->head_dim, &w->out);
    if (s->family != QW_FAMILY_QWEN) return;
    add_norm(l, "self_attn.q_norm.weight", s->head_dim, &w->query_norm);
    add_norm(l, "self_attn.k_norm.weight", s->head_dim, &w->key_norm);
}

static void list_delta(lister *l, const qw_shape *s, qw_delta_weights *w) {
    size_t heads = s->value_heads;
    size_t channels = qw_shape_conv_channels(s);
    add_matrix(l, "linear_attn.in_proj_qkv.weight", channels, s->hidden, &w->qkv);
    add_matrix(l, "linear_attn.in_proj_z.weight", heads * QW_DELTA_DIM, s->hidden, &w->z);
    add_slot(l, "linear_attn.in_proj_a.weight", QW_TENSOR_GATES, heads, s->hidden)->matrix = &w->a;
    add_slot(l, "linear_attn.in_proj_b.weight", QW_TENSOR_GATES, heads, s->hidden)->matrix = &w->b;
    add_slot(l, "linear_attn.conv1d.weight", QW_TENSOR_CONV, channels, QW_CONV_WIDTH)->vector =
        &w->conv;
    add_slot(l, "linear_attn.A_log", QW_TENSOR_LOG_DECAY, 1, heads)->vector = &w->decay;
    add_slot(l, "linear_attn.dt_bias", QW_TENSOR_BIAS, 1, heads)->vector = &w->dt_bias;
    add_slot(l, "linear_attn.norm.weight", QW_TENSOR_NORM, 1, QW_DELTA_DIM)->vector = &w->norm;
    add_matrix(l, "linear_attn.out_proj.weight", s->hidden, heads * QW_DELTA_DIM, &w->out);
}

/* In the order of use, so that a decode step reads the block from front to back. */
static void list_tensors(qw_weights *w) {
    const qw_shape *s = &w->shape;
    lister l = {.weights = w};
    for (size_t i = 0; i < s->layers; i++) {
        qw_layer *layer = &w->layers[i];
        snprintf(l.prefix, sizeof l.prefix, "layers.%u.", (unsigned)i);
        add_norm(&l, "input_layernorm.weight", s->hidden, &layer->mixer_norm);
        if (s->attends[i])
            list_attention(&l, s, &layer->attention);
        else
            list_delta(&l, s, &layer->delta);
        add_norm(&l, "post_attention_layernorm.weight", s->hidden, &layer->ffn_norm);
        add_matrix(&l, "mlp.gate_proj.weight", s->ffn, s->hidden, &layer->gate);
        add_matrix(&l, "mlp.up_proj.weight", s->ffn, s->hidden, &layer->up);
        add_matrix(&l, "mlp.down_proj.weight", s->hidden, s->ffn, &layer->down);
    }
    l.prefix[0] = '\0';
    add_norm(&l, "norm.weight", s->hidden, &w->final_norm);
    if (!s->tied)
        add_slot(&l, "lm_head.weight", QW_TENSOR_HEAD, s->vocab, s->hidden)->matrix = &w->head;
    add_slot(&l, "embed_tokens.weight", QW_TENSOR_EMBEDDING, s->vocab, s->hidden)->matrix =
        &w->embedding;
}

static qw_format_id choose_format(const qw_weights *w, const qw_tensor *tensor) {
    if (w->quantize == QW_QUANTIZE_NONE) return tensor->stored;
    if (w->quantize == QW_QUANTIZE_8 || tensor->kind == QW_TENSOR_GATES) return QW_Q8;
    /* The head's errors reach the logits undiluted. */
    bool scores = tensor->kind == (w->shape.tied ? QW_TENSOR_EMBEDDING : QW_TENSOR_HEAD);
    return scores ? QW_Q6 : QW_Q4;
}

qw_status qw_weights_plan(const qw_shape *shape, qw_source *source, qw_quantize quantize,
                          qw_weights **out, qw_error *err) {
    *out = NULL;
    qw_weights *w = qw_alloc(1, sizeof *w);
    w->shape = *shape;
    w->layers = qw_alloc(shape->layers, sizeof *w->layers);
    list_tensors(w);
    bool large = w->parameters >= FOUR_BITS_FROM_PARAMETERS;
    w->quantize = quantize != QW_QUANTIZE_AUTO ? quantize : large ? QW_QUANTIZE_4 : QW_QUANTIZE_8;
    for (size_t i = 0; i < w->slots.count; i++) {
        qw_slot *slot = &w->slots.items[i];
        qw_tensor *tensor = &slot->tensor;
        qw_status st = source->find(source, tensor, err);
        if (st != QW_OK) {
            qw_weights_free(w);
            return st;
        }
        size_t bytes = tensor->rows * tensor->cols * sizeof(float);
        if (slot->matrix) {
            *slot->matrix = (qw_matrix){choose_format(w, tensor), tensor->rows, tensor->cols, NULL};
            bytes = qw_matrix_bytes(slot->matrix);
        }
        slot->offset = w->bytes;
        w->bytes += qw_round_up(bytes, ALIGNMENT);
    }
    *out = w;
    return QW_OK;
}

static qw_status load_vector(qw_source *source, const qw_tensor *tensor, float *out,
                             qw_error *err) {
    size_t count = tensor->rows * tensor->cols;
    float *raw = qw_alloc(count, sizeof *raw);
    qw_status st = source->read(source, tensor, 0, tensor->rows, raw, err);
    for (size_t i = 0; i < count && st == QW_OK; i++) {
        switch (tensor->kind) {
        case QW_TENSOR_OFFSET_NORM: out[i] = 1 + raw[i]; break;
        case QW_TENSOR_LOG_DECAY: out[i] = -expf(raw[i]); break;
        case QW_TENSOR_CONV:
            out[i % tensor->cols * tensor->rows + i / tensor->cols] = raw[i];
            break;
        default: out[i] = raw[i];
        }
    }
    free(raw);
    return st;
}

typedef struct {
    qw_source *source;
    const qw_slot *slot;
    uint8_t *packed;
    float *scratch; /* [thread][16][cols] */
    atomic_bool failed;
    qw_status status; /* With err, written by the first task that fails. */
    qw_error *err;
} packing;

static void pack_tile(void *context, size_t tile, size_t thread) {
    packing *p = context;
    if (atomic_load(&p->failed)) return;
    const qw_matrix *matrix = p->slot->matrix;
    float *values = p->scratch + thread * QW_TILE_ROWS * matrix->cols;
    size_t rows = qw_min(QW_TILE_ROWS, matrix->rows - tile * QW_TILE_ROWS);
    qw_error err;
    qw_status st =
        p->source->read(p->source, &p->slot->tensor, tile * QW_TILE_ROWS, rows, values, &err);
    if (st == QW_OK) {
        memset(values + rows * matrix->cols, 0,
               (QW_TILE_ROWS - rows) * matrix->cols * sizeof(float));
        qw_tile_pack(matrix->format, values, matrix->cols,
                     p->packed + tile * qw_matrix_tile_bytes(matrix));
    } else if (!atomic_exchange(&p->failed, true)) {
        p->status = st;
        *p->err = err;
    }
}

static qw_status load_matrix(qw_source *source, const qw_slot *slot, qw_pool *pool, uint8_t *packed,
                             qw_error *err) {
    packing p = {.source = source, .slot = slot, .packed = packed, .err = err};
    p.scratch = qw_alloc(qw_pool_threads(pool) * QW_TILE_ROWS * slot->tensor.cols, sizeof(float));
    qw_pool_run(pool, qw_matrix_tiles(slot->matrix), pack_tile, &p);
    free(p.scratch);
    return p.status;
}

qw_status qw_weights_load(qw_weights *weights, qw_source *source, qw_pool *pool,
                          qw_progress progress, qw_error *err) {
    QW_TRY(qw_pages_alloc(weights->bytes, &weights->block, err));
    for (size_t i = 0; i < weights->slots.count; i++) {
        const qw_slot *slot = &weights->slots.items[i];
        if (!qw_progress_report(progress, "loading", slot->offset, weights->bytes))
            return QW_FAIL(err, QW_CANCELLED, "loading was interrupted");
        void *data = (uint8_t *)weights->block.data + slot->offset;
        if (slot->matrix) {
            slot->matrix->data = data;
            QW_TRY(load_matrix(source, slot, pool, data, err));
        } else {
            *slot->vector = data;
            QW_TRY(load_vector(source, &slot->tensor, data, err));
        }
    }
    if (weights->shape.tied) weights->head = weights->embedding;
    qw_progress_report(progress, "loading", weights->bytes, weights->bytes);
    return QW_OK;
}

void qw_weights_free(qw_weights *weights) {
    if (!weights) return;
    qw_pages_free(&weights->block);
    free(weights->slots.items);
    free(weights->layers);
    free(weights);
}

const char *qw_quantize_name(qw_quantize quantize) {
    return quantize == QW_QUANTIZE_8 ? "8" : quantize == QW_QUANTIZE_4 ? "4" : "none";
}
