/* sparse_attention.cuh: what both phases' attention over an indexer's blocks shares. No two tokens
 * share their rows, so a token's queries to one KV head are the 16 rows of the products, and keys
 * and values go straight into registers. Lane 4 g + t has heads g and g + 8. */
#pragma once
#include "backend/cuda/attention.cuh"
#include "backend/cuda/stream_kernels.h"

namespace qw::sparse {

constexpr int DIM = QW_MAX_HEAD_DIM;
constexpr int QUERY_BYTES = 2 * DIM + 64; /* Neighbouring heads lie in different banks. */
constexpr float LOWEST = -1e30F;

/* A token's rows in order: those of its chosen blocks, and then the open block's. */
struct Slots {
    const int *chosen;
    int own_row, kept, count;
    int opening, resume;

    DEVICE Slots(const SparseAttention &s, const Cursor &cursor, int token)
        : chosen(s.chosen + size_t(token) * s.budget),
          own_row(cursor.index + token - cursor.first_token),
          kept(min((own_row + 1) / QW_INDEX_BLOCK, s.budget)),
          count(kept * QW_INDEX_BLOCK + (own_row + 1) % QW_INDEX_BLOCK), opening(cursor.opening),
          resume(cursor.window_start(own_row)) {}

    /* -1 past the last one, and where the window hides it. */
    DEVICE int row(int slot) const {
        if (slot >= count) return -1;
        int index = slot / QW_INDEX_BLOCK;
        int block = index < kept ? chosen[index] : own_row / QW_INDEX_BLOCK;
        int at = block * QW_INDEX_BLOCK + slot % QW_INDEX_BLOCK;
        return at < opening || at >= resume ? at : -1;
    }

    /* Without a row it is the token's own, since even a masked value must be a number. */
    DEVICE const qw_half *key(const Attention &a, const Cursor &cursor, int at, int kv_head) const {
        return key_at(a, cursor.pages, at < 0 ? own_row : at, kv_head);
    }
};

/* A warp starts to copy the queries from `first` on, `step` apart, into shared memory. */
DEVICE void copy_queries(const Attention &a, int token, int kv_head, unsigned to, int first,
                         int step) {
    int group = a.heads / a.kv_heads;
    const qw_half *heads = a.queries + (size_t(kv_head) * a.tokens + token) * group * DIM;
    for (int head = first; head < group; head += step)
        copy_async(to + head * QUERY_BYTES + 16 * lane_id(), heads + head * DIM + 8 * lane_id());
}

/* Values 8 * index and the next seven of a key or a value. */
template <bool QUANTIZED> DEVICE uint4 load_eight(const qw_half *cell, int index) {
    if (!QUANTIZED) return __ldca(reinterpret_cast<const uint4 *>(cell) + index);
    return dequantize(__ldca(reinterpret_cast<const uint2 *>(cell) + index),
                      __ldca(cell + DIM / 2 + 8 * index / QW_KV_SCALE_CODES));
}

/* Sixteen keys, of which the lane has parts of g and g + 8. */
struct Keys {
    uint4 eights[DIM / 32][2];

    template <bool QUANTIZED> DEVICE void load(int half, const qw_half *cell) {
#pragma unroll
        for (int i = 0; i < DIM / 32; i++)
            eights[i][half] = load_eight<QUANTIZED>(cell, 4 * i + lane_id() % 4);
    }

    /* scores[half][2 r + i] is of the lane's head r and of key 8 half + 2 t + i. */
    DEVICE void score(unsigned queries, int group, float (&scores)[2][4]) const {
        int g = lane_id() / 4;
#pragma unroll
        for (int i = 0; i < DIM / 32; i++) {
            unsigned at = queries + 16 * (4 * i + lane_id() % 4);
            auto upper = load_shared<uint4>(at + min(g, group - 1) * QUERY_BYTES);
            auto lower =
                group > 8 ? load_shared<uint4>(at + min(g + 8, group - 1) * QUERY_BYTES) : upper;
#pragma unroll
            for (int half = 0; half < 2; half++)
                multiply_quads(scores[half], upper, lower, eights[i][half]);
        }
    }
};

/* Of sixteen, the four whose scores and values the lane has. */
DEVICE int own_slot(int index) {
    return index / 2 * 8 + lane_id() % 4 * 2 + index % 2;
}

/* Weighted sums of 64 dimensions. sums[j] has dimension 16 t + j of both heads, and the one 8
 * further. */
struct Outputs {
    float sums[8][4];

    /* The lane has dimensions 8 g on of its own slots. A product pairs neighbouring slots. */
    DEVICE void add(const Fragment &weights, const uint4 (&values)[4]) {
#pragma unroll
        for (int j = 0; j < 8; j++) {
            auto pair = [&](int v) {
                return __byte_perm((&values[v].x)[j / 2], (&values[v + 1].x)[j / 2],
                                   j % 2 ? 0x7632 : 0x5410);
            };
            mma(sums[j], weights, pair(0), pair(2));
        }
    }

    /* Dimensions 16 t + 4 index on, of the lane's head r. */
    DEVICE float4 quad(int r, int index) const {
        const float(*from)[4] = sums + index % 2 * 4;
        int c = 2 * r + index / 2;
        return {from[0][c], from[1][c], from[2][c], from[3][c]};
    }
};

} // namespace qw::sparse
