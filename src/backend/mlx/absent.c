/* Takes the back end's place in a build without MLX. */
#include "backend/backend.h"

const bool qw_mlx_is_built = false;

qw_status qw_mlx_open(const qw_weights *weights, qw_pool *pool, qw_mlx_device device,
                      size_t limit_bytes, qw_backend **out, qw_error *err) {
    *out = NULL;
    return QW_FAIL(err, QW_NOT_FOUND, "this build has no MLX back end; 'make mlx' builds one");
}
