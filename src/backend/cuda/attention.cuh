/* attention.cuh: what the kernels of attention share.
 *
 * The keys are cut into segments, each segment gives a softmax of its own, and those are merged in
 * order. Prefill cuts at fixed rows, so that its bits do not depend on how a prompt is split.
 * Decode cuts by the token's row and window alone, into enough segments for every multiprocessor.
 */
#pragma once
#include "backend/cuda/device.cuh"

extern "C" {
#include "backend/kv_cell.h"
}

namespace qw {

constexpr int KEY_TILE = 64;
constexpr int PREFILL_SEGMENT_KEYS = 8192;

/* The first key of the first tile that lies wholly past the window's opening. */
__host__ DEVICE int after_opening(const Cursor &cursor) {
    return div_up(cursor.opening, KEY_TILE) * KEY_TILE;
}

/* Segments have `keys` keys each. They leave out `gap` keys after the opening, which the window
 * hides. That grows in large steps, so that a draft's tokens seldom differ in it. */
struct Cut {
    static constexpr int GAP_STEP = 4 * KEY_TILE;

    int keys, gap;

    __host__ DEVICE Cut(Phase phase, int segments, const Cursor &cursor, int index)
        : keys(PREFILL_SEGMENT_KEYS), gap(0) {
        if (phase == Phase::PREFILL) return;
        int hidden = cursor.window_start(index) / GAP_STEP * GAP_STEP - after_opening(cursor);
        if (hidden > 0) gap = hidden;
        keys = div_up(div_up(index + 1 - gap, segments), KEY_TILE) * KEY_TILE;
    }

    DEVICE bool operator==(const Cut &other) const {
        return keys == other.keys && gap == other.gap;
    }

    DEVICE int first_key(const Cursor &cursor, int segment) const {
        return segment * keys + (segment * keys >= after_opening(cursor) ? gap : 0);
    }

    /* Of a key that is not before the window's start. */
    DEVICE int segment_of(int key) const {
        return (key - gap) / keys;
    }
};

/* As many of a pass's tokens as have room for their parts. A row is a token's query to one head. */
struct Wave {
    Attention a;
    Phase phase;
    int first_token, tokens, segments;
    /* Or NULL. [token][mask_stride]: a bit for each of an indexer's blocks in a tile of keys. */
    const uint16_t *masks;
    int mask_stride;

    __host__ DEVICE int group() const {
        return a.heads / a.kv_heads;
    }

    __host__ DEVICE int rows() const {
        return tokens * group();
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

DEVICE qw_half *key_at(const Attention &a, qw_half *const *pages, int index, int kv_head) {
    return pages[index / PAGE_TOKENS] + size_t(index % PAGE_TOKENS) * a.row_halves +
           a.layer_offset + kv_head * a.cell_halves;
}

/* From 8 codes of a cell to 8 binary16. A code plus 128 becomes the low byte of 1,024. */
DEVICE uint4 dequantize(uint2 codes, qw_half scale) {
    half2 factor = bits_as<half2>(scale * 0x10001U);
    auto pair = [&](unsigned word, unsigned selector) {
        half2 shifted = bits_as<half2>(__byte_perm(word ^ 0x80808080, 0x64646464, selector));
        return bits_as<unsigned>(__hsub2(shifted, bits_as<half2>(0x64806480U)) * factor);
    };
    return {pair(codes.x, 0x4140), pair(codes.x, 0x4342), pair(codes.y, 0x4140),
            pair(codes.y, 0x4342)};
}

/* attention_rows.cu */
void launch_merging(const Launch &launch, const Wave &wave);

} // namespace qw
