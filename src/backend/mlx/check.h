/* check.h: compares a GPU with MLX's CPU device at start-up, because CI runs only the latter. */
#pragma once
#include "backend/mlx/attention.h"
#include "backend/mlx/tensors.h"

namespace qw::mlx {

/* Runs attention, DeltaNet and a product in each of the model's formats on small inputs: on
 * `device` as the back end will, and on `cpu` in f32. QW_UNSUPPORTED names one that differs. Raises
 * *worst_error to the largest relative error, and leaves `cpu` as the default stream. */
QW_MUST_USE qw_status check_device(const Tensors &tensors, Attention attention, mx::Stream device,
                                   mx::Stream cpu, double *worst_error, qw_error *err);

} // namespace qw::mlx
