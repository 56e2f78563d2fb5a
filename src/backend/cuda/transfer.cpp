#include "backend/cuda/transfer.h"

extern "C" {
#include "model/weights.h"
}

namespace qw {
namespace {

/* Short enough that the bus and the host's copy overlap within a layer's state. */
constexpr size_t PIECE_BYTES = 2 * QW_MIB;
constexpr size_t TASK_BYTES = 64 * QW_KIB;

struct Copy {
    char *to;
    const char *from;
    size_t bytes;
};

void copy_part(void *context, size_t task, size_t) {
    const Copy &c = *static_cast<Copy *>(context);
    size_t at = task * TASK_BYTES;
    memcpy(c.to + at, c.from + at, qw_min(TASK_BYTES, c.bytes - at));
}

void copy(qw_pool *pool, Copy c) {
    qw_pool_run(pool, qw_div_up(c.bytes, TASK_BYTES), copy_part, &c);
}

} // namespace

cudaError_t Transfer::open() {
    pthread_mutex_init(&lock, nullptr);
    if (cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) return error;
    for (int i = 0; i < 2; i++) {
        if (cudaError_t error =
                cudaMallocHost(reinterpret_cast<void **>(&buffers[i]), QW_PIECE_BYTES))
            return error;
        if (cudaError_t error = cudaEventCreateWithFlags(&idle[i], cudaEventDisableTiming))
            return error;
    }
    return cudaSuccess;
}

void Transfer::close() {
    if (stream) cudaStreamSynchronize(stream);
    for (int i = 0; i < 2; i++) {
        if (buffers[i]) cudaFreeHost(buffers[i]);
        if (idle[i]) cudaEventDestroy(idle[i]);
    }
    if (stream) cudaStreamDestroy(stream);
    pthread_mutex_destroy(&lock);
}

void *Transfer::stage() {
    current ^= 1;
    cudaEventSynchronize(idle[current]); /* If this fails, so does `send`. */
    return buffers[current];
}

cudaError_t Transfer::send(void *to, size_t bytes) {
    if (cudaError_t error =
            cudaMemcpyAsync(to, buffers[current], bytes, cudaMemcpyHostToDevice, stream))
        return error;
    return cudaEventRecord(idle[current], stream);
}

Transfer::Batch::Batch(Transfer &owner, Direction way, char *bytes)
    : transfer(owner), direction(way), host(bytes) {
    pthread_mutex_lock(&transfer.lock);
}

Transfer::Batch::~Batch() {
    pthread_mutex_unlock(&transfer.lock);
}

void Transfer::Batch::take_downloaded(int buffer) {
    if (!downloading || error || (error = cudaEventSynchronize(transfer.idle[buffer]))) return;
    copy(transfer.pool, {host, transfer.buffers[buffer], downloading});
    host += downloading;
}

void Transfer::Batch::add_piece(char *device, size_t bytes) {
    char *buffer = static_cast<char *>(transfer.stage());
    if (direction == Direction::TO_DEVICE) {
        copy(transfer.pool, {buffer, host, bytes});
        host += bytes;
        error = transfer.send(device, bytes);
        return;
    }
    error = cudaMemcpyAsync(buffer, device, bytes, cudaMemcpyDeviceToHost, transfer.stream);
    if (!error) error = cudaEventRecord(transfer.idle[transfer.current], transfer.stream);
    take_downloaded(transfer.current ^ 1);
    downloading = bytes;
}

void Transfer::Batch::add(void *device, size_t bytes) {
    for (size_t at = 0; at < bytes && !error; at += PIECE_BYTES)
        add_piece(static_cast<char *>(device) + at, qw_min(PIECE_BYTES, bytes - at));
}

cudaError_t Transfer::Batch::finish() {
    take_downloaded(transfer.current);
    return error ? error : cudaStreamSynchronize(transfer.stream);
}

} // namespace qw
