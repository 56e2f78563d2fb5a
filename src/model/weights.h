/* weights.h: a model's tensors, packed once into one block, as typed views. */
#pragma once
#include "base/memory.h"
#include "base/pool.h"
#include "model/shape.h"
#include "model/source.h"

typedef enum {
    QW_QUANTIZE_AUTO, /* A quantised file stays as it is; any other gets 8 bits. */
    QW_QUANTIZE_NONE,
    QW_QUANTIZE_8,
    QW_QUANTIZE_4,
} qw_quantize;

/* Matrices are [out][in]. A norm holds its full factor: 1 + w where Qwen stores w. */
typedef struct {
    qw_matrix query, key, value, out;
    const float *query_norm, *key_norm;             /* [head_dim]; NULL in the Llama family. */
    qw_matrix index_query, index_key;               /* The indexer's, if there is one. */
    const float *index_query_norm, *index_key_norm; /* [128] */
} qw_attention_weights;

typedef struct {
    qw_matrix qkv, z, a, b, out;
    const float *conv;    /* [tap][channel], the oldest input's tap first. */
    const float *decay;   /* [value head]: -exp(A_log). */
    const float *dt_bias; /* [value head] */
    const float *norm;    /* [128] */
} qw_delta_weights;

/* The experts' matrices are stacked: expert e starts at row e * (rows / experts). */
typedef struct {
    qw_matrix router;      /* [expert][hidden] */
    qw_matrix shared_gate; /* [1][hidden] */
    qw_matrix gate, up, down;
} qw_expert_weights;

/* With streams, each norm of the residual has a weight for every stream, and is followed by a gate.
 * That mixes the streams into a block's input, and gives each its share of the block's output. */
typedef struct {
    qw_matrix down, up;
    qw_matrix inject; /* [stream][residual]. The last gate has none. */
} qw_stream_gate;

/* Turns a token's rows of the n-gram table into an update of the streams. */
typedef struct {
    qw_matrix key, value;
    const float *key_norm, *query_norm, *conv_norm; /* [stream][hidden] */
    const float *conv;                              /* [tap][stream][hidden] */
} qw_ngram_weights;

typedef struct {
    const float *mixer_norm, *ffn_norm;
    qw_stream_gate mixer_gate, ffn_gate;
    qw_attention_weights attention; /* Where shape.attends says so; otherwise delta. */
    qw_delta_weights delta;
    qw_matrix gate, up, down; /* The dense FFN, or the shared expert. */
    qw_expert_weights experts;
} qw_layer;

/* The multi-token prediction (MTP) layer. It is always an attention layer. */
typedef struct {
    const float *embedding_norm, *hidden_norm, *final_norm;
    qw_matrix join; /* [hidden][embedding, then hidden] */
    /* With streams, its halves stand in its place: the second multiplies each stream. */
    qw_matrix join_embedding, join_stream;
    qw_stream_gate final_gate;
    qw_layer layer;
} qw_mtp_weights;

/* A tensor, the field of qw_weights that refers to it, and its offset in the block. */
typedef struct {
    qw_tensor tensor;
    qw_matrix *matrix;
    const float **vector;
    size_t offset;
} qw_slot;

size_t qw_slot_bytes(const qw_slot *slot);

typedef struct {
    qw_shape shape;
    qw_quantize quantize; /* Never AUTO. */
    bool prequantized;    /* Some tensors are integers in the file, and stay as they are. */
    size_t parameters, bytes;
    size_t host_bytes;   /* The last of `bytes`, which stay out of an arena. */
    size_t host_layers;  /* Those are the offloadable matrices of this many layers. */
    size_t decode_bytes; /* The bytes that decoding one token reads. */
    qw_matrix embedding, head;
    const float *final_norm;
    qw_stream_gate final_gate;
    qw_layer *layers;
    qw_ngram_weights ngram;
    qw_table *table; /* NULL if there is none. It is no part of `bytes`. */
    bool has_mtp;
    qw_mtp_weights mtp;

    QW_ARRAY(qw_slot) slots;
    qw_pages block;
} qw_weights;

/* Checks every tensor and works out `bytes`, without reading or allocating anything large. */
QW_MUST_USE qw_status qw_weights_plan(const qw_shape *shape, qw_source *source,
                                      qw_quantize quantize, qw_weights **out, qw_error *err);

/* Adds the MTP layer to a plan. A failure leaves the plan as it was. QW_NOT_FOUND
 * if the source has none. */
QW_MUST_USE qw_status qw_weights_plan_mtp(qw_weights *weights, qw_source *source, qw_error *err);

enum { QW_FFN_GATE, QW_FFN_UP, QW_FFN_DOWN, QW_FFN_MATRICES };

typedef struct {
    qw_matrix of[QW_FFN_MATRICES];
} qw_ffn_matrices;

/* A layer's routed experts, or in a dense model its FFN. The MTP layer comes after the last. */
qw_ffn_matrices qw_weights_offloadable(const qw_weights *weights, size_t layer);

/* Moves those of the first `layers` to the end of a finished plan, and makes them its `host_bytes`.
 * Experts go from every layer, the MTP layer too. */
void qw_weights_keep_on_host(qw_weights *weights, size_t layers);

static inline size_t qw_weights_arena_bytes(const qw_weights *weights) {
    return weights->bytes - weights->host_bytes;
}

/* Memory for the weights that the host cannot address, such as a GPU's. It is filled a piece at a
 * time, so the host never holds the model. */
typedef struct qw_weight_arena qw_weight_arena;
struct qw_weight_arena {
    /* Of qw_weights_arena_bytes, aligned to 256. NULL if the arena keeps them in a form of its own:
     * the views then hold no data. Pieces come in order, and are whole tiles or a whole vector. */
    const uint8_t *base;
    /* QW_PIECE_BYTES of host memory for the next piece. */
    void *(*stage)(qw_weight_arena *arena);
    /* Starts to copy that piece to base + offset. */
    qw_status (*send)(qw_weight_arena *arena, size_t offset, size_t bytes, qw_error *err);
    /* For weights with `host_bytes`: allocates that much memory, which the device can read. */
    qw_status (*open_host_part)(qw_weight_arena *arena, uint8_t **out, qw_error *err);
};

#define QW_PIECE_BYTES (64 * QW_MIB) /* Holds one F32 tile of QW_MAX_WIDTH columns. */

/* Reads and packs the planned tensors into `arena`, or with NULL into a block of their own. The
 * views are valid afterwards, without the source. */
QW_MUST_USE qw_status qw_weights_load(qw_weights *weights, qw_source *source,
                                      qw_weight_arena *arena, qw_pool *pool, qw_progress progress,
                                      qw_error *err);
void qw_weights_free(qw_weights *weights); /* Accepts NULL. */

/* "none", "8" or "4". */
const char *qw_quantize_name(qw_quantize quantize);
