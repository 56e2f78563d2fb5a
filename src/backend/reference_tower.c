/* The vision tower's maths, written to be read: plain loops over whole rows of floats. */
#include <math.h>
#include <stdlib.h>

#include "backend/backend.h"

typedef struct {
    qw_tower base;
    qw_tower_shape shape;
    qw_tower_layer *layers;
    float *residual; /* [patch][width] */
} tower;

static const qw_tower_layer *layer_of(const tower *t, qw_tower_part part, size_t block) {
    return &t->layers[qw_tower_layer_index(&t->shape, part, block)];
}

/* These two take `count` rows, and the caller frees their result. */
static float *linear(const qw_tower_layer *layer, const float *x, size_t count) {
    float *out = qw_alloc(count * layer->rows, sizeof *out);
    for (size_t n = 0; n < count; n++, x += layer->cols)
        for (size_t r = 0; r < layer->rows; r++) {
            double sum = (double)layer->bias[r];
            for (size_t c = 0; c < layer->cols; c++)
                sum += (double)(layer->weight[r * layer->cols + c] * x[c]);
            out[n * layer->rows + r] = (float)sum;
        }
    return out;
}

static float *layer_norm(const qw_tower_layer *norm, const float *x, size_t count) {
    size_t width = norm->cols;
    float *out = qw_alloc(count * width, sizeof *out);
    for (size_t n = 0; n < count; n++, x += width) {
        float mean = 0;
        float variance = 0;
        for (size_t i = 0; i < width; i++) mean += x[i] / (float)width;
        for (size_t i = 0; i < width; i++) variance += powf(x[i] - mean, 2) / (float)width;
        for (size_t i = 0; i < width; i++)
            out[n * width + i] =
                (x[i] - mean) / sqrtf(variance + QW_TOWER_EPS) * norm->weight[i] + norm->bias[i];
    }
    return out;
}

static void embed(tower *t, qw_pixels pixels, size_t patches) {
    size_t width = t->shape.width;
    const float *table = layer_of(t, QW_TOWER_POSITIONS, 0)->weight;
    float *values = qw_alloc(patches * QW_PATCH_VALUES, sizeof *values);
    for (size_t p = 0; p < patches; p++)
        qw_tower_patch_values(&t->shape, pixels, p, values + p * QW_PATCH_VALUES);
    free(t->residual);
    t->residual = linear(layer_of(t, QW_TOWER_PATCHES, 0), values, patches);
    for (size_t p = 0; p < patches; p++) {
        qw_position_taps taps = qw_tower_position_taps(t->shape.table_side, pixels.grid, p);
        for (size_t k = 0; k < 4; k++)
            for (size_t i = 0; i < width; i++)
                t->residual[p * width + i] += taps.weights[k] * table[taps.rows[k] * width + i];
    }
    free(values);
}

static void rotate(const qw_tower_shape *s, qw_patch_place place, float *head) {
    size_t half = qw_tower_head_dim(s) / 2;
    for (size_t j = 0; j < half; j++) {
        double angle = (double)(j < half / 2 ? place.y : place.x) * qw_tower_frequency(s, j);
        double a = (double)head[j];
        double b = (double)head[j + half];
        head[j] = (float)(a * cos(angle) - b * sin(angle));
        head[j + half] = (float)(b * cos(angle) + a * sin(angle));
    }
}

/* `keys` is the head's first key among the rows of [queries | keys | values]. */
static void attend(const qw_tower_shape *s, const float *query, const float *keys, size_t patches,
                   float *out) {
    size_t dim = qw_tower_head_dim(s);
    float *scores = qw_alloc(patches, sizeof *scores);
    float top = -INFINITY;
    for (size_t p = 0; p < patches; p++) {
        for (size_t i = 0; i < dim; i++) scores[p] += query[i] * keys[p * 3 * s->width + i];
        scores[p] /= sqrtf((float)dim);
        top = fmaxf(top, scores[p]);
    }
    float total = 0;
    for (size_t p = 0; p < patches; p++) {
        float weight = expf(scores[p] - top);
        total += weight;
        for (size_t i = 0; i < dim; i++) out[i] += weight * keys[(p * 3 + 1) * s->width + i];
    }
    for (size_t i = 0; i < dim; i++) out[i] /= total;
    free(scores);
}

/* Frees `x`. */
static void add_linear(tower *t, const qw_tower_layer *layer, float *x, size_t patches) {
    float *update = linear(layer, x, patches);
    for (size_t i = 0; i < patches * t->shape.width; i++) t->residual[i] += update[i];
    free(update);
    free(x);
}

/* The caller frees the result. */
static float *norm_and_project(const tower *t, qw_tower_part norm, qw_tower_part part, size_t block,
                               size_t patches) {
    const qw_tower_layer *layer = layer_of(t, part, block);
    float *x = layer_norm(layer_of(t, norm, block), t->residual, patches);
    float *out = linear(layer, x, patches * t->shape.width / layer->cols);
    free(x);
    return out;
}

static void run_block(tower *t, size_t block, qw_grid grid, size_t patches) {
    const qw_tower_shape *s = &t->shape;
    size_t dim = qw_tower_head_dim(s);
    float *qkv = norm_and_project(t, QW_TOWER_ATTENTION_NORM, QW_TOWER_QKV, block, patches);
    for (size_t p = 0; p < patches; p++)
        for (size_t h = 0; h < 2 * s->heads; h++)
            rotate(s, qw_patch_place_of(grid, p), qkv + p * 3 * s->width + h * dim);
    float *mixed = qw_alloc(patches * s->width, sizeof *mixed);
    for (size_t p = 0; p < patches; p++)
        for (size_t at = 0; at < s->width; at += dim)
            attend(s, qkv + p * 3 * s->width + at, qkv + s->width + at, patches,
                   mixed + p * s->width + at);
    free(qkv);
    add_linear(t, layer_of(t, QW_TOWER_OUT, block), mixed, patches);
    float *hidden = norm_and_project(t, QW_TOWER_FFN_NORM, QW_TOWER_UP, block, patches);
    for (float *u = hidden; u < hidden + patches * s->ffn; u++)
        *u *= (1 + tanhf(sqrtf(2 / (float)M_PI) * (*u + 0.044715F * *u * *u * *u))) / 2;
    add_linear(t, layer_of(t, QW_TOWER_DOWN, block), hidden, patches);
}

/* A token's four patches lie one after another, so they are joined already. */
static void merge(const tower *t, size_t patches, float *embeddings) {
    size_t tokens = patches / QW_TOKEN_PATCHES;
    float *hidden = norm_and_project(t, QW_TOWER_MERGER_NORM, QW_TOWER_MERGER_UP, 0, patches);
    for (float *u = hidden; u < hidden + patches * t->shape.width; u++)
        *u *= (1 + erff(*u / sqrtf(2))) / 2;
    float *out = linear(layer_of(t, QW_TOWER_MERGER_DOWN, 0), hidden, tokens);
    memcpy(embeddings, out, tokens * t->shape.hidden * sizeof *out);
    free(out);
    free(hidden);
}

static qw_status run(qw_tower *base, qw_pixels pixels, size_t stage, float *embeddings,
                     qw_error *err) {
    tower *t = (tower *)base;
    size_t patches = qw_grid_tokens(pixels.grid) * QW_TOKEN_PATCHES;
    if (stage == 0) embed(t, pixels, patches);
    run_block(t, stage, pixels.grid, patches);
    if (stage + 1 == base->stages) merge(t, patches, embeddings);
    return QW_OK;
}

static void close_tower(qw_tower *base) {
    tower *t = (tower *)base;
    for (size_t i = 0; i < qw_tower_layer_count(&t->shape); i++) qw_tower_layer_free(&t->layers[i]);
    free(t->layers);
    free(t->residual);
    free(t);
}

qw_status qw_reference_open_tower(qw_backend *backend, const qw_tower_weights *weights,
                                  qw_tower **out, qw_error *err) {
    size_t count = qw_tower_layer_count(&weights->shape);
    tower *t = qw_alloc(1, sizeof *t);
    *t = (tower){{run, close_tower, "reference", weights->shape.blocks},
                 weights->shape,
                 qw_alloc(count, sizeof *t->layers)};
    qw_status st = QW_OK;
    for (size_t i = 0; i < count && st == QW_OK; i++) {
        st = qw_tower_read_layer(weights, i, NULL, &t->layers[i], err);
        t->base.bytes += t->layers[i].rows * t->layers[i].cols * sizeof(float);
    }
    if (st != QW_OK) close_tower(&t->base);
    *out = st == QW_OK ? &t->base : NULL;
    return st;
}
