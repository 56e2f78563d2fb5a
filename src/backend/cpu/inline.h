/* inline.h: what kernels need from the compiler to keep their accumulators in registers. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define VEC_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define VECTORIZED _Pragma("GCC unroll 1") /* A loop that GCC unrolls first stays scalar. */

/* Tells the compiler that this memory is read and written here, so it must be up to date. */
#define KEEP_IN_MEMORY(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

enum {
    VEC_LANES = 16,
    CACHE_LINE_BYTES = 64,
/* The prefetch distance for weights in decode. The hardware's own prefetcher alone leaves a
 * core well short of its memory bandwidth, and a Xeon's memory is further away. */
#ifdef __AVX512F__
    PREFETCH_BYTES = 4096,
#else
    PREFETCH_BYTES = 2048,
#endif
};

VEC_INLINE void prefetch_ahead(const void *data, unsigned long bytes) {
    UNROLLED
    for (unsigned long at = 0; at < bytes; at += CACHE_LINE_BYTES)
        __builtin_prefetch((const char *)data + PREFETCH_BYTES + at);
}
