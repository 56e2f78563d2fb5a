/* The residual stream: where it starts, for the model and its MTP layer, and prefill's updates and
 * norms. */
#include "backend/cuda/block_output.cuh"
#include "backend/cuda/unpack.cuh"

namespace qw {
namespace {

constexpr int THREADS = 256;

/* Four lanes unpack a unit of the token's row, and each calls take(col, quads) for its span. */
template <class Take> DEVICE void embed_unit(const Tiles &m, int token, int unit, Take take) {
    Fragment units[1][4];
    unpack_units(m, m.data + size_t(token / QW_TILE_ROWS) * m.tile_bytes, token % QW_TILE_ROWS / 2,
                 units, [&](int) { return unit; });
    const auto &a = units[0];
    float4 quads[4];
#pragma unroll
    for (int step = 0; step < 4; step++) {
        float2 even = unpack(token % 2 ? a[step][1] : a[step][0]);
        float2 odd = unpack(token % 2 ? a[step][3] : a[step][2]);
        quads[step] = {even.x, odd.x, even.y, odd.y};
    }
    take(unit * UNIT_COLS + lane_id() % 4 * 16, quads);
}

/* The block's token. The reads from the host's memory are on their way together. */
DEVICE int enter(const Entry &e) {
    __shared__ int token;
    if (threadIdx.x == 0) token = e.tokens[blockIdx.x];
    if (e.to && threadIdx.x == 32) e.to->by_span[blockIdx.x] = e.from->by_span[blockIdx.x];
    if (e.to && threadIdx.x == 64) e.to->by_token[blockIdx.x] = e.from->by_token[blockIdx.x];
    __syncthreads();
    return token;
}

/* Into the block's row of the residual. It can also prepare the input of decode's first product. */
DEVICE void embed(const Entry &e, int token, bool with_input) {
    const Stream &s = e.stream;
    size_t row = size_t(blockIdx.x) * s.width;
    for (int unit = threadIdx.x / 4; unit < e.embedding.units; unit += THREADS / 4)
        embed_unit(e.embedding, token, unit, [&](int col, const float4(&quads)[4]) {
            float squares = 0;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int at = col + 4 * i;
                store4(s.residual + row + at, quads[i]);
                squares += dot(quads[i], quads[i]);
                if (with_input)
                    store_inputs<Phase::DECODE>(s.input + row, at,
                                                quads[i] * load4(s.norm + at) * HEADROOM);
            }
            if (with_input) s.squares[(row + col) / 16] = squares;
        });
}

/* These kernels have a block per token. */
template <Phase PHASE> __global__ void embed_kernel(const Entry e) {
    embed(e, enter(e), PHASE == Phase::DECODE);
}

/* From each thread's sum of squares. */
DEVICE float inverse_norm(const Stream &s, float squares) {
    __shared__ float warp_squares[THREADS / 32];
    squares = lane_sum(squares);
    if (lane_id() == 0) warp_squares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = lane_sum(warp_squares[lane_id() % (THREADS / 32)], 1, THREADS / 32);
    return rsqrtf(squares / float(s.width) + s.eps);
}

/* Calls take(col, quad) for the row, normalised. A thread always has the same columns. */
template <class Take>
DEVICE void normalize(const Stream &s, const float *row, const float *norm, Take take) {
    __syncthreads();
    float squares = 0;
    for (int col = 4 * threadIdx.x; col < s.width; col += 4 * THREADS)
        squares += dot(load4(row + col), load4(row + col));
    float scale = inverse_norm(s, squares);
    for (int col = 4 * threadIdx.x; col < s.width; col += 4 * THREADS)
        take(col, load4(row + col) * scale * load4(norm + col));
}

/* A block hands its token's output to the next token. A span's last block serves the span's first
 * token instead, from the ring, and only then writes there: in prefill that may be the same slot.
 */
template <Phase PHASE> __global__ void join_kernel(const Join j) {
    const Entry &e = j.entry;
    const Stream &s = e.stream;
    follow_previous_kernel();
    int token = enter(e);
    Cursor cursor = cursor_at<PHASE>(j.by_token, blockIdx.x);
    int offset = blockIdx.x - cursor.first_token;
    float *outputs = cursor.memory + j.outputs;
    float *row = s.residual + size_t(blockIdx.x) * s.width;
    auto input = [&](size_t to, int side) {
        return [&, to, side](int col, float4 quad) {
            store_inputs<PHASE>(j.out + (2 * to + side) * s.width, col, quad);
        };
    };
    bool last = offset + 1 == cursor.tokens;
    if (!j.guesses || cursor.guessed)
        normalize(s, row, s.norm, [&](int col, float4 quad) { store4(row + col, quad); });
    normalize(s, last && !cursor.guessed ? outputs + cursor.slot_of(-1) * s.width : row,
              j.hidden_norm, input(last ? cursor.first_token : blockIdx.x + 1, 1));
    if (!j.guesses && (last || PHASE == Phase::DECODE))
        for (int col = 4 * threadIdx.x; col < s.width; col += 4 * THREADS)
            store4(outputs + cursor.slot_of(offset) * s.width + col, load4(row + col));
    __syncthreads();
    bool in_image = PHASE == Phase::PREFILL && j.embeddings;
    if (!in_image) embed(e, token, false);
    normalize(s, in_image ? j.embeddings + size_t(blockIdx.x) * s.width : row, j.embedding_norm,
              [&](int col, float4 quad) {
                  input(blockIdx.x, 0)(col, quad);
                  store4(row + col, {});
              });
}

__global__ void update_kernel(const __grid_constant__ Update u) {
    const Stream &s = u.stream;
    size_t token = blockIdx.x;
    BlockOutput output(u, token);
    float *residual = s.residual + token * s.width;
    float squares = 0;
    for (int col = 4 * threadIdx.x; col < s.width; col += 4 * THREADS) {
        float4 value = load4(residual + col);
        if (u.update) {
            value = value + output.at(col);
            store4(residual + col, value);
        }
        squares += dot(value, value);
    }
    float scale = inverse_norm(s, squares);
    for (int col = 4 * threadIdx.x; col < s.width; col += 4 * THREADS)
        store_inputs<Phase::PREFILL>(s.input + token * s.width, col,
                                     load4(residual + col) * scale * load4(s.norm + col));
}

__global__ void probe_kernel(Device *device) {
    device->warpgroups = HAS_WARPGROUPS;
#if __CUDA_ARCH__ >= 900
    device->overlaps = true;
#endif
}

} // namespace

void launch_embedding(const Launch &launch, const Entry &entry) {
    start(launch, FOR_PHASE(embed_kernel, launch), entry.count, THREADS, 0, entry);
}

void launch_join(const Launch &launch, const Join &join) {
    start(launch, FOR_PHASE(join_kernel, launch), join.entry.count, THREADS, 0, join);
}

void launch_update(const Launch &launch, const Update &update) {
    start(launch, update_kernel, update.tokens, THREADS, 0, update);
}

cudaError_t probe_code(Device *device) {
    Device *copy = nullptr;
    if (cudaError_t error = cudaMallocHost(&copy, sizeof *copy)) return error;
    *copy = *device;
    start({device}, probe_kernel, 1, 1, 0, copy);
    cudaError_t error = cudaGetLastError();
    if (!error) error = cudaDeviceSynchronize();
    device->warpgroups = copy->warpgroups;
    device->overlaps = copy->overlaps;
    cudaFreeHost(copy);
    return error;
}

} // namespace qw
