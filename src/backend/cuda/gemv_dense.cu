/* The products of decode that all tokens have in common.
 *
 * A block makes 16 outputs for up to eight tokens, with a warp for each split. A warp streams its
 * weights through a ring of its own in shared memory, and fills that before it waits for the kernel
 * before: the memory stays busy from one phase to the next. */
#include "backend/cuda/gemv.cuh"

namespace qw {
namespace {

constexpr int BLOCK_TOKENS = 8;
constexpr int SLOTS = 2; /* More keep the next kernel out of shared memory. */

/* A block's shared memory has each token's residual, the sums of a single token, then the rings. */
__host__ DEVICE constexpr int sums_offset(int tokens) {
    return tokens * RESIDUAL_BYTES;
}

__host__ DEVICE constexpr int rings_offset(int tokens) {
    return sums_offset(tokens) + (tokens == 1 ? MAX_WARPS * SUMS_BYTES : 0);
}

static_assert(rings_offset(1) % LINE_BYTES == 0);

/* A warp's place in the product. */
struct Job {
    int lane, warp;
    unsigned memory;
    const PartPlan &part;
    int tile;
    Split split;

    static DEVICE const PartPlan &part_of(const GemvPlan &plan) {
        int index = 0;
#pragma unroll
        for (int i = 0; i + 1 < GEMV_PARTS; i++) index += blockIdx.y >= plan.end_blocks[i];
        return plan.parts[index];
    }

    DEVICE explicit Job(const GemvPlan &plan)
        : lane(held(lane_id()) & 31), warp(warp_id()), memory(held_uniform(dynamic_shared())),
          part(part_of(plan)), tile(blockIdx.y - part.first_block),
          split(part.terms[warp >= part.splits], warp >= part.splits ? warp - part.splits : warp) {}

    DEVICE SlabRing<false> start_ring(unsigned at) const {
        const TermPlan &term = split.term;
        SlabRing<false> ring(at, term.slots, term.slab_bytes, split.bytes);
        ring.start(term.matrix.data + size_t(tile) * term.matrix.tile_bytes + split.offset);
        return ring;
    }

    DEVICE int col() const {
        return tile * QW_TILE_ROWS + lane % QW_TILE_ROWS;
    }
};

template <Layouts LAYOUTS>
__global__ __maxnreg__(registers_for(LAYOUTS,
                                     1)) void token_kernel(const __grid_constant__ GemvPlan plan) {
    Job job(plan);
    const TermPlan &term = job.split.term;
    unsigned ring_memory = job.memory + rings_offset(1) + job.warp * plan.ring_bytes;
    SlabRing ring = job.start_ring(ring_memory);
    if (job.warp == 1) prefetch_weights(plan.prefetch, Prefetch::When::AT_START);
    InputPrefetch inputs(job.split, term.input, ring_memory);
    int at = held(job.col());
    Finish finish = job.part.finish;
    if (plan.starts_next_early) allow_next_kernel();
    await_previous_kernel();
    inputs.start();
    float scale = 1;
    if (job.warp == 0 && finish == Finish::RESIDUAL)
        fetch_residual(plan.stream, at, at, job.memory);
    allow_next_kernel();
    /* Meanwhile the other warps keep the multiprocessor busy. */
    if (job.warp == 0 && finish != Finish::RESIDUAL) scale = scale_of(plan.stream, 0);

    float2 total = {0, 0};
    with_layout<LAYOUTS>(term.matrix, [&](auto coding, auto scaling, int block_shift) {
        using R = Round<decltype(coding), decltype(scaling)>;
        R round(term.matrix, block_shift, term.input, job.lane);
        take_slabs<R>(job.split, ring, [&](auto... where) { round.add_to(total, where...); });
    });
    unsigned sums = job.memory + sums_offset(1);
    store_split(sums + job.warp * SUMS_BYTES, job.lane, total, 1);
    await_copies();
    __syncthreads();
    if (job.warp > 0) {
        if (job.warp == 1) prefetch_weights(plan.prefetch, Prefetch::When::AT_END);
        return;
    }
    float first = sum_splits(sums, job.lane, plan.warps, SUMS_BYTES);
    if (finish == Finish::RESIDUAL)
        add_to_residual(plan.stream, job.memory, job.lane, at, first);
    else
        store_result(finish == Finish::SWIGLU, job.part.out, job.lane, at, first, scale);
}

/* Warp t finishes token t. The warps leave their sums in their rings. */
template <Layouts LAYOUTS>
__global__ __maxnreg__(registers_for(LAYOUTS, BLOCK_TOKENS)) void tokens_kernel(
    const __grid_constant__ GemvPlan plan) {
    Job job(plan);
    const TermPlan &term = job.split.term;
    const Stream &s = plan.stream;
    int first_token = blockIdx.x * BLOCK_TOKENS;
    int tokens = min(BLOCK_TOKENS, plan.tokens - first_token);
    unsigned rings = job.memory + rings_offset(BLOCK_TOKENS);
    unsigned ring_memory = rings + job.warp * plan.ring_bytes;
    SlabRing ring = job.start_ring(ring_memory);
    if (job.warp == 1) prefetch_weights(plan.prefetch, Prefetch::When::AT_START);
    bool adds = job.part.finish == Finish::RESIDUAL;
    auto place_of = [&](int t) { return (first_token + t) * job.part.out_stride + job.col(); };
    if (plan.starts_next_early) allow_next_kernel();
    await_previous_kernel();
#pragma unroll 1
    for (int t = job.warp; t < tokens; t += plan.warps) {
        unsigned to = job.memory + t * RESIDUAL_BYTES;
        int squares = s.width / QW_TILE_ROWS;
        if (adds)
            fetch_residual(s, place_of(t), job.col(), to);
        else if (8 * job.lane < squares) /* Into the first-level cache. */
            copy_cached<4>(to + 4 * job.lane,
                           s.squares + (first_token + t) * squares + 8 * job.lane);
    }
    allow_next_kernel();

    with_layout<LAYOUTS>(term.matrix, [&](auto coding, auto scaling, int block_shift) {
        using C = decltype(coding);
        using S = decltype(scaling);
        using R = Round<C, S>;
        R round(term.matrix, block_shift, term.input + first_token * term.matrix.units * UNIT_COLS,
                job.lane);
        std::conditional_t<R::BY_LINES, TokenColumns<C, S>, TokenSets<C, S, BLOCK_TOKENS>> several(
            round, tokens, job.split.first, job.split.end);
        take_slabs<R>(job.split, ring, [&](auto... where) { several.add(where...); });
        __syncwarp();
        several.store(ring_memory + RING_HEAD_BYTES);
    });
    if (job.warp == 1) prefetch_weights(plan.prefetch, Prefetch::When::AT_END);
    await_copies();
    __syncthreads();
    for (int t = job.warp; t < tokens; t += plan.warps) {
        float first = sum_splits(rings + RING_HEAD_BYTES + t * SUMS_BYTES, job.lane, plan.warps,
                                 plan.ring_bytes);
        if (adds)
            add_to_residual(s, job.memory + t * RESIDUAL_BYTES, job.lane, place_of(t), first);
        else
            store_result(job.part.finish == Finish::SWIGLU, job.part.out, job.lane, place_of(t),
                         first, scale_of(s, first_token + t));
    }
}

template <Layouts LAYOUTS> auto kernel_for(int tokens) {
    return tokens == 1 ? token_kernel<LAYOUTS> : tokens_kernel<LAYOUTS>;
}

} // namespace

void launch_dense(const Launch &launch, GemvPlan plan, Layouts layouts) {
    int blocks = plan.end_blocks[GEMV_PARTS - 1];
    size_rings(plan, std::min(plan.split_slabs, SLOTS),
               launch.device->shared_bytes - GEMV_OVERHEAD_BYTES);
    plan.prefetch = share_out(plan.prefetch, blocks);
    start(launch,
          layouts == Layouts::ALL ? kernel_for<Layouts::ALL>(plan.tokens)
                                  : kernel_for<Layouts::MLX_4_BITS>(plan.tokens),
          dim3(div_up(plan.tokens, BLOCK_TOKENS), blocks), 32 * plan.warps,
          rings_offset(plan.tokens == 1 ? 1 : BLOCK_TOKENS) + plan.warps * plan.ring_bytes, plan);
}

} // namespace qw
