/* Attention over the blocks that an indexer chose. No two tokens share their rows, so a warp takes
 * one token's queries to one KV head as the 16 rows of its products, and loads keys and values
 * straight into its registers. */
#include "backend/cuda/attention.cuh"
#include "backend/cuda/stream_kernels.h"

namespace qw {
namespace {

constexpr int WARPS = 4;
constexpr int DIM = QW_MAX_HEAD_DIM;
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
    if (!QUANTIZED) return reinterpret_cast<const uint4 *>(cell)[index];
    return dequantize(reinterpret_cast<const uint2 *>(cell)[index],
                      cell[DIM / 2 + 8 * index / QW_KV_SCALE_CODES]);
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
    template <bool QUANTIZED>
    DEVICE void add(const Fragment &weights, const qw_half *const (&values)[4]) {
#pragma unroll
        for (int i = 0; i < DIM / 64; i++) {
            unsigned words[4][4];
#pragma unroll
            for (int v = 0; v < 4; v++) {
                uint4 quad = load_eight<QUANTIZED>(values[v], 8 * i + lane_id() / 4);
                memcpy(words[v], &quad, sizeof quad);
            }
#pragma unroll
            for (int j = 0; j < 8; j++) {
                unsigned selector = j % 2 ? 0x7632 : 0x5410;
                mma(sums[i][j], weights, __byte_perm(words[0][j / 2], words[1][j / 2], selector),
                    __byte_perm(words[2][j / 2], words[3][j / 2], selector));
            }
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
    uint4 queries[2][DIM / 32];
#pragma unroll
    for (int i = 0; i < DIM / 16; i++) {
        const qw_half *head = heads + min(g + i % 2 * 8, group - 1) * DIM;
        queries[i % 2][i / 2] = reinterpret_cast<const uint4 *>(head)[i / 2 * 4 + t];
    }
    /* A hidden slot reads the token's own row, since even a masked value must be a number. */
    auto key_of = [&](int row) {
        return key_at(a, cursor.pages, row < 0 ? slots.own_row : row, blockIdx.y);
    };
    Accumulator all = {.top = {LOWEST, LOWEST}};
    int first = task % s.parts * SPARSE_PART_ROWS;
    int end = PHASE == Phase::DECODE ? min(first + SPARSE_PART_ROWS, slots.count) : slots.count;
#pragma unroll 1
    for (int slot = first; slot < end; slot += 16) {
        int own = slots.row(slot + lane_id() % 16);
        if (PHASE == Phase::DECODE) {
            /* The loads below go in several batches, and each would wait for the memory. */
            const qw_half *cell = key_of(own) + lane_id() / 16 * a.kv_heads * a.cell_halves;
            for (int at = 0; at < a.cell_halves; at += 64) prefetch_line(cell + at);
        }
        float scores[2][4] = {};
        const qw_half *values[4];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const qw_half *key = key_of(__shfl_sync(ALL_LANES, own, 8 * half + g));
#pragma unroll
            for (int i = 0; i < DIM / 32; i++)
                multiply_quads(scores[half], queries[0][i], queries[1][i],
                               load_eight<QUANTIZED>(key, 4 * i + t));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int row = __shfl_sync(ALL_LANES, own, 8 * half + 2 * t + i);
                values[2 * half + i] = key_of(row) + a.kv_heads * a.cell_halves;
                if (row < 0) scores[half][i] = scores[half][2 + i] = -INFINITY;
            }
        }
        Fragment weights;
        all.weigh(scores, weights);
        all.add<QUANTIZED>(weights, values);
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
          dim3(div_up(a.tokens * s.parts, WARPS), a.kv_heads), 32 * WARPS, 0, s);
    int quads = merge_quads(launch.phase);
    start(launch, FOR_PHASE(merge_kernel, launch), dim3(a.tokens, a.heads, DIM / 4 / quads),
          quads * merge_ways(launch.phase), 0, s);
}

} // namespace qw
