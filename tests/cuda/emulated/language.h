/* language.h: the words and functions that nvcc adds to C++. It comes first in every kernel's file.
 */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <bit>
#include <type_traits>

#include "simt.h"

#define __CUDACC__
#define __CUDA_ARCH__ (10 * EMULATED_ARCH)
#if EMULATED_ARCH == 90
#define __CUDA_ARCH_FEAT_SM90_ALL
#endif

#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __shared__ static thread_local

#define threadIdx (simt::place.thread)
#define blockIdx (simt::place.block)
#define blockDim (simt::place.block_size)
#define gridDim (simt::place.grid_size)

/* --- Between threads --- */

inline void __syncthreads() {
    simt::sync_threads();
}

inline void __syncwarp() {
    simt::meet(nullptr, [](void **) {});
}

namespace simt {

struct Exchange {
    unsigned given, from, got;
};

inline void shuffle(Exchange **lanes) {
    for (int i = 0; i < 32; i++) lanes[i]->got = lanes[lanes[i]->from % 32]->given;
}

inline void find_least(Exchange **lanes) {
    unsigned least = ~0U;
    for (int i = 0; i < 32; i++) least = lanes[i]->given < least ? lanes[i]->given : least;
    for (int i = 0; i < 32; i++) lanes[i]->got = least;
}

inline void find_sum(Exchange **lanes) {
    unsigned sum = 0;
    for (int i = 0; i < 32; i++) sum += lanes[i]->given;
    for (int i = 0; i < 32; i++) lanes[i]->got = sum;
}

} // namespace simt

template <class T> T __shfl_sync(unsigned, T value, int lane) {
    simt::Exchange mine = {std::bit_cast<unsigned>(value), unsigned(lane)};
    simt::meet<simt::Exchange, simt::shuffle>(mine);
    return std::bit_cast<T>(mine.got);
}

template <class T> T __shfl_xor_sync(unsigned lanes, T value, int bits) {
    return __shfl_sync(lanes, value, simt::place.lane ^ bits);
}

inline unsigned __reduce_min_sync(unsigned, unsigned value) {
    simt::Exchange mine = {value};
    simt::meet<simt::Exchange, simt::find_least>(mine);
    return mine.got;
}

inline int __reduce_add_sync(unsigned, int value) {
    simt::Exchange mine = {unsigned(value)};
    simt::meet<simt::Exchange, simt::find_sum>(mine);
    return int(mine.got);
}

inline bool __any_sync(unsigned lanes, bool value) {
    return !__reduce_min_sync(lanes, !value);
}

inline void __threadfence_system() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

inline int atomicAdd(int *at, int value) {
    return (*at += value) - value;
}

inline void atomicOr(int *at, int bits) {
    *at |= bits;
}

/* --- Loads and stores with hints for the caches --- */

#define __ldca(at) (*(at))
#define __ldg(at) (*(at))
#define __ldcg(at) (*(at))
#define __ldcv(at) (*(at))
#define __ldcs(at) (*(at))
#define __stcg(at, value) (*(at) = (value))
#define __stcs(at, value) (*(at) = (value))

/* --- Arithmetic --- */

template <class A, class B, class T = std::common_type_t<A, B>> constexpr T min(A a, B b) {
    return T(a) < T(b) ? a : b;
}

template <class A, class B, class T = std::common_type_t<A, B>> constexpr T max(A a, B b) {
    return T(a) > T(b) ? a : b;
}

#define __float_as_uint std::bit_cast<unsigned, float>
#define __float_as_int std::bit_cast<int, float>
#define __uint_as_float std::bit_cast<float, unsigned>
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __fmul_rn(a, b) ((a) * (b))
#define __fdividef(a, b) ((a) / (b))
#define __expf expf
#define rsqrtf(x) (1 / sqrtf(x))
#define sincospif(x, sine, cosine) sincosf(float(M_PI) * (x), sine, cosine)

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    uint64_t bytes = uint64_t{high} << 32 | low;
    unsigned out = 0;
    for (int i = 0; i < 4; i++)
        out |= unsigned(bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
    return out;
}

using half = _Float16;

struct alignas(4) half2 {
    half x, y;
};

inline float __half2float(half value) {
    return value;
}

inline float2 __half22float2(half2 pair) {
    return {pair.x, pair.y};
}

inline half2 __low2half2(half2 pair) {
    return {pair.x, pair.x};
}

inline half2 __high2half2(half2 pair) {
    return {pair.y, pair.y};
}

inline half2 __hsub2(half2 a, half2 b) {
    return {half(float(a.x) - float(b.x)), half(float(a.y) - float(b.y))};
}

inline half2 __hfma2(half2 a, half2 b, half2 c) {
    return {half(fmaf(a.x, b.x, c.x)), half(fmaf(a.y, b.y, c.y))};
}

inline half2 operator*(half2 a, half2 b) {
    return __hfma2(a, b, {});
}
