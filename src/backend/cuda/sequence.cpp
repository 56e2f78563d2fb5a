/* A sequence on the device: its state, its pages of KV and its length.
 *
 * Calls that return nothing ignore errors. Those last, so the next call reports them. */
#include <stdlib.h>

#include <algorithm>

#include "backend/cuda/gpu.h"

namespace qw {
namespace {

qw_half **page_table(const Gpu &gpu, const Sequence &seq) {
    return reinterpret_cast<qw_half **>(seq.memory + gpu.layout.page_table);
}

/* A restore may leave out the MTP layer's rows, and even a masked value must be a number. */
cudaError_t clear_mtp_rows(Gpu &gpu, Sequence &seq, size_t first, size_t end) {
    PageRows mtp = page_rows(gpu, QW_PLANE_MTP_KV);
    size_t bytes = page_bytes(gpu) - mtp.offset;
    for (size_t i = first; i < end && bytes; i++)
        if (cudaError_t error = cudaMemsetAsync(mtp.in(seq.pages[i]), 0, bytes, gpu.stream))
            return error;
    return cudaSuccess;
}

cudaError_t publish_pages(Gpu &gpu, Sequence &seq, size_t first, size_t end) {
    cudaError_t error =
        cudaMemcpyAsync(page_table(gpu, seq) + first, seq.pages + first,
                        (end - first) * sizeof *seq.pages, cudaMemcpyHostToDevice, gpu.stream);
    return error ? error : cudaStreamSynchronize(gpu.stream);
}

void advance(Sequence &seq, size_t tokens) {
    seq.base.length += tokens;
    seq.slot = int((size_t(seq.slot) + tokens) % NGRAM_SLOTS);
}

} // namespace

qw_status open_seq(qw_backend *backend, qw_seq **out, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    void *memory = nullptr;
    *out = nullptr;
    qw_token_log log;
    QW_TRY(qw_token_log_open(backend->shape, &log, err));
    qw_status st = allocate(gpu, &memory, gpu.layout.end * sizeof(float), "state", err);
    if (st != QW_OK) qw_token_log_close(&log);
    QW_TRY(st);
    auto *seq = static_cast<Sequence *>(qw_alloc(1, sizeof(Sequence)));
    seq->log = log;
    seq->memory = static_cast<float *>(memory);
    seq->pages = static_cast<qw_half **>(
        qw_alloc(qw_div_up(backend->shape->context, PAGE_TOKENS), sizeof *seq->pages));
    *out = &seq->base;
    set_length(backend, *out, 0);
    return QW_OK;
}

void close_seq(qw_backend *backend, qw_seq *handle) {
    Sequence &seq = sequence_of(handle);
    release(backend, handle, 0);
    deallocate(gpu_of(backend), seq.memory, gpu_of(backend).layout.end * sizeof(float));
    qw_token_log_close(&seq.log);
    free(seq.pages);
    free(&seq);
}

qw_status reserve(qw_backend *backend, qw_seq *handle, size_t length, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    Sequence &seq = sequence_of(handle);
    assert(length <= qw_round_up(backend->shape->context, PAGE_TOKENS));
    if (length <= handle->capacity) return QW_OK;
    size_t first = handle->capacity / PAGE_TOKENS;
    size_t end = qw_div_up(length, PAGE_TOKENS);
    for (size_t i = first; i < end; i++) {
        qw_status st = take_page(gpu, &seq.pages[i], err);
        if (st == QW_OK) continue;
        while (i > first) give_back_page(gpu, seq.pages[--i]);
        return st;
    }
    handle->capacity = end * PAGE_TOKENS;
    CUDA_TRY(clear_mtp_rows(gpu, seq, first, end));
    CUDA_TRY(publish_pages(gpu, seq, first, end));
    return QW_OK;
}

void release(qw_backend *backend, qw_seq *handle, size_t length) {
    while (handle->capacity >= length + PAGE_TOKENS) {
        handle->capacity -= PAGE_TOKENS;
        size_t page = handle->capacity / PAGE_TOKENS;
        if (qw_page_owners_drop(&sequence_of(handle).owners, page))
            give_back_page(gpu_of(backend), sequence_of(handle).pages[page]);
    }
}

void set_length(qw_backend *backend, qw_seq *handle, size_t length) {
    Gpu &gpu = gpu_of(backend);
    Sequence &seq = sequence_of(handle);
    assert(length <= handle->capacity);
    handle->length = length;
    seq.unsettled = 0;
    if (length > 0) return;
    cudaMemsetAsync(seq.memory, 0, gpu.layout.pending * sizeof(float), gpu.stream);
    cudaStreamSynchronize(gpu.stream); /* Another thread may load it next. */
}

float *begin_snapshot(Sequence &to, const Sequence &from) {
    to.slot = from.slot;
    to.unsettled = 0;
    return to.memory;
}

qw_status copy_state(qw_backend *backend, qw_seq *to, qw_seq *from, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    Sequence &source = sequence_of(from);
    settle(gpu, source);
    CUDA_TRY(cudaMemcpyAsync(begin_snapshot(sequence_of(to), source), source.memory,
                             gpu.layout.pending * sizeof(float), cudaMemcpyDeviceToDevice,
                             gpu.stream));
    CUDA_TRY(cudaStreamSynchronize(gpu.stream)); /* Another thread may save it next. */
    return QW_OK;
}

qw_status share_rows(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count, qw_error *err) {
    assert(count <= from->length && to->capacity == 0);
    size_t pages = count / PAGE_TOKENS;
    qw_page_owners_share(&sequence_of(to).owners, &sequence_of(from).owners, pages);
    std::copy_n(sequence_of(from).pages, pages, sequence_of(to).pages);
    to->capacity = pages * PAGE_TOKENS;
    if (pages > 0) CUDA_TRY(publish_pages(gpu_of(backend), sequence_of(to), 0, pages));
    return QW_OK;
}

size_t shared_rows(qw_backend *, qw_seq *seq, qw_seq *other) {
    return PAGE_TOKENS * qw_page_owners_shared(&sequence_of(seq).owners,
                                               other ? &sequence_of(other).owners : nullptr);
}

qw_status copy_rows(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    assert(count <= from->length && count <= to->capacity);
    for (size_t page = shared_rows(backend, to, from) / PAGE_TOKENS; page * PAGE_TOKENS < count;
         page++)
        for (qw_plane_id plane : PAGED_PLANES) {
            PageRows rows = page_rows(gpu, plane);
            CUDA_TRY(cudaMemcpyAsync(
                rows.in(sequence_of(to).pages[page]), rows.in(sequence_of(from).pages[page]),
                qw_min(PAGE_TOKENS, count - page * PAGE_TOKENS) * rows.row_bytes,
                cudaMemcpyDeviceToDevice, gpu.stream));
        }
    qw_token_log_copy(&sequence_of(to).log, &sequence_of(from).log, count);
    CUDA_TRY(cudaStreamSynchronize(gpu.stream));
    return QW_OK;
}

void settle(Gpu &gpu, Sequence &seq) {
    if (!seq.unsettled) return;
    const qw_shape &s = *gpu.base.shape;
    launch_settling({&gpu.device, gpu.stream, Phase::PREFILL, false}, seq.memory,
                    seq.memory + gpu.layout.pending, int(qw_shape_delta_layers(&s) * s.value_heads),
                    seq.unsettled);
    seq.unsettled = 0;
}

Cursor next_cursor(const Gpu &gpu, const Sequence &seq, int first_token, int tokens) {
    assert(seq.base.length + size_t(tokens) <= seq.base.capacity);
    return {.memory = seq.memory,
            .pages = page_table(gpu, seq),
            .first_token = first_token,
            .tokens = tokens,
            .index = int(seq.base.length),
            .unsettled = seq.unsettled,
            .slot = seq.slot,
            .recent = NO_WINDOW,
            .topk_ids = int(gpu.base.shape->vocab)};
}

Cursor begin_prefill(Gpu &gpu, Sequence &seq, int tokens) {
    settle(gpu, seq);
    Cursor cursor = next_cursor(gpu, seq, 0, tokens);
    advance(seq, size_t(tokens));
    return cursor;
}

/* The pass applies the pending updates. All else that it writes lies beyond the sequence: in KV, in
 * the rings, and as new pending updates. */
Cursor begin_decode(const Gpu &gpu, const qw_span &span, int first_token) {
    Sequence &seq = sequence_of(span.seq);
    Cursor cursor = next_cursor(gpu, seq, first_token, int(span.count));
    seq.unsettled = 0;
    seq.logits_row = first_token + (span.want == QW_LOGITS_LAST ? cursor.tokens - 1 : 0);
    return cursor;
}

qw_status commit(qw_backend *, qw_seq *handle, size_t count, qw_error *) {
    Sequence &seq = sequence_of(handle);
    assert(count <= DRAFT_TOKENS && !seq.unsettled);
    advance(seq, count);
    seq.unsettled = int(count);
    return QW_OK;
}

} // namespace qw
