/* common.h: the few types and helpers that every folder uses. */
#pragma once
#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define QW_MUST_USE __attribute__((warn_unused_result))
#define QW_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define QW_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* For small functions that GPU kernels call too. QW_CONSTEXPR also allows calls at compile time.
 * The CPU's kernels are so large that the compiler would stop inlining these, and folding them. */
#ifdef __CUDACC__
#define QW_INLINE __host__ __device__ static inline
#define QW_CONSTEXPR __host__ __device__ static constexpr
#else
#define QW_INLINE static inline __attribute__((always_inline))
#define QW_CONSTEXPR QW_INLINE
#endif

#define QW_KIB ((size_t)1 << 10)
#define QW_MIB ((size_t)1 << 20)
#define QW_GIB ((size_t)1 << 30)

static_assert(sizeof(size_t) == 8, "qwarm needs a 64-bit target");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "file formats are read in place");

typedef int32_t qw_token;
#define QW_NO_TOKEN ((qw_token)-1)

/* The tokens of an image are in no vocabulary: see qw_image_token. */
static inline bool qw_token_is_image(qw_token token) {
    return token < QW_NO_TOKEN;
}

typedef struct {
    qw_token token;
    float value;
} qw_scored;

/* Borrowed bytes. Not NUL-terminated, and may hold NUL. */
typedef struct {
    const char *data;
    size_t size;
} qw_str;

/* A callback for the progress of long work. Returning false cancels the work. */
typedef struct {
    bool (*report)(void *context, const char *label, size_t done_bytes, size_t total_bytes);
    void *context;
} qw_progress;

static inline bool qw_progress_report(qw_progress progress, const char *label, size_t done_bytes,
                                      size_t total_bytes) {
    return !progress.report || progress.report(progress.context, label, done_bytes, total_bytes);
}

QW_INLINE size_t qw_min(size_t a, size_t b) {
    return a < b ? a : b;
}

QW_INLINE size_t qw_max(size_t a, size_t b) {
    return a > b ? a : b;
}

/* For qsort: -1, 0 or 1. */
static inline int qw_compare(size_t a, size_t b) {
    return (a > b) - (a < b);
}

QW_INLINE size_t qw_div_up(size_t n, size_t step) {
    return (n + step - 1) / step;
}

QW_INLINE size_t qw_round_up(size_t n, size_t step) {
    return qw_div_up(n, step) * step;
}

/* A bijective bit mixer (SplitMix64's finaliser). Checkpoint files depend on it. */
static inline uint64_t qw_mix64(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

/* Advances a seeded generator and returns its next 64 bits. */
static inline uint64_t qw_random_next(uint64_t *state) {
    *state += 0x9e3779b97f4a7c15U;
    return qw_mix64(*state);
}
