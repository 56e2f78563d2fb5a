/* The down product of narrow experts, for many tokens.
 *
 * gemv.cu would give each expert's few columns a warp, which spends longer starting than
 * multiplying. Here a warp takes the splits of several experts in turn, while
 * its ring runs ahead from one expert into the next. */
#include "backend/cuda/gemv.cuh"

namespace qw {
namespace {

constexpr int MAX_SLOTS = 8;
constexpr int RESIDENT_WARPS = 32;

/* A warp's shared memory before its slots. */
struct alignas(SlabRing::LINE_BYTES) Head {
    uint64_t barriers[MAX_SLOTS];
    unsigned sink[32];
};

/* The shared expert, then the routed ones. Lane i knows term i. */
struct Terms {
    const GemvPart &part;
    int count;
    int tile; /* In the term's matrix. */
    float share;

    DEVICE Terms(const GemvPart &p, const Router &router, int token, int own_tile)
        : part(p), count(terms_of(p, router.active)) {
        const float *scores = router.scores + token * router.stride;
        float gate = __ldcg(scores + router.gate_col);
        Choice choice = choose_experts(scores, router.experts, router.active);
        int rank = max(lane_id() - 1, 0);
        int expert = __shfl_sync(ALL_LANES, choice.expert, rank);
        share = __shfl_sync(ALL_LANES, share_of(choice, router.active), rank);
        tile = own_tile + (lane_id() ? expert * part.second.tiles : 0);
        if (lane_id() == 0) share = sigmoid(gate);
    }

    DEVICE const Tiles &matrix(int term) const {
        return term ? part.second : part.first;
    }
};

/* As SlabRing, for one term after another. */
struct TermRing {
    const Terms &terms;
    unsigned barriers, memory;
    int slots, slot_bytes;
    int term, end_term; /* The first is the one being copied. */
    int slot = 0, round = 0;
    const uint8_t *next = nullptr;
    int left = 0, slab = 0; /* Bytes. */

    DEVICE void start() {
        if (lane_id() < slots) init_barrier(barriers + 8 * lane_id(), RUN_ARRIVALS);
        admit_async();
        __syncwarp();
#pragma unroll 1
        for (int i = 0; i < slots; i++) fill(i);
    }

    DEVICE void fill(int index) {
        if (left <= 0) {
            if (++term >= end_term) return;
            const Tiles &m = terms.matrix(term);
            next = m.data + size_t(__shfl_sync(ALL_LANES, terms.tile, term)) * m.tile_bytes;
            left = bytes_before(m, m.units);
            slab = slab_bytes(m);
        }
        copy_run(memory + index * slot_bytes, next, min(left, slab), barriers + 8 * index);
        next += slab;
        left -= slab;
    }

    DEVICE unsigned await() const {
        await_barrier(barriers + 8 * slot, round);
        return memory + slot * slot_bytes;
    }

    DEVICE void refill() {
        __syncwarp();
        fill(slot);
        if (++slot < slots) return;
        slot = 0;
        round ^= 1;
    }
};

/* A term's input, and those of later terms that follow it in memory. */
struct Input {
    const qw_half *row;
    int units;

    DEVICE Input(const Gemv &g, int token, int term) {
        const GemvPart &part = g.parts[0];
        units = term ? part.second.units : part.first.units;
        row = term ? g.expert_input : g.input;
        row += (term ? token * g.router.active + term - 1 : token) * units * UNIT_COLS;
        if (term) units *= g.router.active + 1 - term;
    }

    /* Brings eight units into the first-level cache. */
    DEVICE void prefetch(int unit, unsigned sink) const {
        if (unit + lane_id() / 4 < units)
            copy_cached<4>(sink, row + unit * UNIT_COLS + 16 * lane_id());
    }
};

/* The grid is tokens by tiles. A warp has `each` terms. */
template <Layouts LAYOUTS>
__global__ __maxnreg__(LAYOUTS == Layouts::ALL ? 96 : 64) void mixture_kernel(
    const __grid_constant__ Gemv g, int ways, int each, int slots, int slot_bytes) {
    __shared__ Head heads[1 + QW_MAX_ACTIVE_EXPERTS];
    __shared__ FinishInputs finish_inputs;
    alignas(8) __shared__ float split_sums[MAX_WARPS][QW_TILE_ROWS];
    const GemvPart &part = g.parts[0];
    int token = blockIdx.x;
    int warp = warp_id();
    int block = blockIdx.y;
    Head &head = heads[warp];
    /* The kernel before waited for the scores before it let this one start. */
    Terms terms(part, g.router, token, block);
    int first_term = warp * each;
    int end_term = min(first_term + each, terms.count);
    TermRing ring = {terms,
                     shared_address(head.barriers),
                     dynamic_shared() + warp * slots * slot_bytes,
                     slots,
                     slot_bytes,
                     first_term - 1,
                     end_term};
    ring.start();
    await_previous_kernel();
    unsigned sink = shared_address(head.sink + lane_id());
    Input(g, token, first_term).prefetch(0, sink);
    if (warp == 0) {
        Input(g, token, 1).prefetch(0, sink);
        FinishCopy(g.stream, part, block, token).start(finish_inputs, 0);
    }
    allow_next_kernel();

    int lane = cached_lane_id();
#pragma unroll 1
    for (int term = first_term, split = term * ways; term < end_term; term++) {
        const Tiles &m = terms.matrix(term);
        Input input(g, token, term);
        int units = term ? part.second_units : part.first_units;
        float share = __shfl_sync(ALL_LANES, terms.share, term);
#pragma unroll 1
        for (int first = 0; first < ways * units; first += units, split++) {
            float2 total = {0, 0};
            with_layout<LAYOUTS>(m, [&](auto coding, auto scaling, int block_shift) {
                using R = Round<decltype(coding), decltype(scaling)>;
                R round(m, block_shift, input.row, lane);
                take_slabs<R>(first, min(first + units, m.units), ring,
                              [&](unsigned bytes, int origin, int unit, int count) {
                                  if (unit == 0) input.prefetch(origin + R::SLAB_UNITS, sink);
                                  round.add_to(total, bytes, origin, unit, count);
                              });
            });
            float2 rows = {lane_sum(total.x, 1, 4) * share, lane_sum(total.y, 1, 4) * share};
            if (lane % 4 == 0) store_shared(shared_address(split_sums[split] + lane / 2), rows);
        }
    }
    await_copies();
    __syncthreads();
    if (warp == 0)
        finish(g, part, finish_inputs, block, token,
               sum_splits(shared_address(split_sums), terms.count * ways, sizeof *split_sums), 1);
}

} // namespace

void launch_mixture(const Launch &launch, const Gemv &g, Layouts layouts, int ways) {
    const Device &device = *launch.device;
    int tiles = g.parts[0].end_block;
    int terms = terms_of(g.parts[0], g.router.active);
    int blocks = div_up(g.tokens * tiles, device.multiprocessors); /* On each of those. */
    int each = div_up(terms, std::clamp(RESIDENT_WARPS / blocks, 1, terms));
    int warps = div_up(terms, each);
    int resident = std::min(RESIDENT_WARPS, blocks * warps);
    int slot_bytes = div_up(largest_slab(g), SlabRing::LINE_BYTES) * SlabRing::LINE_BYTES;
    /* The other half of the shared memory is for the next kernel, which starts meanwhile. */
    int slots = std::clamp(device.shared_bytes / 2 / (resident * slot_bytes), 2, MAX_SLOTS);
    start(launch,
          layouts == Layouts::ALL ? mixture_kernel<Layouts::ALL>
                                  : mixture_kernel<Layouts::MLX_4_BITS>,
          dim3(g.tokens, tiles), 32 * warps, warps * slots * slot_bytes, g, ways, each, slots,
          slot_bytes);
}

} // namespace qw
