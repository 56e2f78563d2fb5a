/* Takes an image through one block of the vision tower. */
#include <math.h>

#include "backend/cpu/tower.h"

enum {
    BLOCK_QUERIES = 2 * QW_TOWER_INPUTS, /* Their scores for a slab fit the first-level cache. */
    HEAD_STRIDE = QW_MAX_TOWER_HEAD_DIM,
};

typedef struct {
    const qw_cpu_tower *tower;
    size_t block;
    float *embeddings;
} stage;

/* Consecutive patches, and the scratch of the thread that has them. */
typedef struct {
    const qw_cpu_tower *tower;
    size_t block, first, count;
    qw_rows residual, mixed, inputs, outputs, scores;
} chunk;

static size_t chunk_count(const qw_cpu_tower *t) {
    return qw_div_up(t->image.padded_patches, t->image.chunk);
}

static chunk chunk_of(const stage *s, size_t index, size_t thread) {
    const qw_tower_image *image = &s->tower->image;
    size_t first = index * image->chunk;
    return (chunk){s->tower,
                   s->block,
                   first,
                   qw_min(image->chunk, image->padded_patches - first),
                   qw_rows_from(image->residual, first),
                   qw_rows_from(image->mixed, first),
                   qw_rows_from(image->inputs, thread * QW_MAX_CHUNK),
                   qw_rows_from(image->outputs, thread * QW_MAX_CHUNK),
                   qw_rows_from(image->scores, thread * QW_MAX_CHUNK)};
}

static const qw_packed_layer *layer_of(const chunk *c, qw_tower_part part) {
    return &c->tower->layers[qw_tower_layer_index(&c->tower->shape, part, c->block)];
}

/* --- Layers --- */

static void layer_norm(const qw_packed_layer *norm, const float *restrict x, float *restrict out) {
    float sums[4] = {0};
    float squares[4] = {0};
    for (size_t i = 0; i < norm->cols; i += 4)
        for (size_t k = 0; k < 4; k++) sums[k] += x[i + k];
    float mean = (sums[0] + sums[1] + sums[2] + sums[3]) / (float)norm->cols;
    for (size_t i = 0; i < norm->cols; i += 4)
        for (size_t k = 0; k < 4; k++) squares[k] += (x[i + k] - mean) * (x[i + k] - mean);
    float variance = (squares[0] + squares[1] + squares[2] + squares[3]) / (float)norm->cols;
    float scale = 1 / sqrtf(variance + QW_TOWER_EPS);
    for (size_t i = 0; i < norm->cols; i++)
        out[i] = (x[i] - mean) * scale * norm->floats[i] + norm->bias[i];
}

/* From the residual to the inputs, with `joined` patches side by side in each. */
static void normalize(const chunk *c, qw_tower_part norm, size_t joined, qw_rows inputs) {
    size_t width = c->tower->shape.width;
    for (size_t p = 0; p < c->count; p++)
        layer_norm(layer_of(c, norm), qw_row(c->residual, p),
                   qw_row(inputs, p / joined) + p % joined * width);
    qw_tower_make_inputs(c->tower->math, inputs, c->count / joined, joined * width);
}

/* out = `rows` of the layer's outputs, from `first` on. */
static void project(const chunk *c, const qw_packed_layer *layer, size_t first, size_t rows,
                    qw_rows inputs, size_t count, qw_rows out) {
    for (size_t i = 0; i < count; i++)
        memcpy(qw_row(out, i), layer->bias + first,
               qw_round_up(rows, QW_TILE_ROWS) * sizeof(float));
    qw_tower_multiply(c->tower->math, &layer->matrix, (qw_matrix_part){first, rows, 0, layer->cols},
                      inputs, count, out, true);
}

static void add_bias(const chunk *c, const qw_packed_layer *layer, size_t count, qw_rows out) {
    for (size_t i = 0; i < count; i++)
        c->tower->math.kernels->blend(qw_row(out, i), 1, layer->bias, 1,
                                      qw_round_up(layer->rows, QW_TILE_ROWS));
}

/* u / 2 * (1 + tanh(z)) is u * sigmoid(2 z). */
static void gelu_tanh(const qw_kernels *kernels, float *u, size_t count) {
    float gates[QW_SLAB_COLS];
    for (size_t i = 0; i < count; i++)
        gates[i] = u[i] * (1.59576912F + 0.0713548163F * u[i] * u[i]);
    kernels->sigmoid_gate(u, u, gates, count);
}

static void gelu_erf(const qw_kernels *kernels, float *u, size_t count) {
    for (size_t i = 0; i < count; i++) u[i] *= (1 + erff(u[i] * (float)M_SQRT1_2)) / 2;
}

/* out += down(gelu(up(inputs))), a slab of the hidden layer at a time. */
static void feed_forward(const chunk *c, qw_tower_part part, qw_rows inputs, size_t count,
                         qw_rows out) {
    qw_tower_math math = c->tower->math;
    const qw_packed_layer *up = layer_of(c, part);
    const qw_packed_layer *down = up + 1;
    add_bias(c, down, count, out);
    for (size_t first = 0; first < up->rows; first += QW_SLAB_COLS) {
        size_t cols = qw_round_up(qw_min(QW_SLAB_COLS, up->rows - first), QW_TILE_ROWS);
        project(c, up, first, cols, inputs, count, c->scores);
        for (size_t i = 0; i < count; i++)
            (part == QW_TOWER_UP ? gelu_tanh : gelu_erf)(math.kernels, qw_row(c->scores, i), cols);
        qw_tower_make_inputs(math, c->scores, count, cols);
        qw_tower_multiply(math, &down->matrix, (qw_matrix_part){0, down->rows, first, cols},
                          c->scores, count, out, true);
    }
}

/* --- Before attention --- */

/* The padding repeats the last patch. */
static size_t real_patch(const chunk *c, size_t p) {
    return qw_min(c->first + p, c->tower->image.patches - 1);
}

static void embed(const chunk *c) {
    const qw_cpu_tower *t = c->tower;
    size_t width = t->shape.width;
    for (size_t p = 0; p < c->count; p++)
        qw_tower_patch_values(&t->shape, t->image.pixels, real_patch(c, p), qw_row(c->inputs, p));
    qw_tower_make_inputs(t->math, c->inputs, c->count, QW_PATCH_VALUES);
    project(c, layer_of(c, QW_TOWER_PATCHES), 0, width, c->inputs, c->count, c->residual);
    const float *table = layer_of(c, QW_TOWER_POSITIONS)->floats;
    for (size_t p = 0; p < c->count; p++) {
        qw_position_taps taps =
            qw_tower_position_taps(t->shape.table_side, t->image.pixels.grid, real_patch(c, p));
        float *row = qw_row(c->residual, p);
        for (size_t k = 0; k < 4; k++)
            for (size_t i = 0; i < width; i++)
                row[i] += taps.weights[k] * table[taps.rows[k] * width + i];
    }
}

/* Rotates the queries and keys, which lie side by side. */
static void rotate(const chunk *c, size_t p, float *row) {
    const qw_cpu_tower *t = c->tower;
    size_t quarter = qw_tower_head_dim(&t->shape) / 4;
    qw_patch_place place = qw_patch_place_of(t->image.pixels.grid, real_patch(c, p));
    for (size_t i = 0; i < 4 * t->shape.heads; i++) {
        const float *restrict cosines = qw_row(t->image.rotation, i % 2 ? place.x : place.y);
        float *restrict first = row + (i / 2 * 4 + i % 2) * quarter;
        float *restrict second = first + 2 * quarter;
        for (size_t j = 0; j < quarter; j++) {
            float a = first[j];
            first[j] = a * cosines[j] - second[j] * cosines[quarter + j];
            second[j] = second[j] * cosines[j] + a * cosines[quarter + j];
        }
    }
}

static void before_attention(void *context, size_t task, size_t thread) {
    chunk c = chunk_of(context, task, thread);
    const qw_cpu_tower *t = c.tower;
    size_t width = t->shape.width;
    size_t dim = qw_tower_head_dim(&t->shape);
    if (c.block == 0) embed(&c);
    normalize(&c, QW_TOWER_ATTENTION_NORM, 1, c.inputs);
    project(&c, layer_of(&c, QW_TOWER_QKV), 0, 3 * width, c.inputs, c.count, c.outputs);
    for (size_t p = 0; p < c.count; p++) {
        rotate(&c, p, qw_row(c.outputs, p));
        memcpy(qw_row(c.mixed, p), qw_row(c.outputs, p), width * sizeof(float));
    }
    for (size_t head = 0; head < t->shape.heads; head++) {
        qw_tower_matrix keys = qw_tower_keys(t, head);
        qw_tower_matrix values = qw_tower_values(t, head);
        const float *key = c.outputs.data + width + head * dim;
        qw_tower_pack(t->math, &keys, (qw_matrix_part){c.first, c.count, 0, dim}, key,
                      c.outputs.stride, 1);
        qw_tower_pack(t->math, &values, (qw_matrix_part){0, dim, c.first, c.count}, key + width, 1,
                      c.outputs.stride);
    }
}

/* --- Attention --- */

/* One head's, for the patches of a chunk. */
typedef struct {
    float queries[QW_MAX_CHUNK][HEAD_STRIDE], sums[QW_MAX_CHUNK][HEAD_STRIDE];
    qw_softmax_part softmax[QW_MAX_CHUNK];
} attention;

/* Each slab of keys has a softmax of its own, which is then merged with those before it. */
static void attend_slab(const chunk *c, size_t head, size_t first_key, size_t first, attention *a) {
    const qw_cpu_tower *t = c->tower;
    qw_tower_matrix keys = qw_tower_keys(t, head);
    qw_tower_matrix values = qw_tower_values(t, head);
    size_t count = qw_min(QW_SLAB_COLS, t->image.padded_patches - first_key);
    size_t valid = qw_min(count, t->image.patches - first_key);
    size_t dims = values.tiles * QW_TILE_ROWS;
    qw_softmax_part parts[BLOCK_QUERIES];
    _Alignas(64) float sums[BLOCK_QUERIES][HEAD_STRIDE];
    qw_tower_multiply(t->math, &keys, (qw_matrix_part){first_key, count, 0, keys.cols},
                      (qw_rows){a->queries[first], HEAD_STRIDE}, BLOCK_QUERIES, c->scores, false);
    for (size_t q = 0; q < BLOCK_QUERIES; q++)
        parts[q] = t->math.kernels->softmax(qw_row(c->scores, q), valid, count);
    qw_tower_make_inputs(t->math, c->scores, BLOCK_QUERIES, count);
    qw_tower_multiply(t->math, &values, (qw_matrix_part){0, dims, first_key, count}, c->scores,
                      BLOCK_QUERIES, (qw_rows){sums[0], HEAD_STRIDE}, false);
    for (size_t q = 0; q < BLOCK_QUERIES; q++) {
        qw_softmax_part *all = &a->softmax[first + q];
        bool higher = parts[q].top > all->top;
        float gap = fabsf(parts[q].top - all->top);
        float lesser = gap > 40 ? 0 : expf(-gap);
        float old_share = higher ? lesser : 1;
        float new_share = higher ? 1 : lesser;
        t->math.kernels->blend(a->sums[first + q], old_share, sums[q], new_share, dims);
        *all = (qw_softmax_part){higher ? parts[q].top : all->top,
                                 all->total * old_share + parts[q].total * new_share};
    }
}

/* Tasks go head by head, so that the threads share one head's keys and values in the cache. */
static void attend(void *context, size_t task, size_t thread) {
    const qw_cpu_tower *t = ((const stage *)context)->tower;
    chunk c = chunk_of(context, task % chunk_count(t), thread);
    size_t head = task / chunk_count(t);
    size_t dim = qw_tower_head_dim(&t->shape);
    float scale = 1 / sqrtf((float)dim);
    _Alignas(64) attention a = {0};
    for (size_t p = 0; p < c.count; p++) {
        for (size_t i = 0; i < dim; i++)
            a.queries[p][i] = qw_row(c.mixed, p)[head * dim + i] * scale;
        a.softmax[p].top = -INFINITY;
    }
    qw_tower_make_inputs(t->math, (qw_rows){a.queries[0], HEAD_STRIDE}, c.count, dim);
    for (size_t key = 0; key < t->image.patches; key += QW_SLAB_COLS)
        for (size_t first = 0; first < c.count; first += BLOCK_QUERIES)
            attend_slab(&c, head, key, first, &a);
    for (size_t p = 0; p < c.count; p++)
        for (size_t i = 0; i < dim; i++)
            qw_row(c.mixed, p)[head * dim + i] = a.sums[p][i] / a.softmax[p].total;
}

/* --- After attention --- */

static void merge(const chunk *c, float *embeddings) {
    size_t hidden = c->tower->shape.hidden;
    size_t tokens = c->count / QW_TOKEN_PATCHES;
    qw_rows joined = {c->inputs.data, QW_TOKEN_PATCHES * c->inputs.stride};
    normalize(c, QW_TOWER_MERGER_NORM, QW_TOKEN_PATCHES, joined);
    memset(c->outputs.data, 0, tokens * c->outputs.stride * sizeof(float));
    feed_forward(c, QW_TOWER_MERGER_UP, joined, tokens, c->outputs);
    for (size_t p = 0; p < c->count && c->first + p < c->tower->image.patches;
         p += QW_TOKEN_PATCHES)
        memcpy(embeddings + (c->first + p) / QW_TOKEN_PATCHES * hidden,
               qw_row(c->outputs, p / QW_TOKEN_PATCHES), hidden * sizeof(float));
}

static void after_attention(void *context, size_t task, size_t thread) {
    const stage *s = context;
    chunk c = chunk_of(s, task, thread);
    const qw_cpu_tower *t = c.tower;
    const qw_packed_layer *out = layer_of(&c, QW_TOWER_OUT);
    qw_tower_make_inputs(t->math, c.mixed, c.count, out->cols);
    add_bias(&c, out, c.count, c.residual);
    qw_tower_multiply(t->math, &out->matrix, (qw_matrix_part){0, out->rows, 0, out->cols}, c.mixed,
                      c.count, c.residual, true);
    normalize(&c, QW_TOWER_FFN_NORM, 1, c.inputs);
    feed_forward(&c, QW_TOWER_UP, c.inputs, c.count, c.residual);
    if (s->block + 1 == t->shape.blocks) merge(&c, s->embeddings);
}

void qw_cpu_tower_run_block(const qw_cpu_tower *t, size_t block, float *embeddings) {
    stage s = {t, block, embeddings};
    qw_pool_run(t->pool, chunk_count(t), before_attention, &s);
    qw_pool_run(t->pool, chunk_count(t) * t->shape.heads, attend, &s);
    qw_pool_run(t->pool, chunk_count(t), after_attention, &s);
}
