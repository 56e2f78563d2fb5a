/* The vision tower's attention, in which every patch sees every other.
 *
 * A block keeps 128 queries of one head in registers, and takes the keys and values 64 at a time
 * while the next are copied. Two blocks share a multiprocessor, so that one's softmax overlaps the
 * other's products. The released heads have 64 or 72 dimensions. Those past 64 are the tail: they
 * share a third panel, and the values' tail goes through mma, since a wgmma would be mostly
 * padding. */
#include "backend/cuda/tensor_core.cuh"
#include "backend/cuda/tower_kernels.h"

namespace qw {
namespace {

constexpr int THREADS = 256;
constexpr int QUERIES = THREADS / 2;
constexpr int KEYS = 64;
constexpr int STAGE_BYTES = 3 * PANEL_BYTES; /* Keys, values, and the tails of both. */
constexpr int SHARED_BYTES = 2 * STAGE_BYTES + 1024;

/* Rows past the image become zero. */
template <int DIM> DEVICE void copy_stage(const TowerAttention &a, int first_key, unsigned stage) {
    auto copy = [&](unsigned to, int is_value, int row, int chunk) {
        int key = min(first_key + row, a.patches - 1);
        copy_async(to, a.head_of(1 + is_value, blockIdx.y) + (key * DIM + chunk * 8),
                   key == first_key + row);
    };
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = i % 2 * 32 + threadIdx.x / 8;
        copy(stage + i / 2 * PANEL_BYTES + panel_offset(row, threadIdx.x % 8), i / 2, row,
             threadIdx.x % 8);
    }
    if constexpr (DIM > 64)
        copy(stage + 2 * PANEL_BYTES + panel_offset(threadIdx.x / 4, threadIdx.x % 4),
             threadIdx.x / 2 % 2, threadIdx.x / 4, 8 + threadIdx.x % 2);
}

/* Of a lane's two rows. */
template <int DIM> struct Rows {
    Fragment queries[DIM / 16];
    Sums sums;
    float tail[8];
    float top[2], total[2];

    DEVICE void load(const TowerAttention &a, int row) {
#pragma unroll
        for (int i = 0; i < DIM / 4; i++)
            queries[i / 4][i % 4] = *reinterpret_cast<const unsigned *>(
                a.head_of(0, blockIdx.y) + min(row + i % 2 * 8, a.patches - 1) * DIM + i / 2 * 8 +
                lane_id() % 4 * 2);
    }

    DEVICE void score(unsigned stage, Sums &scores) const {
        clear(scores);
        begin_products();
#pragma unroll
        for (int i = 0; i < DIM / 16; i++)
            multiply<false>(scores, queries[i], stage + i / 4 * 2 * PANEL_BYTES, i % 4);
        commit_products();
        await_products<0>();
        pin(scores);
    }

    /* Turns scores into weights, and rescales what came before. */
    DEVICE void weigh(const Sums &scores, Fragment (&weights)[4]) {
        float fade[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float best = top[r];
#pragma unroll
            for (int i = 0; i < 16; i++) best = fmaxf(best, scores[i / 2 * 4 + 2 * r + i % 2]);
#pragma unroll
            for (int bit = 1; bit < 4; bit *= 2)
                best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, bit));
            fade[r] = exp2_fast(top[r] - best);
            top[r] = best;
            total[r] *= fade[r];
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            float2 pair = {exp2_fast(scores[2 * i] - top[i % 2]),
                           exp2_fast(scores[2 * i + 1] - top[i % 2])};
            total[i % 2] += pair.x + pair.y;
            weights[i / 4][i % 4] = pack(pair.x, pair.y);
        }
        if (!__any_sync(ALL_LANES, fade[0] != 1 || fade[1] != 1)) return;
#pragma unroll
        for (int i = 0; i < 32; i++) sums[i] *= fade[i / 2 % 2];
#pragma unroll
        for (int i = 0; i < 8; i++) tail[i] *= fade[i / 2 % 2];
    }

    DEVICE void add_values(unsigned stage, const Fragment (&weights)[4]) {
#pragma unroll
        for (int step = 0; DIM > 64 && step < 4; step++) {
            Fragment f;
            load_matrices<true>(f,
                                stage + 2 * PANEL_BYTES +
                                    panel_offset(16 * step + lane_id() % 16, 2 + lane_id() / 16));
            mma(tail, weights[step], f[0], f[1]);
            mma(tail + 4, weights[step], f[2], f[3]);
        }
        pin(sums);
        begin_products();
#pragma unroll
        for (int step = 0; step < 4; step++)
            multiply<true>(sums, weights[step], stage + PANEL_BYTES, step);
        commit_products();
        await_products<0>();
        pin(sums);
    }

    /* Neighbouring lanes trade pairs, so that each has a quad of one of the two rows. */
    DEVICE void store(const TowerAttention &a, int row) const {
        bool odd = lane_id() % 2;
        float totals[2] = {lane_sum(total[0], 1, 4), lane_sum(total[1], 1, 4)};
        float scale = 1 / (odd ? totals[1] : totals[0]);
        row += odd * 8;
#pragma unroll
        for (int j = 0; j < DIM / 8; j++) {
            const float *own = j < 8 ? sums + 4 * j : tail + 4 * (j - 8);
            float x = __shfl_xor_sync(ALL_LANES, odd ? own[0] : own[2], 1);
            float y = __shfl_xor_sync(ALL_LANES, odd ? own[1] : own[3], 1);
            float4 quad = odd ? float4{x, y, own[2], own[3]} : float4{own[0], own[1], x, y};
            int dim = 8 * j + lane_id() % 4 / 2 * 4;
            if (row < a.patches && dim < a.head_dim)
                store_inputs<Phase::PREFILL>(a.out + size_t(row) * a.out_stride,
                                             blockIdx.y * a.head_dim + dim, quad * scale);
        }
    }
};

template <int DIM>
__global__ __launch_bounds__(THREADS,
                             2) void attend_kernel(const __grid_constant__ TowerAttention a) {
    unsigned memory = (dynamic_shared() + 1023) & ~1023U;
    int row = blockIdx.x * QUERIES + warp_id() * 16 + lane_id() / 4;
    Rows<DIM> rows = {.top = {-INFINITY, -INFINITY}};
    copy_stage<DIM>(a, 0, memory);
    rows.load(a, row);
#pragma unroll 1
    for (int key = 0; key < a.patches; key += KEYS) {
        unsigned stage = memory + key / KEYS % 2 * STAGE_BYTES;
        await_copies();
        admit_async();
        __syncthreads();
        if (key + KEYS < a.patches)
            copy_stage<DIM>(a, key + KEYS, 2 * memory + STAGE_BYTES - stage);
        Sums scores;
        rows.score(stage, scores);
        if (key + KEYS > a.patches) {
#pragma unroll
            for (int i = 0; i < 32; i++)
                if (key + i / 4 * 8 + lane_id() % 4 * 2 >= a.patches) scores[i] = -INFINITY;
        }
        Fragment weights[4];
        rows.weigh(scores, weights);
        rows.add_values(stage, weights);
    }
    rows.store(a, row);
}

} // namespace

void launch_tower_attention(const Launch &launch, const TowerAttention &a) {
    start(launch, a.padded_dim() == 64 ? attend_kernel<64> : attend_kernel<QW_MAX_TOWER_HEAD_DIM>,
          dim3(div_up(a.patches, QUERIES), a.heads), THREADS, SHARED_BYTES, a);
}

} // namespace qw
