/* tower.h: what the files of the CPU's vision tower share.
 *
 * A task takes a chunk of patches through all that needs no other patch, so its activations stay in
 * the cache. The image is padded with patches that nothing attends to. */
#pragma once
#include "backend/cpu/tower_matrix.h"

enum {
    /* Chunks are multiples of this: whole tiles of keys, and whole inputs for the merger. */
    QW_CHUNK_STEP = QW_TOKEN_PATCHES * QW_TOWER_INPUTS,
    QW_MAX_CHUNK = 2 * QW_CHUNK_STEP,
};

typedef struct {
    size_t rows, cols;
    qw_tower_matrix matrix;
    float *floats; /* In its place, for a norm and for the table of positions. */
    float *bias;   /* Padded with zeros to whole tiles. */
} qw_packed_layer;

/* The image that is being encoded. */
typedef struct {
    qw_pages memory; /* Every pointer below points into it. */
    qw_pixels pixels;
    size_t patches, padded_patches, chunk;
    qw_rows residual;
    qw_rows mixed;    /* The queries, which attention replaces by its output. */
    qw_rows rotation; /* [y or x]: a quarter of a head's cosines, then its sines. */
    uint16_t *keys, *values;
    qw_rows inputs, outputs; /* [thread][QW_MAX_CHUNK] */
    qw_rows scores;          /* Likewise; a slab wide. */
} qw_tower_image;

typedef struct {
    qw_tower base;
    qw_tower_shape shape;
    qw_tower_math math;
    qw_pool *pool;
    qw_pages memory; /* Of the layers. */
    qw_packed_layer *layers;
    qw_tower_image image;
} qw_cpu_tower;

/* One head's keys as [patch][head_dim], and its values as [head_dim][patch]. */
static inline qw_tower_matrix qw_tower_keys(const qw_cpu_tower *t, size_t head) {
    qw_tower_matrix m = qw_tower_matrix_of(t->image.padded_patches, qw_tower_head_dim(&t->shape));
    if (t->image.keys) m.data = t->image.keys + head * qw_tower_matrix_values(&m);
    return m;
}

static inline qw_tower_matrix qw_tower_values(const qw_cpu_tower *t, size_t head) {
    qw_tower_matrix m = qw_tower_matrix_of(qw_tower_head_dim(&t->shape), t->image.padded_patches);
    if (t->image.values) m.data = t->image.values + head * qw_tower_matrix_values(&m);
    return m;
}

/* --- tower_pass.c --- */

/* Runs one block. The first also embeds the patches, and the last also fills `embeddings`. */
void qw_cpu_tower_run_block(const qw_cpu_tower *tower, size_t block, float *embeddings);
