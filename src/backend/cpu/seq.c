#include "backend/cpu/seq.h"

#include <stdlib.h>

#include "backend/cpu/kernels.h"

/* One task copies whole huge pages, so that no two threads fault on the same one. */
#define COPY_TASK_BYTES (2 * QW_MIB)

static size_t kv_layers(const qw_backend *backend) {
    return qw_shape_attention_layers(backend->shape) + backend->has_mtp;
}

size_t qw_cpu_seq_bytes(const qw_backend *backend) {
    const qw_shape *shape = backend->shape;
    size_t output_floats = backend->has_mtp ? qw_shape_residual_width(shape) : 0;
    return qw_shape_state_bytes(shape) +
           (qw_cpu_ngram_history_floats(shape) + output_floats) * sizeof(float);
}

size_t qw_cpu_page_rows(const qw_backend *backend) {
    return qw_kv_block_rows(backend->shape, kv_layers(backend));
}

qw_status qw_cpu_open_seq(qw_backend *backend, qw_seq **out, qw_error *err) {
    *out = NULL;
    qw_cpu_seq *seq = qw_alloc(1, sizeof *seq);
    qw_kv_init(&seq->kv, backend->shape, kv_layers(backend));
    qw_status st = qw_pages_alloc(qw_cpu_seq_bytes(backend), &seq->state, err);
    if (st == QW_OK) st = qw_token_log_open(backend->shape, &seq->log, err);
    if (st == QW_OK)
        *out = &seq->base;
    else
        qw_cpu_close_seq(backend, &seq->base);
    return st;
}

void qw_cpu_close_seq(qw_backend *backend, qw_seq *seq) {
    qw_cpu_seq *own = (qw_cpu_seq *)seq;
    qw_kv_free(&own->kv);
    qw_pages_free(&own->state);
    qw_token_log_close(&own->log);
    free(own);
}

qw_status qw_cpu_reserve(qw_backend *backend, qw_seq *seq, size_t length, qw_error *err) {
    qw_kv *kv = &((qw_cpu_seq *)seq)->kv;
    if (length <= seq->capacity) return QW_OK;
    QW_TRY(qw_kv_reserve(kv, length, err));
    seq->capacity = qw_kv_capacity(kv);
    return QW_OK;
}

void qw_cpu_release(qw_backend *backend, qw_seq *seq, size_t length) {
    qw_kv *kv = &((qw_cpu_seq *)seq)->kv;
    assert(length >= seq->length);
    qw_kv_release(kv, length);
    seq->capacity = qw_kv_capacity(kv);
}

void qw_cpu_set_length(qw_backend *backend, qw_seq *seq, size_t length) {
    qw_pages state = ((qw_cpu_seq *)seq)->state;
    assert(length <= seq->capacity);
    seq->length = length;
    if (length == 0) memset(state.data, 0, state.size);
}

void qw_cpu_seq_append(qw_cpu_seq *seq, size_t count) {
    seq->base.length += count;
}

typedef struct {
    qw_pages to, from;
} state_copy;

static void copy_part(void *context, size_t task, size_t thread) {
    const state_copy *copy = context;
    size_t at = task * COPY_TASK_BYTES;
    memcpy((char *)copy->to.data + at, (const char *)copy->from.data + at,
           qw_min(COPY_TASK_BYTES, copy->from.size - at));
}

void qw_cpu_seq_copy_state(qw_pool *pool, qw_cpu_seq *to, const qw_cpu_seq *from) {
    qw_pool_run(pool, qw_div_up(from->state.size, COPY_TASK_BYTES), copy_part,
                &(state_copy){to->state, from->state});
}

/* Converts a layer's state between the plane's layout and strips. The plane's bytes may lie at any
 * address. */
static void convert_state(const qw_shape *shape, void *to, const void *from, bool to_strips) {
    const size_t head_floats = (size_t)QW_DELTA_DIM * QW_DELTA_DIM;
    size_t all_heads = shape->value_heads * head_floats;
    for (size_t flat = 0; flat < all_heads; flat += QW_STRIP_COLS) {
        size_t key = flat % head_floats / QW_DELTA_DIM;
        size_t striped =
            flat - flat % head_floats + flat % QW_DELTA_DIM * QW_DELTA_DIM + key * QW_STRIP_COLS;
        memcpy((char *)to + (to_strips ? striped : flat) * sizeof(float),
               (const char *)from + (to_strips ? flat : striped) * sizeof(float),
               QW_STRIP_COLS * sizeof(float));
    }
    size_t history_at = all_heads * sizeof(float);
    memcpy((char *)to + history_at, (const char *)from + history_at,
           qw_shape_layer_state_bytes(shape) - history_at);
}

static qw_kv_range range_of(const qw_shape *shape, const qw_plane *plane, size_t first,
                            size_t count) {
    size_t layers = qw_shape_attention_layers(shape);
    bool of_index = plane->id == QW_PLANE_INDEX || plane->id == QW_PLANE_MTP_INDEX;
    return plane->drafts_only ? (qw_kv_range){first, count, layers, 1, of_index}
                              : (qw_kv_range){first, count, 0, layers, of_index};
}

/* Where a plane that is held in its own layout has this unit; NULL for the others. */
static void *plain_unit(const qw_shape *shape, const qw_cpu_seq *seq, qw_plane_id id, size_t unit) {
    if (id == QW_PLANE_TOKENS) return seq->log.rows + unit;
    if (id == QW_PLANE_NGRAM) return qw_cpu_ngram_history(shape, seq);
    return id == QW_PLANE_MTP_OUTPUT ? qw_cpu_last_output(shape, seq) : NULL;
}

/* Saving and loading may happen on any thread, so neither uses the pool. */
qw_status qw_cpu_save(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
                      void *out, qw_error *err) {
    const qw_shape *shape = backend->shape;
    const qw_plane *p = &backend->planes[plane];
    qw_cpu_seq *own = (qw_cpu_seq *)seq;
    const void *plain = plain_unit(shape, own, p->id, first);
    if (plain)
        memcpy(out, plain, count * p->unit_bytes);
    else if (p->kind == QW_PLANE_ROWS)
        qw_kv_export(&own->kv, range_of(shape, p, first, count), out);
    else
        for (size_t i = 0; i < count; i++)
            convert_state(shape, (char *)out + i * p->unit_bytes,
                          qw_cpu_layer_state(shape, own, first + i), false);
    return QW_OK;
}

qw_status qw_cpu_load(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
                      const void *bytes, qw_error *err) {
    const qw_shape *shape = backend->shape;
    const qw_plane *p = &backend->planes[plane];
    qw_cpu_seq *own = (qw_cpu_seq *)seq;
    void *plain = plain_unit(shape, own, p->id, first);
    if (plain)
        memcpy(plain, bytes, count * p->unit_bytes);
    else if (p->kind == QW_PLANE_ROWS)
        qw_kv_import(&own->kv, range_of(shape, p, first, count), bytes);
    else
        for (size_t i = 0; i < count; i++)
            convert_state(shape, qw_cpu_layer_state(shape, own, first + i),
                          (const char *)bytes + i * p->unit_bytes, true);
    return QW_OK;
}
