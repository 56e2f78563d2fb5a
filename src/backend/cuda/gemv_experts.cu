/* The experts' products of decode, for one token in each block.
 *
 * They work as those of gemv_dense.cu do, except that the weights are only known after routing.
 * With several tokens, warps would spend as long starting as multiplying. So a block then takes
 * several tiles in turn, while its rings run ahead from one tile into the next. */
#include "backend/cuda/gemv.cuh"
#include "backend/cuda/top_experts.cuh"

namespace qw {
namespace {

constexpr int MAX_TILES = 8;       /* Per block. */
constexpr int RESIDENT_WARPS = 27; /* A block takes more tiles until all blocks fit in these. */

/* A block's shared memory has the choices, each tile's residual, each tile's sums, then the rings.
 */
constexpr int RESIDUALS_OFFSET = 2 * LINE_BYTES;
static_assert(sizeof(Choice[1 + QW_MAX_ACTIVE_EXPERTS]) <= RESIDUALS_OFFSET);

struct Plan {
    Router router;
    int tiles; /* Per block. */
    int sums_offset, rings_offset;
    GemvPlan gemv;
};

/* For one warp. Leaves the shared expert, and then the `wanted` best, in shared memory. */
DEVICE void route(const Router &router, const float *scores, int wanted, bool with_shares,
                  unsigned choices) {
    float gate = with_shares ? __ldcg(scores + router.gate_col) : 0;
    Choice choice = choose_experts(scores, router.experts, wanted);
    if (with_shares) choice.share = share_of(choice, wanted);
    if (lane_id() < wanted)
        store_shared(choices + sizeof(Choice) * (1 + lane_id()), bits_as<float2>(choice));
    if (with_shares && lane_id() == 0)
        store_shared(choices, bits_as<float2>(Choice{0, sigmoid(gate)}));
}

/* The grid is tokens, by the experts of a SWIGLU part, by runs of tiles: blocks for the same tiles
 * run together, so tokens that share an expert share its reads. A block is lanes by splits by
 * terms. Warp i finishes tile i, and every so many after it. */
template <Layouts LAYOUTS>
__global__ __maxnreg__(registers_for(LAYOUTS,
                                     1)) void experts_kernel(const __grid_constant__ Plan plan) {
    const GemvPlan &g = plan.gemv;
    const PartPlan &part = g.parts[0];
    bool adds = part.finish == Finish::RESIDUAL;
    int token = blockIdx.x;
    int rank = blockIdx.y;
    int tile = blockIdx.z * plan.tiles;
    int lane = held(lane_id()) & 31;
    int index = held_uniform(threadIdx.z);
    int warp = held_uniform(threadIdx.z * part.splits + threadIdx.y);
    unsigned memory = held_uniform(dynamic_shared());
    if (warp == 1) prefetch_weights(g.prefetch, Prefetch::When::AT_START);
    const TermPlan &term = part.terms[index > 0];
    const Tiles &m = term.matrix;
    Split split(term, warp - index * part.splits);
    unsigned ring_memory = memory + plan.rings_offset + warp * g.ring_bytes;
    SlabRing<true> ring(ring_memory, term.slots, term.slab_bytes, split.bytes, plan.tiles,
                        m.tile_bytes);
    int row = adds && index ? token * plan.router.active + index - 1 : token;
    const qw_half *input = term.input + row * m.units * UNIT_COLS;
    InputPrefetch inputs(split, input, ring_memory);
    int col = (tile + warp) * QW_TILE_ROWS + lane % QW_TILE_ROWS;
    int at = held(token * part.out_stride + rank * m.tiles * QW_TILE_ROWS + col);
    const float *scores = plan.router.scores + token * plan.router.stride;
    unsigned offset = tile * m.tile_bytes + split.offset;

    /* The scores are there even before a RESIDUAL kernel has waited: the kernel before it waited
     * for them before it let this one start. */
    if (!adds) await_previous_kernel();
    if (warp == 0) route(plan.router, scores, adds ? plan.router.active : rank + 1, adds, memory);
    __syncthreads();
    auto choice =
        bits_as<Choice>(load_shared<uint2>(memory + sizeof(Choice) * (adds ? index : rank + 1)));
    ring.start(tile_of(m, held_uniform(choice.expert), 0) + offset);
    float share = adds ? choice.share : 1;
    if (g.starts_next_early) allow_next_kernel();
    await_previous_kernel();
    inputs.start();
    unsigned fetched = memory + RESIDUALS_OFFSET + warp * RESIDUAL_BYTES;
    if (adds && warp < plan.tiles) fetch_residual(g.stream, at, col, fetched);
    allow_next_kernel();
    float scale = !adds && warp < plan.tiles ? scale_of(g.stream, token) : 1;

    unsigned sums = memory + plan.sums_offset;
    with_layout<LAYOUTS>(m, [&](auto coding, auto scaling, int block_shift) {
        using R = Round<decltype(coding), decltype(scaling)>;
        R round(m, block_shift, input, lane);
#pragma unroll 1
        for (int i = 0; i < plan.tiles; i++) {
            float2 total = {0, 0};
            take_slabs<R>(split, ring, [&](auto... where) { round.add_to(total, where...); });
            store_split(sums + (i * g.warps + warp) * SUMS_BYTES, lane, total, share);
        }
    });
    await_copies();
    __syncthreads();
#pragma unroll 1
    for (int i = warp; i < plan.tiles; i += g.warps, at += g.warps * QW_TILE_ROWS) {
        float first = sum_splits(sums + i * g.warps * SUMS_BYTES, lane, g.warps, SUMS_BYTES);
        if (adds)
            add_to_residual(g.stream, fetched, lane, at, first);
        else
            store_result(true, part.out, lane, at, first, scale);
    }
}

/* Measured on an H200. `warps` are those on a multiprocessor. */
int best_slots(bool adds, int tokens, int warps) {
    if (tokens == 1) return adds ? 4 : 2;
    return adds ? 3 : warps > 16 ? 1 : 4;
}

} // namespace

void launch_experts(const Launch &launch, GemvPlan g, const Router &router, Layouts layouts) {
    const Device &device = *launch.device;
    const PartPlan &part = g.parts[0];
    bool adds = part.finish == Finish::RESIDUAL;
    int tiles = part.terms[0].matrix.tiles;
    int ranks = adds ? 1 : router.active;
    int room = device.multiprocessors * std::max(1, RESIDENT_WARPS / g.warps);
    /* A warp has the residual of only one tile. */
    int most = g.tokens == 1 ? 1 : adds ? std::min(g.warps, MAX_TILES) : MAX_TILES;
    int each = 1;
    while (2 * each <= most && tiles % (2 * each) == 0 && g.tokens * ranks * tiles / each > room)
        each *= 2;
    int blocks = g.tokens * ranks * tiles / each;
    int sums_offset = RESIDUALS_OFFSET + each * RESIDUAL_BYTES;
    int rings_offset = sums_offset + div_up(each * g.warps * SUMS_BYTES, LINE_BYTES) * LINE_BYTES;
    int resident = div_up(std::min(room, blocks), device.multiprocessors);
    size_rings(g, std::min(each * g.split_slabs, best_slots(adds, g.tokens, resident * g.warps)),
               device.shared_bytes / (g.tokens == 1 ? 1 : resident) - rings_offset -
                   RESERVED_SHARED_BYTES);
    g.prefetch = share_out(g.prefetch, blocks / g.tokens);
    start(launch,
          layouts == Layouts::ALL ? experts_kernel<Layouts::ALL>
                                  : experts_kernel<Layouts::MLX_4_BITS>,
          dim3(g.tokens, ranks, tiles / each), dim3(32, part.splits, g.warps / part.splits),
          rings_offset + g.warps * g.ring_bytes, Plan{router, each, sums_offset, rings_offset, g});
}

} // namespace qw
