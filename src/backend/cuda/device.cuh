/* device.cuh: small things that all kernels use. */
#pragma once
#include "backend/cuda/kernels.h"

#define DEVICE __device__ __forceinline__

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUPS 1
#else
#define HAS_WARPGROUPS 0
#endif

#include "backend/cuda/ptx.cuh"

namespace qw {

constexpr unsigned ALL_LANES = ~0U;
constexpr int RESERVED_SHARED_BYTES = 1024; /* What the GPU keeps for itself, per block. */
constexpr float LOG2_E = 1.44269504F;

__host__ DEVICE constexpr int div_up(int n, int step) {
    return (n + step - 1) / step;
}

/* Whether this is the kernel's first launch on the device. */
inline bool is_first_launch(const Device &device, const void *kernel) {
    for (const void *&known : device.configured) {
        if (known == kernel) return false;
        if (known) continue;
        known = kernel;
        break;
    }
    return true;
}

template <class... Params, class... Args>
void start(const Launch &launch, void (*kernel)(Params...), dim3 grid, dim3 block, int shared_bytes,
           const Args &...args) {
    if (is_first_launch(*launch.device, reinterpret_cast<const void *>(kernel))) {
        cudaFuncAttributes attributes = {};
        if (shared_bytes > 0 && !cudaFuncGetAttributes(&attributes, kernel))
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 launch.device->shared_bytes - int(attributes.sharedSizeBytes));
        /* Kernels only share a multiprocessor if they divide its memory alike. */
        if (launch.phase == Phase::DECODE)
            cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 cudaSharedmemCarveoutMaxShared);
    }
    cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {grid,          block,    size_t(shared_bytes),
                                 launch.stream, &overlap, launch.overlap ? 1U : 0U};
    cudaLaunchKernelEx(&config, kernel, args...);
}

/* A kernel template's instance for the launch's phase. */
#define FOR_PHASE(kernel, launch)                                                                  \
    ((launch).phase == Phase::DECODE ? kernel<Phase::DECODE> : kernel<Phase::PREFILL>)

/* For a kernel that has nothing to do until the one before has ended. */
DEVICE void follow_previous_kernel() {
    await_previous_kernel();
    allow_next_kernel();
}

/* `expert` is 0 for a dense matrix. */
DEVICE const uint8_t *tile_of(const Tiles &m, int expert, int tile) {
    if (!m.addresses) return m.data + size_t(expert * m.tiles + tile) * m.tile_bytes;
    return reinterpret_cast<const uint8_t *>(__ldcg(m.addresses + expert)) +
           size_t(tile) * m.tile_bytes;
}

/* Two steps of a product of 16 rows by 8 columns. Lane 4 g + t has 8 terms of row g, the same 8 of
 * row g + 8, and those of column g. */
DEVICE void multiply_quads(float *sums, uint4 upper, uint4 lower, uint4 column) {
    Fragment first = {upper.x, lower.x, upper.y, lower.y};
    Fragment second = {upper.z, lower.z, upper.w, lower.w};
    mma(sums, first, column.x, column.y);
    mma(sums, second, column.z, column.w);
}

/* For small numbers, without the long way of an integer division. */
DEVICE int quotient(int n, int divisor) {
    return int(__fdividef(float(n) + 0.5F, float(divisor)));
}

DEVICE int lane_id() {
    return threadIdx.x % 32;
}

/* The compiler would rather work a value out again than hold it, even from a special register or in
 * a loop. It cannot do that with the result of a shuffle. */
DEVICE int held(int value) {
    return __shfl_sync(ALL_LANES, value, lane_id());
}

/* Likewise, and it tells the compiler that the value is the same in every lane. */
DEVICE int held_uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE int warp_id() {
    return held_uniform(threadIdx.x / 32);
}

/* Over the lanes that differ in bits `from` up to, but without, `to`. */
DEVICE float lane_sum(float value, int from = 1, int to = 32) {
#pragma unroll
    for (int bit = from; bit < to; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
    return value;
}

DEVICE float lane_max(float value, int lanes = 32) {
    for (int bit = 1; bit < lanes; bit *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

DEVICE float sigmoid(float x) {
    return logistic2(x * -LOG2_E);
}

DEVICE float silu(float x) {
    return x * sigmoid(x);
}

/* The RoPE phase is 64-bit fixed point, so it wraps modulo 2π and is as exact at any position. */
DEVICE void rope_sincos(uint64_t phase, float *sine, float *cosine) {
    sincospif(float(int(phase >> 32)) * 0x1p-31F, sine, cosine);
}

DEVICE float4 operator*(float4 a, float b) {
    return {a.x * b, a.y * b, a.z * b, a.w * b};
}

DEVICE float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

DEVICE float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

/* Spelled out, so that every copy that the compiler makes of it rounds alike. */
DEVICE float4 fused(float4 a, float4 b, float4 c) {
    return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}

DEVICE float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

DEVICE float4 sigmoid(float4 x) {
    return {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)};
}

template <class To, class From> DEVICE To bits_as(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To out;
    memcpy(&out, &value, sizeof out);
    return out;
}

DEVICE float2 unpack(unsigned halves) {
    return __half22float2(bits_as<half2>(halves));
}

DEVICE float4 unpack(uint2 halves) {
    float2 low = unpack(halves.x);
    float2 high = unpack(halves.y);
    return {low.x, low.y, high.x, high.y};
}

/* From shared memory. */
DEVICE float load_float(unsigned at) {
    return __uint_as_float(load_shared<unsigned>(at));
}

DEVICE float load1(const qw_half *at) {
    return __half2float(bits_as<half>(*at));
}

DEVICE float4 load4(const float *at) {
    return *reinterpret_cast<const float4 *>(at);
}

DEVICE float4 load4(const qw_half *at) {
    return unpack(*reinterpret_cast<const uint2 *>(at));
}

DEVICE void store4(float *at, float4 value) {
    *reinterpret_cast<float4 *>(at) = value;
}

DEVICE void store4(qw_half *at, float4 value) {
    *reinterpret_cast<uint2 *>(at) = {pack(value.x, value.y), pack(value.z, value.w)};
}

/* The inputs of a product, in the order of unpack.cuh's fragments. A quad of weights unpacks to the
 * pairs (0, 2) and (1, 3). In decode each lane then reads its own 16 columns. In prefill the tensor
 * core reads them: quad s of span t is at 16 s + 2 t, and its second pair 8 further. */
template <Phase PHASE> DEVICE void store_inputs(qw_half *row, int col, float4 quad) {
    if constexpr (PHASE == Phase::DECODE) {
        store4(row + col, {quad.x, quad.z, quad.y, quad.w});
    } else {
        auto *at = reinterpret_cast<unsigned *>(row + (col & ~63)) + col % 16 * 2 + col % 64 / 16;
        at[0] = pack(quad.x, quad.z);
        at[4] = pack(quad.y, quad.w);
    }
}

DEVICE float4 load_prefill_inputs(const qw_half *row, int col) {
    auto *at = reinterpret_cast<const unsigned *>(row + (col & ~63)) + col % 16 * 2 + col % 64 / 16;
    float2 even = unpack(at[0]);
    float2 odd = unpack(at[4]);
    return {even.x, odd.x, even.y, odd.y};
}

DEVICE int decode_input_index(int col) {
    return (col & ~3) | (col & 1) << 1 | (col & 2) >> 1;
}

DEVICE void store_decode_input(qw_half *row, int col, float value) {
    row[decode_input_index(col)] = qw_half(pack(value, 0));
}

/* What the first products of a layer write. */
template <Phase PHASE> struct Projected { using Type = qw_half; };
template <> struct Projected<Phase::DECODE> { using Type = float; };

} // namespace qw
