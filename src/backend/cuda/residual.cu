/* The residual stream: where it starts, and a batch's updates and norms. */
#include "backend/cuda/unpack.cuh"

namespace qw {
namespace {

constexpr int THREADS = 256;

/* Four lanes unpack a unit of the token's row, and each calls take(col, quads) for its span. */
template <class Take> DEVICE void embed_unit(const Tiles &m, int token, int unit, Take take) {
    int pair = token % QW_TILE_ROWS / 2;
    int col = unit * UNIT_COLS + lane_id() % 4 * 16;
    GlobalBytes tile = {m.data + size_t(token / QW_TILE_ROWS) * m.tile_bytes};
    unsigned a[4][4];
    with_coding(m.coding, [&](auto coding) {
        using C = decltype(coding);
        unpack_span<C>(m, tile.from(group_offset<C>(m, col)), tile.from(header_offset(m, col)), col,
                       pair, a);
    });
    float4 quads[4];
#pragma unroll
    for (int step = 0; step < 4; step++) {
        float2 even = unpack(token % 2 ? a[step][1] : a[step][0]);
        float2 odd = unpack(token % 2 ? a[step][3] : a[step][2]);
        quads[step] = {even.x, odd.x, even.y, odd.y};
    }
    take(col, quads);
}

/* A block per token; a step also prepares the first product's input. */
__global__ void embed_kernel(const Tiles m, const qw_token *tokens, const Cursor *from, Cursor *to,
                             const Stream s) {
    __shared__ int token;
    if (threadIdx.x == 0) {
        if (to) *to = *from;
        token = to ? to->token : tokens[blockIdx.x];
    }
    __syncthreads();
    for (int unit = threadIdx.x / 4; unit < m.units; unit += THREADS / 4)
        embed_unit(m, token, unit, [&](int col, const float4(&quads)[4]) {
            float squares = 0;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int at = col + 4 * i;
                store4(s.residual + size_t(blockIdx.x) * m.units * UNIT_COLS + at, quads[i]);
                squares += dot(quads[i], quads[i]);
                if (to)
                    store_inputs<Path::STEP>(s.input, at, quads[i] * load4(s.norm + at) * HEADROOM);
            }
            if (to) s.squares[col / 16] = squares;
        });
}

__global__ void update_kernel(const Update u) {
    __shared__ float warp_squares[THREADS / 32];
    __shared__ Route routes[QW_MAX_ACTIVE_EXPERTS];
    const Stream &s = u.stream;
    const Router &router = u.routing.router;
    size_t token = blockIdx.x;
    int active = u.expert_updates ? router.active : 0;
    float share = active ? sigmoid(router.scores[token * u.routing.stride + router.gate_col]) : 1;
    if (threadIdx.x < active) routes[threadIdx.x] = u.routing.routes[token * active + threadIdx.x];
    __syncthreads();
    float *residual = s.residual + token * s.width;
    float squares = 0;
    for (int col = 4 * threadIdx.x; col < s.width; col += 4 * THREADS) {
        float4 value = load4(residual + col);
        if (u.update) {
            float4 sum = load4(u.update + token * s.width + col) * share;
#pragma unroll 8
            for (int i = 0; i < active; i++)
                sum = sum + load4(u.expert_updates + size_t(routes[i].row) * s.width + col) *
                                routes[i].share;
            value = value + sum * (1 / HEADROOM);
            store4(residual + col, value);
        }
        squares += dot(value, value);
    }
    squares = lane_sum(squares);
    if (lane_id() == 0) warp_squares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = lane_sum(warp_squares[lane_id() % (THREADS / 32)], 1, THREADS / 32);
    float scale = rsqrtf(squares / float(s.width) + s.eps);
    for (int col = 4 * threadIdx.x; col < s.width; col += 4 * THREADS)
        store_inputs<Path::BATCH>(s.input + token * s.width, col,
                                  load4(residual + col) * scale * load4(s.norm + col));
}

__global__ void probe_kernel(Device *device) {
    device->warpgroups = HAS_WARPGROUPS;
#if __CUDA_ARCH__ >= 900
    device->overlaps = true;
#endif
}

} // namespace

void launch_embed_batch(const Launch &launch, const Tiles &embedding, const qw_token *tokens,
                        int count, float *residual) {
    start(launch, embed_kernel, count, THREADS, 0, embedding, tokens, nullptr, nullptr,
          Stream{.residual = residual});
}

void launch_embed_step(const Launch &launch, const Tiles &embedding, const Cursor *from, Cursor *to,
                       const Stream &stream) {
    start(launch, embed_kernel, 1, THREADS, 0, embedding, nullptr, from, to, stream);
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
    *device = *copy;
    cudaFreeHost(copy);
    return error;
}

} // namespace qw
