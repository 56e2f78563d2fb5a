/* The CUDA back end's side of the seam, and those of its calls that hold and copy a sequence. */
#include "backend/cuda/gpu.h"

extern "C" {
#include "base/units.h"
}

namespace qw {
namespace {

char *rows_in(const Gpu &gpu, size_t page, PageRows rows) {
    return reinterpret_cast<char *>(gpu.pages[page]) + rows.offset;
}

/* All the new pages are one allocation: a restore would otherwise wait for a hundred. */
qw_status reserve(qw_backend *backend, size_t length, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    assert(length <= qw_round_up(backend->shape->context, PAGE_TOKENS));
    if (length <= backend->capacity) return QW_OK;
    size_t first = backend->capacity / PAGE_TOKENS;
    size_t count = qw_div_up(length, PAGE_TOKENS) - first;
    size_t page_halves = page_bytes(gpu) / sizeof(qw_half);
    size_t bytes = qw_max(count * page_halves, 1) * sizeof(qw_half);
    void *block = nullptr;
    cudaError_t error = cudaMalloc(&block, bytes);
    if (error == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        return QW_FAIL(err, QW_NO_MEMORY, "the GPU has no room for %s more of KV",
                       qw_format_bytes(bytes).text);
    }
    CUDA_TRY(error);
    for (size_t i = 0; i < count; i++) {
        gpu.pages[first + i] = static_cast<qw_half *>(block) + i * page_halves;
        gpu.first_pages[first + i] = first;
        /* A restore may leave some of these out, and even a hidden value must be a number. */
        if (backend->mtp)
            must(cudaMemsetAsync(rows_in(gpu, first + i, mtp_rows(gpu)), 0,
                                 PAGE_TOKENS * mtp_rows(gpu).row_bytes, gpu.stream));
    }
    must(gpu.transfer.upload(gpu.buffers.pages + first, gpu.pages + first,
                             count * sizeof *gpu.pages));
    backend->capacity += count * PAGE_TOKENS;
    return QW_OK;
}

void release(qw_backend *backend, size_t length) {
    Gpu &gpu = gpu_of(backend);
    while (backend->capacity > 0) {
        size_t first = gpu.first_pages[backend->capacity / PAGE_TOKENS - 1];
        if (first * PAGE_TOKENS < length) break;
        cudaFree(gpu.pages[first]);
        backend->capacity = first * PAGE_TOKENS;
    }
}

/* Calls copy(on the device, offset on the host, bytes) for each run of rows within a page. */
template <class Copy>
void for_kv(Gpu &gpu, PageRows (*kind)(const Gpu &), size_t first, size_t count, Copy copy) {
    size_t row_bytes = kind(gpu).row_bytes;
    for (size_t at = first, rows = 0; at < first + count; at += rows) {
        rows = qw_min(first + count - at, PAGE_TOKENS - at % PAGE_TOKENS);
        must(copy(rows_in(gpu, at / PAGE_TOKENS, kind(gpu)) + at % PAGE_TOKENS * row_bytes,
                  (at - first) * row_bytes, rows * row_bytes));
    }
}

/* Likewise for a layer's state: the heads, and then the history in one or two runs of slots. */
template <class Copy> void for_state(Gpu &gpu, size_t layer, Copy copy) {
    settle(gpu);
    DeltaNet d = delta_net_of(gpu, {}, layer, 0);
    size_t channels = qw_shape_conv_channels(gpu.base.shape);
    size_t offset = size_t(d.value_heads) * QW_DELTA_DIM * QW_DELTA_DIM * sizeof(float);
    must(copy(d.state, 0, offset));
    for (size_t j = 0, slots = 0; j < QW_CONV_HISTORY; j += slots) {
        size_t slot = (size_t(gpu.slot) + RING_SLOTS - QW_CONV_HISTORY + j) % RING_SLOTS;
        slots = qw_min(QW_CONV_HISTORY - j, RING_SLOTS - slot);
        must(copy(d.history + slot * channels, offset + j * channels * sizeof(float),
                  slots * channels * sizeof(float)));
    }
}

/* And for the last token's output. */
template <class Copy> void for_output(Gpu &gpu, Copy copy) {
    size_t width = gpu.base.shape->hidden;
    size_t slot = (size_t(gpu.slot) + RING_SLOTS - 1) % RING_SLOTS;
    must(copy(gpu.buffers.outputs + slot * width, 0, width * sizeof(float)));
}

auto download_to(qw_backend *backend, void *host) {
    return [=](const void *device, size_t offset, size_t bytes) {
        return gpu_of(backend).transfer.download(static_cast<char *>(host) + offset, device, bytes);
    };
}

auto upload_from(qw_backend *backend, const void *host) {
    return [=](void *device, size_t offset, size_t bytes) {
        return gpu_of(backend).transfer.upload(device, static_cast<const char *>(host) + offset,
                                               bytes);
    };
}

void export_kv(qw_backend *backend, size_t first, size_t count, void *rows) {
    for_kv(gpu_of(backend), model_rows, first, count, download_to(backend, rows));
}

void import_kv(qw_backend *backend, size_t count, const void *rows) {
    assert(backend->length + count <= backend->capacity);
    for_kv(gpu_of(backend), model_rows, backend->length, count, upload_from(backend, rows));
    backend->length += count;
}

void cut(qw_backend *backend, size_t length) {
    backend->length = length;
}

void export_state(qw_backend *backend, size_t layer, void *state) {
    for_state(gpu_of(backend), layer, download_to(backend, state));
}

void import_state(qw_backend *backend, size_t layer, const void *state) {
    for_state(gpu_of(backend), layer, upload_from(backend, state));
}

void reset_state(qw_backend *backend) {
    Gpu &gpu = gpu_of(backend);
    auto clear = [&](void *device, size_t, size_t bytes) {
        return cudaMemsetAsync(device, 0, bytes, gpu.stream);
    };
    for (size_t layer = 0; layer < qw_shape_delta_layers(backend->shape); layer++)
        for_state(gpu, layer, clear);
    if (backend->mtp) for_output(gpu, clear);
}

void set_window(qw_backend *backend, qw_window window) {
    gpu_of(backend).window = window;
}

void export_mtp_rows(qw_backend *backend, size_t first, size_t count, void *rows) {
    for_kv(gpu_of(backend), mtp_rows, first, count, download_to(backend, rows));
}

void import_mtp_rows(qw_backend *backend, size_t first, size_t count, const void *rows) {
    for_kv(gpu_of(backend), mtp_rows, first, count, upload_from(backend, rows));
}

void export_output(qw_backend *backend, float *output) {
    for_output(gpu_of(backend), download_to(backend, output));
}

void import_output(qw_backend *backend, const float *output) {
    for_output(gpu_of(backend), upload_from(backend, output));
}

} // namespace

const qw_mtp_ops GPU_MTP = {guess, export_mtp_rows, import_mtp_rows, export_output, import_output};

const qw_backend_ops GPU_OPS = {
    .reserve = reserve,
    .forward = forward,
    .step = step,
    .step_logits = step_logits,
    .verify = verify,
    .commit = commit,
    .topk = topk,
    .set_window = set_window,
    .export_kv = export_kv,
    .import_kv = import_kv,
    .cut = cut,
    .release = release,
    .export_state = export_state,
    .import_state = import_state,
    .reset_state = reset_state,
    .close = close_gpu,
};

} // namespace qw
