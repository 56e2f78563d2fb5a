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
        h.group_bytes = Coding<CODING>::GROUP_BYTES;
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

template <class Layout> DEVICE void produce(const Plan &plan, Ring &ring, const Item &item) {
    const Gemm &g = plan.gemm;
    int thread = threadIdx.x % PRODUCERS;
    const Half half = Layout::half(plan, thread / 64);
    int tile = item.tile + half.first_tile + thread / 8 % 8;
    const uint8_t *weights = tile_of(half.matrix, item.run.expert, tile);
    unsigned chunks[TOKENS / 16];
#pragma unroll
    for (int i = 0; i < TOKENS / 16; i++) {
        int row = item.run.first + min(16 * i + thread / 8, item.run.count - 1);
        chunks[i] = (g.gather ? g.gather[row] : row) * g.first.units * 8 + thread % 8;
    }
    for (int unit = 0; unit < g.first.units; unit++) {
        unsigned slot = ring.memory + ring.slot * plan.slot_bytes;
        ring.await_empty();
        if (tile < half.matrix.tiles)
            copy_unit(half, weights, unit, slot + half.offset + thread / 8 % 8 * half.stride());
#pragma unroll
        for (int i = 0; i < TOKENS / 16; i++)
            if (16 * i < item.run.count)
                copy_async(slot + panel_offset(thread / 8, thread % 8) + i * 16 * 128,
                           reinterpret_cast<const uint4 *>(g.input) + unit * 8 + chunks[i]);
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

DEVICE void unpack_unit(const Half &half, unsigned slot, Rows rows, int unit, Fragment (&a)[4]) {
    const Tiles &m = half.matrix;
    unsigned base = slot + half.offset + rows.tile * half.stride();
    int span = lane_id() % 4;
    SharedBytes<false> header = {base + half.code_bytes(),
                                 span / 2 * (half.header_bytes() - m.header_bytes)};
    with_coding(m.coding, [&](auto coding) {
        using C = decltype(coding);
        LaneUnit<C>(m, SharedBytes<true>{base, unsigned(span / 2 * C::GROUP_BYTES)}, header,
                    unit * UNIT_COLS + span * 16, rows.pair)
            .unpack(a);
    });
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
        admit_async();
#pragma unroll
        for (int h = 0; h < 2; h++) {
            Fragment a[4];
            unpack_unit(Layout::half(plan, h), slot, rows, unit, a);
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

/* A token's sums are the same at any width. */
template <class Layout, int WIDTH>
DEVICE void consume_narrowest(const Plan &plan, Ring &ring, const Item &item) {
    if constexpr (WIDTH > NARROWEST)
        if (!__any_sync(ALL_LANES, item.run.count > WIDTH / 2))
            return consume_narrowest<Layout, WIDTH / 2>(plan, ring, item);
    consume<Layout, WIDTH>(plan, ring, item);
}

template <class Layout>
__global__ __launch_bounds__(32 * CONSUMER_WARPS + PRODUCERS,
                             1) void gemm_kernel(const __grid_constant__ Plan plan) {
    allow_next_kernel();
    Ring ring(plan.slots, CONSUMER_WARPS);
    if (warp_id() >= CONSUMER_WARPS) {
        become_producer();
        for (Items items(plan); items.remain();) produce<Layout>(plan, ring, items.next());
        await_copies();
        /* Whatever waits for this kernel then also waits for one that it ran beside. */
        await_previous_kernel();
    } else {
        become_consumer();
        for (Items items(plan); items.remain();)
            consume_narrowest<Layout, TOKENS>(plan, ring, items.next());
    }
}

template <class... Layouts> auto choose_kernel(const Plan &plan) {
    auto kernel = gemm_kernel<AnyLayout>;
    ((kernel = Layouts::fits(plan) ? gemm_kernel<Layouts> : kernel), ...);
    return kernel;
}

int row_blocks_of(const Gemm &g) {
    return div_up(g.first.tiles, CONSUMER_WARPS * (g.second.data ? 1 : 2));
}

void launch_one(const Launch &launch, const Gemm &g, int run_tokens) {
    bool paired = g.second.data != nullptr;
    int tokens = gemm_tokens(*launch.device);
    Plan plan = {.gemm = g,
                 .item_tiles = CONSUMER_WARPS * (paired ? 1 : 2),
                 .row_blocks = row_blocks_of(g),
                 .run_tokens = run_tokens};
    int offset = tokens * 128;
    for (int h = 0; h < 2; h++) {
        const Tiles &m = paired && h ? g.second : g.first;
        int first_tile = paired ? 0 : h * CONSUMER_WARPS;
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

/* A run of fewer tokens ends sooner, so runs are shortened while multiprocessors would be idle. */
void launch_gemms(Launch launch, std::initializer_list<Gemm> gemms) {
    int blocks = 0;
    for (const Gemm &g : gemms) blocks += g.runs ? 0 : row_blocks_of(g);
    for (const Gemm &g : gemms) {
        int run_tokens = gemm_tokens(*launch.device);
        while (run_tokens > NARROWEST &&
               blocks * div_up(g.rows, run_tokens / 2) <= launch.device->multiprocessors)
            run_tokens /= 2;
        launch_one(launch, g, run_tokens);
        launch.overlap = launch.device->overlaps;
    }
}

} // namespace qw
