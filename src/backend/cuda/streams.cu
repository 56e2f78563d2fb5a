/* The work on Qwen4's streams between the products: gates, the n-gram layer and the MTP layer's
 * input. A thread always has the same columns of a row. */
#include "backend/cuda/block_output.cuh"

namespace qw {
namespace {

constexpr int THREADS = 256;

DEVICE float block_sum(float value) {
    __shared__ float warp_sums[THREADS / 32];
    value = lane_sum(value);
    __syncthreads();
    if (lane_id() == 0) warp_sums[threadIdx.x / 32] = value;
    __syncthreads();
    return lane_sum(warp_sums[lane_id() % (THREADS / 32)], 1, THREADS / 32);
}

template <class Visit> DEVICE void for_quads(int width, Visit visit) {
    for (int col = 4 * threadIdx.x; col < width; col += 4 * THREADS) visit(col);
}

DEVICE float inverse_norm(const float *row, int width, float eps) {
    float squares = 0;
    for_quads(width, [&](int col) { squares += dot(load4(row + col), load4(row + col)); });
    return rsqrtf(block_sum(squares) / float(width) + eps);
}

/* Decode's products take their inputs at HEADROOM. */
template <Phase PHASE> DEVICE void store_input(qw_half *row, int col, float4 quad) {
    store_inputs<PHASE>(row, col, PHASE == Phase::DECODE ? quad * HEADROOM : quad);
}

/* A block per token. */
__global__ void fold_kernel(const Streams s, Fold fold, const __grid_constant__ Update u,
                            qw_half *out) {
    follow_previous_kernel();
    size_t token = blockIdx.x;
    size_t first = token * QW_STREAMS * s.width;
    float *streams = s.values + first;
    BlockOutput block(u, token);
    float4 shares = load4(s.shares + token * QW_STREAMS);
    float squares[QW_STREAMS] = {};
    for_quads(s.width, [&](int col) {
        float4 before[QW_STREAMS];
#pragma unroll
        for (int i = 0; i < QW_STREAMS; i++) before[i] = load4(streams + i * s.width + col);
        float4 output = u.update ? block.at(col) : load4(s.residual + token * s.width + col);
#pragma unroll
        for (int i = 0; i < QW_STREAMS; i++) {
            float4 x = folded(fold, before[i], output, (&shares.x)[i]);
            store4(streams + i * s.width + col, x);
            squares[i] += dot(x, x);
        }
    });
    if (!u.stream.norm) return;
#pragma unroll
    for (int i = 0; i < QW_STREAMS; i++) {
        float scale = rsqrtf(block_sum(squares[i]) / float(s.width) + s.eps);
        for_quads(s.width, [&](int col) {
            int at = i * s.width + col;
            store_inputs<Phase::PREFILL>(out + first, at,
                                         load4(streams + at) * scale * load4(u.stream.norm + at));
        });
    }
}

template <Phase PHASE> __global__ void stage_kernel(const Streams s, const Staging g) {
    follow_previous_kernel();
    const float *row = g.rows + size_t(blockIdx.x) * g.stride;
    float scale = g.norm ? inverse_norm(row, g.width, s.eps) : 1;
    for_quads(g.width, [&](int col) {
        float4 quad = load4(row + col) * scale;
        if (g.norm) quad = quad * load4(g.norm + col);
        store_input<PHASE>(g.out + size_t(blockIdx.x) * g.width, col, quad);
    });
}

/* A thread per quad of a token's low rank. The quad after those has the shares. */
__global__ void activate_kernel(const Streams s, const LowRank r) {
    int quads = r.rank / 4 + r.sets_shares;
    int item = blockIdx.x * THREADS + threadIdx.x;
    int token = item / quads;
    int col = item % quads * 4;
    if (token >= s.tokens) return;
    float4 quad = load4(r.rows + size_t(token) * r.stride + col) * (1.0F / QW_STREAMS);
    if (col < r.rank)
        store_inputs<Phase::PREFILL>(r.out + size_t(token) * r.rank, col, quad * sigmoid(quad));
    else
        store4(s.shares + token * QW_STREAMS, sigmoid(quad) * 2);
}

/* The grid is tokens by runs of columns. */
__global__ void mix_kernel(int width, const qw_half *normalized, const qw_half *gates,
                           qw_half *out) {
    size_t token = blockIdx.x;
    int col = 4 * (blockIdx.y * THREADS + threadIdx.x);
    if (col >= width) return;
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < QW_STREAMS; i++) {
        size_t row = (token * QW_STREAMS + i) * width;
        sum = sum + load_prefill_inputs(normalized + row, col) * sigmoid(load4(gates + row + col));
    }
    store_inputs<Phase::PREFILL>(out + token * width, col, sum * (1.0F / QW_STREAMS));
}

DEVICE float *ring_row(const History &h, const Cursor &cursor, int offset) {
    return cursor.memory + h.ring + size_t((cursor.slot + offset) & (h.slots - 1)) * h.width;
}

/* The row of the token that lies `age` before this one in its sequence. */
template <Phase PHASE> DEVICE const float *earlier_row(const History &h, int token, int age) {
    const Cursor &cursor = cursor_at<PHASE>(h.by_token, token);
    int offset = token - cursor.first_token - age;
    return offset >= 0 ? h.rows + size_t(token - age) * h.stride : ring_row(h, cursor, offset);
}

/* The grid is the last tokens by runs of columns. */
template <Phase PHASE> __global__ void keep_kernel(const History h) {
    follow_previous_kernel();
    int token = h.tokens - 1 - blockIdx.x;
    int col = 4 * (blockIdx.y * THREADS + threadIdx.x);
    const Cursor &cursor = cursor_at<PHASE>(h.by_token, token);
    if (col < h.width)
        store4(ring_row(h, cursor, token - cursor.first_token) + col,
               load4(h.rows + size_t(token) * h.stride + col));
}

template <Phase PHASE>
__global__ void outputs_kernel(const History h, const float *norm, float eps, qw_half *out) {
    follow_previous_kernel();
    int token = blockIdx.x;
    const float *row =
        earlier_row<PHASE>(h, token, cursor_at<PHASE>(h.by_token, token).guessed ? 0 : 1);
    float scale = inverse_norm(row, h.width, eps);
    for_quads(h.width, [&](int col) {
        store_input<PHASE>(out + size_t(token) * h.width, col,
                           load4(row + col) * scale * load4(norm + col));
    });
}

/* The grid is tokens by streams. */
__global__ void ngram_gate_kernel(const Streams s, const qw_ngram_weights w, float *rows,
                                  int stride) {
    follow_previous_kernel();
    int at = blockIdx.y * s.width;
    float *stream = s.values + size_t(blockIdx.x) * QW_STREAMS * s.width + at;
    float *key = rows + size_t(blockIdx.x) * stride + at;
    const float *value = key - at + QW_STREAMS * s.width;
    float match = 0;
    for_quads(s.width, [&](int col) {
        match += dot(load4(key + col) * load4(w.key_norm + at + col),
                     load4(stream + col) * load4(w.query_norm + at + col));
    });
    match = block_sum(match) * rsqrtf(float(s.width));
    match *= inverse_norm(key, s.width, s.eps);
    match *= inverse_norm(stream, s.width, s.eps);
    float share = sigmoid(match == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(match), 1e-6F)), match));
    for_quads(s.width, [&](int col) {
        float4 gated = load4(value + col) * share;
        store4(key + col, gated);
        store4(stream + col, load4(stream + col) + gated);
    });
    float scale = inverse_norm(key, s.width, s.eps);
    for_quads(s.width, [&](int col) {
        store4(key + col, load4(key + col) * scale * load4(w.conv_norm + at + col));
    });
}

/* The grid is tokens by runs of columns. */
template <Phase PHASE>
__global__ void convolve_kernel(const History h, const float *taps, float *streams) {
    follow_previous_kernel();
    int col = 4 * (blockIdx.y * THREADS + threadIdx.x);
    if (col >= h.width) return;
    float4 sum = {};
#pragma unroll
    for (int j = 0; j < QW_CONV_WIDTH; j++) {
        const float *row = earlier_row<PHASE>(h, blockIdx.x, QW_NGRAM_HISTORY - j * QW_NGRAM_ORDER);
        sum = sum + load4(row + col) * load4(taps + j * h.width + col);
    }
    float *out = streams + size_t(blockIdx.x) * h.width + col;
    store4(out, load4(out) + sum * sigmoid(sum));
}

dim3 by_columns(int tokens, int width) {
    return dim3(tokens, div_up(width, 4 * THREADS));
}

} // namespace

void launch_fold(const Launch &launch, const Streams &s, Fold fold, const Update &update,
                 qw_half *out) {
    start(launch, fold_kernel, s.tokens, THREADS, 0, s, fold, update, out);
}

void launch_staging(const Launch &launch, const Streams &s, const Staging &staging) {
    start(launch, FOR_PHASE(stage_kernel, launch), s.tokens, THREADS, 0, s, staging);
}

void launch_activation(const Launch &launch, const Streams &s, const LowRank &r) {
    start(launch, activate_kernel, div_up(s.tokens * (r.rank / 4 + 1), THREADS), THREADS, 0, s, r);
}

void launch_mixing(const Launch &launch, const Streams &s, const qw_half *normalized,
                   const qw_half *gates, qw_half *out) {
    start(launch, mix_kernel, by_columns(s.tokens, s.width), THREADS, 0, s.width, normalized, gates,
          out);
}

/* Any part of a draft may be committed, so decode keeps every row. */
void launch_keeping(const Launch &launch, const History &h) {
    int kept = launch.phase == Phase::DECODE || h.tokens < h.depth ? h.tokens : h.depth;
    start(launch, FOR_PHASE(keep_kernel, launch), by_columns(kept, h.width), THREADS, 0, h);
}

void launch_outputs(const Launch &launch, const History &h, const float *norm, float eps,
                    qw_half *out) {
    start(launch, FOR_PHASE(outputs_kernel, launch), h.tokens, THREADS, 0, h, norm, eps, out);
}

void launch_ngram_gate(const Launch &launch, const Streams &s, const qw_ngram_weights &weights,
                       float *rows, int stride) {
    start(launch, ngram_gate_kernel, dim3(s.tokens, QW_STREAMS), THREADS, 0, s, weights, rows,
          stride);
}

void launch_ngram_convolution(const Launch &launch, const History &h, const float *taps,
                              float *streams) {
    start(launch, FOR_PHASE(convolve_kernel, launch), by_columns(h.tokens, h.width), THREADS, 0, h,
          taps, streams);
}

} // namespace qw
