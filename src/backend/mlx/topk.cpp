#include "backend/mlx/topk.h"

#include <algorithm>
#include <cmath>

namespace qw::mlx {
namespace {

constexpr int TOPK_DEPTH = 256;
static_assert(TOPK_DEPTH <= int(QW_MAX_TOPK));
/* Qwen's vocabulary then has 1,940 blocks, and Metal sorts up to 2,048 values in one kernel. */
constexpr int BLOCK_IDS = 128;

/* [row][block][id in the block] */
array in_blocks(const array &logits) {
    int missing = int(qw_round_up(size_t(logits.shape(1)), BLOCK_IDS)) - logits.shape(1);
    array padded = missing ? mx::pad(logits, {1}, {0}, {missing}, array(-INFINITY)) : logits;
    return mx::reshape(padded, {logits.shape(0), -1, BLOCK_IDS});
}

array best_blocks(const array &grid) {
    int count = grid.shape(1);
    return mx::contiguous(
        cut(mx::argsort(mx::max(grid, 2), 1), 1, std::max(count - TOPK_DEPTH, 0), count));
}

} // namespace

Candidates::Candidates(const array &logits) : Candidates(logits, in_blocks(logits)) {}

Candidates::Candidates(const array &logits, const array &grid)
    : blocks(best_blocks(grid)),
      values(mx::contiguous(mx::take_along_axis(grid, mx::expand_dims(blocks, 2), 1))),
      normalizers(mx::logsumexp(logits, 1)), has_all_blocks(grid.shape(1) <= TOPK_DEPTH) {}

/* Ties with the lowest logit in the heap are left out, because it may not hold all of them. */
void Candidates::list(size_t row, size_t ids, qw_topk *out) const {
    size_t count = size_t(blocks.shape(1));
    const uint32_t *block = blocks.data<uint32_t>() + row * count;
    const float *value = values.data<float>() + row * count * BLOCK_IDS;
    /* No block that was left out has a higher logit than the first one here. */
    float floor = has_all_blocks ? -INFINITY : *std::max_element(value, value + BLOCK_IDS);
    auto higher = [](qw_scored a, qw_scored b) { return a.value > b.value; };
    qw_scored *heap = out->best;
    qw_scored *end = heap + TOPK_DEPTH;
    std::fill(heap, end, qw_scored{QW_NO_TOKEN, floor});
    for (size_t i = count * BLOCK_IDS; i-- > 0;) {
        if (!(value[i] > heap->value)) continue;
        size_t id = size_t(block[i / BLOCK_IDS]) * BLOCK_IDS + i % BLOCK_IDS;
        if (id >= ids) continue;
        std::pop_heap(heap, end, higher);
        end[-1] = {qw_token(id), value[i]};
        std::push_heap(heap, end, higher);
    }
    auto is_lowest = [lowest = heap->value](qw_scored s) { return !(s.value > lowest); };
    out->count = size_t(std::remove_if(heap, end, is_lowest) - heap);
    out->normalizer = normalizers.data<float>()[row];
}

} // namespace qw::mlx
