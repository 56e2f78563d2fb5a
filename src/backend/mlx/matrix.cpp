#include "backend/mlx/matrix.h"

namespace qw::mlx {

array Matrix::times(const array &x) const {
    array y = scales ? mx::quantized_matmul(x, values, *scales, offsets, /*transpose=*/true,
                                            format.group_cols, format.bits, name_of(format.mode))
                     : mx::matmul(x, mx::transpose(values));
    return mx::astype(row_factors ? y * *row_factors : y, x.dtype());
}

array Matrix::times_experts(const array &x, const std::optional<array> &rows,
                            const array &experts) const {
    array y = scales ? mx::gather_qmm(x, values, *scales, offsets, rows, experts,
                                      /*transpose=*/true, format.group_cols, format.bits,
                                      name_of(format.mode), /*global_scale=*/std::nullopt,
                                      /*sorted_indices=*/!rows)
                     : mx::gather_mm(x, mx::swapaxes(values, 1, 2), rows, experts, !rows);
    if (row_factors) y = y * mx::expand_dims(mx::take(*row_factors, experts, 0), -2);
    return mx::astype(y, x.dtype());
}

array Matrix::take_rows(const array &indices, mx::Dtype type) const {
    auto take = [&](const array &all) { return mx::take(all, indices, 0); };
    array rows = take(values);
    if (scales)
        rows =
            mx::dequantize(rows, take(*scales), offsets ? std::optional(take(*offsets)) : offsets,
                           format.group_cols, format.bits, name_of(format.mode));
    if (row_factors) rows = rows * mx::expand_dims(take(*row_factors), 1);
    return mx::astype(rows, type);
}

} // namespace qw::mlx
