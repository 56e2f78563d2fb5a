/* source.h: where a model's tensors come from. There is one implementation per kind of file, and
 * one for random weights. Values follow Hugging Face's conventions. */
#pragma once
#include "base/error.h"
#include "base/hash.h"
#include "model/matrix.h"

typedef enum {
    QW_TENSOR_MATRIX,
    QW_TENSOR_GATES, /* DeltaNet's decay and write-strength projections: tiny and sensitive. */
    QW_TENSOR_EMBEDDING,
    QW_TENSOR_HEAD,
    QW_TENSOR_NORM,        /* Scales by w. */
    QW_TENSOR_OFFSET_NORM, /* Scales by 1 + w. */
    QW_TENSOR_CONV,
    QW_TENSOR_LOG_DECAY,
    QW_TENSOR_BIAS,
} qw_tensor_kind;

typedef struct {
    char name[64]; /* Without the file's prefix: "layers.0.mlp.up_proj.weight". */
    qw_tensor_kind kind;
    size_t rows, cols;

    /* Set by find. */
    qw_format_id stored;
    size_t file, offset;
} qw_tensor;

typedef struct qw_source qw_source;
struct qw_source {
    /* Checks that the tensor is there with this shape. Reads nothing large. */
    qw_status (*find)(qw_source *source, qw_tensor *tensor, qw_error *err);
    /* Fills out[rows][cols] with finite values. Thread-safe. */
    qw_status (*read)(qw_source *source, const qw_tensor *tensor, size_t first_row, size_t rows,
                      float *out, qw_error *err);
    /* Stands for the contents of all tensors, once each row was read exactly once. */
    qw_digest (*digest)(qw_source *source);
    void (*close)(qw_source *source);
};
