#include "model/tower.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

enum { MAX_BLOCKS = 256, MAX_WIDTH = 4096, MAX_FFN = 32768, MAX_TABLE_SIDE = 128, FRAMES = 2 };

static qw_status check_shape(const qw_tower_shape *s, qw_error *err) {
    if (s->blocks == 0 || s->blocks > MAX_BLOCKS || s->width == 0 || s->width > MAX_WIDTH ||
        s->ffn == 0 || s->ffn > MAX_FFN || s->table_side == 0 || s->table_side > MAX_TABLE_SIDE)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "a tower of %zu blocks, width %zu, FFN %zu and %zu positions is unsupported",
                       s->blocks, s->width, s->ffn, s->table_side * s->table_side);
    if (s->heads == 0 || s->width % (4 * s->heads) || qw_tower_head_dim(s) > QW_MAX_TOWER_HEAD_DIM)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "the tower has %zu heads in a width of %zu; a head must be a multiple of 4, "
                       "up to %d",
                       s->heads, s->width, QW_MAX_TOWER_HEAD_DIM);
    for (size_t c = 0; c < 3; c++)
        if (!(fabsf(s->mean[c]) <= 1 && s->deviation[c] >= 0.001F && s->deviation[c] <= 1000))
            return QW_FAIL(err, QW_INVALID, "'image_mean' or 'image_std' is out of range");
    return QW_OK;
}

static qw_tower_part part_at(const qw_tower_shape *s, size_t index) {
    size_t in_blocks = s->blocks * QW_TOWER_BLOCK_PARTS;
    return (qw_tower_part)(index < in_blocks ? index % QW_TOWER_BLOCK_PARTS
                                             : index - in_blocks + QW_TOWER_BLOCK_PARTS);
}

static qw_status find_layer(qw_tower_weights *w, size_t index, qw_error *err) {
    const qw_tower_shape *s = &w->shape;
    size_t joined = QW_TOKEN_PATCHES * s->width;
    size_t frames = w->patch_order == QW_PATCH_FRAMES_APART ? 1 : FRAMES;
    const struct {
        const char *name;
        size_t rows, cols;
    } parts[] = {
        [QW_TOWER_ATTENTION_NORM] = {"norm1", 1, s->width},
        [QW_TOWER_QKV] = {"attn.qkv", 3 * s->width, s->width},
        [QW_TOWER_OUT] = {"attn.proj", s->width, s->width},
        [QW_TOWER_FFN_NORM] = {"norm2", 1, s->width},
        [QW_TOWER_UP] = {"mlp.linear_fc1", s->ffn, s->width},
        [QW_TOWER_DOWN] = {"mlp.linear_fc2", s->width, s->ffn},
        [QW_TOWER_PATCHES] = {"patch_embed.proj", s->width, frames * QW_PATCH_VALUES},
        [QW_TOWER_POSITIONS] = {"pos_embed", s->table_side * s->table_side, s->width},
        [QW_TOWER_MERGER_NORM] = {"merger.norm", 1, s->width},
        [QW_TOWER_MERGER_UP] = {"merger.linear_fc1", joined, joined},
        [QW_TOWER_MERGER_DOWN] = {"merger.linear_fc2", s->hidden, joined},
    };
    qw_tower_part part = part_at(s, index);
    bool is_norm = strstr(parts[part].name, "norm") != NULL;
    char block[24] = "";
    if (part < QW_TOWER_BLOCK_PARTS)
        snprintf(block, sizeof block, "blocks.%u.", (unsigned)(index / QW_TOWER_BLOCK_PARTS));
    qw_tensor *pair = w->tensors[index];
    pair[0] = (qw_tensor){.kind = is_norm ? QW_TENSOR_NORM : QW_TENSOR_MATRIX,
                          .rows = parts[part].rows,
                          .cols = parts[part].cols};
    pair[1] = (qw_tensor){
        .kind = QW_TENSOR_BIAS, .rows = 1, .cols = is_norm ? pair[0].cols : pair[0].rows};
    for (size_t i = 0; i < (part == QW_TOWER_POSITIONS ? 1 : 2); i++) {
        snprintf(pair[i].name, sizeof pair[i].name, QW_TOWER_PREFIX "%s%s.%s", block,
                 parts[part].name, i ? "bias" : "weight");
        QW_TRY(w->source->find(w->source, &pair[i], err));
    }
    if (part != QW_TOWER_PATCHES || frames == FRAMES) return QW_OK;
    w->second_frame =
        (qw_tensor){QW_TOWER_PATCH_WEIGHT ".1", QW_TENSOR_MATRIX, s->width, QW_PATCH_VALUES};
    return w->source->find(w->source, &w->second_frame, err);
}

qw_status qw_tower_weights_open(const qw_tower_shape *shape, qw_source *source,
                                qw_patch_order patch_order, qw_tower_weights **out, qw_error *err) {
    qw_tower_weights *w = qw_alloc(1, sizeof *w);
    *w = (qw_tower_weights){*shape, source, patch_order};
    qw_status st = check_shape(shape, err);
    if (st == QW_OK) w->tensors = qw_alloc(qw_tower_layer_count(shape), sizeof *w->tensors);
    for (size_t i = 0; st == QW_OK && i < qw_tower_layer_count(shape); i++)
        st = find_layer(w, i, err);
    if (st != QW_OK) qw_tower_weights_close(w);
    *out = st == QW_OK ? w : NULL;
    return st;
}

void qw_tower_weights_close(qw_tower_weights *weights) {
    if (!weights) return;
    weights->source->close(weights->source);
    free(weights->tensors);
    free(weights);
}

typedef struct {
    qw_source *source;
    const qw_tensor *tensor;
    float *out;
    atomic_bool failed;
    qw_status status; /* With err, written by the first task that fails. */
    qw_error *err;
} reading;

static qw_status read_rows(const reading *r, size_t tile, qw_error *err) {
    const qw_tensor *t = r->tensor;
    size_t first = tile * QW_TILE_ROWS;
    size_t rows = qw_min(QW_TILE_ROWS, t->rows - first);
    float *out = r->out + first * t->cols;
    if (t->stored.scaling == QW_UNSCALED)
        return r->source->read(r->source, t, first, rows, out, err);
    size_t scratch_bytes = QW_TILE_ROWS * t->cols * sizeof(float);
    uint8_t *scratch = qw_alloc(scratch_bytes + qw_tile_bytes(t->stored, t->cols), 1);
    qw_matrix packed = {t->stored, rows, t->cols, scratch + scratch_bytes};
    qw_status st = r->source->read_tile(r->source, t, tile, scratch + scratch_bytes, scratch, err);
    for (size_t i = 0; i < rows && st == QW_OK; i++) qw_matrix_row(&packed, i, out + i * t->cols);
    free(scratch);
    return st;
}

static void read_tile(void *context, size_t tile, size_t thread) {
    reading *r = context;
    qw_error err;
    qw_status st = read_rows(r, tile, &err);
    if (st == QW_OK || atomic_exchange(&r->failed, true)) return;
    r->status = st;
    *r->err = err;
}

/* The caller frees *out, even after a failure. */
static qw_status read_tensor(qw_source *source, const qw_tensor *tensor, qw_pool *pool, float **out,
                             qw_error *err) {
    *out = qw_alloc(tensor->rows * tensor->cols, sizeof **out);
    if (source->begin_rows) QW_TRY(source->begin_rows(source, tensor, 0, tensor->rows, err));
    reading r = {source, tensor, *out, .err = err};
    size_t tiles = qw_div_up(tensor->rows, QW_TILE_ROWS);
    if (pool) qw_pool_run(pool, tiles, read_tile, &r);
    for (size_t i = 0; !pool && i < tiles; i++) read_tile(&r, i, 0);
    return r.status;
}

/* Both frames show the same picture, so their weights can be added. */
static qw_status add_frames(const qw_tower_weights *w, qw_pool *pool, qw_tower_layer *layer,
                            qw_error *err) {
    enum { AREA = QW_PATCH_PIXELS * QW_PATCH_PIXELS };
    float *second = NULL;
    qw_status st = QW_OK;
    if (w->patch_order == QW_PATCH_FRAMES_APART)
        st = read_tensor(w->source, &w->second_frame, pool, &second, err);
    float *sums = qw_alloc(layer->rows * QW_PATCH_VALUES, sizeof *sums);
    for (size_t i = 0; i < layer->rows * QW_PATCH_VALUES && st == QW_OK; i++) {
        const float *row =
            layer->weight + i / QW_PATCH_VALUES * (second ? 1 : FRAMES) * layer->cols;
        size_t channel = i % QW_PATCH_VALUES / AREA;
        size_t pixel = i % AREA;
        if (second)
            sums[i] = layer->weight[i] + second[i];
        else if (w->patch_order == QW_PATCH_CHANNELS_LAST)
            sums[i] = row[pixel * 3 + channel] + row[(AREA + pixel) * 3 + channel];
        else
            sums[i] = row[2 * channel * AREA + pixel] + row[(2 * channel + 1) * AREA + pixel];
    }
    free(second);
    free(layer->weight);
    layer->weight = sums;
    return st;
}

qw_tower_layer qw_tower_describe_layer(const qw_tower_weights *w, size_t index) {
    const qw_tensor *pair = w->tensors[index];
    qw_tower_part part = part_at(&w->shape, index);
    return (qw_tower_layer){part, pair[0].rows,
                            part == QW_TOWER_PATCHES ? QW_PATCH_VALUES : pair[0].cols,
                            part == QW_TOWER_POSITIONS ? 0 : pair[1].cols};
}

qw_status qw_tower_read_layer(const qw_tower_weights *w, size_t index, qw_pool *pool,
                              qw_tower_layer *out, qw_error *err) {
    const qw_tensor *pair = w->tensors[index];
    *out = qw_tower_describe_layer(w, index);
    QW_TRY(read_tensor(w->source, &pair[0], pool, &out->weight, err));
    if (out->part == QW_TOWER_POSITIONS) return QW_OK;
    QW_TRY(read_tensor(w->source, &pair[1], pool, &out->bias, err));
    return out->part == QW_TOWER_PATCHES ? add_frames(w, pool, out, err) : QW_OK;
}

void qw_tower_layer_free(qw_tower_layer *layer) {
    free(layer->weight);
    free(layer->bias);
    layer->weight = layer->bias = NULL;
}

void qw_tower_patch_values(const qw_tower_shape *s, qw_pixels pixels, size_t patch,
                           float out[QW_PATCH_VALUES]) {
    qw_patch_place place = qw_patch_place_of(pixels.grid, patch);
    size_t stride = pixels.grid.cols * QW_TOKEN_PIXELS * 3;
    const uint8_t *corner = pixels.rgb + (place.y * stride + place.x * 3) * QW_PATCH_PIXELS;
    for (size_t c = 0; c < 3; c++) {
        float scale = 1 / (255 * s->deviation[c]);
        float centre = 255 * s->mean[c];
        for (size_t y = 0; y < QW_PATCH_PIXELS; y++)
            for (size_t x = 0; x < QW_PATCH_PIXELS; x++)
                *out++ = ((float)corner[y * stride + x * 3 + c] - centre) * scale;
    }
}

double qw_tower_frequency(const qw_tower_shape *shape, size_t j) {
    size_t quarter = qw_tower_head_dim(shape) / 4;
    return pow(10000, -(double)(j % quarter) / (double)quarter);
}
