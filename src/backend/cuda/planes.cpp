/* Copies a sequence's planes to and from the host. Any thread may be here; see concurrent_copies.
 */
#include "backend/cuda/gpu.h"

namespace qw {
namespace {

/* Each of these calls copy(on the device, bytes) for the runs of bytes in the host's order. */

template <class Copy>
void for_rows(const Sequence &seq, PageRows rows, size_t first, size_t count, Copy copy) {
    for (size_t at = first, run = 0; at < first + count; at += run) {
        run = qw_min(first + count - at, PAGE_TOKENS - at % PAGE_TOKENS);
        copy(rows.in(seq.pages[at / PAGE_TOKENS]) + at % PAGE_TOKENS * rows.row_bytes,
             run * rows.row_bytes);
    }
}

/* A layer's heads, and then its convolution's inputs in one or two runs of the ring's slots. */
template <class Copy> void for_layer(const Gpu &gpu, const Sequence &seq, size_t layer, Copy copy) {
    DeltaNet d = delta_net_of(gpu, {}, layer, 0);
    size_t channels = qw_shape_conv_channels(gpu.base.shape);
    copy(seq.memory + d.state, size_t(d.value_heads) * QW_DELTA_DIM * QW_DELTA_DIM * sizeof(float));
    for (size_t j = 0, slots = 0; j < QW_CONV_HISTORY; j += slots) {
        size_t slot = (size_t(seq.slot) + RING_SLOTS - QW_CONV_HISTORY + j) % RING_SLOTS;
        slots = qw_min(QW_CONV_HISTORY - j, RING_SLOTS - slot);
        copy(seq.memory + d.history + slot * channels, slots * channels * sizeof(float));
    }
}

template <class Copy> void for_output(const Gpu &gpu, const Sequence &seq, Copy copy) {
    size_t width = gpu.base.shape->hidden;
    size_t slot = (size_t(seq.slot) + RING_SLOTS - 1) % RING_SLOTS;
    copy(seq.memory + gpu.layout.outputs + slot * width, width * sizeof(float));
}

qw_status copy_plane(Gpu &gpu, Sequence &seq, size_t plane, size_t first, size_t count,
                     Transfer::Direction direction, char *host, qw_error *err) {
    /* Only the owning thread can find updates pending. */
    if (plane == QW_PLANE_DELTA && seq.unsettled) {
        settle(gpu, seq);
        CUDA_TRY(cudaStreamSynchronize(gpu.stream));
    }
    Transfer::Batch batch(gpu.transfer, direction, host);
    auto copy = [&](void *device, size_t bytes) { batch.add(device, bytes); };
    if (plane == QW_PLANE_KV) for_rows(seq, model_rows(gpu), first, count, copy);
    if (plane == QW_PLANE_MTP_KV) for_rows(seq, mtp_rows(gpu), first, count, copy);
    if (plane == QW_PLANE_MTP_OUTPUT && count) for_output(gpu, seq, copy);
    for (size_t i = 0; plane == QW_PLANE_DELTA && i < count; i++)
        for_layer(gpu, seq, first + i, copy);
    CUDA_TRY(batch.finish());
    return QW_OK;
}

} // namespace

qw_status save(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
               void *out, qw_error *err) {
    return copy_plane(gpu_of(backend), sequence_of(seq), plane, first, count,
                      Transfer::Direction::TO_HOST, static_cast<char *>(out), err);
}

qw_status load(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
               const void *bytes, qw_error *err) {
    return copy_plane(gpu_of(backend), sequence_of(seq), plane, first, count,
                      Transfer::Direction::TO_DEVICE,
                      const_cast<char *>(static_cast<const char *>(bytes)), err);
}

} // namespace qw
