/* Loads the vision tower for the CPU, and holds an image's memory while it is encoded. */
#include "backend/cpu/tower.h"

#include <math.h>
#include <stdlib.h>

#include "backend/cpu/carver.h"

/* Returns the size of the block, which may be NULL. */
static size_t lay_out_image(qw_cpu_tower *t, void *block) {
    const qw_tower_shape *s = &t->shape;
    qw_tower_image *image = &t->image;
    qw_grid grid = image->pixels.grid;
    size_t scratch_rows = qw_pool_threads(t->pool) * QW_MAX_CHUNK;
    qw_tower_matrix keys = qw_tower_keys(t, 0);
    qw_tower_matrix values = qw_tower_values(t, 0);
    carver c = {block, 0};
    image->residual = carve_rows(&c, image->padded_patches, s->width);
    image->mixed = carve_rows(&c, image->padded_patches, s->width);
    image->rotation = carve_rows(&c, 2 * qw_max(grid.rows, grid.cols), qw_tower_head_dim(s) / 2);
    image->keys = carve(&c, s->heads * qw_tower_matrix_values(&keys), sizeof(uint16_t));
    image->values = carve(&c, s->heads * qw_tower_matrix_values(&values), sizeof(uint16_t));
    image->inputs = carve_rows(&c, scratch_rows, qw_max(s->width, QW_PATCH_VALUES));
    image->outputs = carve_rows(&c, scratch_rows, qw_max(3 * s->width, s->hidden));
    image->scores = carve_rows(&c, scratch_rows, QW_SLAB_COLS);
    return c.used;
}

static qw_status begin_image(qw_cpu_tower *t, qw_pixels pixels, qw_error *err) {
    qw_tower_image *image = &t->image;
    size_t patches = qw_grid_tokens(pixels.grid) * QW_TOKEN_PATCHES;
    /* Larger chunks read the weights less often, but every thread needs several. */
    bool is_large = patches >= 4 * qw_pool_threads(t->pool) * QW_MAX_CHUNK;
    qw_pages_free(&image->memory);
    *image = (qw_tower_image){.pixels = pixels,
                              .patches = patches,
                              .padded_patches = qw_round_up(patches, QW_CHUNK_STEP),
                              .chunk = is_large ? QW_MAX_CHUNK : QW_CHUNK_STEP};
    QW_TRY(qw_pages_alloc(lay_out_image(t, NULL), &image->memory, err));
    lay_out_image(t, image->memory.data);
    size_t quarter = qw_tower_head_dim(&t->shape) / 4;
    for (size_t at = 0; at < 2 * qw_max(pixels.grid.rows, pixels.grid.cols); at++)
        for (size_t j = 0; j < quarter; j++) {
            double angle = (double)at * qw_tower_frequency(&t->shape, j);
            qw_row(image->rotation, at)[j] = (float)cos(angle);
            qw_row(image->rotation, at)[quarter + j] = (float)sin(angle);
        }
    return QW_OK;
}

static qw_status run(qw_tower *base, qw_pixels pixels, size_t stage, float *embeddings,
                     qw_error *err) {
    qw_cpu_tower *t = (qw_cpu_tower *)base;
    if (stage == 0) QW_TRY(begin_image(t, pixels, err));
    qw_cpu_tower_run_block(t, stage, embeddings);
    if (stage + 1 == base->stages) qw_pages_free(&t->image.memory);
    return QW_OK;
}

static void close_tower(qw_tower *base) {
    qw_cpu_tower *t = (qw_cpu_tower *)base;
    qw_pages_free(&t->image.memory);
    qw_pages_free(&t->memory);
    free(t->layers);
    free(t);
}

/* Returns the size of the block, which may be NULL. */
static size_t lay_out_layers(qw_cpu_tower *t, const qw_tower_weights *weights, void *block) {
    carver c = {block, 0};
    for (size_t i = 0; i < qw_tower_layer_count(&t->shape); i++) {
        qw_tower_layer about = qw_tower_describe_layer(weights, i);
        qw_packed_layer *layer = &t->layers[i];
        *layer = (qw_packed_layer){about.rows, about.cols};
        if (qw_tower_part_multiplies(about.part)) {
            layer->matrix = qw_tower_matrix_of(about.rows, about.cols);
            layer->matrix.data =
                carve(&c, qw_tower_matrix_values(&layer->matrix), sizeof(uint16_t));
        } else {
            layer->floats = carve(&c, about.rows * about.cols, sizeof(float));
        }
        layer->bias = carve(&c, about.biases, sizeof(float));
    }
    return c.used;
}

typedef struct {
    qw_tower_math math;
    const qw_packed_layer *layer;
    const float *weight;
} packing;

static void pack_tile(void *context, size_t tile, size_t thread) {
    const packing *p = context;
    size_t first = tile * QW_TILE_ROWS;
    size_t cols = p->layer->cols;
    qw_matrix_part part = {first, qw_min(QW_TILE_ROWS, p->layer->rows - first), 0, cols};
    qw_tower_pack(p->math, &p->layer->matrix, part, p->weight + first * cols, cols, 1);
}

static qw_status load_layer(qw_cpu_tower *t, const qw_tower_weights *weights, size_t index,
                            qw_error *err) {
    const qw_packed_layer *layer = &t->layers[index];
    qw_tower_layer read;
    qw_status st = qw_tower_read_layer(weights, index, t->pool, &read, err);
    if (st == QW_OK && read.bias) memcpy(layer->bias, read.bias, read.biases * sizeof(float));
    if (st == QW_OK && layer->floats)
        memcpy(layer->floats, read.weight, read.rows * read.cols * sizeof(float));
    else if (st == QW_OK)
        qw_pool_run(t->pool, layer->matrix.tiles, pack_tile,
                    &(packing){t->math, layer, read.weight});
    qw_tower_layer_free(&read);
    return st;
}

qw_status qw_cpu_tower_open(const qw_tower_weights *weights, qw_pool *pool, const char *kernels,
                            bool may_round, qw_tower **out, qw_error *err) {
    *out = NULL;
    const qw_kernels *set = NULL;
    QW_TRY(qw_cpu_find_kernels(kernels, &set, err));
    size_t count = qw_tower_layer_count(&weights->shape);
    qw_cpu_tower *t = qw_alloc(1, sizeof *t);
    *t = (qw_cpu_tower){{run, close_tower, set->name, weights->shape.blocks},
                        weights->shape,
                        qw_tower_math_of(set, may_round),
                        pool,
                        .layers = qw_alloc(count, sizeof *t->layers)};
    if (t->math.bf16) t->base.name = "avx512 bfloat16";
    t->base.bytes = lay_out_layers(t, weights, NULL);
    qw_status st = qw_pages_alloc(t->base.bytes, &t->memory, err);
    if (st == QW_OK) lay_out_layers(t, weights, t->memory.data);
    for (size_t i = 0; i < count && st == QW_OK; i++) st = load_layer(t, weights, i, err);
    if (st == QW_OK)
        *out = &t->base;
    else
        close_tower(&t->base);
    return st;
}
