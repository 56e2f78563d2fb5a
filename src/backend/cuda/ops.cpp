/* The CUDA back end's side of the seam. */
#include <math.h>
#include <stdlib.h>

#include "backend/cuda/gpu.h"

extern "C" {
#include "base/log.h"
#include "base/units.h"
}

namespace qw {
namespace {

Gpu &gpu_of(qw_backend *backend) {
    return *reinterpret_cast<Gpu *>(backend);
}

/* A copy only fails once the device is lost, and carrying on could save or restore wrong bytes. */
void must(cudaError_t error) {
    if (!error) return;
    qw_warn("the GPU failed, and qwarm must be restarted: %s", cudaGetErrorString(error));
    abort();
}

Cursor cursor_of(const Gpu &gpu, qw_token token) {
    return {token, int(gpu.base.length), gpu.unsettled, gpu.conv_slot};
}

/* Before anything but a step touches the state. */
void settle(Gpu &gpu) {
    if (!gpu.unsettled) return;
    launch_settling({&gpu.device, gpu.stream, Path::BATCH, false}, gpu.buffers.state,
                    gpu.buffers.pending,
                    int(qw_shape_delta_layers(gpu.base.shape) * gpu.base.shape->value_heads));
    must(cudaGetLastError());
    gpu.unsettled = false;
}

void advance(Gpu &gpu, size_t tokens) {
    gpu.base.length += tokens;
    gpu.conv_slot = int((size_t(gpu.conv_slot) + tokens) % CONV_SLOTS);
}

qw_status score(Gpu &gpu, size_t first, size_t end, float *logits, qw_error *err) {
    size_t vocab = gpu.base.shape->vocab;
    for (; first < end; first += LOGIT_ROWS) {
        size_t count = qw_min(LOGIT_ROWS, end - first);
        enqueue_head(gpu, first, count);
        for (size_t i = 0; i < count; i++, logits += vocab)
            CUDA_TRY(gpu.transfer.download(logits,
                                           gpu.buffers.logits + i * size_t(gpu.columns.logits),
                                           vocab * sizeof *logits));
    }
    return QW_OK;
}

qw_status forward(qw_backend *backend, const qw_token *tokens, size_t count, qw_logits want,
                  float *logits, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    assert(backend->length + count <= backend->capacity);
    settle(gpu);
    for (size_t done = 0, batch = 0; done < count; done += batch) {
        batch = qw_min(backend->best_batch, count - done);
        bool score_last = want == QW_LOGITS_LAST && done + batch == count;
        Cursor cursor = cursor_of(gpu, QW_NO_TOKEN);
        CUDA_TRY(gpu.transfer.upload(gpu.buffers.cursor, &cursor, sizeof cursor));
        CUDA_TRY(gpu.transfer.upload(gpu.buffers.tokens, tokens + done, batch * sizeof *tokens));
        enqueue_batch(gpu, batch, score_last || want == QW_LOGITS_ALL);
        advance(gpu, batch);
        if (score_last) QW_TRY(score(gpu, batch - 1, batch, logits, err));
        if (want == QW_LOGITS_ALL)
            QW_TRY(score(gpu, 0, batch, logits + done * backend->shape->vocab, err));
        CUDA_TRY(cudaGetLastError());
    }
    CUDA_TRY(cudaStreamSynchronize(gpu.stream));
    return QW_OK;
}

qw_status capture_step(Gpu &gpu, qw_error *err) {
    cudaGraph_t graph = nullptr;
    CUDA_TRY(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal));
    enqueue_step(gpu);
    cudaError_t launching = cudaGetLastError();
    cudaError_t error = cudaStreamEndCapture(gpu.stream, &graph);
    if (launching) error = launching;
    if (!error) error = cudaGraphInstantiate(&gpu.step_graph, graph, 0);
    if (graph) cudaGraphDestroy(graph);
    CUDA_TRY(error);
    return QW_OK;
}

/* Whatever beats every part's last value is certainly among the best. */
void gather_shortlist(const ShortlistPart *parts, qw_shortlist *out) {
    static_assert(SHORTLIST_PARTS * (SHORTLIST_DEPTH - 1) <= QW_MAX_SHORTLIST);
    float top = -INFINITY;
    float floor = -INFINITY;
    for (const ShortlistPart *p = parts; p < parts + SHORTLIST_PARTS; p++) {
        top = fmaxf(top, p->values[0]);
        floor = fmaxf(floor, p->values[SHORTLIST_DEPTH - 1]);
    }
    float total = 0;
    out->count = 0;
    for (const ShortlistPart *p = parts; p < parts + SHORTLIST_PARTS; p++) {
        total += p->total * expf(p->values[0] - top);
        for (int i = 0; i < SHORTLIST_DEPTH - 1 && p->values[i] > floor; i++)
            out->best[out->count++] = {p->ids[i], p->values[i]};
    }
    out->normalizer = top + logf(total);
}

qw_status step(qw_backend *backend, qw_token token, qw_shortlist *out, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    assert(backend->length < backend->capacity);
    if (!gpu.step_graph) QW_TRY(capture_step(gpu, err));
    gpu.mailbox->cursor = cursor_of(gpu, token);
    CUDA_TRY(cudaGraphLaunch(gpu.step_graph, gpu.stream));
    CUDA_TRY(cudaStreamSynchronize(gpu.stream));
    advance(gpu, 1);
    gpu.unsettled = true;
    gather_shortlist(gpu.mailbox->parts, out);
    return QW_OK;
}

void step_logits(qw_backend *backend, float *logits) {
    Gpu &gpu = gpu_of(backend);
    must(gpu.transfer.download(logits, gpu.buffers.logits, backend->shape->vocab * sizeof *logits));
}

/* All the new pages are one allocation: a restore would otherwise wait for a hundred. */
qw_status reserve(qw_backend *backend, size_t length, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    assert(length <= qw_round_up(backend->shape->context, PAGE_TOKENS));
    if (length <= backend->capacity) return QW_OK;
    size_t first = backend->capacity / PAGE_TOKENS;
    size_t count = qw_div_up(length, PAGE_TOKENS) - first;
    size_t page_halves = PAGE_TOKENS * qw_shape_kv_row_bytes(backend->shape) / sizeof(qw_half);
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
template <class Copy> void for_kv(Gpu &gpu, size_t first, size_t count, Copy copy) {
    size_t row_bytes = qw_shape_kv_row_bytes(gpu.base.shape);
    for (size_t at = first, rows = 0; at < first + count; at += rows) {
        rows = qw_min(first + count - at, PAGE_TOKENS - at % PAGE_TOKENS);
        must(copy(reinterpret_cast<char *>(gpu.pages[at / PAGE_TOKENS]) +
                      at % PAGE_TOKENS * row_bytes,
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
        size_t slot = (size_t(gpu.conv_slot) + 1 + j) % CONV_SLOTS;
        slots = qw_min(QW_CONV_HISTORY - j, CONV_SLOTS - slot);
        must(copy(d.history + slot * channels, offset + j * channels * sizeof(float),
                  slots * channels * sizeof(float)));
    }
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
    for_kv(gpu_of(backend), first, count, download_to(backend, rows));
}

void import_kv(qw_backend *backend, size_t count, const void *rows) {
    assert(backend->length + count <= backend->capacity);
    for_kv(gpu_of(backend), backend->length, count, upload_from(backend, rows));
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
    for (size_t layer = 0; layer < qw_shape_delta_layers(backend->shape); layer++)
        for_state(gpu, layer, [&](void *device, size_t, size_t bytes) {
            return cudaMemsetAsync(device, 0, bytes, gpu.stream);
        });
}

} // namespace

const qw_backend_ops GPU_OPS = {
    .reserve = reserve,
    .forward = forward,
    .step = step,
    .step_logits = step_logits,
    .verify = nullptr,
    .commit = nullptr,
    .set_window = nullptr,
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
