#include "backend/cuda/transfer.h"

extern "C" {
#include "model/weights.h"
}

namespace qw {
namespace {

/* Short enough that a layer's state is pipelined too. */
constexpr size_t LEG_BYTES = 2 * QW_MIB;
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
    for (int i = 0; i < 2; i++) {
        if (buffers[i]) cudaFreeHost(buffers[i]);
        if (idle[i]) cudaEventDestroy(idle[i]);
    }
}

void *Transfer::stage() {
    turn ^= 1;
    cudaEventSynchronize(idle[turn]); /* If this fails, so does `send`. */
    return buffers[turn];
}

cudaError_t Transfer::send(void *to, size_t bytes) {
    if (cudaError_t error =
            cudaMemcpyAsync(to, buffers[turn], bytes, cudaMemcpyHostToDevice, stream))
        return error;
    return cudaEventRecord(idle[turn], stream);
}

cudaError_t Transfer::upload(void *to, const void *from, size_t bytes) {
    for (size_t at = 0; at < bytes; at += LEG_BYTES) {
        size_t leg = qw_min(LEG_BYTES, bytes - at);
        copy(pool, {static_cast<char *>(stage()), static_cast<const char *>(from) + at, leg});
        if (cudaError_t error = send(static_cast<char *>(to) + at, leg)) return error;
    }
    return cudaSuccess;
}

cudaError_t Transfer::download(void *to, const void *from, size_t bytes) {
    size_t legs = qw_div_up(bytes, LEG_BYTES);
    auto size = [&](size_t leg) { return qw_min(LEG_BYTES, bytes - leg * LEG_BYTES); };
    for (size_t leg = 0; leg <= legs; leg++) {
        if (leg < legs) {
            cudaError_t error =
                cudaMemcpyAsync(buffers[leg % 2], static_cast<const char *>(from) + leg * LEG_BYTES,
                                size(leg), cudaMemcpyDeviceToHost, stream);
            if (error || (error = cudaEventRecord(idle[leg % 2], stream))) return error;
        }
        if (leg == 0) continue;
        if (cudaError_t error = cudaEventSynchronize(idle[(leg - 1) % 2])) return error;
        copy(pool, {static_cast<char *>(to) + (leg - 1) * LEG_BYTES, buffers[(leg - 1) % 2],
                    size(leg - 1)});
    }
    return cudaSuccess;
}

} // namespace qw
