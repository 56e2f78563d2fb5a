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

/* The last `count` rows of a ring, in one or two runs of its slots. */
template <class Copy>
void for_ring(const Sequence &seq, size_t ring, size_t slots, size_t width, size_t count,
              Copy copy) {
    for (size_t j = 0, run = 0; j < count; j += run) {
        size_t slot = (size_t(seq.slot) + slots - count + j) % slots;
        run = qw_min(count - j, slots - slot);
        copy(seq.memory + ring + slot * width, run * width * sizeof(float));
    }
}

/* A layer's heads, and then its convolution's inputs. */
template <class Copy> void for_layer(const Gpu &gpu, const Sequence &seq, size_t layer, Copy copy) {
    DeltaNet d = delta_net_of(gpu, {}, layer, 0);
    copy(seq.memory + d.state, size_t(d.value_heads) * QW_DELTA_DIM * QW_DELTA_DIM * sizeof(float));
    for_ring(seq, d.history, RING_SLOTS, qw_shape_conv_channels(gpu.base.shape), QW_CONV_HISTORY,
             copy);
}

qw_status copy_plane(Gpu &gpu, Sequence &seq, size_t index, size_t first, size_t count,
                     Transfer::Direction direction, char *host, qw_error *err) {
    qw_plane_id plane = gpu.base.planes[index].id;
    if (plane == QW_PLANE_TOKENS) {
        char *rows = reinterpret_cast<char *>(seq.log.rows + first);
        bool saves = direction == Transfer::Direction::TO_HOST;
        memcpy(saves ? host : rows, saves ? rows : host, count * sizeof *seq.log.rows);
        return QW_OK;
    }
    /* Only the owning thread can find updates pending. */
    if (plane == QW_PLANE_DELTA && seq.unsettled) {
        settle(gpu, seq);
        CUDA_TRY(cudaStreamSynchronize(gpu.stream));
    }
    Transfer::Batch batch(gpu.transfer, direction, host);
    auto copy = [&](void *device, size_t bytes) { batch.add(device, bytes); };
    size_t width = qw_shape_residual_width(gpu.base.shape);
    if (gpu.base.planes[index].kind == QW_PLANE_ROWS)
        for_rows(seq, page_rows(gpu, plane), first, count, copy);
    if (plane == QW_PLANE_MTP_OUTPUT)
        for_ring(seq, gpu.layout.outputs, RING_SLOTS, width, count, copy);
    if (plane == QW_PLANE_NGRAM)
        for_ring(seq, gpu.layout.ngram_inputs, NGRAM_SLOTS, width, count * QW_NGRAM_HISTORY, copy);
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
