/* Attention on tensor cores. All the query heads of a KV head are rows of the same tiles, so keys
 * and values are read once for them. Four warps copy those into a ring; each other four take 64
 * rows through scores, softmax and values, and one's softmax overlaps the other's products. */
#include "backend/cuda/attention.cuh"

#include <algorithm>

#include "backend/cuda/ring.cuh"
#include "backend/cuda/stream_kernels.h"
#include "backend/cuda/tensor_core.cuh"

namespace qw {
namespace {

/* Other GPUs have neither the registers nor the shared memory for two. */
constexpr int TEAMS = HAS_WARPGROUPS ? 2 : 1;

/* A block's rows of the wave. */
struct Rows {
    int first, end;

    /* The latest tokens have the most to read, so they start first. */
    DEVICE explicit Rows(const Wave &w)
        : first((gridDim.x - 1 - blockIdx.x) * 64 * TEAMS), end(min(first + 64 * TEAMS, w.rows())) {
    }

    DEVICE int teams() const {
        return div_up(end - first, 64);
    }
};

/* Rows of a block that share a segment of keys. In prefill that is all of them. In decode a block
 * takes one sequence after another, so that the copies for each begin while the one before is
 * multiplied. */
struct Task {
    qw_half *const *pages;
    int segment;
    int first_row, end_row;
    int index; /* Token t of the wave, if it is the task's, has row index + t of KV. */
    int first_key, end_key;
    int opening, recent;
    int first_skipped, end_skipped; /* Whole tiles that the window hides from every row. */

    template <bool WINDOWED> DEVICE int tile_from(int key) const {
        return WINDOWED && key >= first_skipped ? max(key, end_skipped) : key;
    }
};

/* The task that starts at `row`. It may have no keys. */
template <bool WINDOWED> DEVICE Task find_task(const Wave &w, const Rows &rows, int row) {
    bool decodes = w.phase == Phase::DECODE;
    int token = row / w.group();
    Cursor cursor = w.a.by_token[decodes ? w.first_token + token : 0];
    Task t = {cursor.pages, int(blockIdx.z), row, rows.end};
    t.index = cursor.index + w.first_token - cursor.first_token;
    Cut cut(w.phase, w.segments, cursor, t.index + token);
    if (decodes) {
        /* A draft's tokens stay together unless they cut the keys differently. */
        int end = token + 1;
        while (t.index + end < cursor.index + cursor.tokens &&
               cut == Cut(w.phase, w.segments, cursor, t.index + end))
            end++;
        t.end_row = min(end * w.group(), rows.end);
        /* Short sequences have only the first segments, which must not all go to the same blocks.
         */
        t.segment += cursor.first_token * w.segments / DECODE_TOKENS;
        if (t.segment >= w.segments) t.segment -= w.segments;
    }
    t.opening = cursor.opening;
    t.recent = cursor.recent;
    t.first_skipped = after_opening(cursor);
    t.end_skipped = cursor.window_start(t.index + token) / KEY_TILE * KEY_TILE;
    t.first_key = t.tile_from<WINDOWED>(cut.first_key(cursor, t.segment));
    t.end_key =
        min(cut.first_key(cursor, t.segment + 1), t.index + (t.end_row - 1) / w.group() + 1);
    /* The shuffles tell the compiler that the loops are the same in every lane. */
    t.first_key = __shfl_sync(ALL_LANES, t.first_key, 0);
    t.end_key = __shfl_sync(ALL_LANES, t.end_key, 0);
    t.end_row = __shfl_sync(ALL_LANES, t.end_row, 0);
    return t;
}

/* Moves on to the block's next task that has keys, and returns whether there is one. */
template <bool WINDOWED> DEVICE bool advance(const Wave &w, const Rows &rows, Task &t) {
    while (t.end_row < rows.end) {
        t = find_task<WINDOWED>(w, rows, t.end_row);
        if (t.first_key < t.end_key) return true;
    }
    return false;
}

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

/* Likewise from 8-bit cells, through registers. */
template <int DIM>
DEVICE void expand_tile(unsigned to, const qw_half *from, int stride, int valid) {
    constexpr int THREADS_PER_ROW = DIM / 16;
    constexpr int STEP = PRODUCERS / THREADS_PER_ROW;
    constexpr int AT_ONCE = DIM == 64 ? 2 : 4; /* More would outgrow a producer's registers. */
    int thread = threadIdx.x % PRODUCERS;
    int col = thread % THREADS_PER_ROW * 16;
    to += col / 64 * PANEL_BYTES;
#pragma unroll 1
    for (int first = thread / THREADS_PER_ROW; first < 64; first += AT_ONCE * STEP) {
        uint4 codes[AT_ONCE];
        qw_half scales[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const qw_half *cell = from + min(first + i * STEP, valid - 1) * stride;
            codes[i] = __ldcg(reinterpret_cast<const uint4 *>(cell + col / 2));
            scales[i] = __ldcg(cell + DIM / 2 + col / QW_KV_SCALE_CODES);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int row = first + i * STEP;
            qw_half scale = row < valid ? scales[i] : 0;
            store_shared(to + panel_offset(row, col % 64 / 8),
                         dequantize({codes[i].x, codes[i].y}, scale));
            store_shared(to + panel_offset(row, col % 64 / 8 + 1),
                         dequantize({codes[i].z, codes[i].w}, scale));
        }
    }
}

template <int DIM> DEVICE void copy_queries(const Wave &w, const Rows &rows, const Ring &ring) {
    for (int team = 0; team < rows.teams(); team++) {
        int row = rows.first + 64 * team;
        size_t first = (size_t(blockIdx.y) * w.a.tokens + w.first_token) * w.group() + row;
        copy_tile<DIM>(ring.memory + team * (DIM / 64 * PANEL_BYTES), w.a.queries + first * DIM,
                       DIM, rows.end - row);
    }
}

template <int DIM, bool WINDOWED>
DEVICE void produce(const Attention &a, const Task &t, Ring &ring) {
    for (int key = t.first_key; key < t.end_key; key = t.tile_from<WINDOWED>(key + KEY_TILE)) {
        const qw_half *keys = key_at(a, t.pages, key, blockIdx.y);
#pragma unroll 1
        for (int values = 0; values < 2; values++) {
            ring.await_empty();
            copy_tile<DIM>(ring.memory + (TEAMS + ring.slot) * (DIM / 64 * PANEL_BYTES),
                           keys + values * a.kv_heads * DIM, a.row_halves, t.end_key - key);
            ring.publish();
        }
    }
}

/* Loads wait for their data, so the next keys and values are prefetched meanwhile. */
template <int DIM, bool WINDOWED>
DEVICE void produce_from_codes(const Attention &a, const Task &t, Ring &ring) {
    int thread = threadIdx.x % PRODUCERS;
    await_copies(); /* The queries count as part of the first tile. */
    for (int key = t.first_key, next; key < t.end_key; key = next) {
        next = t.tile_from<WINDOWED>(key + KEY_TILE);
        if (next + thread / 2 < t.end_key) {
            const qw_half *cell =
                key_at(a, t.pages, next + thread / 2, blockIdx.y + thread % 2 * a.kv_heads);
#pragma unroll
            for (int at = 0; at <= DIM / 2; at += 64) prefetch_line(cell + at);
        }
#pragma unroll 1
        for (int values = 0; values < 2; values++) {
            ring.await_empty();
            expand_tile<DIM>(ring.memory + (TEAMS + ring.slot) * (DIM / 64 * PANEL_BYTES),
                             key_at(a, t.pages, key, blockIdx.y + values * a.kv_heads),
                             a.row_halves, t.end_key - key);
            ring.publish_stores();
        }
    }
}

/* In decode, the first keys and values are prefetched while the query is being computed. */
template <int DIM> DEVICE void warm_keys(const Attention &a, const Task &t) {
    constexpr int LINES = DIM / 64;
    const qw_half *keys = key_at(a, t.pages, t.first_key, blockIdx.y);
    for (int i = threadIdx.x; i < min(KEY_TILE, t.end_key - t.first_key) * 2 * LINES;
         i += blockDim.x)
        prefetch_line(keys + i / (2 * LINES) * a.row_halves +
                      i / LINES % 2 * a.kv_heads * a.cell_halves +
                      min(i % LINES * 64, a.cell_halves - 1));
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

    DEVICE void store(const Wave &w, const Task &t, int row) {
#pragma unroll
        for (int r = 0; r < 2; r++, row += 8) {
            float sum = lane_sum(total[r], 1, 4);
            if (row < t.first_row || row >= t.end_row) continue;
            size_t part = w.part(t.segment, blockIdx.y, row);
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

/* For a team that has none of the task's rows. */
template <bool WINDOWED> DEVICE void skip(const Task &t, Ring &ring) {
    for (int key = t.first_key; key < t.end_key; key = t.tile_from<WINDOWED>(key + KEY_TILE))
        for (int values = 0; values < 2; values++) {
            ring.await_full();
            ring.release(ring.slot);
            ring.advance();
        }
}

/* Calls hides(key, r) for the keys of a lane's scores in its two rows. */
template <class Hides> DEVICE void mask(Sums &scores, int first_key, Hides hides) {
#pragma unroll
    for (int i = 0; i < 32; i++)
        if (hides(first_key + i / 4 * 8 + lane_id() % 4 * 2 + i % 2, i / 2 % 2))
            scores[i] = -INFINITY;
}

/* Of the row's token. Bits past its own block are not set up, and are only read where it has one.
 */
DEVICE unsigned load_mask(const Wave &w, int row, int last_key, int key) {
    static_assert(KEY_TILE == 16 * QW_INDEX_BLOCK);
    int token = w.first_token + row / w.group();
    return row < w.rows() && key <= last_key ? w.masks[token * w.mask_stride + key / KEY_TILE] : 0;
}

/* The team's rows outside the task are multiplied too, and never stored. */
template <int DIM, bool WINDOWED, bool MASKED>
DEVICE void consume(const Wave &w, const Task &t, Ring &ring, int row, int team) {
    int last_key[2] = {t.index + row / w.group(), t.index + (row + 8) / w.group()};
    int seen_by_all = t.index + t.first_row / w.group();
    unsigned queries = ring.memory + team * (DIM / 64 * PANEL_BYTES);
    /* A window may hide a row's first tiles, whose weights must come out as zeros. */
    constexpr float LOWEST = WINDOWED ? -1e30F : -INFINITY;
    Softmax<DIM> s = {.top = {LOWEST, LOWEST}};
#pragma unroll 1
    for (int key = t.first_key; key < t.end_key; key = t.tile_from<WINDOWED>(key + KEY_TILE)) {
        Sums scores;
        clear(scores);
        unsigned chosen[2] = {};
#pragma unroll
        for (int r = 0; MASKED && r < 2; r++)
            chosen[r] = load_mask(w, row + 8 * r, last_key[r], key);
        take_tile<DIM>(ring, [&](unsigned keys) {
#pragma unroll
            for (int i = 0; i < DIM / 16; i++)
                multiply_panels(scores, queries + i / 4 * PANEL_BYTES, keys + i / 4 * PANEL_BYTES,
                                i % 4);
        });
        pin(scores);
        if (key + KEY_TILE - 1 > seen_by_all)
            mask(scores, key, [&](int at, int r) { return at > last_key[r]; });
        if (WINDOWED && key + KEY_TILE > t.opening && key + t.recent < seen_by_all + 64 * TEAMS)
            mask(scores, key,
                 [&](int at, int r) { return at >= t.opening && at + t.recent <= last_key[r]; });
        if (MASKED) {
            for (unsigned &bits : chosen) bits >>= lane_id() % 4 / 2;
#pragma unroll
            for (int i = 0; i < 32; i++)
                if (!(chosen[i / 2 % 2] & 1U << i / 4 * 2)) scores[i] = -INFINITY;
        }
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
    s.store(w, t, row);
}

/* The grid is blocks of rows by KV heads by segments. */
template <int DIM, bool WINDOWED, bool QUANTIZED, bool MASKED = false>
__global__ __launch_bounds__(128 * TEAMS + PRODUCERS,
                             1) void attend_kernel(const __grid_constant__ Wave w, int slots) {
    allow_next_kernel();
    Rows rows(w);
    Task t = {.end_row = rows.first};
    if (!advance<WINDOWED>(w, rows, t)) return;
    Ring ring(slots, 4 * rows.teams());
    if (w.phase == Phase::DECODE) warm_keys<DIM>(w.a, t);
    await_previous_kernel();
    int warp = warp_id();
    if (warp >= 4 * TEAMS) {
        become_producer();
        copy_queries<DIM>(w, rows, ring);
        do
            QUANTIZED ? produce_from_codes<DIM, WINDOWED>(w.a, t, ring)
                      : produce<DIM, WINDOWED>(w.a, t, ring);
        while (advance<WINDOWED>(w, rows, t));
        await_copies();
    } else {
        become_consumer();
        int team = warp / 4;
        int team_row = rows.first + 64 * team;
        if (team_row >= rows.end) return;
        do {
            if (t.end_row <= team_row || t.first_row >= team_row + 64)
                skip<WINDOWED>(t, ring);
            else
                consume<DIM, WINDOWED, MASKED>(w, t, ring, rows.first + 16 * warp + lane_id() / 4,
                                               team);
        } while (advance<WINDOWED>(w, rows, t));
    }
}

int decode_segments(const Device &device, int kv_heads) {
    return std::max(1, device.multiprocessors / kv_heads);
}

template <bool WINDOWED, bool QUANTIZED> auto kernel_for(int head_dim) {
    return head_dim == 256   ? attend_kernel<256, WINDOWED, QUANTIZED>
           : head_dim == 128 ? attend_kernel<128, WINDOWED, QUANTIZED>
                             : attend_kernel<64, WINDOWED, QUANTIZED>;
}

void launch_wave(const Launch &launch, const Wave &w, const AttentionPlan &plan) {
    int teams = launch.device->warpgroups ? 2 : 1;
    int tile_bytes = w.a.head_dim / 64 * PANEL_BYTES;
    int slots =
        std::min(MAX_SLOTS, (launch.device->shared_bytes - RING_BYTES) / tile_bytes - teams);
    /* Later waves would only queue up, each with all of a multiprocessor's shared memory. */
    Launch attending = launch;
    attending.overlap &= w.first_token == 0;
    /* The kernel for windows also serves a sequence without one, with the same bits. */
    auto kernel = w.a.quantized   ? kernel_for<true, true>(w.a.head_dim)
                  : plan.windowed ? kernel_for<true, false>(w.a.head_dim)
                                  : kernel_for<false, false>(w.a.head_dim);
    if (w.masks)
        kernel = w.a.quantized ? attend_kernel<QW_MAX_HEAD_DIM, true, true, true>
                               : attend_kernel<QW_MAX_HEAD_DIM, true, false, true>;
    start(attending, kernel, dim3(div_up(w.rows(), 64 * teams), w.a.kv_heads, w.segments),
          128 * teams + PRODUCERS, (teams + slots) * tile_bytes + RING_BYTES, w, slots);
    launch_merging(launch, w);
}

/* Cuts the tokens of `all` into waves. */
void launch_waves(const Launch &launch, const Wave &all, const AttentionPlan &plan) {
    int room = int(qw_min(all.a.part_rows / all.a.heads / all.segments, all.tokens));
    int each = div_up(all.tokens, div_up(all.tokens, room));
    for (Wave w = all; w.first_token < all.tokens; w.first_token += each) {
        w.tokens = std::min(each, all.tokens - w.first_token);
        launch_wave(launch, w, plan);
    }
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
    for (const Cursor *span = spans; span < spans + count; span++)
        plan.windowed |= span->recent < NO_WINDOW;
    return plan;
}

void launch_attention(const Launch &launch, const Attention &a, const AttentionPlan &plan) {
    launch_placing(launch, a);
    launch_waves(launch, {a, launch.phase, 0, a.tokens, plan.segments}, plan);
}

void launch_masked_prefill(const Launch &launch, const SparseAttention &s, const Cursor &span,
                           int tokens) {
    launch_waves(launch,
                 {s.attention, launch.phase, 0, tokens,
                  div_up(span.index + tokens, PREFILL_SEGMENT_KEYS),
                  reinterpret_cast<const uint16_t *>(s.chosen), 2 * s.budget},
                 {});
}

} // namespace qw
