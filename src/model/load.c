/* Fills the planned weights from their source, a piece at a time. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "model/quantize.h"
#include "model/weights.h"

/* One task packs about this much, so that its reads are sequential enough for read-ahead. */
#define TASK_BYTES (256 * QW_KIB)

typedef struct {
    qw_weights *weights;
    qw_source *source;
    qw_weight_arena *arena;
    qw_pool *pool;
    qw_progress progress;
    size_t arena_bytes; /* The offsets from this one on lie in `host`. */
    uint8_t *host;
    size_t done_bytes;
} loader;

static uint8_t *begin_piece(const loader *l, size_t offset) {
    if (offset < l->arena_bytes) return l->arena->stage(l->arena);
    return l->host + (offset - l->arena_bytes);
}

static qw_status end_piece(loader *l, size_t offset, size_t bytes, qw_error *err) {
    if (offset < l->arena_bytes) QW_TRY(l->arena->send(l->arena, offset, bytes, err));
    size_t before = l->done_bytes;
    l->done_bytes += bytes;
    if (qw_progress_report(l->progress, "loading", before, l->weights->bytes)) return QW_OK;
    return QW_FAIL(err, QW_CANCELLED, "loading was interrupted");
}

/* Attention's norms come right before the rotation, which is linear. */
static void apply_yarn_gain(const qw_shape *shape, const qw_tensor *tensor, float *values) {
    if (!strstr(tensor->name, "self_attn.") || shape->yarn.factor == 0) return;
    for (size_t i = 0; i < shape->rotary_dim; i++) values[i] *= shape->yarn.gain;
}

static qw_status load_vector(loader *l, const qw_slot *slot, qw_error *err) {
    const qw_tensor *tensor = &slot->tensor;
    size_t count = tensor->rows * tensor->cols;
    float *out = (float *)begin_piece(l, slot->offset);
    float *raw = qw_alloc(count, sizeof *raw);
    qw_status st = l->source->read(l->source, tensor, 0, tensor->rows, raw, err);
    for (size_t i = 0; i < count && st == QW_OK; i++) {
        if (tensor->kind == QW_TENSOR_CONV)
            out[i % tensor->cols * tensor->rows + i / tensor->cols] = raw[i];
        else if (tensor->kind == QW_TENSOR_OFFSET_NORM && !tensor->converted)
            out[i] = 1 + raw[i];
        else if (tensor->kind == QW_TENSOR_LOG_DECAY && !tensor->converted)
            out[i] = -expf(raw[i]);
        else
            out[i] = raw[i];
    }
    free(raw);
    if (st == QW_OK) apply_yarn_gain(&l->weights->shape, tensor, out);
    return st == QW_OK ? end_piece(l, slot->offset, count * sizeof *out, err) : st;
}

typedef struct {
    qw_source *source;
    const qw_slot *slot;
    size_t first_tile, tiles, task_tiles;
    uint8_t *packed;
    float *scratch; /* [thread][2][16][cols] */
    atomic_bool failed;
    qw_status status; /* With err, written by the first task that fails. */
    qw_error *err;
} packing;

static qw_status pack_tile(const packing *p, size_t tile, uint8_t *out, float *values,
                           qw_error *err) {
    const qw_tensor *tensor = &p->slot->tensor;
    qw_layout layout = p->slot->matrix->layout;
    size_t cols = tensor->cols;
    size_t rows = qw_min(QW_TILE_ROWS, tensor->rows - tile * QW_TILE_ROWS);
    if (tensor->stored.scaling == QW_UNSCALED) {
        QW_TRY(p->source->read(p->source, tensor, tile * QW_TILE_ROWS, rows, values, err));
    } else if (qw_layout_equal(tensor->stored, layout)) {
        return p->source->read_tile(p->source, tensor, tile, out, values, err);
    } else {
        uint8_t *stored = (uint8_t *)(values + QW_TILE_ROWS * cols);
        QW_TRY(p->source->read_tile(p->source, tensor, tile, stored, values, err));
        for (size_t r = 0; r < rows; r++)
            qw_matrix_row(&(qw_matrix){tensor->stored, rows, cols, stored}, r, values + r * cols);
    }
    memset(values + rows * cols, 0, (QW_TILE_ROWS - rows) * cols * sizeof *values);
    qw_tile_pack(layout.coding, values, cols, out);
    return QW_OK;
}

static void pack_tiles(void *context, size_t task, size_t thread) {
    packing *p = context;
    const qw_matrix *matrix = p->slot->matrix;
    float *scratch = p->scratch + thread * 2 * QW_TILE_ROWS * matrix->cols;
    size_t end = qw_min((task + 1) * p->task_tiles, p->tiles);
    for (size_t i = task * p->task_tiles; i < end && !atomic_load(&p->failed); i++) {
        qw_error err;
        qw_status st = pack_tile(p, p->first_tile + i, p->packed + i * qw_matrix_tile_bytes(matrix),
                                 scratch, &err);
        if (st == QW_OK || atomic_exchange(&p->failed, true)) continue;
        p->status = st;
        *p->err = err;
    }
}

static qw_status load_matrix(loader *l, const qw_slot *slot, qw_error *err) {
    size_t tile_bytes = qw_matrix_tile_bytes(slot->matrix);
    size_t tiles = qw_matrix_tiles(slot->matrix);
    size_t threads = qw_pool_threads(l->pool);
    packing p = {.source = l->source, .slot = slot, .err = err};
    p.scratch = qw_alloc(threads * 2 * QW_TILE_ROWS * slot->tensor.cols, sizeof(float));
    for (; p.first_tile < tiles && p.status == QW_OK; p.first_tile += p.tiles) {
        size_t offset = slot->offset + p.first_tile * tile_bytes;
        p.tiles = qw_min(QW_PIECE_BYTES / tile_bytes, tiles - p.first_tile);
        p.task_tiles = qw_min(qw_div_up(TASK_BYTES, tile_bytes), qw_div_up(p.tiles, threads));
        size_t row = p.first_tile * QW_TILE_ROWS;
        size_t rows = qw_min(p.tiles * QW_TILE_ROWS, slot->tensor.rows - row);
        if (l->source->begin_rows)
            p.status = l->source->begin_rows(l->source, &slot->tensor, row, rows, err);
        if (p.status != QW_OK) break;
        p.packed = begin_piece(l, offset);
        qw_pool_run(l->pool, qw_div_up(p.tiles, p.task_tiles), pack_tiles, &p);
        if (p.status == QW_OK) p.status = end_piece(l, offset, p.tiles * tile_bytes, err);
    }
    free(p.scratch);
    return p.status;
}

static qw_status open_host_part(loader *l, qw_error *err) {
    qw_weights *w = l->weights;
    if (l->arena) return w->host_bytes ? l->arena->open_host_part(l->arena, &l->host, err) : QW_OK;
    QW_TRY(qw_pages_alloc(w->bytes, &w->block, err));
    l->host = w->block.data;
    return QW_OK;
}

static const uint8_t *address_of(const loader *l, size_t offset) {
    if (offset >= l->arena_bytes) return l->host + (offset - l->arena_bytes);
    return l->arena->base ? l->arena->base + offset : NULL;
}

qw_status qw_weights_load(qw_weights *weights, qw_source *source, qw_weight_arena *arena,
                          qw_pool *pool, qw_progress progress, qw_error *err) {
    loader l = {weights, source,   arena,
                pool,    progress, arena ? qw_weights_arena_bytes(weights) : 0};
    qw_table *table = weights->table;
    if (table && table->find_digest) QW_TRY(table->find_digest(table, pool, progress, err));
    QW_TRY(open_host_part(&l, err));
    for (size_t i = 0; i < weights->slots.count; i++) {
        const qw_slot *slot = &weights->slots.items[i];
        const uint8_t *data = address_of(&l, slot->offset);
        if (slot->matrix) {
            slot->matrix->data = data;
            QW_TRY(load_matrix(&l, slot, err));
        } else {
            *slot->vector = (const float *)data;
            QW_TRY(load_vector(&l, slot, err));
        }
    }
    if (weights->shape.tied) weights->head = weights->embedding;
    qw_progress_report(progress, "loading", weights->bytes, weights->bytes);
    return QW_OK;
}
