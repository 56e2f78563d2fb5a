/* matrix.h: a matrix of weights in one of MLX's formats, and its products. */
#pragma once
#include "backend/mlx/arrays.h"

namespace qw::mlx {

enum class Mode { FLOATS, AFFINE, MXFP4, MXFP8, NVFP4 };

/* The names after the first are MLX's. */
inline const char *name_of(Mode mode) {
    static const char *const NAMES[] = {"float", "affine", "mxfp4", "mxfp8", "nvfp4"};
    return NAMES[size_t(mode)];
}

struct Format {
    Mode mode;
    int bits, group_cols; /* Both 0 for plain floats. */
    qw_coding floats;     /* The type of those, or of affine scales and offsets. */

    bool operator==(const Format &) const = default;
};

inline mx::Dtype dtype_of(qw_coding type) {
    return type == QW_F16 ? mx::float16 : type == QW_BF16 ? mx::bfloat16 : mx::float32;
}

/* [out][in], or [expert][out][in]. Products have the type of x. */
struct Matrix {
    Format format;
    array values;
    std::optional<array> scales = {}, offsets = {};
    /* f32 [out] or [expert][out]: the second scale of NVFP4, which some files have. */
    std::optional<array> row_factors = {};

    array times(const array &x) const;
    /* x is [row][1][in]. Without `rows`, row i goes to experts[i], and those must be sorted, which
     * is Metal's fast case for many rows. */
    array times_experts(const array &x, const std::optional<array> &rows,
                        const array &experts) const;
    array take_rows(const array &indices, mx::Dtype type) const;
};

} // namespace qw::mlx
