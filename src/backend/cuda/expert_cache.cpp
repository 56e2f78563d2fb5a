#include <algorithm>
#include <bitset>

#include "backend/cuda/gpu.h"

extern "C" {
#include "backend/cuda/stats.h"
#include "base/clock.h"
#include "base/machine.h"
#include "base/units.h"
}

namespace qw {
namespace {

/* A prefill streams once the average expert gets this many of its tokens. Real routers are uneven,
 * so a shorter one leaves many experts unused. */
constexpr size_t STREAMING_TOKENS_PER_EXPERT = 8;

using ExpertSet = std::bitset<QW_MAX_EXPERTS>;

size_t expert_count(const qw_weights &w) {
    return qw_max(w.shape.experts, 1);
}

qw_matrix matrix_of(const qw_weights &w, size_t layer, int matrix) {
    return qw_weights_offloadable(&w, layer).of[matrix];
}

size_t stack_bytes(const qw_weights &w, size_t layer, int matrix) {
    qw_matrix m = matrix_of(w, layer, matrix);
    return qw_matrix_bytes(&m);
}

size_t expert_bytes(const qw_weights &w, size_t layer, int matrix) {
    return stack_bytes(w, layer, matrix) / expert_count(w);
}

/* Where a matrix starts in a slot. Layers can differ in their layouts. */
size_t slot_offset(const qw_weights &w, size_t layer, int matrix) {
    size_t offset = 0;
    for (size_t i = 0; i < layer * QW_FFN_MATRICES + size_t(matrix); i++)
        offset += qw_round_up(expert_bytes(w, i / QW_FFN_MATRICES, int(i % QW_FFN_MATRICES)), 256);
    return offset;
}

ExpertSet cached_experts(const ExpertCache &cache, size_t layer) {
    ExpertSet set;
    for (int i = 0; i < cache.slots->count; i++)
        set.set(size_t(cache.directories[layer].slots[i].expert));
    return set;
}

/* Each layer gives the slot its first expert that has none. They are the next to be replaced. */
cudaError_t add_slot(Gpu &gpu, uint8_t *memory) {
    const qw_weights &w = *gpu.weights;
    ExpertCache &cache = gpu.experts;
    uint8_t *to = memory;
    cudaError_t error = cudaSuccess;
    for (size_t layer = 0; layer < w.host_layers; layer++) {
        ExpertSet cached = cached_experts(cache, layer);
        size_t expert = 0;
        while (cached[expert]) expert++;
        cache.directories[layer].slots[cache.slots->count] = {int(expert),
                                                              cache.slots->clock - (1U << 30)};
        for (int m = 0; m < QW_FFN_MATRICES && !error; m++) {
            size_t bytes = expert_bytes(w, layer, m);
            error = cudaMemcpyAsync(to, matrix_of(w, layer, m).data + expert * bytes, bytes,
                                    cudaMemcpyHostToDevice, gpu.stream);
            to += qw_round_up(bytes, 256);
        }
    }
    cache.slots->memory[cache.slots->count++] = memory;
    return error;
}

/* The first copy wakes the bus. */
cudaError_t time_bus(Gpu &gpu) {
    const qw_weights &w = *gpu.weights;
    size_t bytes = stack_bytes(w, 0, 0);
    for (int round = 0; round < 2; round++) {
        double start = qw_now();
        cudaError_t error = cudaMemcpyAsync(gpu.experts.staging[0], gpu.experts.host.data, bytes,
                                            cudaMemcpyHostToDevice, gpu.stream);
        if (error || (error = cudaStreamSynchronize(gpu.stream))) return error;
        gpu.base.streaming_seconds = (qw_now() - start) * double(w.host_bytes) / double(bytes);
    }
    return cudaSuccess;
}

/* The bus and the CPU should end together, but the GPU computes its own experts after the fetches.
 * Only a fetch brings an expert into the cache, so the bus always gets some. */
void time_cpu(Gpu &gpu) {
    constexpr double DISCOUNT = 0.8;
    constexpr double LEAST = 0.1;
    gpu.base.cpu_rate =
        qw_ffn_worker_measure(gpu.offload.worker, static_cast<uint8_t *>(gpu.experts.host.data));
    double bus_rate = double(gpu.weights->host_bytes) / gpu.base.streaming_seconds;
    gpu.experts.slots->bus_share =
        float(std::max(LEAST, DISCOUNT * bus_rate / (bus_rate + gpu.base.cpu_rate)));
}

} // namespace

size_t lay_out_staging(Gpu &gpu, void *block) {
    const qw_weights &w = *gpu.weights;
    ExpertCache &cache = gpu.experts;
    Carver c = {static_cast<char *>(block), 0};
    if (!w.host_bytes) return 0;
    for (int m = 0; m < QW_FFN_MATRICES; m++) {
        size_t largest = 0;
        for (size_t layer = 0; layer < w.host_layers; layer++)
            largest = qw_max(largest, stack_bytes(w, layer, m));
        c.carve(cache.staging[m], largest);
    }
    c.carve(cache.addresses, QW_FFN_MATRICES * w.shape.experts);
    c.carve(cache.misses, w.shape.experts + 1);
    return c.used;
}

cudaError_t open_expert_cache(Gpu &gpu) {
    const qw_weights &w = *gpu.weights;
    ExpertCache &cache = gpu.experts;
    cache.slot_bytes = qw_round_up(slot_offset(w, w.host_layers, 0), ALLOCATION_BYTES);
    cudaError_t error = cudaMalloc(&cache.block, lay_out_staging(gpu, nullptr));
    lay_out_staging(gpu, cache.block);
    if (!error) error = pin_zeros(&cache.slots, 1);
    if (!error) error = pin_zeros(&cache.directories, w.host_layers);
    if (!error) error = cudaStreamCreateWithFlags(&cache.stream, cudaStreamNonBlocking);
    for (cudaEvent_t *event : {cache.arrived, cache.arrived + 1, cache.used, cache.used + 1})
        if (!error) error = cudaEventCreateWithFlags(event, cudaEventDisableTiming);
    return error;
}

qw_status pin_experts(Gpu &gpu, qw_error *err) {
    size_t bytes = gpu.weights->host_bytes;
    /* Pinned memory cannot be paged out, so the system would kill a process to find it. */
    size_t available = qw_machine_memory_now("").available_bytes;
    if (bytes > available)
        return QW_FAIL(err, QW_NO_MEMORY, "the weights need %s of host memory, and %s is free",
                       qw_format_bytes(bytes).text, qw_format_bytes(available).text);
    /* The CPU reads huge pages faster than the small ones that the driver would allocate. */
    ExpertCache &cache = gpu.experts;
    QW_TRY(qw_pages_alloc(bytes, &cache.host, err));
    cudaError_t error = cudaHostRegister(cache.host.data, bytes, cudaHostRegisterMapped);
    if (error == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        return QW_FAIL(err, QW_NO_MEMORY,
                       "the NVIDIA driver cannot pin %s of host memory for the weights; "
                       "--backend cpu needs none pinned",
                       qw_format_bytes(bytes).text);
    }
    CUDA_TRY(error);
    CUDA_TRY(
        cudaHostGetDevicePointer(reinterpret_cast<void **>(&cache.mapped), cache.host.data, 0));
    CUDA_TRY(time_bus(gpu));
    if (gpu.offload.worker) time_cpu(gpu);
    return QW_OK;
}

void close_expert_cache(Gpu &gpu) {
    ExpertCache &cache = gpu.experts;
    if (cache.stream) cudaStreamSynchronize(cache.stream);
    cache.room_bytes = 0;
    fit_expert_cache(gpu, 0);
    for (cudaEvent_t event : {cache.arrived[0], cache.arrived[1], cache.used[0], cache.used[1]})
        if (event) cudaEventDestroy(event);
    if (cache.stream) cudaStreamDestroy(cache.stream);
    cudaFree(cache.block);
    cudaFreeHost(cache.directories);
    cudaFreeHost(cache.slots);
    if (cache.mapped) cudaHostUnregister(cache.host.data);
    qw_pages_free(&cache.host);
}

size_t expert_cache_bytes(const Gpu &gpu) {
    return gpu.experts.slots ? size_t(gpu.experts.slots->count) * gpu.experts.slot_bytes : 0;
}

cudaError_t grow_expert_cache(Gpu &gpu, size_t most) {
    ExpertCache &cache = gpu.experts;
    for (; cache.slots && size_t(cache.slots->count) < gpu.base.shape->experts && most > 0;
         most--) {
        size_t taken = gpu.allocated_bytes + expert_cache_bytes(gpu);
        if (taken + cache.slot_bytes > cache.room_bytes) break;
        void *memory = nullptr;
        cudaError_t error = cudaMalloc(&memory, cache.slot_bytes);
        if (error == cudaErrorMemoryAllocation) {
            cudaGetLastError();
            leave_headroom(gpu);
            break;
        }
        if (error || (error = add_slot(gpu, static_cast<uint8_t *>(memory)))) return error;
    }
    return cudaSuccess;
}

void fit_expert_cache(Gpu &gpu, size_t more_bytes) {
    ExpertCache &cache = gpu.experts;
    while (expert_cache_bytes(gpu) > 0 &&
           gpu.allocated_bytes + more_bytes + expert_cache_bytes(gpu) > cache.room_bytes)
        cudaFree(cache.slots->memory[--cache.slots->count]);
}

void leave_headroom(Gpu &gpu) {
    size_t taken = gpu.allocated_bytes + expert_cache_bytes(gpu);
    gpu.experts.room_bytes = taken - qw_min(CACHE_HEADROOM_BYTES, taken);
    fit_expert_cache(gpu, 0);
}

ExpertTiles fetch_experts(const Gpu &gpu, const Launch &launch, const qw_layer &layer, int tokens) {
    const qw_weights &w = *gpu.weights;
    const ExpertCache &cache = gpu.experts;
    size_t experts = expert_count(w);
    size_t index = index_of(w, layer);
    Tiles tiles[QW_FFN_MATRICES];
    for (int m = 0; m < QW_FFN_MATRICES; m++) tiles[m] = tiles_of(matrix_of(w, index, m), experts);
    if (index >= w.host_layers) return {tiles[0], tiles[1], tiles[2]};
    if (!w.shape.experts) {
        for (int m = 0; m < QW_FFN_MATRICES; m++) tiles[m].data = cache.staging[m];
        return {tiles[0], tiles[1], tiles[2]};
    }
    ExpertFetch fetch = {.slots = cache.slots,
                         .directory = cache.directories + index,
                         .router = gpu.buffers.routing.router,
                         .tokens = tokens,
                         .addresses = cache.addresses,
                         .misses = cache.misses};
    if (launch.phase == Phase::DECODE) fetch.handoff = handoff_of(gpu, layer, tokens);
    for (int m = 0; m < QW_FFN_MATRICES; m++) {
        fetch.stacks[m] = {cache.mapped + (tiles[m].data - static_cast<uint8_t *>(cache.host.data)),
                           cache.staging[m], slot_offset(w, index, m), expert_bytes(w, index, m)};
        tiles[m].addresses = cache.addresses + size_t(m) * experts;
    }
    launch_expert_fetch(launch, fetch);
    return {tiles[0], tiles[1], tiles[2]};
}

/* The pass before has ended, so the staging buffers are free. */
ExpertStream::ExpertStream(const Gpu &owner, int tokens, size_t count)
    : layers(qw_min(count, owner.weights->host_layers)) {
    const qw_shape &s = *owner.base.shape;
    bool is_long = size_t(tokens) * s.active_experts >= STREAMING_TOKENS_PER_EXPERT * s.experts;
    if (!is_long || layers == 0) return;
    gpu = &owner;
    send(EXPANDING, 0);
    send(CONTRACTING, 0);
}

void ExpertStream::send(ExpertProduct product, size_t layer) const {
    const qw_weights &w = *gpu->weights;
    const ExpertCache &cache = gpu->experts;
    ExpertSet cached = cached_experts(cache, layer);
    for (int m = product == EXPANDING ? 0 : 2; m < (product == EXPANDING ? 2 : 3); m++) {
        size_t bytes = expert_bytes(w, layer, m);
        for (size_t first = 0, end = 0; first < expert_count(w); first = end + 1) {
            for (end = first; end < expert_count(w) && !cached[end];) end++;
            if (end > first)
                cudaMemcpyAsync(cache.staging[m] + first * bytes,
                                matrix_of(w, layer, m).data + first * bytes, (end - first) * bytes,
                                cudaMemcpyHostToDevice, cache.stream);
        }
    }
    cudaEventRecord(cache.arrived[product], cache.stream);
}

void ExpertStream::await(ExpertProduct product) const {
    if (gpu) cudaStreamWaitEvent(gpu->stream, gpu->experts.arrived[product], 0);
}

void ExpertStream::release(ExpertProduct product, const qw_layer &layer) const {
    if (!gpu) return;
    size_t next = index_of(*gpu->weights, layer) + 1;
    if (next >= layers) return;
    cudaEventRecord(gpu->experts.used[product], gpu->stream);
    cudaStreamWaitEvent(gpu->experts.stream, gpu->experts.used[product], 0);
    send(product, next);
}

} // namespace qw

qw_expert_stats qw_cuda_expert_stats(qw_backend *backend) {
    const qw::Gpu &gpu = qw::gpu_of(backend);
    qw_expert_stats stats = {};
    if (!gpu.experts.slots) return stats;
    stats.cached = size_t(gpu.experts.slots->count);
    for (size_t layer = 0; layer < gpu.weights->host_layers; layer++) {
        stats.used += gpu.experts.directories[layer].totals.used;
        stats.missed += gpu.experts.directories[layer].totals.missed;
        stats.fetched += gpu.experts.directories[layer].totals.fetched;
    }
    return stats;
}

void qw_cuda_set_bus_share(qw_backend *backend, float share) {
    qw::gpu_of(backend).experts.slots->bus_share = share;
}
