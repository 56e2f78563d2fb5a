/* Attention over the blocks that an indexer chose. No two tokens share their rows, so a warp takes
 * one token's queries to one KV head as the 16 rows of its products, and loads keys and values
 * straight into its registers. The queries wait in shared memory, which leaves registers for all
 * loads of 16 keys or values to be in flight together. */
#include "backend/cuda/attention.cuh"
#include "backend/cuda/stream_kernels.h"

namespace qw {
namespace {

constexpr int WARPS = 4;
constexpr int DIM = QW_MAX_HEAD_DIM;
constexpr int QUERY_BYTES = 2 * DIM + 64; /* Neighbouring heads lie in different banks. */
constexpr float LOWEST = -1e30F;

struct Sparse {
    Attention a;
    const int *chosen;
    int budget, parts;

    DEVICE size_t part(int token, int head, int index) const {
        return (size_t(token) * a.heads + head) * parts + index;
    }

    /* The greatest score, and the sum of 2^(score - that). */
    DEVICE float2 *softmax(size_t part) const {
        return reinterpret_cast<float2 *>(a.parts + a.part_rows * DIM) + part;
    }
};

/* A token's rows in order: those of its chosen blocks, and then the open block's. */
struct Slots {
    const int *chosen;
    int own_row, kept, count;
    int opening, resume;

    DEVICE Slots(const Sparse &s, const Cursor &cursor, int token)
        : chosen(s.chosen + size_t(token) * s.budget),
          own_row(cursor.index + token - cursor.first_token),
          kept(min((own_row + 1) / QW_INDEX_BLOCK, s.budget)),
          count(kept * QW_INDEX_BLOCK + (own_row + 1) % QW_INDEX_BLOCK), opening(cursor.opening),
          resume(cursor.window_start(own_row)) {}

    /* -1 past the last one, and where the window hides it. */
    DEVICE int row(int slot) const {
        if (slot >= count) return -1;
        int index = slot / QW_INDEX_BLOCK;
        int block = index < kept ? chosen[index] : own_row / QW_INDEX_BLOCK;
        int at = block * QW_INDEX_BLOCK + slot % QW_INDEX_BLOCK;
        return at < opening || at >= resume ? at : -1;
    }
};

/* Values 8 * index and the next seven of a key or a value. */
template <bool QUANTIZED> DEVICE uint4 load_eight(const qw_half *cell, int index) {
    if (!QUANTIZED) return __ldca(reinterpret_cast<const uint4 *>(cell) + index);
    return dequantize(__ldca(reinterpret_cast<const uint2 *>(cell) + index),
                      __ldca(cell + DIM / 2 + 8 * index / QW_KV_SCALE_CODES));
}

DEVICE const qw_half *pointer_of_lane(const qw_half *own, int lane) {
    auto words = bits_as<uint2>(own);
    return bits_as<const qw_half *>(
        uint2{__shfl_sync(ALL_LANES, words.x, lane), __shfl_sync(ALL_LANES, words.y, lane)});
}

/* Lane 4 g + t has heads g and g + 8. In sums[i][j] it has dimension 64 i + 16 t + j of each, and
 * the one 8 further. */
struct Accumulator {
    float sums[DIM / 64][8][4];
    float top[2], total[2];

    /* Turns the scores of 16 rows into weights, and rescales what came before. */
    DEVICE void weigh(const float (&scores)[2][4], Fragment &weights) {
        float fade[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float best = fmaxf(fmaxf(scores[0][2 * r], scores[0][2 * r + 1]),
                               fmaxf(scores[1][2 * r], scores[1][2 * r + 1]));
            best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
            best = fmaxf(top[r], fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2)));
            fade[r] = best == top[r] ? 1 : exp2_fast(top[r] - best);
            top[r] = best;
            total[r] *= fade[r];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                float first = exp2_fast(scores[half][2 * r] - best);
                float second = exp2_fast(scores[half][2 * r + 1] - best);
                total[r] += first + second;
                weights[2 * half + r] = pack(first, second);
            }
        }
        if (!__any_sync(ALL_LANES, fade[0] != 1 || fade[1] != 1)) return;
#pragma unroll
        for (int i = 0; i < DIM / 2; i++) sums[i / 32][i / 4 % 8][i % 4] *= fade[i / 2 % 2];
    }

    /* The lane has the values of slots 2 t, 2 t + 1, and those 8 further. A product pairs the
     * values of neighbouring slots. */
    DEVICE void add(const Fragment &weights, const uint4 (&values)[DIM / 64][4]) {
#pragma unroll
        for (int i = 0; i < DIM / 64; i++)
#pragma unroll
            for (int j = 0; j < 8; j++) {
                auto pair = [&](int v) {
                    return __byte_perm((&values[i][v].x)[j / 2], (&values[i][v + 1].x)[j / 2],
                                       j % 2 ? 0x7632 : 0x5410);
                };
                mma(sums[i][j], weights, pair(0), pair(2));
            }
    }

    DEVICE void store(const Sparse &s, int token, int kv_head, int index) const {
        int group = s.a.heads / s.a.kv_heads;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int head = lane_id() / 4 + 8 * r;
            float sum = lane_sum(total[r], 1, 4);
            if (head >= group) continue;
            size_t part = s.part(token, kv_head * group + head, index);
            if (lane_id() % 4 == 0) *s.softmax(part) = {top[r], sum};
            float *out = s.a.parts + part * DIM + lane_id() % 4 * 16;
#pragma unroll
            for (int quad = 0; quad < DIM / 16; quad++) {
                const float(*from)[4] = sums[quad / 4] + quad % 2 * 4;
                int c = 2 * r + quad / 2 % 2;
                store4(out + quad / 4 * 64 + quad % 4 * 4,
                       {from[0][c], from[1][c], from[2][c], from[3][c]});
            }
        }
    }
};

/* The grid is a warp for each token and part, by KV heads. */
template <Phase PHASE, bool QUANTIZED>
__global__ __launch_bounds__(32 * WARPS) void attend_kernel(const Sparse s) {
    const Attention &a = s.a;
    int task = blockIdx.x * WARPS + warp_id();
    int token = task / s.parts;
    const Cursor cursor = cursor_at<PHASE>(a.by_token, min(token, a.tokens - 1));
    Slots slots(s, cursor, token);
    follow_previous_kernel();
    if (token >= a.tokens) return;
    int group = a.heads / a.kv_heads;
    int g = lane_id() / 4;
    int t = lane_id() % 4;
    const qw_half *heads = a.queries + (size_t(blockIdx.y) * a.tokens + token) * group * DIM;
    unsigned queries = dynamic_shared() + warp_id() * group * QUERY_BYTES;
    for (int head = 0; head < group; head++)
        copy_async(queries + head * QUERY_BYTES + 16 * lane_id(),
                   heads + head * DIM + 8 * lane_id());
    /* A hidden slot reads the token's own row, since even a masked value must be a number. */
    auto key_of = [&](int row) {
        return key_at(a, cursor.pages, row < 0 ? slots.own_row : row, blockIdx.y);
    };
    int value_halves = a.kv_heads * a.cell_halves;
    Accumulator all = {.top = {LOWEST, LOWEST}};
    int first = task % s.parts * SPARSE_PART_ROWS;
    int end = PHASE == Phase::DECODE ? min(first + SPARSE_PART_ROWS, slots.count) : slots.count;
    /* Lane i knows slot i's row and key, a round early. */
    int row = slots.row(first + lane_id() % 16);
    const qw_half *key = key_of(row);
    if (PHASE == Phase::DECODE)
        for (int at = lane_id() / 16 * 64; at < a.cell_halves; at += 128)
            prefetch_line(key + value_halves + at);
    await_copies();
    __syncwarp();
#pragma unroll 1
    for (int slot = first; slot < end; slot += 16) {
        int next_row = slots.row(slot + 16 + lane_id() % 16);
        uint4 keys[DIM / 32][2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const qw_half *cell = pointer_of_lane(key, 8 * half + g);
#pragma unroll
            for (int i = 0; i < DIM / 32; i++)
                keys[i][half] = load_eight<QUANTIZED>(cell, 4 * i + t);
        }
        __syncwarp(); /* Keeps the compiler from putting some of those loads off. */
        float scores[2][4] = {};
#pragma unroll
        for (int i = 0; i < DIM / 32; i++) {
            unsigned at = queries + 16 * (4 * i + t);
            auto upper = load_shared<uint4>(at + min(g, group - 1) * QUERY_BYTES);
            auto lower =
                group > 8 ? load_shared<uint4>(at + min(g + 8, group - 1) * QUERY_BYTES) : upper;
#pragma unroll
            for (int half = 0; half < 2; half++)
                multiply_quads(scores[half], upper, lower, keys[i][half]);
        }
        uint4 values[DIM / 64][4];
#pragma unroll
        for (int v = 0; v < 4; v++) {
            int lane = v / 2 * 8 + 2 * t + v % 2;
            const qw_half *cell = pointer_of_lane(key, lane) + value_halves;
#pragma unroll
            for (int i = 0; i < DIM / 64; i++)
                values[i][v] = load_eight<QUANTIZED>(cell, 8 * i + g);
            if (__shfl_sync(ALL_LANES, row, lane) < 0)
                scores[v / 2][v % 2] = scores[v / 2][2 + v % 2] = -INFINITY;
        }
        key = key_of(row = next_row);
        Fragment weights;
        all.weigh(scores, weights);
        all.add(weights, values);
    }
    all.store(s, token, blockIdx.y, task % s.parts);
}

/* A quad of a head's output over some of the rows. */
struct Partial {
    float4 sums;
    float2 softmax;

    DEVICE void absorb(const Partial &other) {
        float top = fmaxf(softmax.x, other.softmax.x);
        float own = exp2_fast(softmax.x - top);
        float added = exp2_fast(other.softmax.x - top);
        *this = {sums * own + other.sums * added, {top, softmax.y * own + other.softmax.y * added}};
    }
};

/* Decode spreads a quad's parts over this many threads. */
__host__ DEVICE constexpr int merge_ways(Phase phase) {
    return phase == Phase::DECODE ? 16 : 1;
}

__host__ DEVICE constexpr int merge_quads(Phase phase) {
    return phase == Phase::DECODE ? 16 : DIM / 4;
}

/* The grid is tokens, by heads, by runs of quads. */
template <Phase PHASE> __global__ void merge_kernel(const Sparse s) {
    constexpr int WAYS = merge_ways(PHASE);
    constexpr int QUADS = merge_quads(PHASE);
    constexpr int AT_ONCE = WAYS > 1 ? 9 : 1;
    follow_previous_kernel();
    const Attention &a = s.a;
    int token = blockIdx.x;
    int head = blockIdx.y;
    int way = threadIdx.x / QUADS;
    int col = 4 * (blockIdx.z * QUADS + threadIdx.x % QUADS);
    Partial all = {{}, {LOWEST, 0}};
    for (int first = way; first < s.parts; first += AT_ONCE * WAYS) {
        Partial batch[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            size_t part = s.part(token, head, min(first + i * WAYS, s.parts - 1));
            batch[i] = {load4(a.parts + part * DIM + col), *s.softmax(part)};
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * WAYS < s.parts) all.absorb(batch[i]);
    }
    if constexpr (WAYS > 1) {
        __shared__ Partial partials[WAYS][QUADS];
        partials[way][threadIdx.x % QUADS] = all;
        __syncthreads();
        if (way > 0) return;
#pragma unroll
        for (int i = 1; i < WAYS; i++) all.absorb(partials[i][threadIdx.x]);
    }
    auto *gates = static_cast<const typename Projected<PHASE>::Type *>(a.projected) +
                  size_t(token) * a.stride + (2 * head + 1) * DIM;
    store_inputs<PHASE>(a.out + size_t(token) * a.heads * DIM, head * DIM + col,
                        all.sums * (1 / all.softmax.y) * sigmoid(load4(gates + col)));
}

template <Phase PHASE> auto kernel_for(const Attention &a) {
    return a.quantized ? attend_kernel<PHASE, true> : attend_kernel<PHASE, false>;
}

} // namespace

void launch_sparse_attention(const Launch &launch, const Attention &a, const int *chosen,
                             int budget) {
    Sparse s = {a, chosen, budget, launch.phase == Phase::DECODE ? sparse_parts(budget) : 1};
    start(launch, FOR_PHASE(kernel_for, launch)(a),
          dim3(div_up(a.tokens * s.parts, WARPS), a.kv_heads), 32 * WARPS,
          WARPS * a.heads / a.kv_heads * QUERY_BYTES, s);
    int quads = merge_quads(launch.phase);
    start(launch, FOR_PHASE(merge_kernel, launch), dim3(a.tokens, a.heads, DIM / 4 / quads),
          quads * merge_ways(launch.phase), 0, s);
}

} // namespace qw
