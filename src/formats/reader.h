/* reader.h: the part of a source that all kinds of file share. A format supplies `find`, which says
 * where a tensor's rows lie; reading, repacking and the digest are done here. Files are read and
 * never mapped, so that the weights are resident only once. */
#pragma once
#include <stdatomic.h>

#include "formats/catalog.h"
#include "formats/gguf_types.h"
#include "model/shape.h"
#include "model/source.h"

/* One matrix: a whole tensor, or one expert's share. */
typedef struct {
    qw_file_place values;
    qw_file_place scales, offsets; /* MLX has both, and FP8 the first. */
    qw_coding scale_type;          /* FP8's. */
    size_t first_row;              /* Where another projection is stored before it. */
} qw_matrix_place;

typedef struct qw_tensor_place {
    const qw_gguf_type *blocks; /* Or NULL, in safetensors. */
    /* If not 0: the size of heads whose two halves have their rows in turns. */
    size_t interleaved_head;
    qw_matrix_place matrices[]; /* One per expert, or just one. */
} qw_tensor_place;

typedef struct {
    qw_source base;
    qw_catalog catalog;
    qw_shape shape;   /* GGUF's. */
    bool whole_norms; /* An offset norm holds 1 + w. */
    QW_ARRAY(void *) places;
    /* A sum of checksums of rows or tiles, so that it depends on neither shards nor read order. */
    _Atomic uint64_t digest[2];
} qw_reader;

/* Release it with base.close. */
qw_reader *qw_reader_create(qw_status (*find)(qw_source *, qw_tensor *, qw_error *));

/* Gives the tensor a zeroed place, for `find` to fill. The reader owns it. */
qw_tensor_place *qw_reader_place(qw_reader *reader, qw_tensor *tensor);

static inline size_t qw_tensor_matrices(const qw_tensor *tensor) {
    return qw_max(tensor->experts, 1);
}

static inline size_t qw_tensor_matrix_rows(const qw_tensor *tensor) {
    return tensor->rows / qw_tensor_matrices(tensor);
}
