/* tower.h: the vision tower on MLX. */
#pragma once
#include "backend/mlx/runner.h"

namespace qw::mlx {

qw_status open_tower(qw_backend *backend, const qw_tower_weights *weights, qw_tower **out,
                     qw_error *err);

} // namespace qw::mlx
