/* attention.cuh: what the kernels of attention share.
 *
 * The keys are cut into segments, each segment gives a softmax of its own, and those are merged in
 * order. A batch cuts at fixed positions, so that its bits do not depend on the batch. A step cuts
 * by its position alone, into enough segments for every multiprocessor. */
#pragma once
#include "backend/cuda/device.cuh"

namespace qw {

constexpr int KEY_TILE = 64;
constexpr int BATCH_SEGMENT_KEYS = 8192;

/* As many of a pass's tokens as have room for their parts. A row is a token's query to one head. */
struct Wave {
    Attention a;
    Path path;
    int first_token, tokens, segments;

    __host__ DEVICE int group() const {
        return a.heads / a.kv_heads;
    }

    __host__ DEVICE int rows() const {
        return tokens * group();
    }

    DEVICE int segment_keys(int position) const {
        if (path == Path::BATCH) return BATCH_SEGMENT_KEYS;
        return div_up(div_up(position + 1, segments), KEY_TILE) * KEY_TILE;
    }

    DEVICE size_t part(int segment, int kv_head, int row) const {
        return (size_t(kv_head) * rows() + row) * segments + segment;
    }

    DEVICE float *sums(size_t part) const {
        return a.parts + part * a.head_dim;
    }

    /* The greatest score, and the sum of 2^(score - that). */
    DEVICE float2 *softmax(size_t part) const {
        return reinterpret_cast<float2 *>(sums(a.part_rows)) + part;
    }
};

DEVICE qw_half *key_at(const Attention &a, int position, int kv_head) {
    return a.pages[position / PAGE_TOKENS] + size_t(position % PAGE_TOKENS) * a.row_halves +
           a.layer_offset + kv_head * a.head_dim;
}

/* attention_rows.cu. The first normalises and rotates, and appends keys and values. */
void launch_placing(const Launch &launch, const Attention &attention);
void launch_merging(const Launch &launch, const Wave &wave);

} // namespace qw
