/* Takes the back end's place in a build without the CUDA toolkit. */
#include "backend/backend.h"

const bool qw_cuda_is_built = false;

qw_status qw_cuda_open(const qw_weights *weights, qw_pool *pool, const char *kernels,
                       size_t limit_bytes, qw_backend **out, qw_error *err) {
    *out = NULL;
    return QW_FAIL(err, QW_NOT_FOUND, "this build has no CUDA back end; 'make cuda' builds one");
}
