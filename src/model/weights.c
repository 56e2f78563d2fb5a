/* Lists the tensors of a shape, and plans their layouts and offsets. load.c fills them. */
#include "model/weights.h"

#include <stdio.h>
#include <stdlib.h>

enum { ALIGNMENT = 256 };

#define FINAL_GATE "hyper_connection_mixer"

typedef struct {
    qw_weights *weights;
    char prefix[48];
} lister;

static qw_slot *add_slot(lister *l, const char *name, qw_tensor_kind kind, size_t rows,
                         size_t cols) {
    QW_PUSH(&l->weights->slots, (qw_slot){.tensor = {.kind = kind, .rows = rows, .cols = cols}});
    qw_slot *slot = &l->weights->slots.items[l->weights->slots.count - 1];
    snprintf(slot->tensor.name, sizeof slot->tensor.name, "%s%.47s", l->prefix, name);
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

static void add_gates(lister *l, const char *name, size_t rows, size_t cols, qw_matrix *view) {
    add_slot(l, name, QW_TENSOR_GATES, rows, cols)->matrix = view;
}

/* A norm of the residual, under `name`; or with streams, the norm and gate of `module`. */
static void list_residual_norm(lister *l, const char *name, const char *module, const float **norm,
                               qw_stream_gate *gate) {
    const qw_shape *s = &l->weights->shape;
    size_t width = qw_shape_residual_width(s);
    if (!s->stream_rank) {
        add_norm(l, name, width, norm);
        return;
    }
    lister inner = {l->weights};
    snprintf(inner.prefix, sizeof inner.prefix, "%.20s%.24s.", l->prefix, module);
    add_norm(&inner, "hc_norm.weight", width, norm);
    add_gates(&inner, "input_mix_weight_down.weight", s->stream_rank, width, &gate->down);
    if (strcmp(module, FINAL_GATE) != 0)
        add_slot(&inner, "block_inject_weight.weight", QW_TENSOR_ROUTER, QW_STREAMS, width)
            ->matrix = &gate->inject;
    add_gates(&inner, "input_mix_weight_up.weight", width, s->stream_rank, &gate->up);
}

static void list_ngram(lister *l, const qw_shape *s, qw_ngram_weights *w) {
    size_t width = qw_shape_residual_width(s);
    size_t embedding = QW_NGRAM_HEADS * s->ngram.width;
    add_matrix(l, "ple.key_proj.weight", width, embedding, &w->key);
    add_matrix(l, "ple.value_proj.weight", s->hidden, embedding, &w->value);
    add_norm(l, "ple.norm_key.weight", width, &w->key_norm);
    add_norm(l, "ple.norm_query.weight", width, &w->query_norm);
    add_norm(l, "ple.norm_conv.weight", width, &w->conv_norm);
    add_slot(l, "ple.conv1d.weight", QW_TENSOR_CONV, width, QW_CONV_WIDTH)->vector = &w->conv;
}

static void list_indexer(lister *l, const qw_shape *s, qw_attention_weights *w) {
    add_gates(l, "self_attn.indexer.q_proj.weight", (size_t)QW_INDEX_HEADS * QW_INDEX_DIM,
              s->hidden, &w->index_query);
    add_gates(l, "self_attn.indexer.k_proj.weight", QW_INDEX_DIM, s->hidden, &w->index_key);
    add_norm(l, "self_attn.indexer.q_layernorm.weight", QW_INDEX_DIM, &w->index_query_norm);
    add_norm(l, "self_attn.indexer.k_layernorm.weight", QW_INDEX_DIM, &w->index_key_norm);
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
    if (s->index_budget) list_indexer(l, s, w);
}

static void list_delta(lister *l, const qw_shape *s, qw_delta_weights *w) {
    size_t heads = s->value_heads;
    size_t channels = qw_shape_conv_channels(s);
    add_matrix(l, "linear_attn.in_proj_qkv.weight", channels, s->hidden, &w->qkv);
    add_matrix(l, "linear_attn.in_proj_z.weight", heads * QW_DELTA_DIM, s->hidden, &w->z);
    add_gates(l, "linear_attn.in_proj_a.weight", heads, s->hidden, &w->a);
    add_gates(l, "linear_attn.in_proj_b.weight", heads, s->hidden, &w->b);
    add_slot(l, "linear_attn.conv1d.weight", QW_TENSOR_CONV, channels, QW_CONV_WIDTH)->vector =
        &w->conv;
    add_slot(l, "linear_attn.A_log", QW_TENSOR_LOG_DECAY, 1, heads)->vector = &w->decay;
    add_slot(l, "linear_attn.dt_bias", QW_TENSOR_BIAS, 1, heads)->vector = &w->dt_bias;
    add_slot(l, "linear_attn.norm.weight", QW_TENSOR_NORM, 1, QW_DELTA_DIM)->vector = &w->norm;
    add_matrix(l, "linear_attn.out_proj.weight", s->hidden, heads * QW_DELTA_DIM, &w->out);
}

static void add_experts(lister *l, const char *name, size_t rows, size_t cols, qw_matrix *view) {
    size_t experts = l->weights->shape.experts;
    qw_slot *slot = add_slot(l, name, QW_TENSOR_MATRIX, experts * rows, cols);
    slot->tensor.experts = experts;
    slot->matrix = view;
}

static void list_dense(lister *l, const qw_shape *s, qw_layer *layer) {
    add_matrix(l, "mlp.gate_proj.weight", s->ffn, s->hidden, &layer->gate);
    add_matrix(l, "mlp.up_proj.weight", s->ffn, s->hidden, &layer->up);
    add_matrix(l, "mlp.down_proj.weight", s->hidden, s->ffn, &layer->down);
}

static void list_moe(lister *l, const qw_shape *s, qw_layer *layer) {
    qw_expert_weights *w = &layer->experts;
    add_matrix(l, "mlp.shared_expert.gate_proj.weight", s->ffn, s->hidden, &layer->gate);
    add_matrix(l, "mlp.shared_expert.up_proj.weight", s->ffn, s->hidden, &layer->up);
    add_slot(l, "mlp.gate.weight", QW_TENSOR_ROUTER, s->experts, s->hidden)->matrix = &w->router;
    add_slot(l, "mlp.shared_expert_gate.weight", QW_TENSOR_ROUTER, 1, s->hidden)->matrix =
        &w->shared_gate;
    add_matrix(l, "mlp.shared_expert.down_proj.weight", s->hidden, s->ffn, &layer->down);
    add_experts(l, "mlp.experts.gate_proj.weight", s->expert_ffn, s->hidden, &w->gate);
    add_experts(l, "mlp.experts.up_proj.weight", s->expert_ffn, s->hidden, &w->up);
    add_experts(l, "mlp.experts.down_proj.weight", s->hidden, s->expert_ffn, &w->down);
}

static void list_layer(lister *l, bool attends, qw_layer *layer) {
    const qw_shape *s = &l->weights->shape;
    list_residual_norm(l, "input_layernorm.weight", "attn_hyper_connection", &layer->mixer_norm,
                       &layer->mixer_gate);
    if (attends)
        list_attention(l, s, &layer->attention);
    else
        list_delta(l, s, &layer->delta);
    list_residual_norm(l, "post_attention_layernorm.weight", "mlp_hyper_connection",
                       &layer->ffn_norm, &layer->ffn_gate);
    (s->experts ? list_moe : list_dense)(l, s, layer);
}

static void list_mtp(qw_weights *w) {
    size_t hidden = w->shape.hidden;
    lister l = {w, QW_MTP_PREFIX};
    if (w->shape.stream_rank) {
        add_matrix(&l, "fc_embedding.weight", hidden, hidden, &w->mtp.join_embedding);
        add_matrix(&l, "fc_hidden.weight", hidden, hidden, &w->mtp.join_stream);
    } else {
        add_matrix(&l, "fc.weight", hidden, 2 * hidden, &w->mtp.join);
    }
    add_norm(&l, "pre_fc_norm_embedding.weight", hidden, &w->mtp.embedding_norm);
    add_norm(&l, "pre_fc_norm_hidden.weight", qw_shape_residual_width(&w->shape),
             &w->mtp.hidden_norm);
    list_residual_norm(&l, "norm.weight", FINAL_GATE, &w->mtp.final_norm, &w->mtp.final_gate);
    list_layer(&(lister){w, QW_MTP_PREFIX "layers.0."}, true, &w->mtp.layer);
}

/* In the order of use, so that a decode step reads the block from front to back. */
static void list_tensors(qw_weights *w) {
    const qw_shape *s = &w->shape;
    lister l = {.weights = w};
    for (size_t i = 0; i < s->layers; i++) {
        snprintf(l.prefix, sizeof l.prefix, "layers.%u.", (unsigned)i);
        if (s->ngram.width && i == s->ngram.layer) list_ngram(&l, s, &w->ngram);
        list_layer(&l, s->attends[i], &w->layers[i]);
    }
    l.prefix[0] = '\0';
    list_residual_norm(&l, "norm.weight", FINAL_GATE, &w->final_norm, &w->final_gate);
    if (!s->tied)
        add_slot(&l, "lm_head.weight", QW_TENSOR_HEAD, s->vocab, s->hidden)->matrix = &w->head;
    add_slot(&l, "embed_tokens.weight", QW_TENSOR_EMBEDDING, s->vocab, s->hidden)->matrix =
        &w->embedding;
}

static qw_layout choose_layout(const qw_weights *w, const qw_tensor *tensor) {
    /* Rounding a router would change which experts run. */
    if (w->quantize == QW_QUANTIZE_NONE || qw_coding_is_integer(tensor->stored.coding) ||
        tensor->kind == QW_TENSOR_ROUTER)
        return tensor->stored;
    if (w->quantize == QW_QUANTIZE_8 || tensor->kind == QW_TENSOR_GATES)
        return qw_plain_layout(QW_INT8);
    /* The output head's rounding errors go straight into the logits, so it gets more bits. */
    bool scores = tensor->kind == (w->shape.tied ? QW_TENSOR_EMBEDDING : QW_TENSOR_HEAD);
    return qw_plain_layout(scores ? QW_INT6 : QW_INT4);
}

static qw_status find_tensors(qw_weights *w, qw_source *source, qw_quantize quantize,
                              qw_error *err) {
    bool fp8 = false;
    for (size_t i = 0; i < w->slots.count; i++) {
        qw_tensor *tensor = &w->slots.items[i].tensor;
        QW_TRY(source->find(source, tensor, err));
        w->prequantized |= qw_coding_is_integer(tensor->stored.coding);
        fp8 |= tensor->stored.coding == QW_FP8;
    }
    if (w->prequantized || (fp8 && quantize == QW_QUANTIZE_AUTO))
        w->quantize = QW_QUANTIZE_NONE;
    else if (quantize == QW_QUANTIZE_AUTO)
        w->quantize = QW_QUANTIZE_8;
    else
        w->quantize = quantize;
    return QW_OK;
}

size_t qw_slot_bytes(const qw_slot *slot) {
    if (slot->matrix) return qw_matrix_bytes(slot->matrix);
    return slot->tensor.rows * slot->tensor.cols * sizeof(float);
}

static void append_slot(qw_weights *w, qw_slot *slot) {
    slot->offset = w->bytes;
    w->bytes += qw_round_up(qw_slot_bytes(slot), ALIGNMENT);
}

static void place_slot(qw_weights *w, qw_slot *slot) {
    const qw_tensor *tensor = &slot->tensor;
    if (slot->matrix)
        *slot->matrix = (qw_matrix){choose_layout(w, tensor), tensor->rows, tensor->cols, NULL};
    append_slot(w, slot);
    size_t bytes = qw_slot_bytes(slot);
    if (tensor->experts)
        w->decode_bytes += bytes / tensor->experts * w->shape.active_experts;
    else if (tensor->kind != QW_TENSOR_EMBEDDING || w->shape.tied)
        w->decode_bytes += bytes;
}

qw_status qw_weights_plan(const qw_shape *shape, qw_source *source, qw_quantize quantize,
                          qw_weights **out, qw_error *err) {
    *out = NULL;
    qw_weights *w = qw_alloc(1, sizeof *w);
    w->shape = *shape;
    w->layers = qw_alloc(shape->layers, sizeof *w->layers);
    list_tensors(w);
    qw_status st = find_tensors(w, source, quantize, err);
    if (st == QW_OK && shape->ngram.width)
        st = source->open_table(source, &shape->ngram, &w->table, err);
    if (st != QW_OK) {
        qw_weights_free(w);
        return st;
    }
    for (size_t i = 0; i < w->slots.count; i++) place_slot(w, &w->slots.items[i]);
    *out = w;
    return QW_OK;
}

qw_status qw_weights_plan_mtp(qw_weights *w, qw_source *source, qw_error *err) {
    qw_weights before = *w;
    list_mtp(w);
    w->parameters = before.parameters;
    for (size_t i = before.slots.count; i < w->slots.count; i++) {
        qw_status st = source->find(source, &w->slots.items[i].tensor, err);
        if (st == QW_OK) continue;
        w->slots.count = before.slots.count;
        return i == before.slots.count && st == QW_CORRUPT ? QW_NOT_FOUND : st;
    }
    for (size_t i = before.slots.count; i < w->slots.count; i++) place_slot(w, &w->slots.items[i]);
    w->decode_bytes = before.decode_bytes;
    w->has_mtp = true;
    return QW_OK;
}

qw_ffn_matrices qw_weights_offloadable(const qw_weights *w, size_t layer) {
    const qw_layer *l = layer < w->shape.layers ? &w->layers[layer] : &w->mtp.layer;
    if (!w->shape.experts) return (qw_ffn_matrices){{l->gate, l->up, l->down}};
    return (qw_ffn_matrices){{l->experts.gate, l->experts.up, l->experts.down}};
}

static bool stays_on_host(const qw_weights *w, const qw_slot *slot) {
    if (w->shape.experts) return slot->tensor.experts > 0;
    for (const qw_layer *l = w->layers; l < w->layers + w->host_layers; l++)
        if (slot->matrix == &l->gate || slot->matrix == &l->up || slot->matrix == &l->down)
            return true;
    return false;
}

void qw_weights_keep_on_host(qw_weights *w, size_t layers) {
    w->host_layers =
        w->shape.experts ? w->shape.layers + w->has_mtp : qw_min(layers, w->shape.layers);
    w->bytes = 0;
    for (size_t i = 0; i < w->slots.count; i++)
        if (!stays_on_host(w, &w->slots.items[i])) append_slot(w, &w->slots.items[i]);
    size_t arena_bytes = w->bytes;
    for (size_t i = 0; i < w->slots.count; i++)
        if (stays_on_host(w, &w->slots.items[i])) append_slot(w, &w->slots.items[i]);
    w->host_bytes = w->bytes - arena_bytes;
}

void qw_weights_free(qw_weights *weights) {
    if (!weights) return;
    if (weights->table) weights->table->close(weights->table);
    qw_pages_free(&weights->block);
    free(weights->slots.items);
    free(weights->layers);
    free(weights);
}

const char *qw_quantize_name(qw_quantize quantize) {
    return quantize == QW_QUANTIZE_8 ? "8" : quantize == QW_QUANTIZE_4 ? "4" : "none";
}
