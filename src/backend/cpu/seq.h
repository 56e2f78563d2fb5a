/* seq.h: one sequence's memory on the CPU, and the operations of backend.h that manage it. */
#pragma once
#include "backend/cpu/kv.h"
#include "backend/token_log.h"

typedef struct {
    qw_seq base;
    qw_kv kv;       /* The attention layers, and then the MTP layer. */
    qw_pages state; /* The DeltaNet layers, the n-gram layer's history and the last output. */
    qw_token_log log;
} qw_cpu_seq;

/* As in the STAT plane, but with each head in the strips of kernels.h. */
static inline float *qw_cpu_layer_state(const qw_shape *shape, const qw_cpu_seq *seq,
                                        size_t index) {
    return (float *)seq->state.data + index * qw_shape_layer_state_bytes(shape) / sizeof(float);
}

/* As in the NGRM plane. */
static inline float *qw_cpu_ngram_history(const qw_shape *shape, const qw_cpu_seq *seq) {
    return (float *)seq->state.data + qw_shape_state_bytes(shape) / sizeof(float);
}

static inline size_t qw_cpu_ngram_history_floats(const qw_shape *shape) {
    return shape->ngram.width ? QW_NGRAM_HISTORY * qw_shape_residual_width(shape) : 0;
}

/* As in the MTPO plane. Only with an MTP layer. */
static inline float *qw_cpu_last_output(const qw_shape *shape, const qw_cpu_seq *seq) {
    return qw_cpu_ngram_history(shape, seq) + qw_cpu_ngram_history_floats(shape);
}

/* The values of qw_backend's seq_bytes and page_rows. */
size_t qw_cpu_seq_bytes(const qw_backend *backend);
size_t qw_cpu_page_rows(const qw_backend *backend);

/* Takes rows that a pass has written into use. */
void qw_cpu_seq_append(qw_cpu_seq *seq, size_t count);
void qw_cpu_seq_copy_state(qw_pool *pool, qw_cpu_seq *to, const qw_cpu_seq *from);

qw_status qw_cpu_open_seq(qw_backend *backend, qw_seq **out, qw_error *err);
void qw_cpu_close_seq(qw_backend *backend, qw_seq *seq);
qw_status qw_cpu_reserve(qw_backend *backend, qw_seq *seq, size_t length, qw_error *err);
void qw_cpu_release(qw_backend *backend, qw_seq *seq, size_t length);
void qw_cpu_set_length(qw_backend *backend, qw_seq *seq, size_t length);
qw_status qw_cpu_save(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
                      void *out, qw_error *err);
qw_status qw_cpu_load(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
                      const void *bytes, qw_error *err);
