/* transfer.h: copies between the host's ordinary memory and the device, through two pinned buffers.
 * The pool's threads fill or empty one while the other crosses the bus. */
#pragma once
#include <cuda_runtime_api.h>

extern "C" {
#include "base/pool.h"
}

namespace qw {

struct Transfer {
    cudaStream_t stream; /* Borrowed, like the pool. */
    qw_pool *pool;
    char *buffers[2];
    cudaEvent_t idle[2];
    int turn;

    cudaError_t open();
    void close(); /* Accepts a zeroed value. */

    /* Gives the next buffer, of QW_PIECE_BYTES, once it is free; `send` starts it on its way. */
    void *stage();
    cudaError_t send(void *to, size_t bytes);

    /* Returns as soon as `from` may change again. */
    cudaError_t upload(void *to, const void *from, size_t bytes);
    cudaError_t download(void *to, const void *from, size_t bytes);
};

} // namespace qw
