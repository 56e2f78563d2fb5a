/* weights.h: a model's tensors, packed once into one block, as typed views. */
#pragma once
#include "base/memory.h"
#include "base/pool.h"
#include "model/shape.h"
#include "model/source.h"

typedef enum {
    QW_QUANTIZE_AUTO, /* 8 bits below 3B parameters, else 4. */
    QW_QUANTIZE_NONE,
    QW_QUANTIZE_8,
    QW_QUANTIZE_4,
} qw_quantize;

/* Matrices are [out][in]. Every norm holds the factor itself, never an offset from 1. */
typedef struct {
    qw_matrix query, key, value, out;
    const float *query_norm, *key_norm; /* [head_dim]; NULL in the Llama family. */
} qw_attention_weights;

typedef struct {
    qw_matrix qkv, z, a, b, out;
    const float *conv;    /* [tap][channel], the oldest input's tap first. */
    const float *decay;   /* [value head]: -exp(A_log). */
    const float *dt_bias; /* [value head] */
    const float *norm;    /* [128] */
} qw_delta_weights;

typedef struct {
    const float *mixer_norm, *ffn_norm;
    qw_attention_weights attention; /* Where shape.attends says so; otherwise delta. */
    qw_delta_weights delta;
    qw_matrix gate, up, down;
} qw_layer;

typedef struct {
    qw_shape shape;
    qw_quantize quantize; /* Never AUTO. */
    size_t parameters, bytes;
    qw_matrix embedding, head;
    const float *final_norm;
    qw_layer *layers;

    QW_ARRAY(struct qw_slot) slots; /* Private. */
    qw_pages block;
} qw_weights;

/* Checks every tensor and works out `bytes`, without reading or allocating anything large. */
QW_MUST_USE qw_status qw_weights_plan(const qw_shape *shape, qw_source *source,
                                      qw_quantize quantize, qw_weights **out, qw_error *err);

/* Reads and packs the planned tensors. The views are valid afterwards, without the source. */
QW_MUST_USE qw_status qw_weights_load(qw_weights *weights, qw_source *source, qw_pool *pool,
                                      qw_progress progress, qw_error *err);
void qw_weights_free(qw_weights *weights); /* Accepts NULL. */

/* "none", "8" or "4". */
const char *qw_quantize_name(qw_quantize quantize);
