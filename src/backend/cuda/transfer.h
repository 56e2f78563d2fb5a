/* transfer.h: copies between the host's ordinary memory and the device, through two pinned buffers
 * and on a stream of their own, beside the kernels. The pool's threads fill or empty one buffer
 * while the other crosses the bus. */
#pragma once
#include <cuda_runtime_api.h>
#include <pthread.h>

extern "C" {
#include "base/pool.h"
}

namespace qw {

struct Transfer {
    enum class Direction { TO_HOST, TO_DEVICE };
    class Batch;

    qw_pool *pool; /* Borrowed. */
    cudaStream_t stream;
    pthread_mutex_t lock;
    char *buffers[2];
    cudaEvent_t idle[2];
    int current;

    cudaError_t open();
    void close(); /* Also after `open` failed. */

    /* For loading weights, before any batch. `stage` gives the next buffer, of QW_PIECE_BYTES, once
     * it is free, and `send` starts copying it. */
    void *stage();
    cudaError_t send(void *to, size_t bytes);
};

/* Copies runs of device memory to or from consecutive bytes of the host. Batches of different
 * threads run one after another. */
class Transfer::Batch {
  public:
    Batch(Transfer &owner, Direction way, char *bytes);
    ~Batch();

    void add(void *device, size_t bytes);
    /* Waits for the copies, and returns the first error. */
    cudaError_t finish();

  private:
    void add_piece(char *device, size_t bytes);
    void take_downloaded(int buffer);

    Transfer &transfer;
    Direction direction;
    char *host;
    size_t downloading = 0; /* Bytes on their way into the buffer that was filled last. */
    cudaError_t error = cudaSuccess;
};

} // namespace qw
