/* source.h: where a model's tensors come from. There is one implementation per kind of file, and
 * one for random weights. Names and values follow Hugging Face's conventions. */
#pragma once
#include <string.h>

#include "base/error.h"
#include "base/hash.h"
#include "model/matrix.h"
#include "model/ngram.h"

typedef enum {
    QW_TENSOR_MATRIX,
    QW_TENSOR_GATES,  /* Small, and sensitive to rounding: DeltaNet's decay and write strength,
                         and Qwen4's stream gates and indexer. */
    QW_TENSOR_ROUTER, /* Also the shared expert's gate, and the streams' shares. */
    QW_TENSOR_EMBEDDING,
    QW_TENSOR_HEAD,
    /* The rest are vectors, which are held as floats. */
    QW_TENSOR_NORM,        /* Scales by w. */
    QW_TENSOR_OFFSET_NORM, /* Scales by 1 + w. */
    QW_TENSOR_CONV,
    QW_TENSOR_LOG_DECAY,
    QW_TENSOR_BIAS,
} qw_tensor_kind;

/* Starts the names of the multi-token prediction (MTP) layer's tensors. The digest leaves them out.
 */
#define QW_MTP_PREFIX "mtp."

typedef struct {
    char name[96]; /* Without the file's prefix: "layers.0.mlp.up_proj.weight". */
    qw_tensor_kind kind;
    size_t rows, cols;
    /* If not 0, the rows are this many experts' matrices, one after another and each of whole
     * tiles, under a name such as "layers.0.mlp.experts.up_proj.weight". */
    size_t experts;

    /* Set by find. */
    qw_layout stored; /* The layout that holds the file's values unchanged. */
    bool converted;   /* The file holds 1 + w for an offset norm, or -exp(w) for a log decay. */
    const struct qw_tensor_place *place; /* For the source's own use. */
} qw_tensor;

static inline bool qw_tensor_is_matrix(const qw_tensor *tensor) {
    return tensor->kind < QW_TENSOR_NORM;
}

static inline bool qw_tensor_is_mtp(const qw_tensor *tensor) {
    return strncmp(tensor->name, QW_MTP_PREFIX, strlen(QW_MTP_PREFIX)) == 0;
}

typedef struct qw_source qw_source;
struct qw_source {
    /* Checks that the tensor is there with this shape. Reads nothing large. */
    qw_status (*find)(qw_source *source, qw_tensor *tensor, qw_error *err);
    /* Optional. Says which rows of a matrix are read next, for a source that must read in bulk. */
    qw_status (*begin_rows)(qw_source *source, const qw_tensor *tensor, size_t first_row,
                            size_t rows, qw_error *err);
    /* For an unscaled tensor: fills out[rows][cols] with finite values. A vector is read whole, and
     * a matrix a tile at a time. Thread-safe. */
    qw_status (*read)(qw_source *source, const qw_tensor *tensor, size_t first_row, size_t rows,
                      float *out, qw_error *err);
    /* For a scaled matrix: writes every byte of one tile in the stored layout, with finite scales.
     * `scratch` has 64 bytes per column. Thread-safe. */
    qw_status (*read_tile)(qw_source *source, const qw_tensor *tensor, size_t tile, uint8_t *out,
                           void *scratch, qw_error *err);
    /* For a model with an n-gram table. Reads nothing large. */
    qw_status (*open_table)(qw_source *source, const qw_ngram_shape *shape, qw_table **out,
                            qw_error *err);
    /* A hash of the contents of all tensors but that table. Valid after each row was read exactly
     * once. */
    qw_digest (*digest)(qw_source *source);
    void (*close)(qw_source *source);
};
