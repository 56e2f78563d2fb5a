/* Kernels wait in a queue until something needs their results, so that they can overlap. On a
 * stream without kernels, an upload spoils its target at once, and lands only when it is awaited.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <map>
#include <utility>

#include "simt.h"

struct EmulatedStream {
    std::atomic<bool> has_kernels;
    std::deque<std::pair<void *, std::vector<char>>> uploads;
    size_t landed = 0;

    size_t started() const {
        return landed + uploads.size();
    }

    void land(size_t end = SIZE_MAX) {
        for (; landed < end && !uploads.empty(); landed++, uploads.pop_front())
            memcpy(uploads.front().first, uploads.front().second.data(),
                   uploads.front().second.size());
    }
};

struct EmulatedEvent {
    cudaStream_t stream;
    size_t uploads;
};

struct EmulatedGraph {
    std::vector<simt::Kernel> kernels;
};

namespace {

/* An H100's, or a GeForce's. */
constexpr bool IS_HOPPER = EMULATED_ARCH == 90;
constexpr int MULTIPROCESSORS = IS_HOPPER ? 132 : 28;
constexpr size_t SHARED_BYTES = IS_HOPPER ? simt::MAX_SHARED_BYTES : 99 * 1024;
/* Little, so that batches and their buffers are small. */
constexpr size_t MEMORY_BYTES = size_t{640} << 20;

struct Mapping {
    char *start;
    size_t bytes;
    bool on_device;
};

/* Per thread, so that a copy on another thread runs beside the kernels and waits for none. */
thread_local std::vector<simt::Kernel> queue;
thread_local cudaGraph_t capture;
std::map<void *, Mapping> mappings;
std::atomic<long> graphs_launched;

/* With QWARM_EMULATED_FAULT=N, the GPU fails for good in its Nth graph. */
bool has_failed() {
    static const char *fault = getenv("QWARM_EMULATED_FAULT");
    return fault && graphs_launched >= atol(fault);
}

cudaError_t drain() {
    if (capture) simt::fail("only kernels can be captured");
    if (!queue.empty()) simt::run(std::exchange(queue, {}));
    return has_failed() ? cudaErrorIllegalAddress : cudaSuccess;
}

} // namespace

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *about, int) {
    *about = {"emulated GPU", EMULATED_ARCH / 10, EMULATED_ARCH % 10, MULTIPROCESSORS,
              SHARED_BYTES};
    return cudaSuccess;
}

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorIllegalAddress ? "an illegal address" : "out of memory";
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = *total_bytes = MEMORY_BYTES;
    return cudaSuccess;
}

/* It ends where a page begins that cannot be touched. */
cudaError_t cudaMallocHost(void **out, size_t bytes) {
    auto page = size_t(getpagesize());
    bytes = (bytes + 255) / 256 * 256;
    size_t usable = (bytes + page - 1) / page * page;
    auto *start = static_cast<char *>(
        mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
    mprotect(start + usable, page, PROT_NONE);
    *out = start + usable - bytes;
    mappings[*out] = {start, usable + page};
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t bytes) {
    size_t taken = bytes;
    for (const auto &entry : mappings) taken += entry.second.on_device ? entry.second.bytes : 0;
    if (taken > MEMORY_BYTES) return cudaErrorMemoryAllocation;
    cudaError_t error = cudaMallocHost(out, bytes);
    if (error) return error;
    mappings[*out].on_device = true;
    memset(*out, 0xff, bytes);
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    drain();
    if (auto node = mappings.extract(memory))
        munmap(node.mapped().start, node.mapped().bytes);
    else if (memory)
        simt::fail("memory was freed that was not allocated");
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    return cudaFree(memory);
}

cudaError_t cudaHostRegister(void *, size_t, unsigned) {
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **out, void *memory, unsigned) {
    *out = memory;
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *) {
    return drain();
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    if (kind == cudaMemcpyHostToDevice && !stream->has_kernels && !has_failed()) {
        auto *first = static_cast<const char *>(from);
        stream->uploads.emplace_back(to, std::vector<char>(first, first + bytes));
        memset(to, 0xff, bytes);
        return cudaSuccess;
    }
    stream->land();
    if (cudaError_t error = drain()) return error;
    memcpy(to, from, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
    stream->land();
    drain();
    memset(to, byte, bytes);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned) {
    *out = new EmulatedStream();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return drain();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    stream->land();
    return drain();
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t event, unsigned) {
    return cudaEventSynchronize(event);
}

cudaError_t cudaDeviceSynchronize() {
    return drain();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned) {
    *out = new EmulatedEvent();
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    *event = {stream, stream->started()};
    return has_failed() ? cudaErrorIllegalAddress : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (!event->stream) return cudaSuccess;
    if (event->stream->has_kernels) return drain();
    event->stream->land(event->uploads);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, int) {
    capture = new EmulatedGraph();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *out) {
    *out = std::exchange(capture, nullptr);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *out, cudaGraph_t graph, int) {
    *out = new EmulatedGraph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
    graphs_launched++;
    queue.insert(queue.end(), graph->kernels.begin(), graph->kernels.end());
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    return cudaGraphDestroy(graph);
}

cudaError_t emulate_launch(const cudaLaunchConfig_t &c, std::function<void()> body) {
    dim3 grid = c.gridDim;
    unsigned threads = c.blockDim.x * c.blockDim.y * c.blockDim.z;
    if (threads - 1 >= 1024 || grid.x - 1 >= 0x7fffffff || grid.y - 1 >= 0xffff ||
        grid.z - 1 >= 0xffff || c.dynamicSmemBytes > SHARED_BYTES || (c.numAttrs && !IS_HOPPER))
        simt::fail("a launch is past the GPU's limits");
    if (c.stream) c.stream->has_kernels = true;
    if (c.stream) c.stream->land();
    (capture ? capture->kernels : queue)
        .push_back({std::move(body), grid, c.blockDim, int(c.dynamicSmemBytes), c.numAttrs > 0});
    return cudaSuccess;
}
