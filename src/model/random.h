/* random.h: seeded random weights at the released shapes, for tests and benchmarks. */
#pragma once
#include "model/shape.h"
#include "model/tower.h"

/* The model called SHAPE or SHAPE:LAYERS, such as "0.8B", "tiny-moe" or "35B-A3B:8", in any case.
 * The released MoE shapes come in MLX's 4-bit layout, and the others as bf16. An ending such as
 * "@IQ3_XXS" gives every matrix that type instead. */
QW_MUST_USE qw_status qw_random_model(const char *name, qw_shape *shape, qw_source **source,
                                      qw_error *err);

/* A vision tower of the size that the released model of this shape has. */
QW_MUST_USE qw_status qw_random_tower(const qw_shape *model, qw_tower_weights **out, qw_error *err);

/* Values depend only on the seed and on each tensor's name and size, and fit bf16 exactly.
 * Attention is peaked and some heads decay slowly, so that an early token affects late logits. */
qw_source *qw_random_source(uint64_t seed);

/* The same, but each matrix is drawn directly in one of `layouts`, chosen by its name. A matrix
 * whose columns are not whole blocks of its layout is bf16. */
qw_source *qw_random_packed_source(uint64_t seed, const qw_layout *layouts, size_t count);

/* Every pair of coding and scaling that a file can lead to. */
extern const qw_layout qw_all_layouts[];
extern const size_t qw_all_layouts_count;
