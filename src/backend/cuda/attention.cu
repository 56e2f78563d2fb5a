/* Attention on tensor cores. All the query heads of a KV head are rows of the same tiles, so keys
 * and values are read once for them. Four warps copy those into a ring; each other four take 64
 * rows through scores, softmax and values, and one's softmax overlaps the other's products. */
#include "backend/cuda/attention.cuh"

#include <algorithm>

#include "backend/cuda/ring.cuh"
#include "backend/cuda/tensor_core.cuh"

namespace qw {
namespace {

/* Other GPUs have neither the registers nor the shared memory for two. */
constexpr int TEAMS = HAS_WARPGROUPS ? 2 : 1;

struct Block {
    qw_half *const *pages;
    int kv_head, segment;
    int first_row, end_row, teams;
    int index; /* Token t of the wave, if it is the block's, has row index + t of KV. */
    int first_key, end_key;
    int opening, recent;
    int first_skipped, end_skipped; /* Whole tiles that the window hides from every row. */

    template <bool WINDOWED> DEVICE int tile_from(int key) const {
        return WINDOWED && key >= first_skipped ? max(key, end_skipped) : key;
    }
};

/* 64 rows of DIM, as DIM / 64 panels. Rows from `valid` on become zero. */
template <int DIM>
DEVICE void copy_tile(unsigned to, const qw_half *from, size_t stride, int valid) {
    constexpr int CHUNKS = DIM / 8;
    int thread = threadIdx.x % PRODUCERS;
    int chunk = thread % CHUNKS;
    to += chunk / 8 * PANEL_BYTES;
    from += chunk * 8;
#pragma unroll
    for (int i = 0; i < 64; i += PRODUCERS / CHUNKS) {
        int row = i + thread / CHUNKS;
        copy_async(to + panel_offset(row, chunk % 8),
                   from + unsigned(min(row, valid - 1) * int(stride)), row < valid);
    }
}

template <int DIM, bool WINDOWED> DEVICE void produce(const Wave &w, const Block &b, Ring &ring) {
    constexpr int TILE_BYTES = DIM / 64 * PANEL_BYTES;
    const Attention &a = w.a;
    for (int team = 0; team < b.teams; team++) {
        int row = b.first_row + 64 * team;
        size_t first = (size_t(b.kv_head) * a.tokens + w.first_token) * w.group() + row;
        copy_tile<DIM>(ring.memory + team * TILE_BYTES, a.queries + first * DIM, DIM,
                       b.end_row - row);
    }
    for (int key = b.first_key; key < b.end_key; key = b.tile_from<WINDOWED>(key + KEY_TILE)) {
        const qw_half *keys = key_at(a, b.pages, key, b.kv_head);
#pragma unroll 1
        for (int values = 0; values < 2; values++) {
            ring.await_empty();
            copy_tile<DIM>(ring.memory + (TEAMS + ring.slot) * TILE_BYTES,
                           keys + values * a.kv_heads * DIM, a.row_halves, b.end_key - key);
            ring.publish();
        }
    }
    await_copies();
}

/* In decode, the first keys and values are prefetched while the query is being computed. */
template <int DIM> DEVICE void warm_keys(const Attention &a, const Block &b) {
    constexpr int LINES = DIM / 64;
    const qw_half *keys = key_at(a, b.pages, b.first_key, b.kv_head);
    for (int i = threadIdx.x; i < min(KEY_TILE, b.end_key - b.first_key) * 2 * LINES;
         i += blockDim.x)
        prefetch_line(keys + i / (2 * LINES) * a.row_halves + i / LINES % 2 * a.kv_heads * DIM +
                      i % LINES * 64);
}

/* Of a lane's two rows. */
template <int DIM> struct Softmax {
    Sums sums[DIM / 64];
    float top[2], total[2];

    /* Turns a tile's scores into weights, and rescales what came before. */
    DEVICE void weigh(Sums &scores, Fragment (&weights)[4]) {
        float fade[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float best = top[r];
#pragma unroll
            for (int j = 0; j < 8; j++)
                best = fmaxf(best, fmaxf(scores[4 * j + 2 * r], scores[4 * j + 2 * r + 1]));
            best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
            best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2));
            fade[r] = best == top[r] ? 1 : exp2_fast(top[r] - best);
            top[r] = best;
            total[r] = __fmul_rn(total[r], fade[r]);
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            float first = exp2_fast(scores[2 * i] - top[i % 2]);
            float second = exp2_fast(scores[2 * i + 1] - top[i % 2]);
            total[i % 2] += first + second;
            weights[i / 4][i % 4] = pack(first, second);
        }
        if (!__any_sync(ALL_LANES, fade[0] != 1 || fade[1] != 1)) return;
#pragma unroll
        for (int i = 0; i < DIM / 2; i++) sums[i / 32][i % 32] *= fade[i / 2 % 2];
    }

    DEVICE void store(const Wave &w, const Block &b, int row) {
#pragma unroll
        for (int r = 0; r < 2; r++, row += 8) {
            float sum = lane_sum(total[r], 1, 4);
            if (row >= b.end_row) continue;
            size_t part = w.part(b.segment, b.kv_head, row);
            if (lane_id() % 4 == 0) *w.softmax(part) = {top[r], sum};
            float2 *out = reinterpret_cast<float2 *>(w.sums(part)) + lane_id() % 4;
#pragma unroll
            for (int j = 0; j < DIM / 8; j++)
                out[4 * j] = {sums[j / 8][j % 8 * 4 + 2 * r], sums[j / 8][j % 8 * 4 + 2 * r + 1]};
        }
    }
};

/* Runs products(tile) on the ring's next tile. */
template <int DIM, class Products> DEVICE void take_tile(Ring &ring, Products products) {
    ring.await_full();
    admit_async();
    begin_products();
    products(ring.memory + (TEAMS + ring.slot) * (DIM / 64 * PANEL_BYTES));
    commit_products();
    await_products<0>();
    ring.release(ring.slot);
    ring.advance();
}

/* Calls hides(key, r) for the keys of a lane's scores in its two rows. */
template <class Hides> DEVICE void mask(Sums &scores, int first_key, Hides hides) {
#pragma unroll
    for (int i = 0; i < 32; i++)
        if (hides(first_key + i / 4 * 8 + lane_id() % 4 * 2 + i % 2, i / 2 % 2))
            scores[i] = -INFINITY;
}

template <int DIM, bool WINDOWED>
DEVICE void consume(const Wave &w, const Block &b, Ring &ring, int warp) {
    int row = b.first_row + 16 * warp + lane_id() / 4;
    int last_key[2] = {b.index + row / w.group(), b.index + (row + 8) / w.group()};
    int seen_by_all = b.index + b.first_row / w.group();
    unsigned queries = ring.memory + warp / 4 * (DIM / 64 * PANEL_BYTES);
    /* A window may hide a row's first tiles, whose weights must come out as zeros. */
    constexpr float LOWEST = WINDOWED ? -1e30F : -INFINITY;
    Softmax<DIM> s = {.top = {LOWEST, LOWEST}};
#pragma unroll 1
    for (int key = b.first_key; key < b.end_key; key = b.tile_from<WINDOWED>(key + KEY_TILE)) {
        Sums scores;
        clear(scores);
        take_tile<DIM>(ring, [&](unsigned keys) {
#pragma unroll
            for (int i = 0; i < DIM / 16; i++)
                multiply_panels(scores, queries + i / 4 * PANEL_BYTES, keys + i / 4 * PANEL_BYTES,
                                i % 4);
        });
        pin(scores);
        if (key + KEY_TILE - 1 > seen_by_all)
            mask(scores, key, [&](int at, int r) { return at > last_key[r]; });
        if (WINDOWED && key + KEY_TILE > b.opening && key + b.recent < seen_by_all + 64 * TEAMS)
            mask(scores, key,
                 [&](int at, int r) { return at >= b.opening && at + b.recent <= last_key[r]; });
        Fragment weights[4];
        s.weigh(scores, weights);
#pragma unroll
        for (Sums &sums : s.sums) pin(sums);
        take_tile<DIM>(ring, [&](unsigned values) {
#pragma unroll
            for (int i = 0; i < DIM / 16; i++) {
                int panel = i % (DIM / 64);
                int step = i / (DIM / 64);
                multiply<true>(s.sums[panel], weights[step], values + panel * PANEL_BYTES, step);
            }
        });
#pragma unroll
        for (Sums &sums : s.sums) pin(sums);
    }
    s.store(w, b, row);
}

/* The grid is [span][segment] by KV heads by blocks of rows. It may have more of those than a span
 * needs, and they get no keys. */
template <bool WINDOWED> DEVICE Block find_block(const Wave &w) {
    int span = blockIdx.z / w.segments;
    Cursor cursor = (w.apart ? w.a.by_token : w.a.by_span)[span];
    bool whole_wave = w.phase == Phase::PREFILL;
    int first_token = w.apart ? span : cursor.first_token;
    int tokens = whole_wave ? w.tokens : w.apart ? 1 : cursor.tokens;
    Block b = {cursor.pages, int(blockIdx.y), int(blockIdx.z) - span * w.segments};
    /* The latest tokens have the most to read, so they start first. */
    b.first_row = first_token * w.group() + (gridDim.x - 1 - blockIdx.x) * 64 * TEAMS;
    b.end_row = min(b.first_row + 64 * TEAMS, (first_token + tokens) * w.group());
    if (b.first_row >= b.end_row) return b;
    b.teams = div_up(b.end_row - b.first_row, 64);
    b.index = cursor.index + w.first_token - cursor.first_token;
    b.opening = cursor.opening;
    b.recent = cursor.recent;
    b.first_skipped = after_opening(cursor);
    b.end_skipped = cursor.window_start(b.index + b.first_row / w.group()) / KEY_TILE * KEY_TILE;
    Cut cut(w.phase, w.segments, cursor, b.index + first_token);
    b.first_key = b.tile_from<WINDOWED>(cut.first_key(cursor, b.segment));
    b.end_key =
        min(cut.first_key(cursor, b.segment + 1), b.index + (b.end_row - 1) / w.group() + 1);
    return b;
}

template <int DIM, bool WINDOWED>
__global__ __launch_bounds__(128 * TEAMS + PRODUCERS,
                             1) void attend_kernel(const __grid_constant__ Wave w, int slots) {
    allow_next_kernel();
    Block b = find_block<WINDOWED>(w);
    /* The shuffles tell the compiler that the loop over keys is the same in every lane. */
    b.first_key = __shfl_sync(ALL_LANES, b.first_key, 0);
    b.end_key = __shfl_sync(ALL_LANES, b.end_key, 0);
    if (b.first_key >= b.end_key) return;
    Ring ring(slots, 4 * b.teams);
    if (w.phase == Phase::DECODE) warm_keys<DIM>(w.a, b);
    await_previous_kernel();
    int warp = warp_id();
    if (warp >= 4 * TEAMS) {
        become_producer();
        produce<DIM, WINDOWED>(w, b, ring);
    } else {
        become_consumer();
        if (warp < 4 * b.teams) consume<DIM, WINDOWED>(w, b, ring, warp);
    }
}

int decode_segments(const Device &device, int kv_heads) {
    return std::max(1, device.multiprocessors / kv_heads);
}

template <bool WINDOWED> auto kernel_for(int head_dim) {
    return head_dim == 256   ? attend_kernel<256, WINDOWED>
           : head_dim == 128 ? attend_kernel<128, WINDOWED>
                             : attend_kernel<64, WINDOWED>;
}

void launch_wave(const Launch &launch, const Wave &w, const AttentionPlan &plan) {
    int teams = launch.device->warpgroups ? 2 : 1;
    int tile_bytes = w.a.head_dim / 64 * PANEL_BYTES;
    int slots =
        std::min(MAX_SLOTS, (launch.device->shared_bytes - RING_BYTES) / tile_bytes - teams);
    /* Later waves would only queue up, each with all of a multiprocessor's shared memory. */
    Launch attending = launch;
    attending.overlap &= w.first_token == 0;
    int spans = w.apart ? w.tokens : plan.spans;
    int longest = w.tokens - spans + 1;
    if (w.phase == Phase::DECODE) longest = std::min(longest, DRAFT_TOKENS);
    start(attending,
          plan.windowed ? kernel_for<true>(w.a.head_dim) : kernel_for<false>(w.a.head_dim),
          dim3(div_up(longest * w.group(), 64 * teams), w.a.kv_heads, spans * w.segments),
          128 * teams + PRODUCERS, (teams + slots) * tile_bytes + RING_BYTES, w, slots);
    launch_merging(launch, w);
}

} // namespace

size_t attention_part_rows(const Device &device, const qw_shape &shape, size_t context) {
    return shape.heads * qw_max(DECODE_TOKENS * decode_segments(device, int(shape.kv_heads)),
                                qw_div_up(context, PREFILL_SEGMENT_KEYS));
}

AttentionPlan plan_attention(const Device &device, Phase phase, const qw_shape &shape,
                             const Cursor *spans, int count) {
    AttentionPlan plan = {count, phase == Phase::DECODE
                                     ? decode_segments(device, int(shape.kv_heads))
                                     : div_up(spans->index + spans->tokens, PREFILL_SEGMENT_KEYS)};
    for (const Cursor *span = spans; span < spans + count; span++) {
        Cut first(phase, plan.segments, *span, span->index);
        Cut last(phase, plan.segments, *span, span->index + span->tokens - 1);
        plan.windowed |= span->recent < NO_WINDOW;
        plan.apart |= first.keys != last.keys || first.gap != last.gap;
    }
    return plan;
}

void launch_attention(const Launch &launch, const Attention &a, const AttentionPlan &plan) {
    launch_placing(launch, a);
    int room = int(qw_min(a.part_rows / a.heads / plan.segments, a.tokens));
    int tokens = div_up(a.tokens, div_up(a.tokens, room));
    for (int first = 0; first < a.tokens; first += tokens)
        launch_wave(
            launch,
            {a, launch.phase, first, std::min(tokens, a.tokens - first), plan.segments, plan.apart},
            plan);
}

} // namespace qw
