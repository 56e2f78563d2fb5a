/* Prefill's attention over an indexer's blocks. A warp takes a token's rows 16 at a time. The
 * queries wait in shared memory, which leaves registers for all loads of 16 keys or values to be in
 * flight together. */
#include "backend/cuda/sparse_attention.cuh"

namespace qw {
namespace {

using namespace sparse;

constexpr int WARPS = 4;

DEVICE const qw_half *pointer_of_lane(const qw_half *own, int lane) {
    auto words = bits_as<uint2>(own);
    return bits_as<const qw_half *>(
        uint2{__shfl_sync(ALL_LANES, words.x, lane), __shfl_sync(ALL_LANES, words.y, lane)});
}

struct Accumulator {
    Outputs outputs[DIM / 64];
    float top[2], total[2];

    /* Turns the scores of 16 rows into weights, and rescales what came before. */
    DEVICE void weigh(const float (&scores)[2][4], Fragment &weights) {
        float fade[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float best = fmaxf(fmaxf(scores[0][2 * r], scores[0][2 * r + 1]),
                               fmaxf(scores[1][2 * r], scores[1][2 * r + 1]));
            best = fmaxf(top[r], lane_max(best, 4));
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
        for (int i = 0; i < DIM / 2; i++) outputs[i / 32].sums[i / 4 % 8][i % 4] *= fade[i / 2 % 2];
    }

    DEVICE void store(const Attention &a, int token, int kv_head) const {
        int group = a.heads / a.kv_heads;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float scale = 1 / lane_sum(total[r], 1, 4);
            if (lane_id() / 4 + 8 * r >= group) continue;
            int head = kv_head * group + lane_id() / 4 + 8 * r;
            const qw_half *gates = static_cast<const qw_half *>(a.projected) +
                                   size_t(token) * a.stride + (2 * head + 1) * DIM;
            qw_half *out = a.out + (size_t(token) * a.heads + head) * DIM;
#pragma unroll
            for (int quad = 0; quad < DIM / 16; quad++) {
                int col = quad / 4 * 64 + lane_id() % 4 * 16 + quad % 4 * 4;
                store_inputs<Phase::PREFILL>(out, col,
                                             outputs[quad / 4].quad(r, quad % 4) * scale *
                                                 sigmoid(load4(gates + col)));
            }
        }
    }
};

/* The grid is a warp for each token, by KV heads. */
template <bool QUANTIZED>
__global__ __launch_bounds__(32 * WARPS) void attend_kernel(const SparseAttention s,
                                                            int first_token) {
    const Attention &a = s.attention;
    int token = first_token + blockIdx.x * WARPS + warp_id();
    if (token >= a.tokens) return;
    const Cursor cursor = *a.by_token;
    Slots slots(s, cursor, token);
    int group = a.heads / a.kv_heads;
    int g = lane_id() / 4;
    unsigned queries = dynamic_shared() + warp_id() * group * QUERY_BYTES;
    copy_queries(a, token, blockIdx.y, queries, 0, 1);
    int value_halves = a.kv_heads * a.cell_halves;
    Accumulator all = {.top = {LOWEST, LOWEST}};
    /* Lane i knows slot i's row and key, a round early. */
    int row = slots.row(lane_id() % 16);
    const qw_half *key = slots.key(a, cursor, row, blockIdx.y);
    await_copies();
    __syncwarp();
#pragma unroll 1
    for (int slot = 0; slot < slots.count; slot += 16) {
        int next_row = slots.row(slot + 16 + lane_id() % 16);
        Keys keys;
#pragma unroll
        for (int half = 0; half < 2; half++)
            keys.load<QUANTIZED>(half, pointer_of_lane(key, 8 * half + g));
        __syncwarp(); /* Keeps the compiler from putting some of those loads off. */
        float scores[2][4] = {};
        keys.score(queries, group, scores);
        uint4 values[DIM / 64][4];
#pragma unroll
        for (int v = 0; v < 4; v++) {
            const qw_half *cell = pointer_of_lane(key, own_slot(v)) + value_halves;
#pragma unroll
            for (int i = 0; i < DIM / 64; i++)
                values[i][v] = load_eight<QUANTIZED>(cell, 8 * i + g);
            if (__shfl_sync(ALL_LANES, row, own_slot(v)) < 0)
                scores[v / 2][v % 2] = scores[v / 2][2 + v % 2] = -INFINITY;
        }
        key = slots.key(a, cursor, row = next_row, blockIdx.y);
        Fragment weights;
        all.weigh(scores, weights);
#pragma unroll
        for (int i = 0; i < DIM / 64; i++) all.outputs[i].add(weights, values[i]);
    }
    all.store(a, token, blockIdx.y);
}

} // namespace

void launch_sparse_prefill(const Launch &launch, const SparseAttention &s, int first_token) {
    const Attention &a = s.attention;
    start(launch, a.quantized ? attend_kernel<true> : attend_kernel<false>,
          dim3(div_up(a.tokens - first_token, WARPS), a.kv_heads), 32 * WARPS,
          WARPS * a.heads / a.kv_heads * QUERY_BYTES, s, first_token);
}

} // namespace qw
