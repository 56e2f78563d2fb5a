/* tower_kernels.h: what the vision tower launches, besides the products of gemm.cu. The notes of
 * kernels.h apply. Rows of a product's inputs are padded to whole units, with finite values. */
#pragma once
#include "backend/cuda/kernels.h"

extern "C" {
#include "model/tower.h"
}

namespace qw {

/* --- tower_rows.cu --- */

/* inputs[patch][QW_PATCH_VALUES] = the normalised pixels, which are on the device. */
void launch_patches(const Launch &launch, const qw_tower_shape &shape, qw_pixels pixels,
                    qw_half *inputs);

/* residual (+)= update + bias; then, with a norm, inputs = the normalised residual. */
struct TowerUpdate {
    float *residual; /* [row][width] */
    int rows, width;
    bool accumulates;
    const qw_half *update; /* At HEADROOM. */
    int update_stride;
    const float *bias;

    const float *table; /* Of position embeddings, which are added too; or NULL. */
    size_t table_side;
    qw_grid grid;

    const float *norm, *norm_bias; /* Or NULL. */
    qw_half *inputs;
    int joined, input_stride; /* This many rows lie side by side in an input. */
};

void launch_tower_update(const Launch &launch, const TowerUpdate &update);

/* Turns a product's results into gelu(result + bias), as the next product's inputs, in place. */
struct Gelu {
    qw_half *values;
    int rows, cols, stride;
    const float *bias; /* [stride] */
    bool exact;        /* With erf, and not with tanh. */
};

void launch_gelu(const Launch &launch, const Gelu &gelu);

struct TowerAttention {
    qw_grid grid;
    int patches, heads, head_dim;
    const qw_half *projected; /* [patch][queries | keys | values], without their bias. */
    int stride;
    const float *bias;
    float frequencies[QW_MAX_TOWER_HEAD_DIM / 2];
    qw_half *placed; /* [query, key, value][head][patch][padded_dim()] */
    qw_half *out;    /* The next product's inputs. */
    int out_stride;

    __host__ __device__ int padded_dim() const {
        return head_dim <= 64 ? 64 : QW_MAX_TOWER_HEAD_DIM;
    }

    __host__ __device__ qw_half *head_of(int kind, int head) const {
        return placed + size_t(kind * heads + head) * size_t(patches * padded_dim());
    }
};

/* Adds the bias, rotates and scales, and fills `placed`. */
void launch_tower_placing(const Launch &launch, const TowerAttention &attention);

/* --- tower_attention.cu --- */

/* From `placed` to `out`. */
void launch_tower_attention(const Launch &launch, const TowerAttention &attention);

} // namespace qw
