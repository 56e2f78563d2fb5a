/* shape.h: a model's dimensions, and the sizes that follow from them. */
#pragma once
#include "model/ngram.h"

enum {
    QW_MAX_LAYERS = 1024,
    QW_MAX_HEAD_DIM = 256,
    QW_MAX_EXPERTS = 512,
    QW_MAX_ACTIVE_EXPERTS = 15,
    QW_DELTA_DIM = 128, /* Of a DeltaNet key and of a value. */
    QW_CONV_WIDTH = 4,
    QW_CONV_HISTORY = QW_CONV_WIDTH - 1,
    QW_STREAMS = 4,
    QW_INDEX_HEADS = 4, /* The indexer's query heads, which share one key. */
    QW_INDEX_DIM = 128,
    QW_INDEX_BLOCK = 4, /* Tokens that are chosen together. */
    QW_MAX_STREAM_RANK = 512,
    QW_MAX_INDEX_BUDGET = 1024,
    QW_MAX_INDEXED_GROUP = 16, /* Query heads per KV head, with an indexer. */
};

/* Far beyond any released model, and small enough that no product of sizes overflows. */
#define QW_MAX_WIDTH ((size_t)1 << 20)
#define QW_MAX_VOCAB ((size_t)1 << 22)
#define QW_MAX_CONTEXT ((size_t)1 << 30)
enum { QW_MAX_HEADS = 1024, QW_MAX_YARN_FACTOR = 128 };

typedef enum {
    QW_FAMILY_QWEN,  /* Gated attention with query and key norms; DeltaNet in between. */
    QW_FAMILY_LLAMA, /* Plain attention in every layer. */
} qw_family;

/* YaRN extends the context by slowing the rotary pairs that turn only a few times within the one
 * that the model was trained on. A field of 0 takes its usual value. */
typedef struct {
    float factor; /* 0 or 1: off. */
    size_t trained_context;
    /* A pair with more turns than beta_fast keeps its speed, and one with fewer than beta_slow is
     * slowed by the whole factor. */
    float beta_fast, beta_slow;
    float gain;      /* Multiplies the rotary dimensions of queries and keys. */
    bool fractional; /* The ramp between those pairs need not start and end at whole ones. */
} qw_yarn;

typedef struct {
    qw_family family;
    size_t layers, hidden, vocab, context;
    size_t ffn; /* The width of the dense FFN, or of the shared expert. */
    size_t experts, active_experts, expert_ffn; /* The routed ones; 0 in a dense model. */
    size_t heads, kv_heads, head_dim, rotary_dim;
    size_t key_heads, value_heads; /* DeltaNet's. */
    /* Value head n reads key head n % key_heads, as in GGUF. Otherwise it is Hugging Face's
     * n / (value_heads / key_heads). */
    bool cycles_key_heads;
    float norm_eps, rope_theta;
    qw_yarn yarn;                /* All 0 if it is off, and otherwise complete. */
    float ramp_start, ramp_end;  /* YaRN's, in rotary pairs. */
    bool quantized_kv;           /* KV has 8 bits: see backend/kv_cell.h. No file sets it. */
    bool tied;                   /* The embedding is also the output head. */
    bool attends[QW_MAX_LAYERS]; /* Per layer: attention, or else DeltaNet. */

    /* Qwen4's parts, which are 0 in other models. */
    /* The residual is QW_STREAMS streams, and a gate of this rank mixes each block's input. */
    size_t stream_rank;
    /* A token attends to this many blocks, which an indexer picks, and to the open block. */
    size_t index_budget;
    bool sigmoid_output_gate; /* DeltaNet's; otherwise it is SiLU. */
    qw_ngram_shape ngram;
} qw_shape;

/* Gives attention to the last of every `period` layers. */
void qw_shape_set_period(qw_shape *shape, size_t period);

/* Turns YaRN on or off, and sets the context to match. Call it once the rest is set. The gain needs
 * no kernel: loading multiplies the query and key norms by it. */
QW_MUST_USE qw_status qw_shape_set_yarn(qw_shape *shape, qw_yarn yarn, qw_error *err);

/* Files count the budget in tokens. */
QW_MUST_USE qw_status qw_shape_set_index_budget(qw_shape *shape, size_t tokens, qw_error *err);

/* What YaRN multiplies a rotary pair's frequency by: exactly 1 if it is off. */
double qw_shape_rope_stretch(const qw_shape *shape, size_t pair);

/* In radians per position, with that stretch. */
double qw_shape_rope_freq(const qw_shape *shape, size_t pair);

/* Refuses dimensions that contradict each other or that the kernels do not support. */
QW_MUST_USE qw_status qw_shape_check(const qw_shape *shape, qw_error *err);

size_t qw_shape_attention_layers(const qw_shape *shape);
size_t qw_shape_delta_layers(const qw_shape *shape);

/* Floats per head in the query projection: the query, then its gate if the family has one. */
static inline size_t qw_shape_query_stride(const qw_shape *shape) {
    return shape->head_dim * (shape->family == QW_FAMILY_QWEN ? 2 : 1);
}

/* Floats per token in the residual. */
static inline size_t qw_shape_residual_width(const qw_shape *shape) {
    return shape->hidden * (shape->stream_rank ? QW_STREAMS : 1);
}

/* The most rows that a token attends to, with an indexer. */
static inline size_t qw_shape_indexed_rows(const qw_shape *shape) {
    return (shape->index_budget + 1) * QW_INDEX_BLOCK - 1;
}

static inline size_t qw_shape_attended_rows(const qw_shape *shape, size_t rows) {
    return shape->index_budget ? qw_min(rows, qw_shape_indexed_rows(shape)) : rows;
}

/* DeltaNet's convolved channels: [queries | keys | values]. */
static inline size_t qw_shape_conv_channels(const qw_shape *shape) {
    return (2 * shape->key_heads + shape->value_heads) * QW_DELTA_DIM;
}

/* The key head that a value head of DeltaNet reads. */
static inline size_t qw_shape_key_head(const qw_shape *shape, size_t value_head) {
    return shape->cycles_key_heads ? value_head % shape->key_heads
                                   : value_head * shape->key_heads / shape->value_heads;
}

enum { QW_KV_SCALES = 8 };

/* The size of one head's key or value, in units of two bytes. */
static inline size_t qw_shape_cell_halves(const qw_shape *shape) {
    return shape->quantized_kv ? shape->head_dim / 2 + QW_KV_SCALES : shape->head_dim;
}

/* One token's keys and values, as backend.h exports them: in one layer, and in all but the MTP
 * layer. */
static inline size_t qw_shape_layer_row_bytes(const qw_shape *shape) {
    return 2 * shape->kv_heads * qw_shape_cell_halves(shape) * sizeof(uint16_t);
}

size_t qw_shape_kv_row_bytes(const qw_shape *shape);

/* One token's keys for the indexers of all layers. */
size_t qw_shape_index_row_bytes(const qw_shape *shape);

/* What attention and any indexers read for a token that follows `rows` others. */
size_t qw_shape_attended_bytes(const qw_shape *shape, size_t rows);

/* The recurrent state of one DeltaNet layer, and of all of them. */
size_t qw_shape_layer_state_bytes(const qw_shape *shape);
size_t qw_shape_state_bytes(const qw_shape *shape);
