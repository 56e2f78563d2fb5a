/* index_rows.cuh: the indexer's queries, and its keys in the pages. A block's key lies in the row
 * of its last token. The other rows have raw keys, which serve until their block is whole. */
#pragma once
#include "backend/cuda/device.cuh"
#include "backend/cuda/stream_kernels.h"

namespace qw {

DEVICE qw_half *key_row(const Indexing &x, const Cursor &cursor, int row) {
    return cursor.pages[row / PAGE_TOKENS] + size_t(row % PAGE_TOKENS) * x.row_halves +
           x.layer_offset;
}

DEVICE const qw_half *block_key(const Indexing &x, const Cursor &cursor, int block) {
    return key_row(x, cursor, (block + 1) * QW_INDEX_BLOCK - 1);
}

DEVICE float4 rounded(float4 quad) {
    return unpack(uint2{pack(quad.x, quad.y), pack(quad.z, quad.w)});
}

/* For a warp: head 0 is the token's key, and the others its queries. `shared` holds a head. Raw
 * keys of this pass are rounded like those that come from their rows. */
DEVICE void place_index_head(const Indexing &x, const Cursor &cursor, int token, int head,
                             float *shared) {
    int j = lane_id();
    int offset = token - cursor.first_token;
    int row = cursor.index + offset;
    /* It crosses the bus while the kernel before runs. */
    const qw_logged_token *at =
        head > 0 ? &x.placements[token].own : &x.placements[token].block_start;
    float sine = 0;
    float cosine = 0;
    if (j < x.pairs) rope_sincos(x.rope_freq[j] * qw_logged_position(at, j), &sine, &cosine);
    float4 norm = load4((head > 0 ? x.query_norm : x.key_norm) + 4 * j);
    const float *projected =
        x.projected + size_t(token) * INDEX_STRIDE + head * QW_INDEX_DIM + 4 * j;
    qw_half *out = head > 0 ? x.queries + (size_t(token) * QW_INDEX_HEADS + head - 1) * QW_INDEX_DIM
                            : key_row(x, cursor, row);
    bool ends_block = head == 0 && (row + 1) % QW_INDEX_BLOCK == 0;
    float4 earlier = {};
    for (int age = QW_INDEX_BLOCK - 1; ends_block && age > offset; age--)
        earlier = earlier + load4(out - age * x.row_halves + 4 * j);
    have_ready(sine, cosine, out, earlier.x, norm.x);

    await_previous_kernel();
    float4 quad = load4(projected);
    if (head == 0 && !ends_block) return store4(out + 4 * j, quad);
    if (ends_block) {
#pragma unroll
        for (int age = QW_INDEX_BLOCK - 1; age > 0; age--)
            if (age <= offset) earlier = earlier + rounded(load4(projected - age * INDEX_STRIDE));
        quad = (earlier + rounded(quad)) * (1.0F / QW_INDEX_BLOCK);
    }
    float scale = rsqrtf(lane_sum(dot(quad, quad)) / QW_INDEX_DIM + x.eps);
    store4(shared + 4 * j, quad * scale * norm);
    __syncwarp();
    if (j < x.pairs) {
        float first = shared[j];
        shared[j] = first * cosine - shared[j + x.pairs] * sine;
        shared[j + x.pairs] = shared[j + x.pairs] * cosine + first * sine;
    }
    __syncwarp();
    store4(out + 4 * j, load4(shared + 4 * j));
}

} // namespace qw
