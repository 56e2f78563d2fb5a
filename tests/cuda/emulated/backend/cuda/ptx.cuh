/* In place of src/backend/cuda/ptx.cuh, which says what each of these is for. */
#pragma once
#include <sched.h>

#include "language.h"
#include "tensor_cores.h"

namespace qw {

using simt::allow_next_kernel;
using simt::await_previous_kernel;
using simt::shared_address;

inline void idle() {
    sched_yield();
}

template <class... Values> void have_ready(Values...) {}

inline float peek1(const float *at) {
    return *static_cast<const volatile float *>(at);
}

inline float4 peek4(const float *at) {
    return *reinterpret_cast<const float4 *>(at);
}

inline float exp2_fast(float x) {
    return x < -126 ? 0 : exp2f(x);
}

inline float logistic2(float x) {
    return 1 / (1 + exp2_fast(x));
}

inline unsigned pack(float low, float high) {
    auto convert = [](float x) { return half(fabsf(x) > 65504 ? copysignf(65504, x) : x); };
    return std::bit_cast<unsigned>(half2{convert(low), convert(high)});
}

inline unsigned and_or(unsigned bits, unsigned mask, unsigned more) {
    return (bits & mask) | more;
}

inline unsigned dynamic_shared() {
    return simt::DYNAMIC_SHARED;
}

template <class T> T &shared_at(unsigned at) {
    return *static_cast<T *>(simt::shared_pointer(at, sizeof(T), sizeof(T)));
}

template <class T> T load_shared(unsigned at) {
    return shared_at<T>(at);
}

template <class T> void store_shared(unsigned at, T value) {
    shared_at<T>(at) = value;
}

template <class T> void store_if(bool valid, void *at, T value) {
    if (valid) *static_cast<T *>(at) = value;
}

inline void prefetch_line(const void *at) {
    (void)*static_cast<const volatile char *>(at);
}

inline void prefetch_run(const void *at, unsigned bytes) {
    if ((reinterpret_cast<uintptr_t>(at) | bytes) % 16) simt::fail("a prefetch is misaligned");
    prefetch_line(static_cast<const char *>(at) + bytes - 1);
}

struct Barrier {
    uint16_t expected, missing;
    unsigned parity;
};

inline void init_barrier(unsigned barrier, int arrivals) {
    shared_at<Barrier>(barrier) = {uint16_t(arrivals), uint16_t(arrivals), 0};
}

inline void arrive(unsigned barrier) {
    Barrier &b = shared_at<Barrier>(barrier);
    if (--b.missing == 0) b = {b.expected, b.expected, !b.parity};
}

inline void await_barrier(unsigned barrier, int parity) {
    simt::wait_while(&shared_at<Barrier>(barrier).parity, unsigned(parity));
}

inline void admit_async() {}

inline void copy_async(unsigned to, const void *from, bool valid = true) {
    simt::start_copy(to, valid ? from : nullptr, 16);
}

template <int BYTES> void copy_cached(unsigned to, const void *from) {
    simt::start_copy(to, from, BYTES);
}

inline void await_copies() {
    simt::finish_copies();
}

inline void arrive_after_copies(unsigned barrier) {
    simt::finish_copies();
    arrive(barrier);
}

inline void copy_in_bulk(unsigned to, const uint8_t *from, int bytes, unsigned barrier) {
    if ((reinterpret_cast<uintptr_t>(from) | unsigned(bytes)) % 16)
        simt::fail("a bulk copy is misaligned");
    if (simt::place.lane > 0) return;
    memcpy(simt::shared_pointer(to, unsigned(bytes), 16), from, size_t(bytes));
    arrive(barrier);
}

using Sums = float[32];
using Fragment = unsigned[4];

inline void mma(float *sums, const Fragment &a, unsigned b0, unsigned b1) {
    simt::Product mine = {sums, a, {b0, b1}};
    simt::meet<simt::Product, simt::mma>(mine);
}

inline void mma(float *sums, unsigned a0, unsigned a1, unsigned b) {
    mma(sums, {a0, a1, 0, 0}, b, 0);
}

template <bool TRANSPOSED> void load_matrices(Fragment &out, unsigned address) {
    simt::MatrixLoad mine = {out, address, TRANSPOSED};
    simt::meet<simt::MatrixLoad, simt::load_matrices>(mine);
}

template <bool TRANSPOSED, int SUMS> void wgmma(float (&d)[SUMS], const Fragment &a, uint64_t b) {
    simt::Product mine = {d, a, {}, 0, b, TRANSPOSED, 2 * SUMS};
    simt::meet<simt::Product, simt::wgmma>(mine);
}

inline void wgmma(Sums &d, uint64_t a, uint64_t b) {
    simt::Product mine = {d, nullptr, {}, a, b, false, 64};
    simt::meet<simt::Product, simt::wgmma>(mine);
}

template <int SUMS> void pin(float (&)[SUMS]) {}
inline void begin_products() {}
inline void commit_products() {}
template <int PENDING> void await_products() {}
inline void become_producer() {}
inline void become_consumer() {}

} // namespace qw
