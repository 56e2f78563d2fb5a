/* The products of decode.
 *
 * A block makes 16 outputs, with a warp for each split. A warp streams its weights through a ring
 * of its own in shared memory, and fills that before it waits for the kernel before: the memory
 * stays busy from one phase to the next. A block takes up to eight tokens, unless it is routed. */
#include "backend/cuda/gemv.cuh"

namespace qw {
namespace {

constexpr int BLOCK_TOKENS = 8; /* The most that a block takes. */

/* What a kernel takes of a multiprocessor. The rest is for the next, which starts meanwhile. One
 * that adds to the residual is short, and has large blocks. */
constexpr int RESIDENT_WARPS = 30;
constexpr int RESIDUAL_WARPS = 20;

/* Per warp, for experts' gate and up matrices. Fewer leave no room for the down matrices' warps. */
constexpr int EXPERT_SLABS = 4;

struct Term {
    const Tiles *matrix;
    const uint8_t *tile;
    const qw_half *input;
    int first, end; /* Units. */
    float share;
};

using Choices = Choice[QW_MAX_ACTIVE_EXPERTS + 1]; /* The shared expert, then the routed ones. */

/* A block's place in its part. */
struct Job {
    int block, token, tokens;
};

/* The scores are there even before a RESIDUAL kernel has waited: the kernel before it waited for
 * them before it let this one start. */
DEVICE void route(const Router &router, int token, int wanted, bool with_shares, Choices &choices) {
    if (threadIdx.x < 32) {
        const float *scores = router.scores + token * router.stride;
        float gate = __ldcg(scores + router.gate_col);
        Choice choice = choose_experts(scores, router.experts, wanted);
        if (with_shares) choice.share = share_of(choice, wanted);
        if (threadIdx.x < wanted) choices[1 + threadIdx.x] = choice;
        if (with_shares && threadIdx.x == 0) choices[0] = {0, sigmoid(gate)};
    }
    __syncthreads();
}

DEVICE void prefetch_weights(const Prefetch &prefetch, Prefetch::When now) {
    if (prefetch.when == now && threadIdx.x == 0 && blockIdx.x == 0)
        prefetch_run(prefetch.data + blockIdx.y * prefetch.bytes, prefetch.bytes);
}

template <int TOKENS>
DEVICE Term find_term(const Gemv &g, const GemvPart &part, Job job, Choices &choices) {
    int splits = quotient(blockDim.x / 32, terms_of(part, g.router.active));
    int index = __shfl_sync(ALL_LANES, quotient(threadIdx.x / 32, splits), 0);
    int split = warp_id() - index * splits;
    int units = index ? part.second_units : part.first_units;
    Term term = {index ? &part.second : &part.first, nullptr, g.stream.input, 0, 0, 1};
    term.first = min(split * units, term.matrix->units);
    term.end = min(term.first + units, term.matrix->units);
    int row = job.token;
    if (part.finish == Finish::RESIDUAL) {
        term.input = index ? g.expert_input : g.input;
        if (index) row = job.token * g.router.active + index - 1;
    }
    term.input += row * term.matrix->units * UNIT_COLS;
    int tile = job.block;
    int expert = 0;
    if (TOKENS == 1 && part.routed) {
        bool expanding = part.finish == Finish::SWIGLU;
        int slot = expanding ? quotient(job.block, part.first.tiles) : 0;
        if (expanding) await_previous_kernel();
        route(g.router, job.token, expanding ? slot + 1 : g.router.active, !expanding, choices);
        Choice choice = choices[expanding ? slot + 1 : index];
        expert = __shfl_sync(ALL_LANES, choice.expert, 0);
        tile -= slot * part.first.tiles;
        if (!expanding) term.share = choice.share;
    }
    term.tile = tile_of(*term.matrix, expert, tile);
    return term;
}

/* What a thread asks for the moment that the kernel before has ended. Once the next kernel asks for
 * its weights, these would queue behind them. */
template <int TOKENS> struct Opening {
    const qw_half *input;
    int sectors; /* Of the warp's input, from this lane's on. */
    FinishCopy copy;
    FinishInputs *finish_inputs;
    int tokens;
    unsigned sink;

    DEVICE Opening(const Stream &s, const GemvPart &part, Job job, const Term &term,
                   const SlabRing &ring, FinishInputs *slots)
        : input(term.input + term.first * UNIT_COLS + 16 * lane_id()),
          sectors((term.end - term.first) * 4 - lane_id()), copy(s, part, job.block, job.token),
          finish_inputs(slots), tokens(job.tokens),
          sink(ring.barriers + SlabRing::SINK_OFFSET + 4 * lane_id()) {}

    /* Warp t finishes token t. */
    DEVICE void run() const {
        await_previous_kernel();
        if constexpr (TOKENS == 1) {
#pragma unroll
            for (int i = 0; i < 3; i++)
                if (32 * i < sectors) copy_cached<4>(sink + 4 * 32 * i, input + 512 * i);
            if (threadIdx.x < 32) copy.start(finish_inputs[0], 0);
        } else {
#pragma unroll 1
            for (int t = threadIdx.x / 32; t < tokens; t += blockDim.x / 32)
                copy.start(finish_inputs[t], t);
        }
        allow_next_kernel();
    }
};

/* A single token's sums are returned, as shares of four lanes. Several tokens' sums are left in the
 * ring. */
template <Layouts LAYOUTS, int TOKENS>
DEVICE float2 multiply_term(const Term &term, SlabRing &ring, const Opening<TOKENS> &opening) {
    float2 total = {0, 0};
    with_layout<LAYOUTS>(*term.matrix, [&](auto coding, auto scaling, int block_shift) {
        using C = decltype(coding);
        using S = decltype(scaling);
        using R = Round<C, S>;
        R round(*term.matrix, block_shift, term.input, cached_lane_id());
        opening.run();
        if constexpr (TOKENS == 1) {
            take_slabs<R>(term.first, term.end, ring,
                          [&](auto... where) { round.add_to(total, where...); });
        } else {
            std::conditional_t<R::BY_LINES, TokenColumns<C, S>, TokenSets<C, S, TOKENS>> several(
                round, opening.tokens, term.first, term.end);
            take_slabs<R>(term.first, term.end, ring,
                          [&](auto... where) { several.add(where...); });
            several.store(ring.free_memory());
        }
    });
    return total;
}

/* With fewer it spills, which costs more than the warps that it would make room for. More than 96
 * leave no room for a block of MAX_WARPS. */
constexpr int registers_for(Layouts layouts, int tokens) {
    return tokens > 1 ? (layouts == Layouts::ALL ? 96 : 80) : layouts == Layouts::ALL ? 72 : 64;
}

/* TOKENS is the most that a block takes. */
template <Layouts LAYOUTS, int TOKENS>
__global__ __maxnreg__(registers_for(LAYOUTS,
                                     TOKENS)) void gemv_kernel(const __grid_constant__ Gemv g) {
    __shared__ Choices choices;
    __shared__ FinishInputs finish_inputs[TOKENS];
    int index = 0;
    while (blockIdx.y >= g.parts[index].end_block) index++;
    const GemvPart &part = g.parts[index];
    int block = blockIdx.y - (index ? g.parts[index - 1].end_block : 0);
    if (TOKENS == 1 && gridDim.x > 1 && part.finish == Finish::SWIGLU) {
        /* The blocks for one tile run together, so tokens that share an expert share its reads. */
        int tile = quotient(block, g.router.active);
        block = (block - tile * g.router.active) * part.first.tiles + tile;
    }
    int first_token = blockIdx.x * TOKENS;
    Job job = {block, first_token, TOKENS == 1 ? 1 : min(TOKENS, g.tokens - first_token)};
    prefetch_weights(g.prefetch, Prefetch::When::AT_START);
    SlabRing ring(dynamic_shared() + warp_id() * g.ring_bytes);
    Term term = find_term<TOKENS>(g, part, job, choices);
    ring.start(*term.matrix, term.tile, term.first, term.end, g.ring_bytes);

    float2 sums = multiply_term<LAYOUTS>(
        term, ring, Opening<TOKENS>(g.stream, part, job, term, ring, finish_inputs));
    prefetch_weights(g.prefetch, Prefetch::When::AT_END);
    if constexpr (TOKENS == 1) {
        sums = {lane_sum(sums.x, 1, 4) * term.share, lane_sum(sums.y, 1, 4) * term.share};
        if (lane_id() % 4 == 0) store_shared(ring.free_memory() + 2 * lane_id(), sums);
        await_copies();
        float scale = threadIdx.x < 32 ? scale_of(g.stream, part, job.token, finish_inputs[0]) : 1;
        __syncthreads();
        if (threadIdx.x < 32)
            finish(g, part, finish_inputs[0], block, job.token,
                   sum_splits(ring.free_memory(), blockDim.x / 32, g.ring_bytes), scale);
    } else {
        await_copies();
        __syncthreads();
        unsigned first_sums = dynamic_shared() + SlabRing::HEAD_BYTES;
        for (int t = warp_id(); t < job.tokens; t += blockDim.x / 32)
            finish(g, part, finish_inputs[t], block, job.token + t,
                   sum_splits(first_sums + 4 * t * QW_TILE_ROWS, blockDim.x / 32, g.ring_bytes),
                   scale_of(g.stream, part, job.token + t, finish_inputs[t]));
    }
}

Layouts layouts_for(const Tiles &m) {
    if (m.coding == QW_INT4 && m.scaling == QW_AFFINE_BF16 && m.block_shift == 6)
        return Layouts::MLX_4_BITS;
    return Layouts::ALL;
}

template <int TOKENS> auto kernel_for(Layouts layouts) {
    return layouts == Layouts::ALL ? gemv_kernel<Layouts::ALL, TOKENS>
                                   : gemv_kernel<Layouts::MLX_4_BITS, TOKENS>;
}

int slabs_of(const Tiles &m) {
    return div_up(m.units, slab_units(m.coding));
}

/* A block's shared memory besides the rings, with what the GPU keeps for itself. */
int overhead_bytes(int block_tokens) {
    return 1024 + int(sizeof(Choices) + block_tokens * sizeof(FinishInputs));
}

/* The same for any number of tokens. */
int choose_warps(const Device &device, const Gemv &g, int blocks, int terms) {
    bool adds = g.parts[0].finish == Finish::RESIDUAL;
    int room = device.multiprocessors * (adds ? RESIDUAL_WARPS : RESIDENT_WARPS);
    /* Looking up codebooks bounds a product, and not the memory. Measured on an H200. */
    if (g.parts[0].first.coding > QW_FP4) room = room * 8 / 5;
    int slabs = slabs_of(g.parts[0].first);
    int finest = g.parts[0].routed && !adds ? div_up(slabs, EXPERT_SLABS) : slabs;
    int most = std::min(MAX_WARPS, (device.shared_bytes - overhead_bytes(BLOCK_TOKENS)) /
                                       SlabRing::bytes_for(largest_slab(g)));
    int splits =
        std::clamp(room / (blocks * terms), 1, std::min(finest, std::max(1, most / terms)));
    return std::max(2, terms * div_up(slabs, div_up(slabs, splits)));
}

/* Sets the parts' units per warp, and returns the size of a warp's ring. */
int split_parts(const Device &device, Gemv &g, int warps, int block_tokens) {
    int whole = 0;
    for (GemvPart *part = g.parts; part < g.parts + g.count; part++) {
        int ways = warps / terms_of(*part, g.router.active);
        for (auto [m, units] :
             {std::pair{&part->first, &part->first_units}, {&part->second, &part->second_units}}) {
            if (!m->data) continue;
            int slabs = div_up(slabs_of(*m), ways);
            *units = slabs * slab_units(m->coding);
            whole = std::max(whole, std::min(slabs, SlabRing::MAX_SLOTS) * slab_bytes(*m));
        }
    }
    bool fits =
        warps * SlabRing::bytes_for(whole) + overhead_bytes(block_tokens) <= device.shared_bytes;
    return SlabRing::bytes_for(fits ? whole : largest_slab(g));
}

/* Measured on an H200: it shortens 35B's passes, and not those of 122B. It
 * has no register left for experts' addresses. */
bool suits_mixture_kernel(const Gemv &g) {
    const GemvPart &part = g.parts[0];
    return part.routed && part.finish == Finish::RESIDUAL && g.tokens > 1 &&
           part.second.units * UNIT_COLS <= 512 && !part.second.addresses;
}

} // namespace

void launch_gemv(const Launch &launch, Gemv g) {
    int blocks = 0;
    int terms = 1;
    Layouts layouts = Layouts::MLX_4_BITS;
    for (GemvPart *part = g.parts; part < g.parts + g.count; part++) {
        bool per_expert = part->routed && part->finish == Finish::SWIGLU;
        int tiles = part->first.tiles * (per_expert ? g.router.active : 1);
        part->end_block = blocks += tiles;
        if (part->finish != Finish::STORE) part->out_stride = tiles * QW_TILE_ROWS;
        terms = std::max(terms, terms_of(*part, g.router.active));
        layouts = std::max({layouts, layouts_for(part->first),
                            layouts_for(part->second.data ? part->second : part->first)});
    }
    int warps = choose_warps(*launch.device, g, blocks, terms);
    int block_tokens = g.parts[0].routed || g.tokens == 1 ? 1 : BLOCK_TOKENS;
    g.ring_bytes = split_parts(*launch.device, g, warps, block_tokens);
    if (suits_mixture_kernel(g)) return launch_mixture(launch, g, layouts, warps / terms);
    g.prefetch.bytes = g.prefetch.bytes / size_t(blocks) & ~size_t{15};
    if (!g.prefetch.bytes) g.prefetch = {};
    start(launch, block_tokens == 1 ? kernel_for<1>(layouts) : kernel_for<BLOCK_TOKENS>(layouts),
          dim3(div_up(g.tokens, block_tokens), blocks), 32 * warps, warps * g.ring_bytes, g);
}

} // namespace qw
