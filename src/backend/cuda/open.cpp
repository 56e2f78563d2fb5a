/* Finding a GPU, and fitting a model into it. */
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/gpu.h"

extern "C" {
#include "base/machine.h"
#include "base/units.h"
}

namespace qw {
namespace {

/* At 8,192 an expert of 256 sees 256 tokens, and its products stop waiting for memory. */
constexpr size_t MAX_PREFILL = 8192;
constexpr size_t MIN_PREFILL = 256;
/* The driver takes more later: kernels load at their first use, and decode's graphs are built. */
constexpr size_t DRIVER_RESERVE_BYTES = 128 * QW_MIB;
/* What its context is taken to have cost, against a limit that the user gave. */
constexpr size_t CONTEXT_BYTES = 640 * QW_MIB;

qw_status find_device(cudaDeviceProp *about, qw_error *err) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) return QW_FAIL(err, QW_NOT_FOUND, "there is no NVIDIA driver on this machine");
    if (driver / 1000 < CUDART_VERSION / 1000)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "the NVIDIA driver is too old: it has CUDA %d.%d, and this build needs %d.0",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaErrorNoDevice)
        return QW_FAIL(err, QW_NOT_FOUND, "the NVIDIA driver sees no GPU");
    CUDA_TRY(error);
    CUDA_TRY(cudaGetDeviceProperties(about, 0));
    if (about->major >= 8) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "the %s has compute capability %d.%d, and qwarm needs 8.0",
                   about->name, about->major, about->minor);
}

/* Chooses the largest prefill pass whose buffers take at most a quarter of what the weights leave.
 */
qw_status plan_memory(Gpu &gpu, const char *card, size_t limit_bytes, qw_error *err) {
    qw_backend &base = gpu.base;
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    CUDA_TRY(cudaMemGetInfo(&free_bytes, &total_bytes));
    /* A GPU that shares the host's memory reports the page cache as used. */
    if (base.shares_memory) free_bytes = qw_machine_memory_now("").available_bytes;
    base.device_bytes = qw_min(free_bytes + CONTEXT_BYTES, limit_bytes ? limit_bytes : SIZE_MAX);
    size_t weight_bytes = qw_weights_arena_bytes(gpu.weights);
    size_t fixed_bytes = CONTEXT_BYTES + DRIVER_RESERVE_BYTES + lay_out_staging(gpu, nullptr);
    size_t taken = weight_bytes + fixed_bytes;
    size_t spare = base.device_bytes - qw_min(taken, base.device_bytes);
    base.best_prefill = MAX_PREFILL;
    while (base.best_prefill > MIN_PREFILL && lay_out(gpu, base.best_prefill, nullptr) > spare / 4)
        base.best_prefill /= 2;
    base.min_prefill = gpu.weights->host_bytes ? base.best_prefill / 2
                                               : qw_min(base.best_prefill, 2 * MIN_PREFILL);
    base.scratch_bytes = fixed_bytes + lay_out(gpu, base.best_prefill, nullptr);
    size_t usable = qw_min(base.device_bytes, free_bytes + CONTEXT_BYTES - CACHE_HEADROOM_BYTES);
    gpu.experts.room_bytes = usable - qw_min(weight_bytes + base.scratch_bytes, usable);
    base.seq_bytes = qw_round_up(gpu.layout.end * sizeof(float), ALLOCATION_BYTES);
    size_t needed = weight_bytes + base.scratch_bytes + base.seq_bytes + page_bytes(gpu);
    if (needed <= base.device_bytes) return QW_OK;
    if (base.device_bytes == limit_bytes)
        return QW_FAIL(err, QW_NO_MEMORY, "the model needs %s of GPU memory, and the limit is %s",
                       qw_format_bytes(needed).text, qw_format_bytes(limit_bytes).text);
    return QW_FAIL(err, QW_NO_MEMORY,
                   "the model needs %s of GPU memory, and the %s has %s free of %s",
                   qw_format_bytes(needed - CONTEXT_BYTES).text, card,
                   qw_format_bytes(free_bytes).text, qw_format_bytes(total_bytes).text);
}

Gpu &gpu_of(qw_weight_arena *arena) {
    return *reinterpret_cast<Gpu *>(reinterpret_cast<char *>(arena) - offsetof(Gpu, arena));
}

void *stage_weights(qw_weight_arena *arena) {
    return gpu_of(arena).transfer.stage();
}

qw_status send_weights(qw_weight_arena *arena, size_t offset, size_t bytes, qw_error *err) {
    Gpu &gpu = gpu_of(arena);
    Transfer &transfer = gpu.transfer;
    CUDA_TRY(transfer.send(const_cast<uint8_t *>(arena->base) + offset, bytes));
    CUDA_TRY(cudaStreamWaitEvent(gpu.stream, transfer.idle[transfer.current], 0));
    return QW_OK;
}

qw_status open_host_part(qw_weight_arena *arena, uint8_t **out, qw_error *err) {
    QW_TRY(pin_experts(gpu_of(arena), err));
    *out = static_cast<uint8_t *>(gpu_of(arena).experts.host.data);
    return QW_OK;
}

cudaError_t upload_rope_freq(Gpu &gpu) {
    const qw_shape &s = *gpu.base.shape;
    uint64_t freq[QW_MAX_HEAD_DIM / 2];
    size_t pairs = s.rotary_dim / 2;
    for (size_t j = 0; j < pairs; j++)
        freq[j] = uint64_t(qw_shape_rope_freq(&s, j) / (2 * M_PI) * 0x1p64);
    return cudaMemcpyAsync(gpu.buffers.rope_freq, freq, pairs * sizeof *freq,
                           cudaMemcpyHostToDevice, gpu.stream);
}

qw_status open_feed(Gpu &gpu, qw_error *err) {
    size_t tokens = gpu.base.best_prefill;
    Feed &feed = gpu.feed;
    CUDA_TRY(cudaMallocHost(reinterpret_cast<void **>(&feed.placements),
                            (tokens + PREFILL_SPANS) * sizeof(Placement)));
    CUDA_TRY(feed.ngrams.open(gpu.weights->table, gpu.pool, tokens));
    return QW_OK;
}

qw_status prepare(Gpu &gpu, qw_pool *pool, const char *kernels, size_t limit_bytes, qw_error *err) {
    cudaDeviceProp about;
    QW_TRY(find_device(&about, err));
    snprintf(gpu.name, sizeof gpu.name, "%s", about.name);
    gpu.device = {about.multiProcessorCount, int(about.sharedMemPerBlockOptin)};
    CUDA_TRY(probe_code(&gpu.device));
    gpu.columns = columns_of(*gpu.base.shape);
    gpu.layout = sequence_layout_of(*gpu.weights);
    gpu.base.shares_memory = about.integrated;
    QW_TRY(choose_cpu_kernels(gpu, kernels, err));
    QW_TRY(plan_memory(gpu, about.name, limit_bytes, err));

    CUDA_TRY(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking));
    gpu.transfer = {pool};
    CUDA_TRY(gpu.transfer.open());
    CUDA_TRY(cudaMallocHost(reinterpret_cast<void **>(&gpu.mailbox), sizeof *gpu.mailbox));
    CUDA_TRY(cudaMallocHost(reinterpret_cast<void **>(&gpu.host_logits),
                            gpu.base.shape->vocab * sizeof(float)));
    if (gpu.base.shape->stream_rank || gpu.offload.kernels)
        QW_TRY(qw_pool_create(qw_pool_threads(pool), &gpu.pool, err));
    if (gpu.base.shape->stream_rank) QW_TRY(open_feed(gpu, err));
    if (gpu.offload.kernels) QW_TRY(open_offload(gpu, err));
    void *weights = nullptr;
    CUDA_TRY(cudaMalloc(&weights, qw_weights_arena_bytes(gpu.weights)));
    gpu.arena = {static_cast<uint8_t *>(weights), stage_weights, send_weights, open_host_part};
    if (gpu.weights->host_bytes) CUDA_TRY(open_expert_cache(gpu));
    size_t bytes = lay_out(gpu, gpu.base.best_prefill, nullptr);
    CUDA_TRY(cudaMalloc(&gpu.block, bytes));
    CUDA_TRY(cudaMemsetAsync(gpu.block, 0, bytes, gpu.stream));
    lay_out(gpu, gpu.base.best_prefill, gpu.block);
    CUDA_TRY(upload_rope_freq(gpu));
    return QW_OK;
}

void close_gpu(qw_backend *backend) {
    Gpu *gpu = reinterpret_cast<Gpu *>(backend);
    if (gpu->stream) {
        cudaStreamSynchronize(gpu->stream);
        free_spare_pages(*gpu);
        free_graphs(*gpu);
        close_offload(*gpu);
        close_expert_cache(*gpu);
        gpu->transfer.close();
        cudaFree(gpu->block);
        cudaFree(const_cast<uint8_t *>(gpu->arena.base));
        cudaFreeHost(gpu->mailbox);
        cudaFreeHost(gpu->host_logits);
        cudaFreeHost(gpu->feed.placements);
        gpu->feed.ngrams.close();
        qw_pool_destroy(gpu->pool);
        cudaStreamDestroy(gpu->stream);
    }
    free(gpu);
}

const qw_backend_ops OPS = {
    .open_seq = open_seq,
    .close_seq = close_seq,
    .reserve = reserve,
    .release = release,
    .set_length = set_length,
    .copy_state = copy_state,
    .copy_rows = copy_rows,
    .share_rows = share_rows,
    .shared_rows = shared_rows,
    .run = run,
    .commit = commit,
    .fetch_logits = fetch_logits,
    .guess = guess,
    .save = save,
    .load = load,
    .open_tower = open_tower,
    .close = close_gpu,
};

} // namespace
} // namespace qw

const bool qw_cuda_is_built = true;

qw_status qw_cuda_open(const qw_weights *weights, qw_pool *pool, const char *kernels,
                       size_t limit_bytes, qw_backend **out, qw_error *err) {
    auto *gpu = static_cast<qw::Gpu *>(qw_alloc(1, sizeof(qw::Gpu)));
    gpu->base = {.ops = &qw::OPS,
                 .name = "cuda",
                 .device_name = gpu->name,
                 .shape = &weights->shape,
                 .has_mtp = weights->has_mtp,
                 .has_topk = true,
                 .takes_images = true,
                 .chains_spans = true,
                 .concurrent_copies = true,
                 .max_draft = qw::DRAFT_TOKENS,
                 .max_decode_tokens = qw::DECODE_TOKENS,
                 .arena = &gpu->arena,
                 .page_rows = qw::PAGE_TOKENS};
    gpu->base.plane_count = qw_list_planes(&weights->shape, weights->has_mtp, gpu->base.planes);
    gpu->weights = weights;
    qw_status st = qw::prepare(*gpu, pool, kernels, limit_bytes, err);
    *out = st == QW_OK ? &gpu->base : nullptr;
    if (st != QW_OK) qw::close_gpu(&gpu->base);
    return st;
}
