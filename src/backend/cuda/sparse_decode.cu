/* Decode's attention over an indexer's blocks. A block takes one part of a token's rows, with all
 * its loads in flight together: each warp scores 16 of the rows, and then sums 64 dimensions of all
 * of them. A second kernel merges the parts. */
#include "backend/cuda/sparse_attention.cuh"

namespace qw {
namespace {

using namespace sparse;

constexpr int WARPS = DIM / 64;
static_assert(SPARSE_PART_ROWS == 16 * WARPS);

DEVICE int part_of(const SparseAttention &s, int token, int head, int index) {
    return (token * s.attention.heads + head) * sparse_parts(s.budget) + index;
}

/* The greatest score, and the sum of 2^(score - that). */
DEVICE float2 *softmax_of(const Attention &a, int part) {
    return reinterpret_cast<float2 *>(a.parts + a.part_rows * DIM) + part;
}

struct Shared {
    const qw_half *keys[SPARSE_PART_ROWS];
    bool hidden[SPARSE_PART_ROWS];
    float4 scores[WARPS][2][32]; /* [warp][head r][lane], of the lane's own slots. */
};

/* The lane's head r: fills in its half of the weights, and returns its softmax. */
DEVICE float2 weigh(const Shared &shared, int r, Fragment (&weights)[WARPS]) {
    float4 scores[WARPS];
    float top = LOWEST;
#pragma unroll
    for (int i = 0; i < WARPS; i++) {
        scores[i] = shared.scores[i][r][lane_id()];
        top = fmaxf(top, fmaxf(fmaxf(scores[i].x, scores[i].y), fmaxf(scores[i].z, scores[i].w)));
    }
    top = lane_max(top, 4);
    float total = 0;
#pragma unroll
    for (int i = 0; i < 2 * WARPS; i++) {
        float first = exp2_fast((&scores[i / 2].x)[i % 2 * 2] - top);
        float second = exp2_fast((&scores[i / 2].y)[i % 2 * 2] - top);
        total += first + second;
        weights[i / 2][i % 2 * 2 + r] = pack(first, second);
    }
    return {top, lane_sum(total, 1, 4)};
}

/* The grid is parts, by KV heads, by tokens. */
template <bool QUANTIZED>
__global__ __launch_bounds__(32 * WARPS) void attend_kernel(const SparseAttention s) {
    __shared__ Shared shared;
    allow_next_kernel();
    const Attention &a = s.attention;
    int token = blockIdx.z;
    const Cursor cursor = a.by_token[token];
    Slots slots(s, cursor, token);
    if (blockIdx.x * SPARSE_PART_ROWS >= slots.count) return;
    int warp = warp_id();
    int group = a.heads / a.kv_heads;
    int g = lane_id() / 4;
    /* The page table is read only once the blocks are known. */
    if (int page = 16 * threadIdx.x; page <= slots.own_row / PAGE_TOKENS)
        prefetch_line(cursor.pages + page);
    await_previous_kernel();
    copy_queries(a, token, blockIdx.y, dynamic_shared(), warp, WARPS);
    if (threadIdx.x < SPARSE_PART_ROWS) {
        int row = slots.row(blockIdx.x * SPARSE_PART_ROWS + threadIdx.x);
        shared.hidden[threadIdx.x] = row < 0;
        shared.keys[threadIdx.x] = slots.key(a, cursor, row, blockIdx.y);
    }
    await_copies();
    __syncthreads();
    Keys keys;
#pragma unroll
    for (int half = 0; half < 2; half++)
        keys.load<QUANTIZED>(half, shared.keys[16 * warp + 8 * half + g]);
    uint4 values[WARPS][4];
#pragma unroll
    for (int i = 0; i < 4 * WARPS; i++)
        values[i / 4][i % 4] = load_eight<QUANTIZED>(
            shared.keys[i / 4 * 16 + own_slot(i % 4)] + a.kv_heads * a.cell_halves, 8 * warp + g);
    __syncthreads(); /* Keeps the compiler from putting some of those loads off. */
    float scores[2][4] = {};
    keys.score(dynamic_shared(), group, scores);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        auto score = [&](int v) {
            return shared.hidden[16 * warp + own_slot(v)] ? -INFINITY
                                                          : scores[v / 2][2 * r + v % 2];
        };
        shared.scores[warp][r][lane_id()] = {score(0), score(1), score(2), score(3)};
    }
    __syncthreads();
    Fragment weights[WARPS];
    float2 softmax[2] = {weigh(shared, 0, weights), weigh(shared, 1, weights)};
    Outputs outputs = {};
#pragma unroll
    for (int i = 0; i < WARPS; i++) outputs.add(weights[i], values[i]);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        if (g + 8 * r >= group) break;
        int part = part_of(s, token, blockIdx.y * group + g + 8 * r, blockIdx.x);
        if (warp == 0 && lane_id() % 4 == 0) *softmax_of(a, part) = softmax[r];
#pragma unroll
        for (int quad = 0; quad < 4; quad++)
            store4(a.parts + (part * DIM + 64 * warp + lane_id() % 4 * 16 + 4 * quad),
                   outputs.quad(r, quad));
    }
}

constexpr int MERGE_WAYS = 8; /* A quad's parts are spread over this many lanes. */
constexpr int MERGE_COLS = 4 * 32 * WARPS / MERGE_WAYS;

/* The grid is tokens, by heads, by runs of columns. */
__global__ void merge_kernel(const SparseAttention s) {
    constexpr int AT_ONCE = 5;
    allow_next_kernel();
    const Attention &a = s.attention;
    int token = blockIdx.x;
    int head = blockIdx.y;
    int way = threadIdx.x % MERGE_WAYS;
    int col = blockIdx.z * MERGE_COLS + threadIdx.x / MERGE_WAYS * 4;
    int parts = div_up(Slots(s, a.by_token[token], token).count, SPARSE_PART_ROWS);
    int base = part_of(s, token, head, 0);
    have_ready(parts, base);
    await_previous_kernel();
    float4 gate = load4(static_cast<const float *>(a.projected) + token * a.stride +
                        (2 * head + 1) * DIM + col);
    float4 sum = {};
    float top = LOWEST;
    float total = 0;
#pragma unroll 1
    for (int first = 0; first < parts; first += AT_ONCE * MERGE_WAYS) {
        float4 sums[AT_ONCE];
        float2 softmax[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int part = base + min(first + i * MERGE_WAYS + way, parts - 1);
            softmax[i] = *softmax_of(a, part);
            sums[i] = load4(a.parts + (part * DIM + col));
        }
        float best = top;
#pragma unroll
        for (float2 own : softmax) best = fmaxf(best, own.x);
        best = lane_max(best, MERGE_WAYS);
        float fade = exp2_fast(top - best);
        top = best;
        sum = sum * fade;
        total *= fade;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            float share = first + i * MERGE_WAYS + way < parts ? exp2_fast(softmax[i].x - top) : 0;
            sum = sum + sums[i] * share;
            total += softmax[i].y * share;
        }
    }
    auto of_ways = [](float value) { return lane_sum(value, 1, MERGE_WAYS); };
    sum = float4{of_ways(sum.x), of_ways(sum.y), of_ways(sum.z), of_ways(sum.w)} *
          __fdividef(1.0F, of_ways(total));
    if (way == 0)
        store_inputs<Phase::DECODE>(a.out + token * a.heads * DIM, head * DIM + col,
                                    sum * sigmoid(gate));
}

} // namespace

void launch_sparse_decode(const Launch &launch, const SparseAttention &s) {
    const Attention &a = s.attention;
    start(launch, a.quantized ? attend_kernel<true> : attend_kernel<false>,
          dim3(sparse_parts(s.budget), a.kv_heads, a.tokens), 32 * WARPS,
          a.heads / a.kv_heads * QUERY_BYTES, s);
    start(launch, merge_kernel, dim3(a.tokens, a.heads, DIM / MERGE_COLS), 32 * WARPS, 0, s);
}

} // namespace qw
