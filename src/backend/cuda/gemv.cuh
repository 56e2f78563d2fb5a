/* gemv.cuh: what the kernels for decode's products share.
 *
 * A tile's 16 outputs are a sum of terms: one matrix, a gate and an up matrix, or the experts. Each
 * term's columns are cut into splits. The first half of all splits is added up in order, and so is
 * the second. Splits are the same for any number of tokens, so every kernel gives the same bits. */
#pragma once
#include <algorithm>

#include "backend/cuda/slab.cuh"
#include "backend/cuda/top_experts.cuh"

namespace qw {

constexpr int MAX_WARPS = 18; /* Two for each of eight experts and the shared one. */

__host__ DEVICE int terms_of(const GemvPart &part, int active) {
    if (part.finish == Finish::SWIGLU) return 2;
    return part.finish == Finish::RESIDUAL && part.routed ? 1 + active : 1;
}

inline int largest_slab(const Gemv &g) {
    int slab = 0;
    for (const GemvPart *part = g.parts; part < g.parts + g.count; part++)
        slab = std::max({slab, slab_bytes(part->first), slab_bytes(part->second)});
    return slab;
}

/* Knowing only the flagship's layout makes a kernel shorter, and leaves it fewer registers. */
enum class Layouts { MLX_4_BITS, ALL };

/* Calls body(coding, scaling, block_shift). */
template <Layouts LAYOUTS, class Body> DEVICE void with_layout(const Tiles &m, Body body) {
    if constexpr (LAYOUTS == Layouts::MLX_4_BITS)
        body(Coding<QW_INT4>{}, Scaled<Coding<QW_INT4>, QW_AFFINE_BF16>{}, 6);
    else
        with_coding(m.coding, [&](auto coding) {
            with_scaling<decltype(coding)>(
                m.scaling, [&](auto scaling) { body(coding, scaling, m.block_shift); });
        });
}

/* Through a shuffle, or the compiler would read the thread's id again in every round. */
DEVICE int cached_lane_id() {
    return __shfl_sync(ALL_LANES, lane_id(), lane_id()) & 31;
}

/* What finishing a token needs: the rows' residuals and norms, or the stream's sums of squares. */
using FinishInputs = float4[64];

/* A lane's share of the copy of those into shared memory. */
struct FinishCopy {
    const float *from;
    int quads; /* From this lane's on. */
    int stride;

    DEVICE FinishCopy(const Stream &s, const GemvPart &part, int block, int first_token) {
        int lane = lane_id();
        bool adds = part.finish == Finish::RESIDUAL;
        from = adds ? (lane & 4 ? s.norm : s.residual) + block * QW_TILE_ROWS + lane % 4 * 4
                    : s.squares + 4 * lane;
        stride = !adds ? s.width / QW_TILE_ROWS : lane & 4 ? 0 : s.width;
        from += first_token * stride;
        quads = (adds ? 8 : s.width / 64) - lane;
    }

    /* `token` counts from the first. */
    DEVICE void start(FinishInputs &to, int token) const {
#pragma unroll
        for (int i = 0; i < 2; i++)
            copy_async(shared_address(to + 32 * i + lane_id()), from + token * stride + 128 * i,
                       32 * i < quads);
    }
};

/* What the token's sums must be multiplied by: the inverse of its norm, unless they are added to
 * the residual. */
DEVICE float scale_of(const Stream &stream, const GemvPart &part, int token,
                      const FinishInputs &inputs) {
    if (part.finish == Finish::RESIDUAL) return 1;
    float4 sums = inputs[lane_id()] + inputs[32 + lane_id()];
#pragma unroll 1
    for (int i = 256 + 4 * lane_id(); i < stream.width / 16; i += 128)
        sums = sums + load4(stream.squares + token * (stream.width / 16) + i);
    float squares = lane_sum(sums.x + sums.y + sums.z + sums.w);
    return rsqrtf(__fdividef(squares, float(stream.width)) + stream.eps) / HEADROOM;
}

/* The splits' sums lie `stride` bytes apart in shared memory. Lanes 0 to 15 add up the first half
 * of them for their rows, and the others the rest. */
DEVICE float sum_splits(unsigned sums, int splits, int stride) {
    int count = lane_id() < 16 ? splits / 2 : splits - splits / 2;
    sums += lane_id() % 16 * 4 + (lane_id() < 16 ? 0 : splits / 2 * stride);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < MAX_WARPS / 2; i++)
        if (i < count) sum += __uint_as_float(load_shared<unsigned>(sums + i * stride));
    return sum;
}

/* Lanes 0 to 15 have their rows' `first` half of the splits, and the other lanes the second. */
DEVICE void finish(const Gemv &g, const GemvPart &part, const FinishInputs &inputs, int block,
                   int token, float first, float scale) {
    bool writes = lane_id() < QW_TILE_ROWS;
    float second = __shfl_xor_sync(ALL_LANES, first, 16);
    int at = token * part.out_stride + block * QW_TILE_ROWS + lane_id() % 16;
    if (part.finish == Finish::RESIDUAL) {
        const float *before = &inputs->x + lane_id() % 16;
        float value = before[0] + (first + second);
        if (writes) g.stream.residual[at] = value;
        if (writes) store_decode_input(g.stream.input, at, value * before[16] * HEADROOM);
        float squares = lane_sum(value * value, 1, 16);
        if (lane_id() == 0) g.stream.squares[unsigned(at) / QW_TILE_ROWS] = squares;
    } else if (writes && part.finish == Finish::STORE) {
        static_cast<float *>(part.out)[at] = (first + second) * scale;
    } else if (writes) {
        store_decode_input(static_cast<qw_half *>(part.out), at,
                           silu(first * scale) * second * scale);
    }
}

/* Calls add(slab, its first unit, the round's first unit in it, its units) for every round of the
 * units from `first` up to `end`. */
template <class R, class Slabs, class Add>
DEVICE void take_slabs(int first, int end, Slabs &ring, Add add) {
#pragma unroll 1
    for (int slab = first; slab < end; slab += R::SLAB_UNITS) {
        unsigned bytes = ring.await();
        int count = min(R::SLAB_UNITS, end - slab);
#pragma unroll 1
        for (int unit = 0; unit < (R::UNITS == R::SLAB_UNITS ? 1 : count); unit += R::UNITS)
            add(bytes, slab, unit, count);
        ring.refill();
    }
}

/* gemv_mixture.cu: for a routed RESIDUAL part whose terms have `ways` splits each. */
void launch_mixture(const Launch &launch, const Gemv &g, Layouts layouts, int ways);

} // namespace qw
