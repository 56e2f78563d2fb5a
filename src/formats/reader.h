/* reader.h: the part of a qw_source that all file formats share. A format supplies `find`, which
 * says where a tensor's rows are; reading, repacking and the digest are done here. Files are read,
 * not mapped, so that the weights are in memory only once. */
#pragma once
#include <stdatomic.h>

#include "formats/gguf_types.h"
#include "formats/packed_ints.h"
#include "model/shape.h"
#include "model/source.h"

typedef struct qw_tensor_place {
    const qw_gguf_type *gguf_type; /* NULL in safetensors. */
    qw_int_scheme int_scheme;      /* Its packing is QW_PACKING_NONE for other tensors. */
    size_t interleaved_head; /* If not 0: each head of this size has its halves interleaved. */
    /* If not 0, the file has this many matrices side by side, and this is number `column_part`. */
    size_t column_parts, column_part;
    /* If not 0, a row's values, scales and offsets share a record, and the records are this big. */
    size_t record_bytes;
    qw_matrix_place matrices[]; /* One per expert, or just one. */
} qw_tensor_place;

/* The first member of a format's own struct, which comes from the heap. source.close frees that. */
typedef struct {
    qw_source source;
    size_t holders; /* source.close counts down, and frees it at 0. */
    qw_catalog catalog;
    QW_ARRAY(void *) places;
    QW_ARRAY(qw_int_rows) buffered; /* By matrix, from buffered_matrix on. See begin_rows. */
    size_t buffered_matrix;
    /* A sum of checksums of rows or tiles, so that it depends on neither shards nor read order. */
    _Atomic uint64_t digest[2];
} qw_reader;

/* Takes the catalog. The format sets `open_table` afterwards. */
void qw_reader_init(qw_reader *reader, qw_catalog catalog,
                    qw_status (*find)(qw_source *, qw_tensor *, qw_error *));

/* Whether qw_reader_read_row takes a tensor that was found. */
bool qw_reader_reads_rows(const qw_tensor *tensor);

/* Fills out[cols] with finite values, and leaves the digest alone. Thread-safe. */
QW_MUST_USE qw_status qw_reader_read_row(qw_reader *reader, const qw_tensor *tensor, size_t row,
                                         float *out, qw_error *err);

/* A zeroed place for the tensor, for `find` to fill. The reader owns it. */
qw_tensor_place *qw_reader_new_place(qw_reader *reader, const qw_tensor *tensor);

static inline size_t qw_tensor_matrices(const qw_tensor *tensor) {
    return qw_max(tensor->experts, 1);
}

static inline size_t qw_tensor_matrix_rows(const qw_tensor *tensor) {
    return tensor->rows / qw_tensor_matrices(tensor);
}
