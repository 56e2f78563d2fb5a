/* The device's memory that is taken and given back between passes: states, pages of KV and the
 * tower. The expert cache has what they leave. */
#include "backend/cuda/gpu.h"

extern "C" {
#include "base/units.h"
}

namespace qw {

qw_status allocate(Gpu &gpu, void **out, size_t bytes, const char *what, qw_error *err) {
    size_t rounded = qw_round_up(bytes, ALLOCATION_BYTES);
    fit_expert_cache(gpu, rounded);
    cudaError_t error = cudaSuccess;
    while ((error = cudaMalloc(out, qw_max(bytes, 1))) == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        if (gpu.spare.count)
            free_spare_pages(gpu);
        else if (expert_cache_bytes(gpu))
            leave_headroom(gpu);
        else
            return QW_FAIL(err, QW_NO_MEMORY, "the GPU has no room for %s more of %s",
                           qw_format_bytes(bytes).text, what);
    }
    CUDA_TRY(error);
    gpu.allocated_bytes += rounded;
    return QW_OK;
}

void deallocate(Gpu &gpu, void *memory, size_t bytes) {
    if (!memory) return;
    cudaFree(memory);
    gpu.allocated_bytes -= qw_round_up(bytes, ALLOCATION_BYTES);
}

qw_status take_page(Gpu &gpu, qw_half **out, qw_error *err) {
    if (!gpu.spare.count)
        return allocate(gpu, reinterpret_cast<void **>(out), page_bytes(gpu), "KV", err);
    *out = gpu.spare.pages[--gpu.spare.count];
    return QW_OK;
}

void give_back_page(Gpu &gpu, qw_half *page) {
    /* The expert cache has a better use for the room. */
    if (gpu.experts.slots || gpu.spare.count == QW_COUNT(gpu.spare.pages))
        deallocate(gpu, page, page_bytes(gpu));
    else
        gpu.spare.pages[gpu.spare.count++] = page;
}

void free_spare_pages(Gpu &gpu) {
    while (gpu.spare.count) deallocate(gpu, gpu.spare.pages[--gpu.spare.count], page_bytes(gpu));
}

} // namespace qw
