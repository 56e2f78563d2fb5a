/* Cuts a product of decode among blocks and warps. */
#include "backend/cuda/gemv.cuh"

namespace qw {
namespace {

/* What a kernel takes of a multiprocessor. The rest is for the next, which starts meanwhile. One
 * that adds to the residual is short, and has large blocks. */
constexpr int RESIDENT_WARPS = 30;
constexpr int RESIDUAL_WARPS = 20;

/* Per warp, for experts' gate and up matrices. Fewer leave no room for the down matrices' warps. */
constexpr int EXPERT_SLABS = 4;

int terms_of(const GemvPart &part, int active) {
    if (part.finish == Finish::SWIGLU) return 2;
    return part.finish == Finish::RESIDUAL && part.routed ? 1 + active : 1;
}

int tiles_of(const GemvPart &part, int active) {
    return part.first.tiles * (part.routed && part.finish == Finish::SWIGLU ? active : 1);
}

Layouts layouts_for(const Tiles &m) {
    if (m.coding == QW_INT4 && m.scaling == QW_AFFINE_BF16 && m.block_shift == 6)
        return Layouts::MLX_4_BITS;
    return Layouts::ALL;
}

int slabs_of(const Tiles &m) {
    return div_up(m.units, slab_units(m.coding));
}

/* The same for any number of tokens. */
int choose_warps(const Device &device, const Gemv &g) {
    int blocks = 0;
    int terms = 1;
    int slab = 0;
    for (const GemvPart *part = g.parts; part < g.parts + g.count; part++) {
        blocks += tiles_of(*part, g.router.active);
        terms = std::max(terms, terms_of(*part, g.router.active));
        slab = std::max({slab, slab_bytes(part->first), slab_bytes(part->second)});
    }
    bool adds = g.parts[0].finish == Finish::RESIDUAL;
    int room = device.multiprocessors * (adds ? RESIDUAL_WARPS : RESIDENT_WARPS);
    /* Looking up codebooks bounds a product, and not the memory. Measured on an H200. */
    if (g.parts[0].first.coding > QW_FP4) room = room * 8 / 5;
    int slabs = slabs_of(g.parts[0].first);
    int finest = g.parts[0].routed && !adds ? div_up(slabs, EXPERT_SLABS) : slabs;
    int most =
        std::min(MAX_WARPS, (device.shared_bytes - GEMV_OVERHEAD_BYTES) / ring_bytes_for(slab));
    int splits =
        std::clamp(room / (blocks * terms), 1, std::min(finest, std::max(1, most / terms)));
    return std::max(2, terms * div_up(slabs, div_up(slabs, splits)));
}

TermPlan plan_term(const Tiles &m, const qw_half *input, int splits) {
    int units = div_up(slabs_of(m), splits) * slab_units(m.coding);
    return {m, input, units, bytes_before(m, units), bytes_before(m, m.units), slab_bytes(m)};
}

} // namespace

void launch_gemv(const Launch &launch, const Gemv &g) {
    GemvPlan plan = {.tokens = g.tokens,
                     .warps = choose_warps(*launch.device, g),
                     .starts_next_early = g.starts_next_early,
                     .prefetch = g.prefetch,
                     .stream = g.stream};
    Layouts layouts = Layouts::MLX_4_BITS;
    for (int i = 0, blocks = 0; i < g.count; i++) {
        const GemvPart &part = g.parts[i];
        bool adds = part.finish == Finish::RESIDUAL;
        int tiles = tiles_of(part, g.router.active);
        PartPlan &own = plan.parts[i];
        own = {.finish = part.finish,
               .first_block = blocks,
               .splits = plan.warps / terms_of(part, g.router.active),
               .out_stride = part.finish == Finish::STORE ? part.out_stride : tiles * QW_TILE_ROWS,
               .out = part.out};
        for (int t = 0; t < (part.second.data ? 2 : 1); t++) {
            const Tiles &m = t ? part.second : part.first;
            own.terms[t] = plan_term(m,
                                     !adds ? g.stream.input
                                     : t   ? g.expert_input
                                           : g.input,
                                     own.splits);
            layouts = std::max(layouts, layouts_for(m));
            plan.split_slabs = std::max(plan.split_slabs, div_up(slabs_of(m), own.splits));
        }
        std::fill(plan.end_blocks + i, plan.end_blocks + GEMV_PARTS, blocks += tiles);
    }
    if (g.parts[0].routed)
        launch_experts(launch, plan, g.router, layouts);
    else
        launch_dense(launch, plan, layouts);
}

} // namespace qw
