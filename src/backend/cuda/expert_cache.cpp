#include <string.h>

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

size_t layer_count(const qw_weights &w) {
    return w.shape.layers + w.has_mtp;
}

size_t index_of(const qw_weights &w, const qw_layer &layer) {
    return &layer == &w.mtp.layer ? w.shape.layers : size_t(&layer - w.layers);
}

const qw_matrix &matrix_of(const qw_weights &w, size_t layer, int matrix) {
    const qw_expert_weights &e = (layer < w.shape.layers ? w.layers[layer] : w.mtp.layer).experts;
    return matrix == 0 ? e.gate : matrix == 1 ? e.up : e.down;
}

size_t expert_bytes(const qw_weights &w, size_t layer, int matrix) {
    return qw_matrix_bytes(&matrix_of(w, layer, matrix)) / w.shape.experts;
}

/* Where a matrix starts in a slot. Layers can differ in their layouts. */
size_t slot_offset(const qw_weights &w, size_t layer, int matrix) {
    size_t offset = 0;
    for (size_t i = 0; i < layer * EXPERT_MATRICES + size_t(matrix); i++)
        offset += qw_round_up(expert_bytes(w, i / EXPERT_MATRICES, int(i % EXPERT_MATRICES)), 256);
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
    for (size_t layer = 0; layer < layer_count(w); layer++) {
        ExpertSet cached = cached_experts(cache, layer);
        size_t expert = 0;
        while (cached[expert]) expert++;
        cache.directories[layer].slots[cache.slots->count] = {int(expert),
                                                              cache.slots->clock - (1U << 30)};
        for (int m = 0; m < EXPERT_MATRICES && !error; m++) {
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
    size_t bytes = qw_matrix_bytes(&matrix_of(w, 0, 0));
    for (int round = 0; round < 2; round++) {
        double start = qw_now();
        cudaError_t error = cudaMemcpyAsync(gpu.experts.staging[0], gpu.experts.host, bytes,
                                            cudaMemcpyHostToDevice, gpu.stream);
        if (error || (error = cudaStreamSynchronize(gpu.stream))) return error;
        gpu.base.streaming_seconds = (qw_now() - start) * double(w.host_bytes) / double(bytes);
    }
    return cudaSuccess;
}

template <class T> cudaError_t pin_zeros(T **out, size_t count) {
    cudaError_t error = cudaMallocHost(reinterpret_cast<void **>(out), count * sizeof(T));
    if (!error) memset(*out, 0, count * sizeof(T));
    return error;
}

} // namespace

size_t lay_out_staging(Gpu &gpu, void *block) {
    const qw_weights &w = *gpu.weights;
    ExpertCache &cache = gpu.experts;
    Carver c = {static_cast<char *>(block), 0};
    if (!w.host_bytes) return 0;
    for (int m = 0; m < EXPERT_MATRICES; m++) {
        size_t largest = 0;
        for (size_t layer = 0; layer < layer_count(w); layer++)
            largest = qw_max(largest, qw_matrix_bytes(&matrix_of(w, layer, m)));
        c.carve(cache.staging[m], largest);
    }
    c.carve(cache.addresses, EXPERT_MATRICES * w.shape.experts);
    c.carve(cache.misses, w.shape.experts + 1);
    return c.used;
}

cudaError_t open_expert_cache(Gpu &gpu) {
    const qw_weights &w = *gpu.weights;
    ExpertCache &cache = gpu.experts;
    cache.slot_bytes = qw_round_up(slot_offset(w, layer_count(w), 0), ALLOCATION_BYTES);
    cudaError_t error = cudaMalloc(&cache.block, lay_out_staging(gpu, nullptr));
    lay_out_staging(gpu, cache.block);
    if (!error) error = pin_zeros(&cache.slots, 1);
    if (!error) error = pin_zeros(&cache.directories, layer_count(w));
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
        return QW_FAIL(err, QW_NO_MEMORY, "the experts need %s of host memory, and %s is free",
                       qw_format_bytes(bytes).text, qw_format_bytes(available).text);
    cudaError_t error = cudaMallocHost(reinterpret_cast<void **>(&gpu.experts.host), bytes);
    if (error == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        return QW_FAIL(err, QW_NO_MEMORY,
                       "the NVIDIA driver cannot pin %s of host memory for the experts; "
                       "--backend cpu needs none pinned",
                       qw_format_bytes(bytes).text);
    }
    CUDA_TRY(error);
    CUDA_TRY(time_bus(gpu));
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
    cudaFreeHost(cache.host);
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
    size_t experts = w.shape.experts;
    size_t index = index_of(w, layer);
    Tiles tiles[EXPERT_MATRICES];
    for (int m = 0; m < EXPERT_MATRICES; m++) tiles[m] = tiles_of(matrix_of(w, index, m), experts);
    if (!cache.slots) return {tiles[0], tiles[1], tiles[2]};
    ExpertFetch fetch = {.slots = cache.slots,
                         .directory = cache.directories + index,
                         .router = gpu.buffers.routing.router,
                         .tokens = tokens,
                         .addresses = cache.addresses,
                         .misses = cache.misses};
    for (int m = 0; m < EXPERT_MATRICES; m++) {
        fetch.stacks[m] = {tiles[m].data, cache.staging[m], slot_offset(w, index, m),
                           expert_bytes(w, index, m)};
        tiles[m].addresses = cache.addresses + size_t(m) * experts;
    }
    launch_expert_fetch(launch, fetch);
    return {tiles[0], tiles[1], tiles[2]};
}

/* The pass before has ended, so the staging buffers are free. */
ExpertStream::ExpertStream(const Gpu &owner, int tokens, size_t count) : layers(count) {
    const qw_shape &s = *owner.base.shape;
    bool is_long = size_t(tokens) * s.active_experts >= STREAMING_TOKENS_PER_EXPERT * s.experts;
    if (!owner.experts.slots || !is_long || count == 0) return;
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
        for (size_t first = 0, end = 0; first < w.shape.experts; first = end + 1) {
            for (end = first; end < w.shape.experts && !cached[end];) end++;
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
    if (next == layers) return;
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
    for (size_t layer = 0; layer < qw::layer_count(*gpu.weights); layer++) {
        stats.used += gpu.experts.directories[layer].used;
        stats.fetched += gpu.experts.directories[layer].fetched;
    }
    return stats;
}
