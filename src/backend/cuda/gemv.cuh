/* gemv.cuh: what the kernels for decode's products share.
 *
 * A tile's 16 outputs are a sum of terms: one matrix, a gate and an up matrix, or the experts. Each
 * term's columns are cut into splits. The first half of all splits is added up in order, and so is
 * the second. Splits are the same for any number of tokens, so every kernel gives the same bits.
 *
 * A warp multiplies only a few slabs, so the host works out all that it can beforehand. */
#pragma once
#include <algorithm>

#include "backend/cuda/slab.cuh"

namespace qw {

constexpr int MAX_WARPS = 18; /* Two for each of eight experts and the shared one. */

/* Knowing only the flagship's layout makes a kernel shorter, and leaves it fewer registers. */
enum class Layouts { MLX_4_BITS, ALL };

/* With fewer registers a kernel spills, which costs more than the warps that it would make room
 * for. More than 96 leave no room for a block of MAX_WARPS. */
constexpr int registers_for(Layouts layouts, int block_tokens) {
    if (layouts == Layouts::MLX_4_BITS) return 64;
    return block_tokens == 1 ? 72 : 96;
}

struct TermPlan {
    Tiles matrix;
    const qw_half *input;
    int split_units, split_bytes;
    int row_bytes; /* Of all splits. */
    int slab_bytes, slots;
};

struct PartPlan {
    TermPlan terms[2]; /* The second stands for all routed experts of a RESIDUAL part. */
    Finish finish;
    int first_block, splits;
    int out_stride;
    void *out;
};

struct GemvPlan {
    int end_blocks[GEMV_PARTS];
    int tokens, warps, ring_bytes;
    bool starts_next_early;
    int split_slabs;   /* The most in any split. */
    Prefetch prefetch; /* Per block of the first token. */
    Stream stream;
    PartPlan parts[GEMV_PARTS];
};

/* A warp's share of a term. It may be empty. */
struct Split {
    const TermPlan &term;
    int first, end; /* Units. */
    int offset, bytes;

    DEVICE Split(const TermPlan &plan, int index)
        : term(plan), first(index * plan.split_units),
          end(min(first + plan.split_units, plan.matrix.units)), offset(index * plan.split_bytes),
          bytes(min(plan.split_bytes, plan.row_bytes - offset)) {}
};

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

/* For one warp of the block. */
DEVICE void prefetch_weights(const Prefetch &prefetch, Prefetch::When now) {
    if (prefetch.when == now && lane_id() == 0 && blockIdx.x == 0)
        prefetch_run(prefetch.data + (blockIdx.z * gridDim.y + blockIdx.y) * prefetch.bytes,
                     prefetch.bytes);
}

/* Brings a split's inputs into the first-level cache, the moment that the kernel before has ended.
 * Once the next kernel asks for its weights, they would queue behind those. */
struct InputPrefetch {
    const qw_half *from;
    int sectors; /* From this lane's on. */
    unsigned sink;

    DEVICE InputPrefetch(const Split &split, const qw_half *row, unsigned ring)
        : from(row + split.first * UNIT_COLS + 16 * lane_id()),
          sectors((split.end - split.first) * 4 - lane_id()),
          sink(ring + RING_SINK_OFFSET + 4 * lane_id()) {}

    DEVICE void start() const {
#pragma unroll
        for (int i = 0; i < RING_SINKS; i++)
            if (32 * i < sectors) copy_cached<4>(sink + 4 * 32 * i, from + 512 * i);
    }
};

/* What adding to a token's residual needs: the tile's values, and then their norm's weights. */
constexpr int RESIDUAL_BYTES = 2 * QW_TILE_ROWS * sizeof(float);

/* `at` is the lane's place in the residual, and `col` that in the norm. */
DEVICE void fetch_residual(const Stream &s, int at, int col, unsigned to) {
    copy_cached<4>(to + 4 * lane_id(), lane_id() < QW_TILE_ROWS ? s.residual + at : s.norm + col);
}

/* The inverse of a token's norm. */
DEVICE float scale_of(const Stream &stream, int token) {
    int quads = unsigned(stream.width) / 64;
    const auto *row = reinterpret_cast<const float4 *>(stream.squares) + token * quads;
    auto quad = [&](int i) { return i < quads ? __ldca(row + i) : float4{}; };
    float4 sums = quad(lane_id()) + quad(32 + lane_id());
#pragma unroll 1
    for (int i = 64 + lane_id(); i < quads; i += 32) sums = sums + quad(i);
    float squares = lane_sum(sums.x + sums.y + sums.z + sums.w);
    return rsqrtf(__fdividef(squares, float(stream.width)) + stream.eps) / HEADROOM;
}

constexpr int SUMS_BYTES = QW_TILE_ROWS * sizeof(float); /* Of a split. */

/* From the shares of four lanes to the split's place in shared memory. */
DEVICE void store_split(unsigned to, int lane, float2 total, float share) {
    total = {lane_sum(total.x, 1, 4) * share, lane_sum(total.y, 1, 4) * share};
    if (lane % 4 == 0) store_shared(to + 2 * lane, total);
}

/* The splits' sums lie `stride` bytes apart in shared memory. Lanes 0 to 15 add up the first half
 * of them for their rows, and the others the rest. */
DEVICE float sum_splits(unsigned sums, int lane, int splits, int stride) {
    int half = unsigned(splits) / 2;
    int count = lane < 16 ? half : splits - half;
    sums += lane % 16 * 4 + (lane < 16 ? 0 : half * stride);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < MAX_WARPS / 2; i++)
        if (i < count) sum += load_float(sums + i * stride);
    return sum;
}

/* In these two, lanes 0 to 15 have their rows' `first` half of the splits, and the other lanes the
 * second. `at` is the row's place in the output. */
DEVICE void add_to_residual(const Stream &s, unsigned fetched, int lane, int at, float first) {
    float before = load_float(fetched + lane % 16 * 4);
    float weight = load_float(fetched + lane % 16 * 4 + SUMS_BYTES);
    float value = before + (first + __shfl_xor_sync(ALL_LANES, first, 16));
    store_if(lane < QW_TILE_ROWS, reinterpret_cast<char *>(s.residual + at),
             __float_as_uint(value));
    store_if(lane < QW_TILE_ROWS, s.input + decode_input_index(at),
             qw_half(pack(value * weight * HEADROOM, 0)));
    store_if(lane == 0, reinterpret_cast<char *>(s.squares + unsigned(at) / QW_TILE_ROWS),
             __float_as_uint(lane_sum(value * value, 1, 16)));
}

DEVICE void store_result(bool gated, void *out, int lane, int at, float first, float scale) {
    float second = __shfl_xor_sync(ALL_LANES, first, 16);
    store_if(lane < QW_TILE_ROWS && !gated,
             reinterpret_cast<char *>(static_cast<float *>(out) + at),
             __float_as_uint((first + second) * scale));
    store_if(lane < QW_TILE_ROWS && gated, static_cast<qw_half *>(out) + decode_input_index(at),
             qw_half(pack(silu(first * scale) * second * scale, 0)));
}

/* Calls add(slab, its first unit, the round's first unit in it, its units) for every round of the
 * split. */
template <class R, class Slabs, class Add>
DEVICE void take_slabs(const Split &split, Slabs &ring, Add add) {
#pragma unroll 1
    for (int slab = split.first; slab < split.end; slab += R::SLAB_UNITS) {
        unsigned bytes = ring.await();
        int count = min(R::SLAB_UNITS, split.end - slab);
#pragma unroll 1
        for (int unit = 0; unit < (R::UNITS == R::SLAB_UNITS ? 1 : count); unit += R::UNITS)
            add(bytes, slab, unit, count);
        ring.refill();
    }
}

/* Gives each warp's ring `slots` of the largest slab, or as many as fit in `room` bytes. */
inline void size_rings(GemvPlan &plan, int slots, int room) {
    int slab = 0;
    for (const PartPlan &part : plan.parts)
        for (const TermPlan &term : part.terms) slab = std::max(slab, term.slab_bytes);
    while (slots > 1 && plan.warps * ring_bytes_for(slots * slab) > room) slots--;
    plan.ring_bytes = ring_bytes_for(slots * slab);
    for (PartPlan &part : plan.parts)
        for (TermPlan &term : part.terms)
            if (term.slab_bytes)
                term.slots = std::min(RING_MAX_SLOTS, slots * slab / term.slab_bytes);
}

/* Each of the blocks that take part fetches as many bytes. */
inline Prefetch share_out(Prefetch prefetch, int blocks) {
    prefetch.bytes = prefetch.bytes / size_t(blocks) & ~size_t{15};
    return prefetch.bytes ? prefetch : Prefetch{};
}

/* The shared memory that a block may need besides its rings. */
constexpr int GEMV_OVERHEAD_BYTES = 2 * 1024 + RESERVED_SHARED_BYTES;

/* gemv_dense.cu and gemv_experts.cu. Both size the plan's rings and share out its prefetch. */
void launch_dense(const Launch &launch, GemvPlan plan, Layouts layouts);
void launch_experts(const Launch &launch, GemvPlan plan, const Router &router, Layouts layouts);

} // namespace qw
