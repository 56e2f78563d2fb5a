/* tower.h: the vision tower's dimensions and tensors, and the parts of its maths that are the same
 * on every back end. backend/reference_tower.c has the whole of it.
 *
 * A token is 2 by 2 patches, and a patch 16 by 16 pixels. Patches are numbered by token, and within
 * a token by rows. */
#pragma once
#include "base/pool.h"
#include "model/source.h"

enum {
    QW_PATCH_PIXELS = 16, /* Along a side, like the next. */
    QW_TOKEN_PIXELS = 32,
    QW_TOKEN_PATCHES = 4,
    QW_PATCH_VALUES = 3 * QW_PATCH_PIXELS * QW_PATCH_PIXELS,
    QW_MAX_TOWER_HEAD_DIM = 80,
};

#define QW_TOWER_EPS 1e-6F /* Of its layer norms. */

/* The size of an image, in tokens. */
typedef struct {
    size_t rows, cols;
} qw_grid;

static inline size_t qw_grid_tokens(qw_grid grid) {
    return grid.rows * grid.cols;
}

/* A resized image. */
typedef struct {
    qw_grid grid;
    const uint8_t *rgb; /* [32 * rows][32 * cols][3] */
} qw_pixels;

typedef struct {
    size_t blocks, width, heads, ffn;
    size_t hidden;               /* The language model's, and so the width of the output. */
    size_t table_side;           /* The table of position embeddings is this many patches square. */
    float mean[3], deviation[3]; /* Of each channel, on a scale of 0 to 1. */
} qw_tower_shape;

static inline size_t qw_tower_head_dim(const qw_tower_shape *shape) {
    return shape->width / shape->heads;
}

/* Each has a weight and a bias. A norm's weight is one row. */
typedef enum {
    /* Once per block: */
    QW_TOWER_ATTENTION_NORM,
    QW_TOWER_QKV, /* [queries | keys | values][width] */
    QW_TOWER_OUT,
    QW_TOWER_FFN_NORM,
    QW_TOWER_UP,
    QW_TOWER_DOWN,
    /* Once: */
    QW_TOWER_PATCHES,   /* [width][QW_PATCH_VALUES], with the file's two frames added up. */
    QW_TOWER_POSITIONS, /* [table_side * table_side][width]; its bias is NULL. */
    QW_TOWER_MERGER_NORM,
    QW_TOWER_MERGER_UP,
    QW_TOWER_MERGER_DOWN,
    QW_TOWER_PARTS,
    QW_TOWER_BLOCK_PARTS = QW_TOWER_PATCHES,
} qw_tower_part;

/* Whether it is the matrix of a product, and not a norm or the table of positions. */
static inline bool qw_tower_part_multiplies(qw_tower_part part) {
    return part != QW_TOWER_ATTENTION_NORM && part != QW_TOWER_FFN_NORM &&
           part != QW_TOWER_MERGER_NORM && part != QW_TOWER_POSITIONS;
}

/* How a file orders the columns of the patch embedding. */
typedef enum {
    QW_PATCH_CHANNELS_FIRST, /* [channel][frame][y][x] */
    QW_PATCH_CHANNELS_LAST,  /* [frame][y][x][channel] */
    QW_PATCH_FRAMES_APART,   /* [channel][y][x], and frame 1 in a tensor whose name ends in ".1". */
} qw_patch_order;

#define QW_TOWER_PREFIX "visual." /* Starts the names of its tensors in a source. */
#define QW_TOWER_PATCH_WEIGHT QW_TOWER_PREFIX "patch_embed.proj.weight"

/* A tower whose tensors were found, and are still in their source. */
typedef struct {
    qw_tower_shape shape;
    qw_source *source;
    qw_patch_order patch_order;
    qw_tensor (*tensors)[2]; /* The weight and the bias of each layer. */
    qw_tensor second_frame;
} qw_tower_weights;

/* Checks the shape and every tensor, and reads nothing large. It takes the source, even if it
 * fails. */
QW_MUST_USE qw_status qw_tower_weights_open(const qw_tower_shape *shape, qw_source *source,
                                            qw_patch_order patch_order, qw_tower_weights **out,
                                            qw_error *err);
void qw_tower_weights_close(qw_tower_weights *weights); /* Accepts NULL. */

/* A tower's layers are those of its blocks, and then the other parts. */
static inline size_t qw_tower_layer_count(const qw_tower_shape *shape) {
    return shape->blocks * QW_TOWER_BLOCK_PARTS + (QW_TOWER_PARTS - QW_TOWER_BLOCK_PARTS);
}

/* `block` is ignored for a part that exists once. */
static inline size_t qw_tower_layer_index(const qw_tower_shape *shape, qw_tower_part part,
                                          size_t block) {
    if (part < QW_TOWER_BLOCK_PARTS) return block * QW_TOWER_BLOCK_PARTS + part;
    return shape->blocks * QW_TOWER_BLOCK_PARTS + (part - QW_TOWER_BLOCK_PARTS);
}

typedef struct {
    qw_tower_part part;
    size_t rows, cols, biases;
    float *weight; /* [rows][cols] */
    float *bias;   /* [biases]: one per row, or per column of a norm. */
} qw_tower_layer;

/* Without its values. */
qw_tower_layer qw_tower_describe_layer(const qw_tower_weights *weights, size_t index);

/* Reads one layer as floats, for a back end to pack as it likes. `pool` may be NULL. One thread at
 * a time may call it. Free `out` even after a failure. */
QW_MUST_USE qw_status qw_tower_read_layer(const qw_tower_weights *weights, size_t index,
                                          qw_pool *pool, qw_tower_layer *out, qw_error *err);
void qw_tower_layer_free(qw_tower_layer *layer);

/* --- Maths --- */

typedef struct {
    size_t y, x;
} qw_patch_place; /* In patches. */

QW_INLINE qw_patch_place qw_patch_place_of(qw_grid grid, size_t patch) {
    size_t token = patch / QW_TOKEN_PATCHES;
    qw_patch_place place = {2 * (token / grid.cols) + patch % 4 / 2,
                            2 * (token % grid.cols) + patch % 2};
    return place;
}

/* The patch's normalised pixels, as [channel][y][x]. */
void qw_tower_patch_values(const qw_tower_shape *shape, qw_pixels pixels, size_t patch,
                           float out[QW_PATCH_VALUES]);

/* A patch's position embedding is the weighted sum of four rows of the table. */
typedef struct {
    size_t rows[4];
    float weights[4];
} qw_position_taps;

/* Bilinear, with the image's corners on the table's. */
QW_INLINE qw_position_taps qw_tower_position_taps(size_t table_side, qw_grid grid, size_t patch) {
    qw_patch_place place = qw_patch_place_of(grid, patch);
    size_t last = table_side - 1;
    size_t height = 2 * grid.rows - 1;
    size_t width = 2 * grid.cols - 1;
    float down = (float)(last * place.y % height) / (float)height;
    float right = (float)(last * place.x % width) / (float)width;
    qw_position_taps taps;
    for (size_t i = 0; i < 4; i++) {
        taps.rows[i] = qw_min(last * place.y / height + i / 2, last) * table_side +
                       qw_min(last * place.x / width + i % 2, last);
        taps.weights[i] = (i / 2 ? down : 1 - down) * (i % 2 ? right : 1 - right);
    }
    return taps;
}

/* Dimensions j and j + head_dim / 2 of a query or key are rotated together. The first quarter of a
 * head turns by the patch's y times frequency j, and the second likewise by its x. */
double qw_tower_frequency(const qw_tower_shape *shape, size_t j);
