/* Before and after attention's products: placing queries, keys and values, and merging segments. */
#include "backend/cuda/attention.cuh"
#include "backend/cuda/index_rows.cuh"

namespace qw {
namespace {

constexpr int WARPS = 4;

/* Cosine and sine. */
template <Phase PHASE>
DEVICE float2 rotation_of(const Attention &a, int first_position, int token, int pair, int pairs) {
    if (PHASE == Phase::PREFILL && a.image_cols)
        token =
            int(qw_image_position(unsigned(a.image_first + token), unsigned(a.image_cols), pair));
    int position = first_position + token;
    float2 out = {};
    if (pair < pairs) rope_sincos(a.rope_freq[pair] * position, &out.y, &out.x);
    return out;
}

/* As qw_kv_cell_pack. `row` has zeros from `dim` on, and eight lanes share a scale. */
DEVICE void store_codes(qw_half *cell, const float *row, int dim) {
#pragma unroll
    for (int i = 0, at = 4 * lane_id(); i < QW_MAX_HEAD_DIM / 128; i++, at += 128) {
        unsigned largest = 0;
        for (int j = 0; j < 4; j++)
            largest = max(largest, __float_as_uint(row[at + j]) & 0x7fffffff);
        for (int bit = 1; bit < 8; bit *= 2)
            largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, bit));
        unsigned scale_bits = pack(__uint_as_float(largest) / 127, 0);
        float scale = unpack(scale_bits).x;
        float inverse = scale > 0 ? 1 / scale : 0;
        unsigned codes = 0;
        for (int j = 0; j < 4; j++) {
            float code = fmaxf(fminf(__fmul_rn(row[at + j], inverse), 127), -127);
            codes |= (__float_as_uint(code + 0x1.8p23F) & 255) << 8 * j;
        }
        if (at < dim) reinterpret_cast<unsigned *>(cell)[at / 4] = codes;
        if (lane_id() % 8 == 0) cell[dim / 2 + at / QW_KV_SCALE_CODES] = qw_half(scale_bits);
    }
}

/* A warp per token and head: of the queries, the keys, the values and then any indexer. */
template <Phase PHASE>
__global__ void place_kernel(const Attention a, const Indexing x, int index_heads) {
    alignas(16) __shared__ float heads[WARPS][QW_MAX_HEAD_DIM];
    allow_next_kernel();
    int token = blockIdx.x;
    int head = blockIdx.y * WARPS + warp_id();
    const Cursor &cursor = cursor_at<PHASE>(a.by_token, token);
    float *row = heads[threadIdx.x / 32];
    if (int index_head = head - a.heads - 2 * a.kv_heads; index_head >= 0) {
        if (index_head < index_heads) place_index_head(x, cursor, token, index_head, row);
        return;
    }
    int dim = a.head_dim;
    int offset = token - cursor.first_token;
    int position = cursor.position;
    bool is_query = head < a.heads;
    bool is_value = head >= a.heads + a.kv_heads;
    int group = a.heads / a.kv_heads;
    qw_half *out =
        is_query
            ? a.queries + ((size_t(head / group) * a.tokens + token) * group + head % group) * dim
            : key_at(a, cursor.pages, cursor.index + offset, head - a.heads);
    auto *in = static_cast<const typename Projected<PHASE>::Type *>(a.projected) +
               size_t(token) * a.stride + (head + (a.gated ? min(head, a.heads) : 0)) * dim;
    const float *norm = is_value ? nullptr : is_query ? a.query_norm : a.key_norm;
    float4 values[QW_MAX_HEAD_DIM / 128];
    float4 weights[QW_MAX_HEAD_DIM / 128];
#pragma unroll
    for (int i = 0, at = 4 * lane_id(); i < QW_MAX_HEAD_DIM / 128; i++, at += 128)
        weights[i] = norm && at < dim ? load4(norm + at) : float4{1, 1, 1, 1};
    int pairs = is_value ? 0 : a.rotary_dim / 2;
    float2 rotation = rotation_of<PHASE>(a, position, offset, lane_id(), pairs);
    have_ready(rotation, out);
    await_previous_kernel();
    float squares = 0;
#pragma unroll
    for (int i = 0, at = 4 * lane_id(); i < QW_MAX_HEAD_DIM / 128; i++, at += 128) {
        values[i] = at < dim ? load4(in + at) : float4{};
        squares += dot(values[i], values[i]);
    }
    float scale = norm ? rsqrtf(lane_sum(squares) / float(dim) + a.eps) : 1;
    if (is_query) scale *= LOG2_E * rsqrtf(float(dim));
#pragma unroll
    for (int i = 0; i < QW_MAX_HEAD_DIM / 128; i++)
        store4(row + 128 * i + 4 * lane_id(), values[i] * scale * weights[i]);
    __syncwarp();
#pragma unroll 1
    for (int j = lane_id(); j < pairs; j += 32) {
        float first = row[j];
        row[j] = first * rotation.x - row[j + pairs] * rotation.y;
        row[j + pairs] = row[j + pairs] * rotation.x + first * rotation.y;
        rotation = rotation_of<PHASE>(a, position, offset, j + 32, pairs);
    }
    __syncwarp();
    if (a.quantized && !is_query) return store_codes(out, row, dim);
    for (int at = 4 * lane_id(); at < dim; at += 128) store4(out + at, load4(row + at));
}

struct Merged {
    float4 sums;
    float top, total;

    DEVICE void add(const Merged &part) {
        float best = fmaxf(top, part.top);
        float old_share = exp2_fast(top - best);
        float new_share = exp2_fast(part.top - best);
        *this = {sums * old_share + part.sums * new_share, best,
                 total * old_share + part.total * new_share};
    }
};

/* Threads are [row][way][quad]. Decode has few rows and many segments, which it takes in 8 ways. */
template <Phase PHASE> struct Merging {
    static constexpr int WAYS = PHASE == Phase::DECODE ? 8 : 1;
    static constexpr int AT_ONCE = PHASE == Phase::DECODE ? 5 : 2;
    static constexpr int ROWS = PHASE == Phase::DECODE ? 1 : 4;
};

template <Phase PHASE> __global__ void merge_kernel(const Wave w) {
    constexpr int WAYS = Merging<PHASE>::WAYS;
    const Attention &a = w.a;
    allow_next_kernel();
    int row = blockIdx.x * Merging<PHASE>::ROWS + threadIdx.z;
    if (row >= w.rows()) return;
    int token = w.first_token + row / w.group();
    int head = blockIdx.y * w.group() + row % w.group();
    Cursor cursor = cursor_at<PHASE>(a.by_token, token);
    int index = cursor.index + token - cursor.first_token;
    Cut cut(PHASE, w.segments, cursor, index);
    /* Segments that the window hides from this row may not have been computed. */
    int first_hidden = div_up(cursor.opening, cut.keys);
    int hidden = max(0, cut.segment_of(cursor.window_start(index)) - first_hidden);
    int segments = cut.segment_of(index) + 1 - hidden;
    int col = 4 * threadIdx.x;
    await_previous_kernel();
    auto *gates = static_cast<const typename Projected<PHASE>::Type *>(a.projected) +
                  size_t(token) * a.stride;
    float4 gate = a.gated ? load4(gates + (2 * head + 1) * a.head_dim + col) : float4{};
    Merged all = {{}, -1e30F, 0};
    /* A loop that the compiler unrolled would make the loads of its remainder one by one. */
    constexpr int AT_ONCE = Merging<PHASE>::AT_ONCE;
    for (int first = threadIdx.y; first < segments; first += AT_ONCE * WAYS) {
        Merged batch[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int segment = min(first + i * WAYS, segments - 1);
            size_t part = w.part(segment + (segment >= first_hidden ? hidden : 0), blockIdx.y, row);
            float2 softmax = *w.softmax(part);
            batch[i] = {load4(w.sums(part) + col), softmax.x, softmax.y};
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * WAYS < segments) all.add(batch[i]);
    }
    if constexpr (WAYS > 1) {
        __shared__ Merged ways[WAYS][QW_MAX_HEAD_DIM / 4];
        ways[threadIdx.y][threadIdx.x] = all;
        __syncthreads();
        if (threadIdx.y > 0) return;
#pragma unroll
        for (int way = 1; way < WAYS; way++) all.add(ways[way][threadIdx.x]);
    }
    float4 out = all.sums * (1 / all.total);
    store_inputs<PHASE>(a.out + size_t(token) * a.heads * a.head_dim, head * a.head_dim + col,
                        a.gated ? out * sigmoid(gate) : out);
}

template <Phase PHASE> void merge(const Launch &launch, const Wave &w) {
    start(launch, merge_kernel<PHASE>, dim3(div_up(w.rows(), Merging<PHASE>::ROWS), w.a.kv_heads),
          dim3(w.a.head_dim / 4, Merging<PHASE>::WAYS, Merging<PHASE>::ROWS), 0, w);
}

} // namespace

void launch_placing(const Launch &launch, const Attention &a, const Indexing &x) {
    int index_heads = (x.projected ? 1 : 0) + (x.queries ? QW_INDEX_HEADS : 0);
    start(launch, FOR_PHASE(place_kernel, launch),
          dim3(a.tokens, div_up(a.heads + 2 * a.kv_heads + index_heads, WARPS)), 32 * WARPS, 0, a,
          x, index_heads);
}

void launch_placing(const Launch &launch, const Attention &a) {
    launch_placing(launch, a, {});
}

void launch_merging(const Launch &launch, const Wave &w) {
    (launch.phase == Phase::DECODE ? merge<Phase::DECODE> : merge<Phase::PREFILL>)(launch, w);
}

} // namespace qw
