/* The products of prefill, dense or grouped by expert, straight from the packed weights.
 *
 * A block stays on its multiprocessor and works through items of 256 weight rows by up to 128
 * tokens. Four warps copy the raw bytes of the next units into a ring, across items; eight unpack
 * them in registers as the A operand, with the tokens as B. Weights are the wide side because they
 * are the cheap one to fetch. Each output is summed over the columns in order by one thread. */
#include <algorithm>

#include "backend/cuda/ring.cuh"
#include "backend/cuda/tensor_core.cuh"
#include "backend/cuda/unpack.cuh"

namespace qw {
namespace {

constexpr int CONSUMER_WARPS = 8;                 /* Each has a tile in either half of an item. */
constexpr int TOKENS = HAS_WARPGROUPS ? 128 : 64; /* The most in an item. */
/* With one more width of product, the compiler runs out of registers and serialises wgmma. */
constexpr int NARROWEST = 32;
/* Items go through this many runs of tokens for one block of rows, so both stay in the cache. */
constexpr int BAND_RUNS = 8;

/* A slot has the tokens' panels, then a unit of each tile: its two groups, then their headers. */
struct Half {
    Tiles matrix;
    int first_tile; /* Of an item's. */
    int out_col;
    int offset;
    int group_bytes;

    /* In a slot: whole lines, because `spread` moves bytes within a line. */
    __host__ DEVICE int code_bytes() const {
        return (2 * group_bytes + 127) & ~127;
    }

    __host__ DEVICE int header_bytes() const {
        return int(matrix.header_bytes) * (matrix.block_shift == 5 ? 2 : 1);
    }

    /* The 16 more bytes keep neighbouring tiles in different banks. */
    __host__ DEVICE int stride() const {
        return code_bytes() + header_bytes() + 16;
    }
};

struct Plan {
    Gemm gemm;
    Half halves[2];
    int warps; /* That multiply. */
    int item_tiles, row_blocks;
    int run_tokens; /* Of a dense product. */
    int slots, slot_bytes;
};

/* Unpacking bounds this kernel, so the layouts that hold most weights get versions of their own. */
struct AnyLayout {
    static DEVICE const Half &half(const Plan &plan, int index) {
        return plan.halves[index];
    }
};

template <qw_coding CODING, qw_scaling SCALING, int BLOCK_SHIFT> struct KnownLayout {
    using C = Coding<CODING>;

    static bool fits(const Plan &plan) {
        return std::all_of(plan.halves, plan.halves + 2, [](const Half &h) {
            return h.matrix.coding == CODING && h.matrix.scaling == SCALING &&
                   h.matrix.block_shift == BLOCK_SHIFT;
        });
    }

    static DEVICE Half half(const Plan &plan, int index) {
        Half h = plan.halves[index];
        h.matrix.coding = CODING;
        h.matrix.scaling = SCALING;
        h.matrix.block_shift = BLOCK_SHIFT;
        h.matrix.header_bytes = qw_header_bytes(SCALING);
        h.matrix.block_bytes = qw_block_bytes({CODING, SCALING, 1U << BLOCK_SHIFT});
        h.group_bytes = C::GROUP_BYTES;
        h.offset = TOKENS * 128 + index * CONSUMER_WARPS * h.stride();
        return h;
    }
};

struct Item {
    ExpertRun run;
    int tile;
};

/* The items of a block, in order. */
struct Items {
    const Plan &plan;
    int runs, index;

    DEVICE explicit Items(const Plan &p)
        : plan(p), runs(p.gemm.runs ? *p.gemm.run_count : div_up(p.gemm.rows, p.run_tokens)),
          index(blockIdx.x) {}

    DEVICE bool remain() const {
        return index < runs * plan.row_blocks;
    }

    DEVICE Item next() {
        const Gemm &g = plan.gemm;
        int band = index / (BAND_RUNS * plan.row_blocks) * BAND_RUNS;
        int width = min(BAND_RUNS, runs - band);
        int within = index - band * plan.row_blocks;
        int run = band + within % width;
        int first = run * plan.run_tokens;
        index += gridDim.x;
        return {g.runs ? g.runs[run] : ExpertRun{0, first, min(plan.run_tokens, g.rows - first)},
                within / width * plan.item_tiles};
    }
};

/* Eight threads copy one tile's unit. */
DEVICE void copy_unit(const Half &half, const uint8_t *tile, int unit, unsigned to) {
    const Tiles &m = half.matrix;
    int block = unit * UNIT_COLS >> m.block_shift;
    unsigned group_bytes = half.group_bytes;
    unsigned between = m.block_shift == 5 ? m.header_bytes : 0; /* Each group is a block. */
    const uint8_t *codes = tile + ((block + 1) * m.header_bytes + unit * 2 * group_bytes);
    const uint8_t *header = tile + block * m.block_bytes;
#pragma unroll 4
    for (unsigned line = 0; line < half.code_bytes(); line += 128) {
        unsigned at = line + threadIdx.x % 8 * 16;
        if (group_bytes % 64 == 0 || at < 2 * group_bytes)
            copy_async(to + spread(at), codes + (at + (at >= group_bytes ? between : 0)));
    }
    for (unsigned line = 0; line < half.header_bytes(); line += 128) {
        unsigned at = line + threadIdx.x % 8 * 16;
        if (at < half.header_bytes())
            copy_async(to + half.code_bytes() + at,
                       header + (at + (at >= m.header_bytes ? group_bytes : 0)));
    }
}

template <class Layout, int WIDTH>
DEVICE void produce(const Plan &plan, Ring &ring, const Item &item) {
    const Gemm &g = plan.gemm;
    int thread = threadIdx.x % PRODUCERS;
    const Half half = Layout::half(plan, thread / 64);
    int tile = item.tile + half.first_tile + thread / 8 % 8;
    bool has_tile = tile < half.matrix.tiles && thread / 8 % 8 < plan.warps;
    const uint8_t *weights = tile_of(half.matrix, item.run.expert, tile);
    const uint4 *inputs[WIDTH / 16];
#pragma unroll
    for (int i = 0; i < WIDTH / 16; i++) {
        int row = item.run.first + min(16 * i + thread / 8, item.run.count - 1);
        inputs[i] = reinterpret_cast<const uint4 *>(g.input) +
                    unsigned((g.gather ? g.gather[row] : row) * g.first.units * 8 + thread % 8);
    }
#pragma unroll 1
    for (int unit = 0; unit < g.first.units; unit++) {
        unsigned slot = ring.memory + ring.slot * plan.slot_bytes;
        ring.await_empty();
        if (has_tile)
            copy_unit(half, weights, unit, slot + half.offset + thread / 8 % 8 * half.stride());
#pragma unroll
        for (int i = 0; i < WIDTH / 16; i++) {
            if (16 * i < item.run.count)
                copy_async(slot + panel_offset(thread / 8, thread % 8) + i * 16 * 128, inputs[i]);
            inputs[i] += 8;
        }
        ring.publish();
    }
}

/* The rows of a lane, among the 8 tiles of a half. */
struct Rows {
    int tile, pair;
};

/* SwiGLU writes the next product's inputs, where a quad of each of four tiles lie together. */
DEVICE Rows rows_of_lane(Output output) {
    int warp = threadIdx.x / 32;
    int g = lane_id() / 4;
    return output == Output::SWIGLU ? Rows{warp / 4 * 4 + g / 2, warp % 4 * 2 + g % 2}
                                    : Rows{warp, g};
}

template <class C>
DEVICE LaneUnit<C> load_unit(const Half &half, unsigned slot, Rows rows, int unit) {
    const Tiles &m = half.matrix;
    unsigned base = slot + half.offset + rows.tile * half.stride();
    int span = lane_id() % 4;
    SharedBytes<false> header = {base + half.code_bytes(),
                                 span / 2 * (half.header_bytes() - m.header_bytes)};
    return {m, SharedBytes<true>{base, unsigned(span / 2 * C::GROUP_BYTES)}, header,
            unit * UNIT_COLS + span * 16, rows.pair};
}

/* A unit whose coding is only known at run time. It is loaded when it is unpacked. */
struct AnyUnit {
    const Half &half;
    unsigned slot;
    Rows rows;
    int unit;

    DEVICE void unpack(Fragment (&a)[4]) const {
        with_coding(half.matrix.coding, [&](auto coding) {
            load_unit<decltype(coding)>(half, slot, rows, unit).unpack(a);
        });
    }
};

template <class Layout>
DEVICE auto begin_unit(const Plan &plan, int h, unsigned slot, Rows rows, int unit) {
    if constexpr (std::is_same_v<Layout, AnyLayout>)
        return AnyUnit{plan.halves[h], slot, rows, unit};
    else
        return load_unit<typename Layout::C>(Layout::half(plan, h), slot, rows, unit);
}

/* Stores result(index among the sums) at column `col` of each of the lane's tokens. */
template <class Element, int WIDTH, class Result>
DEVICE void store_tokens(const Gemm &g, const Item &item, bool has_tile, int col, Result result) {
    int first = lane_id() % 4 * 2;
    int count = has_tile ? item.run.count - first : 0;
    unsigned stride = g.out_stride * sizeof(Element);
    char *out = static_cast<char *>(g.out) + size_t(item.run.first + first) * stride +
                (item.tile * QW_TILE_ROWS + col) * sizeof(Element);
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i++) {
        int token = i / 2 * 8 + i % 2;
        store_if(token < count, out + size_t(token) * stride, result(i / 2 * 4 + i % 2));
    }
}

template <int WIDTH>
DEVICE void store(const Plan &plan, const Item &item, Rows rows, float (&sums)[2][WIDTH / 2]) {
    const Gemm &g = plan.gemm;
    auto has_tile = [&](const Half &half) {
        return item.tile + half.first_tile + rows.tile < half.matrix.tiles;
    };
    if (g.output == Output::SWIGLU) {
        bool odd = rows.pair % 2;
        unsigned selector = odd ? 0x3276 : 0x5410;
        int col = threadIdx.x / 32 * 16 + odd * 8 + rows.tile % 4 * 2;
        return store_tokens<qw_half, WIDTH>(g, item, has_tile(plan.halves[0]), col, [&](int at) {
            const auto &[gate, up] = sums;
            unsigned mine = pack(silu(gate[at]) * up[at], silu(gate[at + 2]) * up[at + 2]);
            return __byte_perm(mine, __shfl_xor_sync(ALL_LANES, mine, 4), selector);
        });
    }
    float scale = g.scale;
#pragma unroll
    for (int h = 0; h < 2; h++) {
        int col = plan.halves[h].out_col + rows.tile * QW_TILE_ROWS + 2 * rows.pair;
        if (g.output == Output::FLOATS)
            store_tokens<float, WIDTH>(g, item, has_tile(plan.halves[h]), col, [&](int at) {
                return float2{sums[h][at], sums[h][at + 2]};
            });
        else
            store_tokens<qw_half, WIDTH>(g, item, has_tile(plan.halves[h]), col, [&](int at) {
                return pack(sums[h][at] * scale, sums[h][at + 2] * scale);
            });
    }
}

/* For up to WIDTH tokens. One half is unpacked while the tensor cores multiply the other. */
template <class Layout, int WIDTH>
DEVICE void consume(const Plan &plan, Ring &ring, const Item &item) {
    Rows rows = rows_of_lane(plan.gemm.output);
    float sums[2][WIDTH / 2];
    clear(sums[0]);
    clear(sums[1]);
    int previous = 0;
#pragma unroll 1
    for (int unit = 0; unit < plan.gemm.first.units; unit++) {
        unsigned slot = ring.memory + ring.slot * plan.slot_bytes;
        ring.await_full();
        auto first = begin_unit<Layout>(plan, 0, slot, rows, unit);
        auto second = begin_unit<Layout>(plan, 1, slot, rows, unit);
        admit_async();
#pragma unroll
        for (int h = 0; h < 2; h++) {
            Fragment a[4];
            (h ? second : first).unpack(a);
            begin_products();
#pragma unroll
            for (int step = 0; step < 4; step++) multiply<false>(sums[h], a[step], slot, step);
            commit_products();
            await_products<1>();
            if (HAS_WARPGROUPS && h == 0 && unit > 0) ring.release(previous);
        }
        if (!HAS_WARPGROUPS) ring.release(ring.slot);
        previous = ring.slot;
        ring.advance();
    }
    await_products<0>();
    if (HAS_WARPGROUPS) ring.release(previous);
    pin(sums[0]);
    pin(sums[1]);
    store<WIDTH>(plan, item, rows, sums);
}

/* Calls body(width) with the narrowest that the item fits. A token's sums are the same at any. */
template <int WIDTH = TOKENS, class Body> DEVICE void with_width(const Item &item, Body body) {
    if constexpr (WIDTH > NARROWEST)
        if (!__any_sync(ALL_LANES, item.run.count > WIDTH / 2))
            return with_width<WIDTH / 2>(item, body);
    body(std::integral_constant<int, WIDTH>{});
}

template <class Layout>
__global__ __launch_bounds__(32 * CONSUMER_WARPS + PRODUCERS,
                             1) void gemm_kernel(const __grid_constant__ Plan plan) {
    allow_next_kernel();
    Ring ring(plan.slots, plan.warps);
    int warp = warp_id();
    if (warp >= CONSUMER_WARPS) {
        become_producer();
        for (Items items(plan); items.remain();) {
            Item item = items.next();
            with_width(item, [&](auto width) { produce<Layout, width.value>(plan, ring, item); });
        }
        await_copies();
        /* Whatever waits for this kernel then also waits for one that it ran beside. */
        await_previous_kernel();
    } else {
        become_consumer();
        if (warp >= plan.warps) return;
        for (Items items(plan); items.remain();) {
            Item item = items.next();
            with_width(item, [&](auto width) { consume<Layout, width.value>(plan, ring, item); });
        }
    }
}

template <class... Layouts> auto choose_kernel(const Plan &plan) {
    auto kernel = gemm_kernel<AnyLayout>;
    ((kernel = Layouts::fits(plan) ? gemm_kernel<Layouts> : kernel), ...);
    return kernel;
}

int row_blocks_of(const Gemm &g, int warps) {
    return div_up(g.first.tiles, warps * (g.second.data ? 1 : 2));
}

void launch_one(const Launch &launch, const Gemm &g, int run_tokens, int warps) {
    bool paired = g.second.data != nullptr;
    int tokens = gemm_tokens(*launch.device);
    Plan plan = {.gemm = g,
                 .warps = warps,
                 .item_tiles = warps * (paired ? 1 : 2),
                 .row_blocks = row_blocks_of(g, warps),
                 .run_tokens = run_tokens};
    int offset = tokens * 128;
    for (int h = 0; h < 2; h++) {
        const Tiles &m = paired && h ? g.second : g.first;
        int first_tile = paired ? 0 : h * warps;
        int out_col = paired ? h * g.first.tiles * QW_TILE_ROWS : first_tile * QW_TILE_ROWS;
        plan.halves[h] = {m, first_tile, out_col, offset, int(qw_group_bytes(m.coding))};
        offset += CONSUMER_WARPS * plan.halves[h].stride();
    }
    plan.slot_bytes = div_up(offset, 1024) * 1024;
    plan.slots = std::min(MAX_SLOTS, (launch.device->shared_bytes - RING_BYTES) / plan.slot_bytes);
    int items = plan.row_blocks * (g.runs ? g.rows : div_up(g.rows, run_tokens));
    auto kernel = choose_kernel<
        KnownLayout<QW_INT4, QW_AFFINE_BF16, 6>, KnownLayout<QW_INT4, QW_CENTRED, 5>,
        KnownLayout<QW_INT4, QW_NESTED_AFFINE_32, 8>, KnownLayout<QW_INT8, QW_CENTRED, 5>,
        KnownLayout<QW_IQ3_XXS, QW_NESTED_ODD_32, 8>, KnownLayout<QW_IQ3_S, QW_NESTED_ODD_32, 8>>(
        plan);
    start(launch, kernel, std::min(items, launch.device->multiprocessors),
          32 * CONSUMER_WARPS + PRODUCERS, launch.device->shared_bytes, plan);
}

} // namespace

/* An item of fewer tokens or rows ends sooner, so items shrink while multiprocessors would be idle.
 */
void launch_gemms(Launch launch, std::initializer_list<Gemm> gemms) {
    int blocks = 0;
    for (const Gemm &g : gemms) blocks += g.runs ? 0 : row_blocks_of(g, CONSUMER_WARPS);
    for (const Gemm &g : gemms) {
        int run_tokens = gemm_tokens(*launch.device);
        while (run_tokens > NARROWEST &&
               blocks * div_up(g.rows, run_tokens / 2) <= launch.device->multiprocessors)
            run_tokens /= 2;
        bool halves =
            !g.runs && 2 * blocks * div_up(g.rows, run_tokens) <= launch.device->multiprocessors;
        launch_one(launch, g, run_tokens, CONSUMER_WARPS / (halves ? 2 : 1));
        launch.overlap = launch.device->overlaps;
    }
}

} // namespace qw
